"""Each of `pack`'s options acts on every kind of input, or raises."""

import dataclasses
from typing import Any

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensordict
import torch
from oracle import assert_same, pyg_batch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader

import fastbatch
from examples.data import InMemory
from fastbatch import Graphs, Loader, ShardLoader
from fastbatch.schema.containers import is_record, items_of

X, Y = torch.arange(1.0, 7).view(2, 3), torch.tensor([5, 6])
COLUMNS = {"x": X.tolist(), "y": Y.tolist()}
DICTS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
GRAPHS = [Data(**each, num_nodes=3) for each in DICTS]


@dataclasses.dataclass
class Record:
    x: Any
    y: Any


TABLES = {
    "columns": {"x": X, "y": Y},
    "dicts": DICTS,
    "a dataset": Subset(ConcatDataset([DICTS]), [0, 1]),
    "dicts in tuples": [(each, 0) for each in DICTS],
    "dicts beside labels": (DICTS, [0, 1]),
    "a dataclass": Record(X, Y),
    "dataclasses": [Record(**each) for each in DICTS],
    "a TensorDict": tensordict.TensorDict({"x": X, "y": Y}, [2]),
    "pandas": pd.DataFrame(COLUMNS),
    "polars": pl.DataFrame(COLUMNS),
    "Arrow": pa.table(COLUMNS),
    "Hugging Face": datasets.Dataset.from_dict(COLUMNS).with_format("torch"),
    "read by samples": datasets.Dataset.from_dict(COLUMNS).with_format("torch", device="cpu"),
}
WITH_GRAPHS = {"graphs": GRAPHS, "in memory": InMemory(GRAPHS), "Graphs": Graphs(DICTS, "x")}
OTHERS = {"a tensor": X, "a TensorDataset": TensorDataset(X, Y), "a store": fastbatch.pack(DICTS)}
INPUTS = TABLES | WITH_GRAPHS | OTHERS
# The options, the inputs that they act on, and how a batch shows that.
OPTIONS = {
    "exclude_keys": ({"exclude_keys": ["y"]}, TABLES | WITH_GRAPHS, lambda b: b.get("y") is None),
    "follow_batch": ({"follow_batch": ["x"]}, WITH_GRAPHS, lambda b: "x_batch" in b),
    "pad_values": (
        {"pad_values": {"x": -1}, "padding_side": "left", "pad_to_multiple_of": 4},
        TABLES,
        lambda batch: batch["x"][0].tolist() == [-1, 1, 2, 3],
    ),
    "dense": ({"dense": True}, WITH_GRAPHS, lambda batch: batch["x"].shape == (2, 3)),
    "pairwise": ({"pairwise": ["x"]}, (), None),
    "padding_side": ({"padding_side": "left"}, (), None),
    "memory_format": ({"memory_format": torch.channels_last}, (), None),
}


def fields(batch):
    batch = batch[0] if isinstance(batch, list) else batch
    if isinstance(batch, Data):
        return batch.to_dict()
    return items_of(batch) if is_record(batch) else batch


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_acts_or_raises(option):
    options, acts_on, shows = OPTIONS[option]
    for kind, data in INPUTS.items():
        shards = {"shards": [0], "load": lambda key, data=data: data}
        for make, given in (Loader, {"data_or_store": data}), (ShardLoader, shards):
            first, *others = given.items()
            try:
                batch = fields(next(iter(make(first[1], 2, **dict(others), **options))))
            except (ValueError, TypeError) as error:
                assert kind not in acts_on and option in str(error), f"{kind}: {error}"
            else:
                assert kind in acts_on and "x" in batch and shows(batch), kind


@pytest.mark.parametrize("kind", TABLES)
def test_a_misspelt_key_is_named(kind):
    with pytest.raises(ValueError, match=r"exclude_keys has the key 'Y'.*only \['x', 'y'\]"):
        fastbatch.pack(TABLES[kind], exclude_keys=["Y"])


def test_an_excluded_column_is_not_read():
    frame = pd.DataFrame({"a": [1.0], "day": pd.to_datetime([0]), "b": [2.0]})
    for table in frame, pa.table(frame), datasets.Dataset.from_pandas(frame):
        assert list(fastbatch.pack(table, exclude_keys=["day"]).collate([0])) == ["a", "b"]
    assert fastbatch.pack((frame,), exclude_keys=["day", "a"]).collate([0])[0].tolist() == [[2]]
    samples = [{"a": 1}, {"a": 2, "note": object()}]
    assert list(fastbatch.pack(samples, exclude_keys=["note"]).collate([1])) == ["a"]


def test_graphs_may_lack_a_key_and_keep_one_that_is_theirs_from_the_dict_around_them():
    options = {"exclude_keys": ["y", "absent"], "follow_batch": ["absent"]}
    samples = [{"y": y, "graph": graph} for y, graph in zip(Y, GRAPHS, strict=True)]
    expected = pyg_batch(samples, [0, 1], **options)
    for data in samples, {"y": Y, "graph": GRAPHS}, {"y": Y, "graph": InMemory(GRAPHS)}:
        batch = fastbatch.pack(data, **options).collate([0, 1])
        assert_same(batch["y"], expected["y"])
        assert batch["graph"].keys() == expected["graph"].keys()


def test_register_leaves_dicts_as_pygs_loader_does():
    def batches():
        return list(GraphLoader(DICTS, 2, exclude_keys=["y"], follow_batch=["x"]))

    expected = batches()
    with fastbatch.pyg.register():
        assert_same(batches(), expected)


@pytest.mark.parametrize("kind", ["dicts", "columns", "polars"])
def test_pad_values_act_after_a_transform_that_runs_once_and_refuse_any_other(kind):
    options, more = OPTIONS["pad_values"][0], lambda x: x + 1
    with pytest.raises(TypeError, match=r"data\['x'\] is padded.*fastbatch.deterministic"):
        fastbatch.pack(TABLES[kind], transform={"x": more}, **options)
    store = fastbatch.pack(TABLES[kind], transform={"x": fastbatch.deterministic(more)}, **options)
    assert store.collate([0])["x"].tolist() == [[-1, 2, 3, 4]]


def test_pad_values_name_a_key_that_holds_no_sequences():
    with pytest.raises(ValueError, match=r"'text', but it is no.*sequences"):
        fastbatch.pack({"x": X, "text": ["a", "b"]}, pad_values={"x": 0, "text": 0})


def test_a_store_is_widened_unless_it_may_be_compact():
    store = fastbatch.pack(torch.arange(100), copy=True)
    wide = [fastbatch.pack(data, compact=False) for data in (store, (store,))]
    assert [store.nbytes, *(each.nbytes for each in wide)] == [100, 800, 800]
    assert_same(wide[0].collate([99]), torch.tensor([99]))
