"""Budgets that waste little."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..base.arguments import integer
from ..epochs.cuts import trials
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, shuffled
from ..stages.padding.budget import counts_of, measures_of
from ..store.api import pack
from ..store.store import engine_of

_ROUNDING = 8  # rows; matrix units like multiples of it


def suggest_budget(store: object, mean_batch_size: int) -> dict[str, Any]:
    """Return `batch_size`, `max_nodes` and `max_edges` for a shuffled `Loader`, padded or not.

    They are about the least with which an epoch has `len(store) / mean_batch_size` batches,
    rounded, so that its last batch is nearly full too. For `HeteroData` they are dicts by type.

    >>> fastbatch.suggest_budget([Data(num_nodes=10)] * 100, 20)
    {'batch_size': 20, 'max_nodes': 208, 'max_edges': None}
    """
    packed = engine_of(pack(store)).packed
    n, measures = packed.table.size, measures_of(packed)
    if not measures or not n:
        raise ValueError("A budget is for graphs with nodes or edges, and this dataset has none.")
    if any(m.stacked for m in measures):
        raise ValueError("Dense batches need no budget to be padded. Pass batch_size and pad=True.")
    batches = max(round(n / integer("mean_batch_size", mean_batch_size, 1, MAX_SAMPLES)), 1)
    costs = torch.stack([counts_of(packed.table, m.level) for m in measures], 1)
    mean, sizes = n / batches, costs.double()
    spread = float((sizes.std(0, correction=0) / sizes.mean(0)).nan_to_num().max())
    # Two deviations above the mean, it seldom ends a batch before the budget does.
    batch_size = min(math.ceil(mean + 2 * spread * math.sqrt(mean)), n)
    needs = list(
        zip((sizes.sum(0) / batches).tolist(), costs.amax(0).tolist(), measures, strict=True)
    )

    def capacities(slack: float) -> list[int]:
        rows = (
            max(math.ceil(even * (1 + slack)), largest) + m.reserve for even, largest, m in needs
        )
        return [-(-count // _ROUNDING) * _ROUNDING for count in rows]

    def suffices(slack: float) -> bool:
        budgets = [rows - m.reserve for rows, m in zip(capacities(slack), measures, strict=True)]
        orders = (shuffled(n, 0, epoch) for epoch in trials(n))
        return all(
            len(cpu.fill(o, range(n), batch_size, costs, budgets)) <= batches + 1 for o in orders
        )

    low, high = 0.0, 0.0
    while not suffices(high):
        low, high = high, max(2 * high, 0.01)
    while high - low > 0.001 * (1 + high):
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    found: dict[str, dict[Any, int]] = {"nodes": {}, "edges": {}}
    for rows, m in zip(capacities(high), measures, strict=True):
        found[m.unit][m.type] = max(rows, found[m.unit].get(m.type, 0))
    budgets = {f"max_{unit}": by_type.get(None, by_type or None) for unit, by_type in found.items()}
    return {"batch_size": batch_size, **budgets}
