"""The two kernels alone, against a plain copy of the same bytes and the fastest torch code."""

from __future__ import annotations

import functools
import itertools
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
from fastbatch.integrations.graphs.pyg_internals import flat_data

HEADER = ["Case", "Batch, KB", "us", "GB/s", "Share of a copy", "On the fastest peer"]
SMALL, LARGE = 2**21, 2**30  # bytes of a store: within the cache, and far beyond it


def _cell(
    name: str,
    ours: Callable[[Any], Any],
    others: dict[str, Any],
    inputs: list[Any],
    nbytes: int,
    device: torch.device,
    rounds: int,
) -> list[object]:
    """Each run takes the next few `inputs`. The copy clones one buffer, which may stay cached."""
    buffer = torch.ones(nbytes, dtype=torch.uint8, device=device)
    present = {key: peer for key, peer in others.items() if peer is not None}
    # A GPU's queue must hold all of a run, and a peer takes up to 32 launches a batch.
    stream, count = (
        itertools.cycle(inputs),
        max(min(2**24 // nbytes, 16 if buffer.is_cuda else 128), 2),
    )

    def some(function: Callable[[Any], Any]) -> None:
        drain(map(function, itertools.islice(stream, count)))

    contenders = {"ours": ours, "copy": lambda _: buffer.clone(), **present}
    timings = race(
        {key: functools.partial(some, f) for key, f in contenders.items()},
        device,
        rounds,
        kernels=True,
    )
    gains = {key: timing.over(timings["ours"]).median for key, timing in timings.items()}
    mine, best = timings["ours"].median / count, min(present, key=gains.__getitem__)
    absent = "".join(f"; {key} is absent" for key in others if key not in present)
    figures = f"{nbytes / 1e3:,.1f}", f"{mine * 1e6:,.1f}", f"{nbytes / mine / 1e9:.3g}"
    return [
        name,
        *figures,
        f"{gains['copy']:.0%}",
        f"{gains[best]:.2f}x {best}{absent}",
    ]


def _batches(store: fastbatch.Store, size: int) -> list[Tensor]:
    """So many that, in a large store, a row has left the cache before it comes again."""
    count = max(min(len(store) // size, 200_000, 2**23 // size), 2)
    return list(torch.randint(len(store), (count, size), device=store.device))


def _shuffles(device: torch.device, rounds: int) -> Iterator[list[object]]:
    for n in (1_000, 65_537, 4_000_000):
        if REPORT.wants(name := f"Shuffle of {n:,}"):

            def ours(epoch: int, n: int = n) -> Tensor:
                return fastbatch.permutation(n, seed=0, epoch=epoch, device=device)

            stock = functools.partial(lambda n, _: torch.randperm(n, device=device), n)
            yield _cell(name, ours, {"`randperm`": stock}, [0, 1], 8 * n, device, rounds)


def _dense(device: torch.device, rounds: int, quick: bool) -> Iterator[list[object]]:
    cases = [(row, 1) for row in (4, 64, 1_024, 65_536)] + [(4, 8), (64, 8), (64, 32), (1_024, 8)]
    for total in (SMALL, LARGE // 8 if quick and device.type == "cpu" else LARGE):
        pool = torch.arange(total // 4, dtype=torch.int32, device=device)
        for row, fields in cases[1::2] if quick else cases:
            if not REPORT.wants(name := f"{fields} x {row:,} B rows, {total >> 20:,} MB store"):
                continue
            columns = [part.view(-1, row // 4) for part in pool.chunk(fields)]
            store, size = fastbatch.pack(tuple(columns)), 256 if row < 65_536 else 32
            if (
                device.type == "cuda" and row >= 1_024 and total > SMALL
            ):  # enough to be bound by the bandwidth
                size = 2**26 // (row * fields)
            by_hand = peers.ByHand(TensorDataset(*columns), device).collate
            inputs, nbytes, table = (
                _batches(store, size),
                size * row * fields,
                peers.tensordict(columns),
            )
            if table is not None:
                torch.testing.assert_close(list(table(inputs[0]).values()), by_hand(inputs[0]))
            torch.testing.assert_close(store.collate(inputs[0]), by_hand(inputs[0]))
            yield _cell(
                name,
                store.collate,
                {"`index_select`": by_hand, "TensorDict": table},
                inputs,
                nbytes,
                device,
                rounds,
            )


def repeated_graphs(sizes: list[int], copies: int, features: int = 16) -> Any:
    """`copies` times these graphs, each with twice as many edges as nodes."""
    dataset = InMemory(
        [Data(x=torch.rand(n, features), edge_index=torch.randint(n, (2, 2 * n))) for n in sizes]
    )
    flat, dataset.slices = (
        flat_data(dataset),
        {
            key: torch.cat([ends[:1], ends.diff().repeat(copies).cumsum(0)])
            for key, ends in dataset.slices.items()
        },
    )
    flat.x, flat.edge_index = flat.x.repeat(copies, 1), flat.edge_index.repeat(1, copies)
    return dataset


def _ragged(device: torch.device, rounds: int, quick: bool) -> Iterator[list[object]]:
    total = LARGE // 32 if quick and device.type == "cpu" else LARGE // 2  # past a GPU's cache
    kinds = {
        "4-node graphs": ([3, 5], (1, 128, 16_384)),
        "30-node graphs": ([20, 40], (1, 128, 16_384)),
        "3,000-node graphs": ([2_000, 4_000], (1, 128)),
        "One of 30,000 nodes among 511 of 4": ([4] * 511 + [30_000], (512,)),
    }
    for kind, (sizes, batch_sizes) in kinds.items():
        names = {
            size: f"{kind}, batch {size:,}" for size in (batch_sizes[-2:] if quick else batch_sizes)
        }
        if not any(map(REPORT.wants, names.values())):
            continue
        dataset = repeated_graphs(sizes, max(total // (96 * sum(sizes)), 1))
        store, by_hand = fastbatch.pack(dataset, device=device), peers.ByHand(dataset, device)
        for size, name in names.items():
            nbytes = (104 * sum(sizes) // len(sizes) + 8) * size
            # On the CPU, planning is timed too.
            inputs = [indices.cpu() for indices in _batches(store, size)]
            if len(sizes) == size:  # in order, so that each batch has its one huge graph
                inputs = list(torch.arange(len(store)).split(size))
            torch.testing.assert_close(
                store.collate(inputs[0]).to_dict(), by_hand.collate(inputs[0])
            )
            if not REPORT.wants(name):
                continue
            peer: Callable[[Tensor], Any] = by_hand.collate
            if device.type == "cuda":  # where no upload is to pass for a kernel's time
                sampler = fastbatch.Sampler(store, size, len(sizes) != size, drop_last=True)
                inputs = list(itertools.islice(sampler, 128))
                peer = by_hand.knowing(inputs)
            yield _cell(name, store.collate, {"by hand": peer}, inputs, nbytes, device, rounds)


def _resident(device: torch.device, rounds: int, total: int) -> Iterator[list[object]]:
    """The kernel reads a random batch over the bus, where the copy reads one run of memory."""
    pool = torch.rand(total // 4)
    cases: list[tuple[str, Any, int]] = [
        (f"{row:,} B rows", pool.view(-1, row // 4), max(min(total // 16, 2**24) // row, 1))
        for row in (64, 1_024, 65_536)
    ]
    cases.append(("30-node graphs", repeated_graphs([20, 40], max(total // 5_760, 1)), 128))
    for name, data, size in cases:
        if not REPORT.wants(f"{name}, resident on the host"):
            continue
        store = fastbatch.pack(data, device=device, resident="host")
        sampler = fastbatch.Sampler(store, size, shuffle=True, drop_last=True)
        inputs, nbytes = list(itertools.islice(sampler, 16)), store.nbytes * size // len(store)
        ours, wanted = store.collate(inputs[0]), fastbatch.pack(data).collate(inputs[0].cpu())
        torch.testing.assert_close(*(getattr(b, "x", b).cpu() for b in (ours, wanted)))
        source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)
        copy = functools.partial(lambda source, _: source.to(device, non_blocking=True), source)
        yield _cell(name, store.collate, {"a pinned copy": copy}, inputs, nbytes, device, rounds)


def _threads(rounds: int) -> Iterator[list[object]]:
    rows, most = torch.ones(2**16, 1_024), min(os.cpu_count() or 1, 8)
    store = fastbatch.pack(rows)

    def on(threads: int, collate: Callable[[Tensor], Any], inputs: list[Tensor]) -> None:
        torch.set_num_threads(threads)
        drain(map(collate, inputs))
        torch.set_num_threads(1)

    for size in (56, 64, 256, 1_024, 4_096):
        inputs = _batches(store, size)[: 16_384 // size]
        contenders = {
            "one": functools.partial(on, 1, store.collate, inputs),
            "all": functools.partial(on, most, store.collate, inputs),
            "peer": functools.partial(on, most, functools.partial(rows.index_select, 0), inputs),
        }
        times = race(contenders, store.device, rounds)
        yield [
            f"{size * 4_096 / 1e6:.2f}",
            most,
            *(f"{times[key].median / len(inputs) * 1e6:,.0f}" for key in ("one", "all")),
            *(f"{times[key].over(times['all']).median:.2f}x" for key in ("one", "peer")),
        ]


def run(device: torch.device, rounds: int, quick: bool) -> None:
    print_table("Shuffle, against `randperm`", HEADER, _shuffles(device, rounds))
    print_table("Dense gather", HEADER, _dense(device, rounds, quick))
    print_table("Graph collate", HEADER, _ragged(device, rounds, quick))
    if device.type == "cuda":
        rows = _resident(device, rounds, LARGE // 4 if quick else LARGE)
        print_table("Resident on the host, against a pinned copy of as many bytes", HEADER, rows)
    if device.type == "cpu" and REPORT.wants("threads"):
        print_table(
            "Threads, on rows of 4 KB",
            [
                "Batch, MB",
                "Threads",
                "One, us",
                "All, us",
                "Gain",
                "On `index_select` with as many",
            ],
            _threads(rounds),
        )
