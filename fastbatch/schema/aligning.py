"""Puts a shard's labelled columns, and the keys of its dicts, in the order of another's."""

from __future__ import annotations

import dataclasses

from ..base.arguments import as_indices
from ..kernels.words import select, widened
from .nodes import ColumnNode, DictNode, ListNode, Node, TransformNode, walk
from .recipe import Packed


def labels_of(packed: Packed) -> tuple[tuple[str, ...], ...]:
    """Of each matrix that has them, also in the stores that are its columns."""
    own = [n.labels for n in walk(packed.recipe.tree) if isinstance(n, ColumnNode) and n.labels]
    return *own, *(each for store in packed.recipe.stores for each in labels_of(store))


def aligned(packed: Packed, model: Packed) -> Packed:
    """Return `packed` itself if no order differs. Other differences are left for `join` to name."""
    draft = _Draft(packed, model)
    tree = draft.node(packed.recipe.tree, model.recipe.tree)
    if tree == packed.recipe.tree:
        return packed
    table = packed.table._replace(columns=tuple(draft.columns))
    return Packed(table, packed.recipe._replace(tree=tree, objects=draft.objects))


class _Draft:
    def __init__(self, packed: Packed, model: Packed) -> None:
        self.columns, self.objects = list(packed.table.columns), list(packed.recipe.objects)
        self._model = model.recipe.objects

    def node(self, node: Node, like: Node) -> Node:
        match node, like:
            case ColumnNode() as own, ColumnNode(_, labels) if own.labels != labels:
                return self._matrix(own, labels)
            case TransformNode(value) as step, TransformNode(other):
                return dataclasses.replace(step, value=self.node(value, other))
            case ListNode(items) as whole, ListNode(others) if len(items) == len(others):
                return dataclasses.replace(whole, items=tuple([*map(self.node, items, others)]))
            case DictNode() as mapping, DictNode() as first:
                return self._mapping(mapping, first)
        return node

    def _mapping(self, node: DictNode, like: DictNode) -> Node:
        own, wanted = node.children(self.objects), like.children(self._model)
        if own.keys() != wanted.keys():
            return node
        self.objects[node.keys] = list(wanted)
        items = [self.node(own[key], item) for key, item in wanted.items()]
        return dataclasses.replace(node, items=tuple(items))

    def _matrix(self, node: ColumnNode, labels: tuple[str, ...]) -> Node:
        places = {label: place for place, label in enumerate(node.labels)}
        column = self.columns[node.column]
        if sorted(places) != sorted(labels) or column.shape[1:] != (len(labels),):
            return node
        column, order = widened(column), as_indices([places[label] for label in labels])
        if (convert := column.convert) is not None and convert.moments is not None:
            convert = convert._replace(moments=convert.moments[:, order])
        data = select(column.data, 1, order.to(column.data.device))
        self.columns[node.column] = column._replace(data=data, convert=convert)
        return dataclasses.replace(node, labels=labels)
