"""Each path through the collate kernel on a GPU, against a copy of as many bytes as it writes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import fastbatch
from benchmarks.batches import CASES, Case, bytes_of
from benchmarks.measure import REPORT, drain, print_table, race
from fastbatch.schema import cutting
from fastbatch.store.engine import Engine
from fastbatch.store.store import engine_of

BATCHES = 4  # in a store, so that a large batch has left the cache before it comes again
LARGE = 2**27  # bytes of a batch that is bound by bandwidth, where a usual one is by latency


class Epoch(NamedTuple):
    run: Callable[[], None]
    batches: int
    nbytes: int  # of one


def large_store(case: Case, size: int, device: torch.device) -> fastbatch.Store:
    """No two of its samples share memory, as those of a subset may."""
    subset = case.store(BATCHES * size, device=device, backend="torch")
    packed = cutting.copied(engine_of(subset).source, torch.arange(len(subset)))
    return fastbatch.Store(Engine(packed, "torch"))


def checked_epoch(case: Case, plain: fastbatch.Store, size: int) -> Epoch:
    """The shuffle and the plans are left out."""
    store = fastbatch.pack(plain, backend="triton")
    case.checked_batch(store, size)
    if case.pad:
        # A loader uploads the plans of many batches at once, so few runs have an upload.
        loader = case.loader(store.subset(torch.arange(len(store)).repeat(16)), size)
        endless = itertools.chain.from_iterable(itertools.repeat(loader))
        return Epoch(
            lambda: drain(itertools.islice(endless, BATCHES)), BATCHES, bytes_of(next(endless))
        )
    chosen = list(fastbatch.Sampler(store, size, shuffle=True, seed=0))
    nbytes = sum(bytes_of(store.collate(indices)) for indices in chosen) // len(chosen)
    return Epoch(lambda: drain(map(store.collate, chosen)), len(chosen), nbytes)


def _row(case: Case, size: int, device: torch.device, rounds: int) -> list[object]:
    epoch = checked_epoch(case, large_store(case, size, device), size)
    sources = [
        torch.ones(epoch.nbytes, dtype=torch.uint8, device=device) for _ in range(epoch.batches)
    ]
    contenders = {"ours": epoch.run, "copy": lambda: drain(map(torch.clone, sources))}
    times = race(contenders, device, rounds, kernels=True)
    ours, copy = (times[key].median / epoch.batches for key in contenders)
    figures = f"{epoch.nbytes / 1e3:,.0f}", f"{ours * 1e6:,.1f}", f"{copy * 1e6:,.1f}"
    share = times["copy"].over(times["ours"]).median
    return [case.name, f"{size:,}", *figures, f"{epoch.nbytes / ours / 1e9:,.0f}", f"{share:.0%}"]


def _rows(device: torch.device, rounds: int) -> Iterator[list[object]]:
    for case in (case for case in CASES if REPORT.wants(case.name)):
        if case.is_available:
            yield from (_row(case, n, device, rounds) for n in (case.size, case.size_for(LARGE)))
        else:
            yield [case.name, *[""] * 5, f"{case.needs} is absent"]


def run(device: torch.device, rounds: int) -> None:
    header = ["Batch", "Samples", "KB", "us", "A copy, us", "GB/s written", "Share of a copy"]
    print_table("Each path of the collate kernel, against a copy", header, _rows(device, rounds))
