"""The collate kernel: every column of a batch in one launch, a tile of output to a program.

Columns are moved as *items*: the widest pieces, of up to 16 bytes, that their alignment allows.
Columns that need the same code form a `Group`, and share one copy of it: compile time grows with
the square of the code's size.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from ..table import Kind
from .launch import pointer

OUT_OF_RANGE = tl.constexpr(1)
EDITED = tl.constexpr(2)
CHECK_TILE = tl.constexpr(512)
_WINDOW = tl.constexpr(128)  # samples; one for each thread
_BATCH = tl.constexpr(int(Kind.BATCH))
_PTR = tl.constexpr(int(Kind.PTR))


@dataclass(frozen=True)  # Triton 3.6 cannot read a constant namedtuple's fields
class Group:
    kind: int
    dense: bool
    word: tl.dtype
    words: int  # in an item
    tile: int  # items for a program
    lanes: int  # shifts in a column
    lanes_in_row: bool  # whether they differ within one outer part
    huge: bool  # whether a row has too many items for 32-bit arithmetic
    # The rest has an entry for each column; `shifts` has `lanes` of them.
    places: tuple[int, ...] = ()  # among the kernel's arguments
    levels: tuple[int, ...] = ()  # among its totals
    outers: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()  # items in a row
    shifts: tuple[int, ...] = ()


@triton.jit
def _words(address: tl.tensor, items: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Pointers `[tile, words]` to the given items."""
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    base_ptr = tl.cast(address, tl.int64).to(tl.pointer_type(G.word))
    if G.words > 1:
        base_ptr = tl.multiple_of(base_ptr, 16)
    return base_ptr + (items[:, None] * G.words + tl.arange(0, G.words)[None, :])


@triton.jit
def _check(
    indices: tl.tensor,
    plan: tl.tensor,
    flag_ptr: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    PLANNED: tl.constexpr,
) -> None:
    """Flag an index that differs from its plan or, with no plan, lies outside the table."""
    i = tile * CHECK_TILE + tl.arange(0, CHECK_TILE)
    live = i < count
    index = tl.load(pointer(indices, tl.int64) + i, live, 0)
    if PLANNED:
        bad, code = index != tl.load(pointer(plan, tl.int64) + i, live, 0), EDITED
    else:
        bad, code = live & ((index < -size) | (index >= size)), OUT_OF_RANGE
    # Index and code share a word, so that the host never sees one without the other.
    report = tl.minimum(tl.maximum(index, -(2**60)), 2**60) * 4 + code
    worst = tl.max(tl.where(bad, report, -(2**63) + 1), 0)
    if worst != -(2**63) + 1:
        tl.atomic_xchg(flag_ptr, worst, sem="relaxed", scope="sys")


@triton.jit
def _gather(column: tl.tuple, batch: tl.tuple, tile: tl.tensor, G: tl.constexpr) -> None:
    """Copy one tile of a dense column. A row whose index is out of range becomes zeros."""
    source, stride, out, width = column
    samples_ptr, selection, count, size = batch[1], batch[2], batch[3], batch[4]
    first = tile * G.tile
    item, skipped, divisor = tl.arange(0, G.tile), first % width, width
    if not G.huge:  # dividing each item in 64 bits would cost more than its copy
        skipped, divisor = skipped.to(tl.uint32), width.to(tl.uint32)
    row, lane = first // width + (skipped + item) // divisor, (skipped + item) % divisor
    live = row < count
    sample = tl.load(samples_ptr + row, live, 0)
    sample = tl.where(sample < 0, sample + size, sample)
    valid = live & (sample >= 0) & (sample < size)
    if selection != 0:
        sample = tl.load(pointer(selection, tl.int64) + sample, valid, 0)
    values = tl.load(_words(source, sample * stride + lane, G), valid[:, None], 0)
    tl.store(_words(out, first + item, G), values, live[:, None])


