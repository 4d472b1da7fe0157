"""Packed datasets of one schema, end to end: what a batch across shards is collated from.

One schema need not be one layout. Which levels are equal, which columns have one row a sample, and
which shifts are all zero depend on the samples. So the recipes are walked side by side, and each
combination of levels that is met becomes a level.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Column, Table
from ..kernels.words import as_words, widened
from . import forms, overflow
from .columns import describe
from .nodes import DictNode, GraphNode, Node, Objects, Role, TransformNode, fields_of
from .recipe import Packed

T = TypeVar("T")
Levels = tuple[int | None, ...]  # one of each piece; None counts 0 for each sample


def join(pieces: Sequence[Packed], has_data: bool = True) -> Packed:
    """Join pieces on one device that have no selection. `ValueError` says where schemas differ.

    Keys are in the first piece's order, so the result serves only batches that start there. Pieces
    with offsets but no data, as `cutting.outline_of` gives, come to one of their kind.
    """
    joiner = _Joiner(pieces)
    tree = joiner.node([piece.recipe.tree for piece in pieces], "the batch")
    first, size = pieces[0], sum(piece.table.size for piece in pieces)
    offsets = torch.empty(size + 1, len(joiner.levels), dtype=torch.int64, device=HOST)
    for levels, level in joiner.levels.items():
        offsets[:, level] = running_sum(joiner.counts(levels))
    limits = [
        limit
        for column, parts in zip(joiner.columns, joiner.parts, strict=True)
        if has_data
        for limit in overflow.joined(column, offsets, parts)
    ]
    recipe = first.recipe._replace(tree=tree, objects=joiner.objects, limits=limits)
    return Packed(Table(tuple(joiner.columns), offsets, first.table.device), recipe)


def require_one_schema(pieces: Sequence[Packed]) -> None:
    """Raise the `ValueError` that `join` would. The pieces may have no samples."""
    _Joiner(pieces).node([piece.recipe.tree for piece in pieces], "the batch")


class _Joiner:
    def __init__(self, pieces: Sequence[Packed]) -> None:
        self._pieces = pieces
        self.columns: list[Column] = []
        self.parts: list[list[list[overflow.Limit]]] = []  # each column's limits in each piece
        self.levels: dict[Levels, int] = {}
        self.objects: Objects = []

    def node(self, nodes: list[Node], name: str) -> Node:
        _same(f"The kind of {name}", [node.kind for node in nodes])
        fields = {f: self._field(nodes, f, role, name) for f, role, _ in fields_of(nodes[0])}
        return type(nodes[0])(**fields)

    def counts(self, levels: Levels) -> Tensor:
        parts = [
            torch.full((table.size,), int(level == DENSE), device=HOST)
            if level is None or level == DENSE
            else table.offsets[:, level].diff()
            for (table, _), level in zip(self._pieces, levels, strict=True)
        ]
        return torch.cat(parts)

    def _field(self, nodes: list[Node], field: str, role: Role, name: str) -> object:
        values = [getattr(node, field) for node in nodes]
        if role is Role.NODE:
            return self.node(values, name)
        if role is Role.NODES:
            return tuple([self.node(row, at) for at, row in self._matched(nodes, field, name)])
        if role is Role.COLUMN:
            return self._column(
                [p.table.columns[v] for p, v in zip(self._pieces, values, strict=True)]
            )
        if role is Role.LEVEL:
            return self._level(tuple(values))
        if role is Role.LEVELS:
            return self._lanes(name, values)
        if role is Role.PLAIN:
            if field == "form" and not isinstance(nodes[0], TransformNode):
                return forms.common(values)
            if field == "labels":  # a matrix that has none goes by position
                return _same(f"The order of the columns of {name}", [*filter(None, values)] or [()])
            either = field in ("mutable", "padded")
            return any(values) if either else _same(f"The {field} of {name}", values)
        kept = self._objects(values)
        if field == "type":
            _same(f"The class of {name}", kept)
        if field == "like":
            _same(f"The class of {name}", [k if isinstance(k, type) else type(k) for k in kept])
        if values[0] is None:
            return None
        whole = role is Role.CONSTANT or field == "orders"  # only the first sample's is read
        lists = kept[:1] if whole else [each for each in kept if len(each)]
        self.objects.append(lists[0] if len(lists) == 1 else [v for each in lists for v in each])
        return len(self.objects) - 1

    def _objects(self, positions: list[int | None]) -> Objects:
        pairs = zip(self._pieces, positions, strict=True)
        return [None if at is None else piece.recipe.objects[at] for piece, at in pairs]

    def _matched(self, nodes: list[Node], field: str, name: str) -> list[tuple[str, list[Node]]]:
        """Each child's name, and that child in every piece: by key where there are keys."""
        children: list[dict[Hashable, Node]] = []
        for piece, node in zip(self._pieces, nodes, strict=True):
            if isinstance(node, GraphNode):
                children.append({**node.parts_by_key(piece.recipe.objects)})
            elif isinstance(node, DictNode):
                children.append(node.children(piece.recipe.objects))
            else:
                children.append(dict(enumerate(getattr(node, field))))
        for other in children:
            if other.keys() != children[0].keys():
                raise ValueError(f"{name} has {list(other)}, not {list(children[0])}")
        return [
            (name if key is None else f"{name}[{key!r}]", [each[key] for each in children])
            for key in children[0]
        ]

    def _level(self, levels: Levels) -> int:
        if set(levels) == {DENSE}:
            return DENSE
        return self.levels.setdefault(levels, len(self.levels))

    def _lanes(self, name: str, shifts: Sequence[Sequence[int | None]]) -> tuple[int, ...]:
        count = max(map(len, shifts))
        filled = [list(lanes) or [None] * count for lanes in shifts]
        _same(f"The number of shifts of {name}", list(map(len, filled)))
        return tuple([*map(self._level, zip(*filled, strict=True))])

    def _column(self, columns: list[Column]) -> int:
        first = columns[0]
        _same(first.name, list(map(describe, columns)))
        pairs = [pair for pair in zip(self._pieces, columns, strict=True) if pair[0].table.size]
        parts = [column for _, column in pairs] or [first]
        if len({(part.data.dtype, part.compact) for part in parts}) > 1:
            parts = list(map(widened, parts))
        first, data = parts[0], parts[0].data
        if first.has_data and len(parts) > 1:
            words = [as_words(part.data) for part in parts]
            data = torch.cat(words, first.dim).contiguous()
            data = data if first.row else data.view(first.data.dtype)  # pairs are of either width
        level = self._level(tuple([column.level for column in columns]))
        shifts = self._lanes(first.name, [column.shifts for column in columns])
        side = None if first.side is None else self._level(tuple([c.side for c in columns]))
        self.columns.append(first._replace(data=data, level=level, shifts=shifts, side=side))
        self.parts.append([overflow.of_column(c, piece.recipe.limits) for piece, c in pairs])
        return len(self.columns) - 1


def _same(what: str, values: list[T]) -> T:
    for value in values:
        if value != values[0]:
            raise ValueError(f"{what} is {value}, not {values[0]}")
    return values[0]
