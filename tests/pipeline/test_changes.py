"""Each pass of a `Loader` serves its dataset as it is then, as the stock loader's does."""

import collections
import copy
import dataclasses
import itertools
import os
import pickle
import sys
import time
import warnings
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader

import fastbatch
from examples.data import InMemory, random_graphs, random_hetero_graphs
from fastbatch import Convert, Graphs, Loader, Ragged, Sampler

pytestmark = pytest.mark.filterwarnings("ignore:It is not recommended")
outside = collections.Counter()


class Negatives(Dataset):
    shift = 0

    def __init__(self, count=100):
        self.split, self.count = 0, count
        self.resample()

    def resample(self):
        self.items = torch.randint(10**6, (2, self.count))

    def __len__(self):
        return self.items.shape[1]

    def __getitem__(self, i):
        outside["reads"] += 1
        return i, self.items[self.split, i] + outside["shift"] + self.shift


class Cached(Negatives):
    """Reading changes its attributes, and not its samples."""

    def __getitem__(self, i):
        self.latest = [i]
        return super().__getitem__(i)


class Nested(Negatives):
    def __getitem__(self, i):
        return {"pairs": [[j, j] for j in range(70)], "last": {"y": outside["shift"]}}


class Keyed(Negatives):
    def __getitem__(self, i):
        return {f"key {outside['shift']}": i}


class Sparse(Negatives):
    def __getitem__(self, i):
        return Data(num_nodes=2, adj=(torch.eye(2) * (1 + outside["shift"])).to_sparse())


class Chunked(Negatives):
    """It keeps the last chunk that it has read."""

    number = None

    def __getitem__(self, i):
        outside["reads"] += 1
        if self.number != i // 10:
            self.number, self.chunk = i // 10, self.items[0, i // 10 * 10 :].clone()
        return self.chunk[i % 10]


class Recent(Negatives):
    """It keeps the last few samples that it has read."""

    def __getitem__(self, i):
        kept = vars(self).setdefault("kept", {})
        kept.setdefault(i, None)
        if len(kept) > 8:
            del kept[next(iter(kept))]
        return super().__getitem__(i)


class Labels:
    def __init__(self):
        self.labels = [0] * 100

    def __len__(self):
        return 100

    def __getitem__(self, i):
        return self.labels[i]


class Wrapping(Negatives):
    def __init__(self):
        super().__init__()
        self.inner = Labels()

    def __getitem__(self, i):
        return self.inner[i]


def put(target, key, value):
    target[key] = value


def _graphs():
    return random_graphs(50, nodes=3, features=2)


def _flat():
    return InMemory(random_graphs(600, nodes=6, features=8))


def _special():
    graphs = _graphs()
    for graph in graphs:
        graph.adj = torch.eye(graph.num_nodes).to_sparse()
        graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)
    return graphs


