"""What a padded batch is made of, and the way back from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import reference
from ..kernels.table import Plan
from ..schema import nodes
from ..schema.batches import FlatSequences, LeftSequences, Sequences
from ..schema.containers import is_record, items_of, list_like, with_items
from ..schema.graph_support import graph_support, is_graph
from ..schema.nodes import Assemble, Node
from ..schema.origin import Origin
from ..schema.recipe import Context, compile_node
from .layout import Layout


class Padded(NamedTuple):
    """A padded batch that is not itself a graph."""

    data: Any  # the usual batch, with one row for each slot
    mask: Tensor  # bool [slots]: which rows are samples


class Padding(NamedTuple):
    """All that a padded batch is assembled by."""

    layout: Layout
    origin: Origin
    shapes: list[tuple[int, ...]]

    def assembler(self, tree: Node) -> Assemble:
        """Return the function from a padded table's outputs to its batch."""
        data, mask = compile_node(self.node(tree), self.origin.context), self.layout.mask
        if mask is None:
            return data
        return lambda outputs, plan: Padded(data(outputs, plan), outputs[mask])

    def node(self, node: Node) -> Node:
        """The node of a value with its padding."""
        if isinstance(
            node, nodes.IndexNode
        ):  # its sizes and order would be the first batch's for ever
            return self.node(node.value)
        if isinstance(node, nodes.ObjectsNode):
            return nodes.CallNode(padded_objects(node, self.origin.context))
        if isinstance(node, nodes.GraphNode):
            return nodes.CallNode(self._graph(node))
        if isinstance(node, nodes.ListNode):
            return dataclasses.replace(node, items=tuple(map(self.node, node.items)))
        if isinstance(node, nodes.DictNode):
            return dataclasses.replace(node, items=tuple(map(self.node, node.items)), orders=None)
        if isinstance(
            node, nodes.ColumnNode | nodes.SequencesNode | nodes.CountsNode | nodes.NoneNode
        ):
            return node
        raise nodes.unknown(node)

    def _graph(self, node: nodes.GraphNode) -> Assemble:
        objects, parts = self.origin.context.objects, {}
        for key, part in node.parts_by_key(objects).items():
            masks = self.layout.masks[id(part)]
            items = {name: self.node(item) for name, item in part.values.children(objects).items()}
            items |= {name: nodes.ColumnNode(column) for name, column in masks.items()}
            if part.counted:
                if "node_mask" not in masks:
                    raise TypeError("These graphs cannot be padded: their nodes cannot be counted.")
                items["num_nodes"] = _constant(self.shapes[masks["node_mask"]][0])
            parts[key] = {
                name: compile_node(item, self.origin.context) for name, item in items.items()
            }
        number = list(map(id, self.origin.graphs)).index(id(node))
        return graph_support().padded_assembler(parts, self.origin, number, self.shapes)


def _constant(value: int) -> Node:
    return nodes.CallNode(lambda outputs, plan: value)


def padded_objects(node: nodes.ObjectsNode, context: Context) -> Assemble:
    """Padding is an empty string among strings, and None among other objects."""
    real, values = compile_node(node, context), context.objects[node.values]
    first = values[0] if len(values) else None
    blank = first[:0] if isinstance(first, str | bytes) else None

    def objects(outputs: list[Tensor], plan: Plan) -> object:
        items = real(outputs, plan)
        return items + type(items)([blank] * (plan.slots - len(items)))

    return objects


def unpad(batch: Any) -> Any:
    """Return the batch of the same samples without padding, in new tensors. It waits for the GPU.

    The batch may have been cloned, moved or refilled.

    >>> batch = next(iter(fastbatch.Loader(torch.tensor([5, 6]), 3, pad=True)))
    >>> batch
    Padded(data=tensor([5, 6, 0]), mask=tensor([ True,  True, False]))
    >>> fastbatch.unpad(batch)
    tensor([5, 6])
    """
    if isinstance(batch, Padded):
        if not (batch.mask.long().diff() > 0).any():
            return _cut(batch.data, int(batch.mask.sum()))
        raise IndexError("This batch has a gap: one of its indices was out of range.")
    if is_graph(batch):
        return graph_support().unpad(batch)
    raise TypeError(f"unpad takes a batch of a Loader with pad=True, not a {type(batch).__name__}.")


def _cut(value: Any, count: int) -> Any:
    if isinstance(value, Tensor):
        return reference.first_rows(value, 0, count)
    if is_graph(value):
        return unpad(value)
    if isinstance(value, Sequences):
        longest = int(value.lengths.max())
        first = value.padded.shape[1] - longest if isinstance(value, LeftSequences) else 0
        rows = reference.first_rows(value.padded[:count, first:], 1, longest)
        return type(value)(rows, _cut(value.lengths, count))
    if isinstance(value, FlatSequences):
        return FlatSequences(
            _cut(value.values, int(value.cu_seqlens[count])), _cut(value.cu_seqlens, count + 1)
        )
    if isinstance(value, Mapping) or is_record(value):
        return with_items(value, {key: _cut(item, count) for key, item in items_of(value).items()})
    if value is None:
        return None
    if value and isinstance(value[0], str | bytes):
        return value[:count]
    parts = [_cut(item, count) for item in value]
    if isinstance(value, list):
        return list_like(value, parts)
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
