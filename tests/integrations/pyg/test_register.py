import gc
import multiprocessing
import random
import re
import types
import weakref

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from oracle import DEVICE, assert_same, pyg_batch, tensors_of
from registered import compare, run
from torch.utils.data import ConcatDataset, Sampler, Subset, WeightedRandomSampler
from torch_geometric.data import Batch, Data, Dataset, InMemoryDataset
from torch_geometric.loader import DataLoader

from examples.data import InMemory, random_graphs, random_hetero_graphs
from examples.models import GIN, train_epoch
from fastbatch import deterministic
from fastbatch.pyg import register, status, unregister

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("tiny_passes_are_served"),
]


def graphs(count=12, seed=0):
    return random_graphs(count, nodes=3, features=2, seed=seed)


def epochs(loader, count=2):
    """Batches, with a draw of the model's after each."""
    return [(batch, torch.rand(1)) for _ in range(count) for batch in loader]


class OnDisk(Dataset):
    def len(self):
        return 5

    def get(self, idx):
        return graphs()[idx]


class OwnGet(InMemory):
    def get(self, idx):
        return super().get(idx).update({"number": idx})


class OwnLength(InMemory):
    def __len__(self):
        return 3


def _concatenation():
    dataset = InMemory(graphs())
    parts = [dataset[8:], graphs(3, seed=1), Subset(dataset, [1, 1]), InMemory(graphs(1, seed=2))]
    return Subset(ConcatDataset(parts), [9, 0, 7, 4, 3, -2])


SERVED = {
    "list": graphs,
    "tuple": lambda: tuple(graphs()),
    "dataset": lambda: InMemory(graphs()),
    "one graph": lambda: InMemory(graphs(1)),
    "slice": lambda: InMemory(graphs()).shuffle()[2:9],
    "subset": lambda: Subset(Subset(graphs(), [5, 3, 1, 1]), [3, 0]),
    "concatenation": _concatenation,
    "transform": lambda: InMemory(graphs(), T.Compose([T.NormalizeFeatures(), T.ToUndirected()]))[
        3:
    ],
    "heterogeneous": lambda: InMemory(random_hetero_graphs(5))[1:],
    "own length": lambda: OwnLength(graphs()),
}


@pytest.mark.parametrize("kind", SERVED)
def test_what_is_served_changes_no_batch_and_no_random_number(kind):
    def script():
        return epochs(DataLoader(SERVED[kind](), 5, shuffle=True, follow_batch=["x"]))

    assert compare(script) == []
    register()
    assert status(DataLoader(SERVED[kind]()))


class Drawing(Sampler):
    """Draws as it goes, so that reading it ahead would show."""

    def __iter__(self):
        torch.rand(1)
        return (int(torch.randint(12, ())) for _ in range(11))


def seed_worker(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(worker)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Drawing()},
        {"sampler": Drawing(), "num_workers": 1, "prefetch_factor": 3},
        {"sampler": Drawing(), "num_workers": 2, "persistent_workers": True},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True, "drop_last": True},
        {"shuffle": True, "num_workers": 1, "worker_init_fn": seed_worker},
    ],
    ids=lambda options: "-".join(options),
)
def test_samplers_draw_when_they_would_have(options):
    def script():
        loader = DataLoader(graphs(), 2, **options)
        iter(loader)
        return next(iter(loader)), torch.rand(1), epochs(loader)

    assert compare(script) == []


def test_no_sample_is_read_and_no_worker_started(monkeypatch):
    loader = DataLoader(InMemory(graphs()), 5, num_workers=2)  # made before the call
    register()
    assert status(loader)
    monkeypatch.setattr(Batch, "from_data_list", None)
    monkeypatch.setattr(InMemoryDataset, "get", None)
    monkeypatch.setattr(multiprocessing.Process, "start", None)
    assert [batch.num_graphs for batch in loader] == [5, 5, 2]


def test_a_loader_need_not_be_hashable():
    class Comparable(DataLoader):
        def __eq__(self, other):
            return True

    assert compare(lambda: epochs(Comparable(graphs(), 5))) == []


def test_autocast_is_not_frozen_into_a_transform():
    def script():
        points = [Data(pos=torch.randn(3, 2)) for _ in range(3)]
        loader = DataLoader(InMemory(points, T.LinearTransformation(torch.randn(2, 2))), 3)
        with torch.autocast("cpu"):
            first = list(loader)
        return first, list(loader)

    assert compare(script) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_editing_a_batchs_objects_reaches_the_dataset_only_without_workers(workers):
    def script():
        dataset = [Data(tags=[1], meta=types.SimpleNamespace(a=0), num_nodes=1)]
        for _ in range(2):
            for batch in DataLoader(dataset, num_workers=workers):
                batch.tags[0].append(2)
                batch.meta[0].a += 1
        return dataset[0].tags, dataset[0].meta.a

    assert compare(script) == []


