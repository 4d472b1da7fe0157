"""What the parts of the collate kernel share: its constants, its arguments, and a tile's place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..augment import Step


@dataclass(frozen=True)
class Code:
    """`Images` or `Points` of kernels/augment.py, less their tables."""

    steps: tuple[Step, ...]
    tables: int  # the place among the sources of its values, which its choices follow
    # Of images.
    shape: tuple[int, ...] = ()  # the channels, the height and the width
    strides: tuple[int, ...] = ()
    entries: int = 0  # of a channel's values
    lookups: int = 0
    channels_last: bool = False
    matrix: tuple[int, ...] = ()  # an image as it is cut into tiles: planes, lines and their items
    block: tuple[int, ...] = ()  # the same of one tile
    # Of points.
    pick: Step | None = None
    source: int = 0
    dims: int = 0  # if not 0, an item is a point of so many coordinates


@dataclass(frozen=True)  # Triton 3.6 cannot read a constant namedtuple's fields
class Group:
    kind: int
    dense: bool
    padded: bool  # whether it has a capacity, or is closed
    closed: bool
    stacked: bool  # whether each sample is padded to the longest
    side: int  # the level of a square column, or else -1
    word: tl.dtype
    out_word: tl.dtype  # another only if it is converted
    normalized: bool
    one_hot: bool  # whether the data hold only the place of each row's 1
    filled: bool  # whether its padding comes from a filler
    repeats: bool  # whether it repeats the batch's rows
    extra: int  # the place among the sources of its moments or its filler, or else 0
    words: int  # in an item
    single: bool  # whether a row is one item
    parts: int  # outer parts that one program fills, since they share their rows
    lanes: int  # shifts in a column
    lanes_in_row: bool  # whether they differ within one outer part
    spread: bool  # whether its padding is spread over dummy rows
    # Of sequences that are padded: the bits of a word of padding, its side, and `Column.multiple`.
    pad: int
    pad_word: tl.dtype
    left: bool
    multiple: int
    augment: Code | None = None
    checks: bool = False  # whether it flags indices that are out of range
    in_order: bool = False  # whether there are no indices, and each slot is its own sample
    tile: int = 0  # the most items of a program
    rows: int = 0  # the most rows that those touch
    first: int = 0  # the place of its first column among the arguments; the others follow
    # The rest has an entry for each column.
    levels: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()  # among its totals: the rows, or if stacked those of a sample
    outers: tuple[int, ...] = ()  # outer parts, over `parts`
    widths: tuple[int, ...] = ()  # items in a row
    lengths: tuple[int, ...] = ()  # items in a tile
    batches: tuple[int, ...] = ()  # the place of the `BATCH` column that it writes too, or -1
    # These have `lanes` entries for each column. The last three are `Column.spread`.
    shifts: tuple[int, ...] = ()
    skips: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()  # among the totals
    steps: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.first + len(self.widths)

    @property
    def writes_batch(self) -> bool:
        return max(self.batches) >= 0

    @property
    def overshoots(self) -> bool:
        """Whether a tile's unused items may lie past its last row."""
        each = zip(self.widths, self.lengths, strict=True)
        return any(self.tile > (self.rows - (length % width > 0)) * width for width, length in each)


class Batch(NamedTuple):
    plan_ptr: tl.tensor
    samples_ptr: tl.tensor  # the plan's samples, or with no plan the indices
    selection: tl.tensor  # an address, or 0
    slots: tl.tensor  # the batch's samples, padding included
    size: tl.tensor  # of the table
    given: tl.tensor  # how many indices there are
    flag_address: tl.tensor
    draws: tl.tuple  # `Draws.fields`, if a group augments
    totals: tl.tuple  # see `Extents` in groups.py


class Member(NamedTuple):
    """One column of a group, as it is in this batch."""

    source: tl.tensor
    stride: tl.tensor
    out: tl.tensor
    extent: tl.tensor  # all rows, or if stacked the longest sample's; or its capacity
    rows: tl.tensor  # in one outer part of the output
    width: tl.tensor  # items in a row
    length: tl.tensor  # items in a tile
    outer: tl.tensor
    starts_ptr: tl.tensor  # its level's lines of the plan
    member: tl.tensor  # its number in the group
    extra: tl.tensor  # the address of its moments or its filler
    batch: tl.tensor  # the address of the `BATCH` column that it writes too, or 0


