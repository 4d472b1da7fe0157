"""A loader pickles as its arguments, its data and its state, and as none of our insides."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from oracle import assert_same
from torch.utils.data import RandomSampler
from torch_geometric.data import Data
from torch_geometric.transforms import RandomJitter

import fastbatch
from fastbatch import Loader, Ragged, ShardLoader
from fastbatch.epochs import ranks
from fastbatch.store import building

Y = torch.arange(9)
TEXT = [[i] * (1 + i % 4) for i in range(9)]
GRAPHS = [Data(pos=torch.full((1 + i % 3, 2), float(i))) for i in range(9)]


def shards(data, **options):
    return ShardLoader([data[:4], data[4:]], 2, True, load=fastbatch.pack, **options)


MAKERS = {
    "in order": lambda: Loader((Y, Y), 2),
    "weighted": lambda: Loader(Y, 2, weights=Y, generator=torch.Generator()),
    "padded under a budget": lambda: Loader(GRAPHS, shuffle=True, max_nodes=6, pad=True),
    "grouped": lambda: Loader(Ragged(TEXT, pad_value=1), 2, True, group_by_length=True),
    "draws": lambda: Loader(GRAPHS, 2, rank=1, world_size=2, transform=RandomJitter(1.0)),
    "sampler=": lambda: Loader(Y, 2, sampler=RandomSampler(Y, generator=torch.Generator())),
    "batch_sampler=": lambda: Loader(GRAPHS, batch_sampler=[[0], [2]], transform=RandomJitter(1.0)),
    "our sampler=": lambda: Loader(Y, 2, sampler=fastbatch.DistributedSampler(Y, 2, 0)),
    "batch_transform": lambda: Loader(Y, 2, batch_transform=torch.neg),
    "shards": lambda: shards(Y),
    "weighted, padded shards": lambda: shards(GRAPHS, weights=Y, max_nodes=6, pad=True),
    "Sampler": lambda: fastbatch.Sampler(fastbatch.pack(Y), 2, True),
    "a loader's sampler": lambda: Loader(GRAPHS, max_nodes=6).sampler,
    "RandomSampler": lambda: fastbatch.RandomSampler(Y, generator=torch.Generator()),
}


@pytest.fixture(params=MAKERS)
def begun(request):
    made = MAKERS[request.param]()
    next(iter(made))
    return made


def our_globals(pickled):
    """Protocol 2 names each in one opcode."""
    found = (argument for op, argument, _ in pickletools.genops(pickled) if op.name == "GLOBAL")
    return {name.replace(" ", ".") for name in found if name.startswith("fastbatch")}


def test_a_pickle_names_only_public_classes(begun):
    public = {f"fastbatch.{name}" for name in fastbatch.__all__} | {"fastbatch.store.Store"}
    assert set() < our_globals(pickle.dumps(begun, 2)) <= public


def test_so_does_that_of_a_datamodule():
    pytest.importorskip("lightning")
    module = fastbatch.lightning.DataModule(Y, Y, batch_size=2, batch_transform=torch.neg)
    module.setup("fit")
    names = {name.rpartition(".")[2] for name in our_globals(pickle.dumps(module, 2))}
    assert names == {"DataModule", "Loader", "Sampler", "Store"}


@pytest.mark.parametrize("resumed", [False, True])
def test_a_copy_goes_on_as_the_original_does(begun, resumed):
    if resumed:
        begun.load_state_dict(begun.state_dict())
    torch.save(begun, file := io.BytesIO())
    copies = [copy.deepcopy(begun), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert [each.state_dict() for each in copies] == [begun.state_dict()] * 2
    assert_same([[list(each), list(each)] for each in copies], [[list(begun), list(begun)]] * 2)


def test_a_peek_at_a_resumed_loader_costs_its_copy_nothing():
    whole, loader = list(Loader(Y, 2, True, seed=0)), Loader(Y, 2, True, seed=0)
    loader.load_state_dict({**loader.state_dict(), "position": 4})
    next(iter(loader))
    assert_same(list(pickle.loads(pickle.dumps(loader))), whole[2:])


def test_unpickling_neither_packs_nor_waits_for_other_ranks(monkeypatch):
    made = [Loader(GRAPHS, 2, True, distributed=True), shards(GRAPHS, distributed=True, pad=True)]
    pickled = pickle.dumps(made)
    for module, name in (building, "Builder"), (ranks, "agree"), (ranks.Ranks, "shared"):
        monkeypatch.setattr(module, name, None)
    monkeypatch.setattr(ranks, "group_size", lambda: 2)
    assert [each.state_dict() for each in pickle.loads(pickled)] == [
        each.state_dict() for each in made
    ]


def test_shards_that_were_measured_are_not_loaded_for_that_again(monkeypatch):
    pickled = pickle.dumps(loader := shards(GRAPHS, max_nodes=6, pad=True))
    expected = len(loader)
    monkeypatch.setattr(building, "Builder", None)
    assert len(pickle.loads(pickled)) == expected


def test_a_pickle_from_a_newer_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fastbatch.formats.upgrades.FORMAT", 99)
        pickled = pickle.dumps(Loader(Y, 2))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        pickle.loads(pickled)


class Gets(Loader):
    def __getstate__(self):
        return {name: value for name, value in self.__dict__.items() if name != "log"}


class Sets(Loader):
    def __setstate__(self, state):
        self.__dict__.update(state, log=None)


class Both(Gets, Sets):
    def __init__(self, data, *arguments):
        self.store, self._state, self._dataset = fastbatch.pack(data), "its own", None
        super().__init__(self.store, *arguments)


class Slots(fastbatch.Sampler):
    __slots__ = ("note",)


@pytest.mark.parametrize("kind", [Gets, Sets, Both, Slots])
def test_a_subclass_may_pickle_in_its_own_way(kind):
    made = kind(9 if kind is Slots else Y, 2, True)
    made.note = "kept"
    next(iter(made))
    clone = pickle.loads(pickle.dumps(made))
    assert (type(clone), clone.note, clone.state_dict()) == (kind, "kept", made.state_dict())
    assert_same(list(clone), list(made))


class Noise:
    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self, row):
        return row + torch.rand((), generator=self.generator)


@pytest.mark.filterwarnings("ignore:Noise is no transform")
@pytest.mark.parametrize("make", [Loader, shards])
def test_an_unpickled_loaders_state_has_its_transforms_generator(make):
    loader = make(Y.float(), transform=Noise())
    loader.sampler.owner = loader
    assert "transforms" in pickle.loads(pickle.dumps(loader)).state_dict()
    assert len([*iter(pickle.loads(pickle.dumps(loader.sampler)).owner)]) == len([*iter(loader)])
