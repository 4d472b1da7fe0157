"""Whatever is edited during a pass, no batch is half old and half new."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from oracle import assert_same
from torch.utils.data import Dataset, TensorDataset

import fastbatch
from fastbatch import Loader

N = 600


def put(target, key, value):
    target[key] = value


class Counting(Dataset):
    def __init__(self):
        self.x, self.reads = torch.zeros(N), 0

    def __len__(self):
        return N

    def __getitem__(self, i):
        self.reads += 1
        return self.x[i]


def frame(**more):
    return pd.DataFrame({"a": np.zeros(N), **more}).copy()


def write_last(columns):
    for column in columns:
        column[N - 1] = 1


def replace_one(data):
    data["a"] = data["a"] + 1
    data["b"] += 1


def replace_tensors(data):
    data.tensors = data.tensors[0] + 1, data.tensors[1].add_(1)


def write_cells(data):
    data.at[N - 1, "a"], data.at[N - 1, "b"] = 1, "1" if data["b"][0] == "0" else 1


def write_a_stores_tensor(_):
    write_last((viewed, labels))


viewed, labels = torch.zeros(N), [0] * N
# Each edit turns all of the last sample from 0 to 1.
EDITS = {
    "a tensor and a list": (lambda: (torch.zeros(N), [0] * N), write_last),
    "an array and a list": (lambda: (np.zeros(N), [0] * N), write_last),
    "a tensor and polars": (lambda: (torch.zeros(N), pl.Series([0] * N)), write_last),
    "a dict's column": (lambda: {"a": torch.zeros(N), "b": torch.zeros(N)}, replace_one),
    "a TensorDataset's": (lambda: TensorDataset(torch.zeros(N), torch.zeros(N)), replace_tensors),
    "a tensor's data": (
        lambda: (torch.zeros(N), torch.zeros(N)),
        lambda d: (setattr(d[0], "data", d[0] + 1), d[1].add_(1)),
    ),
    "a frame's column": (
        lambda: frame(b=0),
        lambda d: (put(d, "a", d["a"] + 1), put(d.loc, (N - 1, "b"), 1)),
    ),
    "a frame with strings": (lambda: frame(b="0"), write_cells),
    "a frame with objects": (lambda: frame(c=1.0, b=pd.Series([0] * N, dtype=object)), write_cells),
    "a dataset with a count": (
        lambda: (Counting(), torch.zeros(N)),
        lambda d: write_last((d[0].x, d[1])),
    ),
    "a store of a tensor": (
        lambda: (put(labels, N - 1, 0), (fastbatch.pack(viewed.zero_()), labels))[1],
        write_a_stores_tensor,
    ),
}


@pytest.mark.parametrize("options", [{}, {"sampler": range(N)}, {"pad": True}], ids=str)
@pytest.mark.parametrize("name", EDITS)
def test_the_rest_of_the_pass_is_all_new(name, options):
    make, edit = EDITS[name]
    if "pad" in options and "store" in name:
        options = {"pin_memory": True}  # a store as a column cannot be padded
    batches = iter(loader := Loader(data := make(), 200, **options))
    next(batches)
    edit(data)
    rest, following = list(batches), list(loader)
    assert len(rest) == 2
    for batch in rest[-1], following[-1]:
        batch = batch[0] if "pad" in options else batch
        values = [int(c[-1]) for c in (batch.values() if isinstance(batch, dict) else batch)]
        assert values == [1] * len(values)


def test_the_order_and_the_draws_go_on_in_the_snapshot():
    def epoch(edits):
        data = torch.arange(N * 1.0), list(range(N))
        batches = iter(Loader(data, 100, True, seed=0, transform=torch.rand_like))
        first = next(batches)
        data[1][:] = [int(str(i)) for i in range(N)] if edits else data[1]  # equal, but others
        return [first, *batches]

    with pytest.warns(UserWarning, match="in Python"):
        assert_same(epoch(True), epoch(False))


def test_small_labels_beside_a_frames_matrix_are_copied_with_it():
    x, y = frame(b=0.0), torch.zeros(N)
    next(batches := iter(loader := Loader((x, y), 200)))
    x.at[N - 1, "a"] = y[N - 1] = 1
    for value, (*_, (matrix, labels)) in enumerate([batches, loader]):
        assert (matrix[-1, 0], labels[-1]) == (value, value)


def test_predictions_may_be_written_into_the_frame_batch_by_batch():
    data = frame(name="a", row=np.arange(N))
    for batch in Loader(data, 100):
        data.loc[batch["row"].numpy(), "prediction"] = batch["row"].numpy() / 2
    assert data["prediction"].tolist() == [i / 2 for i in range(N)]


def test_a_dataset_that_shrinks_beside_shared_memory_raises_unless_it_is_copied():
    def rest(**options):
        data = {"x": torch.arange(4), "y": torch.arange(4)}
        next(batches := iter(Loader(data, 2, **options)))
        data.update(x=torch.arange(2), y=torch.arange(2))
        return next(batches)["x"].tolist()

    with pytest.raises(RuntimeError, match=r"shrunk from 4 samples to 2.*copy=True"):
        rest()
    assert rest(copy=True) == [2, 3]


def test_a_copy_goes_on_as_it_was_until_its_pass_ends():
    batches = iter(loader := Loader(pool := [0, 1, 2, 3], 2))
    next(batches)
    pool[2:] = 7, 8, 9
    assert (len(loader), next(batches).tolist(), list(batches), len(loader)) == (2, [2, 3], [], 3)
