"""Some samples of a packed dataset, as a packed dataset of their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..base import addresses, backends, memory
from ..kernels import reference
from ..kernels.backend import Collator
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Column, Table
from .nodes import Role, referred
from .overflow import Limit
from .recipe import Packed, Recipe


def copied(packed: Packed, indices: Tensor, collator: Collator | None = None) -> Packed:
    """Return these samples, which keep nothing else alive. `indices` are in range, on the host.

    They are gathered by the backend of `collator`, the table's own, or else by one that compiles
    nothing.
    """
    table = packed.table
    samples = indices if table.selection is None else table.selection[indices]
    counts = table.offsets[samples + 1] - table.offsets[samples]
    offsets = torch.cat([counts.new_zeros(1, table.levels), counts.cumsum(0)])
    unchanged = [Column(c.name, c.data, c.level, c.dim) for c in table.columns if c.has_data]
    stored = table._replace(columns=tuple(unchanged), guard=None)
    if collator is None:
        stored = stored._replace(device=table.data_device)
        collator = (backends.host_collator if stored.device == HOST else reference.Collator)(stored)
    else:
        collator = collator.derived(stored)
    rows = iter(collator.collate(indices.contiguous())[0])
    columns = tuple([c._replace(data=next(rows)) if c.has_data else c for c in table.columns])
    on_host = stored.device != table.device
    return Packed(
        Table(columns, offsets, table.device, on_host=on_host), _recipe(packed.recipe, samples)
    )


def selected(packed: Packed, indices: Tensor) -> Packed:
    """Return these samples, in the same memory."""
    outer = packed.table.selection
    return packed._replace(
        table=packed.table._replace(selection=indices if outer is None else outer[indices])
    )


def schema_of(packed: Packed) -> Packed:
    """Return none of the samples, on the host. It reads no data."""

    def emptied(column: Column) -> Column:
        shape = [0 if d == column.dim else size for d, size in enumerate(column.data.shape)]
        return column._replace(data=torch.empty(shape, dtype=column.data.dtype, device=HOST))

    table = packed.table
    offsets, none = torch.zeros_like(table.offsets[:1]), table.offsets.new_empty(0)
    return Packed(
        Table(tuple([*map(emptied, table.columns)]), offsets, HOST), _recipe(packed.recipe, none)
    )


def outline_of(packed: Packed) -> Packed:
    """Return `schema_of` with the samples' offsets, which say how large any batch is."""
    table, (empty, recipe) = packed.table, schema_of(packed)
    counts = table.offsets.diff(dim=0)
    counts = counts if table.selection is None else counts[table.selection]
    offsets = torch.cat([empty.offsets, counts.cumsum(0)])
    return Packed(empty._replace(offsets=offsets), recipe)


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
    if not packed.planned:  # as windows, rows may overlap
        span = _narrowed(packed, low, high)
        each = sum(column.data[:1].nbytes for column in table.columns)
        if addresses.nbytes(c.data for c in span.table.columns) + indices.nbytes < each * len(
            indices
        ):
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
        return column._replace(
            data=data if ready else memory.copy_to(data, None, table.data_device)
        )

    columns = tuple([narrow(c) if c.has_data else c for c in table.columns])
    offsets = table.offsets[low : high + 1] - table.offsets[low]
    recipe = packed.recipe
    if recipe.per_sample or recipe.limits or recipe.stores:
        recipe = _recipe(recipe, torch.arange(low, high, device=HOST))
    return Packed(Table(columns, offsets, table.device, on_host=table.on_host), recipe)


def _recipe(recipe: Recipe, samples: Tensor) -> Recipe:
    objects = list(recipe.objects)
    positions = set(referred(recipe.tree, Role.VALUES, Role.NOTES))
    chosen: Sequence[int] = samples.tolist() if positions else ()
    for position in positions:
        objects[position] = list(map(objects[position].__getitem__, chosen))
    stores = tuple([selected(store, samples) for store in recipe.stores])
    return recipe._replace(objects=objects, limits=limits_of(recipe, samples), stores=stores)


def limits_of(recipe: Recipe, samples: Tensor) -> list[Limit]:
    return [
        limit._replace(lows=limit.lows.cpu()[samples], highs=limit.highs.cpu()[samples])
        for limit in recipe.limits
    ]
