"""A graph's fields as nodes of the recipe, however they were read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch_geometric.data.data import BaseData

from ...kernels.table import DENSE, Column, Kind
from ...schema.builder import Builder
from ...schema.forms import with_form
from ...schema.nodes import DictNode, GraphNode, Node, NoneNode, PartNode, StartsNode
from . import batch
from .shifts import NO_SHIFTS, shifted

NOT_COLLATED = frozenset({"ptr"})
NONE = NoneNode()


class Field(NamedTuple):
    """A value in a batch, its slices and its increments, and its vectors for `follow_batch`."""

    value: Node
    slices: Node
    increments: Node
    follow: Callable[[Kind], Node]


def tensor_field(
    builder: Builder,
    key: str,
    column: Column,
    offsets: Tensor,
    increments: Tensor | None,
    form: str = "",
) -> Field:
    """Add a joined tensor. `increments` is `__inc__` of every graph, or None for all 0."""
    shifts = NO_SHIFTS
    if increments is not None:
        column, shifts = shifted(builder, key, column, offsets, increments)
    column = builder.rows(column, offsets)
    value = with_form(builder.column(column), form)
    return Field(value, StartsNode(column.level), shifts, _follower(builder, offsets))


def object_field(builder: Builder, name: str, values: Sequence[object]) -> Field:
    slices, follow = StartsNode(DENSE), _follower(builder, builder.one_each)
    return Field(builder.objects(name, values), slices, NONE, follow)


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


class Part(NamedTuple):
    """One storage of all graphs: the only one of `Data`, or a node or edge type's."""

    key: Hashable  # the type, or None
    fields: dict[str, Field]
    keys: tuple[str, ...]  # of the first graph
    orders: list[tuple[str, ...]] | None  # of every graph, if they differ
    nodes: Tensor | None  # the offsets behind `batch` and `ptr`, if there are such
    num_nodes: Node | None  # each graph's own `num_nodes`, if it has that key


def collated_keys(builder: Builder, keys: Sequence[str]) -> list[str]:
    """The keys that need a `Field`."""
    skipped = builder.options.exclude_keys | NOT_COLLATED | {"num_nodes"}
    return [key for key in keys if key not in skipped]


def graph_node(
    builder: Builder,
    cls: type,
    parts: list[Part],
    first: Callable[[], BaseData],
    type_orders: list[tuple[Hashable, ...]] | None = None,
) -> Node:
    """Return the node of a `Batch`. `first` makes the first graph, should it be needed."""
    nodes, layout = zip(*[_part_node(builder, part) for part in parts], strict=True)
    if not builder.options.dense:
        batch.verify(cls, layout, builder.options, first)
    builder.per_sample = True

    def private(entry: Callable[[Field], Node]) -> DictNode:
        """The slices or the increments: by key, and for `HeteroData` by type first."""
        entries: dict[Hashable, Node] = {}
        for part in parts:
            own: dict[Hashable, Node] = {key: entry(field) for key, field in part.fields.items()}
            entries.update(
                {part.key: builder.mapping(own)} if own and part.key is not None else own
            )
        return builder.mapping(entries)

    return GraphNode(
        type=builder.keep(cls),
        parts=nodes,
        orders=None if type_orders is None else builder.keep(type_orders),
        slices=private(lambda field: field.slices),
        increments=private(lambda field: field.increments),
    )


def _part_node(builder: Builder, part: Part) -> tuple[PartNode, batch.PartLayout]:
    """Add `batch`, `ptr` and the vectors of `follow_batch` to a part's fields."""
    entries = {key: {key: field.value} for key, field in part.fields.items()}
    for key, field in part.fields.items():
        if key in builder.options.follow_batch:
            vectors = {f"{key}_{k.name.lower()}": field.follow(k) for k in (Kind.BATCH, Kind.PTR)}
            entries[key] |= {name: node for name, node in vectors.items() if node != NONE}
    if part.num_nodes is not None and "num_nodes" not in builder.options.exclude_keys:
        entries["num_nodes"] = {"num_nodes": part.num_nodes}
    last = {}
    if part.nodes is not None:
        follow = _follower(builder, part.nodes)
        last = {"batch": follow(Kind.BATCH), "ptr": follow(Kind.PTR)}

    def arranged(keys: Sequence[str]) -> dict[str, Node]:
        """A batch's values in PyG's order. As there, a later one replaces its namesake."""
        return {k: node for key in keys for k, node in entries.get(key, {}).items()} | last

    values, orders, counted = arranged(part.keys), None, "num_nodes" in entries
    if part.orders is not None:
        known = {keys: tuple(arranged(keys)) for keys in set(part.orders)}
        orders = [known[keys] for keys in part.orders]
    node = PartNode(builder.keep(part.key), builder.mapping(values, orders=orders), counted)
    return node, (part.key, tuple(values), counted)