class Tile(NamedTuple):
    """One program's items. All that is counted from their start takes only 32 bits."""

    part: tl.tensor  # the first of its outer parts
    first: tl.tensor  # item of that part
    row: tl.tensor  # that holds this item
    skipped: tl.tensor  # the items of that row before it
    items: tl.tensor  # how many it has, as int32
    rows: tl.tensor  # how many those touch, as int32


@triton.jit
def tile_of(column: Member, number: tl.tensor, G: tl.constexpr) -> Tile:
    part, first = number % column.outer, (number // column.outer).to(tl.int64) * column.length
    items = tl.minimum(column.rows * column.width - first, column.length).to(tl.int32)
    row = (first.to(tl.uint64) // column.width.to(tl.uint64)).to(tl.int64)
    skipped = first - row * column.width
    rows = items if G.single else quotient(skipped, items - 1, column.width, G.tile) + 1
    return Tile(part.to(tl.int64) * G.parts, first, row, skipped, items, rows)


@triton.jit
def quotient(
    skipped: tl.tensor, offsets: tl.tensor, divisor: tl.tensor, BOUND: tl.constexpr
) -> tl.tensor:
    """`(skipped + offsets) // divisor` as int32, for `skipped < divisor` and `offsets < BOUND`.

    It is one 32-bit multiplication for each offset. A division would cost more than a copy.
    """
    tl.static_assert(BOUND <= 2**15, "The product would be rounded.")
    # Past BOUND, only how far the next multiple is matters.
    small = tl.minimum(divisor, BOUND)
    start = tl.maximum(skipped - (divisor - small), 0).to(tl.uint32)
    inverse = tl.full([], 2**31 - 1, tl.uint32) // small.to(tl.uint32) + 1
    doubled = 2 * start + 2 * offsets.to(tl.uint32)
    return tl.umulhi(doubled, inverse).to(tl.int32)


@triton.jit
def starts_of(batch: Batch, level: tl.tensor) -> tl.tensor:
    """The plan's starts of a level in the batch. Those in the table and the owners follow."""
    return batch.plan_ptr + (2 + 3 * level) * (batch.slots + 1)


@triton.jit
def shown_in(batch: Batch, slot: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The slot whose sample a slot holds: itself, unless it is padding that repeats another."""
    if G.repeats:
        given = tl.maximum(batch.given, 1).to(tl.uint64)
        slot = (slot.to(tl.uint64) % given).to(tl.int64)
    return slot


@triton.jit
def words_at(
    address: tl.tensor, items: tl.tensor, WORD: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """Pointers `[tile, words]` to the given items."""
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    base_ptr = tl.cast(address, tl.int64).to(tl.pointer_type(WORD))
    if G.words > 1:
        size: tl.constexpr = G.words * WORD.primitive_bitwidth // 8
        base_ptr = tl.multiple_of(base_ptr, size if size < 16 else 16)  # 3.4's min is no constant
    return (base_ptr + items * G.words)[:, None] + tl.arange(0, G.words)[None, :]


@triton.jit
def item_address(
    address: tl.tensor, item: tl.tensor, WORD: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    return address + item * (G.words * WORD.primitive_bitwidth // 8)


@triton.jit
def converted(
    values: tl.tensor,
    moments: tl.tensor,
    lane: tl.tensor,
    width: tl.tensor,
    valid: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Items `[tile, words]` as the output's type. `lane` is their place in a row of `width`."""
    if G.out_word != G.word or G.normalized:
        if G.out_word.is_floating():
            values = values.to(tl.float64 if G.out_word == tl.float64 else tl.float32)
        if G.normalized:
            lane = tl.where(valid, lane, 0)
            values -= tl.load(words_at(moments, lane, values.dtype, G))
            std = tl.load(words_at(moments, width + lane, values.dtype, G))
            # Triton's own float32 division is approximate.
            values = values / std if G.out_word == tl.float64 else tl.div_rn(values, std)
            values = tl.where(valid[:, None], values, 0)
        values = values.to(G.out_word)
    return values
