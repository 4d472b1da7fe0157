"""Means, deviations and the columns of shards go by label, and numbers are narrowed last."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from oracle import assert_same
from torch.utils.data import ConcatDataset, Subset

import fastbatch
from fastbatch import Convert, Ragged, ShardLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "Arrow": pa.table}
libraries = pytest.mark.parametrize("frame", LIBRARIES.values(), ids=LIBRARIES)
PEOPLE = {"age": [30.0, 50.0], "income": [1000.0, 3000.0]}
MOMENTS = {
    "Series": pd.Series,
    "dict": dict,
    **{k: lambda m, f=f: f({key: [v] for key, v in m.items()}) for k, f in LIBRARIES.items()},
}


def whole(data, **options):
    store = fastbatch.pack(data, **options)
    return store.collate(range(len(store)))


@libraries
@pytest.mark.parametrize("kind", MOMENTS.values(), ids=MOMENTS)
def test_moments_go_with_the_columns_by_label(frame, kind):
    mean, std = kind({"income": 2000, "other": 7, "age": 40}), kind({"income": 500, "age": 10})
    expected = torch.tensor([[-1.0, -2], [1, 2]])
    assert_same(whole(Convert(frame(PEOPLE), torch.float32, mean, std)), expected)
    with pytest.raises(ValueError, match=r"mean of data lacks 'age'.*as a list"):
        whole(Convert(frame(PEOPLE), torch.float32, kind({"income": 1, "years": 2})))
    assert_same(whole(Convert(frame(PEOPLE), torch.float32, [40, 2000], [10, 500])), expected)


def test_a_frames_own_moments_serve_it_its_series_and_its_array():
    frame, polars = pd.DataFrame(PEOPLE), pl.DataFrame({**PEOPLE, "name": ["a", "b"]})
    mean, std = frame.mean(), frame.std(ddof=0)
    expected = torch.tensor([[-1.0, -1], [1, 1]])
    for convert in (
        Convert(polars.drop("name"), torch.float32, polars.mean(), polars.drop("name").std(0)),
        Convert(frame.to_numpy(), torch.float32, mean, std[::-1]),
        Convert(frame, torch.float32, pd.Series(mean.to_numpy()), std),
    ):
        assert_same(whole(convert), expected)
    assert_same(whole(Convert(frame["income"], torch.float32, mean, std)), expected[:, 1])


START = 1_700_000_000
TIMES = [[START + 1.0], [START + 3.0]]


@pytest.mark.parametrize(
    "column",
    [
        torch.tensor(TIMES, dtype=torch.float64),
        np.int64(TIMES),
        np.int32(TIMES),
        TIMES,
        pd.DataFrame(TIMES),
        pd.Series(TIMES),
        pa.array(TIMES),
        Ragged(TIMES),
        Ragged(pl.Series(TIMES)),
        datasets.Dataset.from_dict({"t": TIMES}).with_format("torch")["t"],
    ],
    ids=lambda column: type(column).__name__,
)
def test_timestamps_are_centred_before_they_are_narrowed(column):
    batch = whole(Convert(column, torch.float32, START, 2))
    assert_same(getattr(batch, "padded", batch), torch.tensor([[0.5], [1.5]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_integers_that_no_float_holds_are_centred_exactly(dtype):
    nanoseconds = 2**60 + 1 + torch.arange(-2, 3)
    assert_same(whole(Convert(nanoseconds, dtype, 2**60 + 1)), torch.arange(-2, 3).to(dtype))


def test_centred_windows_are_stored_once_and_ordinary_floats_stay_shared():
    series = START + torch.arange(200, dtype=torch.float64).view(100, 2)
    windows, mean = series.unfold(0, 10, 1).mT, torch.tensor([START, START + 1])
    store = fastbatch.pack(Convert(windows, torch.float32, mean))
    assert_same(store.collate([90, 3]), (windows[[90, 3]] - mean).float())
    assert store.nbytes == 200 * 4
    store = fastbatch.pack(Convert(x := torch.zeros(2, dtype=torch.float64), torch.float32, 0.1, 3))
    x[1] = 0.7
    assert_same(store.collate([1]), (x[1:].float() - 0.1) / 3)


HUGE = [[1.0], [1e39]]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Convert(np.array(HUGE), torch.float32), {}),
        (Convert(np.array(HUGE), torch.float32, START), {}),
        (Convert(torch.tensor([1, 70_000]), torch.float16), {}),
        (Convert(torch.tensor([0, 255], dtype=torch.uint8), torch.float16, std=1e-3), {}),
        (Convert(torch.arange(7e4).unfold(0, 8, 2), torch.float16), {}),
        (Convert(scipy.sparse.csr_array(HUGE), torch.float32), {}),
        (Ragged(HUGE), {}),
        (Ragged([np.float32([1]), HUGE[1]]), {}),
        ({"x": HUGE}, {"pad_values": {"x": 0}}),
        (pl.DataFrame({"x": HUGE}), {"pad_values": {"x": 0}}),
        (datasets.Dataset.from_dict({"x": HUGE}).with_format("torch"), {}),
        (datasets.Dataset.from_dict({"x": np.uint64([2**63])}), {}),
    ],
)
def test_an_overflow_raises(data, options):
    with pytest.raises(ValueError, match=r"data.*overflow"):
        fastbatch.pack(data, **options)


def test_what_is_scaled_down_left_out_or_infinite_already_is_no_overflow():
    x = np.array([1.0, 2.0**130, np.inf, np.nan])
    assert whole(Convert(x, torch.float32, std=2.0**128))[1:3].tolist() == [4, np.inf]
    assert whole(Convert(x, torch.float64))[1] == 2.0**130
    assert whole(Subset(Convert(x, torch.float32), [0, 2, 3]))[:2].tolist() == [1, np.inf]


MASKED = np.ma.masked_array([[0.0, 1.0]], [[True, False]])
HOLED = pa.array([[None, 1]], pa.list_(pa.int64(), 2))


@pytest.mark.parametrize(
    "data",
    [
        MASKED,
        Ragged(MASKED),
        Ragged([list(MASKED[0])]),
        Ragged([[MASKED[0]]]),
        Convert(np.ones((1, 2)), torch.float32, MASKED[0]),
        pd.DataFrame({"x": [MASKED[0]]}),
        pd.DataFrame({"x": [[MASKED[0]]]}),
        pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), [2]), HOLED),
    ],
)
def test_a_missing_value_never_becomes_a_zero(data):
    with pytest.raises((TypeError, ValueError), match=r"masked|null"):
        fastbatch.pack(data)


@libraries
def test_a_matrix_rounds_no_integer_unless_it_is_converted(frame):
    columns = {"x": [0.5, 1.5], "id": [2**60, 2**53 + 1]}
    with pytest.raises(ValueError, match=r"9007199254740993 of its column 'id'.*cast it"):
        fastbatch.pack((frame(columns),))
    (cast,) = whole((frame({**columns, "id": np.float64(columns["id"])}),))
    assert_same(whole(Convert(frame(columns), torch.float64)), cast)


def test_a_saved_index_is_no_feature():
    frame = pd.DataFrame({"a": [1.0, 2.0], "patient": [70, 30], "day": pd.to_datetime([0, 1])})
    table = pa.Table.from_pandas(frame.set_index(["patient", "day"]))
    for each in table, table.to_batches()[0]:
        assert whole((each,))[0].tolist() == [[1], [2]]
        assert whole(Convert(each, torch.float32, {"a": 1})).tolist() == [[0], [1]]
    assert whole((table.drop(["day"]).replace_schema_metadata(),))[0].tolist() == [[1, 70], [2, 30]]
    assert list(whole(pa.Table.from_pandas(frame[["a"]].set_axis([7, 3])))) == ["a"]


def test_the_splits_of_a_dataset_dict_are_no_columns():
    splits = datasets.Dataset.from_dict({"x": range(4)}).train_test_split(0.5, shuffle=False)
    for data in splits, (splits,):
        with pytest.raises(TypeError, match=r"one split, as in dataset\['train'\]"):
            fastbatch.Loader(data, 2)
    assert whole(splits["train"])["x"].tolist() == [0, 1]


FORMS = {
    "a matrix": lambda frame: (frame,),
    "converted": lambda frame: (Convert(frame, torch.float32, {"age": 0, "income": 1}, 1),),
    "centred": lambda frame: (Convert(frame, torch.float32, {"age": 40, "income": 2000}),),
    "a dict": lambda frame: frame,
}


@libraries
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_shards_come_in_the_first_ones_order_on_every_rank(frame, form, tmp_path):
    shards = [form(frame(PEOPLE)), form(frame(dict(reversed(PEOPLE.items()))))]
    paths, expected = [tmp_path / "a", tmp_path / "b"], whole(shards[0])
    for shard, path in zip(shards, paths, strict=True):
        fastbatch.pack(shard).save(path)
    for keys, load in (range(2), shards.__getitem__), (paths, None):
        assert_same(list(ShardLoader(keys, 2, load=load)), [expected] * 2)
        (across,) = ShardLoader(keys, 4, load=load)
        assert_same(across, fastbatch.pack(shards[0]).collate([0, 1, 0, 1]))
        (last,) = ShardLoader(keys, 2, load=load, lengths=2, rank=1, world_size=2)
        assert_same({key: last[key] for key in PEOPLE} if type(last) is dict else last, expected)


def test_shards_whose_columns_cannot_be_aligned_are_refused():
    frame = pd.DataFrame(PEOPLE)
    first = fastbatch.deterministic(lambda row: row[:1])
    for other, transform in (
        (frame.set_axis(["age", "tax"], axis=1), None),
        (frame.iloc[:, ::-1], first),
    ):
        shards = [(frame,), (other,)]
        with pytest.raises(ValueError, match=r"order of the columns.*income"):
            list(ShardLoader(range(2), 2, load=shards.__getitem__, transform=transform, prefetch=0))


def test_stores_with_other_labels_are_not_concatenated_by_position():
    frame = pd.DataFrame(PEOPLE)
    first, second = (fastbatch.pack((each,)) for each in (frame, frame.iloc[:, ::-1]))
    assert_same(whole(ConcatDataset([first, first])), first.collate([0, 1, 0, 1]))
    for other in second, fastbatch.pack((second.subset([0, 1]),)):
        with pytest.raises(ValueError, match=r"'age', 'income'.*'income', 'age'.*ShardLoader"):
            whole(ConcatDataset([first, other]))
