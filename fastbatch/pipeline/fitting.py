"""A loader's arguments and its samples' sizes -> the budget of its epochs, and its stages."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..base.arguments import integer
from ..epochs.budget import Budget
from ..kernels.order import MAX_SAMPLES
from ..schema.dense_size import DenseSize
from ..schema.recipe import Packed
from ..stages.padding.budget import Sizes, limits_of, require_room
from ..stages.padding.layout import Layout
from ..stages.padding.padder import Padder
from ..stages.stage import Stage
from ..store.engine import Engine


class Fit(NamedTuple):
    batch_size: int
    budget: Budget | None = None
    stages: tuple[Stage, ...] = ()


def checked_size(batch_size: object, drop_last: bool, sizes: Sizes) -> int | None:
    """Return the batch size, or None for as many samples as the budget allows."""
    if sizes.limit and drop_last:
        raise ValueError("Under a budget every sample comes once, so drop_last does not apply.")
    if sizes.limit and batch_size is None:
        return None
    return integer("batch_size", batch_size, 1, MAX_SAMPLES)


def require_known_sizes(engine: Engine, sizes: Sizes) -> None:
    """Raise unless its table tells what these arguments need. No transform acts on sequences."""
    by_length = sizes.group_by_length or sizes.max_tokens is not None
    if sizes.pad or sizes.limit_graphs or (by_length and engine.stores):
        engine.staged.require_fixed_shapes()


def fitted(
    packed: Packed,
    layout: Callable[[], Layout],
    sizes: Sizes,
    batch_size: int | None,
    draws: int | None,
    repeats: bool,
) -> Fit:
    """Raise now what the largest batch would.

    An epoch has so many `draws`, if they are weighted. `repeats` says whether a batch may hold a
    sample twice even so.
    """
    limits, budget = limits_of(packed, sizes), None
    if limits:
        budget = Budget.of(limits, bool(sizes.pad), sizes.group_by_length)
        batch_size = batch_size or budget.fitting(draws)
    assert batch_size is not None
    if sizes.pad or not sizes.group_by_length:  # or else the longest samples may come alone
        full = sizes.pad or draws is not None
        guard = packed.table.guard or DenseSize.of(packed)
        require_room(guard, batch_size if full else min(batch_size, packed.table.size), limits)
    if not sizes.pad:
        return Fit(batch_size, budget)
    shapes = (own := layout()).shapes(batch_size, limits, repeats or draws is not None, sizes.pad)
    return Fit(batch_size, budget, (Padder.of(own, *shapes),))