def test_registering_nests_and_undoes():
    loader, before = DataLoader(graphs()), dict(vars(DataLoader))
    with register():
        store = status(loader).store
        with register():
            assert status(loader).store is store
        with register(freeze=True):
            assert status(DataLoader(OnDisk()))
        assert status(loader)
        assert not status(DataLoader(OnDisk()))
    assert "has not been called" in str(status(loader))
    register(), register(), unregister(), unregister()
    assert dict(vars(DataLoader)) == before
    assert "not PyG's DataLoader" in status(torch.utils.data.DataLoader([1])).reason


@pytest.mark.parametrize("kind", [list, InMemory])
def test_slices_share_one_store_which_is_freed_with_the_dataset(kind):
    register()
    dataset = kind(graphs())
    parts = [dataset, Subset(dataset, [3]), ConcatDataset([Subset(dataset, [1]), dataset])]
    loaders = [DataLoader(part, 4) for part in parts + ([] if kind is list else [dataset[5:]])]
    list(map(list, loaders))
    columns = [weakref.ref(status(each).store._engine.table.columns[0].data) for each in loaders]
    assert all(column() is columns[0]() for column in columns)
    del loaders, parts
    gc.collect()
    assert status(DataLoader(dataset)).store._engine.table.columns[0].data is columns[0]()
    survivor = dataset[0]
    del dataset
    gc.collect()
    assert columns[0]() is None
    assert survivor.num_nodes


def test_stores_of_lists_that_are_gone_do_not_pile_up():
    register()
    dataset, stores, parts = graphs(), [], [[] for _ in range(12)]
    for part, graph in zip(parts, dataset, strict=True):
        part.append(graph)
        stores.append(weakref.ref(status(DataLoader(part)).store))
    gc.collect()
    assert sum(store() is not None for store in stores) == 4


def test_slices_with_different_transforms_do_not_share():
    def script():
        dataset = InMemory(graphs())
        plain, looped = dataset[:6], dataset[6:]
        looped.transform = T.AddSelfLoops()
        return [epochs(DataLoader(part, 3)) for part in (plain, looped, plain)]

    assert compare(script) == []


def _changed(**fields):
    dataset = graphs(4)
    dataset[1].update(fields)
    return dataset


def _missing_type():
    dataset = random_hetero_graphs(3)
    del dataset[1]["a", "to", "b"]
    return dataset


def _jitter(graph):
    return graph.update({"x": graph.x + torch.rand(1)})


STOCK = {
    "on disk": (OnDisk, "on disk.*deterministic"),
    "own get": (lambda: OwnGet(graphs()), "way of its own.*deterministic"),
    "pairs": (
        lambda: [(graph, 1.5) for graph in graphs()],
        "does not hold graphs.*use fastbatch.Loader",
    ),
    "transform": (lambda: InMemory(graphs(), _jitter), "_jitter.*deterministic"),
    "inner transform": (lambda: ConcatDataset([graphs(), InMemory(graphs(), _jitter)]), "_jitter"),
    "extra key": (lambda: _changed(z=1), "'z' in sample 1"),
    "dtypes": (lambda: _changed(y=torch.ones(1)), "float32"),
    "stray edge": (lambda: _changed(edge_index=torch.tensor([[0], [50]])), "node 50"),
    "no edges": (lambda: _changed(edge_index=torch.empty(2, 0)), "collates wrongly"),
    "float edges": (lambda: InMemory(_changed(edge_index=torch.empty(2, 0))), "dtype=torch.long"),
    "grad": (lambda: _changed(y=torch.ones(1, requires_grad=True)), "requires grad"),
    "missing type": (_missing_type, "lacks the type"),
}


@pytest.mark.parametrize("kind", STOCK)
def test_what_is_not_served_takes_the_stock_path_with_one_warning(kind):
    make, reason = STOCK[kind]

    def script():
        dataset = make()
        return [epochs(DataLoader(dataset, 4)) for _ in range(2)]

    (message,) = compare(script)
    register()
    verdict = status(DataLoader(make()))
    assert not verdict.served
    assert verdict.reason in message
    assert re.search(reason, message)


def test_loaders_with_hooks_take_the_stock_path():
    def tamper(worker):
        torch.utils.data.get_worker_info().dataset[0].y = torch.tensor([7])

    def script():
        replaced = DataLoader(graphs(), 5)
        replaced.collate_fn = len
        return epochs(replaced), epochs(
            DataLoader(graphs(), 5, num_workers=1, worker_init_fn=tamper)
        )

    assert len(compare(script)) == 2


