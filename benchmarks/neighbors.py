"""Neighbour sampling against PyG's, which needs pyg-lib; on a GPU, against the CPU and a copy."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric import loader as stock
from torch_geometric.typing import WITH_PYG_LIB

from benchmarks.measure import drain, in_new_process, peak_extra_bytes, print_table, race
from examples import data, graphsage
from fastbatch import pyg

FANOUTS, BATCH_SIZE = [15, 10, 5], 1_024
STOCK, ON_CPU, OURS, PADDED = "PyG with pyg-lib", "fastbatch on the CPU", "fastbatch", "pad=True"


def loader_of(module: Any, graph: Any, batches: int, **options: Any) -> Any:
    seeds = torch.randperm(graph.num_nodes, generator=torch.Generator().manual_seed(0))
    seeds = seeds[: batches * BATCH_SIZE]
    return module.NeighborLoader(graph, FANOUTS, seeds, batch_size=BATCH_SIZE, **options)


def _copied(loader: Any, device: torch.device) -> None:
    drain(batch.to(device, non_blocking=True) for batch in loader)


def epoch_row(
    graph: Any, batches: int, threads: int, device: torch.device, rounds: int
) -> dict[str, object]:
    make, on_gpu = functools.partial(loader_of, graph=graph, batches=batches), device.type == "cuda"
    ours, loaders = functools.partial(make, pyg, shuffle=True, seed=0), {}
    if WITH_PYG_LIB:
        workers = min(os.cpu_count() or 1, 8, batches) * on_gpu
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loaders[STOCK] = make(stock, shuffle=True, pin_memory=on_gpu, **options)
    if on_gpu:
        loaders[ON_CPU] = ours(pin_memory=True)
    loaders[OURS] = ours(device=device)
    firsts = [next(iter(loader)).cpu() for loader in loaders.values()]
    for batch in firsts:  # the same work, and right
        assert torch.equal(batch.x, graph.x[batch.n_id])
        assert torch.equal(batch.n_id[batch.edge_index], graph.edge_index[:, batch.e_id])
        assert 0.9 < batch.num_edges / firsts[-1].num_edges < 1.1
    if on_gpu:
        loaders[PADDED] = ours(device=device, pad=True)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        runs = {name: functools.partial(_copied, each, device) for name, each in loaders.items()}
        times = race(runs, device, rounds)
    finally:
        torch.set_num_threads(before)
    gains = {
        f"Gain on {name}": f"{times[name].over(times[OURS]).median:.1f}x"
        for name in (STOCK, ON_CPU)
        if name in times
    }
    sizes = {"Nodes": f"{graph.num_nodes:,}", "Threads": threads, "Batches": batches}
    return sizes | {"Nodes a batch": f"{firsts[-1].num_nodes:,}"} | times | gains


def set_up(nodes: int, is_stock: bool) -> tuple[float, int]:
    """The seconds and the extra bytes of making a loader. Imports and first calls are left out."""
    graph, module = data.skewed_graph(nodes), stock if is_stock else pyg
    loader_of(module, data.skewed_graph(100), 1)
    make, times = functools.partial(loader_of, module, graph, 20), []
    peak = peak_extra_bytes(make) or 0
    for _ in range(3):
        gc.collect()  # the last one, whose edges this one would share
        start = time.perf_counter()
        make()
        times.append(time.perf_counter() - start)
    return statistics.median(times), peak


def _set_up_rows(sizes: list[int]) -> Iterator[list[object]]:
    for nodes in sizes:
        theirs, ours = (in_new_process(set_up, nodes, is_stock) for is_stock in (True, False))
        times = (f"{each[0] * 1e3:,.0f}" for each in (theirs, ours))
        yield [f"{nodes:,}", *times, *(f"{each[1] / 1e6:,.0f}" for each in (theirs, ours))]


def _accuracy_rows(seeds: int) -> Iterator[list[object]]:
    graph = data.real("Cora")[0]
    for name, module in (STOCK, stock), (OURS, pyg):
        each = [
            100 * graphsage.accuracy(graph, seed, module.NeighborLoader) for seed in range(seeds)
        ]
        yield [name, seeds, f"{statistics.mean(each):.1f}", f"{statistics.stdev(each):.1f}"]


def run(device: torch.device, rounds: int, quick: bool, nodes: int = 200_000) -> None:
    sizes, batches = [nodes] if quick else [nodes, 10 * nodes], 8 if quick else 20
    cores = min(os.cpu_count() or 1, 16)
    threads = [cores] if device.type == "cuda" else [1] if quick else sorted({1, cores})
    rows = [
        epoch_row(graph, batches, count, device, rounds)
        for graph in map(data.skewed_graph, sizes)
        for count in threads
    ]
    print_table("An epoch of sampled neighbours, in ms", [*rows[0]], ([*r.values()] for r in rows))
    if not WITH_PYG_LIB:
        print("\nPyG's loader is left out, since pyg-lib is absent. See docs/development.md.")
    elif device.type == "cpu":
        header = [" ".join(each) for each in itertools.product(["ms,", "MB,"], [STOCK, OURS])]
        print_table("Making a NeighborLoader", ["Nodes", *header], _set_up_rows(sizes))
        if data.has_real("Cora"):
            header = ["Loader", "Seeds", "Mean test accuracy, %", "Standard deviation"]
            print_table("GraphSAGE on Cora", header, _accuracy_rows(2 if quick else 10))
