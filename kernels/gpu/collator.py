"""The launcher of the collate kernel."""

from __future__ import annotations

import ctypes
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .. import cpu, cuda
from ..order import Order
from ..table import DENSE, Column, Kind, Plan, Table
from .collate import CHECK_TILE, EDITED, Group, collate_kernel
from .launch import Variant, launcher
from .sample import sample

# A column takes 24 bytes of a launch's 4 KB of arguments, and a level 8.
MAX_COLUMNS = 128
_TILE_ITEMS = {1: 1024, 2: 1024, 4: 1024, 8: 1024, 16: 512}
_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64, 16: tl.int64}
_FLOATS = {torch.float32: tl.float32, torch.float64: tl.float64}


class Collator:
    """Collates all columns in one launch, and never waits for the device.

    A table that is `planned` needs each batch's indices on the host too, to size its outputs or to
    pick Python objects. Any other is served from device indices alone, by `gather`.
    """

    def __init__(self, table: Table, planned: bool, parent: Collator | None = None) -> None:
        """`parent` is the collator of the table that this one is a subset of."""
        self.planned = planned
        self._table, self._device, self._size = table, table.device, table.size
        self._plan = cpu.planner(table)
        self._allocate = cpu.allocator(table).allocate
        self._offsets: Tensor = (
            table.offsets.to(table.device) if parent is None else parent._offsets
        )
        self._selection = None if table.selection is None else table.selection.to(table.device)
        self._flag = cuda.new_flag(table.device)
        self._report = ctypes.c_int64.from_address(self._flag.data_ptr())
        self._launches = [
            _Launch(table, range(len(table.columns))[first : first + MAX_COLUMNS], planned)
            for first in range(0, max(len(table.columns), 1), MAX_COLUMNS)
        ]

    def sample(
        self, order: Order, start: int, count: int, batch_size: int
    ) -> tuple[Tensor, Tensor]:
        """Return device indices `[count]`, and the plan of each batch of them as a row."""
        levels = self._table.levels
        shape = -(-count // batch_size), (2 + 2 * levels) * (batch_size + 1)
        plans = torch.empty(shape, dtype=torch.int64, device=self._device)
        planning = plans.data_ptr(), _address(self._selection), self._offsets.data_ptr(), levels
        return sample(order, start, count, self._device, batch_size, planning), plans

    def collate(
        self, indices: Tensor, on_device: Tensor | None = None, device_plan: Tensor | None = None
    ) -> tuple[list[Tensor], Plan]:
        """Collate host indices, at the cost of one upload unless their plan is on the device.

        `on_device` are indices that should equal them; the kernel flags any that does not.
        """
        plan = self._plan(indices)
        if device_plan is None:
            staged = cuda.staging(plan.words, self._device)
            plan.write(staged.data_ptr())
            device_plan = staged.to(self._device, non_blocking=True)
        # A plan starts with its indices.
        given = device_plan if on_device is None else on_device
        return self._run(plan.totals, given, device_plan), plan

    def gather(self, indices: Tensor) -> list[Tensor]:
        """Collate contiguous int64 device indices, of a table that is not planned."""
        return self._run((indices.numel(),), indices, None)

    def poll(self) -> None:
        """Raise what a finished launch has flagged, once."""
        if report := self._report.value:
            self._report.value = 0
            index, code = divmod(report, 4)
            if code == EDITED.value:
                raise IndexError(
                    f"An earlier batch is wrong: one of its indices became {index} behind torch's "
                    "back (through .data, DLPack or a collective), after the Sampler had planned "
                    "it. Pass indices.clone() to collate after such an edit."
                )
            raise IndexError(
                f"Index {index}{' or beyond' if abs(index) == 2**60 else ''} is out of range for "
                f"{self._size} samples. It was in an earlier batch, whose row holds zeros instead."
            )

    def _run(self, totals: Sequence[int], indices: Tensor, plan: Tensor | None) -> list[Tensor]:
        self.poll()
        outputs = self._allocate(totals)
        if self.planned:  # the plan's samples are past the selection already
            where = indices.data_ptr(), _address(plan), 0, self._table.offsets.shape[0] - 1
        else:
            where = indices.data_ptr(), 0, _address(self._selection), self._size
        for launch in self._launches:
            launch(outputs, totals, *where, self._flag)
        return outputs


class _Launch:
    """The kernel for some columns of a table, compiled when this is made."""

    def __init__(self, table: Table, places: Sequence[int], planned: bool) -> None:
        self._places = [i for i in places if table.columns[i].outer * table.columns[i].width]
        columns = [table.columns[i] for i in self._places]
        self._sources = [column.data for column in columns]
        self._strides = tuple(c.stride * c.data.element_size() // _item_bytes(c) for c in columns)
        self.variant = variant(columns, table.levels, planned)
        # Per column: what the kernel needs to count its tiles in the same way.
        self._tiling = [
            (DENSE, 1, g.tile, g.tile, 1)
            if g.kind == Kind.PTR
            else (level, width, g.tile - 1, g.tile, outer)
            for g in self.variant.constants[0]
            for level, width, outer in zip(g.levels, g.widths, g.outers, strict=True)
        ]
        self._launch = launcher(self.variant, table.device)

    def __call__(self, outputs: list[Tensor], totals: Sequence[int], *rest: Any) -> None:
        programs = -(-totals[DENSE] // CHECK_TILE.value)
        for level, width, rounding, tile, outer in self._tiling:
            programs += (totals[level] * width + rounding) // tile * outer
        if programs:
            sources = tuple([tensor.data_ptr() for tensor in self._sources])
            places = tuple([outputs[i].data_ptr() for i in self._places])
            self._launch(programs, sources, self._strides, places, tuple(totals), *rest)


def variant(columns: Sequence[Column], levels: int, planned: bool) -> Variant:
    """Return the collate kernel for these columns. It does not depend on the number of samples."""
    each = ("i64",) * len(columns)
    types = (each, each, each, ("i64",) * (levels + 1), "i64", "i64", "i64", "i64", "*i64")
    members: dict[Group, list[int]] = {}
    for place, column in enumerate(columns):
        members.setdefault(_code(column), []).append(place)
    groups = tuple(
        dataclasses.replace(
            code,
            places=tuple(places),
            levels=tuple(columns[i].level % (levels + 1) for i in places),
            outers=tuple(columns[i].outer for i in places),
            widths=tuple(_items_in_row(columns[i]) for i in places),
            shifts=tuple(level for i in places for level in columns[i].shifts),
        )
        for code, places in members.items()
    )
    return Variant(collate_kernel, types, (groups, planned))


def _code(column: Column) -> Group:
    """The group of this column, with no members yet."""
    size = _item_bytes(column)
    return Group(
        kind=int(column.kind),
        dense=column.level == DENSE,
        word=_FLOATS.get(column.data.dtype, _WORDS[size]) if column.shifts else _WORDS[size],
        words=max(size // 8, 1),
        tile=_TILE_ITEMS[size],
        lanes=len(column.shifts),
        lanes_in_row=len(column.shifts) > 1 and column.width > 1,
        huge=_items_in_row(column) >= 2**30,
    )


def _items_in_row(column: Column) -> int:
    return column.width * column.data.element_size() // _item_bytes(column)


def _item_bytes(column: Column) -> int:
    """The widest piece that every row of the column starts and ends on."""
    data, size = column.data, column.data.element_size()
    if column.shifts:
        return size
    # The offset counts besides the address, so that the answer holds if the storage moves.
    elements = math.gcd(column.width, column.stride, int(data.storage_offset()))
    return math.gcd(16, elements * size, data.data_ptr())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
