"""Any dataset with `__len__` and `__getitem__`, and transforms."""

import random

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, pyg_batch, torch_batch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from torch_geometric.data import Data

import fastbatch
from examples.data import InMemory, random_graphs, random_rows
from fastbatch.stages.transforms import known

INDICES = [3, 0, -1]
GLOBAL_RNG = np.random.default_rng(0)


class Made(Dataset):
    def __init__(self, make, count=5):
        self.make, self.count, self.reads = make, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        self.reads.append(i)
        return self.make(i % self.count)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (torch.full((3, 4, 4), i, dtype=torch.uint8), i),
        lambda i: {"image": np.full((2, 2), i / 2), "label": {"id": i, "text": str(i)}, "w": i / 3},
    ],
)
def test_each_sample_is_read_once_and_collated_as_by_torch(pack, make):
    dataset = Made(make)
    store = pack(dataset)
    assert dataset.reads == list(range(5))
    assert_same(store.collate(INDICES), torch_batch(dataset, INDICES))


def test_graphs_with_labels_and_pairs_of_graphs():
    graphs = random_graphs(5, nodes=3)
    for make in (lambda i: (graphs[i], i / 2), lambda i: (graphs[i], graphs[-i])):
        assert_same(fastbatch.pack(Made(make)).collate(INDICES), pyg_batch(Made(make), INDICES))


def test_concatenations_and_subsets_nest():
    rows = random_rows(4)
    inner = ConcatDataset([Subset(rows, [3, 1]), Made(lambda i: rows[i], 3), [rows[0]]])
    dataset = Subset(ConcatDataset([rows, inner]), [9, 0, 4, 7, -2, 5, 7])
    assert_same(fastbatch.pack(dataset).collate(range(7)), torch_batch(dataset, range(7)))
    graphs = InMemory(random_graphs(4), T.AddSelfLoops())
    both = ConcatDataset([graphs[2:], random_graphs(2, seed=1)])
    assert_same(fastbatch.pack(both).collate(INDICES), pyg_batch(both, INDICES))


def test_overridden_readers_are_used():
    class Doubling(list):
        def __getitem__(self, i):
            return 2 * super().__getitem__(i)

    class Together(InMemory):
        def __getitems__(self, indices):
            return [self[i].update({"y": 9}) for i in indices]

    assert fastbatch.pack(Doubling([1, 2])).collate([1]).tolist() == [4]
    assert fastbatch.pack(Together(random_graphs(3))).collate([2, 0]).y.tolist() == [9, 9]


def test_a_dataset_that_reuses_a_buffer_is_refused():
    tensor, array, mapping, graph = torch.zeros(2), np.zeros(2), {}, Data()
    for make in [
        tensor.fill_,
        lambda i: (array.fill(i), array)[1:],
        lambda i: mapping.update(k=i) or mapping,
        lambda i: graph.update({"y": torch.tensor(i)}),
    ]:
        with pytest.raises(ValueError, match="reuses a buffer"):
            fastbatch.pack(Made(make), freeze=True)
    assert fastbatch.pack(Made(lambda i: (tensor, float("nan")))).collate([1])[0].shape == (1, 2)


