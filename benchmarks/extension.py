"""What an install with no C++ extension still gains, timed in a process that cannot import it."""

from __future__ import annotations

import functools
import json
import subprocess
import sys

import torch

import fastbatch
from benchmarks import peers
from benchmarks.measure import drain, print_table, race
from examples import data

_WITHOUT = """
import json, sys
sys.modules["_fastbatch_cpu"] = None
from benchmarks.extension import gains
print(json.dumps(gains(int(sys.argv[1]))))
"""


def gains(rounds: int) -> dict[str, float]:
    """Of a shuffled epoch on the CPU, over the stock loader's."""
    torch.set_num_threads(1)
    found = {}
    for name, size in ("NCI1", 128), ("letter", 256):
        if not data.has_real(name):
            continue
        dataset = data.real(name)
        stock = peers.stock_loader(dataset, size)
        ours = functools.partial(drain, fastbatch.Loader(dataset, size, shuffle=True))
        contenders = {"stock": functools.partial(drain, stock), "ours": ours}
        times = race(contenders, torch.device("cpu"), rounds)
        found[name] = times["stock"].over(times["ours"]).median
    return found


def run(rounds: int) -> None:
    command = [sys.executable, "-W", "ignore", "-c", _WITHOUT, str(rounds)]
    without = json.loads(subprocess.check_output(command))
    rows = [
        [k, f"{without[k]:.1f}x", f"{gain / without[k]:.0f}x"] for k, gain in gains(rounds).items()
    ]
    header = ["Dataset", "Gain on stock", "Slower than with the extension"]
    print_table("A shuffled epoch without the extension", header, rows)
