"""Launchers of the C++ kernels.

Addresses are read anew for every call: `share_memory_`, which sending a tensor to another process
implies, moves a storage under all its tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import _fastbatch_cpu as native
import torch
from torch import Tensor

from ..order import ROUNDS, Order
from ..table import FIXED, Column, Plan, Table

# The dtypes that can be shifted, in the order of `Number` in kernels.h.
NUMBERS = (
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
)
_CONVERTED = (*NUMBERS, torch.uint16, torch.uint32, torch.float16, torch.bfloat16)
HOST = torch.device("cpu")


def _empty(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device = HOST,
) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


# What torch's own compiled code allocates with: half the time, for no parsing or dispatch.
_empty_on_host = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cpu", _empty)


def sample(order: Order, start: int, count: int, device: torch.device = HOST) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""
    out = _empty_on_host((count,), (1,), torch.int64)
    native.sample(_fields(order), start, count, out.data_ptr())
    return out if device is HOST else out.to(device)


def fill(
    order: Order, span: range, batch_size: int, costs: Tensor, budgets: list[int]
) -> list[int]:
    """Cut these positions into the longest batches within `budgets`. Return their bounds.

    `costs` is contiguous int64 `[samples, len(budgets)]`, and no row of it exceeds `budgets`.
    """
    return native.fill(_fields(order), span.start, span.stop, batch_size, costs.data_ptr(), budgets)


def _fields(order: Order) -> tuple[Any, ...]:
    n, low_bits, radix, keys, step, tickets = order
    address, holders = (0, 0) if tickets is None else order.holders(HOST)
    return n, low_bits, radix, keys or (0,) * ROUNDS, step, address, holders


def prefer_huge_pages(buffer: Tensor) -> Tensor:
    """Ask for 2 MB pages under a new, unwritten tensor: random reads then miss the TLB less."""
    if buffer.is_cpu:
        native.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


def extremes(data: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's least and greatest value in the integers `[outer, total, width]`.

    Both are int64 `[samples]`. For a sample with no values, the least exceeds the greatest.
    """
    data, offsets, count = data.contiguous(), offsets.contiguous(), offsets.shape[0] - 1
    lows, highs = offsets.new_empty(count), offsets.new_empty(count)
    number, (outer, _, width) = NUMBERS.index(data.dtype), data.shape
    source, ends = data.data_ptr(), offsets.data_ptr()
    native.extremes(number, source, outer, width, ends, count, lows.data_ptr(), highs.data_ptr())
    return lows, highs


def planner(table: Table) -> Callable[[Tensor], Any]:
    """Return a function from contiguous int64 host indices to their `Plan` of kernels.h."""
    size, levels, offsets, selection = table.size, table.levels, table.offsets, table.selection
    slots = table.slots

    def plan(indices: Tensor) -> Any:
        chosen = 0 if selection is None else selection.data_ptr()
        count = indices.numel()
        return native.Plan(
            indices.data_ptr(), count, size, chosen, offsets.data_ptr(), levels, slots
        )

    return plan


def allocator(table: Table) -> Any:
    """Return what makes a batch's uninitialized tensors: `.allocate(extents)`."""
    device = table.device
    empty = _empty_on_host if device.type == "cpu" else functools.partial(_empty, device=device)
    outputs = [(column.dtype, table.shape(column)) for column in table.columns]
    if table.keeps_plan:
        outputs.append((torch.int64, [(size, FIXED) for size in table.plan_shape]))
    return native.Outputs(empty, outputs)


class Collator:
    """Allocates and collates all columns in one call into C++."""

    def __init__(self, table: Table) -> None:
        self._table, self._size, self._levels = table, table.size, table.levels
        self._plan, self._keeps_plan = planner(table), table.keeps_plan
        fields, sources = list(map(_describe, table.columns)), [c.data for c in table.columns]
        offsets = table.size, table.selection, table.offsets, table.levels
        columns = native.Columns(
            fields, sources, allocator(table), offsets, Tensor.data_ptr, torch.get_num_threads
        )
        self._run = columns.collate
        # (address of int64 indices, count, wants_plan) -> (tensors, plan), for a table not padded.
        self.collate_at: Callable[[int, int, bool], tuple[list[Tensor], Plan]] = columns.collate_at

    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None
    ) -> tuple[list[Tensor], Plan]:
        if out is None and not self._table.slots:
            return self.collate_at(indices.data_ptr(), indices.numel(), True)
        plan = self._plan(indices)
        if not self._keeps_plan:
            return self._run(plan, out), plan
        self._table.require_room(plan)
        outputs = self._run(plan, out)
        plan.write(outputs[-1].data_ptr())
        return outputs, plan

    def collate_list(self, indices: list[Any]) -> tuple[list[Tensor], Plan] | None:
        """The same with no tensor in between, or None unless the list holds only plain ints."""
        offsets, selection = self._table.offsets, self._table.selection
        chosen = 0 if selection is None else selection.data_ptr()
        plan = native.Plan.of_list(indices, self._size, chosen, offsets.data_ptr(), self._levels)
        return None if plan is None else (self._run(plan, None), plan)


def _describe(column: Column) -> tuple[Any, ...]:
    data, convert = column.data, column.convert
    size, number, conversion = data.element_size(), 0, (-1, 0, 0)
    if column.shifts or convert is not None:
        number = _CONVERTED.index(torch.uint8 if data.dtype == torch.bool else data.dtype)
    if convert is not None:
        moments = (
            (0, 0)
            if convert.moments is None
            else (convert.moments.data_ptr(), convert.moments.nbytes)
        )
        conversion = _CONVERTED.index(convert.dtype), *moments
    sizes = column.width * size, column.stride * size, column.width * column.dtype.itemsize
    capacity = -1 if column.capacity is None else column.capacity
    return (
        int(column.kind),
        column.level,
        column.outer,
        *sizes,
        number,
        column.shifts,
        capacity,
        conversion,
    )
