"""A shuffled epoch: fastbatch against every peer, and against training with no loader at all."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data

import fastbatch
from benchmarks import peers
from benchmarks.measure import REPORT, drain, lockstep, print_table, race
from examples.data import InMemory, random_graphs
from examples.models import GIN, mlp, train_steps

EPOCH = "A shuffled epoch, in ms"
PINNED = "Stock, with workers and pinned memory"


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, list):
        return [tensor.to(device, non_blocking=True) for tensor in batch]
    return batch.to(device, non_blocking=True)


def _check(dataset: Any, ours: fastbatch.Loader, by_hand: peers.ByHand) -> None:
    indices = next(iter(ours.sampler)).to(by_hand.device if by_hand.rows else "cpu")
    stock = peers.stock_loader(dataset, 1).collate_fn([dataset[i] for i in indices.tolist()])
    expected, tensors = moved(stock, by_hand.device), by_hand.collate(indices)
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


def best_stock(dataset: Any, size: int, device: torch.device) -> tuple[int, Any]:
    """The stock loader with the fastest number of workers, and for a GPU with pinned memory."""
    loaders = {
        count: peers.stock_loader(dataset, size, count, device.type == "cuda")
        for count in (0, 1, 2, 4, 8)
        if count <= (os.cpu_count() or 1)
    }
    times = race({str(n): _epoch_of(each, device) for n, each in loaders.items()}, device, 3)
    best = min(loaders, key=lambda count: times[str(count)].median)
    return best, loaders[best]


def _epoch_of(loader: Iterable[Any], device: torch.device) -> Callable[[], None]:
    return lambda: drain(loader if device.type == "cpu" else (moved(b, device) for b in loader))


def _library(name: str, ours: fastbatch.Loader, by_hand: peers.ByHand) -> tuple[str, Any]:
    """The library that serves this dataset, if any, and its checked collate, if it is installed."""
    indices = torch.tensor([5, 0, 9], device=by_hand.device)
    mine = ours.store.collate(indices)
    if by_hand.rows:
        if (other := peers.tensordict(by_hand.rows)) is not None:
            torch.testing.assert_close(mine, list(other(indices).values()))
        return "TensorDict", other
    if name != "molecules":
        return "", None
    if (other := peers.nvalchemi(ours.dataset, by_hand.device)) is not None:
        theirs = other(indices)
        torch.testing.assert_close(
            [mine.pos, mine.edge_index.T], [theirs.positions, theirs.neighbor_list]
        )
    return "nvalchemi", other


def _epoch(name: str, dataset: Any, device: torch.device, rounds: int) -> list[Any]:
    by_hand = peers.ByHand(dataset, device)
    size = 256 if by_hand.rows or name == "molecules" else 128
    ours = fastbatch.Loader(dataset, size, shuffle=True, device=device)
    _check(dataset, ours, by_hand)
    workers, stock = best_stock(dataset, size, device)
    contenders = {
        "stock": _epoch_of(stock, device),
        "ours": lambda: drain(ours),
        "hand": lambda: drain(by_hand.epoch(size)),
    }
    library, other = _library(name, ours, by_hand)
    if other is not None:
        contenders["library"] = lambda: drain(
            map(other, torch.randperm(len(dataset), device=device).split(size))
        )
    times = race(contenders, device, rounds)
    gains = {key: f"{timing.over(times['ours']).median:.3g}x" for key, timing in times.items()}
    third = f"{library}: {gains.get('library', 'absent')}" if library else ""
    timings = (times[key] for key in ("stock", "hand", "ours"))
    return [name, size, workers, *timings, gains["stock"], gains["hand"], third]


def _cloning(name: str, dataset: Any, size: int, device: torch.device, rounds: int) -> list[object]:
    """No loader that gives new tensors can beat cloning batches that are finished."""
    loader = fastbatch.Loader(dataset, size, shuffle=True, device=device)
    finished = [[t for t in batch.values() if torch.is_tensor(t)] for batch in loader]
    stock = peers.stock_loader(dataset, size)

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
        size,
        f"{megabytes:.1f}",
        times["ours"],
        times["each"],
        *ratios,
        f"{times['stock'].over(times['each']).median:.0f}x",
    ]


def _models(name: str, dataset: Any) -> dict[str, torch.nn.Module]:
    if isinstance(dataset, TensorDataset):
        return {f"MLP on {name}": mlp(16, 26, hidden=128)}
    return {
        f"GIN of {layers} layers on {name}": GIN(dataset.num_features, 2, layers=layers)
        for layers in (2, 5)
    }


def _training(
    name: str, model: torch.nn.Module, dataset: Any, device: torch.device, rounds: int
) -> list[object]:
    """Batches collated beforehand are the limit. Cloning their tensors is what new ones cost."""
    dense = isinstance(dataset, TensorDataset)
    size, optimizer = 256 if dense else 128, torch.optim.Adam(model.to(device).parameters())
    train = functools.partial(train_steps, model, optimizer)
    ours = fastbatch.Loader(dataset, size, shuffle=True, device=device)
    # On the CPU, workers would take cores from the model.
    on_cpu, before = device.type == "cpu", list(ours)
    stock = peers.stock_loader(dataset, size) if on_cpu else best_stock(dataset, size, device)[1]
    tensors = [batch if dense else list(batch.values()) for batch in before]

    def cloning() -> Iterator[Any]:
        for batch, own in zip(before, tensors, strict=True):
            _kept = [tensor.clone() for tensor in own]
            yield batch

    contenders = {
        "stock": lambda: train(stock if on_cpu else (moved(b, device) for b in stock)),
        "ours": lambda: train(ours),
        "before": lambda: train(before),
        "cloned": lambda: train(cloning()),
    }
    times = lockstep(contenders, device, rounds)
    excess = [times[key].over(times["before"]) for key in ("ours", "cloned")]
    timed = fastbatch.profile(ours, quiet=True)
    drain(train(timed))
    return [
        name,
        *(times[key] for key in ("stock", "ours", "before")),
        *(f"{x.median - 1:+.1%} ({x.low - 1:+.1%} to {x.high - 1:+.1%})" for x in excess),
        f"{timed.share:.1%}",
    ]


def _print_epochs(datasets: dict[str, Any], device: torch.device, rounds: int) -> None:
    generated = {"molecules": _molecules(4_096)} if REPORT.wants("molecules") else {}
    rows = [_epoch(name, each, device, rounds) for name, each in (datasets | generated).items()]
    times, gains = (
        ["Stock" if device.type == "cpu" else PINNED, "By hand", "fastbatch"],
        ["Gain on stock", "Gain on hand-written torch", "Gain on a library"],
    )
    print_table(EPOCH, ["Dataset", "Batch", "Workers", *times, *gains], rows)
    ratios = [
        stock.over(ours).median
        for name, _, _, stock, _, ours, *_ in rows
        if name in _graph_sets(datasets)
    ]
    if ratios:
        mean = f"{statistics.geometric_mean(ratios):.0f}x"
        header = ["Sets", "Geometric mean of the gain on stock"]
        print_table("The graph sets together", header, [[len(ratios), mean]])


def _graph_sets(datasets: dict[str, Any]) -> list[str]:
    return [name for name, dataset in datasets.items() if not isinstance(dataset, TensorDataset)]


def run(datasets: dict[str, Any], device: torch.device, rounds: int, quick: bool) -> None:
    wanted = {name: dataset for name, dataset in datasets.items() if REPORT.wants(name)}
    _print_epochs(wanted, device, rounds if quick else 3 * rounds)
    cases = [(name, wanted[name], 128) for name in _graph_sets(wanted)]
    if not quick and REPORT.wants(name := "128 graphs of 3,000 nodes"):
        cases += [(name, InMemory(random_graphs(128, nodes=3_000)), size) for size in (8, 32)]
    ratios = [
        "Time against cloning each",
        "Time against cloning one cached batch",
        "Gain of cloning on stock",
    ]
    print_table(
        "An epoch against cloning finished batches, in ms",
        ["Dataset", "Batch", "MB", "fastbatch", "Cloning each", *ratios],
        (_cloning(*case, device, rounds) for case in cases),
    )
    stock = "Stock, no workers" if device.type == "cpu" else PINNED
    times = [stock, "fastbatch", "Collated beforehand"]
    print_table(
        "A training epoch, in ms",
        ["Model", *times, "Extra time of fastbatch", "Extra time of cloning them", "Waiting"],
        (
            _training(label, model, wanted[name], device, rounds if quick else 4 * rounds)
            for name in ("NCI1", "letter", "generated graphs", "generated rows")
            if name in wanted
            for label, model in _models(name, wanted[name]).items()
        ),
    )
