"""Offsets past 2**31 elements, where 32-bit arithmetic would read the wrong row."""

import pytest
import torch
from oracle import DEVICE, assert_same, pyg_batch
from torch_geometric.data import Data

import fastbatch

pytestmark = pytest.mark.large


@pytest.mark.parametrize("width", [1, 1023, 1024])
def test_dense_rows_past_2_to_the_32(pack, width):
    count = 2**32 // width + 5
    rows = torch.empty(count, width, dtype=torch.uint8, device=pack.keywords["device"])
    indices = [0, 2**31 // width, 2**31 // width + 1, count - 1, -2]
    rows[indices] = values = torch.randint(256, (5, width), dtype=torch.uint8, device=rows.device)
    store = pack(rows)
    for given in (indices, torch.tensor(indices, device=rows.device)):
        assert_same(store.collate(given), values)
    store.check()


def test_graphs_past_2_to_the_31(pack):
    def graph(x):
        return Data(x=x, edge_index=torch.randint(len(x), (2, 5)))

    filler = graph(torch.ones(1, 127, dtype=torch.uint8).expand(2**20, 127))
    small = [graph(torch.randint(256, (n, 127), dtype=torch.uint8)) for n in (3, 9, 4)]
    graphs = [small[0], *[filler] * 17, *small[1:]]
    store = pack(graphs)
    assert store.nbytes > 2**31
    assert_same(store.collate([-1, 0, -2]), pyg_batch(graphs, [-1, 0, -2]))
    sampled = next(iter(fastbatch.Loader(store.subset([-2, -1]), 2)))
    assert_same(sampled, pyg_batch(graphs, [-2, -1]))


@pytest.mark.device
def test_a_batch_of_more_than_2_to_the_31_elements():
    rows = torch.randint(256, (3, 2**20 + 1), dtype=torch.uint8, device=DEVICE)
    indices = torch.arange(2**11 + 2, device=DEVICE) % 3
    batch = fastbatch.pack(rows).collate(indices)
    assert torch.equal(batch[-4:], rows[indices[-4:]])
    del batch
    graphs = [Data(x=row.expand(1 + i % 2, -1)) for i, row in enumerate(rows)]
    last = pyg_batch(graphs, indices[-3:].tolist()).x
    assert torch.equal(fastbatch.pack(graphs).collate(indices).x[-len(last) :], last)
