"""Frames, Hugging Face datasets, TensorDicts, dataclasses and sparse matrices."""

import dataclasses
import datetime
import pickle
import subprocess
import sys
from typing import Any

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import tensordict
import torch
from oracle import assert_owned, assert_same, torch_batch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import fastbatch
from fastbatch import Convert, Loader, Ragged

# The one that is ignored comes from torch 2.4's own loader.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*np.bool_:DeprecationWarning")
ROWS = [4, 0, 4, 2]


def in_chunks(columns):
    """Several chunks, none of which starts at the start of its buffer."""
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, 1), table.slice(1, 2), table.slice(3)])


def shuffled_labels(columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis(range(len(frame))[::-1])


FRAMES = {
    "pandas": shuffled_labels,
    "pandas over Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "Arrow": in_chunks,
    "Arrow batch": pa.record_batch,
}
frames = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
NUMBERS = {
    "a": np.float32([0.5, -0.0, np.inf, 3, 4]),
    "b": np.int16([5, 6, 7, 8, -9]),
    "c": np.array([True, False, True, True, False]),
}
WORDS = [*"vwxyz"]


@frames
def test_a_frame_alone_is_a_dict_of_its_columns(frame):
    lists = [[i, i + 1] for i in range(5)]
    batch = fastbatch.pack(frame({**NUMBERS, "word": WORDS, "pair": lists})).collate(ROWS)
    expected = {key: torch.from_numpy(column[ROWS]) for key, column in NUMBERS.items()}
    expected |= {"word": [WORDS[i] for i in ROWS], "pair": torch.tensor(lists)[ROWS]}
    assert_same(batch, expected)


@frames
def test_a_frame_among_columns_is_one_matrix(frame):
    table = frame(NUMBERS)
    x = torch.from_numpy(np.stack(list(NUMBERS.values()), 1))
    assert x.dtype == torch.float32
    y = torch.from_numpy(NUMBERS["b"])
    assert_same(fastbatch.pack((table, table["b"])).collate(ROWS), [x[ROWS], y[ROWS]])
    assert_same(fastbatch.pack({"x": table}).collate(ROWS), {"x": x[ROWS]})
    assert_same(fastbatch.pack(Convert(table, torch.float64)).collate(ROWS), x[ROWS].double())
    with pytest.raises(TypeError, match=r"data\[0\] is a frame.*column 'word'.*Drop it"):
        fastbatch.pack((frame({**NUMBERS, "word": WORDS}), y))


@pytest.mark.parametrize("order", "CF")
def test_a_matrix_of_many_blocks_of_rows(order):
    x = np.asarray(np.random.default_rng(0).random((20_000, 9)), order=order)
    (ours,) = fastbatch.pack((pd.DataFrame(x, copy=False),)).collate(range(len(x)))
    assert_same(ours, torch.tensor(x))


@frames
def test_splits_and_empty_frames(frame):
    table = frame({**NUMBERS, "word": WORDS})
    part = random_split(table, [3, 2])[0]
    assert_same(next(iter(Loader(part, 5))), fastbatch.pack(table).collate(part.indices))
    assert list(Loader(table[:0], 2)) == list(Loader((table[:0], table["a"][:0]), 2)) == []
    assert len(Loader(table, 2).dataset) == 5
    with pytest.raises(TypeError, match="their library's concat"):
        fastbatch.pack(ConcatDataset([table, table]))


def test_columns_of_numbers_are_not_copied():
    column = np.arange(8.0)
    table, matrix = pa.table({"a": column}), np.zeros((8, 2))
    pandas = pd.DataFrame({"a": column}, copy=False), pd.DataFrame(matrix, copy=False)
    stores = [fastbatch.pack(data) for data in (table, pl.from_arrow(table), pandas[0])]
    stores += [fastbatch.pack(datasets.Dataset(datasets.table.InMemoryTable(table)))]
    inside = fastbatch.pack((pandas[1],))
    column[3] = matrix[3] = -1
    assert [store.collate([3])["a"].item() for store in stores] == [-1] * 4
    assert inside.collate([3])[0].tolist() == [[-1, -1]]


@frames
@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (["a", None, "c", None], ValueError, "null at position 1, and 2 times"),
        ([True, False, None, True], ValueError, "null at position 2"),
        ([[1], None, [2], [3]], ValueError, "null at position 1"),
        ([datetime.datetime(2020, 1, 1)] * 4, TypeError, "no dates"),
        ([datetime.date(2020, 1, 1)] * 4, TypeError, "date"),
        ([[1], [2, 3], [4], [5]], ValueError, "length 2 in sample 1.*pad_values"),
    ],
)
def test_what_no_tensor_holds_is_named(frame, column, error, message):
    with pytest.raises(error, match=rf"data\['odd'\].*{message}"):
        fastbatch.pack(frame({"a": [1, 2, 3, 4], "odd": column}))


