"""Some samples of a packed dataset, as a packed dataset of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..kernels import reference
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Column, Table
from .nodes import Role, referred
from .recipe import Recipe


class Packed(NamedTuple):
    """A store's contents, without its kernels."""

    table: Table
    recipe: Recipe

    @property
    def planned(self) -> bool:
        """Whether a batch needs a plan: to size its tensors, or to pick its Python objects."""
        return self.recipe.per_sample or self.table.levels > 0


def copied(packed: Packed, indices: Tensor) -> Packed:
    """Return these samples, which keep nothing else alive. `indices` are in range, on the host."""
    table = packed.table
    samples = indices if table.selection is None else table.selection[indices]
    sources = table.offsets[samples]
    counts = table.offsets[samples + 1] - sources
    offsets = torch.cat([counts.new_zeros(1, table.levels), counts.cumsum(0)])

    def gather(column: Column) -> Column:
        rows, level = samples, column.level
        if level != DENSE:
            rows = reference.spans(sources[:, level], counts[:, level], int(offsets[-1, level]))
        return column._replace(
            data=reference.select(column.data, column.dim, rows.to(table.device))
        )

    columns = tuple(gather(c) if c.has_data else c for c in table.columns)
    return Packed(Table(columns, offsets, table.device), _recipe(packed.recipe, samples))


def smallest(packed: Packed, indices: Tensor | range) -> Packed:
    """Return these samples in the fewest bytes, as views where that can be. A range has step 1."""
    table = packed.table
    if table.selection is not None:
        where = slice(indices.start, indices.stop) if isinstance(indices, range) else indices
        indices = table.selection[where]
        packed = packed._replace(table=table._replace(selection=None))
    if isinstance(indices, range):
        return _narrowed(packed, indices.start, indices.stop)
    if not len(indices):
        return copied(packed, indices)
    low, high = int(indices.min()), int(indices.max()) + 1
    if bool((indices.diff() == 1).all()):
        return _narrowed(packed, low, high)
    if not table.levels and not packed.recipe.per_sample:  # as windows, rows may overlap
        span = _narrowed(packed, low, high)
        each = sum(column.data[:1].nbytes for column in table.columns)
        if memory.nbytes(c.data for c in span.table.columns) + indices.nbytes < each * len(indices):
            return span._replace(table=span.table._replace(selection=indices - low))
    return copied(packed, indices)


def _narrowed(packed: Packed, low: int, high: int) -> Packed:
    table = packed.table
    if (low, high) == (0, table.size):
        return packed
    starts, ends = table.offsets[low].tolist(), table.offsets[high].tolist()

    def narrow(column: Column) -> Column:
        if column.level == DENSE:
            return column._replace(data=column.data[low:high])
        start, end = starts[column.level], ends[column.level]
        data = column.data.narrow(column.dim, start, end - start)
        ready = data.is_contiguous()
        return column._replace(data=data if ready else memory.copy_to(data, None, table.device))

    columns = tuple(narrow(c) if c.has_data else c for c in table.columns)
    offsets = table.offsets[low : high + 1] - table.offsets[low]
    recipe = packed.recipe
    if recipe.per_sample or recipe.limits:
        recipe = _recipe(recipe, torch.arange(low, high, device=HOST))
    return Packed(Table(columns, offsets, table.device), recipe)


def _recipe(recipe: Recipe, samples: Tensor) -> Recipe:
    objects = list(recipe.objects)
    positions = set(referred(recipe.tree, Role.VALUES, Role.NOTES))
    chosen: Sequence[int] = samples.tolist() if positions else ()
    for position in positions:
        objects[position] = list(map(objects[position].__getitem__, chosen))
    limits = [
        {**limit, "lows": limit["lows"].cpu()[samples], "highs": limit["highs"].cpu()[samples]}
        for limit in recipe.limits
    ]
    return recipe._replace(objects=objects, limits=limits)
