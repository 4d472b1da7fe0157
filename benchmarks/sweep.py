"""Times the collate kernel with each size of program, and writes down the best.

python -m benchmarks.sweep
cp results/tuning.json kernels/gpu/tuning.json && make test-cuda
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from benchmarks import batches, paths
from benchmarks.measure import machine, print_table, race
from fastbatch.kernels.gpu import tiling
from fastbatch.kernels.gpu.tiling import Tuning

CANDIDATES = [Tuning(*each) for each in itertools.product((2, 4, 8), (32, 64, 128))]
CASES = batches.rows(37), batches.rows(256), batches.graphs(37)


def _times(
    case: batches.Case, size: int, candidates: Sequence[Tuning], device: torch.device, rounds: int
) -> list[float]:
    """Each candidate's seconds for a batch. One that gives a wrong batch is an error."""
    store, epochs = paths.large_store(case, size, device), {}
    for tuning in candidates:
        with mock.patch.object(tiling, "TUNING", tuning):
            epochs[str(tuning)] = paths.checked_epoch(case, store, size)
    times = race({key: epoch.run for key, epoch in epochs.items()}, device, rounds, kernels=True)
    return [times[key].median / epoch.batches for key, epoch in epochs.items()]


def best(candidates: Sequence[Tuning], times: Sequence[Sequence[float]]) -> Tuning:
    """`times` has a line for each case, with an entry for each candidate."""
    means = [statistics.geometric_mean(own) for own in zip(*times, strict=True)]
    return candidates[means.index(min(means))]


def sweep(device: torch.device, candidates: Sequence[Tuning], nbytes: int, rounds: int) -> Tuning:
    """A usual batch shows latency, and one of `nbytes` shows bandwidth."""
    cases = [(case, size) for case in CASES for size in (case.size, case.size_for(nbytes))]
    times = [_times(case, size, candidates, device, rounds) for case, size in cases]
    print_table(
        "The collate kernel, in us",
        ["Warps", "Bytes a thread", *(f"{case.name} x {size:,}" for case, size in cases)],
        ([*each[:2], *(f"{t[i] * 1e6:.1f}" for t in times)] for i, each in enumerate(candidates)),
    )
    return best(candidates, times)._replace(measured_on=machine(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    device = parser.parse_args().device
    if not torch.cuda.is_available() or "CUDASIM" in os.environ:
        parser.error("The sweep needs a real GPU.")
    found, path = (
        sweep(device, CANDIDATES, paths.LARGE, 11),
        Path(os.environ.get("OUT") or "results"),
    )
    path.mkdir(parents=True, exist_ok=True)
    (path / "tuning.json").write_text(json.dumps(found._asdict(), indent=1) + "\n")
    print(
        f"\nThe defaults are {tiling.TUNING[:2]}. The best are {found[:2]}, in {path}/tuning.json"
    )


if __name__ == "__main__":
    main()