@pytest.mark.parametrize(
    "series",
    [
        lambda values, floats: pd.Series(values, dtype="Float32" if floats else "Int64"),
        lambda values, floats: pl.Series(values, dtype=pl.Float32 if floats else pl.Int64),
        lambda values, floats: pa.array(values, pa.float32() if floats else pa.int64()),
    ],
    ids=["pandas", "polars", "Arrow"],
)
def test_only_floats_may_be_missing(series):
    assert_same(fastbatch.pack(series([7, 8], False)).collate([1]), torch.tensor([8]))
    batch = fastbatch.pack(series([1.0, None], True)).collate([0, 1])
    assert (batch.dtype, batch.isnan().tolist()) == (torch.float32, [False, True])
    with pytest.raises(ValueError, match=r"data\['y'\] is null at position 1.*Fill"):
        fastbatch.pack({"y": series([7, None], False)})


def test_categories_give_their_values():
    frame = pd.DataFrame({"word": pd.Categorical([*"bab"]), "size": pd.Categorical([30, 10, 30])})
    tables = (
        frame,
        pa.table(frame),
        pl.DataFrame({"word": pl.Series([*"bab"], dtype=pl.Categorical), "size": [30, 10, 30]}),
    )
    for table in tables:
        assert_same(
            fastbatch.pack(table).collate([1, 2]), {"word": [*"ab"], "size": torch.tensor([10, 30])}
        )


