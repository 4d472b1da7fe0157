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

from ..order import Order
from ..table import Column, Plan, Table, allocator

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
    """Return positions `start` to `start + count` of `order`, as int64 `[count]`."""
    if not order.keys:
        return torch.arange(start, start + count, device=device)
    out = torch.empty(count, dtype=torch.int64, device=HOST)
    native.sample(*order, start, count, out.data_ptr())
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


class Collator:
    """Collates all columns in one call into C++."""

    def __init__(self, table: Table) -> None:
        self._plan = planner(table)
        self._allocate = allocator(table.columns)
        self._sources = [column.data for column in table.columns]
        self._run = native.Columns([_describe(column) for column in table.columns]).collate

    def collate(self, indices: Tensor) -> tuple[list[Tensor], Plan]:
        plan = self._plan(indices)
        outputs = self._allocate(plan.totals)
        self._run(plan, [tensor.data_ptr() for tensor in self._sources + outputs])
        return outputs, plan


def _describe(column: Column) -> tuple[Any, ...]:
    size = column.data.element_size()
    number = NUMBERS.index(column.data.dtype) if column.shifts else 0
    row_bytes, stride_bytes = column.width * size, column.stride * size
    kind = int(column.kind)
    return kind, column.level, column.outer, row_bytes, stride_bytes, number, column.shifts
