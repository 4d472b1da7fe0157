"""Indices -> a plan, in plain torch. This is the one bounds check: the kernels trust a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..table import NO_SAMPLE, plan_words
from .memory import at

T = TypeVar("T")


def resolve(indices: Tensor, size: int) -> Tensor:
    """Return a copy of `indices` with the negative ones counted from `size`, all in range."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        index = int(indices[outside][0])
        raise IndexError(f"Index {index} is out of range for {size} samples.")
    return torch.where(indices < 0, indices + size, indices)


class Planner(NamedTuple):
    """Makes the plans of a `Table` that has these fields."""

    size: int
    selection: Tensor | None
    offsets: Tensor
    levels: int
    slots: int

    def __call__(self, indices: Tensor) -> Plan:
        return Plan(self, indices)

    def at(self, address: int, count: int) -> Plan:
        return Plan(self, at(address, count))

    def of_list(self, indices: list[int]) -> None:
        """Python has no quicker way than through a tensor."""


class Plan:
    """Where each sample of a batch comes from and goes to, on every level."""

    def __init__(self, table: Planner, indices: Tensor) -> None:
        rows, self._indices = resolve(indices, table.size), indices.clone()
        self.rows = rows if table.selection is None else table.selection[rows]
        self.sources = table.offsets[self.rows].T
        self.sizes = table.offsets[self.rows + 1].T - self.sources
        self.slots = max(table.slots, len(rows))
        self.totals = [*self.sizes.sum(1).tolist(), self.slots]
        self.words = plan_words(table.levels, self.slots)

    def samples(self) -> list[int]:
        return self.rows.tolist()

    def take(self, values: Sequence[T]) -> list[T]:
        return [values[i] for i in self.samples()]

    def counts(self, level: int) -> list[int]:
        return self.sizes[level].tolist() + [0] * (self.slots - len(self.rows))

    def longest(self) -> list[int]:
        """The most rows that one sample has on each level."""
        return [max([0, *sizes]) for sizes in self.sizes.tolist()]

    def lines(self) -> Tensor:
        """As kernels/cpu/kernels.h lays it out."""
        indices, real, slots = self._indices, len(self._indices), self.slots
        words = indices.new_zeros(2 + 3 * len(self.sizes), slots + 1)
        words[0, :real], words[0, slots] = indices, real
        words[1, :real], words[1, real:] = self.rows, NO_SAMPLE
        if not slots:
            return words
        words[2::3, 1 : real + 1], words[3::3, :real] = self.sizes, self.sources
        words[2::3] = starts = words[2::3].cumsum(1)
        totals, steps = starts[:, -1:], torch.arange(slots + 1, device=indices.device)
        bits = [(max(total, 0) // slots).bit_length() for total in self.totals[:-1]]
        rows = torch.minimum(steps << indices.new_tensor(bits)[:, None], totals - 1)
        words[4::3] = (torch.searchsorted(starts, rows, right=True) - 1).clamp(0, slots - 1)
        return words

    def write(self, address: int) -> None:
        at(address, self.words).copy_(self.lines().view(-1))
