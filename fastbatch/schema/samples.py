"""The way back from a batch of one sample to that sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..base.libraries import is_tensordict
from ..kernels.table import Kind
from . import nodes
from .batches import GraphDict
from .containers import items_of, list_like, with_items
from .graph_support import graph_support, is_graph
from .nodes import Node
from .recipe import Packed


def first_sample(packed: Packed, index: int, batch: Any) -> Any:
    """`batch` is that of `[index]`, and `packed` has its transforms still to be applied."""
    table, recipe = packed
    row = index if table.selection is None else int(table.selection[index])

    def sample(node: Node, value: Any) -> Any:
        match node:
            case nodes.TransformNode(nodes.DenseNode() as inner):
                return sample(inner, value)
            case nodes.StoreNode(number):
                return first_sample(recipe.stores[number], row, value)
            case nodes.SequencesNode((values, _), flat):
                return value[0] if flat else sample(values, value[0])
            case nodes.GraphDictNode(values, counted, _, shifted, targets):
                own = fields(values, value, ("batch", "ptr"))
                each = ((k, nodes.column_of(n)) for k, n in values.children(recipe.objects).items())
                dims = {
                    key: table.columns[at].dim for key, at in each if key in own and at is not None
                }
                return GraphDict.of(own, counted, dict(zip(shifted, targets, strict=True)), dims)
            case nodes.DenseNode(values, cls):
                own = fields(values, value, ())
                return own if cls is None else graph_support().graph_of(recipe.objects[cls], own)
            case nodes.StackedNode(values):
                own = sample(values, graph_support().fields_by_type(value)[None])
                return graph_support().graph_of(type(value), own)
            case nodes.ColumnNode(at) if table.columns[at].kind == Kind.STACK:
                column = table.columns[at]
                length = int(table.offsets[row : row + 2, column.level].diff())
                return value[0].narrow(0, (value.shape[1] - length) * column.padding.left, length)
            case nodes.ListNode(items):
                return _like(value, list(map(sample, items, value)))
            case nodes.DictNode() if not is_tensordict(value):
                children = node.children(recipe.objects)
                return with_items(
                    value, {k: sample(children[k], v) for k, v in items_of(value).items()}
                )
            case nodes.ObjectsNode():
                return value[0]
        return _first(value)

    def fields(node: nodes.DictNode, graph: Any, added: tuple[str, ...]) -> dict[str, Any]:
        """Joined tensors are the sample's as they are. As from PyG, a number comes as `[1]`."""

        def field(item: Node, value: Any) -> Any:
            if isinstance(item, nodes.ColumnNode):
                return value if table.columns[item.column].stacked_level is None else value[0]
            if isinstance(item, nodes.ListNode):
                return list(map(field, item.items, value))
            return (
                fields(item, value, ()) if isinstance(item, nodes.DictNode) else sample(item, value)
            )

        children = node.children(recipe.objects).items()
        return {key: field(item, graph[key]) for key, item in children if key not in added}

    return sample(recipe.tree, batch)


def _first(value: Any) -> Any:
    """Of what the recipe does not describe, such as the result of a transform."""
    if isinstance(value, Tensor) or is_tensordict(value):
        return value[0]
    if is_graph(value):
        return value.get_example(0)
    if isinstance(value, Mapping):
        return with_items(value, {key: _first(item) for key, item in value.items()})
    if value is None or isinstance(value[0], str | bytes):
        return value and value[0]
    return _like(value, list(map(_first, value)))


def _like(batch: Any, items: list[object]) -> object:
    if hasattr(batch, "_fields"):
        return type(batch)(*items)
    return tuple(items) if type(batch) is list else list_like(batch, items)
