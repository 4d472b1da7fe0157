"""Each library's tables, with nulls, categories and nested lists, as read from Parquet and JSON."""

import json

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
import torch
from oracle import assert_same

import fastbatch
from fastbatch.integrations import huggingface

NAN = float("nan")
# A column, and the values of its batch.
GOOD = {
    "floats with a null": ([0.5, None], [0.5, NAN]),
    "an int beside a float": ([1, 2.5], [1.0, 2.5]),
    "large integers": ([2**53 + 1, -1], [2**53 + 1, -1]),
    "booleans": ([True, False], [True, False]),
    "category": (["b", "a"], ["b", "a"]),
    "lists of both": ([[1, 2], [2.5, 0.1]], [[1.0, 2.0], [2.5, 0.1]]),
    "a null in a list": ([[0.5, None], [1.5, 2.5]], [[0.5, NAN], [1.5, 2.5]]),
    "grids": ([[[1, 2]], [[3, 4]]], [[[1, 2]], [[3, 4]]]),
    "cubes": ([[[[0.5], [1]]], [[[2], [3]]]], [[[[0.5], [1.0]]], [[[2.0], [3.0]]]]),
    "empty lists": ([[], []], [[], []]),
}
BAD = {
    "a null string": ["a", None],
    "a null list": [[1], None],
    "a null inner list": [[[1]], [None]],
    "uneven lists": [[1], [2, 3]],
    "uneven nested lists": [[[1], [2, 3]], [[3], [4]]],
    "uneven lists of words": [["a"], ["b", "c"]],
    "only nulls": [None, None],
}
OTHER = {
    "ids": [[1, 2], []],
    "choices": [[[1], [2, 3]], [[4], [5]]],
    "struct": [{"w": 1, "box": [0.5, 1]}, {"w": 2.5, "box": [2, 3]}],
    "a null int": [1, None],
    "a null in ints": [[1, None], [2, 3]],
}


def hugging_face(table):
    return datasets.Dataset(datasets.table.InMemoryTable(table), fingerprint="any")


READERS = {
    "pandas": pd.read_parquet,
    "pandas over Arrow": lambda path: pd.read_parquet(path, dtype_backend="pyarrow"),
    "nullable pandas": lambda path: pd.read_parquet(path, dtype_backend="numpy_nullable"),
    "polars": pl.read_parquet,
    "Arrow": pq.read_table,
    "Hugging Face": lambda path: hugging_face(pq.read_table(path)).with_format("arrow"),
    "pandas' JSON": lambda path: pd.read_json(f"{path}.json", lines=True, precise_float=True),
    "polars' JSON": lambda path: pl.read_ndjson(f"{path}.json"),
    "Arrow's JSON": lambda path: pyarrow.json.read_json(f"{path}.json"),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = {key: column for key, (column, _) in GOOD.items()} | BAD | OTHER
    path = tmp_path_factory.mktemp("tables") / "table"
    category = pa.array(columns["category"]).dictionary_encode()
    pq.write_table(pa.table({**columns, "category": category}), path)
    rows = [{key: column[i] for key, column in columns.items()} for i in range(2)]
    path.with_suffix(".json").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_column_gives_its_values_or_is_named(read, path):
    table = read(path)

    def batch(key, **options):
        others = {*GOOD, *BAD, *OTHER} - {key}
        return fastbatch.pack(table, exclude_keys=others, **options).collate([0, 1])[key]

    for key, (_, expected) in GOOD.items():
        got = batch(key)
        assert repr(got if key == "category" else got.tolist()) == repr(expected), key
    for key in BAD:
        try:
            got = batch(key)
        except (TypeError, ValueError) as error:
            assert f"data[{key!r}]" in str(error)
        else:  # pandas reads them as floats
            assert key == "only nulls" and got.isnan().all()
    for key in "a null int", "a null in ints":
        try:
            assert batch(key).isnan().sum() == 1  # where pandas has made floats of them
        except ValueError as error:
            assert f"data[{key!r}] is null" in str(error)
    assert_same(batch("ids", pad_values={"ids": 9}), torch.tensor([[1, 2], [9, 9]]))
    choices = torch.tensor([[[1, 0], [2, 3]], [[4, 0], [5, 0]]])
    assert_same(batch("choices", pad_values={"choices": 0}), choices)
    struct = {key: value.tolist() for key, value in batch("struct").items()}
    assert struct == {"w": [1, 2.5], "box": [[0.5, 1], [2, 3]]}


def test_a_series_of_nested_arrays_is_one_tensor(path):
    grids = pd.read_parquet(path)["grids"]
    assert_same(fastbatch.pack((grids,)).collate([1]), [torch.tensor([[[3, 4]]])])


def test_arrows_tensors_keep_their_order_of_dimensions():
    cubes = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 2, 3, 1)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)
    assert_same(fastbatch.pack(column).collate([0, 1]), torch.tensor(column.to_numpy_ndarray()))


def test_rows_of_over_two_gigabytes_of_strings_are_taken_chunk_by_chunk(monkeypatch):
    monkeypatch.setattr(huggingface, "_FEW", 2**20)  # so that a few rows count as many
    chunk = pa.array(["a", "b", "c", "d" * 2**24])  # which all chunks share
    rows = pa.chunked_array(np.arange(4 * 130).reshape(130, 4, 1).tolist())
    data = hugging_face(pa.table({"text": pa.chunked_array([chunk] * 130), "row": rows}))
    batch = fastbatch.pack(data.select([518, 0, 5, 518])).collate(range(4))
    assert (batch["text"], batch["row"][0].tolist()) == ([*"cabc"], [518, 0, 5, 518])
