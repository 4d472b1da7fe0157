"""`register` inside a training loop, and `Loader` on other kinds of graphs."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Dataset
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import fastbatch
from benchmarks.measure import Timing, drain, print_table, race
from examples import neighbours
from examples.data import InMemory, random_graphs, random_hetero_graphs
from examples.models import GIN, train_epoch
from fastbatch.integrations.graphs.pyg_internals import set_cache

STEPS = 100


def _loader_seconds(dataset: Any, device: torch.device, registered: bool) -> float:
    """The time that an epoch of training spends in the loader and in `to`, after the first."""
    loader, model = DataLoader(dataset, 128, shuffle=True), GIN(dataset[0].num_features, 2)
    optimizer, spent = torch.optim.Adam(model.to(device).parameters()), []

    def timed() -> Iterator[Any]:
        total, start = 0.0, time.perf_counter()
        for batch in loader:
            moved = batch.to(device)
            total += time.perf_counter() - start
            yield moved
            start = time.perf_counter()
        spent.append(total + time.perf_counter() - start)

    where = None if device.type == "cpu" else device
    with fastbatch.pyg.register(where) if registered else contextlib.nullcontext():
        for _ in range(3):
            train_epoch(model, optimizer, timed())
    return statistics.mean(spent[1:])


def _register_rows(dataset: Any, device: torch.device, rounds: int) -> Iterator[list[object]]:
    def fresh() -> Any:
        clone = copy.copy(dataset)
        set_cache(clone, None)
        return clone

    graphs = [graph.clone() for graph in dataset]  # which fills the cache of `dataset`
    for name, make in [
        ("`InMemoryDataset`", fresh),
        ("The same, with PyG's cache full", lambda: dataset),
        ("List of graphs", lambda: graphs),
    ]:
        times = [
            [_loader_seconds(make(), device, on) for on in (False, True)] for _ in range(rounds)
        ]
        stock, ours = map(Timing.of, zip(*times, strict=True))
        yield [
            name,
            f"{stock.median * 1e3:.0f}",
            f"{ours.median * 1e3:.1f}",
            f"{stock.over(ours).median:.0f}x",
        ]


def _short_passes(count: int) -> dict[str, Callable[[int], object]]:
    """Steps that take few graphs from many, or from graphs that keep changing."""
    graphs = random_graphs(count, nodes=5, features=3)
    dataset, loader = InMemory(graphs), DataLoader(graphs, 32, shuffle=True)
    drain(dataset)  # fills PyG's cache
    few, pairs = graphs[:320], [(torch.rand(4), i) for i in range(count // 2)]

    def rows(step: int) -> slice:
        return slice(start := 32 * step % (count - 32), start + 32)

    def replay(step: int) -> None:
        graphs.append(graphs[step].clone())
        next(iter(loader))

    def reshuffled(samples: list[Any], kind: type[Any]) -> None:
        random.shuffle(samples)
        drain(kind(samples, 32))

    return {
        "Replay buffer: append a graph, take a batch": replay,
        "`next(iter(loader))`": lambda _: next(iter(loader)),
        "The same, with a new loader": lambda _: next(iter(DataLoader(graphs, 32, shuffle=True))),
        "A slice of 32 of an `InMemoryDataset`": lambda i: drain(DataLoader(dataset[rows(i)], 32)),
        "A slice of 32 of a list": lambda i: drain(DataLoader(graphs[rows(i)], 32)),
        "An epoch of 320 after `random.shuffle`": lambda _: reshuffled(few, DataLoader),
        f"The same of {len(pairs):,} rows": lambda _: reshuffled(pairs, TorchLoader),
    }


def _short_pass_rows(device: torch.device, rounds: int, count: int) -> Iterator[list[object]]:
    """Each run starts from a new `register()`, so it pays for all that it packs."""
    for name, step in _short_passes(count).items():

        def steps(registered: bool, step: Callable[[int], object] = step) -> None:
            with fastbatch.register() if registered else contextlib.nullcontext():
                drain(map(step, range(STEPS)))

        contenders = {"stock": lambda: steps(False), "ours": lambda: steps(True)}
        times = race(contenders, device, rounds)
        yield [name, *times.values(), f"{times['ours'].over(times['stock']).median:.2f}"]


class _WithNeighbours(Dataset[Any]):
    """The stock way: each sample draws its neighbours, and PyG collates them all."""

    def __init__(self, graphs: list[Any], candidates: torch.Tensor) -> None:
        self.graphs, self.candidates = graphs, candidates

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, i: int) -> Any:
        picks = self.candidates[
            i, torch.randint(self.candidates.shape[1], (neighbours.NEIGHBOURS,))
        ]
        return self.graphs[i], [self.graphs[j] for j in picks.tolist()]


def _store(dataset: Any, device: torch.device) -> fastbatch.Store:
    store = fastbatch.pack(dataset, device=device)
    ours, stock = store.collate([2, 0]).cpu(), Batch.from_data_list([dataset[2], dataset[0]])
    torch.testing.assert_close(ours.to_dict(), stock.to_dict(), rtol=0, atol=0)
    return store


def _kind_rows(device: torch.device, rounds: int, count: int) -> Iterator[list[object]]:
    def row(name: str, batch_size: int, stock: Any, ours: Any) -> list[object]:
        times = race({"stock": lambda: drain(stock), "ours": lambda: drain(ours())}, device, rounds)
        gain = times["stock"].over(times["ours"]).median
        return [name, batch_size, *times.values(), f"{gain:.0f}x"]

    tiny = [Data(x=torch.randn(4, 8), y=torch.zeros(1)) for _ in range(4 * count)]
    for name, graphs, batch_size in [
        ("`HeteroData`, 3 node and 5 edge types", random_hetero_graphs(count), 128),
        ("4 nodes, no edges", tiny, 32),
        ("4 nodes, no edges", tiny, 512),
    ]:
        loader = fastbatch.Loader(_store(graphs, device), batch_size, shuffle=True)
        yield row(name, batch_size, DataLoader(graphs, batch_size, shuffle=True), loader.__iter__)
    graphs = random_graphs(count, nodes=18, features=8)
    store, candidates = _store(graphs, device), neighbours.nearest(graphs)
    stock = DataLoader(_WithNeighbours(graphs, candidates), 128, shuffle=True)

    def two_collates() -> Iterator[object]:
        for anchors in fastbatch.Sampler(store, 128, shuffle=True, device="cpu"):
            picks = torch.randint(candidates.shape[1], (len(anchors), neighbours.NEIGHBOURS))
            others = candidates[anchors[:, None], picks].flatten()
            yield store.collate(anchors), store.collate(others)

    yield row("Anchor and 10 neighbours, by two calls of `collate`", 128, stock, two_collates)
    subsets = functools.partial(neighbours.epoch_of, store, candidates, 128)
    yield row("The same, by 10 new subsets as columns", 128, stock, subsets)


def run(dataset: Any, device: torch.device, rounds: int, count: int) -> None:
    print_table(
        f"`register()`: the loader and `to` in a GIN epoch on {dataset!r}, in ms",
        ["Dataset", "Stock", "Registered", "Gain"],
        _register_rows(dataset, device, max(rounds // 2, 2)),
    )
    print_table(
        f"`register()` where it cannot win: {STEPS} steps over {5 * count:,} small graphs, in ms",
        ["Step", "Stock", "Registered", "Registered / stock"],
        _short_pass_rows(torch.device("cpu"), rounds, 5 * count),
    )
    print_table(
        "A shuffled epoch of other graphs, generated and in a list, in ms",
        ["Graphs", "Batch", "Stock", "fastbatch", "Gain"],
        _kind_rows(device, rounds, count),
    )
