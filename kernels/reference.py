"""Both kernels in plain torch: the twin that the others are tested against, for any device."""

from __future__ import annotations

import torch
from torch import Tensor

from .order import Order
from .table import DENSE, Column, Kind, Table

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOW_32 = 2**32 - 1


def sample(order: Order, start: int, count: int, device: torch.device) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""
    # On the host: a device would be waited for at each step of the walk.
    values = (start + torch.arange(count, device="cpu") * order.step) % max(order.n, 1)
    walking = torch.arange(count if order.keys else 0, device="cpu")
    while len(walking):
        values[walking] = moved = _feistel(order, values[walking])
        walking = walking[moved >= order.n]
    if order.tickets is not None:
        values = torch.searchsorted(order.tickets[values.device], values, right=True) - 1
    return values.to(device)


def _feistel(order: Order, values: Tensor) -> Tensor:
    mask = 2**order.low_bits - 1
    low, high = values & mask, values >> order.low_bits
    for even, odd in zip(order.keys[::2], order.keys[1::2], strict=True):
        low = (low + _mix(high ^ even)) & mask
        high = (high + (_mix(low ^ odd) * order.radix >> 32)) % order.radix
    return high << order.low_bits | low


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _LOW_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _LOW_32
    return x ^ x >> 16


def resolve(indices: Tensor, size: int) -> Tensor:
    """Return a copy of `indices` with the negative ones counted from `size`, all in range."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        index = int(indices[outside][0])
        raise IndexError(f"Index {index} is out of range for {size} samples.")
    return torch.where(indices < 0, indices + size, indices)


def as_words(data: Tensor) -> Tensor:
    """View `data` as integers of its size: torch cannot index or copy every dtype as itself."""
    return data.view(_WORDS.get(data.element_size(), data.dtype))


def select(data: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`index_select` for every dtype."""
    out = data.new_empty((*data.shape[:dim], len(rows), *data.shape[dim + 1 :]))
    torch.index_select(as_words(data), dim, rows, out=as_words(out))
    return out


def spans(sources: Tensor, counts: Tensor, total: int) -> Tensor:
    """Join `range(source, source + count)` of every pair, as int64 `[total]`."""
    moves = sources - (counts.cumsum(0) - counts)
    rows = moves.repeat_interleave(counts, output_size=total)
    return rows.add_(torch.arange(total, device=rows.device))


class Plan:
    """Where each sample of a batch comes from and goes to, on every level."""

    def __init__(self, table: Table, indices: Tensor) -> None:
        rows = resolve(indices, table.size)
        self.rows = rows if table.selection is None else table.selection[rows]
        self.sources = table.offsets[self.rows].T
        self.sizes = table.offsets[self.rows + 1].T - self.sources
        self.totals = [*self.sizes.sum(1).tolist(), len(rows)]

    def samples(self) -> list[int]:
        return self.rows.tolist()

    def counts(self, level: int) -> list[int]:
        return self.sizes[level].tolist()


class Collator:
    """Collates with a few vectorized torch calls a column."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def collate(self, indices: Tensor) -> tuple[list[Tensor], Plan]:
        plan = Plan(self._table, indices)
        device, levels = self._table.device, self._table.levels
        upload = torch.cat([plan.rows[None], plan.sources, plan.sizes]).to(device)
        rows, sources, counts = upload[0], upload[1 : 1 + levels], upload[1 + levels :]
        outputs = [
            select(column.data, 0, rows)
            if column.level == DENSE
            else _ragged(column, sources, counts, plan.totals[column.level])
            for column in self._table.columns
        ]
        return outputs, plan


def _ragged(column: Column, sources: Tensor, counts: Tensor, total: int) -> Tensor:
    own = counts[column.level]
    if column.kind == Kind.PTR:
        return torch.cat([own.new_zeros(1), own.cumsum(0)])
    if column.kind == Kind.BATCH:
        return torch.repeat_interleave(own, output_size=total)
    out = select(column.data, column.dim, spans(sources[column.level], own, total))
    if column.shifts and out.numel():
        steps = counts[list(column.shifts)]
        starts = steps.cumsum(1) - steps
        shifts = starts.repeat_interleave(own, dim=1, output_size=total).to(out.dtype)
        if out.is_floating_point():
            # PyG adds nothing where all shifts are 0, which keeps -0.0; adding -0.0 does too.
            shifts = torch.where(starts[:, -1:] != 0, shifts, -0.0)
        if len(column.shifts) > 1:
            shifts = shifts.view(column.outer, column.width, total).transpose(1, 2)
        else:
            shifts = shifts.view(1, total, 1)
        out.view(column.outer, total, column.width).add_(shifts)
    return out
