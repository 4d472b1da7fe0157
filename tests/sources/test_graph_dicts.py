"""`Graphs` against the same data in PyG's classes."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracle import assert_owned, assert_same, dense_batch, pyg_batch
from schemas import SHIFT, index_lists, molecule_batch, molecules
from torch.utils.data import ConcatDataset, random_split
from torch_geometric.data import Data

import fastbatch
from examples.data import GRAPH_SETS
from fastbatch import Graphs
from fastbatch.kernels.torch_internals import COMPILES_SIDE_EFFECTS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", range(3))
def test_batches_equal_pygs(pack, seed):
    samples = molecules(12, seed)
    store = pack(Graphs(samples, nodes="z", shift=SHIFT))
    for indices in ([0], [1, 0], *index_lists(seed, 12)):
        batch = store.collate(indices)
        assert_same(batch, molecule_batch(samples, indices))
        assert_owned(batch, store.device)


@pytest.mark.parametrize("name", [name for name in GRAPH_SETS if name != "IMDB-BINARY"])
def test_real_datasets_equal_pygs(real, name):
    dataset = real(name)[:300]
    store = fastbatch.pack(Graphs(dataset, "x", ["edge_index"]))
    assert_same(
        store.collate(range(len(dataset))), pyg_batch(dataset, range(len(dataset))).to_dict()
    )


def test_lists_arrays_and_numbers_are_tensors():
    plain = [
        {"z": [1, 8], "pos": [[0, 0], [1, 1]], "pairs": [], "e": 1, "ok": True, "tags": ["a"]},
        {"z": [6], "pos": [[0.5, 2]], "pairs": [[0, 0]], "e": 0.5, "ok": False, "tags": []},
    ]
    for i, sample in enumerate(plain):
        sample |= {"q": np.full((i + 1, 2), i, np.float32), "s": np.int32(i), "gap": None}
    batch = fastbatch.pack(Graphs(plain, "z", ["pairs"])).collate([0, 1])
    wanted = {"z": [1, 8, 6], "pos": [[0, 0], [1, 1], [0.5, 2]], "pairs": [[2, 2]], "e": [1, 0.5]}
    wanted = {key: torch.tensor(value) for key, value in {**wanted, "ok": [True, False]}.items()}
    wanted |= {"tags": [["a"], []], "q": torch.tensor([[0.0, 0], [1, 1], [1, 1]])}
    wanted |= {"s": torch.tensor([0, 1]).int(), "gap": None}
    assert_same(batch, wanted | {"batch": torch.tensor([0, 0, 1]), "ptr": torch.tensor([0, 2, 3])})


@pytest.mark.parametrize("key", ["edge_index", "bonds"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("counts", [(4, 5), (4, 4), (3, 3), (2, 0), (1, 1)])
def test_pairs_are_joined_along_their_edges(key, dim, counts):
    ends = [torch.randint(3, (2, count)).movedim(1, dim) for count in counts]
    graphs = Graphs([{"z": [1, 1, 1], key: each} for each in ends], "z", [key])
    assert_same(fastbatch.pack(graphs).collate([0, 1])[key], torch.cat([ends[0], ends[1] + 3], dim))


@pytest.mark.parametrize("dim", [0, -1])
def test_a_dimension_that_the_samples_do_not_show_is_asked_for(dim):
    angles = torch.randint(3, (3, 5))
    samples = [{"z": [1, 1, 1], "angles": angles}] * 2
    with pytest.raises(ValueError, match=r"cat_dim=\{'angles': 0\}\), or -1"):
        fastbatch.pack(Graphs(samples, "z", ["angles"]))
    store = fastbatch.pack(Graphs(samples, "z", ["angles"], cat_dim={"angles": dim}))
    for each in (store, fastbatch.pack([store[0], store[1]])):
        assert_same(each.collate([0, 1])["angles"], torch.cat([angles, angles + 3], dim))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("long_edge_index", [[0, 1, 2], [1, 2, 0]]),
        ("_idx_j", [2, 0]),
        ("bonds", [[0, 1]]),
        ("root_index", 2),
    ],
)
def test_a_key_of_indices_is_shifted_or_declared_to_be_none(key, value):
    samples, value = [{"z": [1, 1, 1], key: value}] * 2, torch.atleast_1d(torch.tensor(value))
    with pytest.raises(ValueError, match=f"{key} would not be shifted") as error:
        fastbatch.pack(Graphs(samples, "z"))
    for target, step in ("z", 3), (None, 0):
        assert f"shift={ {key: target} }" in str(error.value)
        store = fastbatch.pack(Graphs(samples, "z", {key: target}))
        dim = -1 if target and "edge_index" in key else 0
        for each in store, fastbatch.pack([store[0], store[1]]):
            assert_same(each.collate([0, 1])[key], torch.cat([value, value + step], dim))


def test_numbers_that_are_no_indices_need_no_declaration():
    sample = {"z": [1, 1], "_idx": [0], "class_index": 7, "bonds": [1], "refractive_index": 1.0}
    batch = fastbatch.pack(Graphs([sample] * 2, "z")).collate([0, 1])
    assert [batch[key].tolist() for key in list(sample)[1:]] == [[0, 0], [7, 7], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("key", "message"), [("name", "holds no numbers"), ("e", "is a number"), ("z", "one of its 1")]
)
def test_a_cat_dim_that_cannot_act_is_refused(key, message):
    with pytest.raises(ValueError, match=message):
        fastbatch.pack(Graphs([{"z": [1], "e": 1.0, "name": "a"}], "z", cat_dim={key: 1}))


def test_follow_batch_takes_a_key_of_objects_as_pyg_does():
    graphs = Graphs([{"z": [1, 1], "name": "a"}] * 2, "z")
    batch = fastbatch.pack(graphs, follow_batch=["name"]).collate([0, 1])
    assert (batch["name_batch"].tolist(), batch["name_ptr"].tolist()) == ([0, 1], [0, 1, 2])


def test_it_is_a_dataset_like_any_other():
    samples = molecules(9)
    graphs = Graphs(samples, "z", SHIFT)
    part, _ = random_split(graphs, [5, 4])
    store, order = fastbatch.pack(graphs), [*range(3, 9), 0, 1]
    for data, indices in [
        (part, part.indices),
        (graphs[2:6], range(2, 6)),
        (ConcatDataset([graphs[3:], graphs[:2]]), order),
        (ConcatDataset([store[3:], store[:2]]), order),
        ([graphs[i] for i in order], order),
    ]:
        (batch,) = fastbatch.Loader(data, 9)
        assert_same(batch, molecule_batch(samples, indices))
    batch, labels = fastbatch.pack((graphs, range(9))).collate([4, 2])
    assert_same([batch, labels], [molecule_batch(samples, [4, 2]), torch.tensor([4, 2])])
    assert not list(fastbatch.Loader(Graphs([], "z"), 2))
    loader = fastbatch.Loader(graphs, 9)
    samples.append(samples[3])
    assert_same(list(loader)[1], molecule_batch(samples, [3]))


def test_follow_batch_and_exclude_keys():
    samples = molecules(4)
    store = fastbatch.pack(Graphs(samples, "z", SHIFT), follow_batch=["i"], exclude_keys=["z"])
    batch, wanted = store.collate([3, 2]), molecule_batch(samples, [3, 2])
    assert batch.pop("i_batch").bincount().tolist() == [len(samples[i]["i"]) for i in (3, 2)]
    assert batch.pop("i_ptr")[-1] == len(batch["i"])
    assert_same(batch, {key: value for key, value in wanted.items() if key != "z"})


def test_dense_batches_are_dicts_too(pack):
    samples = molecules(6)
    graphs = [
        Data(
            x=s["z"], pos=s["pos"], edge_index=torch.stack([s["i"], s["j"]]), edge_attr=s["length"]
        )
        for s in samples
    ]
    store = pack(Graphs(samples, "z", SHIFT), dense=True, exclude_keys=["kj", "energy", "name"])
    ours, stock = (
        store.collate([4, 0, 3]),
        dense_batch(graphs, [4, 0, 3], ["x", "pos"], ["edge_attr"]),
    )
    names = {"z": "x", "pos": "pos", "adj": "adj", "length": "edge_attr", "mask": "mask"}
    assert_same(ours, {key: stock[theirs] for key, theirs in names.items()})


def test_budgets_and_padding(target):
    samples = molecules(12)
    store = fastbatch.pack(Graphs(samples, "z", SHIFT), **target)
    loader = fastbatch.Loader(store, 5, shuffle=True, pad=True, max_nodes=20, max_edges=40)
    seen = []
    for batch in loader:
        assert [len(batch[key]) for key in ("z", "node_mask", "j", "edge_mask", "energy")] == [
            20,
            20,
            40,
            40,
            6,
        ]
        indices = batch["energy"][batch["graph_mask"]].long().tolist()
        assert_same(fastbatch.unpad(batch), molecule_batch(samples, indices))
        # No padding points to what is real, and none has a length of 0.
        i, j = (batch[key][~batch["edge_mask"]] for key in "ij")
        assert not batch["node_mask"][torch.cat([i, j])].any()
        assert (batch["pos"][i] - batch["pos"][j]).norm(dim=1).min() > 1
        assert not batch["edge_mask"][
            batch["kj"][sum(len(samples[i]["kj"]) for i in indices) :]
        ].any()
        seen += indices
    assert sorted(seen) == list(range(12))
    assert fastbatch.suggest_budget(store, 4)["max_edges"] > 20


def test_a_padded_dict_is_refilled_copied_and_compiled(target):
    samples = molecules(8)
    for sample in samples:
        del sample["name"]
    loader = fastbatch.Loader(Graphs(samples, "z", SHIFT), 3, pad=True, **target)
    batch, store = next(iter(loader)), loader.store
    kept = copy.deepcopy(batch)
    refill = torch.compile(
        lambda at: store.collate(at, out=batch), fullgraph=COMPILES_SIDE_EFFECTS, backend="eager"
    )
    refill(torch.tensor([7, 4], device=store.device))
    batch["twice"] = batch["z"] * 2
    real = fastbatch.unpad(batch)
    assert_same(real.pop("twice"), real["z"] * 2)
    assert_same(real, molecule_batch(samples, [7, 4]))
    assert_same(fastbatch.unpad(kept), molecule_batch(samples, [0, 1, 2]))
    assert type(pickle.loads(pickle.dumps(batch))) is dict
    for other in (dict(kept), kept.copy(), type(kept)(kept), kept.to("cpu", non_blocking=False)):
        assert_same(fastbatch.unpad(other), molecule_batch(samples, [0, 1, 2]))
    with pytest.raises(TypeError, match=r"by its own \.to"):
        fastbatch.unpad({key: value.clone() for key, value in batch.items()})


def test_it_all_works_with_no_pyg(tmp_path):
    script = """
