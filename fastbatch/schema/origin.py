"""What a padded graph remembers of its store."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from ..kernels import cpu
from ..kernels.table import Column, Kind, Plan, Table
from .nodes import AnyGraph, DenseNode, ObjectsNode, graphs_in, walk
from .recipe import Context, Packed


class _Rows(NamedTuple):
    kind: Kind
    level: int
    dim: int
    longest: tuple[int, ...]  # if it is stacked: the level of each dimension after the first


def _rows_of(column: Column) -> _Rows:
    level = column.stacked_level
    longest = () if level is None else (level,) * (1 + (column.side is not None))
    return _Rows(column.kind, column.level, column.dim, longest)


class Origin:
    """What a padded graph needs to be unpadded. It keeps none of the store's columns alive."""

    def __init__(self, packed: Packed) -> None:
        table, self.recipe = packed
        self.offsets, self.context = table.offsets, Context(self.recipe.objects, table.device)
        self.columns = list(map(_rows_of, table.columns))

    @functools.cached_property
    def graphs(self) -> list[AnyGraph]:
        return graphs_in(self.recipe.tree)

    @functools.cached_property
    def objects_of_graphs(self) -> set[ObjectsNode]:
        """Those that a dummy graph has too. Dense batches have no dummy graph."""
        graphs = (graph for graph in self.graphs if not isinstance(graph, DenseNode))
        return {node for graph in graphs for node in walk(graph) if isinstance(node, ObjectsNode)}

    def plan(self, words: Tensor, padded: bool) -> Plan:
        """The host's plan of the samples in a padded batch's own."""
        words, slots = words.cpu(), words.shape[1] - 1
        table = Table((), self.offsets, cpu.HOST, slots=slots * padded)
        samples = words[1, : int(words[0, slots])].contiguous()
        return cpu.planner(table).at(samples.data_ptr(), len(samples))
