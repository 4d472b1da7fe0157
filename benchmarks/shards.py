"""Saved stores and `ShardLoader`: memory, waiting, and the time to a first batch."""

from __future__ import annotations

import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastbatch
from benchmarks.measure import in_new_process, peak_extra_bytes, print_table, race, resident_bytes
from examples.data import random_graphs

ROW = 1_024  # float32 values


def _shard(rows: int, key: int) -> tuple[Tensor, Tensor]:
    return torch.full((rows, ROW), float(key)), torch.arange(key * rows, (key + 1) * rows)


def _memory(name: str, loader: fastbatch.ShardLoader, rows: int) -> list[object]:
    """Each epoch's peak over one baseline, in shards, with the garbage collector off."""
    counts, peaks = torch.zeros(rows * len(loader.shards), dtype=torch.int8), []

    def epoch() -> None:
        for x, numbers in loader:
            if not torch.equal(x[:, -1], (numbers // rows).float()):
                raise AssertionError("A batch is wrong.")
            counts.index_add_(0, numbers.cpu(), torch.ones(len(x), dtype=torch.int8))

    peak_extra_bytes(lambda: None)  # gives freed memory back before the baseline is read
    baseline = resident_bytes()
    gc.disable()
    for done in range(1, 4):
        Path("/proc/self/clear_refs").write_text("5")
        epoch()
        peaks.append((resident_bytes("VmHWM") - baseline) / (rows * ROW * 4))
        if not bool((counts == done).all()):
            raise AssertionError("A sample was repeated or lost.")
    gc.enable()
    return [name, *(f"{peak:.2f}" for peak in peaks)]


def _work(x: Tensor, times: int) -> None:
    for _ in range(times):
        x @ x


def _waiting(prefetch: int, shards: int, device: torch.device) -> list[object]:
    """Loading and training are both real work, of 16 and 32 matrix products a shard."""
    matrix = torch.ones(512, 512)

    def load(key: int) -> Tensor:
        _work(matrix, 16)
        return torch.zeros(16 * 250, 64)

    batches = iter(
        fastbatch.ShardLoader(range(shards), 256, True, load=load, prefetch=prefetch, device=device)
    )
    next(batches)
    waited, start = 0.0, time.perf_counter()
    while True:
        _work(matrix, 2)
        asked = time.perf_counter()
        batch = next(batches, None)
        waited += time.perf_counter() - asked
        if batch is None:
            total = time.perf_counter() - start
            return [prefetch, f"{total:.2f}", f"{waited / total:.1%}"]


def _opening(folder: Path, count: int, device: torch.device) -> list[object]:
    graphs = random_graphs(1_000, nodes=12, features=4)
    for i, graph in enumerate(graphs):
        graph.name = f"graph {i}"
    path, backends = folder / "graphs.safetensors", ["cpu", "torch"]
    original = fastbatch.pack(graphs).subset(torch.arange(count) % 1_000)
    original.save(path)
    for backend in backends + ["triton"] * (device.type == "cuda"):
        store = fastbatch.load(path, "cpu" if backend == "cpu" else device, backend=backend)
        for indices in fastbatch.Sampler(count, 8_192, shuffle=True):
            ours, theirs = store.collate(indices).cpu(), original.collate(indices)
            if ours.name != theirs.name or any(
                not torch.equal(ours[k], theirs[k]) for k in ("x", "edge_index", "y", "batch")
            ):
                raise AssertionError(f"The loaded store differs on {backend}.")

    def first_batch() -> Any:
        return next(iter(fastbatch.Loader(fastbatch.load(path), 128, shuffle=True)))

    timing = race({"first": first_batch}, torch.device("cpu"), 11)["first"]
    return [f"{count:,}", f"{path.stat().st_size / 1e6:.0f}", timing]


def run(device: torch.device, quick: bool) -> None:
    count, rows = (8, 10_000) if quick else (100, 10_000)
    make = functools.partial(_shard, rows)
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{key}.safetensors") for key in range(count)]
        for key, path in enumerate(paths):
            fastbatch.pack(make(key)).save(path)
        loaders = {
            "Saved stores": fastbatch.ShardLoader(paths, 256, True, device=device),
            "`load=`": fastbatch.ShardLoader(range(count), 256, True, load=make, device=device),
        }
        print_table(
            f"Peak host memory over {count} shards of {rows * ROW * 4 / 1e6:.0f} MB, in shards",
            ["Shards", "Epoch 1", "Epoch 2", "Epoch 3"],
            [in_new_process(_memory, kind, loader, rows) for kind, loader in loaders.items()],
        )
        print_table(
            "A saved store of graphs with names: opening it and the first batch",
            ["Graphs", "File, MB", "ms"],
            [_opening(Path(name), 20_000 if quick else 1_000_000, device)],
        )
    print_table(
        "Waiting after the first shard, where loading takes half as long as training",
        ["`prefetch`", "Epoch, s", "Waiting"],
        [_waiting(prefetch, 5 if quick else 30, device) for prefetch in (1, 0)],
    )
