"""The collate kernel's columns that have as many items for each sample, but fewer in the data."""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import pointer
from .tiles import Batch, Member, Place, divide, read, words_at


@triton.jit
def _rows_of(starts_ptr: tl.tensor, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(starts_ptr + slot + 1, live, 0) - tl.load(starts_ptr + slot, live, 0)


@triton.jit
def _in_square(column: Member, batch: Batch, tile: tl.tensor, G: tl.constexpr) -> Place:
    """Each item's slot, and its place in that sample's own `[n, n, width]`, or -1 for padding."""
    line = column.rows * column.width
    place = divide(tile * G.tile, column.rows * line, G)
    starts_ptr = batch.plan_ptr + (2 + 3 * G.side) * (batch.slots + 1)
    side, line = _rows_of(starts_ptr, place.row, place.row < batch.slots), line.to(place.lane.dtype)
    i, rest = (place.lane // line).to(tl.int64), (place.lane % line).to(tl.int64)
    own = side * column.width
    return Place(place.row, tl.where((i < side) & (rest < own), i * own + rest, -1))


@triton.jit
def stack(
    column: Member, batch: Batch, starts_ptr: tl.tensor, tile: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of `[slots, length, width]`, or of its square: a sample's rows, and padding."""
    length, width, count = column.rows, column.width, batch.slots
    if G.side >= 0:
        place = _in_square(column, batch, tile, G)
    else:
        place = divide(tile * G.tile, length * width, G)
    row, lane = place.row, place.lane
    live = row < count
    source = tl.load(starts_ptr + count + 1 + row, live, 0)
    if G.side >= 0:
        own, real = lane, lane >= 0
    else:
        rows = _rows_of(starts_ptr, row, live)
        own = lane - (length - rows) * width if G.left else lane
        real = own >= 0 if G.left else own < rows * width
    values = read(column, source * width + own, lane, real, G)
    if G.pad != 0:
        padding = tl.full([G.tile, G.words], G.pad, G.pad_word).to(G.out_word, bitcast=True)
        values = tl.where(real[:, None], values, padding)
    items = tile * G.tile + tl.arange(0, G.tile)
    tl.store(words_at(column.out, items, G.out_word, G), values, live[:, None])


@triton.jit
def scatter(
    column: Member, batch: Batch, starts_ptr: tl.tensor, tile: tl.tensor, G: tl.constexpr
) -> None:
    """Fill one tile of dense rows or squares. Each item looks for its place among the pairs."""
    if G.side >= 0:
        place = _in_square(column, batch, tile, G)
    else:
        place = divide(tile * G.tile, column.width, G)
    row, lane, count = place.row, place.lane.to(tl.int64), batch.slots
    live, pairs_ptr = row < count, pointer(column.source, G.word)
    span = _rows_of(starts_ptr, row, live & (lane >= 0))
    at = tl.load(starts_ptr + count + 1 + row, live, 0)
    while tl.max(span) > 1:
        half = span >> 1
        at = tl.where(tl.load(pairs_ptr + 2 * (at + half), half > 0, 0) <= lane, at + half, at)
        span -= half
    found = tl.load(pairs_ptr + 2 * at, span > 0, -2) == lane
    values = tl.load(pairs_ptr + 2 * at + 1, found, 0).to(G.out_word)
    tl.store(pointer(column.out, G.out_word) + tile * G.tile + tl.arange(0, G.tile), values, live)
