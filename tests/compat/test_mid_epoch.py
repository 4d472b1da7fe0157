"""What the second release pickled before a pass and in mid-epoch, and the batches that it gave.

tests/support/released.py has how each object was made. Both files use only public names. Where a
result may differ from the old one, CHANGELOG.md says so.
"""

import copy
import gzip
import importlib
import io
import pickle
from pathlib import Path

import pytest
import released
import torch
from released import build, facts, into_epoch_1, plain, resumable, two_passes

import fastbatch

pytestmark = pytest.mark.filterwarnings("ignore:noisy is no transform")

OLD = pickle.loads(
    gzip.decompress((Path(__file__).parent / "fixtures/mid_epoch.pickle.gz").read_bytes())
)
# With ranks and no seed, draws now follow torch.manual_seed. The earlier ones are those of seed=0.
SEEDED = {
    "points, ranks and no seed": lambda: released.moved(shuffle=True, seed=0, **released.RANK),
    "sampler=DistributedSampler, draws and no seed": lambda: released.moved(
        sampler=fastbatch.DistributedSampler(range(released.N), 2, 1), seed=0
    ),
}
# An earlier state of a random sampler with no state_dict raises, unless the user vouches for it.
UNCHECKED = [
    "sampler=torch's Random",
    "sampler=torch's Weighted",
]
# What a state has gained, so that such a sampler resumes in the order that it had.
GAINED = {"checksum", "rank", "generators", "first generators", "order seed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for file, data in OLD["files"].items():
        (folder / file).write_bytes(data)
    return folder


@pytest.fixture(params=OLD["loaders"])
def name(request, folder, monkeypatch):
    if "DataModule" in request.param:
        pytest.importorskip("lightning")
    if request.param.startswith("files"):
        pytest.importorskip("safetensors")
        monkeypatch.chdir(folder)
    return request.param


def blank(rows, mask):
    if isinstance(rows, torch.Tensor):
        rows[~mask] = 0
    elif isinstance(rows, list):
        rows[int(mask.sum()) :] = [""] * int((~mask).sum())
    else:
        for column in rows.values() if isinstance(rows, dict) else rows:
            blank(column, mask)


def pad_as_released(batch, old):
    """Unused rows were zeros, and all dummy edges ended at one node."""
    if isinstance(batch, tuple):
        blank(*batch)
    elif "adj" in batch:
        blank(batch.to_dict(), batch.graph_mask.clone())
    else:
        hetero = hasattr(batch, "edge_types")
        nodes, edges = (batch["a"], batch["a", "to", "a"]) if hetero else (batch, batch)
        real, dummy = nodes["node_mask"], ~edges["edge_mask"]
        assert not real[edges["edge_index"][:, dummy]].any()
        ends = [len(real) - 2, len(real) - 1] if "pos" in nodes else [int(real.sum())] * 2
        edges["edge_index"][:, dummy] = torch.tensor(ends)[:, None]
        if "pos" in nodes:  # the dummy nodes' coordinates have a test of their own
            batch.pos[~real] = torch.tensor(old[2]["pos"][2]).view_as(batch.pos)[~real]


def assert_gives(name, made, epoch, key):
    ours, old = two_passes(name, made, epoch), OLD["loaders"][name][key]
    if "padded" in name:
        for batch, was in zip(ours[0] + ours[1], old[0] + old[1], strict=True):
            pad_as_released(batch, was)
    if name == "sampler=torch's Random" and key.startswith("later"):
        ours, old = ours[0], old[0]  # a resumed pass now leaves torch's generator as it was
    assert plain(ours) == old


def assert_state(name, made, key="state"):
    state = resumable(made).state_dict()
    if "sampler=" in name:
        state = {key: value for key, value in state.items() if key not in GAINED}
    assert state == OLD["loaders"][name][key]


def loaded(name, made):
    state = copy.deepcopy(OLD["loaders"][name]["state"])
    resumable(made).load_state_dict(state | {"checksum": None} if name in UNCHECKED else state)
    return made


def opened(name, key="mid"):
    return pickle.loads(OLD["loaders"][name][key])


def again(made):
    return pickle.loads(pickle.dumps(made))


def test_a_pickle_gives_the_epochs_that_were_to_come(name):
    assert_gives(name, opened(name, "fresh"), int(name in released.RESUMED), "first")
    assert_gives(name, opened(name), 2, "not loaded")


def test_a_pickle_has_its_state_and_goes_on_in_mid_epoch(name):
    made, known = opened(name), OLD["loaders"][name]["facts"]
    if name.startswith(".sampler"):  # its len() now counts samples
        known = known | {"len": facts(made)["len"]}
    assert facts(made) == known
    assert_state(name, made)
    assert_gives(name, loaded(name, made), 1, "later")
    assert_state(name, made, "last state")


def test_a_pickle_pickles_again(name):
    made = again(opened(name))
    assert_state(name, made)
    assert_gives(name, again(loaded(name, made)), 1, "later")


def test_the_same_arguments_give_the_old_epochs_and_the_old_state(name):
    make, resumed = SEEDED.get(name, lambda: build(name)), name in released.RESUMED
    assert_gives(name, make(), int(resumed), "first")
    assert_state(name, into_epoch_1(name, make(), resumed))


def test_an_old_state_resumes_a_new_loader(name):
    assert_gives(name, loaded(name, build(name, loaded=False)), 1, "later, anew")


@pytest.mark.parametrize("name", UNCHECKED)
def test_an_old_state_of_a_random_sampler_raises(name):
    loader = opened(name)
    loader.load_state_dict(OLD["loaders"][name]["state"])
    with pytest.raises(RuntimeError, match="does not give"):
        list(loader)


def test_saved_states_load_as_weights_only():
    states = torch.load(io.BytesIO(OLD["saved states"]), weights_only=True)
    assert states == {name: entry["state"] for name, entry in OLD["loaders"].items()}


def test_an_old_state_of_torchdata_resumes():
    pytest.importorskip("torchdata")
    (saved, passes), loader = OLD["torchdata"], released.stateful_dataloader()
    loader.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    assert plain(two_passes("torchdata", loader, 1)) == passes


@pytest.mark.parametrize("kind", OLD["others"])
def test_any_other_pickle_gives_what_it_gave(kind):
    (pickled, result), (make, use) = OLD["others"][kind], released.OTHERS[kind]
    for get in (lambda: pickle.loads(pickled), lambda: again(pickle.loads(pickled)), make):
        made = get()
        torch.manual_seed(0)
        assert plain(use(made)) == result


@pytest.mark.parametrize("kind", OLD["batches"])
def test_a_batch_keeps_its_fields_and_its_class(kind):
    old, new = OLD["batches"][kind], released.BATCHES[kind]()
    tuples = [new, *new] if isinstance(new, tuple) else []
    torch.serialization.add_safe_globals([type(t) for t in tuples if isinstance(t, tuple)])
    safe = old["weights_only"] and (not tuples or torch.__version__ >= "2.6")
    batch = pickle.loads(old["pickled"])
    for each in (batch, again(batch), torch.load(io.BytesIO(old["saved"]), weights_only=safe)):
        assert plain(each) == old["fields"]
        assert type(each) is (dict if isinstance(new, dict) else type(new))
    if "unpadded" in old:
        assert plain(fastbatch.unpad(batch)) == old["unpadded"]


@pytest.mark.parametrize(("home", "public", "module", "qualname"), OLD["names"])
def test_a_public_name_is_found_where_it_was_pickled(home, public, module, qualname):
    if home == "fastbatch.lightning":
        pytest.importorskip("lightning")
    found = pickle.loads(f"c{module}\n{qualname}\n.".encode())
    assert found is getattr(importlib.import_module(home), public)


@pytest.mark.parametrize("module", OLD["globals"])
def test_every_other_name_in_a_pickle_is_found(module):
    if module == "fastbatch.lightning":
        pytest.importorskip("lightning")
    for qualname in OLD["globals"][module]:
        assert callable(pickle.loads(f"c{module}\n{qualname}\n.".encode()))