def test_a_stream_is_refused():
    class Stream(IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            yield 1

    with pytest.raises(TypeError, match="cannot be packed"):
        fastbatch.pack(Stream())


def test_only_a_slow_read_shows_progress(capsys, monkeypatch):
    fastbatch.pack(Made(float, 200))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("fastbatch.sources.progress._SLOW_SECONDS", 0)
    fastbatch.pack(Made(float, 200))
    assert capsys.readouterr().err.endswith("[####################] 200/200 samples\n")


def _private(generator, draw):
    return lambda i: draw(generator)


RANDOM = {
    "python": lambda i: random.random(),
    "numpy": lambda i: np.random.rand(),
    "torch": lambda i: torch.rand(()),
    "late": lambda i: random.random() if i == 4 else 0.0,
    "result unused": lambda i: random.random() > 2,
    "private python": _private(random.Random(0), random.Random.random),
    "private numpy": _private(np.random.default_rng(0), lambda g: g.random()),
    "private legacy numpy": _private(np.random.RandomState(0), lambda g: g.rand()),
    "private torch": _private(torch.Generator(), lambda g: torch.rand((), generator=g)),
    "module's": lambda i: GLOBAL_RNG.random(),
    "fresh numpy": lambda i: np.random.default_rng().random(),
    "fresh torch": lambda i: torch.Generator().seed() % 2,
    "fresh for some": lambda i: np.random.default_rng().random() if i == 4 else 0.0,
    "fresh python": lambda i: random.Random().random(),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_dataset_is_frozen_only_on_request(kind):
    dataset, before = Made(RANDOM[kind]), (random.getstate(), torch.get_rng_state())
    with pytest.raises(ValueError, match=r"random numbers.*transform=t.*freeze=True"):
        fastbatch.pack(dataset)
    assert_same((random.getstate(), torch.get_rng_state()), before)
    loader = fastbatch.Loader(dataset, 5, freeze=True)
    assert_same(list(loader), list(loader))


def test_a_generator_that_is_seeded_by_the_index_or_unused_is_no_obstacle():
    dataset = Made(lambda i: np.random.default_rng(i).random() + random.Random(i).random())
    dataset.unused = np.random.default_rng()
    assert_same(fastbatch.pack(dataset).collate(INDICES), torch_batch(dataset, INDICES))


class MyNormalize(T.NormalizeFeatures):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomFlip(0),
        lambda graph: graph,
        MyNormalize(),
        T.Compose([T.Center(), T.RandomJitter(1)]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*in Python")
def test_other_transforms_are_frozen_only_on_request(transform):
    dataset = InMemory([Data(pos=torch.randn(3, 2)) for _ in range(4)], transform)
    for data in (dataset, ConcatDataset([Subset(dataset, [0])])):
        assert "transformed by" in repr(fastbatch.Loader(data).store)
    loader = fastbatch.Loader(dataset, 4, freeze=True)
    assert "transformed by" not in repr(loader.store)
    assert_same(list(loader), list(loader))


def test_a_transform_whose_use_is_unclear_needs_freeze():
    dataset = Made(float)
    dataset.transform, dataset.target_transform = None, abs
    with pytest.raises(ValueError, match="transform abs"):
        fastbatch.pack(dataset)


ARGUMENTS = {
    "AddRandomWalkPE": [3],
    "Compose": [[T.Center(), T.Compose([T.Distance()])]],
    "LinearTransformation": [torch.eye(3) * 2],
    "OneHotDegree": [30],
    "RadiusGraph": [1.0],
    "SIGN": [2],
    "ToDense": [6],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", known._DETERMINISTIC["torch_geometric.transforms."])
def test_each_listed_transform_draws_nothing_edits_nothing_and_is_applied(name):
    def graph():
        ring = torch.tensor([[0, 1, 1, 2, 2, 3, 3, 4, 4, 5], [1, 0, 2, 1, 3, 2, 4, 3, 5, 4]])
        fields = {"pos": torch.randn(6, 2 if name == "Polar" else 3), "norm": torch.randn(6, 3)}
        return Data(x=torch.rand(6, 3), edge_index=ring, face=ring[:1, :3].T, **fields)

    dataset = InMemory([graph() for _ in range(4)], getattr(T, name)(*ARGUMENTS.get(name, [])))
    before = dataset._data.clone()
    try:
        expected = pyg_batch(dataset, INDICES)
    except ImportError as error:
        pytest.skip(f"PyG needs another package for it: {error}")
    assert_same(fastbatch.pack(dataset).collate(INDICES), expected)
    assert_same(dataset._data, before)


@pytest.mark.device
def test_the_collater_takes_indices():
    graphs = random_graphs(5)
    collater = fastbatch.pyg.Collater(graphs, follow_batch=["x"], device="auto")
    batches = list(DataLoader(range(5), batch_size=3, collate_fn=collater))
    assert_same(batches, [pyg_batch(graphs, i, follow_batch=["x"]) for i in ([0, 1, 2], [3, 4])])
    with pytest.raises(TypeError, match=r"range\(len\(dataset\)\)"):
        list(DataLoader(graphs, collate_fn=collater))


@pytest.mark.device
def test_torchvisions_deterministic_transforms_need_no_freeze():
    torchvision = pytest.importorskip("torchvision")
    for kit in (torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")):
        steps = [kit.Resize(4), kit.PILToTensor(), kit.ConvertImageDtype(torch.float32)]
        dataset = torchvision.datasets.FakeData(5, (3, 8, 8), transform=kit.Compose(steps))
        assert_same(fastbatch.pack(dataset).collate([3, 0]), torch_batch(dataset, [3, 0]))
