"""The collate kernel: every column of a batch in one launch, a tile of output to a program.

Columns are moved as *items*: the widest pieces, of up to 16 bytes, that their alignment allows.
A `Spec` holds what is known of a column when the kernel is compiled.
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
class Spec:
    kind: int
    level: int
    outer: int
    width: int  # items in a row
    word: tl.dtype
    words: int  # in an item
    tile: int  # items for a program
    shifts: tuple[int, ...]


@triton.jit
def _words(address: tl.tensor, items: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Pointers `[tile, words]` to the given items."""
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    base_ptr = tl.cast(address, tl.int64).to(tl.pointer_type(C.word))
    if C.words > 1:
        base_ptr = tl.multiple_of(base_ptr, 16)
    return base_ptr + (items[:, None] * C.words + tl.arange(0, C.words)[None, :])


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
def _gather(
    source: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    indices_ptr: tl.tensor,
    selection: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Copy one tile of a dense column. A row whose index is out of range becomes zeros."""
    first = tile * C.tile
    skipped = first % C.width
    if C.width < 2**30:
        skipped = skipped.to(
            tl.int32
        )  # dividing each item in 64 bits would cost more than its copy
    item = tl.arange(0, C.tile)
    row, lane = first // C.width + (skipped + item) // C.width, (skipped + item) % C.width
    live = row < count
    sample = tl.load(indices_ptr + row, live, 0)
    sample = tl.where(sample < 0, sample + size, sample)
    valid = live & (sample >= 0) & (sample < size)
    if selection != 0:
        sample = tl.load(pointer(selection, tl.int64) + sample, valid, 0)
    values = tl.load(_words(source, sample * stride + lane, C), valid[:, None], 0)
    tl.store(_words(out, first + item, C), values, live[:, None])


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
    plan_ptr: tl.tensor,
    count: tl.tensor,
    sample: tl.tensor,
    lane: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Add to each value its sample's start on the level that its lane of the row names."""
    level = tl.cast(C.shifts[0], tl.int64)
    for k in tl.static_range(1, len(C.shifts)):
        level = tl.where(lane == k, C.shifts[k], level)
    starts_ptr = plan_ptr + (2 + 2 * level) * (count + 1)
    shift = tl.load(starts_ptr + sample).to(C.word)[:, None]
    if C.word.is_floating():
        # PyG adds nothing where all shifts are 0, which keeps -0.0. A GPU would change NaNs' bits.
        moved = tl.load(starts_ptr + count - 1 + tl.zeros_like(sample))[:, None] != 0
        shifted = tl.where(moved & (values == values), values + shift, values)
    else:
        shifted = values + shift
    return shifted


@triton.jit
def _concatenate(
    source: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    plan_ptr: tl.tensor,
    count: tl.tensor,
    items: tl.tensor,
    part: tl.tensor,
    tile: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Fill one tile of one outer part of a ragged column, a window of samples at a time."""
    starts_ptr = plan_ptr + (2 + 2 * C.level) * (count + 1)
    first = tile * C.tile
    end = tl.minimum(first + C.tile, items)
    window, last = _owners(starts_ptr, count, first // C.width, (end - 1) // C.width)
    item = tl.arange(0, C.tile)
    done = tl.cast(0, tl.int32)
    while window <= last:
        samples = window + tl.arange(0, _WINDOW)
        starts = tl.load(starts_ptr + samples, samples <= last, 0)
        begins = tl.maximum(starts * C.width - first, 0).to(tl.int32)
        slot = _slots(begins, item, last - window)
        stop = tl.load(starts_ptr + tl.minimum(window + _WINDOW, count)) * C.width
        stop = (tl.minimum(stop, end) - first).to(tl.int32)
        live = ((item >= done) & (item < stop))[:, None]
        if C.kind == _BATCH:
            values = (window + slot)[:, None]
        else:
            sources = tl.load(starts_ptr + count + 1 + samples, samples <= last, 0)
            moves = part * stride + first + (sources - starts) * C.width
            values = tl.load(_words(source, tl.gather(moves, slot, 0) + item, C), live)
        if len(C.shifts) > 0:
            lane = part if C.width == 1 else part * C.width + (first + item) % C.width
            values = _shift(values, plan_ptr, count, window + slot, lane, C)
        tl.store(_words(out, part * items + first + item, C), values, live)
        window, done = window + _WINDOW, stop


@triton.jit
def _copy_starts(
    out: tl.tensor, plan_ptr: tl.tensor, count: tl.tensor, tile: tl.tensor, C: tl.constexpr
) -> None:
    """Fill one tile of a `ptr` column, which the plan already holds."""
    i = tile * C.tile + tl.arange(0, C.tile)
    starts = tl.load(plan_ptr + (2 + 2 * C.level) * (count + 1) + i, i <= count)
    tl.store(pointer(out, tl.int64) + i, starts, i <= count)


@triton.jit
def _column(
    addresses: tl.tuple,
    batch: tl.tuple,
    totals: tl.tuple,
    tile: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Fill the column's tile number `tile`, if it has one. Return how many tiles it has."""
    source, stride, out = addresses
    plan_ptr, samples_ptr, selection, count, size = batch
    if C.kind == _PTR:
        items = count + 1
    elif C.level < 0:
        items = count * C.width
    else:
        items = tl.cast(totals[C.level], tl.int64) * C.width
    tiles = tl.cdiv(items, C.tile) * C.outer
    if (tile >= 0) & (tile < tiles):
        if C.kind == _PTR:
            _copy_starts(out, plan_ptr, count, tile, C)
        elif C.level < 0:
            _gather(source, stride, out, samples_ptr, selection, count, size, tile, C)
        else:
            part = tile % C.outer
            _concatenate(source, stride, out, plan_ptr, count, items, part, tile // C.outer, C)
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
    COLUMNS: tl.constexpr,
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
    for c in tl.static_range(len(COLUMNS)):
        tile -= tiles
        addresses = sources[c], strides[c], outputs[c]
        tiles = _column(addresses, batch, totals, tile, COLUMNS[c])
