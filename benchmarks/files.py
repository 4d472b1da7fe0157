"""What the checksums of a saved store cost: saving, opening, and the first batch and epoch."""

from __future__ import annotations

import functools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

import fastbatch
from benchmarks.measure import drain, print_table, race
from fastbatch.formats import contents, writing
from fastbatch.kernels.cpu import HOST

_BATCH = 256


def _unchecked(work: Callable[[], object]) -> None:
    """Do the same with a checksum that is 0, and reads nothing."""
    free = SimpleNamespace(crc32=lambda data, start=0: 0)
    with mock.patch.dict(vars(contents), zlib=free), mock.patch.dict(vars(writing), zlib=free):
        work()


def _checked(work: Callable[[], object]) -> None:
    """Pay for the same patches."""
    with mock.patch.dict(vars(contents), zlib=zlib), mock.patch.dict(vars(writing), zlib=zlib):
        work()


def _loader(path: Path) -> fastbatch.Loader:
    return fastbatch.Loader(fastbatch.load(path), _BATCH, shuffle=True)


def _rows(folder: Path, megabytes: int, rounds: int) -> Iterator[list[object]]:
    data = torch.rand(megabytes * 1_000, 250)
    store = fastbatch.pack(data)
    steps: dict[str, Callable[[Path], object]] = {
        "`save`": store.save,
        "`load`": fastbatch.load,
        "`load` and the first batch": lambda path: next(iter(_loader(path))),
        "`load` and the first epoch": lambda path: drain(_loader(path)),
    }
    for name, step in steps.items():
        each = {
            way.__name__: functools.partial(way, functools.partial(step, folder / way.__name__))
            for way in (_checked, _unchecked)
        }
        checked, unchecked = race(each, HOST, rounds).values()
        ratio = f"{checked.over(unchecked).median:.2f}"
        yield [f"{megabytes:,}", name, checked, unchecked, ratio]
    assert torch.equal(fastbatch.load(folder / "_checked").collate(range(len(data))), data)


def run(rounds: int, quick: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "A saved store with and without its checksums, in ms, with the file in the page cache",
            ["File, MB", "Step", "Checked", "Unchecked", "Checked over unchecked"],
            (
                row
                for megabytes in ((8,) if quick else (25, 250))
                for row in _rows(Path(folder), megabytes, rounds)
            ),
        )
