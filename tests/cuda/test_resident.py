"""`resident="host"`: the kernel reads pinned host memory, and writes the batch on the GPU."""

import copy
import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from gpus import takes_memory
from layouts import LAYOUTS
from oracle import assert_owned, assert_same, tensors_of

import fastbatch
from examples.data import random_clouds, random_graphs
from fastbatch.kernels import runtime
from fastbatch.store.store import engine_of

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Sparse")]
HOST = {"device": "cuda", "resident": "host"}
ROWS = torch.arange(100.0).view(20, 5)
KINDS = {
    "rows": lambda: {"dataset": (ROWS, torch.arange(20))},
    "windows": lambda: {"dataset": tuple(torch.arange(i, 27 + i).unfold(0, 8, 1) for i in (0, 1))},
    "sequences": lambda: {"dataset": fastbatch.Ragged([[n] * n for n in range(20)])},
    "graphs": lambda: {"dataset": random_graphs(20, nodes=3)},
    "points": lambda: {"dataset": random_clouds(20, 4), "transform": T.RandomRotate(9)},
    **LAYOUTS,
}


def plain(batch):
    return batch.to_dict() if hasattr(batch, "to_dict") else batch


def data_of(store):
    return [column.data for column in engine_of(store).table.columns if column.data.numel()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_batches_are_the_same_and_triton_waits_for_nothing(kind, backend):
    def loader(**options):
        return fastbatch.Loader(batch_size=8, shuffle=True, seed=2, **KINDS[kind](), **options)

    if (kind, backend) == ("points", "torch"):
        with pytest.raises(TypeError, match="Only the Triton backend"):
            loader(backend=backend, **HOST)
        return
    ours = loader(backend=backend, **HOST)
    assert all(tensor.is_pinned() for tensor in data_of(ours.store))
    torch.cuda.set_sync_debug_mode("error" if backend == "triton" else "default")
    try:
        batches = list(ours)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for tensor in tensors_of(batches))
    assert_same(list(map(plain, batches)), list(map(plain, loader(device="cpu"))))


@takes_memory
def test_a_tensor_is_pinned_in_place_for_as_long_as_any_store_needs_it():
    rows = torch.randn(300, 40)
    first, second = fastbatch.pack(rows, **HOST), fastbatch.pack(rows[100:], **HOST)
    assert [t.data_ptr() for t in (*data_of(first), *data_of(second))] == [
        rows.data_ptr(),
        rows[100].data_ptr(),
    ]
    part = first.subset([7, 3])
    del first, second
    gc.collect()
    assert rows.is_pinned()
    assert_same(batch := part.collate([1]), rows[3:4])
    assert_owned(batch, "cuda")
    del part
    gc.collect()
    assert not rows.is_pinned()


@takes_memory
def test_memory_that_is_pinned_already_or_overlaps_a_pin_is_served():
    array, pinned = np.random.default_rng(0).random((90, 7)), torch.randn(9, 3).pin_memory()
    stores = [fastbatch.pack(data, **HOST) for data in (array[:60], array[31:], pinned)]
    assert data_of(stores[2])[0].data_ptr() == pinned.data_ptr()
    for store, data in zip(stores, (array[:60], array[31:], pinned), strict=True):
        assert_same(store.subset([-1, 0]).collate([0, 1]), torch.as_tensor(data)[[-1, 0]])


def test_what_cannot_be_pinned_is_copied_and_else_the_bytes_are_named(monkeypatch):
    tokens = torch.arange(999)
    windows = tokens[1:-1].unfold(0, 9, 1), tokens[2:].unfold(0, 9, 1)
    monkeypatch.setattr(runtime, "register", lambda *given: None)
    assert_same(fastbatch.pack(windows, **HOST).collate([5, 0]), [w[[5, 0]] for w in windows])
    assert not tokens.is_pinned()
    empty = torch.empty

    def refusing(*sizes, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*sizes, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    with pytest.raises(torch.OutOfMemoryError, match="needs 7,992 bytes of pinned host memory"):
        fastbatch.pack(tokens, **HOST)


def test_a_refusal_of_the_driver_leaves_no_error_behind():
    pinned = torch.ones(99).pin_memory()
    assert not runtime.register(pinned.data_ptr(), pinned.data_ptr() + 8)
    assert torch.ones(2, device="cuda").sum() == 2


def test_it_stays_on_the_host_until_it_is_told_otherwise(tmp_path):
    graphs = random_graphs(6, nodes=3)
    store, wanted = fastbatch.pack(graphs, **HOST), fastbatch.pack(graphs).collate([4, 1])
    store.subset([5, 1, 2, 3, 4]).save(tmp_path / "store")
    loaded = fastbatch.load(tmp_path / "store", "cuda", resident="host")
    kept = [
        pickle.loads(pickle.dumps(store)),
        copy.deepcopy(store),
        fastbatch.pack(store, copy=True),
        loaded,
    ]
    kept += [store.to(torch.cuda.device_count() - 1), fastbatch.Loader(store, device="cuda").store]
    kept += [fastbatch.pack(fastbatch.pack(graphs, device="cuda"), resident="host")]
    for each in kept:
        assert "resident on the host" in repr(each)
        assert all(tensor.is_cpu for tensor in data_of(each))
        assert_same(each.collate([4, 1]), wanted)
    for options in ({}, {"copy": True}):
        pairs = fastbatch.pack((store[[4, 1]], [7, 8]), **options)
        assert "resident on the host" in repr(pairs)
        assert_same(pairs.collate([0, 1]), [wanted, torch.tensor([7, 8])])
    assert all(tensor.is_cuda for tensor in data_of(fastbatch.pack(store, resident="device")))
    assert_same(store.to("cpu").collate([4, 1]), wanted)


def test_three_times_the_gpus_memory_is_served_in_the_seeds_order(cudasim):
    script = """
import cudasim, fastbatch, pytest, torch
rows = torch.rand(3 * torch.cuda.mem_get_info()[1] // 4_096 + 1, 1_024)
with pytest.raises(torch.OutOfMemoryError, match='Pass resident="host"'):
    fastbatch.Loader(rows, 16, device="cuda")
pairs = fastbatch.pack((fastbatch.pack(range(len(rows)), device="cuda", resident="host"), rows))
assert torch.equal(pairs.collate([9])[1].cpu(), rows[9:10])
loader = fastbatch.Loader(rows, 512, shuffle=True, seed=5, device="cuda", resident="host")
for indices, batch in zip(fastbatch.permutation(len(rows), seed=5).split(512), loader, strict=True):
    assert torch.equal(batch.cpu(), rows[indices])
with cudasim.record() as record:
    count = sum(1 for _ in zip(range(3), loader))
assert [launch.name for launch in record.launches] == ["sample_kernel", *["collate_kernel"] * count]
assert not record.syncs and not record.h2d_copies
"""
    environment = {**os.environ, "CUDASIM_MEMORY": str(24 * 2**20)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
