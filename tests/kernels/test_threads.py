"""Large batches on several threads."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from oracle import assert_same, tensors_of

import fastbatch
from examples.data import random_graphs

pytestmark = pytest.mark.extension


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
    def contents(store):  # with no operator of torch's, whose threads do not survive a fork
        return [tensor.numpy().tobytes() for tensor in tensors_of(store.collate(list(range(200))))]

    store = fastbatch.pack(columns())
    expected = contents(fastbatch.pack(store, backend="torch"))
    assert contents(store) == expected
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(int(contents(store) != expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def run(code):
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True, timeout=120)


def test_threads_work_in_a_child_that_imports_fastbatch_after_the_fork():
    run("""
        import os, signal, torch
        torch.set_num_threads(2)
        rows = torch.randn(2_000, 1_024) + 1  # which starts torch's threads
        if not (child := os.fork()):
            signal.alarm(60)
            import fastbatch
            batch = fastbatch.pack(rows).collate(list(range(2_000)))
            os._exit(int(batch.numpy().tobytes() != rows.numpy().tobytes()))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_torchs_operators_work_on_both_sides_of_a_fork_after_a_large_batch():
    run("""
        import os, signal, torch, fastbatch
        torch.set_num_threads(2)
        store = fastbatch.pack(torch.frombuffer(bytearray(2**23), dtype=torch.uint8).view(512, -1))
        for _ in range(3):
            batch = store.collate(list(range(512)))
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(int(batch.add(1).sum() != 2**23))
            assert os.waitpid(child, 0)[1] == 0
        assert batch.add(1).sum() == 2**23
    """)


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "omp_pause_resource_all"),
    reason="needs Linux, and a torch with OpenMP 5",
)
def test_a_large_batch_shares_torchs_threads_and_a_small_one_takes_none():
    run("""
        import os, fastbatch, torch
        def threads():
            return set(os.listdir("/proc/self/task"))
        torch.set_num_threads(4)
        store = fastbatch.pack(torch.empty(300, 1_024))
        before = threads()
        store.collate(list(range(63)))
        assert threads() == before
        store.collate(list(range(64)))
        after = threads()
        assert len(after - before) == 3
        torch.ones(2**20).add_(1)
        assert threads() == after
    """)
