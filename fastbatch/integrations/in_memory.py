"""Adds PyG's `InMemoryDataset` from its flat tensors, unless each graph has to be read."""

from __future__ import annotations

from typing import Any

from ..schema.builder import Builder
from ..schema.graph_support import graph_support, is_in_memory
from ..schema.nodes import Node
from ..sources import own_transforms
from ..sources.options import note_graph
from ..sources.pending import can_fuse, split, steps_of_value, with_steps
from ..sources.source import Input, Source
from ..stages.transforms import known


def _add(builder: Builder, given: Input) -> Node | None:
    data, name, rows, transform, _, _ = given
    given.expect(builder)
    own, options = known.steps_of(data.transform), builder.options
    steps = [*own, *steps_of_value(name, transform)]
    unwanted = own and not own_transforms.is_wanted(data, options)
    if unwanted or split(steps)[0] or not can_fuse(steps, options):
        return None
    bare = own_transforms.replaced(data, lambda transform: None)
    node = graph_support().add_flat(builder, name, bare, rows)
    if node and (options.exclude_keys or options.follow_batch) and not options.pyg_collation:
        graphs: Any = graph_support().detached(name, bare)
        note_graph(builder, graphs[0])
    return node and with_steps(builder, name, node, steps, "object")


SOURCE = Source(is_in_memory, _add)
