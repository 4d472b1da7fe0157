"""Data as people keep them give the stock loader's batches, or a message that names the cause."""

import collections
import pickle
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import assert_same, pyg_batch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader

import fastbatch
from examples.data import InMemory
from fastbatch import Loader

ROWS = torch.arange(12.0).view(6, 2)


class Each(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return self.read(i)


class Together(Each):
    def __getitem__(self, i):
        return self.read([i])[0]

    def __getitems__(self, indices):
        return self.read(indices)


class Pair(list):
    pass


class Record(collections.UserDict):
    source = None


class Table(Mapping):
    """Names give its columns, but it counts and iterates over rows, as a TensorDict does."""

    def keys(self):
        return ["x", "y"]

    def __len__(self):
        return 6

    def __iter__(self):
        return map(self.__getitem__, range(6))

    def __getitem__(self, key):
        columns = {"x": ROWS, "y": ROWS[:, 0]}
        return columns[key] if isinstance(key, str) else {k: v[key] for k, v in columns.items()}


class Frozen(Sequence):
    def __init__(self, items):
        self._items = tuple(items)

    def __len__(self):
        return len(self._items)

    def __getitem__(self, i):
        return self._items[i]


class Keyed(Dataset, dict):
    """Keeps its columns as its items."""

    def __len__(self):
        return 6

    def __getitem__(self, i):
        return {key: column[i] for key, column in self.items()}


class Listed(Dataset, tuple):
    __getitem__ = tuple.__getitem__


SAME = {
    "a deque": lambda: [collections.deque([row, f"{i}"]) for i, row in enumerate(ROWS)],
    "a UserList": lambda: [collections.UserList([row, 1]) for row in ROWS],
    "a ChainMap": lambda: [collections.ChainMap({"x": row}) for row in ROWS],
    "a Sequence": lambda: [Frozen([row, 1]) for row in ROWS],
    "ranges and buffers": lambda: [(range(i, i + 2), bytearray([i])) for i in range(4)],
    "a Dataset that is a dict": lambda: Keyed(x=ROWS, y=ROWS[:, 0]),
    "a subset of that": lambda: Subset(Keyed(x=ROWS), [3, 1]),
    "a Dataset that is a tuple": lambda: Listed(ROWS),
    "an array from __getitems__": lambda: Together(lambda indices: ROWS.numpy()[indices]),
    "numbers from __getitems__": lambda: Together(lambda indices: np.arange(6)[indices]),
    "a list's subclass": lambda: [Pair([row, i]) for i, row in enumerate(ROWS)],
    "an OrderedDict": lambda: [collections.OrderedDict(b=row, a=1) for row in ROWS],
    "a matrix": lambda: np.matrix(ROWS.numpy()),
    "a dict by position": lambda: {i: (ROWS[i], i) for i in (2, 0, 1)},
    "a table": Table,
    "int beside int64": lambda: ConcatDataset([[(1, 1.5)] * 3, [(np.int64(2), np.float64(2))] * 3]),
    "nothing masked": lambda: Each(lambda i: np.ma.masked_array(ROWS[i].numpy())),
    "a tuple from __getitems__": lambda: Together(lambda indices: ROWS[indices].unbind()),
    "a subset by an Index": lambda: Subset(TensorDataset(ROWS), pd.Index([3, 1, 4])),
    "a subset of a matrix": lambda: Subset(np.matrix(ROWS.numpy()), [3, 1]),
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", SAME)
def test_batches_are_the_stock_loaders(kind):
    assert_same(list(Loader(SAME[kind](), 2)), list(DataLoader(SAME[kind](), 2)))


def test_a_dict_by_position_is_samples_and_one_by_other_integers_is_refused():
    for samples in dict(enumerate(ROWS)), dict(enumerate(ROWS.tolist())):
        assert_same(list(Loader(samples, 4)), list(DataLoader(samples, 4)))
    data = {3: ROWS[0], 7: ROWS[1]}
    with pytest.raises(ValueError, match=r"list\(data.values\(\)\) for samples, or tuple"):
        Loader(data, 2)
    assert_same(list(Loader(list(data.values()), 2)), [ROWS[:2]])
    assert_same(list(Loader(tuple(data.values()), 2)), [[ROWS[0], ROWS[1]]])


@pytest.mark.parametrize("order", ["shuffled", "filtered", "named"])
def test_pandas_goes_by_position(order):
    frame = pd.DataFrame({"x": np.arange(8.0), "y": np.arange(8), "name": [*"abcdefgh"]})
    frame = {
        "shuffled": frame.sample(frac=1, random_state=0),
        "filtered": frame[frame.y > 2],
        "named": frame.set_index("name", drop=False),
    }[order]
    expected = [frame[key].tolist() for key in frame]
    ((x, y, names),) = Loader((frame[["x"]].to_numpy(), frame["y"], frame["name"]), 8)
    assert [x.flatten().tolist(), y.tolist(), list(names)] == expected
    (batch,) = Loader(dict(frame), 8)
    assert [batch["x"].tolist(), batch["y"].tolist(), list(batch["name"])] == expected
    for wrapped in Subset(frame["y"], [2, 0]), Subset(ConcatDataset([frame["y"]]), [2, 0]):
        assert next(iter(Loader(wrapped, 8))).tolist() == expected[1][2::-2]
    assert_same(next(iter(Loader(frame, 8))), batch)


@pytest.mark.parametrize(
    "read",
    [
        lambda ids: [torch.arange(max(ids) + 1) <= i for i in ids],
        lambda ids: list(ROWS[ids] - ROWS[ids].mean(0)),
    ],
    ids=["pads", "centres"],
)
def test_samples_that_depend_on_their_batch_are_refused(read):
    with pytest.raises(ValueError, match=r"__getitems__.*alone than among others"):
        Loader(Together(read), 2)


@pytest.mark.parametrize(
    ("kind", "rule", "sample"),
    [
        (float, torch.tensor, 0.5),
        (torch.Tensor, torch.cat, ROWS[0]),
        (torch.Tensor, lambda batch: torch.stack(batch) * 2, ROWS[0]),
        (range, lambda batch: torch.tensor([len(item) for item in batch]), range(2)),
    ],
)
def test_a_rule_of_the_users_for_the_stock_collation_is_named(monkeypatch, kind, rule, sample):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: rule(batch))
    with pytest.raises((ValueError, TypeError), match="default_collate_fn_map"):
        Loader([(sample, 1)] * 4, 2)
    assert_same(list(Loader(["a", "b"], 2)), [["a", "b"]])


@pytest.mark.parametrize(
    "data", [ROWS, ROWS.numpy(), TensorDataset(ROWS), Subset(TensorDataset(ROWS), [2, 1])]
)
def test_so_is_a_rule_for_rows_that_are_packed_unread(monkeypatch, data):
    monkeypatch.setitem(default_collate_fn_map, range, lambda batch, collate_fn_map: batch)
    assert_same(list(Loader(data, 2)), list(DataLoader(data, 2)))
    monkeypatch.setitem(
        default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.stack(batch).half()
    )
    with pytest.raises(ValueError, match=r"float16.*default_collate_fn_map"):
        Loader(data, 2)


def test_samples_that_differ_only_by_rounding_with_their_batch_are_taken():
    def read(ids):
        return [{"x": ROWS[i] * (1 + 2e-7 * (len(ids) > 1)), "name": f"{i}"} for i in ids]

    torch.testing.assert_close(next(iter(Loader(Together(read), 6)))["x"], ROWS)


def test_columns_under_integer_keys_stay_columns_where_they_can_be_no_samples():
    (batch,) = Loader(dict(pd.DataFrame(ROWS.numpy())), 6)
    assert_same(batch, {0: ROWS[:, 0], 1: ROWS[:, 1]})
    (batch,) = Loader({0: TensorDataset(ROWS), 1: TensorDataset(-ROWS)}, 6)
    assert_same(batch, {0: [ROWS], 1: [-ROWS]})


def test_an_attribute_that_differs_between_samples_is_named():
    records = [Record(x=i) for i in range(9)]
    for record in records:
        record.source = "one file"
    assert [batch.source for batch in Loader(records, 2)] == ["one file"] * 5
    records[3].source = "another"
    with pytest.raises(ValueError, match=r"Record.*0 and 3.*'source'.*plain dict"):
        Loader(records, 2)
    assert len(Loader(list(map(dict, records)), 2)) == 5


class Mirror(dict):
    """Has its items as attributes too, and a private one."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items, _note=f"note {items['x']}")


def test_no_batch_has_an_attribute_of_another_batchs_sample():
    store = fastbatch.pack([Mirror(x=i, name=f"secret{i}") for i in range(3)]).subset([1, 2])
    batch = store.collate([0, 1])
    assert (batch.x.tolist(), batch.name, batch._note) == ([1, 2], ["secret1", "secret2"], None)
    assert b"secret0" not in pickle.dumps(store)


def test_a_deque_survives_files_padding_and_indexing(tmp_path):
    samples = [collections.deque([row, i], maxlen=2) for i, row in enumerate(ROWS)]
    fastbatch.pack(samples).save(tmp_path / "file")
    store, stock = fastbatch.load(tmp_path / "file"), next(iter(DataLoader(samples, 6)))
    for batch in store.collate(range(6)), fastbatch.unpad(next(iter(Loader(store, 8, pad=True)))):
        assert_same(batch, stock)
    assert store.collate([0]).maxlen == 2
    assert_same(store[4][0], ROWS[4])


def test_namedtuples_with_other_fields_are_not_joined_by_position():
    one, other = collections.namedtuple("A", "x y"), collections.namedtuple("B", "y x")
    with pytest.raises(ValueError, match=r"\('y', 'x'\) in sample 1"):
        Loader([one(1, 2), other(2, 1), *[one(1, 2)] * 9], 2)


def test_masked_values_are_still_refused():
    with pytest.raises((ValueError, TypeError), match="mask"):
        Loader(Each(lambda i: np.ma.masked_array([1.0, 2.0], mask=[False, i == 4])), 2)


def test_a_first_graph_may_have_one_sorted_edge():
    edges = [[0], [1]], [[0, 1], [1, 2]]
    indices = [EdgeIndex(each, sparse_size=(3, 3), sort_order="row") for each in edges]
    graphs = [Data(x=torch.ones(3, 1), edge_index=index) for index in indices]
    assert_same(list(Loader(graphs, 2)), list(GraphLoader(graphs, 2)))


def test_a_type_that_has_only_a_count_splits():
    graphs = [HeteroData(atom={"x": ROWS[:n]}, ring={"num_nodes": n + 1}) for n in (2, 3)]
    batch = fastbatch.pack(graphs).collate([1, 0])
    assert [graph["ring"].num_nodes for graph in batch.to_data_list()] == [4, 3]
    assert batch["ring"].batch.tolist() == pyg_batch(graphs, [1, 0])["ring"].batch.tolist()


def test_what_pyg_fails_on_too_is_named():
    graphs = [HeteroData(atom={"x": ROWS}) for _ in range(3)]
    graphs[0]["ring"].x = graphs[2]["ring"].x = ROWS
    with pytest.raises(ValueError, match="'ring' for only 2 of its 3"):
        fastbatch.pack(InMemory(graphs))
    with pytest.raises((ValueError, TypeError), match="cube"):
        fastbatch.pack([Data(num_nodes=n, cube=torch.ones(n, 2, 2).to_sparse()) for n in (2, 3)])
