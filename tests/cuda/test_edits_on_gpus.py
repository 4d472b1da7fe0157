"""A `Loader` on a GPU sees edits of data that are there, or on the host."""

import pytest
import torch
from gpus import assert_in_order, graphs
from torch.utils.data import Dataset

from examples.data import InMemory
from fastbatch import Loader

pytestmark = pytest.mark.cuda
outside = {"shift": 0}


@pytest.mark.parametrize("make", [list, InMemory])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_write_through_data_shows_in_the_next_pass(make, place):
    data = make([graph.to(place) for graph in graphs()])
    store = (loader := Loader(data, 8, device="cuda")).store
    list(loader)
    assert loader.store is store
    data[20].x.data.add_(1)
    assert_in_order(loader, data, 8)


def test_samples_on_a_gpu_are_read_again():
    class Own(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return torch.tensor(i + outside["shift"], device="cuda")

    loader = Loader(Own(), 4)
    outside["shift"] += 1
    assert next(iter(loader)).tolist() == [i + outside["shift"] for i in range(4)]


@pytest.mark.parametrize("options", [{}, {"sampler": range(6)}, {"pad": True}], ids=str)
@pytest.mark.parametrize("labels", [lambda: [0] * 6, lambda: torch.zeros(6, device="cuda")])
def test_no_batch_is_half_old_and_half_new(labels, options):
    data = {"x": torch.zeros(6, device="cuda"), "y": labels()}
    next(batches := iter(Loader(data, 2, device="cuda", **options)))
    data["x"] += 1
    data["y"] = [1] * 6
    rest = [batch[0] if "pad" in options else batch for batch in batches]
    assert [column.tolist() for batch in rest for column in batch.values()] == [[1, 1]] * 4
    assert all(column.is_cuda for batch in rest for column in batch.values())
