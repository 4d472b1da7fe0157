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
from .flags import EDITED, NO_FAULT, OUT_OF_RANGE, fault, flag
from .images import gather_image
from .launch import pointer
from .points import gather_points
from .sample import owner_bits
from .stacks import scatter, stack
from .tiles import Batch, Member, divide, read, sample_at, words_at

CHECK_TILE = tl.constexpr(512)
_WINDOW = tl.constexpr(128)  # samples; one for each thread
_COPY = tl.constexpr(int(Kind.COPY))
_BATCH = tl.constexpr(int(Kind.BATCH))
_PTR = tl.constexpr(int(Kind.PTR))
_STACK = tl.constexpr(int(Kind.STACK))
_COUNTS = tl.constexpr(int(Kind.COUNTS))
_MASK = tl.constexpr(int(Kind.MASK))
_SCATTER = tl.constexpr(int(Kind.SCATTER))


class _Arguments(NamedTuple):
    """Each has an entry for each column, except `totals`, which has one for each extent."""

    sources: tl.tuple
    strides: tl.tuple
    outputs: tl.tuple
    totals: tl.tuple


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
def _gather(column: Member, batch: Batch, tile: tl.tensor, G: tl.constexpr) -> None:
    """Copy one tile of a dense column. Padding, and a row whose index is out of range, is zeros."""
    place = divide(tile * G.tile, column.width, G)
    row, lane = place.row, place.lane
    sample = sample_at(batch, row, lane == 0, G)
    if G.kind == _MASK:
        values = (sample >= 0).to(G.word)[:, None]
    else:
        values = read(column, sample * column.stride + lane, lane, sample >= 0, G)
    items = tile * G.tile + tl.arange(0, G.tile)
    tl.store(words_at(column.out, items, G.out_word, G), values, (row < batch.slots)[:, None])


