"""A store's nodes, edges and tokens, and what a loader's arguments allow a batch of them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...base.arguments import integer
from ...kernels.order import MAX_SAMPLES
from ...kernels.table import DENSE, Column, Kind, Table
from ...schema.dense_size import DenseSize
from ...schema.graph_fields import edge_keys, graph_parts
from ...schema.nodes import (
    DenseNode,
    GraphDictNode,
    Node,
    Role,
    SequencesNode,
    column_of,
    graphs_in,
    referred,
    walk,
)
from ...schema.recipe import Packed
from . import geometry

Most: TypeAlias = "int | Mapping[Any, int] | None"
Pad: TypeAlias = "bool | Mapping[str, str]"


class Sizes(NamedTuple):
    """Those of a loader's arguments that go by the sizes of the samples."""

    max_nodes: Most = None
    max_edges: Most = None
    max_tokens: int | None = None
    group_by_length: bool = False
    pad: Pad = False

    @property
    def limit_graphs(self) -> bool:
        return (self.max_nodes, self.max_edges) != (None, None)

    @property
    def limit(self) -> bool:
        return self.limit_graphs or self.max_tokens is not None


class Measure(NamedTuple):
    """The nodes or the edges of one type, in one of a batch's graphs."""

    unit: str  # "nodes" or "edges"
    graph: int  # a sample may hold several
    type: Hashable  # None unless it is `HeteroData`
    level: int
    reserve: int  # rows that padding must keep: dummy nodes, for dummy edges to point to
    stacked: bool = False  # whether each graph of a batch takes as many as the longest


class Limit(NamedTuple):
    """A budget for the sum of some measures, or with none for tokens."""

    measures: tuple[Measure, ...]
    given: int
    most: int  # what is left for real samples
    name: str  # of the argument, as in "max_nodes['atom']"
    costs: Tensor  # int64 [samples]
    stacked: bool  # whether each sample of a batch takes as many as the longest

    @property
    def padded_batch_size(self) -> int:
        """The samples that fit if all batches have one shape, and so each takes the longest's."""
        longest = int(self.costs.max()) if self.stacked else 0
        return self.most // longest if longest else MAX_SAMPLES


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


def limits_of(packed: Packed, sizes: Sizes) -> list[Limit]:
    """Return the limits, of which that of tokens is the first, or raise if a sample exceeds one."""
    by_length = sizes.group_by_length or sizes.max_tokens is not None
    limits = [_tokens(packed, sizes.max_tokens, bool(sizes.pad))] if by_length else []
    measures = measures_of(packed) if sizes.limit_graphs else []
    for unit, most in (("nodes", sizes.max_nodes), ("edges", sizes.max_edges)):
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
            left = given - bool(sizes.pad) * sum(m.reserve for m in group)
            costs = torch.stack([counts_of(packed.table, m.level) for m in group]).sum(0)
            limits.append(Limit(tuple(group), given, left, label, costs, group[0].stacked))
            _require_fit(limits[-1])
    return limits


def _tokens(packed: Packed, max_tokens: int | None, pad: bool) -> Limit:
    """A sample costs its longest sequence, rounded up as in a batch."""
    table, tree = packed.table, packed.recipe.tree
    flat = (n.items[0].column for n in walk(tree) if isinstance(n, SequencesNode) and n.flat)
    # Of dense graphs, these are the nodes.
    stacked = [c for c in table.columns if c.kind == Kind.STACK and c.side is None]
    if not (columns := [*stacked, *(table.columns[at] for at in flat)]):
        raise ValueError(
            f"{'group_by_length' if max_tokens is None else 'max_tokens'} is for sequences, and "
            "this dataset has none. Name their keys in pad_values=, or pass them as a Ragged."
        )
    most = MAX_SAMPLES if max_tokens is None else integer("max_tokens", max_tokens, 1, MAX_SAMPLES)
    each, which = torch.stack([c.padding.length(counts_of(table, c.level)) for c in columns]).max(0)
    longest, dummy = int(each.max()), any(not isinstance(g, DenseNode) for g in graphs_in(tree))
    reserve = longest if pad and stacked and dummy and max_tokens is not None else 0
    if longest + reserve > most:
        at = int(each.argmax())
        column = columns[int(which[at])]
        rounded = f" once it is padded to a multiple of {column.multiple}" * (column.multiple > 1)
        padding = ", and the row of the dummy graph takes as many" * bool(reserve)
        raise ValueError(
            f"{column.name} of sample {at} has {longest} tokens{rounded}{padding}, but "
            f"max_tokens={most}. Raise it to {longest + reserve} or more, or truncate the samples."
        )
    return Limit((), most, most - reserve, "max_tokens", each, bool(stacked))


def counts_of(table: Table, level: int) -> Tensor:
    """The rows of each of the table's indices."""
    counts = table.offsets[:, level].diff()
    return counts if table.selection is None else counts[table.selection]


def _require_fit(limit: Limit) -> None:
    cost, reserve = limit.costs, limit.given - limit.most
    if len(cost) and (largest := int(cost.max())) > limit.most:
        padding = f", and padding takes {reserve}" if reserve else ""
        raise ValueError(
            f"Graph {int(cost.argmax())} has {largest} {limit.measures[0].unit}{padding}, but "
            f"{limit.name}={limit.given}. Raise it to {largest + reserve} or more."
        )


def require_room(size: object, batch_size: int, limits: Sequence[Limit]) -> None:
    """Raise now what the largest dense batch would. `size` is a table's `guard`."""
    if isinstance(size, DenseSize):
        size.require(batch_size, min((each.most for each in limits if each.stacked), default=None))
