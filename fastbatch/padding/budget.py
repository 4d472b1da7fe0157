"""A store's nodes and edges by type, and what `max_nodes` and `max_edges` allow of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..base.arguments import integer, warn
from ..kernels.order import MAX_SAMPLES
from ..kernels.table import DENSE, Kind, Table
from ..schema.nodes import Node, PartNode, column_of, graphs_in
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


class Limit(NamedTuple):
    """A budget for the sum of some measures."""

    measures: tuple[Measure, ...]
    given: int
    most: int  # what is left for real samples
    name: str  # of the argument, as in "max_nodes['atom']"
    rows: int  # of a padded batch: as given, as a rule


def graph_parts(packed: Packed) -> Iterator[tuple[int, Hashable, dict[str, Node], PartNode]]:
    """Yield each graph's number, and each of its parts' key, fields and node."""
    objects = packed.recipe.objects
    for number, graph in enumerate(graphs_in(packed.recipe.tree)):
        for key, part in graph.parts_by_key(objects).items():
            yield number, key, part.values.children(objects), part


def edge_ends(packed: Packed) -> dict[tuple[int, Hashable], tuple[Hashable, Hashable]]:
    """For each graph and type with edges between coordinates: the node types at their ends."""
    placed, edges, columns = set(), [], packed.table.columns
    for number, key, fields, _ in graph_parts(packed):
        own = {k: columns[at] for k, node in fields.items() if (at := column_of(node)) is not None}
        level = own["ptr"].level if "ptr" in own else None
        if any(c.level == level and geometry.are_positions(k, c) for k, c in own.items()):
            placed.add((number, key))
        if any(map(geometry.are_edges, own.values())):
            edges.append((number, key, (key[0], key[-1]) if isinstance(key, tuple) else (key, key)))
    return {(n, key): ends for n, key, ends in edges if all((n, end) in placed for end in ends)}


def measures_of(packed: Packed) -> list[Measure]:
    columns, found = packed.table.columns, []
    # An edge between coordinates needs two dummy nodes, or it would have no length.
    sources = {(number, ends[0]) for (number, _), ends in edge_ends(packed).items()}
    for number, key, fields, _ in graph_parts(packed):
        for unit, name, kind in (("nodes", "ptr", Kind.PTR), ("edges", "edge_index", Kind.COPY)):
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
            lacking = "edge_index" if unit == "edges" else "nodes to count"
            raise ValueError(f"{name} is for graphs, but this dataset has no {lacking}.")
        groups: list[tuple[list[Measure], int, str]] = []
        if isinstance(most, Mapping):
            types = list(dict.fromkeys(m.type for m in own if m.type is not None))
            if unknown := [key for key in most if key not in types]:
                raise ValueError(
                    f"{name} names the type {unknown[0]!r}, but the types are {types}."
                )
            groups = [([m], most[m.type], f"{name}[{m.type!r}]") for m in own if m.type in most]
        elif most is not None:
            graphs = dict.fromkeys(m.graph for m in own)
            groups = [([m for m in own if m.graph == graph], most, name) for graph in graphs]
        for group, value, label in groups:
            given = integer(label, value, 0, MAX_SAMPLES)
            left = given - pad * sum(m.reserve for m in group)
            limits.append(_fitting(Limit(tuple(group), given, left, label, given), packed.table))
    return limits


def counts_of(table: Table, level: int) -> Tensor:
    """The rows of each of the table's indices."""
    counts = table.offsets[:, level].diff()
    return counts if table.selection is None else counts[table.selection]


def cost_of(table: Table, measures: tuple[Measure, ...]) -> Tensor:
    return torch.stack([counts_of(table, m.level) for m in measures]).sum(0)


def _fitting(limit: Limit, table: Table) -> Limit:
    """Raise unless each sample fits. If only a second dummy node does not, make room for it."""
    cost, reserve = cost_of(table, limit.measures), limit.given - limit.most
    if not len(cost) or (lacking := (largest := int(cost.max())) - limit.most) <= 0:
        return limit
    padding = f", and padding takes {reserve}" if reserve else ""
    fault = (
        f"Graph {int(cost.argmax())} has {largest} {limit.measures[0].unit}{padding}, but "
        f"{limit.name}={limit.given}. Raise it to {largest + reserve} or more."
    )
    if not reserve or lacking > sum(m.reserve > 1 for m in limit.measures):
        raise ValueError(fault)
    warn(f"{fault} Until then, batches are padded to that many.")
    return limit._replace(most=largest, rows=largest + reserve)
