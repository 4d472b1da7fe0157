"""The collate kernel's part for dense rows or squares, whose data are pairs: places and values."""

from __future__ import annotations

import triton
import triton.language as tl

from .launch import pointer
from .rows import count_of, search
from .tiles import Batch, Member, quotient, starts_of


@triton.jit
def _zero(out: tl.tensor, items: tl.tensor, G: tl.constexpr) -> None:
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    out_ptr = tl.multiple_of(out.to(tl.pointer_type(G.out_word)), 16)
    BLOCK: tl.constexpr = G.tile // 4  # all at once would be slow to compile
    while items >= BLOCK:  # with no mask, the stores are 16 bytes wide
        tl.store(out_ptr + tl.arange(0, BLOCK), tl.full([BLOCK], 0, G.out_word))
        out_ptr, items = out_ptr + BLOCK, items - BLOCK
    item = tl.arange(0, G.rows)
    while items > 0:
        tl.store(out_ptr + item, tl.full([G.rows], 0, G.out_word), item < items)
        out_ptr, items = out_ptr + G.rows, items - G.rows


@triton.jit
def _position(column: Member, place: tl.tensor, side: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """From a place in a sample's own `[side, side, width]` to that in its padded square."""
    position = place.to(tl.int64)
    if G.side >= 0:
        line = tl.maximum(side * column.width, 1).to(place.dtype)
        position += (place // line) * ((column.extent - side) * column.width)
    return position


@triton.jit
def _first_pair(
    column: Member, batch: Batch, slot: tl.tensor, position: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Among the batch's pairs, one shortly before the first that is at `position` in `slot`.

    Without it, each tile of a large sample would read all of that sample's pairs.
    """
    starts_ptr = column.starts_ptr + slot
    low, high = tl.load(starts_ptr), tl.load(starts_ptr + 1)
    pairs_ptr = pointer(column.source, G.word) + 2 * (tl.load(starts_ptr + batch.slots + 1) - low)
    side = count_of(starts_of(batch, G.side), slot, True) if G.side >= 0 else 1
    while high - low > G.rows:
        middle = (low + high) >> 1
        before = _position(column, tl.load(pairs_ptr + 2 * middle), side, G) < position
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def _write(
    column: Member,
    batch: Batch,
    out: tl.tensor,
    first: tl.tensor,
    items: tl.tensor,
    each: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Write those values of the slots `low` to `high` that are among the `items` from `first`."""
    at = _first_pair(column, batch, low, first - low * each, G)
    end = tl.load(column.starts_ptr + high + 1)
    tl.debug_barrier()  # other threads have written the zeros
    while at < end:
        pair = tl.arange(0, G.rows)
        live = pair < tl.minimum(end - at, G.rows).to(tl.int32)
        found = search(batch, column.starts_ptr, at, low, high, G.rows)
        pairs_ptr = pointer(column.source, G.word) + 2 * (at + found.move + pair)
        place, values = tl.load(pairs_ptr, live, -1), tl.load(pairs_ptr + 1, live)
        side = count_of(starts_of(batch, G.side), found.slot, live) if G.side >= 0 else 1
        item = found.slot * each - first + _position(column, place, side, G)
        valid = (place >= 0) & (place < side * side * column.width)
        inside = valid & (item >= 0) & (item < items)
        tl.store(pointer(out, G.out_word) + item, values.to(G.out_word), inside)
        # A sample's places ascend, so the rest are past the tile if one is.
        at = tl.where(tl.max((valid & (item >= items)).to(tl.int32)) > 0, end, at + G.rows)


@triton.jit
def scatter(column: Member, batch: Batch, number: tl.tensor, G: tl.constexpr) -> None:
    """Fill one tile with zeros, and then write the values that fall into it."""
    each = column.width * (column.extent * column.extent if G.side >= 0 else 1)
    first = number.to(tl.int64) * G.tile
    items = tl.minimum(each * batch.slots - first, G.tile).to(tl.int32)
    out = column.out + first * (G.out_word.primitive_bitwidth // 8)
    _zero(out, items, G)
    low = first // each
    high = low + quotient(first - low * each, items - 1, each, G.tile)
    if G.repeats:
        given = tl.maximum(batch.given, 1)
        lap = low // given * given  # the first slot of one repetition of the batch
        while lap <= high:
            own = tl.maximum(low - lap, 0), tl.minimum(high - lap, given - 1)
            _write(column, batch, out, first - lap * each, items, each, own[0], own[1], G)
            lap += given
    else:
        _write(column, batch, out, first, items, each, low, high, G)
