"""Compact storage against `compact=False`: a store's size, an epoch, and packing."""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric.data import InMemoryDataset

import fastbatch
from benchmarks.measure import drain, in_new_process, peak_extra_bytes, print_table, race
from examples.data import InMemory, random_graphs
from fastbatch.integrations.graphs.pyg_internals import set_cache

BOTH = {"compact": True, "wide": False}


def _epochs(dataset: Any, device: torch.device, rounds: int) -> str:
    loaders = {
        name: fastbatch.Loader(fastbatch.pack(dataset, device=device, compact=compact), 128, True)
        for name, compact in BOTH.items()
    }
    ours, wide = (list(each.store.collate(range(128)).values()) for each in loaders.values())
    torch.testing.assert_close(
        *([t for t in b if torch.is_tensor(t)] for b in (ours, wide)), rtol=0, atol=0
    )
    times = race(
        {name: functools.partial(drain, each) for name, each in loaders.items()}, device, rounds
    )
    return f"{times['wide'].over(times['compact']).median:.2f}x"


def _packing(data: Any, device: torch.device, rounds: int) -> str:
    each = {
        name: functools.partial(fastbatch.pack, data, device=device, compact=compact)
        for name, compact in BOTH.items()
    }
    times = race(each, device, rounds)
    return f"{times['compact'].over(times['wide']).median:.2f}"


def _rows(datasets: dict[str, Any], device: torch.device, rounds: int) -> Iterator[list[object]]:
    gains = []
    for name, dataset in datasets.items():
        fresh, graphs = copy.copy(dataset), list(dataset)
        set_cache(fresh, None)  # as loaded: PyG has cached no graph yet
        ours, wide = (fastbatch.pack(fresh, compact=each).nbytes for each in BOTH.values())
        gains.append(wide / ours)
        sizes = f"{wide / 1e6:.2f}", f"{ours / 1e6:.2f}", f"{wide / ours:.1f}x"
        epochs = (_epochs(data, device, rounds) for data in (fresh, InMemory(graphs * 10)))
        yield [name, *sizes, *epochs, *(_packing(data, device, rounds) for data in (fresh, graphs))]
    yield ["Geometric mean", "", "", f"{statistics.geometric_mean(gains):.1f}x", *[""] * 4]


def _peak(kind: str, count: int, compact: bool) -> str:
    graphs = random_graphs(count)
    for graph in graphs:
        graph.x = graph.x.mul(9).long()
    data = graphs if kind == "list" else InMemory(graphs)
    peak = peak_extra_bytes(lambda: fastbatch.pack(data, compact=compact))
    return "not measured" if peak is None else f"{peak / 1e6:.0f}"


def run(datasets: dict[str, Any], device: torch.device, rounds: int, count: int) -> None:
    graph_sets = {name: d for name, d in datasets.items() if isinstance(d, InMemoryDataset)}
    sizes = "`compact=False`, MB", "Compact, MB", "Smaller"
    packing = "Packing's time: as loaded", "From a list"
    print_table(
        "Compact storage against `compact=False`",
        ["Dataset", *sizes, "An epoch is faster", "At ten times the data", *packing],
        _rows(graph_sets, device, rounds),
    )
    print_table(
        f"Peak host memory while packing {count:,} graphs of small integers, in MB",
        ["Input", "Compact", "`compact=False`"],
        (
            [kind, *(in_new_process(_peak, kind, count, each) for each in BOTH.values())]
            for kind in ("list", "InMemoryDataset")
        ),
    )
