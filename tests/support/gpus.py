"""What the tests of tests/cuda share. They run on real GPUs, or on cudasim's."""

import itertools

import pytest
import torch
from oracle import assert_same, pyg_batch, tensors_of

import fastbatch
from examples.data import random_graphs
from fastbatch.kernels.torch_internals import TAKES_MEMORY

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
takes_memory = pytest.mark.skipif(not TAKES_MEMORY, reason="an older torch has tensors copied")
LAST_GPU = f"cuda:{max(torch.cuda.device_count() - 1, 0)}"


def graphs(count=24, named=False):
    made = random_graphs(count, nodes=4)
    for i, graph in enumerate(made if named else ()):
        graph.name = str(i)
    return made


def assert_on(batch, device):
    assert {str(tensor.device) for tensor in tensors_of(batch)} == {str(device)}


def in_order(data, size, stock=pyg_batch):
    return [stock(data, indices) for indices in torch.arange(len(data)).split(size)]


def assert_in_order(loader, data, size, stock=pyg_batch, device="cuda:0"):
    batches = list(loader)
    assert_on(batches, device)
    assert_same(batches, in_order(data, size, stock))


def save_shards(folder, data, count):
    pytest.importorskip("safetensors")
    store, paths = fastbatch.pack(data), [folder / f"{i}.safetensors" for i in range(count)]
    for path, rows in zip(paths, torch.arange(len(store)).chunk(count), strict=True):
        store.subset(rows).save(path)
    return paths


def delay():
    """Hold the current stream up, so that on a real GPU a missing wait gives wrong values."""
    torch.cuda._sleep(10**8)


def alternately(batches, streams):
    """Return the batches, each of which was asked for on the next of the streams."""
    made, batches = [], iter(batches)
    for stream in itertools.cycle(streams):
        with torch.cuda.stream(stream):
            if len(made) < len(streams):
                delay()
            if (batch := next(batches, None)) is None:
                break
        made.append(batch)
    torch.cuda.synchronize()
    return made
