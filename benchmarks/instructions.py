"""The kernels' warp instructions for each byte of output, counted by ptxsim with no GPU.

PYTHONPATH=tools python -m benchmarks.instructions
PYTHONPATH=tools python -m benchmarks.instructions --widths 130    # takes some minutes
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import fastbatch
from benchmarks import batches
from benchmarks.measure import print_table
from examples import data


class Counts(NamedTuple):
    per_byte: float
    launch: Any  # ptxsim's record of it


def counted(ptxsim: Any, case: batches.Case) -> Counts:
    """For a batch of the usual size, which must be right."""
    store = case.store(16 * case.size, backend="triton")
    with ptxsim.record() as record:
        batch = case.checked_batch(store, case.size)
    (launch,) = (each for each in record.launches if each.name == "collate_kernel")
    return Counts(launch.instructions / batches.bytes_of(batch), launch)


def _row(ptxsim: Any, case: batches.Case) -> list[object]:
    if not case.is_available:
        return [case.name, case.size, f"{case.needs} is absent", *[""] * 5]
    per_byte, launch = counted(ptxsim, case)
    sectors = f"{launch.sectors_read:,}", f"{launch.sectors_written:,}"
    resources = launch.longest_chain, launch.registers, launch.spills
    return [case.name, case.size, f"{per_byte:.3f}", *sectors, *resources]


def _recipe_rows(ptxsim: Any) -> Iterator[list[object]]:
    """Of all the kernels that make a batch. The simulator is slow, so that is small."""
    for recipe in importlib.import_module("benchmarks.recipes").RECIPES:
        torch.manual_seed(0)
        samples = list(recipe.samples(size := int(80 * recipe.share)))
        loader = fastbatch.Loader(
            samples, size, seed=0, transform=recipe.transform, backend="triton"
        )
        with ptxsim.record() as record:
            (batch,) = loader
        launches = [each for each in record.launches if "sample" not in each.name]  # the shuffle
        total = sum(launch.instructions for launch in launches)
        spills = sum(launch.spills for launch in launches)
        per_byte = f"{total / batches.bytes_of(batch):.3f}"
        yield [recipe.name, size, len(launches), per_byte, spills]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, default=0, help="also sweep widths from 1 to this")
    widths = range(1, parser.parse_args().widths + 1)
    ptxsim = importlib.import_module("ptxsim")
    ptxsim.install(arch=90)
    print(f"ptxsim, sm_90, Triton {importlib.import_module('triton').__version__}")
    others = [batches.real(n) for n in data.GRAPH_SETS if n != "NCI1" and data.has_real(n)]
    header = ["Batch", "Samples", "Instructions a byte", "Sectors read", "Sectors written"]
    print_table(
        "Warp instructions for each byte of output",
        [*header, "Chain of loads", "Registers", "Spills"],
        (_row(ptxsim, case) for case in (*batches.CASES, *others)),
    )
    if importlib.util.find_spec("torchvision") is not None:
        header = ["Recipe", "Samples", "Launches", "Instructions a byte", "Spills"]
        print_table("The same for whole recipes", header, _recipe_rows(ptxsim))
    kinds = batches.rows, batches.graphs
    print_table(
        "Warp instructions for each byte, by the floats in a row or a node",
        ["Width", "Rows", "Graphs"],
        ([w, *(f"{counted(ptxsim, kind(w)).per_byte:.3f}" for kind in kinds)] for w in widths),
    )


if __name__ == "__main__":
    main()
