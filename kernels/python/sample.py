"""The shuffle, and the cutting of an order into batches within budgets."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from ..hashes import permuted
from .memory import at

# An `Order` up to its `step`, and then the address and the length of its tickets.
Fields: TypeAlias = tuple[int, int, int, tuple[int, ...], int, int, int]
_BLOCK = 2**16  # positions at a time, which bounds the temporaries


def sample(order: Fields, start: int, count: int, out: int) -> None:
    for done in range(0, count, _BLOCK):
        size = min(_BLOCK, count - done)
        at(out + 8 * done, size).copy_(_samples(order, start + done * order[4], size))


def _samples(order: Fields, start: int, count: int) -> Tensor:
    values, (tickets, holders) = permuted(*order[:5], start, count), order[5:]
    return torch.searchsorted(at(tickets, holders), values, right=True) - 1 if tickets else values


def fill(
    order: Fields,
    start: int,
    end: int,
    batch_size: int,
    costs: int,
    budgets: list[int],
    padded: int,
) -> list[int]:
    bounds, kinds, taken = [], len(budgets), batch_size
    stacked = [padded >> k & 1 for k in range(kinds)]
    used = [0] * kinds  # by the batch, or if it is padded, by each of its samples
    for first in range(start, end, _BLOCK):
        samples = _samples(order, first, min(_BLOCK, end - first))
        known = int(samples.max()) + 1
        each = at(costs, known * kinds).view(known, kinds)[samples].tolist()
        for position, cost in enumerate(each, first):
            parts, taken = zip(used, cost, stacked, strict=True), taken + 1
            used = [max(a, b) if most else a + b for a, b, most in parts]
            totals = [n * taken if most else n for n, most in zip(used, stacked, strict=True)]
            if taken > batch_size or any(map(int.__gt__, totals, budgets)):
                bounds.append(position)
                used, taken = cost, 1
    return [*bounds, end]
