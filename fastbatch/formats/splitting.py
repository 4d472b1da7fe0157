"""A packed dataset -> files of a bounded size."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..base import addresses
from ..kernels.table import DENSE, Table
from ..schema.cutting import smallest
from ..schema.recipe import Packed
from . import folders, header, staging
from .writing import Layout


def save_shards(packed: Packed, folder: header.Path, max_bytes: int, overwrite: bool) -> list[Path]:
    """See `Store.save_shards`."""
    home = folders.resolved(folder)
    home.mkdir(parents=True, exist_ok=True)
    if not overwrite and (old := folders.shards_in(home)):
        raise FileExistsError(
            f"{home} has shards already, such as {min(old).name}. Choose another folder, or pass "
            "overwrite=True to replace them all."
        )
    with staging.staged(home) as (stage, interrupt):
        drafts: list[Path] = []
        for layout in _layouts(packed, max_bytes):
            drafts.append(stage / f"shard-{len(drafts)}")
            layout.write(drafts[-1])
            interrupt()
        if files := [path for path in folders.shards_in(home).values() if path.is_file()]:
            staging.inherit(drafts, files)  # a sample may now be in any shard
        return folders.replace_set(home, drafts)


def _layouts(packed: Packed, max_bytes: int) -> Iterator[Layout]:
    """Cut by the tensors' bytes, which are known, and learn what the rest takes as it goes."""
    size, bytes_before = packed.table.size, _running_bytes(packed.table)
    fixed = Layout(smallest(packed, range(0))).nbytes
    start, extra = 0, 0.0  # bytes a sample, such as those of its strings

    def cost(stop: int) -> float:
        return fixed + bytes_before(stop) - bytes_before(start) + extra * (stop - start)

    if not size:
        yield Layout(smallest(packed, range(0)))
    while start < size:
        stop = size + 1
        while True:
            fit = bisect.bisect_right(range(start + 1, stop), float(max_bytes), key=cost)
            stop = start + max(fit, 1)
            layout = Layout(smallest(packed, range(start, stop)))
            extra = max(extra + (layout.nbytes - cost(stop)) / (stop - start), 0.0)
            if layout.nbytes <= max_bytes:
                break
            if stop == start + 1:
                raise ValueError(
                    f"A file of sample {start} alone takes {layout.nbytes:,} bytes, but "
                    f"max_bytes={max_bytes:,}. Raise it."
                )
        yield layout
        start = stop


def _running_bytes(table: Table) -> Callable[[int], float]:
    """Return a function from `i` to the bytes of the tensors of the first `i` samples."""
    dense = [column.data for column in table.columns if column.level == DENSE]
    each = addresses.nbytes(dense) / max(len(table.offsets) - 1, 1) + 8 * table.levels
    if not table.levels:
        return lambda i: each * i
    row_bytes = table.offsets.new_zeros(table.levels)
    for column in table.columns:
        if column.level != DENSE and column.data.numel():
            row_bytes[column.level] += column.outer * column.width * column.data.element_size()
    ends = (table.offsets * row_bytes).sum(1)
    if table.selection is not None:
        ends = torch.cat([ends[:1], ends.diff()[table.selection].cumsum(0)])
    return lambda i: each * i + int(ends[i])
