"""Where the rows of a tile come from. That is worked out once a row, and never once an item."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..table import NO_SAMPLE
from .flags import OUT_OF_RANGE, flag, report
from .launch import pointer
from .sample import holders_of, owner_bits
from .tiles import Batch, Member, Tile, quotient, shown_in, starts_of

ABSENT = tl.constexpr(NO_SAMPLE)
_WINDOW = tl.constexpr(128)  # samples that are searched at a time


class Rows(NamedTuple):
    """The first three have an entry for each row that a tile can touch."""

    source: tl.tensor  # the row of the data
    live: tl.tensor  # whether there is one, and it is not padding or past the tile
    slot: tl.tensor  # its sample's place in the batch
    filled: tl.tensor  # if the samples are joined, the rows of all of them


class Found(NamedTuple):
    slot: tl.tensor
    move: tl.tensor  # from a row of the batch to the same row of the data


@triton.jit
def sample_at(batch: Batch, slot: tl.tensor, wanted: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The table's sample in a slot; or a negative number for padding and an index out of range.

    Such an index is flagged here, where it is read anyway.
    """
    size = batch.size
    index = slot if G.in_order else tl.load(batch.samples_ptr + slot, wanted, ABSENT)
    sample = tl.where(index < 0, index + size, index)
    valid = sample.to(tl.uint64) < size.to(tl.uint64)
    if G.checks:
        flag(batch.flag_address, report(index, OUT_OF_RANGE), wanted & ~valid)
    if batch.selection != 0:
        sample = tl.load(pointer(batch.selection, tl.int64) + sample, valid, 0)
    return tl.where(valid, sample, -1)


@triton.jit
def dense_rows(batch: Batch, tile: Tile, G: tl.constexpr) -> Rows:
    """Each sample is one row."""
    row = tl.arange(0, G.rows)
    if G.repeats:
        given = tl.where(batch.given > 0, tile.rows, 0)
    else:
        given = tl.minimum(tl.maximum(batch.given - tile.row, 0), tile.rows).to(tl.int32)
    slot = shown_in(batch, tile.row + row, G)
    sample = sample_at(batch, slot, row < given, G)
    return Rows(sample, sample >= 0, slot, batch.slots)


@triton.jit
def search(
    batch: Batch,
    starts_ptr: tl.tensor,
    first: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ROWS: tl.constexpr,
) -> Found:
    """Find which of the slots `low` to `high` hold the batch's rows from `first` on.

    Both lines of the plan are read at once, so the search, in shared memory, waits only once.
    """
    WINDOW: tl.constexpr = ROWS if ROWS < _WINDOW else _WINDOW
    row, place = tl.arange(0, ROWS), tl.arange(0, WINDOW)
    slot, move = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int64)
    done, count = tl.cast(0, tl.int32), (high - low + 1).to(tl.int32)
    while done < count:
        window_ptr, span = starts_ptr + low + done, tl.minimum(count - done, WINDOW)
        starts = tl.load(window_ptr + place, place < span, 0)
        moves = tl.load(window_ptr + (batch.slots + 1) + place, place < span, 0) - starts
        begin = tl.minimum(tl.load(window_ptr, done > 0, 0) - first, ROWS)
        begins = tl.minimum(tl.maximum(starts - first, 0), ROWS).to(tl.int32)
        at = tl.zeros_like(row)
        while span > 1:
            half = span >> 1
            at = tl.where(tl.gather(begins, at + half, 0) <= row, at + half, at)
            span -= half
        reached = row >= tl.maximum(begin, 0).to(tl.int32)
        slot = tl.where(reached, done + at, slot)
        move = tl.where(reached, tl.gather(moves, at, 0), move)
        done += WINDOW
    return Found(low + slot, move)


@triton.jit
def joined_rows(column: Member, batch: Batch, tile: Tile, G: tl.constexpr) -> Rows:
    """The samples' rows lie end to end. Padding follows them, and belongs to the last slot."""
    starts_ptr, count, row = column.starts_ptr, batch.slots, tl.arange(0, G.rows)
    filled, real = column.extent, tile.rows
    if G.padded:
        if not G.closed:
            filled = tl.load(starts_ptr + count)
        real = tl.minimum(tl.maximum(filled - tile.row, 0), real).to(tl.int32)
    bits, owners_ptr = owner_bits(filled, count), starts_ptr + 2 * (count + 1)
    # A sample at or before the one that holds the first row, and one at or after the last row's.
    low = tl.load(owners_ptr + (tile.row >> bits), real > 0, 0)
    high = tl.load(owners_ptr + ((tile.row + real - 1) >> bits) + 1, real > 0, -1)
    found = search(batch, starts_ptr, tile.row, low, high, G.rows)
    slot = tl.where(row < real, found.slot, count - 1) if G.padded else found.slot
    source, live = tile.row + found.move + row, row < real
    if G.repeats:  # noqa: SIM102 (only this condition is a constant)
        if (real < tile.rows) & (filled > 0):
            shown = (tile.row + row) % filled
            holder_ptr = starts_ptr + holders_of(shown, starts_ptr, count)
            source = shown + tl.load(holder_ptr + count + 1) - tl.load(holder_ptr)
            live = row < tile.rows
    return Rows(source, live, slot, filled)


@triton.jit
def count_of(starts_ptr: tl.tensor, slot: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(starts_ptr + slot + 1, wanted, 0) - tl.load(starts_ptr + slot, wanted, 0)


@triton.jit
def stacked_rows(column: Member, batch: Batch, tile: Tile, G: tl.constexpr) -> Rows:
    """Each sample has `extent` rows, or the square of that. Its own come first, or last."""
    length, row = column.extent, tl.arange(0, G.rows)
    wanted, line = row < tile.rows, tile.row // length
    skipped = tile.row - line * length
    lines = quotient(skipped, row, length, G.rows)
    own = skipped + row - lines * length
    if G.side >= 0:
        first = line // length
        slots = quotient(line - first * length, lines, length, G.rows)
        slot, i = shown_in(batch, first + slots, G), line - first * length + lines - slots * length
        count = count_of(starts_of(batch, G.side), slot, wanted)
        own, live = i * count + own, (i < count) & (own < count)
    else:
        slot = shown_in(batch, line + lines, G)
        count = count_of(column.starts_ptr, slot, wanted)
        if G.left:
            own -= length - count
        live = own.to(tl.uint64) < count.to(tl.uint64)
    source = tl.load(column.starts_ptr + (batch.slots + 1) + slot, wanted, 0)
    return Rows(source + own, live, slot, column.rows)
