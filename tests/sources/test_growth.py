"""Work that is done once grows linearly with types and parts. Calls are counted, not timed."""

import cProfile
import functools

import datasets
import pandas as pd
import pyarrow as pa
import pytest
import torch

import fastbatch
from benchmarks import growth


def calls(work):
    work()
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(("unit", "count"), [("types", 12), ("parts", 20)])
def test_ten_times_as_many_take_at_most_eleven_times_the_calls(unit, count, tmp_path):
    of_types = functools.partial(growth.of_types, folder=tmp_path)
    few, many = map(of_types if unit == "types" else growth.of_parts, (count, 10 * count))
    for name in few:
        assert calls(many[name]) <= 11 * calls(few[name]), name


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda columns: datasets.Dataset.from_dict(columns).with_format("torch"),
        lambda columns: fastbatch.Convert(
            pa.table(columns), torch.float32, dict.fromkeys(columns, 1)
        ),
    ],
    ids=["pandas", "Hugging Face", "a matrix"],
)
def test_so_do_ten_times_the_columns(make):
    few, many = (make({f"c{i}": [0.5] for i in range(count)}) for count in (10, 100))
    assert calls(lambda: fastbatch.pack(many)) <= 11 * calls(lambda: fastbatch.pack(few))
