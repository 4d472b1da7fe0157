"""A store's nodes and edges by type, and what `max_nodes` and `max_edges` allow of them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..base.arguments import integer
from ..kernels.order import MAX_SAMPLES
from ..kernels.table import DENSE, Column, Kind, Table
from ..schema.dense_size import DenseSize
from ..schema.graph_fields import edge_keys, graph_parts
from ..schema.nodes import DenseNode, GraphDictNode, Node, Role, column_of, referred
from ..schema.recipe import Packed
from . import geometry

Most: TypeAlias = "int | Mapping[Any, int] | None"


class Measure(NamedTuple):
    """The nodes or the edges of one type, in one of a batch's graphs."""

    unit: str  # "nodes" or "edges"
    graph: int  # a sample may hold several
    type: Hashable  # None unless it is `HeteroData`
    level: int
    reserve: int  # rows that padding must keep: dummy nodes, for dummy edges to point to
    stacked: bool = False  # whether each graph of a batch takes as many as the longest


class Limit(NamedTuple):
    """A budget for the sum of some measures."""

    measures: tuple[Measure, ...]
    given: int
    most: int  # what is left for real samples
    name: str  # of the argument, as in "max_nodes['atom']"

    @property
    def stacked(self) -> bool:
        return self.measures[0].stacked


def columns_by_key(fields: dict[str, Node], columns: Sequence[Column]) -> dict[str, Column]:
    return {k: columns[at] for k, node in fields.items() if (at := column_of(node)) is not None}


def edge_ends(packed: Packed) -> dict[tuple[int, Hashable], tuple[Hashable, Hashable]]:
    """For each graph and type with edges between coordinates: the node types at their ends."""
    placed, edges, columns = set(), [], packed.table.columns
    for number, key, fields, part in graph_parts(packed):
        own = columns_by_key(fields, columns)
        if geometry.position_keys(own):
            placed.add((number, key))
        if (isinstance(part, GraphDictNode) and part.edges) or any(
            map(geometry.are_edges, own.values())
        ):
            edges.append((number, key, (key[0], key[-1]) if isinstance(key, tuple) else (key, key)))
    return {(n, key): ends for n, key, ends in edges if all((n, end) in placed for end in ends)}


def measures_of(packed: Packed) -> list[Measure]:
    columns, found = packed.table.columns, []
    # An edge between coordinates needs two dummy nodes, or it would have no length.
    sources = {(number, ends[0]) for (number, _), ends in edge_ends(packed).items()}
    for number, key, fields, part in graph_parts(packed):
        if isinstance(part, DenseNode):
            level = columns[referred(fields["mask"], Role.COLUMN)[0]].level
            found.append(Measure("nodes", number, key, level, 0, stacked=True))
            continue
        edges = [("edges", name, Kind.COPY) for name in edge_keys(part)[:1]]
        for unit, name, kind in (("nodes", "ptr", Kind.PTR), *edges):
            at = column_of(fields.get(name))
            column = None if at is None else columns[at]
            if column is not None and column.kind == kind and column.level != DENSE:
                found.append(
                    Measure(unit, number, key, column.level, 1 + ((number, key) in sources))
                )
    # Edges need a dummy only if a field points to them, and not to nodes that are as many.
    pointed_to = {level for column in columns for level in column.shifts}
    pointed_to -= {m.level for m in found if m.unit == "nodes"}
    return [
        m if m.unit == "nodes" else m._replace(reserve=int(m.level in pointed_to)) for m in found
    ]


def limits_of(packed: Packed, max_nodes: Most, max_edges: Most, pad: bool) -> list[Limit]:
    """Return the limits, or raise if a sample alone exceeds one."""
    measures, limits = measures_of(packed), []
    for unit, most in (("nodes", max_nodes), ("edges", max_edges)):
        own, name = [m for m in measures if m.unit == unit], f"max_{unit}"
        if most is not None and not own:
            if any(m.stacked for m in measures):
                raise ValueError("A dense batch is as large with any edges. Pass only max_nodes.")
            lacking = "edge_index, nor edges in shift" if unit == "edges" else "nodes to count"
            raise ValueError(f"{name} is for graphs, but this dataset has no {lacking}.")
        groups: list[tuple[list[Measure], int, str]] = []
        if isinstance(most, Mapping):
            types = dict.fromkeys(m.type for m in own if m.type is not None)
            if unknown := [key for key in most if key not in types]:
                raise ValueError(
                    f"{name} names the type {unknown[0]!r}, but the types are {list(types)}."
                )
            groups = [([m], most[m.type], f"{name}[{m.type!r}]") for m in own if m.type in most]
        elif most is not None:
            graphs = dict.fromkeys(m.graph for m in own)
            groups = [([m for m in own if m.graph == graph], most, name) for graph in graphs]
        for group, value, label in groups:
            given = integer(label, value, 0, MAX_SAMPLES)
            left = given - pad * sum(m.reserve for m in group)
            limits.append(Limit(tuple(group), given, left, label))
            _require_fit(limits[-1], packed.table)
    return limits


def counts_of(table: Table, level: int) -> Tensor:
    """The rows of each of the table's indices."""
    counts = table.offsets[:, level].diff()
    return counts if table.selection is None else counts[table.selection]


def cost_of(table: Table, measures: tuple[Measure, ...]) -> Tensor:
    return torch.stack([counts_of(table, m.level) for m in measures]).sum(0)


def _require_fit(limit: Limit, table: Table) -> None:
    cost, reserve = cost_of(table, limit.measures), limit.given - limit.most
    if len(cost) and (largest := int(cost.max())) > limit.most:
        padding = f", and padding takes {reserve}" if reserve else ""
        raise ValueError(
            f"Graph {int(cost.argmax())} has {largest} {limit.measures[0].unit}{padding}, but "
            f"{limit.name}={limit.given}. Raise it to {largest + reserve} or more."
        )


def require_room(size: object, batch_size: int, limits: Sequence[Limit]) -> None:
    """Raise now what the largest dense batch would. `size` is a table's `guard`."""
    if isinstance(size, DenseSize):
        size.require(batch_size, next((limit.most for limit in limits if limit.stacked), None))