def test_odd_frames():
    mixed = pd.DataFrame({0: pd.Series([1, 2.5], dtype=object), 1: [np.ones(2), np.zeros(2)]})
    expected = {0: torch.tensor([2.5]).double(), 1: torch.zeros(1, 2).double()}
    assert_same(fastbatch.pack(mixed).collate([1]), expected)
    nested = {"box": [{"w": 1, "h": 2.0}, {"w": 3, "h": 4.0}], "grid": [[[1], [2]], [[3], [4]]]}
    for table in pa.table(nested), pl.DataFrame(nested):
        batch = fastbatch.pack(table).collate([1])
        assert (batch["box"]["w"].tolist(), batch["grid"].tolist()) == ([3], [[[3], [4]]])
    with pytest.raises(ValueError, match="two columns named 'a'"):
        fastbatch.pack(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(TypeError, match=r"frame.collect\(\)"):
        fastbatch.pack(pl.DataFrame(NUMBERS).lazy())


@frames
def test_a_column_of_lists_is_ragged(frame):
    rows = [[1, 2], [], [3], [4, 5, 6]]
    batch = fastbatch.pack(Ragged(frame({"ids": rows})["ids"])).collate([3, 1, 0])
    assert_same(batch, fastbatch.pack(Ragged(rows)).collate([3, 1, 0]))


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_a_changed_frame_is_noticed(library):
    frame = library.DataFrame(NUMBERS)
    loader = Loader((frame,), 5)
    assert_same(list(loader), list(loader))
    if library is pd:
        frame["a"] = 1.0
    else:
        frame[0, "a"] = 1.0
    assert next(iter(loader))[0][0, 0] == 1


def hugging_face():
    columns = {**NUMBERS, "d": np.arange(5.0), "u": np.arange(5, dtype="u4"), "word": WORDS}
    columns |= {
        "input_ids": [[i, 1] for i in range(5)],
        "grid": [[[0.1 * i]] * 2 for i in range(5)],
    }
    whole = datasets.Dataset.from_dict(columns).cast_column("b", datasets.Value("int32"))
    return datasets.concatenate_datasets([whole] * 20)


VIEWS = {
    "whole": lambda data: data,
    "shuffled": lambda data: data.shuffle(0),
    "filtered": lambda data: data.shuffle(0).filter(lambda sample: sample["c"]),
    "a few": lambda data: data.select([93, 2, 40]),
    "a run": lambda data: data.select(range(3, 9)),
    "a subset": lambda data: Subset(data.shuffle(1), [7, 3, 3, 50]),
    "some columns": lambda data: data.with_format(data.format["type"], ["grid", "a"]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
def test_a_hugging_face_dataset_is_read_whole_and_gives_the_stock_batches(kind, view, monkeypatch):
    data, read = view(hugging_face().with_format(kind)), []
    expected, stock = next(iter(DataLoader(data, len(data)))), datasets.Dataset.__getitem__
    if "word" in expected:
        expected["word"] = list(map(str, expected["word"]))  # NumPy's, in its format
    monkeypatch.setattr(
        datasets.Dataset, "__getitem__", lambda self, key: read.append(key) or stock(self, key)
    )
    assert_same(fastbatch.pack(data).collate(range(len(data))), expected)
    assert sum(map(len, read)) <= 1


def test_what_hugging_face_decodes_or_transforms_is_read_by_it():
    data = hugging_face().shuffle(0)
    doubled = data.with_transform(lambda rows: {"twice": [2 * b for b in rows["b"]]})
    half = data.with_format("torch", ["a"], dtype=torch.float16)
    nested = datasets.Dataset.from_list([{"box": {"w": i}} for i in range(5)]).with_format("torch")
    for each in doubled, half, nested, data.with_format("torch", ["a"], output_all_columns=True):
        assert_same(fastbatch.pack(each).collate(ROWS), torch_batch(each, ROWS))


def test_columns_of_a_hugging_face_dataset():
    data = hugging_face().shuffle(0).with_format("torch")
    x, y = fastbatch.pack((Convert(data["grid"], torch.float64), data["b"])).collate(ROWS)
    assert_same(y, data[ROWS]["b"])
    assert_same(x.float(), data[ROWS]["grid"])
    ragged = fastbatch.pack(Convert(Ragged(data["input_ids"]), torch.int32)).collate(ROWS)
    assert_same(ragged.padded, data[ROWS]["input_ids"].int())


def test_nulls_that_were_filtered_out_do_no_harm():
    data = datasets.Dataset.from_dict({"y": [1, None, 3]})
    with pytest.raises(ValueError, match=r"data\['y'\] is null at position 1"):
        fastbatch.pack(data)
    kept = data.filter(lambda sample: sample["y"] is not None)
    assert fastbatch.pack(kept).collate([1, 0])["y"].tolist() == [3, 1]


@tensordict.tensorclass
class Step:
    reward: torch.Tensor


def steps():
    inner = tensordict.TensorDict({"done": torch.rand(5, 3) < 0.5}, [5, 3])
    return tensordict.TensorDict({"obs": torch.rand(5, 3, 2), "next": inner}, [5, 3], "cpu")


def assert_same_tensordict(ours, stock):
    assert (type(ours), ours.batch_size) == (type(stock), stock.batch_size)
    assert_same(ours.to_dict(), stock.to_dict())


def test_a_tensordict_gives_tensordicts(pack, tmp_path):
    data = steps()
    store = pack(data)
    batch = store.collate(ROWS)
    assert_same_tensordict(batch, data[ROWS])
    assert (batch["next"].batch_size, batch.device.type) == ((4, 3), store.device.type)
    assert_same_tensordict(store[2], data[2])
    assert_same_tensordict(pack(list(data.unbind(0))).collate(ROWS), data[ROWS])
    assert_same_tensordict(pack(Subset(data, ROWS)).collate(range(4)), data[ROWS])
    store.save(tmp_path / "file")
    assert_same_tensordict(fastbatch.load(tmp_path / "file").collate(ROWS), data[ROWS])
    assert_same_tensordict(store.collate([1] * 4, out=batch), data[[1] * 4])
    padded = next(iter(Loader(store, 8, pad=True)))
    assert_same_tensordict(fastbatch.unpad(padded), data)


def test_other_tensordicts():
    data = Step(torch.rand(5), batch_size=[5])
    assert_same_tensordict(next(iter(Loader(data, 2))), data[:2])
    named = tensordict.TensorDict(
        {"x": torch.arange(5), "word": tensordict.NonTensorStack(*WORDS)}, [5]
    )
    assert fastbatch.pack(named).collate(ROWS)["word"] == [WORDS[i] for i in ROWS]
    with pytest.raises(ValueError, match="no batch size"):
        fastbatch.pack(tensordict.TensorDict({"x": torch.ones(3)}))


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: Any
    label: Any
    name: Any
    mask: Any = None

    def __post_init__(self):
        assert isinstance(self.label, int) or len(self.label) == 5


def samples():
    return [Sample(torch.full((2,), i / 2), i, WORDS[i]) for i in range(5)]


def test_dataclass_samples_give_a_dataclass(pack, tmp_path):
    columns = Sample(torch.stack([s.x for s in samples()]), torch.arange(5), WORDS)
    expected = [columns.x[ROWS], torch.tensor(ROWS), [WORDS[i] for i in ROWS], None]
    store = pack(samples())
    store.save(tmp_path / "file")
    for each in (
        store,
        pack(columns),
        fastbatch.load(tmp_path / "file"),
        pickle.loads(pickle.dumps(store)),
    ):
        batch = each.collate(ROWS)
        assert type(batch) is Sample
        assert_same([batch.x, batch.label, batch.name, batch.mask], expected)
    assert (store[3].name, store[3].x.tolist()) == ("y", [1.5, 1.5])
    assert fastbatch.unpad(next(iter(Loader(store, 8, pad=True)))).name == WORDS
    assert len(Loader(columns, 2).dataset) == 5


def test_a_field_that_only_some_dataclasses_fill_is_named():
    with pytest.raises(ValueError, match=r"data\['mask'\] is a NoneType in sample 0.*sample 5"):
        fastbatch.pack([*samples(), Sample(torch.ones(2), 1, "a", torch.ones(2))])
    negated = fastbatch.pack(samples(), transform={"x": fastbatch.deterministic(torch.neg)})
    assert negated.collate([2]).x.tolist() == [[-1, -1]]


def sparse(dtype="f4", shape=(9, 700)):
    generator = np.random.default_rng(0)
    dense = generator.integers(-99, 99, shape) * (generator.random(shape) < 0.05)
    dense[1], dense[2] = 0, 7
    return dense.astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i2", "u4", "i8", "?", "c8"])
def test_a_sparse_matrix_gives_dense_rows(dtype, pack, target):
    dense, rows = sparse(dtype), [8, 1, 2, 2, 0]
    batch, y = pack((scipy.sparse.csr_matrix(dense), range(9))).collate(rows)
    assert_same([batch, y], [torch.from_numpy(dense[rows]), torch.tensor(rows)])
    assert_owned(batch, target["device"])


@pytest.mark.parametrize(
    "kind", ["csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array"]
)
def test_every_sparse_format(kind):
    matrix = getattr(scipy.sparse, kind)(dense := sparse())
    loader = Loader(matrix, 9)
    assert_same(list(loader), [torch.from_numpy(dense)])
    assert len(loader.dataset) == 9


def test_a_sparse_store_stays_sparse_and_does_what_others_do(pack, tmp_path):
    dense = torch.from_numpy(sparse(shape=(9, 300)))
    matrix = scipy.sparse.csr_array(dense.numpy())
    store = pack(matrix)
    assert store.nbytes == 8 * matrix.nnz + 8 * 10
    assert "sparse float32[9, 300]" in repr(store)
    assert_same(store[3], dense[3])
    assert_same(store.collate([4, 1], out=store.collate([2, 2])), dense[[4, 1]])
    *_, last = Loader(store, 4, pad=True)
    assert_same(last.data, dense[[8] * 4])
    assert_same(pickle.loads(pickle.dumps(store)).collate(ROWS), dense[ROWS])
    assert_same(pack(Subset(matrix, ROWS)).collate(range(4)), dense[ROWS])
    assert_same(list(Loader(Convert(matrix, torch.bfloat16), 9)), [dense.bfloat16()])
    paths = [tmp_path / "a", tmp_path / "b"]
    store[:4].save(paths[0])
    store[4:].save(paths[1])
    assert_same(torch.cat(list(fastbatch.ShardLoader(paths, 3))), dense)


def test_repeated_and_unsorted_entries_add_up_and_the_matrix_is_left_alone(pack):
    matrix = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3, 3]), (2, 3))
    assert pack(matrix).collate([0, 1]).tolist() == [[2, 0, 5], [0, 0, 0]]
    assert matrix.indices.tolist() == [2, 0, 2]
    assert pack(scipy.sparse.csr_matrix((2, 0))).collate([1]).shape == (1, 0)


