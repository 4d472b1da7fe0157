"""What each sample costs of a batch's nodes, edges or tokens, and how much a batch may have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.arguments import as_indices
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order
from ..stages.padding.budget import Limit

_BITS = 5  # lengths that agree in so many leading bits count as equal: within 3% to 6%


class Budget(NamedTuple):
    costs: Tensor  # int64 [samples, limits]
    limits: list[int]
    padded: int = 0  # a bit for each limit at which a batch's samples cost as much as its costliest
    grouped: bool = False  # whether samples are sorted by their first cost, which is their length
    batch_size: int = MAX_SAMPLES  # that fits where every batch is padded to the longest of all

    @classmethod
    def of(cls, limits: Sequence[Limit], pad: bool, grouped: bool) -> Budget:
        costs = [limit.costs for limit in limits]
        costs[0] = _as_similar(costs[0]) if grouped else costs[0]
        padded = sum(limit.stacked << at for at, limit in enumerate(limits))
        size = min(limit.padded_batch_size for limit in limits) if pad else MAX_SAMPLES
        return cls(torch.stack(costs, 1), [limit.most for limit in limits], padded, grouped, size)

    def fitting(self, draws: int | None = None) -> int:
        """A batch size that never ends a batch before the limits do. `draws`: with replacement."""
        most = min(len(self.costs) if draws is None else draws, self.batch_size)
        for costs, limit in zip(self.costs.unbind(1), self.limits, strict=True):
            if draws is None:
                most = min(most, int((costs.sort().values.cumsum(0) <= limit).sum()))
            elif least := int(costs.min()):
                most = min(most, limit // least)
        return max(most, 1)

    def fill(self, costs: Tensor, batch_size: int) -> list[int]:
        """The bounds of the longest batches of samples that have these costs, in this order."""
        count = len(costs)
        return cpu.fill(Order(count), range(count), batch_size, costs, self.limits, self.padded)


def _as_similar(lengths: Tensor) -> Tensor:
    """Replace each length by the longest of those that are similar to it."""
    distinct, which = lengths.unique(return_inverse=True)
    bands = [(n.bit_length(), n >> max(n.bit_length() - _BITS, 0)) for n in distinct.tolist()]
    longest = dict(zip(bands, distinct.tolist(), strict=True))
    return as_indices([longest[band] for band in bands])[which]