@triton.jit
def _owners(starts_ptr: tl.tensor, count: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Find the samples that hold rows `low` and `high`, by two binary searches in step."""
    rows = tl.where(tl.arange(0, 2) == 0, low, high)
    found = tl.zeros([2], tl.int64)
    while count > 1:
        half = count >> 1
        found = tl.where(tl.load(starts_ptr + found + half) <= rows, found + half, found)
        count -= half
    return tl.min(found, 0), tl.max(found, 0)


@triton.jit
def _slots(begins: tl.tensor, item: tl.tensor, last: tl.tensor) -> tl.tensor:
    """For each item, the last of the window's samples, up to `last`, that begins by then."""
    slot = tl.zeros_like(item)
    span = tl.minimum(last + 1, _WINDOW).to(tl.int32)
    while span > 1:
        half = span >> 1
        slot = tl.where(tl.gather(begins, slot + half, 0) <= item, slot + half, slot)
        span -= half
    return slot


@triton.jit
def _shift(
    values: tl.tensor,
    batch: tl.tuple,
    sample: tl.tensor,
    member: tl.tensor,
    lane: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Add to each value its sample's start on the level that its column names for its lane."""
    plan_ptr, count = batch[0], batch[3]
    entry = member if G.lanes == 1 else member * G.lanes + lane
    level = tl.cast(G.shifts[0], tl.int64)
    for k in tl.static_range(1, len(G.shifts)):
        level = tl.where(entry == k, G.shifts[k], level)
    starts_ptr = plan_ptr + (2 + 2 * level) * (count + 1)
    shift = tl.load(starts_ptr + sample).to(G.word)[:, None]
    if G.word.is_floating():
        # PyG adds nothing where all shifts are 0, which keeps -0.0. A GPU would change NaNs' bits.
        moved = tl.load(starts_ptr + count - 1 + tl.zeros_like(sample))[:, None] != 0
        shifted = tl.where(moved & (values == values), values + shift, values)
    else:
        shifted = values + shift
    return shifted


@triton.jit
def _concatenate(
    column: tl.tuple, batch: tl.tuple, ragged: tl.tuple, tile: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of one outer part of a ragged column, a window of samples at a time."""
    source, stride, out, width = column
    starts_ptr, items, part, member = ragged
    count, first = batch[3], tile * G.tile
    end = tl.minimum(first + G.tile, items)
    window, last = _owners(starts_ptr, count, first // width, (end - 1) // width)
    item, done = tl.arange(0, G.tile), tl.cast(0, tl.int32)
    while window <= last:
        samples = window + tl.arange(0, _WINDOW)
        starts = tl.load(starts_ptr + samples, samples <= last, 0)
        begins = tl.maximum(starts * width - first, 0).to(tl.int32)
        slot = _slots(begins, item, last - window)
        stop = tl.load(starts_ptr + tl.minimum(window + _WINDOW, count)) * width
        stop = (tl.minimum(stop, end) - first).to(tl.int32)
        live = ((item >= done) & (item < stop))[:, None]
        if G.kind == _BATCH:
            values = (window + slot)[:, None]
        else:
            sources = tl.load(starts_ptr + count + 1 + samples, samples <= last, 0)
            moves = part * stride + first + (sources - starts) * width
            values = tl.load(_words(source, tl.gather(moves, slot, 0) + item, G), live)
        if G.lanes > 0:
            lane = part * width + (first + item) % width if G.lanes_in_row else part
            values = _shift(values, batch, window + slot, member, lane, G)
        tl.store(_words(out, part * items + first + item, G), values, live)
        window, done = window + _WINDOW, stop


@triton.jit
def _member(arguments: tl.tuple, M: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """Return what describes the group's column number `M`, and its tiles."""
    sources, strides, outputs, totals = arguments
    width, outer = tl.cast(G.widths[M], tl.int64), tl.cast(G.outers[M], tl.int64)
    items = tl.cast(totals[G.levels[M]], tl.int64) * width
    if G.kind == _PTR:
        items = tl.cast(totals[len(totals) - 1], tl.int64) + 1
    source, out = tl.cast(sources[G.places[M]], tl.int64), tl.cast(outputs[G.places[M]], tl.int64)
    stride, level = tl.cast(strides[G.places[M]], tl.int64), tl.cast(G.levels[M], tl.int64)
    return source, stride, out, width, outer, level, items, tl.cdiv(items, G.tile) * outer


@triton.jit
def _group(arguments: tl.tuple, batch: tl.tuple, tile: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Fill the group's tile number `tile`, if it has one. Return how many tiles it has."""
    source, stride, out, width, outer, level, items, tiles = _member(arguments, 0, G)
    at, member = tile, tl.cast(0, tl.int64)
    for m in tl.static_range(1, len(G.places)):
        later, other = tile >= tiles, _member(arguments, m, G)
        source, stride = tl.where(later, other[0], source), tl.where(later, other[1], stride)
        out, width = tl.where(later, other[2], out), tl.where(later, other[3], width)
        outer, level = tl.where(later, other[4], outer), tl.where(later, other[5], level)
        items, member = tl.where(later, other[6], items), tl.where(later, m, member)
        at = tl.where(later, tile - tiles, at)
        tiles += other[7]
    if (tile >= 0) & (tile < tiles):
        column, count = (source, stride, out, width), batch[3]
        starts_ptr = batch[0] + (2 + 2 * level) * (count + 1)
        if G.dense:
            _gather(column, batch, at, G)
        elif G.kind == _PTR:  # the plan holds it already
            i = at * G.tile + tl.arange(0, G.tile)
            tl.store(pointer(out, tl.int64) + i, tl.load(starts_ptr + i, i < items), i < items)
        else:
            _concatenate(column, batch, (starts_ptr, items, at % outer, member), at // outer, G)
    return tiles


@triton.jit
def collate_kernel(
    sources: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    totals: tl.tuple,
    indices: tl.tensor,
    plan: tl.tensor,
    selection: tl.tensor,
    size: tl.tensor,
    flag_ptr: tl.tensor,
    GROUPS: tl.constexpr,
    PLANNED: tl.constexpr,
) -> None:
    """Do one tile of the batch. The first check the indices; then each column has its run.

    With a plan, every address comes from the plan, and `indices` are only compared with it.
    """
    count, size = tl.cast(totals[len(totals) - 1], tl.int64), tl.cast(size, tl.int64)
    plan_ptr = pointer(plan, tl.int64)
    samples_ptr = plan_ptr + count + 1 if PLANNED else pointer(indices, tl.int64)
    tile = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(count, CHECK_TILE)
    if tile < tiles:
        _check(indices, plan, flag_ptr, count, size, tile, PLANNED)
    batch = plan_ptr, samples_ptr, selection, count, size
    for g in tl.static_range(len(GROUPS)):
        tile -= tiles
        tiles = _group((sources, strides, outputs, totals), batch, tile, GROUPS[g])