def test_no_library_is_imported_unless_the_user_has():
    script = """
import sys, torch, fastbatch
with fastbatch.register():
    list(torch.utils.data.DataLoader([(torch.ones(2), 1)] * 3))
list(fastbatch.Loader([{"ids": [1]}], 2, pad_values={"ids": 0}, group_by_length=True))
libraries = "pandas polars pyarrow datasets tensordict scipy transformers torch_geometric"
assert not set(libraries.split()) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", [None, "torch"])
def test_lists_of_a_fixed_size(kind):
    features = datasets.Features({"ids": datasets.List(datasets.Value("int32"), 2)})
    rows = [[i, -i] for i in range(5)]
    data = datasets.Dataset.from_dict({"ids": rows}, features).shuffle(0).with_format(kind)
    assert_same(fastbatch.pack(data).collate(ROWS), torch_batch(data, ROWS))
    expected = torch.tensor(data.with_format(None)[ROWS]["ids"])
    assert_same(fastbatch.pack(Ragged(data["ids"])).collate(ROWS).padded, expected)
    assert_same(fastbatch.pack(data, pad_values={"ids": 0}).collate(ROWS)["ids"], expected)


def test_the_labels_that_pandas_has_left_in_a_table_are_no_feature():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [1.0, 2.0, 3.0]}, index=[7, 3, 4]))
    for each in table, pl.from_arrow(table):
        assert fastbatch.pack((each,)).collate([1])[0].tolist() == [[2.0]]
