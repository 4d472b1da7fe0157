"""Edits a packed graph: its columns, its fields, and how many nodes it has."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...kernels.table import DENSE, Column, Kind
from ...kernels.words import widened
from ...schema import nodes
from ...schema.graph_support import graph_support
from ...schema.nodes import ColumnNode, DenseNode, DictNode, GraphNode, Node, PartNode, Role
from ...schema.recipe import Packed
from .known import UnsupportedError


class Draft:
    """A store's contents, while they are reworked, as for its transforms."""

    def __init__(self, packed: Packed) -> None:
        self.table, self.recipe = packed
        self.columns, self.objects = list(self.table.columns), list(self.recipe.objects)
        self.offsets = self.table.offsets

    def __copy__(self) -> Draft:
        table = self.table._replace(columns=tuple(self.columns), offsets=self.offsets)
        return Draft(Packed(table, self.recipe._replace(objects=self.objects)))

    def add_level(self, offsets: Tensor) -> int:
        self.offsets = torch.cat([self.offsets, offsets[:, None]], 1)
        return self.offsets.shape[1] - 1

    def mapping(self, items: dict[Any, Node]) -> DictNode:
        self.objects.append(list(items))
        return DictNode(len(self.objects) - 1, tuple(items.values()), None, None)


class Graph:
    """The fields that belong to no node or edge type. Edits go into the draft."""

    def __init__(self, draft: Draft, node: GraphNode | DenseNode) -> None:
        self._draft, self._node = draft, node
        self._part = node.parts_by_key(draft.objects)[None]
        self.fields = self._part.values.children(draft.objects)
        self._slices, self._increments = dict(self.fields), {}
        if isinstance(node, GraphNode):
            self._slices = node.slices.children(draft.objects)
            self._increments = node.increments.children(draft.objects)
        self.is_counted = self._part.counted  # whether `num_nodes` is a field
        self._resized = False

    @property
    def keys(self) -> list[str]:
        """Of the graphs' own fields."""
        return [key for key in self.fields if key in self._slices]

    @property
    def followed(self) -> list[str]:
        """What `follow_batch` was."""
        return [key for key in self.keys if f"{key}_batch" in self.fields.keys() - self._slices]

    def column(self, key: str) -> Column | None:
        node = self.fields.get(key)
        return self._draft.columns[node.column] if isinstance(node, ColumnNode) else None

    def edit(self, key: str, **changes: Any) -> None:
        node, columns = self.fields[key], self._draft.columns
        assert isinstance(node, ColumnNode)
        column = widened(columns[node.column]) if "augment" in changes else columns[node.column]
        columns[node.column] = column._replace(**changes)

    def offsets(self, level: int) -> Tensor:
        return self._draft.offsets[:, level].contiguous()

    def counts(self, level: int) -> Tensor:
        return self.offsets(level).diff()

    def add_level(self, offsets: Tensor) -> int:
        return self._draft.add_level(offsets)

    def node_level(self) -> int:
        """The level of the nodes, if it is plain what follows from changing their number."""
        draft, ptr = self._draft, self.column("ptr")
        if isinstance(self._node, DenseNode):
            raise UnsupportedError("it changes the number of nodes")
        if draft.objects[self._node.type] is not graph_support().graph_classes[0]:
            raise UnsupportedError("the graphs are not of the class Data itself")
        if ptr is None or ptr.kind != Kind.PTR or self._part.values.orders is not None:
            raise UnsupportedError("the graphs have no nodes, or differ in the order of their keys")
        for key, node in self.fields.items():
            shifted = any(draft.columns[i].shifts for i in nodes.referred(node, Role.COLUMN))
            special = any(
                isinstance(n, nodes.IndexNode | nodes.SparseNode | nodes.BlockDiagonalNode)
                for n in nodes.walk(node)
            )
            plain = isinstance(node, ColumnNode) and "batch" not in key and not draft.recipe.limits
            if (
                special
                or (shifted and not plain)
                or (key == "num_nodes" and not isinstance(node, nodes.CountsNode))
            ):
                raise UnsupportedError(f"{key} depends on the number of nodes")
        return ptr.level

    def put(self, key: str, column: Column) -> None:
        """Add a field after the graphs' own, or replace one."""
        self._draft.columns.append(column)
        last = {name: self.fields.pop(name) for name in ("batch", "ptr")}
        self.fields |= {key: ColumnNode(len(self._draft.columns) - 1)} | last
        self._increments[key] = self._increments["pos"]

    def remove(self, key: str) -> None:
        for name in (key, *((f"{key}_batch", f"{key}_ptr") if key in self.followed else ())):
            del self.fields[name]
        del self._slices[key], self._increments[key]

    def resize(self, keys: list[str], offsets: Tensor) -> None:
        """Give the graphs so many nodes, and these fields a row for each."""
        new, self._resized = self.add_level(offsets), True
        vectors = [
            f"{key}_{kind}" for key in self.followed if key in keys for kind in ("batch", "ptr")
        ]
        for key in (*keys, *vectors, "batch", "ptr"):
            self.edit(key, level=new)
        self._slices |= dict.fromkeys(keys, nodes.StartsNode(new))
        if self.is_counted:
            self.fields["num_nodes"] = nodes.CountsNode(new)
        for key in self.keys:  # in `Data`, whatever is shifted is shifted by the nodes
            column, shifts = self.column(key), self._increments[key]
            if column is not None and column.shifts and column.level != DENSE:
                assert isinstance(shifts, nodes.ShiftsNode)
                self.edit(key, shifts=(new,) * len(column.shifts))
                self._increments[key] = dataclasses.replace(
                    shifts, levels=(new,) * len(shifts.levels)
                )

    def finish(self) -> Node:
        if not self._resized:
            return self._node
        assert isinstance(self._node, GraphNode) and isinstance(self._part, PartNode)
        mapping = self._draft.mapping
        part = dataclasses.replace(self._part, values=mapping(self.fields))
        slices, increments = mapping(self._slices), mapping(self._increments)
        return dataclasses.replace(self._node, parts=(part,), slices=slices, increments=increments)