CHANGES = {
    "a list grows": (lambda: [1, 2], lambda d: d.append(3)),
    "a long list shrinks": (lambda: list(range(100)), list.pop),
    "a list is reordered": (lambda: list(range(100)), list.reverse),
    "negatives are resampled": (Negatives, Negatives.resample),
    "the split is switched": (Negatives, lambda d: setattr(d, "split", 1)),
    "under a subset": (lambda: Subset(Negatives(), [5, 7]), lambda d: d.dataset.resample()),
    "a pool grows": (lambda: Subset(torch.arange(9), [5, 7]), lambda d: d.indices.append(1)),
    "under a concatenation": (
        lambda: ConcatDataset([Negatives(), Negatives()]),
        lambda d: d.datasets[1].resample(),
    ),
    "tensors are replaced": (
        lambda: TensorDataset(torch.rand(50)),
        lambda d: setattr(d, "tensors", (torch.rand(50),)),
    ),
    "samples are written": (
        lambda: [(x, 1) for x in torch.rand(50, 2)],
        lambda d: d[7][0].add_(1),
    ),
    "graphs are relabelled": (_graphs, lambda d: [g.update({"y": g.y + 1}) for g in d]),
    "special graphs are written": (_special, lambda d: [g.x.add_(1) for g in d]),
    "types are written": (lambda: random_hetero_graphs(3), lambda d: d[1]["a"].x.add_(1)),
    "flat labels are written": (lambda: InMemory(_graphs()), lambda d: d._data.y.add_(1)),
    "one label is written": (_flat, lambda d: put(d._data.y.numpy(), 333, 9)),
    "one node is written": (_flat, lambda d: d[333].x[0].add_(1)),
    "all nodes are written through data": (_flat, lambda d: d._data.x.data.add_(1)),
    "cached graphs get other data": (_flat, lambda d: [setattr(g.y, "data", g.y + 1) for g in d]),
    "graphs that were cached before do": (
        lambda: (list(d := _flat()), d)[1],
        lambda d: [setattr(g.y, "data", g.y + 1) for g in d],
    ),
    "all edges are written through NumPy": (_flat, lambda d: d._data.edge_index.numpy()[1].fill(0)),
    "a slice is written": (lambda: _flat()[300:], lambda d: d._data.x.data.add_(1)),
    "a transform is set": (_flat, lambda d: setattr(d, "transform", T.Constant())),
    "its option is set": (
        lambda: InMemory(_graphs(), T.Constant()),
        lambda d: setattr(d.transform, "value", 2.0),
    ),
    "an empty list fills": (list, lambda d: d.append(3)),
    "one of many is replaced": (lambda: list(range(1_000)), lambda d: put(d, 501, 0)),
    "one graph is written through NumPy": (_graphs, lambda d: d[21].x.numpy().fill(3)),
    "one dict of many is edited": (
        lambda: [{"x": [i, 5]} for i in range(300)],
        lambda d: put(d[77]["x"], 0, 1),
    ),
    "a split of tensors is written": (
        lambda: Subset(TensorDataset(torch.rand(900, 3)), range(1, 900, 2)),
        lambda d: d.dataset.tensors[0].data[433].zero_(),
    ),
    "a tensor is resized": (lambda: torch.rand(9, 2), lambda d: d.resize_(3, 6)),
    "one item of its own is written": (Negatives, lambda d: put(d.items.numpy(), (0, 41), 1)),
    "its class is edited": (type("Own", (Negatives,), {}), lambda d: setattr(type(d), "shift", 1)),
    "a global is edited": (Negatives, lambda d: outside.update(["shift"])),
    "a late part of all samples changes": (Nested, lambda d: outside.update(["shift"])),
    "their key changes": (Keyed, lambda d: outside.update(["shift"])),
    "their sparse tensors change": (Sparse, lambda d: outside.update(["shift"])),
    "what it wraps is no Dataset": (Wrapping, lambda d: put(d.inner.labels, 41, 7)),
    "one with a cache is written": (Cached, lambda d: d.items[0, 41].zero_()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_pass_and_nothing_else_packs(change):
    make, edit = CHANGES[change]
    loader = Loader(dataset := make(), 64)
    store, first = loader.store, copy.deepcopy(list(loader))
    assert_same(list(loader), first)
    assert loader.store is store
    edit(dataset)
    assert len(loader) == len(GraphLoader(dataset, 64))
    second, store = list(loader), loader.store
    assert_same(list(loader), second)
    assert loader.store is store
    assert_same(second, list(GraphLoader(dataset, 64)))


def _frame(library=pd):
    numbers = np.arange(600)
    return library.DataFrame({"a": numbers, "b": numbers / 2, "name": list(map(str, numbers))})


COLUMNS = {
    "a column is replaced": (lambda: {"y": np.arange(9)}, lambda d: put(d, "y", np.ones(9))),
    "a column is added": (lambda: {"y": np.arange(9)}, lambda d: put(d, "z", np.ones(9))),
    "all columns grow": (lambda: ([1], ["a"]), lambda d: [c.append(c[0]) for c in d]),
    "a shared and a copied one": (
        lambda: (torch.arange(600), list(range(600))),
        lambda d: [put(c, 301, -1) for c in d],
    ),
    "one tensor, shared and copied": (
        lambda: (Subset(x := torch.arange(600), range(599, -1, -1)), x),
        lambda d: put(d[1].numpy(), 301, -1),
    ),
    "a transposed array is written": (lambda: np.zeros((3, 900)).T, lambda d: put(d, 433, 1)),
    "strided arrays are written": (
        lambda: [{"x": column} for column in np.zeros((40, 300), "f4").T],
        lambda d: d[77]["x"].fill(1),
    ),
    "a cell of pandas": (_frame, lambda d: put(d.loc, (301, "b"), 0.25)),
    "a string of pandas": (_frame, lambda d: put(d.loc, (301, "name"), "new")),
    "a frame is sorted": (_frame, lambda d: d.sort_values("name", inplace=True)),
    "a frame is renamed": (_frame, lambda d: d.rename(columns={"a": "c"}, inplace=True)),
    "a category": (
        lambda: _frame().astype({"name": "category", "a": "Int64"}),
        lambda d: put(d.loc, (301, "name"), "7"),
    ),
    "a nullable integer": (
        lambda: _frame().astype({"a": "Int64"}),
        lambda d: put(d.loc, (301, "a"), 7),
    ),
    "a list in a cell": (
        lambda: pd.DataFrame({"ids": [[i, i] for i in range(600)]}),
        lambda d: put(d["ids"][301], 0, 7),
    ),
    "a cell of polars": (lambda: _frame(pl), lambda d: put(d, (301, "b"), 0.25)),
    "a cast of polars": (
        lambda: _frame(pl),
        lambda d: d.replace_column(0, d["a"].cast(pl.Float32)),
    ),
    "a sparse matrix": (lambda: scipy.sparse.eye(600, format="csr"), lambda d: put(d.data, 301, 2)),
    "a sequence grows": (lambda: Ragged([[1], [2]]), lambda d: d.rows[1].append(3)),
    "a mean": (
        lambda: Convert(torch.rand(9, 2), torch.float32, torch.zeros(2)),
        lambda d: d.mean.add_(1),
    ),
    "a dict of a graph": (
        lambda: Graphs([{"z": [1.0] * i} for i in range(1, 5)], "z"),
        lambda d: d.samples[2]["z"].append(2.0),
    ),
}


@pytest.mark.parametrize("change", COLUMNS)
def test_a_change_of_a_column_shows_too(change):
    make, edit = COLUMNS[change]
    loader = Loader(data := make(), 1_000)
    store, first = loader.store, list(loader)
    assert loader.store is store
    edit(data)
    assert len(loader.dataset) == len(Loader(data).store)
    assert_same(second := list(loader), list(Loader(data, 1_000)))
    with pytest.raises(AssertionError):
        assert_same(second, first)


def test_one_write_through_data_to_a_large_flat_tensor_shows_after_refresh():
    loader = Loader(dataset := _flat(), 1_000)
    dataset[333].x.data.fill_(7)
    loader.refresh()
    assert_same(list(loader), list(GraphLoader(dataset, 1_000)))


def test_reading_an_in_memory_dataset_is_no_change():
    loader = Loader(dataset := _flat(), 64)
    store = loader.store
    for count in 1, 600:
        list(dataset[:count]), list(loader)
    assert loader.store is store


@pytest.mark.parametrize("weights", [list, torch.tensor, np.array, pd.Series])
def test_edited_weights_take_effect_with_no_packing(weights):
    loader = Loader([5, 6], 4, weights=(given := weights([0.0, 1.0])))
    store = loader.store
    assert next(iter(loader)).tolist() == [6, 6]
    given[0], given[1] = 1.0, 0.0
    assert (next(iter(loader)).tolist(), loader.store) == ([5, 5], store)


@pytest.mark.parametrize("packed", [False, True])
def test_an_edited_transform_takes_effect(packed):
    graphs, transform = _graphs(), T.Compose([T.Constant()])
    loader = Loader(fastbatch.pack(graphs) if packed else graphs, 64, transform=transform)
    list(loader)
    transform.transforms[0].value = 2.0
    transform.transforms.append(T.AddSelfLoops())
    assert_same(list(loader), list(GraphLoader(list(map(transform, graphs)), 64)))


@pytest.mark.parametrize("kind", [Cached, Chunked, Recent])
def test_what_reading_changes_is_no_edit_for_any_split(kind):
    parts = torch.utils.data.random_split(dataset := kind(), [60, 40])
    loaders = [Loader(part, 16) for part in parts]
    stores = [loader.store for loader in loaders]
    for _ in range(3):
        list(map(list, loaders)), dataset[7]
    assert [loader.store for loader in loaders] == stores
    dataset.items[0].add_(1), dataset[0], dataset[99]
    assert_same(list(loaders[0]), list(DataLoader(parts[0], 16)))


@pytest.mark.filterwarnings("ignore:.*in Python")
def test_a_transform_that_counts_its_calls_is_no_edit():
    @dataclasses.dataclass
    class Count:
        calls: int = 0

        def __call__(self, row):
            self.calls += 1
            return row

    store = (loader := Loader(list(torch.rand(4, 2)), 2, transform=Count())).store
    list(loader), list(loader)
    assert loader.store is store


def test_a_dataset_that_is_read_again_in_each_epoch_says_so_unless_frozen():
    def epochs(**options):
        loader = Loader(dataset := Negatives(), 200, **options)
        for _ in range(5):
            dataset.losses = torch.rand(100)
            assert_same(list(loader), list(DataLoader(dataset, 200)))

    with pytest.warns(UserWarning, match=r"last 3 epochs.*freeze=True") as caught:
        epochs()
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        epochs(freeze=True)


def test_the_weights_of_a_marked_transform_are_watched():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False))
    loader = Loader(rows := [torch.ones(2)], 1, transform=fastbatch.deterministic(layers))
    layers[0].weight.zero_()
    assert_same(list(loader), [layers(rows[0])[None]])


