"""Under `register`, an edit between epochs shows in the next, as it does without."""

import collections
import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, pyg_batch
from registered import compare, run
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory, random_graphs, random_hetero_graphs
from fastbatch.kernels.cpu.digest import digest
from fastbatch.pyg import register, status

pytestmark = [
    pytest.mark.filterwarnings("ignore:It is not recommended"),
    pytest.mark.usefixtures("tiny_passes_are_served"),
]


def graphs():
    dataset = random_graphs(8, nodes=3, features=4)
    for i, graph in enumerate(dataset):
        graph.name, graph.tags, graph.array = str(i), [i], np.zeros(2)
        graph.x = graph.x[:, 1:]  # not contiguous
    return dataset


def edited(make, edit, **options):
    def script():
        dataset = make()
        loader = DataLoader(dataset, 3, shuffle=True, **options)
        first = pickle.loads(pickle.dumps(list(loader)))  # PyG's batches share arrays with the data
        edit(dataset)
        return first, list(loader), list(loader)

    return script


def assign(target, key, value):
    target[key] = value


LIST_EDITS = {
    "replace": lambda d: d[2].update({"y": torch.tensor([7])}),
    "in place": lambda d: d[2].x.mul_(2),
    "through data": lambda d: d[2].x.data[-1, -1:].add_(1),
    "through numpy": lambda d: (
        assign(d[7].edge_index.numpy(), (1, -1), 0) or d[7].y.numpy().fill(5)
    ),
    "set data": lambda d: setattr(d[2].y, "data", torch.tensor([7])),
    "set data to a view": lambda d: [setattr(g.x, "data", g.x.data[:, :2]) for g in d],
    "reshape": lambda d: [graph.y.unsqueeze_(0) for graph in d],
    "share memory": lambda d: d[2].y.share_memory_().numpy().fill(5),
    "append": lambda d: d.append(graphs()[0]),
    "another's storage": lambda d: vars(d[2]).update(vars(d[3])),
    "another's __dict__": lambda d: object.__setattr__(d[2], "__dict__", vars(d[3])),
    "another's mapping": lambda d: vars(d[2]._store).update(_mapping=d[3]._store._mapping),
    "remove": lambda d: d.pop(),
    "reorder": lambda d: d.reverse(),
    "new key": lambda d: [graph.update({"z": 1}) for graph in d],
    "drop key": lambda d: [graph.pop("name") for graph in d],
    "string": lambda d: d[2].update({"name": "new"}),
    "inner list": lambda d: d[2].tags.append(1),
    "array": lambda d: d[2].array.fill(1),
}


@pytest.mark.parametrize("edit", LIST_EDITS)
def test_edits_of_a_list(edit):
    assert compare(edited(graphs, LIST_EDITS[edit])) == []


def _edit_the_cache(dataset):
    dataset._data_list[2].y = torch.tensor([7])


DATASET_EDITS = {
    "in place": lambda d: d._data.y.add_(1),
    "through an item": lambda d: d[2].x.mul_(2),
    "through numpy": lambda d: d._data.y.numpy().fill(5),
    "last edge through data": lambda d: d._data.edge_index.data[1, -1:].add_(1).remainder_(2),
    "through the data property": lambda d: d.data.update({"y": d._data.y + 1}),
    "new data": lambda d: setattr(d, "data", d._data.clone().update({"y": d._data.y + 1})),
    "an item's copy": lambda d: d[2].update({"y": torch.tensor([7])}),
    "items' data": lambda d: [setattr(g.y, "data", g.y.data + 2) for g in d],
    "all of the cache": lambda d: [g.update({"z": 1}) for g in d._data_list],
    "the cache": _edit_the_cache,
    "inner list": lambda d: d._data.tags[2].append(1),
    "new transform": lambda d: setattr(d, "transform", T.AddSelfLoops()),
    "transform's option": lambda d: setattr(d.transform, "value", 2.0),
    "indices": lambda d: setattr(d, "_indices", [5, 1]),
}


@pytest.mark.parametrize("edit", DATASET_EDITS)
@pytest.mark.parametrize("cached", [False, True])
def test_edits_of_a_dataset(edit, cached):
    def make():
        dataset = InMemory(graphs(), T.Constant() if "transform" in edit else None)
        return dataset if not cached or list(dataset) else None

    assert compare(edited(make, DATASET_EDITS[edit])) == []


def test_edits_of_other_datasets():
    def hetero():
        return random_hetero_graphs(4)

    for make, edit in [
        (hetero, lambda d: d[1]["b"].update({"x": d[1]["b"].x + 1})),
        (hetero, lambda d: [graph["new"].update({"num_nodes": 1}) for graph in d]),
        (lambda: InMemory(hetero()), lambda d: d._data["b"].x.numpy().fill(1)),
        (
            lambda: [g.update({"queue": collections.deque([g.y + 1])}) for g in graphs()],
            lambda d: d[1].queue[0].add_(1),
        ),
        (lambda: Subset(graphs(), [1, 2]), lambda d: d.indices.append(7)),
    ]:
        assert compare(edited(make, edit)) == []


