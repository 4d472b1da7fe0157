"""Columns of indices, which are shifted from graph to graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..kernels.table import Column
from ..schema import overflow
from ..schema.builder import Builder

# From a lane, an index that is out of range and that sample's count, to the rest of the error.
Outside = Callable[[int, int, int], str | None]


def shifted_by(
    builder: Builder,
    column: Column,
    offsets: Tensor,
    levels: Sequence[int],
    outside: Outside | None = None,
) -> Column:
    """Shift a column of integers. Keep them inside their graph, and from wrapping round."""
    column, dtype = column._replace(shifts=tuple(levels)), column.data.dtype
    for lane, level in enumerate(levels if outside or dtype != torch.int64 else ()):
        steps, (lows, highs) = builder.counts(level), overflow.extremes(column, offsets, lane)
        if outside and (wrong := (lows < 0) | (highs >= steps)).any():
            at = int(wrong.nonzero()[0])
            index = int(lows[at] if lows[at] < 0 else highs[at])
            if fault := outside(lane, index, int(steps[at])):
                raise ValueError(f"{column.name} of sample {at} points to {fault}")
        if dtype != torch.int64:
            lows, highs = (steps * 0, steps) if column.closed else (lows, highs)
            builder.limits.append(overflow.limit(column.name, dtype, level, steps, lows, highs))
    return column
