"""The fields of a store's graphs, and what their keys say that they have a row for."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator

from torch import Tensor

from ..kernels.table import Column, Kind
from .nodes import AnyPart, GraphDictNode, Node, graphs_in
from .recipe import Packed

UNITS = "nodes", "edges", "graphs"
POSITIONS = ("pos", "positions", "coords", "coord")  # the keys of coordinates of any width
# A key says what its field has a row for, if it is one of these, or has one of the parts or words.
_NODE_KEYS = {"x", "feat", "batch", "ptr", "n_id", "z", "norm", "normal", *POSITIONS}
_KEY_PARTS = {
    "edges": re.compile("edge|(?<![a-z])bonds?(?![a-z])"),
    "nodes": re.compile("node|(?<![a-z])(atoms?|atomic|forces?)(?![a-z])"),
}


def graph_parts(packed: Packed) -> Iterator[tuple[int, Hashable, dict[str, Node], AnyPart]]:
    """Yield each graph's number, and each of its parts' key, fields and node."""
    objects = packed.recipe.objects
    for number, graph in enumerate(graphs_in(packed.recipe.tree)):
        for key, part in graph.parts_by_key(objects).items():
            yield number, key, part.values.children(objects), part


def edge_keys(part: AnyPart) -> tuple[str, ...]:
    """Of the fields that hold the ends of its edges, if it has them."""
    return part.edges if isinstance(part, GraphDictNode) else ("edge_index",)


def named_unit(part: AnyPart, key: str) -> str | None:
    """Return "nodes" or "edges", or None if the key does not tell."""
    if key in edge_keys(part):
        return "edges"
    if isinstance(part, GraphDictNode) and key == part.nodes:
        return "nodes"
    named = next((unit for unit, parts in _KEY_PARTS.items() if parts.search(key)), None)
    return named or ("nodes" if key in _NODE_KEYS else None)


def unit_of_dense(column: Column) -> str:
    """What a column of dense graphs has a row for, or "pairs"."""
    stacked = "nodes" if column.side is None else "pairs"
    return {Kind.SCATTER: "edges", Kind.STACK: stacked}.get(column.kind, "graphs")


def is_even(counts: Tensor) -> bool:
    return bool((counts == counts[:1]).all())