def test_an_edit_through_one_slice_reaches_the_others():
    def script():
        dataset = InMemory(graphs())
        loaders = DataLoader(dataset[:4], 4), DataLoader(dataset[4:], 4)
        first = list(map(list, loaders))
        dataset._data.y.numpy()[6] = 9
        return first, list(map(list, loaders))

    assert compare(script) == []


@pytest.mark.parametrize("cached", [False, True])
def test_an_edit_that_pygs_cache_would_hide_is_served(cached):
    dataset = InMemory(graphs())
    loader = DataLoader(dataset, 8)

    def script():
        labels = []
        for label in (1, 2, 3):
            dataset._data.y = torch.full((8,), label)
            labels += [batch.y.tolist() for batch in loader]
            list(dataset if cached else ())
        return labels

    with register():
        (labels, _), messages = run(script)
    assert (labels, messages) == ([[1] * 8, [2] * 8, [3] * 8], [])


AFTERWARDS = {
    "index": lambda d: [d[i] for i in range(8)],
    "deepcopy": lambda d: list(DataLoader(copy.deepcopy(d), 8)),
    "pickle": lambda d: list(DataLoader(pickle.loads(pickle.dumps(d)), 8)),
    "pack": lambda d: fastbatch.pack(d).collate(range(8)),
    "stock path": lambda d: list(torch.utils.data.DataLoader(d, 8, collate_fn=list)),
}


@pytest.mark.parametrize("use", AFTERWARDS)
@pytest.mark.parametrize("batches", [0, 1, 3])
def test_a_served_dataset_is_left_with_the_cache_that_pyg_would_leave(use, batches):
    def script():
        dataset = InMemory(graphs())
        loader = DataLoader(ConcatDataset([graphs()[:1], dataset]), 3, shuffle=True)
        list(itertools.islice(loader, batches))
        dataset._data.y = dataset._data.y + 5
        return dataset._data_list is None, AFTERWARDS[use](dataset)

    assert compare(script) == []


@pytest.mark.parametrize("kind", [list, InMemory])
def test_asking_for_gradients_of_the_inputs_takes_the_stock_path(kind):
    def script():
        dataset = kind(graphs())
        loader = DataLoader(dataset, 8)
        list(loader)
        inputs = [graph.x.requires_grad_() for graph in dataset]
        next(iter(loader)).x.square().sum().backward()
        return [x.grad for x in inputs]

    (message,) = compare(script)
    assert "requires grad" in message


def test_an_edit_before_the_first_epoch_or_under_workers_is_as_in_pyg():
    def script():
        dataset = InMemory(graphs())
        dataset[0]  # cached, so that it keeps its label
        dataset._data.y = dataset._data.y + 5
        return list(DataLoader(dataset, 8))

    def replace(dataset):
        dataset._data.y = dataset._data.y + 1

    assert compare(script) == []
    assert compare(edited(lambda: InMemory(graphs()), replace, num_workers=1)) == []


def test_persistent_workers_see_no_edit():
    script = edited(graphs, LIST_EDITS["replace"], num_workers=1, persistent_workers=True)
    assert compare(script) == []


def within_an_epoch(make, edit):
    def script():
        batches = iter(DataLoader(dataset := make(), 2))
        first = pickle.loads(pickle.dumps(next(batches)))
        edit(dataset)
        return first, list(batches), list(DataLoader(dataset, 2))

    return script


@pytest.mark.parametrize("edit", [name for name in LIST_EDITS if name != "remove"])
def test_an_edit_of_a_list_within_an_epoch_is_seen(edit):
    make = lambda: [*graphs(), *graphs()[:1]]  # noqa: E731
    assert compare(within_an_epoch(make, LIST_EDITS[edit])) == []


@pytest.mark.parametrize("edit", [name for name in DATASET_EDITS if name != "indices"])
def test_an_edit_of_a_dataset_within_an_epoch_is_seen(edit):
    def make():
        list(dataset := InMemory(graphs(), T.Constant() if "transform" in edit else None))
        return dataset

    assert compare(within_an_epoch(make, DATASET_EDITS[edit])) == []


@pytest.mark.parametrize("wrap", [list, InMemory, lambda d: ConcatDataset([d[40:], d[:40]])])
def test_an_edit_of_one_graph_among_many_is_seen_and_then_packed(wrap):
    def script():
        loader = DataLoader(dataset := wrap(random_graphs(100, nodes=3, features=2)), 10, True)
        list(loader)
        dataset[51].x.numpy()[-1, -1] = 7
        return list(loader), list(loader), loader

    assert compare(lambda: script()[:2]) == []
    with register():
        assert status(script()[2]).store.collate([51]).x[-1, -1] == 7


