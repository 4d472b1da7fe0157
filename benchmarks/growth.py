"""How the work that is done once grows with a graph's types, and with a concatenation's parts."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, TensorDataset
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader

import fastbatch
from benchmarks.measure import drain, print_table, race
from examples.data import InMemory, random_graphs

Work = dict[str, Callable[[], Any]]


def of_types(count: int, folder: Path) -> Work:
    graph = HeteroData()
    for kind in map(str, range(count)):
        graph[kind].x = torch.zeros(2 + int(kind), 4)
        graph[kind, "to", kind].edge_index = torch.zeros(2, 3, dtype=torch.long)
    graphs, path = [graph, graph], folder / str(count)
    store = fastbatch.pack(graphs)
    store.save(path)
    return {
        "`pack`": lambda: fastbatch.pack(graphs),
        "`save`": lambda: store.save(path),
        "`load`": lambda: fastbatch.load(path),
        "`Loader(pad=True)` and an epoch": lambda: drain(fastbatch.Loader(graphs, 2, pad=True)),
    }


def of_parts(count: int) -> Work:
    graphs = random_graphs(4 * count, nodes=3, features=2)
    rows = ConcatDataset[Any](TensorDataset(x) for x in torch.rand(count, 4, 8))
    lists = ConcatDataset[Any](graphs[i::count] for i in range(count))  # type: ignore[misc]
    flat = ConcatDataset[Any](InMemory(graphs[i::count]) for i in range(count))

    def registered() -> None:
        with fastbatch.pyg.register():
            assert fastbatch.pyg.status(
                DataLoader(flat, 128, num_workers=1, persistent_workers=True)
            )

    return {
        "`Loader` of `TensorDataset`s": lambda: fastbatch.Loader(rows),
        "`Loader` of lists of graphs": lambda: fastbatch.Loader(lists),
        "`Loader` of `InMemoryDataset`s": lambda: fastbatch.Loader(flat),
        "`register()` of the same": registered,
    }


def _rows(
    unit: str, count: int, work: Callable[[int], Work], rounds: int
) -> Iterator[list[object]]:
    few, many = work(count), work(10 * count)
    for name in few:
        times = race({"few": few[name], "many": many[name]}, torch.device("cpu"), rounds)
        ratio = times["many"].over(times["few"]).median
        yield [name, f"{count} {unit}", *times.values(), f"{ratio:.1f}"]


def run(quick: bool) -> None:
    rounds, scale = (2, 1) if quick else (5, 10)
    with tempfile.TemporaryDirectory() as folder:
        typed = functools.partial(of_types, folder=Path(folder))
        print_table(
            "Ten times the node and edge types, or the parts of a `ConcatDataset`, in ms",
            ["Work", "Count", "That many", "Ten times as many", "Ratio"],
            [
                *_rows("types", 4 * scale, typed, rounds),
                *_rows("parts", 50 * scale, of_parts, rounds),
            ],
        )
