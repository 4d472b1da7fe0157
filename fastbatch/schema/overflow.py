"""Shifted fields of a narrow integer type, which PyG lets wrap round silently.

Whether one overflows depends on the batch. A *limit* keeps each sample's least and greatest value,
and the batch size up to which no choice of samples can overflow; only larger batches are examined.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import cpu
from ..kernels.table import Column, Plan
from ..kernels.words import widened


class Limit(NamedTuple):
    name: str  # of the column
    dtype: torch.dtype
    level: int  # that shifts it
    lows: Tensor  # int64 [samples]; for a sample with no values, above its `highs`
    highs: Tensor
    safe: int  # a batch size


def extremes(column: Column, offsets: Tensor, lane: int) -> tuple[Tensor, Tensor]:
    """Each sample's least and greatest value under one of a host column's shifts."""
    flat = column.data.view(column.outer, column.data.shape[column.dim], column.width)
    part, place = divmod(lane, max(column.width, 1))
    values = flat if len(column.shifts) == 1 else flat[part : part + 1, :, place : place + 1]
    return cpu.extremes(values, offsets)


def of_column(column: Column, limits: list[Limit]) -> list[Limit]:
    """Those of a table's limits that have the column's name: one for each shift, as a rule."""
    return [limit for limit in limits if limit.name == column.name] if column.shifts else []


def joined(column: Column, offsets: Tensor, parts: list[list[Limit]]) -> list[Limit]:
    """The limits of a column that joins pieces, which had the limits `parts` for it."""
    dtype, lanes = column.dtype, len(column.shifts)
    if not lanes or dtype == torch.int64 or dtype.is_floating_point:
        return []
    if all(len(part) == lanes for part in parts):
        ends = [
            [torch.cat([getattr(limit, end).cpu() for limit in lane]) for end in ("lows", "highs")]
            for lane in zip(*parts, strict=True)
        ]
    else:  # a piece whose shifts are all zero has none, so the data must be read
        on_host = widened(column._replace(data=column.data.cpu()))
        ends = [list(extremes(on_host, offsets[:, column.level], lane)) for lane in range(lanes)]
    return [
        limit(column.name, dtype, level, offsets[:, level].diff(), *each)
        for level, each in zip(column.shifts, ends, strict=True)
    ]


def limit(
    name: str, dtype: torch.dtype, level: int, steps: Tensor, lows: Tensor, highs: Tensor
) -> Limit:
    """Describe a field whose samples span `lows` to `highs`, and shift later ones by `steps`."""
    info = torch.iinfo(dtype)
    rooms = info.max - max(int(highs.max()), 0), min(int(lows.min()), 0) - info.min
    moves = int(steps.max()), -int(steps.min())
    sizes = [room // move + 1 for room, move in zip(rooms, moves, strict=True) if move > 0]
    safe = min(sizes, default=2**63)
    return Limit(name, dtype, level, lows, highs, safe)


def safe_batch_size(limits: list[Limit]) -> int:
    return min(limit.safe for limit in limits)


def check(limits: list[Limit], plan: Plan) -> None:
    """Raise if a shifted value of this batch does not fit its type."""
    samples = torch.tensor(plan.samples(), device="cpu")
    for limit in limits:
        info = torch.iinfo(limit.dtype)
        steps = samples.new_tensor(plan.counts(limit.level))
        starts = steps.cumsum(0) - steps
        lows, highs = limit.lows.cpu()[samples], limit.highs.cpu()[samples]
        wrong = (lows <= highs) & ((lows + starts < info.min) | (highs + starts > info.max))
        if wrong.any():
            at = int(wrong.nonzero()[0])
            high = int(highs[at] + starts[at])
            value = high if high > info.max else int(lows[at] + starts[at])
            raise ValueError(
                f"{limit.name} of sample {int(samples[at])} is shifted to {value} at position "
                f"{at} of this batch, but {limit.dtype} holds {info.min} to {info.max}. Store "
                f"it as int64, or use batches of at most {limit.safe}."
            )