import pickle, sys
sys.modules["torch_geometric"] = None
import fastbatch, torch
samples = [{"z": [1] * n, "i": [0] * n, "j": [n - 1] * n, "y": n} for n in range(1, 21)]
store = pickle.loads(pickle.dumps(fastbatch.pack(fastbatch.Graphs(samples, "z", ["i", "j"]))))
paths = store.save_shards(sys.argv[1], 2_400)
assert len(paths) > 1
for options in ({}, {"dense": True}):
    loader = fastbatch.ShardLoader(paths, 8, True, max_nodes=60, pad=True, **options)
    found = [fastbatch.unpad(batch)["y"] for batch in loader]
    assert sorted(torch.cat(found).tolist()) == list(range(1, 21))
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"j": torch.tensor([7])}, "j of sample 2 points to row 7 of 'z', but that graph has 3"),
        ({"i": torch.tensor([-1])}, "i of sample 2 points to row -1"),
        ({"kj": torch.tensor([1])}, "kj of sample 2 points to row 1 of 'i', but that graph has 1"),
        ({"pos": torch.ones(3, 2)}, r"pos is .* in sample 0, but .*\[3, 2\] in sample 2"),
        ({"pos": "none"}, "pos is numbers in sample 0, but an object in sample 2"),
        ({"pos": [[1.0], [1.0, 2]]}, "pos of sample 2 cannot be a tensor"),
        ({"pos": torch.ones(2, 3)}, "pos of sample 2 has 2 rows, but z has 3"),
        ({"pos": torch.ones(())}, "pos is rows in sample 0, but a number in sample 2"),
        ({"more": 1}, "the key 'more' in sample 2, but not in sample 0"),
    ],
)
def test_a_bad_sample_is_named_with_its_field(change, message):
    zero = torch.tensor([0])
    good = {"z": torch.ones(3), "pos": torch.ones(3, 3), "i": zero, "j": zero, "kj": zero}
    with pytest.raises((ValueError, TypeError), match=message):
        fastbatch.pack(Graphs([good, good, good | change], "z", SHIFT))


