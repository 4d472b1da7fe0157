"""A transform gets the sample that went in, and each sample its own transforms."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, pyg_batch, torch_batch
from torch.utils.data import ConcatDataset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

import fastbatch
from examples.data import InMemory, random_clouds
from fastbatch import Loader, ShardLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*in Python")
ROWS = torch.rand(4, 2)


def graph(n):
    pair, nested = (torch.ones(n), torch.ones(1)), {"a": torch.tensor(n), "b": n}
    return Data(x=torch.ones(n, 2), y=torch.tensor(n), n=n, half=n / 2, pair=pair, nested=nested)


def hetero(n):
    made = HeteroData(y=torch.tensor(n))
    made["atom"].x, made["atom"].charge = torch.ones(n, 2), n
    return made


SAMPLES = {
    "graphs": [graph(n) for n in (1, 3, 2)],
    "hetero": [hetero(n) for n in (1, 3, 2)],
    "EdgeIndex": [Data(edge_index=EdgeIndex([[0], [1]], sparse_size=(2, 2)), num_nodes=2)] * 3,
    "numbers": [1, 2, 3],
    "NumPy's numbers": list(np.arange(3, dtype="float32")),
    "arrays": list(ROWS[:3].numpy()),
    "one array": ROWS[:3].numpy(),
    "lists": [[1, 2], [3, 4], [5, 6]],
}


def seen_by_a_transform(data, wrap=lambda t: t, make=Loader):
    seen = []

    def look(sample):
        seen.append(sample)
        return sample

    list(make(data, 3, transform=wrap(look)))
    return seen[-3:]


@pytest.mark.parametrize("kind", SAMPLES)
def test_it_gets_the_sample_that_went_in(kind, tmp_path):
    pytest.importorskip("safetensors")
    samples, store = list(SAMPLES[kind]), fastbatch.pack(SAMPLES[kind])
    paths = tmp_path / "a", tmp_path / "b"
    store[:1].save(paths[0]), store[1:].save(paths[1])
    assert_same(seen_by_a_transform(pickle.loads(pickle.dumps(store))[:]), samples)
    assert_same(seen_by_a_transform(store, fastbatch.deterministic), samples)
    assert_same(seen_by_a_transform(paths, make=ShardLoader), samples)


def test_a_number_of_a_graph_from_a_store_has_no_dimension():
    sample = fastbatch.pack(SAMPLES["graphs"])[1]
    assert_same([sample.y, sample.n], [torch.tensor(3)] * 2)


class Own:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.transform(ROWS[index]) if self.transform else ROWS[index], index


def test_each_part_of_a_concatenation_keeps_its_transform():
    data, rows = ConcatDataset([Own(None), Own(torch.neg), Own(torch.exp)]), [9, 0, 5]
    store = pickle.loads(pickle.dumps(fastbatch.pack(data)))
    assert_same(store.subset(rows).collate(range(3)), torch_batch(data, rows))
    for given in data, store:
        squared = fastbatch.pack(given, transform=torch.square).collate(rows)[0]
        assert_same(squared, torch_batch(data, rows)[0].square())


def test_so_does_each_dataset_of_graphs():
    clouds = random_clouds(2, 3)
    data = ConcatDataset([InMemory(clouds, t) for t in (T.RandomScale((2, 2)), None)])
    assert_same(fastbatch.pack(data).collate([3, 0]), pyg_batch(data, [3, 0]))


def _noisy(row):
    return row + torch.rand(())


def test_freeze_keeps_one_result_of_a_stores_transform():
    store = fastbatch.pack(ROWS, transform=_noisy)
    store.collate([0])
    with pytest.raises(ValueError, match=r"store that applies _noisy.*freeze=True"):
        Loader(ConcatDataset([store, store]))
    for data in store, (store, ROWS), ConcatDataset([store, store]):
        loader = Loader(data, 4, freeze=True)
        assert_same(list(loader), list(loader))


def test_a_memory_format_that_cannot_be_given_is_refused():
    graphs, odd = [Data(x=torch.ones(2, 3, 4, 4))], torch.ones(1, 2, 2, 2).cfloat()
    for data, transform in (ROWS, None), (ROWS, torch.neg), (graphs, None), (odd, None):
        with pytest.raises(ValueError, match=r"memory_format.*Leave it out"):
            fastbatch.pack(data, transform=transform, memory_format=torch.channels_last)


class Noise:
    def __init__(self, seed):
        self.generators = np.random.default_rng(seed), random.Random(seed)
        self.own = torch.Generator().manual_seed(seed)

    def __call__(self, row):
        drawn = [each.random() for each in self.generators]
        return torch.tensor([*drawn, torch.rand((), generator=self.own)])


def test_a_transforms_own_generators_give_the_numbers_of_their_seed():
    loader, noise = Loader(ROWS, 3, transform=Noise(1)), Noise(1)
    noise(ROWS[0])  # a loader tries its transform when it is made
    assert_same(torch.cat([*loader, *loader]), torch.stack([noise(row) for row in [*ROWS, *ROWS]]))


@pytest.mark.parametrize(
    "make",
    [
        lambda t: Loader(ROWS, 2, seed=0, transform=t),
        lambda t: Loader(ROWS, 2, sampler=range(4), transform=t),
        lambda t: ShardLoader([ROWS, ROWS], 3, load=torch.clone, transform=t),
    ],
)
def test_a_transform_with_generators_of_its_own_resumes_exactly(make):
    loader, again = make(Noise(1)), make(Noise(2))
    next(batches := iter(loader))
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    next(iter(again))
    assert_same([list(again), list(again)], [list(batches), list(loader)])


def test_the_advice_for_a_transform_whose_state_cannot_be_resumed():
    calls = itertools.count()
    loader = Loader(ROWS, 2, transform=lambda row: row + next(calls))
    next(iter(loader))
    with pytest.raises(ValueError, match=r"state of its own.*call set_epoch and load no state"):
        loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert len(list(loader)) == 2
