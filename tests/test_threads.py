"""Large batches on several threads."""

import os
import signal

import pytest
import torch
from oracle import assert_same, tensors_of

import fastbatch
from examples.data import random_graphs


@pytest.fixture(params=[2, 7])
def _threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def columns():
    graphs = random_graphs(199, nodes=100, features=64) + random_graphs(1, nodes=9_000, features=64)
    rows = [torch.randn(i % 50, 40) for i in range(200)]
    images = fastbatch.Convert(
        torch.randint(256, (200, 999), dtype=torch.uint8), torch.float32, 1, 3
    )
    dense = [torch.randn(200, width) for width in (1, 3, 16, 700)]
    return graphs, fastbatch.Ragged(rows), fastbatch.Ragged(rows, flat=True), images, *dense


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("pad", [False, True])
def test_threads_make_the_same_batch(pad):
    store = fastbatch.pack(columns())
    ours, plain = (
        next(iter(fastbatch.Loader(store, 210, True, seed=1, pad=pad, backend=backend)))
        for backend in ("cpu", "torch")
    )
    assert sum(tensor.nbytes for tensor in tensors_of(ours)) > 7 * 2**20
    assert_same(tensors_of(ours), tensors_of(plain))


@pytest.mark.usefixtures("_threads")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_after_a_fork():
    rows = torch.randn(2_000, 1_024)
    store, expected = fastbatch.pack(rows), rows.numpy().tobytes()
    store.collate(range(2_000))
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(store.collate(list(range(2_000))).numpy().tobytes() != expected))
    assert os.waitpid(child, 0)[1] == 0