def test_bad_arguments_are_refused():
    good = {"z": [1, 1], "n": 2, "i": [0.0], "edge_index": [[0], [1]]}
    for arguments, options, message in [
        ((good, "z"), {}, "takes a list of dicts"),
        (([good], "z", "i"), {}, r"Pass \['i'\]"),
        (([good], "z", {"i", "j"}), {}, "its order says"),
        (
            (
                [{"z": [1], "i": [0, 0], "j": [0]}, {"z": [1], "i": [0], "j": [0, 0]}],
                "z",
                ["i", "j"],
            ),
            {},
            "j of sample 0 has 1 rows",
        ),
        (([good], "atoms"), {}, "names the key 'atoms', but sample 0 has"),
        (([good], "n", ["edge_index"]), {}, "n is a number"),
        (([good], "z"), {}, "Pass shift={'edge_index': 'z'}"),
        (([{"z": [1, 1], "i": [0]}], "z", {"j": None}), {}, "names the key 'j'"),
        (([good], "z", ["edge_index", "i"]), {}, "i is in shift, but it is torch.float32"),
        (([{"z": [1], "batch": [0]}], "z"), {}, r"exclude_keys=\['batch'\]"),
        (([(1, 2)], "z"), {}, "sample 0 is a tuple"),
        (([good], "z"), {"transform": {"z": abs}}, "batch_transform"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fastbatch.pack(Graphs(*arguments), **options)


def test_the_advice_for_random_samples_can_be_followed():
    waters = [{"pos": torch.full((3, 3), float(i))} for i in range(4)]

    def jitter(graph):
        return {**graph, "pos": graph["pos"] + torch.rand_like(graph["pos"])}

    class Jittered:
        def __len__(self):
            return len(waters)

        def __getitem__(self, index):
            return jitter(waters[index])

    with pytest.raises(ValueError, match=r"Loader\(..., batch_transform=") as error:
        fastbatch.Loader(Graphs(Jittered(), "pos"), 4)
    assert " transform=" not in str(error.value)

    loader = fastbatch.Loader(Graphs(waters, "pos"), 4, batch_transform=jitter)
    torch.manual_seed(0)
    epochs = [next(iter(loader))["pos"] for _ in range(2)]
    torch.manual_seed(0)
    for epoch in epochs:
        assert torch.equal(epoch, torch.cat([Jittered()[i]["pos"] for i in range(4)]))
