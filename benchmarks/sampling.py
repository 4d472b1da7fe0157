"""`RandomSampler` at billions of items, and the worst waits for a batch in a long run."""

from __future__ import annotations

import array
import collections
import itertools
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

import fastbatch
from benchmarks.measure import in_new_process, peak_extra_bytes, print_table, race, resident_bytes
from examples.data import random_rows

CPU = torch.device("cpu")
BILLIONS = range(3_500_000_000)


def _exhaust(items: Iterable[int]) -> None:
    collections.deque(items, 0)


def _peak(count: int) -> int | None:
    return peak_extra_bytes(
        lambda: _exhaust(itertools.islice(fastbatch.RandomSampler(BILLIONS), count))
    )


def _random_sampler(items: int, rounds: int) -> None:
    state = {**fastbatch.RandomSampler(BILLIONS).state_dict(), "position": 3_000_000_000}

    def resume() -> int:
        sampler = fastbatch.RandomSampler(BILLIONS)
        sampler.load_state_dict(state)
        return next(iter(sampler))

    def start() -> int:
        return next(iter(fastbatch.RandomSampler(BILLIONS)))

    times = race({"start": start, "resume": resume}, CPU, rounds)
    peak = in_new_process(_peak, 10 * items)
    passes = {
        "torch": lambda: _exhaust(RandomSampler(range(items))),
        "ours": lambda: _exhaust(fastbatch.RandomSampler(range(items))),
    }
    times |= race(passes, CPU, 3)
    rows: list[list[object]] = [
        ["3.5 billion items: the first index, ms", times["start"]],
        ["The same, resumed at 3 billion, ms", times["resume"]],
        [
            f"Peak memory over the first {10 * items:,}, MB",
            "?" if peak is None else f"{peak / 1e6:.1f}",
        ],
        [f"A pass over {items:,} items, ms", times["ours"]],
        ["The same with torch's, ms", times["torch"]],
        ["Gain", f"{times['torch'].over(times['ours']).median:.1f}x"],
    ]
    print_table("`RandomSampler`", ["Measure", "Result"], rows)


def _waits(loader: Iterable[Any], steps: int, device: torch.device) -> list[str]:
    """Time each `next`, with the `iter` that starts an epoch, and the move to the device."""
    waits = array.array("d", bytes(8 * steps))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(steps):
        if step == steps // 10:
            early = resident_bytes()
        start = time.perf_counter()
        batch = next(batches)
        if device.type != "cpu":
            batch = [tensor.to(device) for tensor in batch]
        waits[step] = time.perf_counter() - start
    growth = (resident_bytes() - early) / 1e6
    ordered = sorted(waits)
    shown = ordered[steps // 2], ordered[int(steps * 0.999)], ordered[-1]
    return [*(f"{wait * 1e3:.3g}" for wait in shown), f"{growth:+.1f}"]


def run(device: torch.device, quick: bool) -> None:
    _random_sampler(*(200_000, 3) if quick else (10_000_000, 11))
    dataset, steps = random_rows(50_000 if quick else 500_000), 200 if quick else 10_000
    loaders: dict[str, Iterable[Any]] = {
        "fastbatch": fastbatch.Loader(dataset, 1280, shuffle=True, device=device),
        "Stock, no workers": DataLoader(dataset, 1280, shuffle=True),
        "Stock, 2 workers": DataLoader(dataset, 1280, True, num_workers=2, persistent_workers=True),
    }
    print_table(
        f"`next()` over {steps:,} steps of 1,280 rows out of {len(dataset):,}, in ms",
        ["Loader", "Median", "99.9th percentile", "Maximum", "Memory after the first tenth, MB"],
        ([name, *_waits(loader, steps, device)] for name, loader in loaders.items()),
    )