def test_the_pixels_of_pil_images_are_watched():
    images = [Image.new("L", (2, 2)) for _ in range(3)]
    loader = Loader(images, 3, transform=fastbatch.deterministic(lambda image: np.array(image)))
    images[1].putpixel((0, 0), 9)
    assert next(iter(loader)).sum((1, 2)).tolist() == [0, 9, 0]


def test_attributes_that_cannot_be_examined_are_passed_over(tmp_path):
    np.savez(tmp_path / "all.npz", x=np.arange(3)), np.save(tmp_path / "x.npy", np.arange(3))
    dataset = Negatives()
    dataset.lazy, dataset.gone = torch.nn.UninitializedParameter(), weakref.proxy(Negatives())
    dataset.closed = np.load(tmp_path / "x.npy", mmap_mode="r")
    dataset.closed._mmap.close()
    with np.load(tmp_path / "all.npz") as dataset.archive:
        store = (loader := Loader(dataset, 64)).store
        assert_same(list(loader), list(DataLoader(dataset, 64)))
    assert loader.store is store


class Mapped(Negatives):
    def __getitem__(self, i):
        return self.rows[i] + 0


def _mapped(path, wrap=lambda rows: rows):
    np.save(path, np.ones((100, 2_000), "f4"))
    dataset = Mapped()
    dataset.rows = wrap(array := np.load(path, mmap_mode="r+"))
    return dataset, array


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a tensor's mapping is not known")
@pytest.mark.parametrize("fate", ["closed", "cut"])
@pytest.mark.parametrize("kind", ["an array", "a tensor", "samples"])
def test_a_mapped_file_that_is_gone_gives_an_error_and_no_signal(tmp_path, kind, fate):
    wrap = {"an array": np.asanyarray, "a tensor": torch.from_numpy}.get(kind)
    dataset, array = _mapped(path := tmp_path / "x.npy", wrap or np.asanyarray)
    data = dataset if wrap else list(map(torch.from_numpy, array))
    loader, copied = Loader(data, 64), Loader(fastbatch.pack(data, copy=True), 64)
    first = list(loader)
    array._mmap.close() if fate == "closed" else os.truncate(path, 0)
    with pytest.raises(ValueError, match=r"closed or cut short.*copy=True"):
        list(loader)
    assert_same(list(copied), first)
    if wrap:
        dataset.rows = _mapped(path, wrap)[0].rows
        assert_same(list(loader), first)


