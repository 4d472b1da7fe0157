"""The way back from a batch to its samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..base.libraries import is_tensordict
from ..kernels.table import Kind
from . import nodes
from .batches import GraphDict
from .containers import items_of, list_like, with_items
from .forms import is_tv_form, restored
from .graph_support import graph_support, is_graph
from .nodes import Node, Objects
from .recipe import Packed

Restore = Callable[[Tensor, str], Any]


def samples_in(node: Node, batch: Any, objects: Objects) -> list[Any]:
    """As they were packed, on the host. The node holds nothing that is padded."""

    def split(node: Node, value: Any) -> Iterable[Any]:
        match node:
            case nodes.ColumnNode():
                return [restored(row, node.form) for row in value.cpu()]
            case nodes.GraphNode():
                return _as_packed(node, on_host(value).to_data_list(), objects, restored)
            case nodes.ListNode(items) if items:
                rows = zip(*map(split, items, value), strict=False)
                return [_like(value, list(row), node.form) for row in rows]
            case nodes.DictNode() if node.items:
                children, own = node.children(objects), items_of(value)
                rows = zip(*(split(children[k], v) for k, v in own.items()), strict=False)
                return [with_items(value, dict(zip(own, row, strict=True))) for row in rows]
            case nodes.ObjectsNode():
                return value
            case nodes.CallNode():  # the results of an earlier transform
                return value.cpu()
        return itertools.repeat(value)

    return list(split(node, batch))


def on_host(value: Any) -> Any:
    """A new batch, edited in place. PyG's own `cpu` would make a list of every tuple."""
    if is_graph(value):
        for fields in graph_support().fields_by_type(value).values():
            on_host(fields)
    elif type(value) in (list, dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = on_host(value[key])
    elif isinstance(value, Tensor):
        return value.to("cpu")  # its `cpu` would make a plain tensor of a `Mask`
    elif hasattr(type(value), "cpu"):
        return value.cpu()
    return value


def _as_packed(
    node: nodes.GraphNode, graphs: list[Any], objects: Objects, restore: Restore
) -> list[Any]:
    """Undo what PyG's `get_example` leaves changed: it gives a number as a tensor `[1]`."""

    def field(item: Node, value: Any) -> Any:
        if isinstance(item, nodes.ColumnNode) and item.form:
            return restore(value.reshape(()), item.form)
        if isinstance(item, nodes.ListNode):
            return (tuple if item.form == "tuple" else list)(map(field, item.items, value))
        if isinstance(item, nodes.DictNode):
            children = item.children(objects)
            return {key: field(children[key], each) for key, each in value.items()}
        return value

    for part_key, part in node.parts_by_key(objects).items():
        for key, item in part.values.children(objects).items():
            for graph in graphs if any(getattr(n, "form", "") for n in nodes.walk(item)) else ():
                fields = graph_support().fields_by_type(graph)[part_key]
                fields[key] = field(item, fields[key])
    return graphs


def _as_tensor(row: Tensor, form: str) -> Any:
    return restored(row, form) if is_tv_form(form) else row


def first_sample(packed: Packed, index: int, batch: Any, restore: Restore = _as_tensor) -> Any:
    """`batch` is that of `[index]`. `restore` makes a value of a row and its form."""
    table, recipe = packed
    row = index if table.selection is None else int(table.selection[index])

    def sample(node: Node, value: Any) -> Any:
        match node:
            case nodes.TransformNode(nodes.DenseNode() as inner):
                return sample(inner, value)
            case nodes.StoreNode(number):
                return first_sample(recipe.stores[number], row, value, restore)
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
            case nodes.ColumnNode():
                return restore(value[0], node.form)
            case nodes.GraphNode():
                return _as_packed(node, [value.get_example(0)], recipe.objects, restore)[0]
            case nodes.ListNode(items):
                return _like(value, list(map(sample, items, value)), node.form)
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


def _like(batch: Any, items: list[object], form: str = "") -> object:
    if hasattr(batch, "_fields"):
        return type(batch)(*items)
    return tuple(items) if type(batch) is list and form != "list" else list_like(batch, items)
