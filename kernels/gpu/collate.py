"""The collate kernel: every column of a batch in one launch, a tile of output to a program.

Columns are moved as *items*: the widest pieces, of up to 16 bytes, that their alignment allows.
Columns that need the same code form a `Group`, and share one copy of it: compile time grows with
the square of the code's size.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..table import Kind
from .copy import copy, write_batch
from .flags import EDITED, NO_FAULT, OUT_OF_RANGE, fault, flag
from .images import gather_image
from .launch import pointer
from .points import move_points, pick_rows
from .rows import dense_rows, joined_rows, stacked_rows
from .scatter import scatter
from .tiles import Batch, Member, shown_in, starts_of, tile_of

CHECK_TILE = tl.constexpr(256)
_COPY = tl.constexpr(int(Kind.COPY))
_BATCH = tl.constexpr(int(Kind.BATCH))
_PTR = tl.constexpr(int(Kind.PTR))
_STACK = tl.constexpr(int(Kind.STACK))
_COUNTS = tl.constexpr(int(Kind.COUNTS))
_MASK = tl.constexpr(int(Kind.MASK))
_SCATTER = tl.constexpr(int(Kind.SCATTER))


class _Arguments(NamedTuple):
    """Each has an entry for each column."""

    sources: tl.tuple
    strides: tl.tuple
    outputs: tl.tuple
    bounds: tl.tuple


@triton.jit
def _check(indices: tl.tensor, batch: Batch, tile: tl.tensor, PLANNED: tl.constexpr) -> None:
    """Flag an index that differs from its plan or, with no plan, lies outside the table."""
    i, size = tile * CHECK_TILE + tl.arange(0, CHECK_TILE), batch.size
    live = i < batch.given
    index = tl.load(pointer(indices, tl.int64) + i, live, 0)
    if PLANNED:
        worst = fault(index, index != tl.load(batch.plan_ptr + i, live, 0), EDITED)
    else:
        worst = fault(index, live & ((index < -size) | (index >= size)), OUT_OF_RANGE)
    flag(batch.flag_address, worst, worst != NO_FAULT)


@triton.jit
def _keep(plan: tl.tensor, kept: tl.tensor, words: tl.tensor, tile: tl.tensor) -> None:
    """Copy one tile of the plan to `kept`, unless it was made there."""
    i = tile * CHECK_TILE + tl.arange(0, CHECK_TILE)
    live = i < tl.where(kept != plan, words, 0)
    tl.store(pointer(kept, tl.int64) + i, tl.load(pointer(plan, tl.int64) + i, live), live)


@triton.jit
def _tabulate(column: Member, batch: Batch, number: tl.tensor, G: tl.constexpr) -> None:
    """Fill one tile of a column that only restates the plan."""
    count = batch.slots
    starts_ptr, items = column.starts_ptr, count + 1 if G.kind == _PTR else column.rows
    i = number.to(tl.int64) * G.tile + tl.arange(0, G.tile)
    if G.kind == _MASK:
        values = i < tl.load(starts_ptr + count)
    else:
        start_ptr = starts_ptr + shown_in(batch, i, G)
        values = tl.load(start_ptr, i < items, 0)
        if G.kind == _COUNTS:
            values = tl.load(start_ptr + 1, i < items, 0) - values
        elif G.padded:
            values = tl.where(i == count, column.extent, values)
    tl.store(pointer(column.out, G.word) + i, values.to(G.word), i < items)


@triton.jit
def _gather(
    sources: tl.tuple, column: Member, batch: Batch, number: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of a column that has rows of samples: find those, and then their items."""
    tile = tile_of(column, number, G)
    if G.dense:
        rows = dense_rows(batch, tile, G)
    elif G.stacked:
        rows = stacked_rows(column, batch, tile, G)
    else:
        rows = joined_rows(column, batch, tile, G)
    if G.writes_batch:
        write_batch(column.batch, tile, rows, G)
    if G.kind == _MASK:
        row = tl.arange(0, G.rows)
        tl.store(pointer(column.out, G.word) + tile.row + row, rows.live, row < tile.rows)
    elif G.kind == _BATCH:
        write_batch(column.out, tile, rows, G)
    elif G.augment is None:
        tl.static_assert((G.kind == _COPY) | (G.kind == _STACK), "This kind has no code.")
        copy(column, batch, tile, rows, G)
    else:
        values, choices = sources[G.augment.tables], sources[G.augment.tables + 1]
        picked = pick_rows(column, batch, rows, pointer(choices, tl.int32), G)
        if G.augment.dims > 0:
            move_points(column, tile, picked, values, choices, G)
        else:
            copy(column, batch, tile, picked.rows, G)


