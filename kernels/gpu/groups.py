"""Columns -> the constants of the collate kernel: which code each needs, and where its size is."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import triton.language as tl
from torch import Tensor

from ..augment import Images, Op, Points
from ..table import DENSE, Column, Kind, Table, dtype_name
from . import tiling
from .collate import collate_kernel
from .launch import Variant
from .tiles import Code, Group

Tiling: TypeAlias = tuple[int, int, int, int, int, int, bool]  # of cpu/bindings_launch.cpp

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64, 16: tl.int64}
_FLOATS = {torch.float32: tl.float32, torch.float64: tl.float64}


class Extents:
    """A batch's sizes as the kernel gets them. The last is always its slots.

    They are those of `Table.shape`. In a padded table they are `fixed`: the capacities, and the
    rows at which spread padding stops.
    """

    def __init__(self, table: Table) -> None:
        self._table, self.checked = table, table.checked
        self.stacks = any(column.stacked_level is not None for column in table.columns)
        sizes = [column.capacity for column in table.columns if column.capacity is not None]
        sizes += [spread.stop for column in table.columns for spread in column.spread]
        self.fixed = (*dict.fromkeys(sizes), table.slots) if table.slots else ()
        self.count = len(self.fixed) or table.levels * (1 + self.stacks) + 1

    def place(self, column: Column) -> int:
        if column.capacity is not None:
            return self.fixed.index(column.capacity)
        extents = [extent for _, extent in self._table.shape(column) if extent >= 0]
        return extents[0] if extents else self.count - 1


class Grouped(NamedTuple):
    """Some columns as the kernel takes them."""

    variant: Variant
    order: list[int]  # of the columns, among its arguments
    tilings: list[Tiling]  # of those that have tiles of their own, which come first


def grouped(
    columns: Sequence[Column],
    extents: Extents,
    planned: bool,
    kept: int = 0,
    in_order: bool = False,
) -> Grouped:
    """Return the collate kernel for these columns. It depends on no count of samples or rows.

    `kept` is how many lines of the plan it copies to an output.
    """
    members: dict[Group, list[int]] = {}
    sources, batches = len(columns), _batches(columns)
    for i, column in enumerate(columns):
        has_extra = extra_of(column) is not None
        if i not in batches.values():
            code = _augmented(_code(column, sources * has_extra), column, sources + has_extra)
            members.setdefault(code, []).append(i)
        sources += has_extra + len(column.tables)
    order = [*itertools.chain(*members.values()), *batches.values()]
    groups, tilings = list[Group](), list[Tiling]()
    for code, own in members.items():
        group = _with_columns(code, [columns[i] for i in own], extents)
        along = tuple([order.index(batches[i]) if i in batches else -1 for i in own])
        checks = extents.checked and not planned and not groups
        group = dataclasses.replace(group, first=len(tilings), batches=along, checks=checks)
        groups.append(dataclasses.replace(group, in_order=in_order))
        tilings += _tilings(group, extents)
    each = ("i64",) * len(columns)
    draws = ("i64",) * 5 * any(column.tables for column in columns)
    types = ("i64",) * sources, each, each, ("i64",) * extents.count, *["i64"] * 7, draws
    bounds, constants = ("i32",) * (len(tilings) + 1), (tuple(groups), planned, kept)
    variant = Variant(collate_kernel, (*types, bounds), constants, tiling.TUNING.warps)
    return Grouped(variant, order, tilings)


def _batches(columns: Sequence[Column]) -> dict[int, int]:
    """For some columns, a `BATCH` column with the same rows, whose search it can thus save."""
    waiting = {(c.level, c.capacity): i for i, c in enumerate(columns) if c.kind == Kind.BATCH}
    return {
        i: waiting.pop((c.level, c.capacity))
        for i, c in enumerate(columns)
        if c.kind == Kind.COPY and c.outer == 1 and not c.closed
        if (c.level, c.capacity) in waiting
    }


def _with_columns(code: Group, columns: Sequence[Column], extents: Extents) -> Group:
    if code.dense and code.augment is not None:  # an image counts as its tiles
        widths, (tile, rows, lengths) = [tiling.image_tiles(code.augment)], (1, 1, [1])
    else:
        widths = list(map(_items_in_row, columns))
        tile, rows, lengths = tiling.tiled(code, widths)
    return dataclasses.replace(
        code,
        tile=tile,
        rows=rows,
        extents=tuple([*map(extents.place, columns)]),
        levels=tuple([max(column.level, 0) for column in columns]),
        outers=tuple([column.outer // code.parts for column in columns]),
        widths=tuple(widths),
        lengths=tuple(lengths),
        shifts=tuple([level for column in columns for level in column.shifts]),
        skips=tuple([spread.skip for column in columns for spread in column.spread]),
        stops=tuple([extents.fixed.index(s.stop) for column in columns for s in column.spread]),
        steps=tuple([spread.step for column in columns for spread in column.spread]),
    )


def _tilings(g: Group, extents: Extents) -> list[Tiling]:
    if g.kind == Kind.PTR:
        return [(extents.count + DENSE, 1, 1, 0, g.tile, 1, False)] * len(g.widths)
    return [
        (extent, width, int(g.closed), g.multiple * g.stacked, length, outer, g.side >= 0)
        for extent, width, length, outer in zip(
            g.extents, g.widths, g.lengths, g.outers, strict=True
        )
    ]


def extra_of(column: Column) -> Tensor | None:
    """What the kernel reads for a column besides its data: its moments, or its filler."""
    return column.filler if column.convert is None else column.convert.moments


def _code(column: Column, extra: int) -> Group:
    """The group of this column, with no members yet."""
    size, data = item_bytes(column), column.data
    word = out_word = _FLOATS.get(data.dtype, _WORDS[size]) if column.shifts else _WORDS[size]
    words = max(size // 8, 1)
    if column.conversion is not None:
        word, out_word = _exactly(data.dtype), _exactly(column.dtype)
        words = size // data.element_size()
    if column.kind == Kind.SCATTER:
        out_word = _WORDS[column.dtype.itemsize]
    single = column.kind != Kind.SCATTER and _items_in_row(column) == 1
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
        one_hot=bool(column.one_hot),
        filled=column.filler is not None,
        repeats=column.repeats,
        extra=extra,
        words=words,
        single=single,
        parts=column.outer if single and column.shifts and column.outer <= 3 else 1,
        lanes=len(column.shifts),
        lanes_in_row=len(column.shifts) > 1 and column.width > 1,
        spread=bool(column.spread),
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
        images = tiling.tiled_images(augment, Code(augment.steps, tables, *layout))
        return dataclasses.replace(code, augment=images, out_word=out_word)
    if isinstance(augment, Points):
        dims = column.width * _moves(augment)
        points = Code(augment.steps, tables, pick=augment.pick, source=augment.source, dims=dims)
        word = _FLOATS[data.dtype] if dims else code.word
        return dataclasses.replace(code, augment=points, word=word, out_word=word)
    return code


def _moves(points: Points) -> bool:
    return bool(points.steps) or (points.pick is not None and points.pick.op == Op.SURFACE)


def _exactly(dtype: torch.dtype) -> tl.dtype:
    return tl.uint8 if dtype == torch.bool else getattr(tl, dtype_name(dtype))


def _items_in_row(column: Column) -> int:
    if isinstance(column.augment, Points) and _moves(column.augment):
        return 1
    if column.row is not None:
        return column.row.width
    return (column.one_hot or column.width) * column.data.element_size() // item_bytes(column)


def stride_of(column: Column) -> int:
    """`Column.stride` in items, or for one-hot rows in their places."""
    size = column.data.element_size()
    return column.stride if column.one_hot else column.stride * size // item_bytes(column)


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