def test_a_file_that_is_written_through_another_mapping_is_read_again(tmp_path):
    dataset, writable = _mapped(path := tmp_path / "x.npy")
    writable[:], dataset.rows = 2, np.load(path, mmap_mode="r")
    loader = Loader(dataset, 100)
    writable[7] = 3
    assert next(iter(loader))[7, 0] == 3


def test_skipping_batches_works_in_a_pass_that_packs_again():
    accelerate = pytest.importorskip("accelerate")
    loader = Loader(pool := [0, 1, 2, 3], 2)
    pool[3] = 7
    assert [batch.tolist() for batch in accelerate.skip_first_batches(loader, 1)] == [[2, 7]]


def test_a_worker_init_fn_that_would_edit_the_dataset_is_refused():
    def start(worker):
        torch.utils.data.get_worker_info().dataset.split = 1

    with pytest.raises(ValueError, match="Do the same to the dataset before"):
        Loader(Negatives(), 64, num_workers=1, worker_init_fn=start)
    stock = list(DataLoader(dataset := Negatives(), 64, num_workers=1, worker_init_fn=start))
    dataset.split = 1
    assert_same(list(Loader(dataset, 64)), stock)


@pytest.mark.parametrize("option", ["freeze", "copy"])
def test_freeze_and_copy_keep_the_samples_until_the_length_changes(option):
    loader = Loader(dataset := Negatives(), 200, **{option: True})
    first = list(loader)
    dataset.resample()
    assert_same(list(loader), first)
    dataset.count += 1
    dataset.resample()
    assert_same(list(loader), list(DataLoader(dataset, 200)))


