"""What a padded graph remembers of its store."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from ..kernels import cpu
from ..kernels.table import Kind, Plan, Table
from .nodes import GraphNode, graphs_in
from .recipe import Context, Packed


class _Rows(NamedTuple):
    kind: Kind
    level: int
    dim: int


class Origin:
    """What a padded graph needs to be unpadded. It keeps none of the store's columns alive."""

    def __init__(self, packed: Packed) -> None:
        table, self.recipe = packed
        self.offsets, self.context = table.offsets, Context(self.recipe.objects, table.device)
        self.columns = [_Rows(column.kind, column.level, column.dim) for column in table.columns]

    @functools.cached_property
    def graphs(self) -> list[GraphNode]:
        return graphs_in(self.recipe.tree)

    def plan(self, words: Tensor, padded: bool) -> Plan:
        """The host's plan of the samples in a padded batch's own."""
        words, slots = words.cpu(), words.shape[1] - 1
        table = Table((), self.offsets, cpu.HOST, slots=slots * padded)
        samples = words[1, : int(words[0, slots])].contiguous()
        return cpu.planner(table).at(samples.data_ptr(), len(samples))
