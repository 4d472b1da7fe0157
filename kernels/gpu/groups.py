"""Columns -> the constants of the collate kernel: which code each needs, and where its size is."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..augment import Images, Op, Points
from ..table import DENSE, Column, Kind, Table, dtype_name
from .collate import collate_kernel
from .launch import Variant
from .tiles import Code, Group

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64, 16: tl.int64}
_FLOATS = {torch.float32: tl.float32, torch.float64: tl.float64}


class Tuning(NamedTuple):
    """The collate kernel's programs. `python -m benchmarks.sweep` finds the best for a GPU."""

    warps: int
    dense_tile: int  # items; each has its own index and address, which fill the registers
    ragged_tile: int  # items; half as many if they are converted, shifted or wider than 4 bytes
    measured_on: str | None = None


TUNING = Tuning(**json.loads(Path(__file__).with_name("tuning.json").read_text()))


class Extents:
    """A batch's sizes as the kernel gets them. The last is always its slots.

    They are those of `Table.shape`, or in a padded table the capacities, which are `fixed`.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.stacks = any(column.stacked_level is not None for column in table.columns)
        capacities = {column.capacity for column in table.columns if column.capacity is not None}
        self.fixed = (*sorted(capacities), table.slots) if table.slots else ()
        self.count = len(self.fixed) or table.levels * (1 + self.stacks) + 1

    def place(self, column: Column) -> int:
        if column.capacity is not None:
            return self.fixed.index(column.capacity)
        extents = [extent for _, extent in self._table.shape(column) if extent >= 0]
        return extents[0] if extents else self.count - 1

    def most_rows(self, column: Column) -> int:
        """A bound on the rows that a stacked column has for one sample; or else 1."""
        if column.side is not None:
            sides = self._table.offsets[:, column.side].diff()
            return max(int(sides.max()) if len(sides) else 0, column.capacity or 0) ** 2
        if column.kind == Kind.STACK:
            return max(column.padding.length(len(column.data)), column.capacity or 0)
        return 1


def variant(columns: Sequence[Column], extents: Extents, planned: bool, kept: int = 0) -> Variant:
    """Return the collate kernel for these columns. It depends on no count of samples or rows.

    `kept` is how many lines of the plan it copies to an output.
    """
    members: dict[Group, list[int]] = {}
    sources = len(columns)
    for place, column in enumerate(columns):
        has_extra = extra_of(column) is not None
        code = _code(column, sources if has_extra else 0, extents.most_rows(column))
        members.setdefault(_augmented(code, column, sources + has_extra), []).append(place)
        sources += has_extra + len(column.tables)
    groups = tuple(
        [
            dataclasses.replace(
                code,
                checks=not planned and 0 in places,
                places=tuple(places),
                levels=tuple([max(columns[i].level, 0) for i in places]),
                extents=tuple([extents.place(columns[i]) for i in places]),
                outers=tuple([columns[i].outer for i in places]),
                widths=tuple([_items_in_row(columns[i], code.tile) for i in places]),
                shifts=tuple([level for i in places for level in columns[i].shifts]),
            )
            for code, places in members.items()
        ]
    )
    each = ("i64",) * len(columns)
    draws = ("i64",) * 5 * any(column.tables for column in columns)
    types = (("i64",) * sources, each, each, ("i64",) * extents.count, *["i64"] * 7, draws)
    return Variant(collate_kernel, types, (groups, planned, kept), TUNING.warps)


def extra_of(column: Column) -> Tensor | None:
    """What the kernel reads for a column besides its data: its moments, or its filler."""
    return column.filler if column.convert is None else column.convert.moments


def _code(column: Column, extra: int, rows: int) -> Group:
    """The group of this column, with no members yet. `rows` is its `Extents.most_rows`."""
    size, data = item_bytes(column), column.data
    word = out_word = _FLOATS.get(data.dtype, _WORDS[size]) if column.shifts else _WORDS[size]
    words, wide = (
        max(size // 8, 1),
        size > 4 or column.conversion is not None or bool(column.shifts),
    )
    tile = TUNING.dense_tile if column.level == DENSE else TUNING.ragged_tile // (1 + wide)
    if column.conversion is not None:
        word, out_word, words = (
            _exactly(data.dtype),
            _exactly(column.dtype),
            size // data.element_size(),
        )
        tile = min(tile, 4 * tile // words)
    if column.kind == Kind.SCATTER:
        out_word, tile = _WORDS[column.dtype.itemsize], TUNING.dense_tile
    return Group(
        kind=int(column.kind),
        dense=column.level == DENSE,
        padded=column.capacity is not None or column.closed,
        closed=column.closed,
        stacked=column.stacked_level is not None,
        side=-1 if column.side is None else column.side,
        word=word,
        out_word=out_word,
        normalized=bool(extra) and column.filler is None,
        one_hot=column.one_hot,
        filled=column.filler is not None,
        extra=extra,
        words=words,
        tile=tile,
        lanes=len(column.shifts),
        lanes_in_row=len(column.shifts) > 1 and column.width > 1,
        huge=_items_in_row(column) * rows >= 2**30,
        pad=column.pad_bits >> 64 - out_word.primitive_bitwidth,
        pad_word=_WORDS[out_word.primitive_bitwidth // 8],
        left=column.padding.left,
        multiple=column.multiple,
    )


def _augmented(code: Group, column: Column, tables: int) -> Group:
    """The same with what augments the column, whose tables have this place among the sources."""
    augment, data = column.augment, column.data
    if isinstance(augment, Images):
        shape, entries = (augment.channels, *augment.shape[-2:]), augment.values.shape[1]
        layout = shape, augment.strides, entries, augment.lookups, augment.channels_last
        out_word = _WORDS[column.dtype.itemsize] if column.convert is None else code.out_word
        images = Code(augment.steps, tables, *layout)
        return dataclasses.replace(code, augment=images, out_word=out_word, tile=TUNING.dense_tile)
    if isinstance(augment, Points):
        dims = column.width * _moves(augment)
        points = Code(augment.steps, tables, pick=augment.pick, source=augment.source, dims=dims)
        word = _FLOATS[data.dtype] if dims else code.word
        # An item holds a key, a point and perhaps a shuffle's network, so a thread has only one.
        tile = 32 * TUNING.warps
        return dataclasses.replace(code, augment=points, word=word, out_word=word, tile=tile)
    return code


def _moves(points: Points) -> bool:
    return bool(points.steps) or (points.pick is not None and points.pick.op == Op.SURFACE)


def _exactly(dtype: torch.dtype) -> tl.dtype:
    return tl.uint8 if dtype == torch.bool else getattr(tl, dtype_name(dtype))


def _items_in_row(column: Column, tile: int = 1) -> int:
    if isinstance(column.augment, Images):  # no tile spans two
        return -(-math.prod(column.augment.shape) // tile) * tile
    if isinstance(column.augment, Points) and _moves(column.augment):
        return 1
    if column.row is not None:
        return column.row.width
    return (column.one_hot or column.width) * column.data.element_size() // item_bytes(column)


def stride_of(column: Column) -> int:
    """`Column.stride` in items."""
    return column.stride * (column.one_hot or 1) * column.data.element_size() // item_bytes(column)


def item_bytes(column: Column) -> int:
    """The widest piece of the data that every row of the column starts and ends on."""
    data, size = column.data, column.data.element_size()
    augment = column.augment
    apart = isinstance(augment, Images) or (isinstance(augment, Points) and _moves(augment))
    if column.shifts or apart or column.kind not in (Kind.COPY, Kind.STACK):
        return size
    if column.one_hot:
        return size * math.gcd(column.one_hot, 16 // column.dtype.itemsize)
    # The offset counts besides the address, so that the answer holds if the storage moves.
    elements = math.gcd(column.width, column.stride, int(data.storage_offset()))
    widest = 16 * size // max(size, column.dtype.itemsize)  # the output's piece has 16 at most too
    return math.gcd(widest, elements * size, data.data_ptr())
