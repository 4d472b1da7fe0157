"""The server knows no library: with other rules, it serves torch's own loader."""

import pytest
import torch
from oracle import assert_same
from torch.utils.data import DataLoader, Subset, TensorDataset

from fastbatch.integrations.serving.costs import Costs
from fastbatch.integrations.serving.iterators import iterator_for
from fastbatch.integrations.serving.rules import NotServedError, Source
from fastbatch.integrations.serving.server import Server
from fastbatch.kernels.torch_internals import IteratorPatch
from fastbatch.schema.builder import Options


class Own(DataLoader):
    pass


class Rules:
    library = "torch"

    def require_stock_collation(self, loader):
        pass

    def options(self, loader, freeze):
        return Options()

    def source_of(self, dataset, rows, look):
        if not isinstance(dataset, TensorDataset):
            raise NotServedError("It holds no tensors.")
        return Source((dataset,), lambda: dataset, len(dataset), rows, False)

    def costs_of(self, dataset, freeze):
        return Costs(0, 0, 0, None)

    def same_batch(self, ours, stock):
        return all(map(torch.equal, ours, stock))


@pytest.fixture
def patch():
    server = Server(Rules(), None, False)
    patch = IteratorPatch(Own, lambda own, loader: iterator_for(loader, server, own.stock))
    patch.apply()
    yield patch
    patch.undo()


def test_a_subset_is_served_with_the_stock_batches_and_draws(patch):
    def epoch(cls):
        torch.manual_seed(0)
        batches = iter(cls(data, 3, shuffle=True))
        return batches, [list(batches), torch.rand(1)]

    data = Subset(TensorDataset(torch.rand(9, 2), torch.arange(9)), [8, 1, 2, 5, 0])
    served, ours = epoch(Own)
    assert len(served.store) == 5
    assert_same(ours, epoch(DataLoader)[1])


def test_a_refusal_names_the_library_and_leaves_the_stock_path(patch):
    with pytest.warns(UserWarning, match="on torch's own path. It holds no tensors"):
        assert_same(list(Own([1, 2], 2)), [torch.tensor([1, 2])])