@pytest.mark.parametrize("kind", [list, InMemory])
def test_without_an_edit_nothing_is_packed_again(kind):
    register()
    with torch.inference_mode():
        dataset = kind(graphs())
    loader = DataLoader(dataset, 8)
    store = status(loader).store
    for _ in range(2):
        assert_same(list(loader), [pyg_batch(dataset, range(8))])
    assert status(loader).store is store


def test_a_dataset_that_is_repaired_is_served_again():
    fastbatch.pyg.register()
    loader = DataLoader(dataset := graphs())
    dataset[3].odd = 1
    assert not status(loader)
    del dataset[3].odd
    assert status(loader)


def test_the_checksum_sees_every_bit_and_every_swap():
    zeros, seen = torch.zeros(75, dtype=torch.uint8), set()
    for position in range(75):
        for bit in range(8):
            seen.add(digest(zeros.index_fill(0, torch.tensor(position), 1 << bit)))
    assert len(seen | {digest(zeros)}) == 75 * 8 + 1
    pairs = list(map(torch.tensor, itertools.combinations(range(0, 300, 5), 2)))
    for dtype in (torch.int64, torch.float32):
        labels = torch.zeros(300, dtype=dtype)
        assert len({digest(labels.index_fill(0, pair, 1)) for pair in pairs}) == len(pairs)


def test_a_graph_that_takes_the_state_of_its_transformed_copy_is_served_anew():
    register()
    loader = DataLoader(dataset := graphs(), 8)
    expected = pyg_batch(list(map(T.Constant(), dataset)), range(8))
    list(loader)
    for graph in dataset:
        vars(graph).update(vars(T.Constant()(graph)))
    assert_same(list(loader), [expected])


@pytest.mark.parametrize("cached", [False, True])
def test_a_write_outside_a_slice_that_is_later_undone_is_not_kept(cached):
    def script():
        dataset = InMemory(graphs())
        first = list(dataset) if cached else list(DataLoader(dataset, 8))
        label = dataset._data.y.data[7].clone()
        dataset._data.y.data[7] = -1
        part = list(DataLoader(dataset[:3], 8, follow_batch=["x"]))
        dataset._data.y.data[7] = label
        return len(first), part, list(DataLoader(dataset, 8, follow_batch=["x"]))

    assert compare(script) == []


def _many():
    return random_graphs(60, nodes=3, features=2)


def _columns_of_a_table():
    return [Data(x=part) for part in torch.rand(6, 120).split(2, 1)]


IN_MID_EPOCH = {
    "indices": (lambda: Subset(_many(), list(range(60))), lambda d: d.indices.reverse()),
    "a tensor of them": (lambda: Subset(_many(), torch.arange(60)), lambda d: d.indices.zero_()),
    "other indices": (
        lambda: Subset(_many(), range(60)),
        lambda d: setattr(d, "indices", [0] * 60),
    ),
    "another dataset": (
        lambda: Subset(_many(), range(60)),
        lambda d: setattr(d, "dataset", d.dataset[::-1]),
    ),
    "parts": (lambda: ConcatDataset([_many(), _many()[::-1]]), lambda d: d.datasets.reverse()),
    "a part's indices": (
        lambda: ConcatDataset([_many(), Subset(_many(), list(range(9)))]),
        lambda d: d.datasets[1].indices.reverse(),
    ),
    "a slice's": (lambda: InMemory(_many())[list(range(60))], lambda d: d._indices.reverse()),
    "views of edges": (lambda: list(InMemory(_many())), lambda d: d[41].edge_index.data.zero_()),
    "strided features": (_columns_of_a_table, lambda d: d[41].x.numpy().fill(0)),
}


@pytest.mark.parametrize("name", IN_MID_EPOCH)
def test_wrappers_and_strided_tensors_are_watched_in_mid_epoch(name):
    make, edit = IN_MID_EPOCH[name]

    def script():
        first = list(loader := DataLoader(data := make(), 8))
        served.append(status(loader).served)
        next(batches := iter(loader))
        edit(data)
        return first, list(batches), list(loader)

    served = []
    assert (compare(script), served) == ([], [False, True])


def test_a_strided_tensor_that_has_moved_is_not_read_where_it_was():
    def script():
        data = _many()
        data[41].x = torch.rand(len(data[41].x), 4_000_000)[:, :2]  # its memory is unmapped
        first = list(loader := DataLoader(data, 8))
        data[41].share_memory_()
        return first, list(loader)

    assert compare(script) == []
