"""A store's nodes and edges by type, and what `max_nodes` and `max_edges` allow of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..arguments import integer
from ..kernels.order import MAX_SAMPLES
from ..kernels.table import DENSE, Kind, Table
from ..packing.cutting import Packed
from ..packing.nodes import fields_of, graphs_in
from ..packing.recipe import Node

Most: TypeAlias = "int | Mapping[Any, int] | None"


class Measure(NamedTuple):
    """The nodes or the edges of one type, in one of a batch's graphs."""

    unit: str  # "nodes" or "edges"
    graph: int  # a sample may hold several
    type: Any  # None unless it is `HeteroData`
    level: int
    reserve: int  # rows that padding must keep: a dummy node, for dummy edges to point to


class Limit(NamedTuple):
    """A budget for the sum of some measures."""

    measures: tuple[Measure, ...]
    given: int
    most: int  # what is left for real samples
    name: str  # of the argument, as in "max_nodes['atom']"


def graph_parts(packed: Packed) -> Iterator[tuple[int, Any, dict[str, Node], Node]]:
    """Yield each graph's number, and each of its parts' key, fields and node."""
    objects = packed.recipe.objects
    for number, graph in enumerate(graphs_in(packed.recipe.tree)):
        for part in graph["parts"]:
            yield number, objects[part["key"]], fields_of(part, objects), part


def measures_of(packed: Packed) -> list[Measure]:
    columns, found = packed.table.columns, []
    for number, key, fields, _ in graph_parts(packed):
        for unit, name, kind in (("nodes", "ptr", Kind.PTR), ("edges", "edge_index", Kind.COPY)):
            node = fields.get(name, {})
            node = node.get("value", node)  # inside an EdgeIndex
            column = columns[node["column"]] if "column" in node else None
            if column is not None and column.kind == kind and column.level != DENSE:
                found.append(Measure(unit, number, key, column.level, 1))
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
        groups: list[tuple[list[Measure], Any, str]] = []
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
            limits.append(
                Limit(tuple(group), given, given - pad * sum(m.reserve for m in group), label)
            )
    for limit in limits:
        _require_fit(limit, cost_of(packed.table, limit.measures))
    return limits


def counts_of(table: Table, level: int) -> Tensor:
    """The rows of each of the table's indices."""
    counts = table.offsets[:, level].diff()
    return counts if table.selection is None else counts[table.selection]


def cost_of(table: Table, measures: tuple[Measure, ...]) -> Tensor:
    return torch.stack([counts_of(table, m.level) for m in measures]).sum(0)


def _require_fit(limit: Limit, cost: Tensor) -> None:
    largest, reserve = int(cost.max()) if len(cost) else 0, limit.given - limit.most
    if len(cost) and largest > limit.most:
        padding = f", and padding takes {reserve}" if reserve else ""
        raise ValueError(
            f"Graph {int(cost.argmax())} has {largest} {limit.measures[0].unit}{padding}, but "
            f"{limit.name}={limit.given}. Raise it to {largest + reserve} or more."
        )
