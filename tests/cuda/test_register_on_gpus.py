"""`register()`, where the batches go to a GPU or the graphs are on one."""

import pytest
import torch
from gpus import assert_on, graphs
from oracle import assert_same, tensors_of
from torch_geometric.loader import DataLoader

from examples.data import InMemory
from fastbatch.pyg import register, status

pytestmark = pytest.mark.cuda
ON_GPU = pytest.mark.parametrize(
    "make",
    [
        lambda: [graph.cuda() for graph in graphs()],
        lambda: InMemory(graphs()).cuda(),
        lambda: InMemory([graph.cuda() for graph in graphs()]),
    ],
    ids=["list", "moved", "made there"],
)


def places(batch):
    private = (batch._slice_dict, batch._inc_dict)
    return [
        {k: getattr(v, "device", None) for k, v in d.items()} for d in (batch.to_dict(), *private)
    ]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"num_workers": 1}])
@pytest.mark.parametrize("kind", [list, InMemory])
def test_auto_delivers_the_stock_batches_on_the_gpu(kind, options):
    data = kind(graphs(named=True))
    torch.manual_seed(1)
    stock = list(DataLoader(data, 8, shuffle=True))
    torch.manual_seed(1)
    with register(device="auto"):
        ours = list(DataLoader(data, 8, shuffle=True, **options))
    assert_on(ours, "cuda:0")
    assert_same(ours, stock)


def test_pin_memory_pins():
    with register():
        batch = next(iter(DataLoader(graphs(), 8, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in tensors_of(batch))


@ON_GPU
def test_graphs_on_a_gpu_are_served_there_from_one_store(make):
    loader = DataLoader(make(), 8)
    stock = list(loader)
    with register():
        store, ours = status(loader).store, list(loader)
        assert status(loader).store is store is not None
    assert_same(ours, stock)
    assert list(map(places, ours)) == list(map(places, stock))


@ON_GPU
@pytest.mark.parametrize("edit", [lambda x: x.add_(1), lambda x: x.data[-1, -1].add_(1)])
def test_their_edits_are_seen(make, edit, monkeypatch):
    monkeypatch.setattr("fastbatch.sources.watching.memory._PIECE_BYTES", 1_000)
    loader = DataLoader(data := make(), 8)
    with register():
        list(loader)
        edit(data[20].x)
        ours = list(loader)
    assert_same(ours, list(loader))


def test_graphs_that_are_partly_on_a_gpu_stay_so():
    loader = DataLoader([graph.cuda(0, "x") for graph in graphs()], 8)
    with register(), pytest.warns(UserWarning, match="one device"):
        ours = list(loader)
    assert list(map(places, ours)) == list(map(places, loader))