def test_a_dataset_that_is_too_large_takes_the_stock_path(monkeypatch):
    monkeypatch.setattr("fastbatch.base.memory.free_bytes", lambda device: 1000)
    (message,) = compare(lambda: epochs(DataLoader(graphs(), 5)))
    assert "too large" in message


def test_a_batch_that_would_overflow_is_left_to_pyg():
    graph = Data(edge_index=torch.ones(2, 1, dtype=torch.uint8), num_nodes=100)
    (message,) = compare(lambda: epochs(DataLoader([graph] * 6, 4), count=1))
    assert "uint8" in message


@pytest.mark.parametrize("change", ["private", "values"])
def test_another_version_of_pyg_is_noticed(change, monkeypatch):
    original = Batch.from_data_list.__func__

    def from_data_list(cls, *arguments, **options):
        batch = original(cls, *arguments, **options)
        if change == "private":
            batch._new_field = 1
        else:
            batch.ptr = batch.ptr.int()
        return batch

    monkeypatch.setattr(Batch, "from_data_list", classmethod(from_data_list))
    (message,) = compare(lambda: epochs(DataLoader(graphs(), 5)))
    assert "PyG" in message


@pytest.mark.parametrize("kind", ["on disk", "own get", "pairs"])
def test_freeze_serves_any_dataset(kind):
    assert compare(lambda: epochs(DataLoader(STOCK[kind][0](), 4)), freeze=True) == []


def test_freeze_leaves_a_random_transform_its_draws():
    dataset = InMemory(graphs(), _jitter)
    (message,) = compare(lambda: epochs(DataLoader(dataset, 4)), freeze=True)
    assert "_jitter draws random numbers" in message


def test_marking_one_transform_as_advised_leaves_the_others_their_augmentation():
    def script(mark):
        dataset = InMemory(graphs(), mark(lambda graph: graph.update({"x": graph.x * 2})))
        fixed, random = DataLoader(dataset, 4), DataLoader(InMemory(graphs(), _jitter), 4)
        return epochs(fixed), epochs(random), fixed

    stock, _ = run(lambda: script(lambda t: t))
    register()
    _, advice = run(lambda: script(lambda t: t))
    assert "<lambda>" in advice[0]
    assert "fastbatch.deterministic(transform)" in advice[0]
    ours, _ = run(lambda: script(deterministic))
    assert status(ours[0][2]).served
    assert_same([ours[0][:2], ours[1]], [stock[0][:2], stock[1]])


@pytest.mark.parametrize("kind", ["on disk", "own get"])
def test_a_dataset_that_is_marked_as_advised_is_served(kind):
    dataset = deterministic(STOCK[kind][0]())
    assert compare(lambda: epochs(DataLoader(dataset, 4, shuffle=True))) == []
    register()
    assert status(DataLoader(dataset, 4)).served


@pytest.mark.filterwarnings("ignore:fastbatch")
@pytest.mark.parametrize("kind", ["on disk", "pairs"])
def test_device_moves_the_batches_of_the_stock_path_too(kind):
    register(device="meta")
    loader = DataLoader(STOCK[kind][0](), 4, num_workers=1, persistent_workers=True)
    assert all(tensor.is_meta for tensor in tensors_of([list(loader), list(loader)]))


@pytest.mark.device
def test_device_keeps_the_store_there():
    register(device="auto")
    loader = DataLoader(graphs(), 12, pin_memory=DEVICE == "cuda")
    (batch,), _ = run(lambda: list(loader))[0]
    assert status(loader).store.device.type == batch.x.device.type == DEVICE
    assert_same(batch, pyg_batch(graphs(), range(12)))


def _flip_labels(dataset):
    dataset._data.y[::3] = 1 - dataset._data.y[::3]


def _drop_features(graph):
    return graph.update({"x": torch.nn.functional.dropout(graph.x, 0.2)})


RUNS = {
    "plain": ("NCI1", {}, True),
    "normalized": ("PROTEINS", {"use_node_attr": True, "transform": T.NormalizeFeatures()}, True),
    "random transform": ("NCI1", {"transform": _drop_features}, False),
    "weighted": ("NCI1", {}, True),
    "edited labels": ("NCI1", {}, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RUNS)
def test_a_seeded_run_ends_with_the_same_weights(real, kind):
    name, options, served = RUNS[kind]

    def script():
        dataset = real(name, **options)
        order = {"shuffle": True}
        if kind == "weighted":
            order = {"sampler": WeightedRandomSampler(dataset._data.y + 0.5, len(dataset))}
        loader, model = DataLoader(dataset, 128, **order), GIN(dataset.num_features, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            train_epoch(model, optimizer, loader)
            if kind == "edited labels":
                _flip_labels(dataset)
        return [parameter.detach() for parameter in model.parameters()]

    assert len(compare(script)) == (0 if served else 1)
