"""Times the collate kernel at each tile size and number of warps, and writes down the best.

python -m benchmarks.sweep
cp results/tuning.json kernels/gpu/tuning.json && make test-cuda
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastbatch
from benchmarks.measure import drain, machine, print_table, race
from benchmarks.micro import repeated_graphs
from fastbatch.kernels.gpu import groups
from fastbatch.kernels.gpu.groups import Tuning

# A thread moves so many items of a dense column, and twice as many of a ragged one.
CANDIDATES = [
    Tuning(warps, 32 * warps * items, 64 * warps * items)
    for warps, items in itertools.product((2, 4, 8), (2, 4, 8))
]


class Case(NamedTuple):
    name: str
    tile: str  # the field of `Tuning` that it depends on
    store: fastbatch.Store  # on the torch backend, whose batches are the right ones
    size: int


def _cases(device: torch.device, nbytes: int) -> list[Case]:
    """A usual batch, which shows latency, and one of a sixteenth of the store, for bandwidth."""
    pool = torch.arange(nbytes // 4, dtype=torch.int32, device=device)
    kinds = [
        ("64 B rows", "dense_tile", pool.view(-1, 16)),
        ("4 KB rows", "dense_tile", pool.view(-1, 1_024)),
        ("Graphs", "ragged_tile", repeated_graphs([20, 40], nbytes // 11_000, features=37)),
    ]
    cases = []
    for name, tile, data in kinds:
        store = fastbatch.pack(data, device=device, backend="torch")
        cases += [Case(f"{name} x {n:,}", tile, store, n) for n in (128, len(store) // 16)]
    return cases


def _tuned(store: fastbatch.Store, tuning: Tuning) -> fastbatch.Store:
    usual, groups.TUNING = groups.TUNING, tuning
    try:
        return fastbatch.pack(store, backend="triton")
    finally:
        groups.TUNING = usual


def _times(case: Case, candidates: Sequence[Tuning], rounds: int) -> list[float]:
    """Each candidate's seconds for a batch. One that gives a wrong batch is an error."""
    contenders: dict[str, Any] = {}
    for tuning in candidates:
        store = _tuned(case.store, tuning)
        batches = list(itertools.islice(fastbatch.Sampler(store, case.size, True, seed=0), 8))
        made = (_tensors(each.collate(batches[0])) for each in (store, case.store))
        torch.testing.assert_close(*made, rtol=0, atol=0, msg=f"{tuning} is wrong on {case.name}.")
        contenders[str(tuning)] = functools.partial(
            lambda s, b: drain(map(s.collate, b)), store, batches
        )
    times = race(contenders, case.store.device, rounds, kernels=True)
    return [timing.median / len(batches) for timing in times.values()]


def _tensors(batch: Any) -> Tensor | dict[str, Tensor]:
    return batch if isinstance(batch, Tensor) else batch.to_dict()


def best(candidates: Sequence[Tuning], times: dict[str, list[list[float]]]) -> Tuning:
    """`times` has, for each tile, its cases' times. One kernel has both tiles, and one `warps`."""
    means = {
        tile: dict(
            zip(candidates, map(statistics.geometric_mean, zip(*cases, strict=True)), strict=True)
        )
        for tile, cases in times.items()
    }
    pairs = [(a, b) for a in candidates for b in candidates if a.warps == b.warps]
    dense, ragged = min(pairs, key=lambda p: means["dense_tile"][p[0]] * means["ragged_tile"][p[1]])
    return dense._replace(ragged_tile=ragged.ragged_tile)


def sweep(device: torch.device, candidates: Sequence[Tuning], nbytes: int, rounds: int) -> Tuning:
    cases = _cases(device, nbytes)
    times = [_times(case, candidates, rounds) for case in cases]
    print_table(
        "The collate kernel, in us",
        ["Warps", "Dense tile", "Ragged tile", *(case.name for case in cases)],
        ([*each[:3], *(f"{t[i] * 1e6:.1f}" for t in times)] for i, each in enumerate(candidates)),
    )
    by_tile: dict[str, list[list[float]]] = {}
    for case, each in zip(cases, times, strict=True):
        by_tile.setdefault(case.tile, []).append(each)
    return best(candidates, by_tile)._replace(measured_on=machine(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    device = parser.parse_args().device
    if not torch.cuda.is_available() or "CUDASIM" in os.environ:
        parser.error("The sweep needs a real GPU.")
    found, path = sweep(device, CANDIDATES, 2**30, 11), Path(os.environ.get("OUT") or "results")
    path.mkdir(parents=True, exist_ok=True)
    (path / "tuning.json").write_text(json.dumps(found._asdict(), indent=1) + "\n")
    print(
        f"\nThe defaults are {groups.TUNING[:3]}. The best are {found[:3]}, in {path}/tuning.json"
    )


if __name__ == "__main__":
    main()
