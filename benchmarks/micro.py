"""The two kernels alone, against a plain copy of the same bytes and the fastest torch code."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from torch_geometric.data import Data

import fastbatch
from benchmarks import peers
from benchmarks.measure import REPORT, drain, print_table, race
from examples.data import InMemory

HEADER = ["Case", "Batch, KB", "us", "GB/s", "Share of a copy", "On the fastest peer"]
SMALL, LARGE = 2**21, 2**30  # bytes of a store: within the cache, and far beyond it


def _cell(
    name: str,
    ours: Callable[[Any], Any],
    others: list[Any],
    inputs: list[Any],
    nbytes: int,
    device: torch.device,
    rounds: int,
) -> list[object]:
    """Time each on all `inputs`. The copy clones one buffer, from the cache if it fits."""
    buffer = torch.ones(nbytes, dtype=torch.uint8, device=device)
    contenders = [ours, lambda _: buffer.clone(), *filter(None, others)]

    def each(function: Callable[[Any], Any]) -> None:
        drain(map(function, inputs))

    times = race(
        {str(i): functools.partial(each, f) for i, f in enumerate(contenders)}, device, rounds
    )
    mine, copy, *theirs = (timing.median / len(inputs) for timing in times.values())
    speed = f"{nbytes / mine / 1e9:.3g}"
    return [
        name,
        f"{nbytes / 1e3:,.1f}",
        f"{mine * 1e6:,.1f}",
        speed,
        f"{copy / mine:.0%}",
        f"{min(theirs) / mine:.2f}x",
    ]


def _batches(store: fastbatch.Store, size: int, nbytes: int) -> list[Tensor]:
    """Enough of them that a large store is not read from the cache."""
    count = max(min(min(store.nbytes, LARGE // 8) // max(nbytes, 1), 1_024), 2)
    weights = (
        {"weights": torch.ones(len(store)), "num_samples": count * size}
        if count * size > len(store)
        else {}
    )
    options: dict[str, Any] = {"seed": 0, "drop_last": True, **weights}
    return [
        batch
        for batch, _ in zip(
            fastbatch.Sampler(store, size, True, **options), range(count), strict=False
        )
    ]


def _shuffles(device: torch.device, rounds: int) -> Iterator[list[object]]:
    for n in (1_000, 65_537, 4_000_000):
        if REPORT.wants(name := f"Shuffle of {n:,}"):

            def ours(epoch: int, n: int = n) -> Tensor:
                return fastbatch.permutation(n, seed=0, epoch=epoch, device=device)

            stock = functools.partial(lambda n, _: torch.randperm(n, device=device), n)
            yield _cell(name, ours, [stock], [0, 1], 8 * n, device, rounds)


def _dense(device: torch.device, rounds: int, quick: bool) -> Iterator[list[object]]:
    cases = [(row, 1) for row in (4, 64, 1_024, 65_536)] + [(4, 8), (64, 8), (64, 32), (1_024, 8)]
    for total in (SMALL, LARGE // 8 if quick else LARGE):
        pool = torch.ones(total // 4, device=device)
        for row, fields in cases[1::2] if quick else cases:
            if not REPORT.wants(name := f"{fields} x {row:,} B rows, {total >> 20:,} MB store"):
                continue
            columns = [part.view(-1, row // 4) for part in pool.chunk(fields)]
            store, size = fastbatch.pack(tuple(columns)), 256 if row < 65_536 else 32
            if device.type == "cuda" and row >= 1_024:  # enough to be bound by the bandwidth
                size = 2**26 // (row * fields)
            by_hand = peers.ByHand(TensorDataset(*columns), device).collate
            inputs = _batches(store, size, nbytes := size * row * fields)
            torch.testing.assert_close(store.collate(inputs[0]), by_hand(inputs[0]))
            yield _cell(
                name,
                store.collate,
                [by_hand, peers.tensordict(columns)],
                inputs,
                nbytes,
                device,
                rounds,
            )


def _graphs(sizes: list[int], copies: int) -> Any:
    """`copies` times these graphs, with 16 features a node and twice as many edges."""
    dataset = InMemory(
        [Data(x=torch.rand(n, 16), edge_index=torch.randint(n, (2, 2 * n))) for n in sizes]
    )
    flat, dataset.slices = (
        dataset._data,
        {
            key: torch.cat([ends[:1], ends.diff().repeat(copies).cumsum(0)])
            for key, ends in dataset.slices.items()
        },
    )
    flat.x, flat.edge_index = flat.x.repeat(copies, 1), flat.edge_index.repeat(1, copies)
    return dataset


def _ragged(device: torch.device, rounds: int, quick: bool) -> Iterator[list[object]]:
    total = LARGE // 32 if quick else LARGE // 2
    kinds = {
        "4-node graphs": ([3, 5], (1, 128, 16_384)),
        "30-node graphs": ([20, 40], (1, 128, 16_384)),
        "3,000-node graphs": ([2_000, 4_000], (1, 128)),
        "One of 30,000 nodes among 511 of 4": ([4] * 511 + [30_000], (512,)),
    }
    for kind, (sizes, batch_sizes) in kinds.items():
        names = {
            size: f"{kind}, batch {size:,}"
            for size in (batch_sizes[-2:][:1] if quick else batch_sizes)
        }
        if not any(map(REPORT.wants, names.values())):
            continue
        dataset = _graphs(sizes, max(total // (96 * sum(sizes)), 1))
        store, by_hand = fastbatch.pack(dataset, device=device), peers.ByHand(dataset, device)
        for size, name in names.items():
            nbytes = (104 * sum(sizes) // len(sizes) + 8) * size
            inputs = _batches(store, size, nbytes)
            if len(sizes) == size:  # in order, so that each batch has its one huge graph
                inputs = list(fastbatch.Sampler(store, size))[: len(inputs)]
            torch.testing.assert_close(
                store.collate(inputs[0]).to_dict(), by_hand.collate(inputs[0])
            )
            if REPORT.wants(name):
                yield _cell(name, store.collate, [by_hand.collate], inputs, nbytes, device, rounds)


def _threads(rounds: int) -> Iterator[list[object]]:
    store, most = fastbatch.pack(torch.ones(2**16, 1_024)), min(os.cpu_count() or 1, 8)

    def collate(threads: int, inputs: list[Tensor]) -> None:
        torch.set_num_threads(threads)
        drain(map(store.collate, inputs))
        torch.set_num_threads(1)

    for size in (512, 4_096):
        inputs = _batches(store, size, size * 4_096)
        contenders = {str(count): functools.partial(collate, count, inputs) for count in (1, most)}
        times = [t.median / len(inputs) for t in race(contenders, store.device, rounds).values()]
        yield [
            f"{size * 4_096 / 1e6:.1f}",
            most,
            *(f"{t * 1e6:,.0f}" for t in (times[0], times[-1])),
            f"{times[0] / times[-1]:.2f}x",
        ]


def run(device: torch.device, rounds: int, quick: bool) -> None:
    print_table("Shuffle, against `randperm`", HEADER, _shuffles(device, rounds))
    print_table("Dense gather", HEADER, _dense(device, rounds, quick))
    print_table("Graph collate", HEADER, _ragged(device, rounds, quick))
    if device.type == "cpu" and REPORT.wants("threads"):
        print_table(
            "Threads, on rows of 4 KB",
            ["Batch, MB", "Threads", "One, us", "All, us", "Gain"],
            _threads(rounds),
        )
