"""What a padded batch is made of."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels.table import Plan, Table
from ...schema import nodes
from ...schema.graph_support import graph_support
from ...schema.nodes import Assemble, Node
from ...schema.origin import Origin
from ...schema.recipe import Packed, compile_node
from . import dicts
from .layout import Layout


class Padded(NamedTuple):
    """A padded batch that is not itself a graph."""

    data: Any  # the usual batch, with one row for each slot: unused ones repeat the samples
    mask: Tensor  # bool [slots]: which rows are samples


class Padding(NamedTuple):
    """All that a padded batch is assembled by."""

    layout: Layout
    origin: Origin
    packed: Packed  # with no padding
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
            return nodes.CallNode(padded_objects(node, self.packed.table, self.origin))
        if isinstance(node, nodes.AnyGraph):
            return nodes.CallNode(self._graph(node))
        if isinstance(node, nodes.ListNode):
            return dataclasses.replace(node, items=tuple([*map(self.node, node.items)]))
        if isinstance(node, nodes.DictNode):
            return dataclasses.replace(
                node, items=tuple([*map(self.node, node.items)]), orders=None
            )
        tensors = nodes.ColumnNode, nodes.SequencesNode, nodes.ChoicesNode
        if isinstance(node, (*tensors, nodes.CountsNode, nodes.NoneNode)):
            return node
        raise nodes.unknown(node)

    def _graph(self, node: nodes.AnyGraph) -> Assemble:
        objects, parts = self.origin.context.objects, {}
        number = list(map(id, self.origin.graphs)).index(id(node))
        for key, part in node.parts_by_key(objects).items():
            masks = self.layout.masks[number, key]
            items = {name: self.node(item) for name, item in part.values.children(objects).items()}
            items |= {name: nodes.ColumnNode(column) for name, column in masks.items()}
            if part.counted:
                if "node_mask" not in masks:
                    raise TypeError("These graphs cannot be padded: their nodes cannot be counted.")
                items["num_nodes"] = _constant(self.shapes[masks["node_mask"]][0])
            parts[key] = {
                name: compile_node(item, self.origin.context) for name, item in items.items()
            }
        support: Any = dicts if getattr(node, "type", None) is None else graph_support()
        return support.padded_assembler(parts, self.origin, number, self.shapes)


def _constant(value: int) -> Node:
    return nodes.CallNode(lambda outputs, plan: value)


class _Repeated(NamedTuple):
    """As much of a `Plan` as picks objects."""

    samples: list[int]
    slots: int

    def take(self, values: Sequence[object]) -> list[object]:
        return [values[i] for i in itertools.islice(itertools.cycle(self.samples), self.slots)]


def padded_objects(node: nodes.ObjectsNode, table: Table, origin: Origin) -> Assemble:
    """Padding repeats the batch's objects, or if it has none that of the table's first sample.

    A dummy graph has an empty string among strings, and None among other objects.
    """
    real, values = compile_node(node, origin.context), origin.context.objects[node.values]
    first = None
    if table.size and node not in origin.objects_of_graphs:
        first = 0 if table.selection is None else int(table.selection[0])
    like = values[0] if len(values) else None
    blank = like[:0] if isinstance(like, str | bytes) else None

    def objects(outputs: list[Tensor], plan: Plan) -> object:
        items = real(outputs, plan)
        if first is not None and len(items) < plan.slots:
            return real(outputs, _Repeated(plan.samples() or [first], plan.slots))
        return items + type(items)([blank] * (plan.slots - len(items)))

    return objects
