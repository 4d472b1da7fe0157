"""What packing costs, and how it, a batch and the sampler scale."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric.data import InMemoryDataset

import fastbatch
from benchmarks.measure import drain, peak_extra_bytes, print_table, race
from benchmarks.peers import stock_loader
from examples.data import InMemory, random_graphs
from fastbatch.integrations.graphs.pyg_internals import set_cache


def _cost(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    fresh, graphs = copy.copy(dataset), list(dataset)
    set_cache(fresh, None)  # as loaded: PyG has cached no graph yet
    times = race(
        {
            "epoch": lambda: drain(stock_loader(dataset, 128)),
            "list epoch": lambda: drain(stock_loader(graphs, 128)),
            "fresh": lambda: fastbatch.pack(fresh, device=device),
            "cached": lambda: fastbatch.pack(dataset, device=device),
            "list": lambda: fastbatch.pack(graphs, device=device),
        },
        device,
        rounds,
    )
    pairs = ("fresh", "epoch"), ("cached", "epoch"), ("list", "list epoch")
    return [name, *(f"{times[ours].over(times[stock]).median:.3f}" for ours, stock in pairs)]


def _scaling(device: torch.device, rounds: int, count: int) -> Iterator[list[object]]:
    many = random_graphs(10 * count)
    for kind, make in (("list", list), ("InMemoryDataset", InMemory)):
        yield from _two_sizes(kind, make(many[:count]), make(many), device, rounds)


def _two_sizes(
    kind: str, small: Any, large: Any, device: torch.device, rounds: int
) -> Iterator[list[object]]:
    def contenders(data: Any) -> dict[str, Any]:
        store = fastbatch.pack(data, device=device)
        # Batch after batch of an epoch, so that the rows come from all over the store.
        loader = fastbatch.Loader(store, 128, shuffle=True, drop_last=True)
        return {
            f"pack {len(data)}": lambda: fastbatch.pack(data, device=device),
            f"epoch {len(data)}": lambda: drain(loader),
        }

    times = race(contenders(small) | contenders(large), device, rounds)
    for data in (small, large):
        size = fastbatch.pack(data).nbytes
        peak = peak_extra_bytes(lambda data=data: fastbatch.pack(data))  # type: ignore[misc]
        batch = times[f"epoch {len(data)}"].median / (len(data) // 128)
        share = "not measured" if peak is None else f"{peak / size:.2f}"
        megabytes, packing = f"{size / 1e6:.0f}", times[f"pack {len(data)}"]
        yield [kind, f"{len(data):,}", megabytes, packing, f"{batch * 1e6:.0f}", share]


def _first_batch(device: torch.device, rounds: int) -> list[object]:
    def first() -> Any:
        return next(iter(fastbatch.Sampler(3_500_000_000, 1280, shuffle=True, device=device)))

    time = race({"first": first}, device, rounds)["first"]
    peak = peak_extra_bytes(first)
    return [time, "not measured" if peak is None else f"{peak / 1e6:.2f}"]


def run(datasets: dict[str, Any], device: torch.device, rounds: int, count: int) -> None:
    graph_sets = {name: d for name, d in datasets.items() if isinstance(d, InMemoryDataset)}
    print_table(
        "Packing, as a share of one stock epoch",
        ["Dataset", "`InMemoryDataset`, as loaded", "With PyG's cache full", "List of graphs"],
        (_cost(name, dataset, device, rounds) for name, dataset in graph_sets.items()),
    )
    print_table(
        "Ten times the samples",
        ["Input", "Graphs", "Store, MB", "Packing, ms", "A batch, us", "Peak host memory / store"],
        _scaling(device, min(rounds, 5), count),
    )
    print_table(
        "The first batch of `Sampler(3_500_000_000, 1280, shuffle=True)`",
        ["ms", "Peak host memory, MB"],
        [_first_batch(device, rounds)],
    )
