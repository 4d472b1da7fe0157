"""A shuffled epoch: fastbatch against every peer, and against training with no loader at all."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data

import fastbatch
from benchmarks import peers
from benchmarks.measure import REPORT, Timing, drain, print_table, race
from examples.data import InMemory, random_graphs
from examples.models import GIN, mlp, train_epoch

EPOCH = "A shuffled epoch, in ms"


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, list):
        return [tensor.to(device, non_blocking=True) for tensor in batch]
    return batch.to(device, non_blocking=True)


def _check(dataset: Any, ours: fastbatch.Loader, by_hand: peers.ByHand) -> None:
    indices = next(iter(ours.sampler)).to(by_hand.device)
    stock = peers.stock_loader(dataset, 1).collate_fn([dataset[i] for i in indices.tolist()])
    expected, tensors = _moved(stock, by_hand.device), by_hand.collate(indices)
    for batch in (ours.store.collate(indices), tensors):
        for key in tensors if isinstance(tensors, dict) else range(len(tensors)):
            torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0, equal_nan=True)


def _molecules(count: int) -> Any:
    """Of the size of QM9's, with the fields that nvalchemi adds to each of its own."""
    return InMemory(
        [
            Data(
                z=torch.ones(len(g.x), dtype=torch.long),
                pos=g.x,
                mass=g.x[:, 0].clone(),
                category=torch.zeros(len(g.x), dtype=torch.long),
                velocity=-g.x,
                edge_index=g.edge_index,
                y=torch.zeros(1, 1),
            )
            for g in random_graphs(count, nodes=18, features=3)
        ]
    )


def _epoch(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    dense = isinstance(dataset, TensorDataset)
    size, by_hand = 256 if dense or name == "molecules" else 128, peers.ByHand(dataset, device)
    ours = fastbatch.Loader(dataset, size, shuffle=True, device=device)
    _check(dataset, ours, by_hand)

    def stock(loader: Iterable[Any]) -> None:
        drain(loader if device.type == "cpu" else (_moved(batch, device) for batch in loader))

    counts = [count for count in (0, 1, 2, 4, 8) if count <= (os.cpu_count() or 1)]
    contenders: dict[str, Callable[[], None]] = {
        str(count): functools.partial(
            stock, peers.stock_loader(dataset, size, count, device.type == "cuda")
        )
        for count in counts
    }
    contenders |= {"hand": lambda: drain(by_hand.epoch(size)), "ours": lambda: drain(ours)}
    library = "TensorDict" if dense else "nvalchemi" if name == "molecules" else ""
    other = (
        peers.tensordict(by_hand.rows)
        if dense
        else peers.nvalchemi(dataset, device)
        if library
        else None
    )
    if other is not None:
        indices = torch.tensor([5, 0, 9], device=device)
        mine, theirs = ours.store.collate(indices), other(indices)
        if dense:
            torch.testing.assert_close(mine, list(theirs.values()))
        else:
            torch.testing.assert_close(
                [mine.pos, mine.edge_index.T], [theirs.positions, theirs.neighbor_list]
            )
        contenders["library"] = lambda: drain(
            map(other, torch.randperm(len(dataset), device=device).split(size))
        )
    times = race(contenders, device, rounds)
    workers = min(counts, key=lambda count: times[str(count)].median)
    gains = {key: f"{timing.over(times['ours']).median:.3g}x" for key, timing in times.items()}
    third = f"{library}: {gains.get('library', 'absent')}" if library else ""
    return [
        name,
        size,
        workers,
        times[str(workers)],
        times["hand"],
        times["ours"],
        gains[str(workers)],
        gains["hand"],
        third,
    ]


def _cloning(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    """No loader that gives new tensors can beat cloning batches that are finished."""
    loader = fastbatch.Loader(dataset, 128, shuffle=True, device=device)
    finished = [[t for t in batch.values() if torch.is_tensor(t)] for batch in loader]
    stock = peers.stock_loader(dataset, 128)

    def clone(batches: list[list[torch.Tensor]]) -> None:
        drain([tensor.clone() for tensor in batch] for batch in batches)

    contenders = {
        "stock": lambda: drain(stock),
        "ours": lambda: drain(loader),
        "each": lambda: clone(finished),
        "one": lambda: clone(finished[:1] * len(finished)),
    }
    times = race(contenders, device, rounds)
    ratios = (f"{times['ours'].over(times[key]).median:.2f}x" for key in ("each", "one"))
    megabytes = sum(tensor.nbytes for batch in finished for tensor in batch) / 1e6
    return [
        name,
        f"{megabytes:.1f}",
        times["ours"],
        times["each"],
        *ratios,
        f"{times['stock'].over(times['each']).median:.0f}x",
    ]


def _training(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    dense = isinstance(dataset, TensorDataset)
    size = 256 if dense else 128
    model = (mlp(16, 26, hidden=128) if dense else GIN(dataset.num_features, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    ours = fastbatch.Loader(dataset, size, shuffle=True, device=device)
    timed = fastbatch.profile(ours, quiet=True)
    loaders = {"stock": peers.stock_loader(dataset, size), "ours": ours, "before": list(ours)}
    contenders = {
        key: functools.partial(train_epoch, model, optimizer, each) for key, each in loaders.items()
    }
    times = race(contenders, device, rounds)
    train_epoch(model, optimizer, timed)
    over = times["ours"].over(times["before"])
    return [
        f"{'MLP' if dense else 'GIN'} on {name}",
        *times.values(),
        f"{over.median - 1:+.1%} ({over.low - 1:+.1%} to {over.high - 1:+.1%})",
        f"{timed.share:.1%}",
    ]


def run(datasets: dict[str, Any], device: torch.device, rounds: int) -> None:
    wanted = {name: dataset for name, dataset in datasets.items() if REPORT.wants(name)}
    graph_sets = [
        name for name, dataset in wanted.items() if not isinstance(dataset, TensorDataset)
    ]
    generated = {"molecules": _molecules(4_096)} if REPORT.wants("molecules") else {}
    header = [
        "Dataset",
        "Batch",
        "Workers",
        "Stock",
        "By hand",
        "fastbatch",
        "On stock",
        "On by hand",
        "On a library",
    ]
    rows = [_epoch(name, dataset, device, rounds) for name, dataset in (wanted | generated).items()]
    print_table(EPOCH, header, rows)
    pairs = [(row[3], row[5]) for row in rows if row[0] in graph_sets]
    gains = [a.over(b).median for a, b in pairs if isinstance(a, Timing) and isinstance(b, Timing)]
    if gains:
        print_table(
            "The graph sets together",
            ["Sets", "Geometric mean on stock"],
            [[len(gains), f"{statistics.geometric_mean(gains):.0f}x"]],
        )
    header = [
        "Dataset",
        "MB",
        "fastbatch",
        "Cloning each",
        "Ours over that",
        "Over cloning one, cached",
        "Cloning each, on stock",
    ]
    print_table(
        "An epoch against cloning finished batches, in ms",
        header,
        (_cloning(name, wanted[name], device, rounds) for name in graph_sets),
    )
    header = [
        "Model",
        "Stock, no workers",
        "fastbatch",
        "Collated beforehand",
        "Over that",
        "Waiting",
    ]
    names = [
        name for name in ("NCI1", "letter", "generated graphs", "generated rows") if name in wanted
    ]
    print_table(
        "A training epoch, in ms",
        header,
        (
            _training(name, wanted[name], device, rounds if rounds < 5 else 6 * rounds)
            for name in names
        ),
    )