@triton.jit
def _group(arguments: _Arguments, batch: Batch, tile: tl.tensor, G: tl.constexpr) -> None:
    """Fill the launch's tile number `tile`, which is one of this group's."""
    bounds, totals, outputs = arguments.bounds, batch.totals, arguments.outputs
    for m in tl.static_range(len(G.widths)):
        # A constant that is the same for all columns stays a constant.
        own = (
            bounds[G.first + m],
            tl.cast(arguments.sources[G.first + m], tl.int64),
            tl.cast(arguments.strides[G.first + m], tl.int64),
            tl.cast(outputs[G.first + m], tl.int64),
            tl.cast(totals[G.extents[m]], tl.int64),
            tl.cast(outputs[G.batches[m]] if G.batches[m] >= 0 else 0, tl.int64),
            tl.cast(G.widths[m], tl.int64),
            tl.cast(G.lengths[m], tl.int64),
            tl.cast(G.outers[m], tl.uint32),
            tl.cast(G.levels[m], tl.int64),
            tl.cast(m, tl.int32),
        )
        if m == 0:
            begin, source, stride, out, extent, along, width, length, outer, level, member = own
        else:
            later = tile >= own[0]
            begin, source = tl.where(later, own[0], begin), tl.where(later, own[1], source)
            stride, out = tl.where(later, own[2], stride), tl.where(later, own[3], out)
            extent, along = tl.where(later, own[4], extent), tl.where(later, own[5], along)
            width, length = tl.where(later, own[6], width), tl.where(later, own[7], length)
            outer, level = tl.where(later, own[8], outer), tl.where(later, own[9], level)
            member = tl.where(later, own[10], member)
    rows = extent + 1 if G.closed else extent
    if G.stacked:
        extent = (extent + G.multiple - 1) // G.multiple * G.multiple
        rows = extent * (extent if G.side >= 0 else 1) * batch.slots
    starts_ptr, extra = starts_of(batch, level), tl.cast(arguments.sources[G.extra], tl.int64)
    column = Member(
        source, stride, out, extent, rows, width, length, outer, starts_ptr, member, extra, along
    )
    number, sources = (tile - begin).to(tl.uint32), arguments.sources
    if G.dense and G.augment is not None:
        values, choices = sources[G.augment.tables], sources[G.augment.tables + 1]
        gather_image(column, batch, values, choices, number, G)
    elif G.kind == _SCATTER:
        scatter(column, batch, number, G)
    elif (G.kind == _PTR) | (G.kind == _COUNTS) | ((G.kind == _MASK) & (not G.dense)):
        _tabulate(column, batch, number, G)
    else:
        _gather(sources, column, batch, number, G)


@triton.jit
def collate_kernel(
    sources: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    totals: tl.tuple,
    indices: tl.tensor,
    given: tl.tensor,
    plan: tl.tensor,
    kept: tl.tensor,
    selection: tl.tensor,
    size: tl.tensor,
    flag_address: tl.tensor,
    draws: tl.tuple,
    bounds: tl.tuple,
    GROUPS: tl.constexpr,
    PLANNED: tl.constexpr,
    KEPT_LINES: tl.constexpr,
) -> None:
    """Do one tile of the batch. Each column has those from its entry of `bounds` to the next.

    Any tiles before the first column's check the indices. With a plan, every address comes from
    the plan, and `indices` are only compared with it. Those tiles also copy the plan's
    `KEPT_LINES`, for a padded batch to keep.
    """
    count, size = tl.cast(totals[len(totals) - 1], tl.int64), tl.cast(size, tl.int64)
    plan_ptr = pointer(plan, tl.int64)
    samples_ptr = plan_ptr + count + 1 if PLANNED else pointer(indices, tl.int64)
    given = tl.cast(given, tl.int64)
    batch = Batch(plan_ptr, samples_ptr, selection, count, size, given, flag_address, draws, totals)
    tile, arguments = tl.program_id(0), _Arguments(sources, strides, outputs, bounds)
    if PLANNED or len(GROUPS) == 0:  # noqa: SIM102 (only this condition is a constant)
        if tile < bounds[0]:
            _check(indices, batch, tile.to(tl.int64), PLANNED)
            if KEPT_LINES > 0:
                _keep(plan, kept, KEPT_LINES * (count + 1), tile.to(tl.int64))
    for g in tl.static_range(len(GROUPS)):
        if (tile >= bounds[GROUPS[g].first]) & (tile < bounds[GROUPS[g].end]):
            _group(arguments, batch, tile, GROUPS[g])