@triton.jit
def _tabulate(
    column: Member, starts_ptr: tl.tensor, count: tl.tensor, tile: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of a column that only restates the plan."""
    capacity, items = column.rows, column.items
    i = tile * G.tile + tl.arange(0, G.tile)
    if G.kind == _MASK:
        values = i < tl.load(starts_ptr + count)
    else:
        values = tl.load(starts_ptr + i, i < items, 0)
        if G.kind == _COUNTS:
            values = tl.load(starts_ptr + i + 1, i < items, 0) - values
        elif G.padded:
            values = tl.where(i == count, capacity, values)
    tl.store(pointer(column.out, G.word) + i, values.to(G.word), i < items)


@triton.jit
def _within(item: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(item, 0), limit).to(tl.int32)


@triton.jit
def _slots(begins: tl.tensor, item: tl.tensor, last: tl.tensor) -> tl.tensor:
    """For each item, the last of the window's samples, up to `last`, that begins by then."""
    slot = tl.zeros_like(item)
    span = tl.minimum(last + 1, _WINDOW)
    while span > 1:
        half = span >> 1
        slot = tl.where(tl.gather(begins, slot + half, 0) <= item, slot + half, slot)
        span -= half
    return slot


@triton.jit
def _shift(
    values: tl.tensor,
    batch: Batch,
    sample: tl.tensor,
    final: tl.tensor,
    member: tl.tensor,
    lane: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Add to each value its sample's start on the level that its column names for its lane."""
    plan_ptr, count = batch.plan_ptr, batch.slots
    entry = member if G.lanes == 1 else member * G.lanes + lane
    level = tl.cast(G.shifts[0], tl.int64)
    for k in tl.static_range(1, len(G.shifts)):
        level = tl.where(entry == k, G.shifts[k], level)
    starts_ptr = plan_ptr + (2 + 3 * level) * (count + 1)
    shift = tl.load(starts_ptr + sample).to(G.out_word)[:, None]
    if G.out_word.is_floating():
        # PyG adds nothing where the `final` shift is 0, which keeps -0.0. A GPU would change NaNs.
        moved = tl.load(starts_ptr + final + tl.zeros_like(sample))[:, None] != 0
        shifted = tl.where(moved & (values == values), values + shift, values)
    else:
        shifted = values + shift
    return shifted


@triton.jit
def _concatenate(
    column: Member,
    batch: Batch,
    starts_ptr: tl.tensor,
    part: tl.tensor,
    tile: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Fill one tile of one outer part of a ragged column, a window of samples at a time."""
    stride, width, items, count = column.stride, column.width, column.items, batch.slots
    first, item = tile * G.tile, tl.arange(0, G.tile)
    filled, final = items, count - 1
    if G.padded:
        filled, final = tl.load(starts_ptr + count) * width, tl.load(batch.plan_ptr + count) - 1
        _pad(column, batch, part, first, filled, G)
    end, done = tl.minimum(first + G.tile, filled), tl.cast(0, tl.int32)
    low = tl.minimum(first, end) if G.padded else first
    bits = owner_bits(filled, (tl.maximum(count, 1) if G.closed else count) * width)
    owners_ptr, low, high = starts_ptr + 2 * (count + 1), low // width, (end - 1) // width
    # A sample at or before the one that holds row `low`, and one at or after `high`'s.
    window, last = tl.load(owners_ptr + (low >> bits)), tl.load(owners_ptr + (high >> bits) + 1)
    left, limit = (last - window).to(tl.int32), (end - first).to(tl.int32)
    if G.padded:
        left = tl.where(first < end, left, -1)
    while left >= 0:
        samples, wanted = window + tl.arange(0, _WINDOW), tl.arange(0, _WINDOW) <= left
        starts = tl.load(starts_ptr + samples, wanted, 0)
        slot = _slots(_within(starts * width - first, limit), item, left)
        stop = limit
        if left >= _WINDOW:
            stop = _within(tl.load(starts_ptr + window + _WINDOW) * width - first, limit)
        live = (item >= done) & (item < stop)
        if G.kind == _BATCH:
            values = (window + slot)[:, None]
        else:
            sources = tl.load(starts_ptr + count + 1 + samples, wanted, 0)
            moves = part * stride + first + (sources - starts) * width
            values = read(column, tl.gather(moves, slot, 0) + item, first + item, live, G)
        if G.lanes > 0:
            lane = part * width + divide(first, width, G).lane if G.lanes_in_row else part
            values = _shift(values, batch, window + slot, final, column.member, lane, G)
        tl.store(
            words_at(column.out, part * items + first + item, G.out_word, G), values, live[:, None]
        )
        window, left, done = window + _WINDOW, left - _WINDOW, stop


@triton.jit
def _pad(
    column: Member,
    batch: Batch,
    part: tl.tensor,
    first: tl.tensor,
    filled: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Give the last slot the items of the tile from `first` on that are past the samples' own."""
    at = first + tl.arange(0, G.tile)
    width, items, slot = column.width, column.items, batch.slots - 1
    live = (at >= filled) & (at < items)
    values = tl.full([G.tile, G.words], 0, G.out_word)  # Triton 3.6 cannot pass these to tl.zeros
    if G.kind == _BATCH:
        values += slot
    if G.filled:
        values = tl.load(words_at(column.extra, part * items + at, G.out_word, G), live[:, None])
    elif G.lanes > 0:
        lane = part * width + divide(first, width, G).lane if G.lanes_in_row else part
        end = tl.zeros_like(at) + batch.slots
        values = _shift(values, batch, end, slot, column.member, lane, G)
    tl.store(words_at(column.out, part * items + at, G.out_word, G), values, live[:, None])


@triton.jit
def _augment(
    sources: tl.tuple, column: Member, batch: Batch, tile: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of a column of images or points."""
    values_ptr = pointer(sources[G.augment.tables], G.out_word)
    choices_ptr = pointer(sources[G.augment.tables + 1], tl.int32)
    if G.dense:
        gather_image(column, batch, values_ptr, choices_ptr, tile, G)
    else:
        gather_points(column, batch, values_ptr, choices_ptr, tile, G)


@triton.jit
def _member(arguments: _Arguments, slots: tl.tensor, M: tl.constexpr, G: tl.constexpr) -> Member:
    """Describe the group's column number `M`."""
    width, outer = tl.cast(G.widths[M], tl.int64), tl.cast(G.outers[M], tl.int64)
    rows = tl.cast(arguments.totals[G.extents[M]], tl.int64)
    stride, items = tl.cast(arguments.strides[G.places[M]], tl.int64), rows * width
    if G.stacked:
        rows = tl.cdiv(rows, G.multiple) * G.multiple
        items = rows * (rows if G.side >= 0 else 1) * width * slots
    elif G.closed:
        items += 1
    elif G.kind == _PTR:
        items = slots + 1
    source = tl.cast(arguments.sources[G.places[M]], tl.int64)
    out = tl.cast(arguments.outputs[G.places[M]], tl.int64)
    level, member = tl.cast(G.levels[M], tl.int64), tl.cast(M, tl.int64)
    extra = arguments.sources[G.extra]
    return Member(source, stride, rows, out, width, outer, level, items, member, extra)


@triton.jit
def _choose(later: tl.tensor, other: Member, column: Member) -> Member:
    return Member(
        tl.where(later, other.source, column.source),
        tl.where(later, other.stride, column.stride),
        tl.where(later, other.rows, column.rows),
        tl.where(later, other.out, column.out),
        tl.where(later, other.width, column.width),
        tl.where(later, other.outer, column.outer),
        tl.where(later, other.level, column.level),
        tl.where(later, other.items, column.items),
        tl.where(later, other.member, column.member),
        column.extra,
    )


@triton.jit
def _group(arguments: _Arguments, batch: Batch, tile: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Fill the group's tile number `tile`, if it has one. Return how many tiles it has."""
    column, at = _member(arguments, batch.slots, 0, G), tile
    tiles = tl.cdiv(column.items, G.tile) * column.outer
    for m in tl.static_range(1, len(G.places)):
        later, other = tile >= tiles, _member(arguments, batch.slots, m, G)
        more = tl.cdiv(other.items, G.tile) * other.outer
        column, at = _choose(later, other, column), tl.where(later, tile - tiles, at)
        tiles += more
    if (tile >= 0) & (tile < tiles):
        starts_ptr = batch.plan_ptr + (2 + 3 * column.level) * (batch.slots + 1)
        if G.augment is not None:
            _augment(arguments.sources, column, batch, at, G)
        elif G.dense:
            _gather(column, batch, at, G)
        elif G.kind == _STACK:
            stack(column, batch, starts_ptr, at, G)
        elif G.kind == _SCATTER:
            scatter(column, batch, starts_ptr, at, G)
        elif (G.kind == _PTR) | (G.kind == _COUNTS) | (G.kind == _MASK):
            _tabulate(column, starts_ptr, batch.slots, at, G)
        else:
            tl.static_assert((G.kind == _COPY) | (G.kind == _BATCH), "This kind has no code.")
            _concatenate(column, batch, starts_ptr, at % column.outer, at // column.outer, G)
    return tiles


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
    GROUPS: tl.constexpr,
    PLANNED: tl.constexpr,
    KEPT_LINES: tl.constexpr,
) -> None:
    """Do one tile of the batch. Each column has its run of tiles, after any that check the indices.

    With a plan, every address comes from the plan, and `indices` are only compared with it. The
    tiles that do so also copy the plan's `KEPT_LINES`, for a padded batch to keep.
    """
    count, size = tl.cast(totals[len(totals) - 1], tl.int64), tl.cast(size, tl.int64)
    plan_ptr = pointer(plan, tl.int64)
    samples_ptr = plan_ptr + count + 1 if PLANNED else pointer(indices, tl.int64)
    given = tl.cast(given, tl.int64)
    batch = Batch(plan_ptr, samples_ptr, selection, count, size, given, flag_address, draws)
    tile = tl.program_id(0).to(tl.int64)
    # Where a gather checks the indices, this is 0 tiles. Were that known when compiling, LLVM
    # would read the arguments through computed addresses, which ptxsim cannot follow.
    unchecked = count if PLANNED or len(GROUPS) == 0 else tl.maximum(batch.given - count, 0)
    words = KEPT_LINES * (count + 1)
    tiles = tl.cdiv(tl.maximum(unchecked, words), CHECK_TILE)
    if tile < tiles:
        _check(indices, batch, tile, PLANNED)
        if KEPT_LINES > 0:
            _keep(plan, kept, words, tile)
    for g in tl.static_range(len(GROUPS)):
        tile -= tiles
        tiles = _group(_Arguments(sources, strides, outputs, totals), batch, tile, GROUPS[g])
