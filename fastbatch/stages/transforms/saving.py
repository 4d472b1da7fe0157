"""A file holds no code, so a store's transforms are applied before it is saved."""

from __future__ import annotations

import dataclasses

import torch

from ...base import backends
from ...kernels import cpu, reference
from ...kernels.draws import Draws
from ...kernels.table import Column
from ...schema import cutting, nodes
from ...schema.recipe import Packed
from ..stage import Request, Staged
from . import batched
from .applying import Transforms, steps_in, transforms_in
from .known import describe, is_random


def without_transforms(source: Packed) -> Packed:
    """Return the transforms' results, in the default memory format. Raise if they vary."""
    recipe, steps = source.recipe, steps_in(source.recipe)
    if not transforms_in(recipe.tree):
        return source
    tree = nodes.mapped(recipe.tree, _contiguous)
    source = cutting.smallest(
        Packed(source.table, recipe._replace(tree=tree)), range(source.table.size)
    )
    (table, recipe), _, random, per_sample, _ = Transforms().apply(Staged(source))
    if random:
        name = per_sample[0][0] if per_sample else describe(next(filter(is_random, steps)))
        raise ValueError(
            f"This store applies {name} to each batch, and a file cannot hold a transform. Pack "
            "the data without it and save that; then pass transform= to the loader of the file."
        )
    whole = table._replace(selection=None)

    def result(column: Column) -> Column:
        if column.augment is None:
            return column
        kind = backends.host_collator if table.data_device == cpu.HOST else reference.Collator
        alone = whole._replace(columns=(column,))
        rows = torch.arange(whole.size, device=cpu.HOST)
        outputs, plan = kind(batched.for_kernel(alone)).collate(rows)
        for step in batched.steps_of(alone):
            step(outputs, plan, Request(Draws(), whole.size))
        return Column(column.name, outputs[0])

    return Packed(table._replace(columns=tuple([*map(result, table.columns)])), recipe)


def _contiguous(node: nodes.Node) -> nodes.Node:
    return (
        dataclasses.replace(node, channels_last=False)
        if isinstance(node, nodes.TransformNode)
        else node
    )
