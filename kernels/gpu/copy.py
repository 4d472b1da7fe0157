"""Fills a tile whose rows have been found: reads, converts, shifts and pads its items."""

from __future__ import annotations

import triton
import triton.language as tl

from ..table import SPREAD_BITS, SPREAD_ROWS
from .launch import pointer
from .rows import Rows
from .tiles import Batch, Member, Tile, converted, item_address, quotient, starts_of, words_at

_SPREAD_BITS = tl.constexpr(SPREAD_BITS)
_SPREAD_ROWS = tl.constexpr(SPREAD_ROWS)


@triton.jit
def _of_items(table: tl.tensor, row: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """For each item, the entry of its row."""
    return table if G.single else tl.gather(table, row, 0)


@triton.jit
def _spread(
    batch: Batch,
    entry: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    number: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """What row `number` of `count` rows of padding points to, as in kernels/reference.py."""
    skip, step = tl.cast(G.skips[0], tl.int64), tl.cast(G.steps[0], tl.int64)
    stop = tl.cast(batch.totals[G.stops[0]], tl.int64)
    for k in tl.static_range(1, len(G.stops)):
        skip, step = tl.where(entry == k, G.skips[k], skip), tl.where(entry == k, G.steps[k], step)
        stop = tl.where(entry == k, batch.totals[G.stops[k]], stop)
    room = tl.minimum((tl.maximum(stop - total - skip, 1) + step - 1) // step, _SPREAD_ROWS)
    return total + skip + step * (number * ((room << _SPREAD_BITS) // count) >> _SPREAD_BITS)


@triton.jit
def _shift(
    column: Member,
    batch: Batch,
    tile: Tile,
    rows: Rows,
    row: tl.tensor,
    valid: tl.tensor,
    lane: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Each item's start on the level that its column names for its lane. Padding has the total."""
    entry, level = column.member * G.lanes + lane, tl.cast(G.shifts[0], tl.int64)
    for k in tl.static_range(1, len(G.shifts)):
        level = tl.where(entry == k, G.shifts[k], level)
    starts_ptr = starts_of(batch, level)
    shift = tl.load(starts_ptr + _of_items(rows.slot, row, G), valid, 0)
    if G.padded:  # noqa: SIM102 (only this condition is a constant)
        if tile.row + tile.rows > rows.filled:
            padding = tl.load(starts_ptr + batch.slots)
            if G.spread:
                count, number = column.rows - rows.filled, tile.row - rows.filled + row
                padding = _spread(batch, entry, padding, count, number, G)
            shift = tl.where(valid, shift, padding)
    if G.out_word.is_floating():
        # PyG adds nothing where the last sample's shift is 0. Nor does -0.0, which keeps a -0.0.
        last = (tl.load(batch.plan_ptr + batch.slots) if G.padded else batch.slots) - 1
        moved = ~valid | (tl.load(starts_ptr + tl.maximum(last, 0)) != 0)
        shift = tl.where(moved, shift, -1).to(G.out_word) * moved.to(G.out_word)
    return shift.to(G.out_word)[:, None]


@triton.jit
def copy(column: Member, batch: Batch, tile: Tile, rows: Rows, G: tl.constexpr) -> None:
    """Fill the tile in each of its outer parts. Every load comes before the first store."""
    PARTS: tl.constexpr = G.parts
    item, width = tl.arange(0, G.tile), column.width
    row, within = item, item < tile.items
    if not G.single:
        row = quotient(tile.skipped, item, width, G.tile)
        if G.overshoots:
            row = tl.minimum(row, G.rows - 1)
    begins = tl.arange(0, G.rows) * width - tile.skipped  # each row's first item
    source = rows.source * (column.stride if G.dense else 1 if G.one_hot else width)
    lane = tile.skipped + item - row * width
    if G.one_hot:
        places = tl.load(pointer(column.source, G.word) + source, rows.live, 0)
        ones = tl.where(rows.live, (begins * G.words + places).to(tl.int32), -1)
        words = item[:, None] * G.words + tl.arange(0, G.words)[None, :]
        values = _of_items(ones, row, G)[:, None] == words
        if G.out_word.is_floating():  # the interpreter cannot make a bfloat16 of anything else
            values = values.to(tl.float32)
        parts: tl.tuple = (values.to(G.out_word),)
        valid = _of_items(rows.live.to(tl.int32), row, G) != 0
    else:
        # The address that the tile's first item would have, were it in that row.
        origins = item_address(column.source, source - begins, G.word, G)
        if G.dense or G.stacked or G.padded:
            origins = _of_items(tl.where(rows.live, origins, 0), row, G)
            valid = within & (origins != 0)
        else:
            origins, valid = _of_items(origins, row, G), within
        parts = ()
        for p in tl.static_range(PARTS):
            data = item_address(origins, (tile.part + p) * column.stride, G.word, G)
            values = tl.load(words_at(data, item, G.word, G), valid[:, None], 0)
            parts = parts + (converted(values, column.extra, lane, width, valid, G),)  # noqa: RUF005
    finished: tl.tuple = ()
    for p in tl.static_range(PARTS):
        values, part = parts[p], tile.part + p
        if G.lanes > 0:
            if p == 0 or G.lanes > 1:
                own = part * width + lane if G.lanes_in_row else part if G.lanes > 1 else 0
                shift = _shift(column, batch, tile, rows, row, valid, own, G)
            values = tl.where(values == values, values + shift, values)  # a GPU would change NaNs
        if G.filled:
            filler = item_address(
                column.extra, part * column.rows * width + tile.first, G.out_word, G
            )
            padding = tl.load(words_at(filler, item, G.out_word, G), (within & ~valid)[:, None])
            values = tl.where(valid[:, None], values, padding)
        elif G.pad != 0:
            padding = tl.full([G.tile, G.words], G.pad, G.pad_word).to(G.out_word, bitcast=True)
            values = tl.where(valid[:, None], values, padding)
        finished = finished + (values,)  # noqa: RUF005 (Triton cannot unpack)
    for p in tl.static_range(PARTS):
        first = (tile.part + p) * column.rows * width + tile.first
        out = item_address(column.out, first, G.out_word, G)
        tl.store(words_at(out, item, G.out_word, G), finished[p], within[:, None])


@triton.jit
def write_batch(out: tl.tensor, tile: Tile, rows: Rows, G: tl.constexpr) -> None:
    """Write the slot of each row that begins in the tile, unless `out` is 0."""
    row, count = tl.arange(0, G.rows), tl.where(out != 0, tile.rows, 0)
    begins = (row < count) & (row >= (tile.skipped > 0).to(tl.int32))
    tl.store(pointer(out, tl.int64) + tile.row + row, rows.slot, begins)
