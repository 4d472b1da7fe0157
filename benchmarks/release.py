"""Epochs of this checkout against those of another release, in two processes that take turns.

    python -m benchmarks.release path/to/python

That Python must have the other release, and the same torch and PyG.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Timing, machine, print_table
from examples import data

_ROUNDS, _PROCESSES = 21, 5  # where a process's memory lies decides a few percent
_WORKER = """
import sys, time, torch, fastbatch
torch.set_num_threads(1)
loaders = [
    fastbatch.Loader(fastbatch.pack(data) if packs else data, size, shuffle=True)
    for data, packs, size in torch.load(sys.argv[1], weights_only=False)
]
for line in sys.stdin:
    for _ in range(2):  # the first fills the caches
        start, epochs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < 0.01:
            for batch in loaders[int(line)]:
                pass
            epochs += 1
    print(seconds / epochs, flush=True)
"""


def _cases() -> dict[str, tuple[Any, bool, int]]:
    letter = data.real("letter")
    return {
        "A store of MUTAG": (list(data.real("MUTAG")), True, 128),
        "A store of NCI1": (list(data.real("NCI1")), True, 128),
        "A store of letter": (letter, True, 256),
        "letter's `TensorDataset`": (letter, False, 256),
        "letter's tensors in a tuple": (letter.tensors, False, 256),
        "Their first 2,000 rows": (tuple(t[:2_000].clone() for t in letter.tensors), False, 256),
    }


def _rounds(pythons: list[str], path: Path, count: int) -> Iterator[tuple[int, int, float]]:
    """Yield a case's number, a Python's, and the seconds of an epoch."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours, theirs = (
        subprocess.Popen([python, "-c", _WORKER, path], cwd=path.parent, **pipes)
        for python in pythons
    )
    with ours, theirs:
        for number in range(-1, _ROUNDS):  # the first waits for both to start
            for case in range(count):
                for side, worker in [(0, ours), (1, theirs)][:: -1 if number % 2 else 1]:
                    assert worker.stdin and worker.stdout
                    print(case, file=worker.stdin, flush=True)
                    seconds = float(worker.stdout.readline())
                    yield from [(case, side, seconds)] * (number >= 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="an interpreter that has the other release")
    pythons, cases = [sys.executable, str(parser.parse_args().python.absolute())], _cases()
    times: list[list[list[float]]] = [[[], []] for _ in cases]
    with tempfile.TemporaryDirectory() as folder:
        torch.save(list(cases.values()), path := Path(folder, "cases.pt"))
        for _ in range(_PROCESSES):
            for case, side, seconds in _rounds(pythons, path, len(cases)):
                times[case][side].append(seconds)
    torch.set_num_threads(1)  # as in the workers
    print(machine(torch.device("cpu")))
    pairs = zip(cases, ([*map(Timing.of, both)] for both in times), strict=True)
    print_table(
        "A shuffled epoch against another release, in ms",
        ["Data", "This one", "The other", "Ratio"],
        ([name, new, old, f"{new.over(old).median:.2f}"] for name, (new, old) in pairs),
    )


if __name__ == "__main__":
    main()
