"""The sizes of all samples of all shards, from which budgets and padding are worked out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine import Engine
from ..padding.budget import Most, limits_of, require_room
from ..padding.layout import Layout, Pad
from ..padding.padder import Padder
from ..sampling.budgets import Budget
from ..schema import cutting, nodes
from ..schema.dense_size import DenseSize
from ..schema.joining import join
from ..schema.recipe import Packed


class Asked(NamedTuple):
    """The loader's arguments."""

    batch_size: int | None  # None under a budget: as many as fit
    max_nodes: Most
    max_edges: Most
    pad: Pad

    @property
    def budgeted(self) -> bool:
        return (self.max_nodes, self.max_edges) != (None, None)


def outline_of(engine: Engine) -> Packed:
    """Of one shard. Its keys come in one order, as those of a padded batch do."""
    engine.padders.require_shapes()
    if any(getattr(column.augment, "pick", None) for column in engine.table.columns):
        raise TypeError(
            "FixedPoints and SamplePoints change the graphs' sizes after they are loaded, so a "
            "ShardLoader cannot budget or pad them. Leave out max_nodes, max_edges and pad."
        )
    table, recipe = cutting.outline_of(engine.source)

    def unordered(node: nodes.Node) -> nodes.Node:
        ordered = isinstance(node, nodes.DictNode | nodes.GraphNode)
        return dataclasses.replace(node, orders=None) if ordered else node  # type: ignore[call-arg]

    return Packed(table, recipe._replace(tree=nodes.mapped(recipe.tree, unordered)))


class ShardSizes:
    """All shards as one table with no data, which takes 8 bytes a sample for each level."""

    def __init__(self, outlines: Sequence[Packed], asked: Asked) -> None:
        whole = join(outlines, has_data=False)
        self._model = cutting.schema_of(whole)
        tree = nodes.mapped(
            whole.recipe.tree, lambda n: n.value if isinstance(n, nodes.TransformNode) else n
        )
        self._whole = whole = Packed(whole.table, whole.recipe._replace(tree=tree))
        limits = limits_of(whole, asked.max_nodes, asked.max_edges, bool(asked.pad))
        self.budget = Budget.of(whole.table, limits, bool(asked.pad)) if limits else None
        size = asked.batch_size or (self.budget.fitting() if self.budget else 1)
        require_room(
            DenseSize.of(whole), size if asked.pad else min(size, whole.table.size), limits
        )
        self.batch_size, self._shapes = size, None
        if asked.pad:  # with no budget, a rank may repeat a sample in its last batch
            self._shapes = self._layout.shapes(size, limits, not limits, asked.pad)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    def checked(self, engine: Engine, samples: Tensor | slice) -> Engine:
        """Return the engine to collate these of all samples by. Raise if their sizes have changed.

        Which levels are equal depends on the samples, so padding needs a shard in those of all.
        """
        source = engine.readable()
        if not source.planned and not self._whole.planned:
            return engine
        own = join([self._model, cutting.smallest(source, range(source.table.size))])
        own = own._replace(table=own.table._replace(device=engine.device))
        offsets = self._whole.table.offsets
        if not torch.equal(
            own.table.offsets.diff(dim=0), offsets[1:][samples] - offsets[:-1][samples]
        ):
            raise ValueError(
                "its samples have other sizes than when the loader was made. Under max_nodes, "
                "max_edges or pad, a shard must be the same each time that it is loaded."
            )
        return engine if self._shapes is None else Engine(own, engine.asked)

    def padder(self, engine: Engine) -> Padder | None:
        """For a result of `checked`, or for samples that were cut from such."""
        if self._shapes is None:
            return None
        require_room(engine.table.guard, self._shapes[0], ())
        engine.padders.layout = self._layout.of_part(engine.packed)
        return engine.padders.of(*self._shapes)

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self._whole)
