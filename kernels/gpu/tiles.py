"""What the parts of the collate kernel share: its constants, its arguments, and reading a tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from ..augment import Step
from ..table import NO_SAMPLE
from .flags import OUT_OF_RANGE, flag, report
from .launch import pointer

ABSENT = tl.constexpr(NO_SAMPLE)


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
    one_hot: int  # the values in a row, if the data hold only the place of its 1
    filled: bool  # whether its padding comes from a filler
    extra: int  # the place among the sources of its moments or its filler, or else 0
    words: int  # in an item
    tile: int  # items for a program
    lanes: int  # shifts in a column
    lanes_in_row: bool  # whether they differ within one outer part
    huge: bool  # whether a row has too many items for 32-bit arithmetic
    # Of sequences that are padded: the bits of a word of padding, its side, and `Column.multiple`.
    pad: int
    pad_word: tl.dtype
    left: bool
    multiple: int
    augment: Code | None = None
    checks: bool = False  # whether it flags indices that are out of range
    # The rest has an entry for each column; `shifts` has `lanes` of them.
    places: tuple[int, ...] = ()  # among the kernel's arguments
    levels: tuple[int, ...] = ()
    extents: tuple[int, ...] = ()  # among its totals: the rows, or if stacked those of a sample
    outers: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()  # items in a row
    shifts: tuple[int, ...] = ()


class Batch(NamedTuple):
    plan_ptr: tl.tensor
    samples_ptr: tl.tensor  # the plan's samples, or with no plan the indices
    selection: tl.tensor  # an address, or 0
    slots: tl.tensor  # the batch's samples, padding included
    size: tl.tensor  # of the table
    given: tl.tensor  # how many indices there are
    flag_address: tl.tensor
    draws: tl.tuple  # `Draws.fields`, if a group augments


class Member(NamedTuple):
    """One column of a group, as it is in this batch."""

    source: tl.tensor
    stride: tl.tensor
    rows: tl.tensor  # its extent: all rows, or if stacked the longest sample's, or its capacity
    out: tl.tensor
    width: tl.tensor  # items in a row
    outer: tl.tensor
    level: tl.tensor
    items: tl.tensor  # in one outer part
    member: tl.tensor  # its number in the group
    extra: tl.tensor  # the address of its moments or its filler


class Place(NamedTuple):
    row: tl.tensor
    lane: tl.tensor  # the item within that row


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
    return base_ptr + (items[:, None] * G.words + tl.arange(0, G.words)[None, :])


@triton.jit
def read(
    column: Member, items: tl.tensor, lane: tl.tensor, valid: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Load items as the output's type, or zeros. `lane` mod the width is the place in a row."""
    width, moments = column.width, column.extra
    if G.dense and G.augment is not None:  # an image's width was rounded up to whole tiles
        width = G.augment.shape[0] * G.augment.shape[1] * G.augment.shape[2]
        lane = tl.minimum(lane, width - 1)
    if G.one_hot > 0:  # `items` count as if the rows were stored whole
        each: tl.constexpr = G.one_hot // G.words
        rows = items.to(tl.uint64) // each
        places = tl.load(pointer(column.source, G.word) + rows.to(tl.int64), valid, 0).to(tl.int32)
        first = (items.to(tl.uint32) - rows.to(tl.uint32) * each).to(tl.int32) * G.words
        ones = (places - first)[:, None] == tl.arange(0, G.words)[None, :]
        values = (ones & valid[:, None]).to(tl.uint8)
    else:
        values = tl.load(words_at(column.source, items, G.word, G), valid[:, None], 0)
    if G.out_word != G.word or G.normalized:
        if G.out_word.is_floating():
            values = values.to(tl.float64 if G.out_word == tl.float64 else tl.float32)
        if G.normalized:
            lane = lane if G.dense else lane.to(tl.int64) % width
            mean = tl.load(words_at(moments, lane, values.dtype, G))
            std = tl.load(words_at(moments, width + lane, values.dtype, G))
            # Triton's own float32 division is approximate.
            values = (
                (values - mean) / std if G.out_word == tl.float64 else tl.div_rn(values - mean, std)
            )
            values = tl.where(valid[:, None], values, 0)
        values = values.to(G.out_word)
    return values


@triton.jit
def divide(first: tl.tensor, width: tl.tensor, G: tl.constexpr) -> Place:
    """Return the row of each item of the tile that starts at `first`, and its place in that row."""
    item, skipped, divisor = tl.arange(0, G.tile), first % width, width
    if not G.huge:  # dividing each item in 64 bits would cost more than its copy
        skipped, divisor = skipped.to(tl.uint32), width.to(tl.uint32)
    return Place(first // width + (skipped + item) // divisor, (skipped + item) % divisor)


@triton.jit
def sample_at(batch: Batch, row: tl.tensor, first: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """The table's sample for a row of the batch; or -1 for padding and an index out of range.

    Those that are `first` in their row flag such an index: here, where it is read anyway.
    """
    size, given = batch.size, row < batch.given
    index = tl.load(batch.samples_ptr + row, given, ABSENT)
    sample = tl.where(index < 0, index + size, index)
    valid = (sample >= 0) & (sample < size)
    if G.checks:
        flag(batch.flag_address, report(index, OUT_OF_RANGE), ~valid & given & first)
    if batch.selection != 0:
        sample = tl.load(pointer(batch.selection, tl.int64) + sample, valid, 0)
    return tl.where(valid, sample, -1)
