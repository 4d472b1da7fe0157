"""The sizes of all samples of all shards, from which budgets and padding are worked out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import pickling
from ..formats.upgrades import Saved
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES
from ..schema import cutting, nodes
from ..schema.joining import join
from ..schema.recipe import Packed
from ..stages.padding.budget import Sizes
from ..stages.padding.layout import Layout
from ..store.engine import Engine
from .fitting import Fit, fitted, require_known_sizes


def outline_of(engine: Engine, asked: Sizes) -> Packed:
    """Of one shard. Its keys come in one order, as those of a padded batch do."""
    require_known_sizes(engine, asked)
    picks = any(getattr(column.augment, "pick", None) for column in engine.table.columns)
    if picks and (asked.pad or asked.limit_graphs):
        raise TypeError(
            "FixedPoints and SamplePoints change the graphs' sizes after they are loaded, so a "
            "ShardLoader cannot budget or pad them. Leave out max_nodes, max_edges and pad."
        )
    table, recipe = cutting.outline_of(engine.source)

    def unordered(node: nodes.Node) -> nodes.Node:
        ordered = isinstance(node, nodes.DictNode | nodes.GraphNode)
        return dataclasses.replace(node, orders=None) if ordered else node  # type: ignore[call-arg]

    return Packed(table, recipe._replace(tree=nodes.mapped(recipe.tree, unordered)))


class ShardSizes(NamedTuple):
    """All shards as one table with no data, which takes 8 bytes a sample for each level."""

    schema: Packed
    offsets: Tensor

    @classmethod
    def of(cls, outlines: Sequence[Packed]) -> ShardSizes:
        whole = join(outlines, has_data=False)
        return cls(cutting.schema_of(whole), whole.table.offsets)

    def pickled(self) -> Saved:
        return {"schema": pickling.state_of(self.schema), "offsets": self.offsets}

    @classmethod
    def unpickled(cls, saved: Saved) -> ShardSizes:
        return cls(pickling.from_state(saved["schema"], HOST), saved["offsets"].cpu())

    @property
    def whole(self) -> Packed:
        """With no transforms, which leave these sizes as they are."""
        table, recipe = self.schema
        tree = nodes.mapped(
            recipe.tree, lambda n: n.value if isinstance(n, nodes.TransformNode) else n
        )
        return Packed(table._replace(offsets=self.offsets), recipe._replace(tree=tree))

    def fitted(self, asked: Sizes, batch_size: int, draws: int | None) -> Fit:
        """A `batch_size` of MAX_SAMPLES is as many as fit."""
        size, whole = None if batch_size == MAX_SAMPLES and asked.limit else batch_size, self.whole
        # A rank that is dealt samples, and not batches, may repeat one in its last batch.
        repeats = not (asked.limit or asked.group_by_length)
        return fitted(whole, lambda: Layout(whole), asked, size, draws, repeats)

    def checked(self, engine: Engine, samples: Tensor | slice, pads: bool) -> Engine:
        """Return the engine to collate these of all samples by. Raise if their sizes have changed.

        Which levels are equal depends on the samples, so padding needs a shard in those of all.
        """
        source = engine.readable()
        if not source.planned and not self.schema.planned:
            return engine
        own = join([self.schema, cutting.smallest(source, range(source.table.size))])
        own = own._replace(table=own.table._replace(device=engine.device))
        counts = self.offsets[1:][samples] - self.offsets[:-1][samples]
        if not torch.equal(own.table.offsets.diff(dim=0), counts):
            raise ValueError(
                "its samples have other sizes than when the loader was made. Under a budget, "
                "group_by_length or pad, a shard must be the same each time that it is loaded."
            )
        return Engine(own, engine.asked) if pads else engine
