"""Launchers of the C++ kernels.

Addresses are read anew for every call: `share_memory_`, which sending a tensor to another process
implies, moves a storage under all its tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import _fastbatch_cpu as native
import torch
from torch import Tensor

from ..order import ROUNDS, Order
from ..table import DENSE, Column, Kind, Plan, Table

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
HOST = torch.device("cpu")


def sample(order: Order, start: int, count: int, device: torch.device = HOST) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""
    out = torch.empty(count, dtype=torch.int64, device=HOST)
    network = order.n, order.low_bits, order.radix, order.keys or (0,) * ROUNDS
    native.sample(*network, order.step, *order.holders(HOST), start, count, out.data_ptr())
    return out.to(device)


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

    def plan(indices: Tensor) -> Any:
        chosen = 0 if selection is None else selection.data_ptr()
        count = indices.numel()
        return native.Plan(indices.data_ptr(), count, size, chosen, offsets.data_ptr(), levels)

    return plan


def allocator(table: Table) -> Any:
    """Return what makes a batch's uninitialized tensors: `.allocate(plan.totals)`."""
    # What torch's own compiled code allocates with: half the time, for no parsing or dispatch.
    quick = getattr(getattr(torch._C._dynamo, "guards", None), "_empty_strided_cpu", None)
    device = table.device

    def empty(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    outputs = [
        (c.data.dtype, (0,), 0, DENSE, 1)
        if c.kind == Kind.PTR
        else (c.data.dtype, tuple(c.data.shape), c.dim, c.level, 0)
        for c in table.columns
    ]
    return native.Outputs(quick if quick and device.type == "cpu" else empty, outputs)


class Collator:
    """Allocates and collates all columns in one call into C++."""

    def __init__(self, table: Table) -> None:
        self._table, self._size, self._levels = table, table.size, table.levels
        self._plan = planner(table)
        fields, sources = list(map(_describe, table.columns)), [c.data for c in table.columns]
        self._run = native.Columns(fields, sources, allocator(table), Tensor.data_ptr).collate

    def collate(self, indices: Tensor) -> tuple[list[Tensor], Plan]:
        plan = self._plan(indices)
        return self._run(plan), plan

    def collate_list(self, indices: list[Any]) -> tuple[list[Tensor], Plan] | None:
        """The same with no tensor in between, or None unless the list holds only plain ints."""
        offsets, selection = self._table.offsets, self._table.selection
        chosen = 0 if selection is None else selection.data_ptr()
        plan = native.Plan.of_list(indices, self._size, chosen, offsets.data_ptr(), self._levels)
        return None if plan is None else (self._run(plan), plan)


def _describe(column: Column) -> tuple[Any, ...]:
    size = column.data.element_size()
    number = NUMBERS.index(column.data.dtype) if column.shifts else 0
    row_bytes, stride_bytes = column.width * size, column.stride * size
    kind = int(column.kind)
    return kind, column.level, column.outer, row_bytes, stride_bytes, number, column.shifts
