"""The Triton kernels' traffic and balance, counted by ptxsim with no GPU.

PYTHONPATH=tools python -m benchmarks.simulated
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch_geometric.data import Data

import fastbatch
from benchmarks.measure import print_table
from examples import data

SECTOR = 32  # bytes


def _launch(ptxsim: Any, store: fastbatch.Store, size: int) -> tuple[Any, Any]:
    indices = next(iter(fastbatch.Sampler(store, size, shuffle=True, seed=0)))
    if len(indices) < size:
        indices = torch.randint(len(store), (size,), generator=torch.Generator().manual_seed(0))
    with ptxsim.record() as record:
        batch = store.collate(indices)
    return record.launches[0], batch


def sectors_read(ptxsim: Any, dataset: Any) -> list[int]:
    """For a batch of 128: with compact storage, and without."""
    stores = (fastbatch.pack(dataset, backend="triton", compact=each) for each in (True, False))
    return [_launch(ptxsim, store, 128)[0].sectors_read for store in stores]


def traffic(ptxsim: Any) -> Iterator[tuple[str, int, float, float, float, int, int]]:
    """The least is the batch's bytes, and for reads those that are copied and the indices.

    The data are stored as they are, which that bound assumes.
    """
    cases: list[tuple[str, Any, int]] = [
        ("Rows of 64 B", torch.zeros(20_000, 16), 4_096),
        ("Rows of 3 KB", torch.zeros(2_000, 768), 512),
    ]
    if data.has_real("NCI1"):
        cases += [("NCI1", data.real("NCI1"), size) for size in (128, 8_192)]
    graphs = data.random_graphs(500, features=64)
    cases.append(("Rows of 256 B, about 30 to a sample", [Data(x=g.x) for g in graphs], 128))
    cases.append(("The same, with 2 edges a node", graphs, 128))
    for name, dataset, size in cases:
        launch, batch = _launch(
            ptxsim, fastbatch.pack(dataset, backend="triton", compact=False), size
        )
        tensors = {"": batch} if isinstance(batch, torch.Tensor) else batch.to_dict()
        written = sum(-(-tensor.nbytes // SECTOR) for tensor in tensors.values())
        copied = sum(t.nbytes for key, t in tensors.items() if key not in ("batch", "ptr"))
        ratios = (
            launch.sectors_read * SECTOR / (copied + 8 * size),
            launch.sectors_written / written,
        )
        yield name, size, *ratios, launch.wide_share, launch.registers, round(launch.mean_warp)


def longest_warps(ptxsim: Any) -> list[int]:
    """On equal graphs, and on one huge among tiny ones, of the same total size."""

    def graphs(sizes: list[int]) -> list[Data]:
        return [Data(x=torch.zeros(n, 16), edge_index=torch.zeros(2, 2 * n).long()) for n in sizes]

    stores = (
        fastbatch.pack(graphs(s), backend="triton") for s in ([64] * 512, [4] * 511 + [30_724])
    )
    return [_launch(ptxsim, store, 512)[0].longest_warp for store in stores]


def main() -> None:
    ptxsim = importlib.import_module("ptxsim")
    ptxsim.install(arch=90)
    print(f"ptxsim, sm_90, Triton {importlib.import_module('triton').__version__}")
    header = [
        "Data",
        "Batch",
        "Sectors read",
        "Sectors written",
        "In 16-byte accesses",
        "Registers",
        "Instructions a warp",
    ]
    rows = [
        [*row[:2], f"{row[2]:.2f}x", f"{row[3]:.2f}x", f"{row[4]:.0%}", *row[5:]]
        for row in traffic(ptxsim)
    ]
    print_table("Memory traffic, against the least possible", header, rows)
    if data.has_real("NCI1"):
        ours, wide = sectors_read(ptxsim, data.real("NCI1"))
        header = ["Compact", "`compact=False`", "Ratio"]
        print_table(
            "Sectors read for 128 graphs of NCI1", header, [[ours, wide, f"{ours / wide:.2f}x"]]
        )
    equal, skewed = longest_warps(ptxsim)
    header = ["512 equal graphs", "One huge among tiny ones", "Ratio"]
    print_table(
        "Instructions of the longest warp", header, [[equal, skewed, f"{skewed / equal:.2f}x"]]
    )


if __name__ == "__main__":
    main()
