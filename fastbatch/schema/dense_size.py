"""A dense batch grows with the square of its largest graph, so one graph can fill the device."""

from __future__ import annotations

import math

import torch

from ..base import memory
from ..kernels.table import Plan
from .nodes import DenseNode, Role, referred, walk
from .recipe import Packed


class DenseSize:
    """Of all dense graphs of a table. It is that table's `guard`, and keeps no data alive."""

    def __init__(self, packed: Packed, graphs: list[DenseNode]) -> None:
        table, self._fitted = packed.table, memory.ALWAYS_FITS
        self._device, self._selection = table.device, table.selection
        # By the level of a graph's nodes: the bytes for each node, and for each pair of nodes.
        self._bytes: dict[int, list[int]] = {}
        for column in (table.columns[at] for g in graphs for at in referred(g, Role.COLUMN)):
            if column.stacked_level is not None:
                own = self._bytes.setdefault(column.stacked_level, [0, 0])
                own[column.side is not None] += math.prod(column.shape[1:]) * column.dtype.itemsize
        counts = table.offsets[:, list(self._bytes)].diff(dim=0)
        counts = counts if table.selection is None else counts[table.selection]
        self._largest, self._at = ([0] * len(self._bytes),) * 2
        if len(counts):
            self._largest, self._at = (each.tolist() for each in counts.max(0))
        self._most = self._each(self._largest)

    @classmethod
    def of(cls, packed: Packed) -> DenseSize | None:
        graphs = [node for node in walk(packed.recipe.tree) if isinstance(node, DenseNode)]
        return cls(packed, graphs) if graphs else None

    def __call__(self, plan: Plan) -> None:
        if plan.slots * self._most <= self._fitted:
            return
        counts = [plan.counts(level) for level in self._bytes]
        longest = list(map(max, counts))
        if not self._fits(plan.slots, longest):
            own = counts[longest.index(max(longest))]
            sample = plan.samples()[own.index(max(longest))]
            if self._selection is not None:
                sample = int((self._selection == sample).nonzero()[0])
            raise self._error(plan.slots, longest, sample)

    def require(self, batch_size: int, max_nodes: int | None) -> None:
        """Raise unless a full batch with the largest graph fits, which every epoch will have."""
        largest = max(self._largest)
        count = batch_size if max_nodes is None else min(batch_size, max_nodes // max(largest, 1))
        if not self._fits(count, self._largest):
            raise self._error(count, self._largest, self._at[self._largest.index(largest)])

    def _each(self, longest: list[int]) -> int:
        sizes = zip(longest, self._bytes.values(), strict=True)
        return sum(n * node + n * n * pair for n, (node, pair) in sizes)

    def _fits(self, count: int, longest: list[int]) -> bool:
        needed = count * self._each(longest)
        if needed > self._fitted and memory.could_hold(self._device, needed):
            self._fitted = needed  # asking again would cost more than the batch
        return needed <= self._fitted

    def _error(self, count: int, longest: list[int], sample: int) -> Exception:
        each, largest, free = (
            self._each(longest),
            max(longest),
            memory.free_bytes(self._device) or 0,
        )
        way_out = (
            f"Pass the loader max_nodes={max(free // 8 // each, 1) * largest}, which bounds a "
            "batch's graphs times its longest, so that large graphs come in small batches."
            if each <= free
            else "No max_nodes can help, since it does not fit alone. Leave that graph out."
        )
        return torch.OutOfMemoryError(
            f"Graph {sample} has {largest:,} nodes, so a dense batch of {count} with it takes "
            f"{count * each:,} bytes, and {self._device} has {free:,} free. {way_out}"
        )