def test_a_sample_that_differs_at_each_read_is_refused_unless_frozen():
    class Clock(Negatives):
        def __getitem__(self, i):
            return time.perf_counter_ns()

    with pytest.raises(ValueError, match=r"differs when it is read again.*freeze=True"):
        Loader(Clock(), 200)
    loader = Loader(Clock(), 200, freeze=True)
    assert_same(list(loader), list(loader))


def test_a_dataset_that_can_no_longer_be_read_needs_freeze(tmp_path):
    class Files(Negatives):
        def __getitem__(self, i):
            return (tmp_path / "sample").read_text()

    (tmp_path / "sample").write_text("a")
    loader, frozen = Loader(Files(2), 2), Loader(Files(2), 2, freeze=True)
    (tmp_path / "sample").unlink()
    with pytest.raises(RuntimeError, match=r"FileNotFoundError.*freeze=True"):
        list(loader)
    assert list(frozen) == [["a", "a"]]


def test_an_unpickled_loader_keeps_its_position_and_sees_edits():
    loader = Loader(list(range(8)), 2, True, seed=0)
    list(itertools.islice(loader, 2))
    loader.load_state_dict(loader.state_dict())
    clone = pickle.loads(pickle.dumps(loader))
    clone.dataset[:] = range(10, 18)
    assert_same(list(clone), [batch + 10 for batch in loader])


def test_a_state_loads_into_a_loader_whose_dataset_has_grown_since_it_was_made():
    stopped, resumed = Loader(list(range(8)), 2), Loader(pool := [0], 2)
    list(itertools.islice(stopped, 3))
    pool += range(1, 8)
    resumed.load_state_dict(stopped.state_dict())
    assert [batch.tolist() for batch in resumed] == [[6, 7]]


def test_an_edit_that_the_store_shares_is_served_without_a_word():
    loader = Loader((x := torch.zeros(4), y := np.zeros(4)), 4)
    x += 1
    y += 2
    assert [column.tolist() for column in next(iter(loader))] == [[1] * 4, [2] * 4]


def test_the_check_reads_a_few_samples_and_no_random_number():
    reads = []
    for dataset in Negatives(100), Negatives(10_000):
        loader = Loader(dataset, 64)
        outside["reads"], state = 0, torch.get_rng_state()
        list(loader)
        reads.append(outside["reads"])
        assert torch.equal(torch.get_rng_state(), state)
    assert 0 < reads[0] == reads[1] <= 8


def test_resampling_each_epoch_trains_as_the_stock_loader_does():
    def trained(make):
        torch.manual_seed(0)
        loader = make(Negatives(), 16, generator=torch.Generator())
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(3):
            loader.dataset.count += 10
            loader.dataset.resample()
            for _, items in loader:
                optimizer.zero_grad(), (weight - items).square().mean().backward(), optimizer.step()
        return weight.detach()

    assert_same(trained(Loader), trained(DataLoader))


@pytest.mark.parametrize("options", [{}, {"max_nodes": 20}, {"pad": True}], ids=str)
def test_the_seed_and_the_epoch_go_on(options):
    kept, refreshed, edited = (Loader(_graphs(), 8, True, seed=3, **options) for _ in range(3))
    for _ in range(3):
        assert_same([list(refreshed), list(edited)], [list(kept)] * 2)
        refreshed.refresh()
        edited.dataset[0] = edited.dataset[0].clone()


def test_packing_that_fails_raises_in_each_pass_until_it_is_put_right():
    loader = Loader(pool := [1, 2], 4, weights=[0, 1])
    pool.append(3)
    for call in loader.refresh, lambda: list(loader), lambda: list(loader):
        with pytest.raises(ValueError, match="weights"):
            call()
    loader.refresh(weights=[0, 0, 1])
    assert next(iter(loader)).tolist() == [3, 3, 3]


def test_a_sampler_that_was_set_later_stays():
    loader = Loader(pool := [0, 1, 2, 3], 4)
    loader.sampler = Sampler(loader.store, 4, rank=1, world_size=2)
    pool.reverse()
    assert next(iter(loader)).tolist() == [2, 0]
    pool += [4, 5]
    with pytest.raises(ValueError, match="Set one for 6 first"):
        list(loader)
    loader.sampler = Sampler(6, 4, rank=1, world_size=2)
    assert next(iter(loader)).tolist() == [2, 0, 5]
