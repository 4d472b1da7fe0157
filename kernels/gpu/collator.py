"""The launcher of the collate kernel."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import cpu, cuda
from ..order import Order
from ..table import DENSE, Kind, Plan, Table
from .collate import CHECK_TILE, EDITED, OVERFLOW
from .groups import Extents, item_bytes, moments_of, variant
from .launch import launcher
from .plan import plan_launcher
from .sample import sample

# A column takes 24 bytes of a launch's 4 KB of arguments; an extent, and moments, take 8.
MAX_COLUMNS = 128
_CHECK_TILE = CHECK_TILE.value


class Collator:
    """Collates all columns in one launch, and never waits for the device.

    A table that is `planned` needs each batch's indices on the host too, to size its outputs or to
    pick Python objects. Any other is served from device indices alone, by `gather`.
    """

    def __init__(
        self,
        table: Table,
        planned: bool,
        parent: Collator | None = None,
        flag: Tensor | None = None,
    ) -> None:
        """`parent` is the collator of the table that this one has its offsets from."""
        self.planned = planned
        self._table, self._device, self._size = table, table.device, table.size
        self._plan = cpu.planner(table)
        self._allocate = cpu.allocator(table).allocate
        self._offsets: Tensor = (
            table.offsets.to(table.device) if parent is None else parent._offsets
        )
        self._selection = None if table.selection is None else table.selection.to(table.device)
        self._flag: Tensor = cuda.new_flag(table.device) if flag is None else flag
        self._report = ctypes.c_int64.from_address(self._flag.data_ptr())
        self._extents = Extents(table)
        self._launches = [
            _Launch(table, places, self._extents, planned) for places in _parts(table)
        ]
        self._keeps_plan = table.keeps_plan
        self._most = torch.tensor(table.most, dtype=torch.int64, device=table.device)
        if self._keeps_plan:
            plan_launcher(table.device)  # compiles now, and not in the loop

    def padded(self, table: Table) -> Collator:
        """Return the collator of a padded twin of this table. They share one flag."""
        return Collator(table, table.keeps_plan, self, self._flag)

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
        self,
        indices: Tensor,
        out: list[Tensor] | None = None,
        on_device: Tensor | None = None,
        device_plan: Tensor | None = None,
    ) -> tuple[list[Tensor], Plan]:
        """Collate host indices, at the cost of one upload unless their plan is on the device.

        `on_device` are indices that should equal them; the kernel flags any that does not.
        """
        plan = self._plan(indices)
        self._table.require_room(plan)
        self.poll()
        extents = self._extents.of(plan)
        outputs = self._allocate(extents) if out is None else out
        if device_plan is None:
            staged = cuda.staging(plan.words, self._device)
            plan.write(staged.data_ptr())
            if self._keeps_plan:
                device_plan = outputs[-1].view(-1).copy_(staged, non_blocking=True)
            else:
                device_plan = staged.to(self._device, non_blocking=True)
        # A plan starts with its indices.
        given = device_plan if on_device is None else on_device
        self._run(outputs, extents, given, indices.numel(), device_plan)
        return outputs, plan

    def gather(self, indices: Tensor, out: list[Tensor] | None = None) -> list[Tensor]:
        """Collate contiguous int64 device indices, of a table that is padded or not planned."""
        self.poll()
        count, table = indices.numel(), self._table
        extents = self._extents.fixed or (count,)
        outputs = self._allocate(extents) if out is None else out
        if not self._keeps_plan:
            self._run(outputs, extents, indices, count, None)
            return outputs
        plan, offsets = outputs[-1], self._offsets.data_ptr()
        tables = self._size, _address(self._selection), offsets, table.levels, self._most.data_ptr()
        plan_launcher(self._device)(
            1, indices.data_ptr(), count, *tables, plan.data_ptr(), table.slots, self._flag
        )
        self._run(outputs, extents, plan, count, plan)
        return outputs

    def poll(self) -> None:
        """Raise what a finished launch has flagged, once."""
        if report := self._report.value:
            self._report.value = 0
            index, code = divmod(report, 4)
            if code == OVERFLOW.value:
                raise IndexError(
                    f"An earlier padded batch could not hold the {index:,} rows that its indices "
                    "asked for, and is all padding. Pass fewer, or pad to a larger budget."
                )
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

    def _run(
        self,
        outputs: list[Tensor],
        extents: Sequence[int],
        indices: Tensor,
        count: int,
        plan: Tensor | None,
    ) -> None:
        if self.planned:  # the plan's samples are past the selection already
            where = _address(plan), 0, self._table.offsets.shape[0] - 1
        else:
            where = 0, _address(self._selection), self._size
        for launch in self._launches:
            launch(outputs, extents, indices.data_ptr(), count, *where, self._flag)


class _Launch:
    """The kernel for some columns of a table, compiled when this is made."""

    def __init__(
        self, table: Table, places: Sequence[int], extents: Extents, planned: bool
    ) -> None:
        self._places = [i for i in places if table.columns[i].outer * table.columns[i].width]
        columns = [table.columns[i] for i in self._places]
        moments = [m.to(table.device) for m in map(moments_of, columns) if m is not None]
        self._sources = [column.data for column in columns] + moments
        self._strides = tuple(c.stride * c.data.element_size() // item_bytes(c) for c in columns)
        self.variant = variant(columns, extents, planned)
        # Per column: what the kernel needs to count its tiles in the same way.
        self._tiling = [
            (DENSE, 1, g.tile, g.tile, 1, False)
            if g.kind == Kind.PTR
            else (extent, width, g.tile - 1, g.tile, outer, g.kind == Kind.STACK)
            for g in self.variant.constants[0]
            for extent, width, outer in zip(g.extents, g.widths, g.outers, strict=True)
        ]
        self._checks = planned or not columns
        self._launch = launcher(self.variant, table.device)

    def __call__(self, outputs: list[Tensor], extents: Sequence[int], *rest: Any) -> None:
        count = extents[DENSE]
        programs = -(-count // _CHECK_TILE) if self._checks else 0
        for extent, width, rounding, tile, outer, stacked in self._tiling:
            items = extents[extent] * width
            programs += ((items * count if stacked else items) + rounding) // tile * outer
        if programs:
            sources = tuple(map(Tensor.data_ptr, self._sources))
            places = tuple([outputs[i].data_ptr() for i in self._places])
            self._launch(programs, sources, self._strides, places, tuple(extents), *rest)


def _parts(table: Table) -> list[range]:
    """The columns of each launch."""
    columns = range(len(table.columns))
    size = (
        MAX_COLUMNS * 3 // 4
        if any(moments_of(c) is not None for c in table.columns)
        else MAX_COLUMNS
    )
    return [columns[first : first + size] for first in range(0, max(len(columns), 1), size)]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
