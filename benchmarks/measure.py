"""Timing, peak memory and tables."""

from __future__ import annotations

import ctypes
import gc
import json
import multiprocessing
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastbatch.kernels.torch_internals import hold_gpu

_HOLD_CYCLES = 4e9  # for a second of the host's work: twice what a GPU counts in that time


class Timing(NamedTuple):
    """Seconds, or a ratio of them, over the rounds."""

    median: float
    low: float  # the first quartile
    high: float  # the third
    rounds: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(rounds, method="inclusive")
        return cls(median, low, high, tuple(rounds))

    def over(self, other: Timing) -> Timing:
        """The ratio to another contender of the same race, round by round, which cancels drift."""
        return Timing.of([a / b for a, b in zip(self.rounds, other.rounds, strict=True)])

    def __str__(self) -> str:
        return f"{_ms(self.median)} ({_ms(self.low)}-{_ms(self.high)})"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def race(
    contenders: Mapping[str, Callable[[], Any]],
    device: torch.device,
    rounds: int,
    kernels: bool = False,
) -> dict[str, Timing]:
    """Time each contender in turn, round after round, so that noise falls on all alike.

    In each round a contender runs once untimed, since the one before has emptied the caches. Every
    other round goes in reverse. With `kernels`, only a GPU's own time counts, and not the host's.
    """
    timed = _by_events if kernels and device.type == "cuda" else _by_clock
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name, run in list(contenders.items())[:: -1 if number % 2 else 1]:
            times[name].append(timed(run, device))
    return {name: Timing.of(each) for name, each in times.items()}


def _by_clock(run: Callable[[], Any], device: torch.device) -> float:
    """The mean over at least 20 ms."""
    run()
    _wait(device)
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < 0.02:
        run()
        _wait(device)
        runs += 1
    return (time.perf_counter() - start) / runs


def _by_events(run: Callable[[], Any], device: torch.device) -> float:
    """The GPU is held up until the host has queued all the work, so that no gap is timed."""
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began = time.perf_counter()
        run()
        hold_gpu(int((time.perf_counter() - began) * _HOLD_CYCLES))
        start.record()
        run()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def lockstep(
    contenders: Mapping[str, Callable[[], Iterator[Any]]], device: torch.device, rounds: int
) -> dict[str, Timing]:
    """Time whole passes, in which the contenders take turns step by step, in random order.

    Noise then cancels to a fraction of a percent, where `race` leaves several. A GPU is waited for
    after each step. One more round comes first, untimed.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    turns, end = random.Random(0), object()
    for _ in range(1 + rounds):
        passes = {name: begin() for name, begin in contenders.items()}
        for each in times.values():
            each.append(0.0)
        while passes:
            for name in turns.sample(list(passes), len(passes)):
                start = time.perf_counter()
                if next(passes[name], end) is end:
                    del passes[name]
                _wait(device)
                times[name][-1] += time.perf_counter() - start
    return {name: Timing.of(each[1:]) for name, each in times.items()}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def drain(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def resident_bytes(name: str = "VmRSS") -> float:
    """The process's resident memory, or with "VmHWM" its peak. NaN except on Linux."""
    status = Path("/proc/self/status")
    found = re.findall(rf"{name}:\s*(\d+)", status.read_text()) if status.exists() else []
    return 1024 * float(found[0] if found else "nan")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """For figures of memory: in this process, the holes that other benchmarks left would count."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (torch.get_num_threads(),)) as pool:
        return pool.submit(function, *arguments).result()


def peak_extra_bytes(run: Callable[[], Any]) -> int | None:
    """How far resident memory rises during `run`. None except on Linux with glibc."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = resident_bytes()
    kept = run()
    peak = resident_bytes("VmHWM")
    del kept
    return int(peak - before)


@dataclass
class Report:
    """What has been measured so far, and which rows are wanted."""

    tables: list[dict[str, Any]] = field(default_factory=list)
    pattern: str = ""

    def wants(self, name: str) -> bool:
        return re.search(self.pattern, name, re.IGNORECASE) is not None

    def save(self, path: Path, device: torch.device) -> None:
        versions = {name: version_of(name) for name in _PACKAGES}
        path.parent.mkdir(parents=True, exist_ok=True)
        head = {"machine": machine(device), "device": str(device), "versions": versions}
        path.write_text(json.dumps({**head, "tables": self.tables}, indent=1) + "\n")


REPORT = Report()
_PACKAGES = (
    "fastbatch",
    "torch",
    "torch_geometric",
    "pyg_lib",
    "triton",
    "torchvision",
    "kornia",
    "tensordict",
    "pandas",
    "polars",
    "pyarrow",
    "datasets",
    "transformers",
    "nvalchemi-toolkit",
)


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as it comes. A table with none is left out."""
    kept: list[dict[str, object]] = []
    for row in rows:
        if not kept:
            print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        cells = [_quartiles(cell) if isinstance(cell, Timing) else cell for cell in row]
        kept.append(dict(zip(header, cells, strict=True)))
    if kept:
        REPORT.tables.append({"title": title, "rows": kept})


def _quartiles(timing: Timing) -> dict[str, float]:
    return {"median": timing.median, "low": timing.low, "high": timing.high}


def machine(device: torch.device) -> str:
    cpu_info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    parts = [models[0] if models else platform.machine(), f"{torch.get_num_threads()} thread"]
    if device.type == "cuda":
        parts += [torch.cuda.get_device_name(device), f"Triton {metadata.version('triton')}"]
    parts += [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    return ", ".join([*parts, f"PyG {metadata.version('torch_geometric')}"])
