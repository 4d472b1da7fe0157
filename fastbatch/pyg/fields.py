"""A graph's fields as nodes of the recipe, however they were read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.table import DENSE, Column, Kind
from ..packing.builder import Builder
from ..packing.recipe import Node
from . import batch
from .shifts import NO_SHIFTS, shifted

NOT_COLLATED = frozenset({"ptr"})


class Field(NamedTuple):
    """A value in a batch, its entries in `_slice_dict` and `_inc_dict`, and its `follow_batch`."""

    value: Node
    slices: Node
    increments: Node
    follow: Callable[[Kind], Node]


def tensor_field(
    builder: Builder, key: str, column: Column, offsets: Tensor, increments: Tensor | None
) -> Field:
    """Add a joined tensor. `increments` is `__inc__` of every graph, or None for all 0."""
    shifts = NO_SHIFTS
    if increments is not None:
        column, shifts = shifted(builder, key, column, offsets, increments)
    one_each = column.data.shape[0] == builder.count and torch.equal(offsets, builder.one_each)
    level = DENSE if one_each and column.dim == 0 and not column.shifts else builder.level(offsets)
    value = builder.column(column._replace(level=level))
    return Field(value, {"kind": "starts", "level": level}, shifts, _follower(builder, offsets))


def object_field(builder: Builder, name: str, values: Sequence[Any]) -> Field:
    slices, follow = {"kind": "starts", "level": DENSE}, _follower(builder, builder.one_each)
    return Field(builder.objects(name, values), slices, {"kind": "none"}, follow)


def nested_field(fields: list[Field], gather: Callable[[list[Node]], Node]) -> Field:
    """Combine the fields inside a dict or a list, which `gather` makes."""
    return Field(
        gather([field.value for field in fields]),
        gather([field.slices for field in fields]),
        gather([field.increments for field in fields]),
        lambda kind: gather([field.follow(kind) for field in fields]),
    )


def _follower(builder: Builder, offsets: Tensor) -> Callable[[Kind], Node]:
    return lambda kind: builder.generated(kind, builder.level(offsets))


class Layout(NamedTuple):
    """What a batch needs to know about its graphs, besides their fields."""

    cls: type
    keys: tuple[str, ...]  # of the first graph
    orders: list[tuple[str, ...]] | None  # of every graph, if they differ
    nodes: Tensor | None  # the offsets behind `batch` and `ptr`, if there are such
    num_nodes: Node | None  # each graph's own `num_nodes`, if it has that key
    first: Callable[[], Any]  # makes the first graph


def collated_keys(builder: Builder, keys: Sequence[str]) -> list[str]:
    """The keys that need a `Field`."""
    skipped = builder.exclude_keys | NOT_COLLATED | {"num_nodes"}
    return [key for key in keys if key not in skipped]


def graph_node(builder: Builder, fields: dict[str, Field], layout: Layout) -> Node:
    """Add `batch`, `ptr` and the vectors of `follow_batch`, and return the node of a `Batch`."""
    entries = {key: {key: field.value} for key, field in fields.items()}
    for key, field in fields.items():
        if key in builder.follow_batch:
            entries[key][f"{key}_batch"] = field.follow(Kind.BATCH)
            entries[key][f"{key}_ptr"] = field.follow(Kind.PTR)
    if layout.num_nodes is not None and "num_nodes" not in builder.exclude_keys:
        entries["num_nodes"] = {"num_nodes": layout.num_nodes}
    last = {}
    if layout.nodes is not None:
        follow = _follower(builder, layout.nodes)
        last = {"batch": follow(Kind.BATCH), "ptr": follow(Kind.PTR)}

    def arranged(keys: Sequence[str]) -> dict[str, Node]:
        """A batch's values in PyG's order. As there, a later one replaces its namesake."""
        return {k: node for key in keys for k, node in entries.get(key, {}).items()} | last

    values, orders, counted = arranged(layout.keys), None, "num_nodes" in entries
    if layout.orders is not None:
        known = {keys: tuple(arranged(keys)) for keys in set(layout.orders)}
        orders = [known[keys] for keys in layout.orders]
    options = builder.follow_batch, builder.exclude_keys
    batch.verify(layout.cls, tuple(values), counted, options, layout.first)
    builder.per_sample = True
    return {
        "kind": "graph",
        "type": builder.keep(layout.cls),
        "values": builder.mapping(values, orders=orders),
        "slices": builder.mapping({key: field.slices for key, field in fields.items()}),
        "increments": builder.mapping({key: field.increments for key, field in fields.items()}),
        "counted": counted,
    }
