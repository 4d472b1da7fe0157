"""What it costs to look for edits: `Loader` and `register` against stock, and against a store."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torch_geometric.loader import DataLoader as GraphLoader

import fastbatch
from benchmarks.measure import REPORT, Timing, drain, print_table, race
from examples.data import InMemory, random_graphs
from fastbatch.integrations.graphs.pyg_internals import set_cache
from fastbatch.kernels.cpu import HOST
from fastbatch.schema.graph_support import is_graph


def _epochs(make: Callable[[], Any], size: int, rounds: int, **others: Any) -> dict[str, Timing]:
    """Time a stock loader with `register` and without, each on its own dataset, and others."""
    kind = GraphLoader if is_graph(make()[0]) else DataLoader
    unreached = type("Stock", (kind,), {"_get_iterator": kind._get_iterator})  # noqa: SLF001
    loaders = {"stock": unreached(make(), size, True), "registered": kind(make(), size, True)}
    with fastbatch.register():
        each = {name: functools.partial(drain, it) for name, it in (loaders | others).items()}
        return race(each, HOST, rounds)


def _gain_rows(graphs: Any, rows: Any, rounds: int) -> Iterator[list[object]]:
    def uncached() -> Any:
        set_cache(clone := copy.copy(graphs), None)
        return clone

    listed, pairs = [graph.clone() for graph in graphs], list(rows)  # which fills PyG's cache
    for name, make, size in [
        (f"{graphs!r}", uncached, 128),
        ("The same, with PyG's cache full", lambda: graphs, 128),
        ("A list of its graphs", lambda: listed, 128),
        (f"A `TensorDataset` of {len(rows):,} rows", lambda: rows, 256),
        ("A list of its rows", lambda: pairs, 256),
    ]:
        if REPORT.wants(name):
            loader = fastbatch.Loader(make(), size, True)
            packed = fastbatch.Loader(fastbatch.pack(make()), size, True)
            stock, *ours = _epochs(make, size, rounds, loader=loader, packed=packed).values()
            yield [name, stock, *(f"{stock.over(each).median:.0f}x" for each in ours)]


def _hard_cases(count: int) -> list[tuple[str, Any, int]]:
    def rows(size: int) -> TensorDataset:
        return TensorDataset(torch.randn(size, 4), torch.arange(size))

    def parts(size: int, make: Callable[[int], Any]) -> Any:
        return ConcatDataset([make(size) for _ in range(count // size)])

    graphs = functools.partial(random_graphs, nodes=5, features=3)
    return [
        *(("`TensorDataset`s of 10 rows", parts(10, rows), size) for size in (4, 64)),
        *(("`TensorDataset`s of 200 rows", parts(200, rows), size) for size in (1, 4, 64)),
        ("Lists of 10 graphs", parts(10, graphs), 32),
        ("`InMemoryDataset`s of 10 graphs", parts(10, lambda n: InMemory(graphs(n))), 32),
        ("One `TensorDataset`", rows(count), 1),
        ("A `TensorDataset` of 32 rows", rows(32), 32),
        *(("A list of integers", list(range(count)), size) for size in (1, 16, 256)),
        *(("A list of strings", list(map(str, range(count))), size) for size in (16, 256)),
        *(("A list of rows", list(torch.rand(count, 4)), size) for size in (1, 4, 64)),
        ("A list of 200 images of 600 KB", list(torch.rand(200, 3, 224, 224)), 16),
        ("An array of 200 images of 600 KB", torch.rand(200, 3, 224, 224).numpy(), 16),
        ("A list of graphs", graphs(count), 1),
        ("A list of 64 graphs of 3,000 nodes", random_graphs(64, nodes=3_000), 8),
    ]


def _hard_rows(count: int, rounds: int) -> Iterator[list[object]]:
    for name, data, size in _hard_cases(count):
        if REPORT.wants(name):
            stock, ours = _epochs(lambda data=data: data, size, rounds).values()  # type: ignore[misc]
            yield [name, size, stock, ours, f"{ours.over(stock).median:.2f}"]


def run(graphs: Any, rows: Any, rounds: int, quick: bool) -> None:
    print_table(
        "Looking for edits",
        ["Dataset", "Stock epoch, ms", "Gain: `register()`", "`Loader`", "`Loader` of a store"],
        _gain_rows(graphs, rows, rounds),
    )
    count = 400 if quick else 2_000
    print_table(
        f"`register()` where the stock loader is quick: an epoch of {count:,} samples, in ms",
        ["Dataset, or the parts of a `ConcatDataset`", "Batch", "Stock", "Registered", "Ratio"],
        _hard_rows(count, rounds),
    )
