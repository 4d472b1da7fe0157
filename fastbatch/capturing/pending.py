"""Batches that are not collated yet, so that the step's CUDA graph can do that too.

The host plans each batch, and so knows its sizes. It sends that plan before the replay.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import cpu
from ..kernels.backend import DeviceCollator
from ..kernels.draws import Draws
from ..kernels.order import Run, draws_of
from ..kernels.table import DENSE, FIXED, Kind
from ..stages.padding.budget import counts_of
from ..store.engine import Engine
from .leaves import flatten
from .shapes import Sizes, is_plain


class Columns:
    """Which column of an engine's table each leaf of its batches is."""

    def __init__(self, engine: Engine) -> None:
        self.engine, table = engine, engine.table
        self.places: dict[int, int] = {}  # by the leaf's place; none if a graph cannot collate
        self.terms: list[tuple[int, int]] = []  # of each of a batch's sizes, as in `Table.shape`
        by_kernel = not (engine.staged.steps or engine.recipe.limits or table.slots or table.guard)
        ragged = any(column.stacked_level is not None or column.closed for column in table.columns)
        if isinstance(engine.collator, DeviceCollator) and by_kernel and table.size and not ragged:
            self._plan = cpu.planner(table).at
            self._match()

    def batches(self, run: Run) -> Iterator[object]:
        if not self.places:
            return self.engine.batches(run)
        return (
            Pending(self, indices, draws, self._plan(indices.data_ptr(), indices.numel()))
            for indices, draws in zip(cpu.batches_of(run), draws_of(run), strict=True)
        )

    def _match(self) -> None:
        table, (outputs, plan) = self.engine.table, self.engine.outputs([0], Draws())
        flat = flatten(self.engine.finish(outputs, plan))
        numbers = {id(each): at for at, each in enumerate(outputs)}
        places, terms = dict[int, int](), list[tuple[int, int]]()
        for at, leaf in enumerate(flat.leaves):
            if type(leaf) is int and flat.keys[at] == "num_nodes" and "batch" in flat.keys[at:]:
                leaf = flat.leaves[flat.keys.index("batch", at)]
            if is_plain(leaf) and id(leaf) in numbers:
                terms += table.shape(table.columns[numbers[id(leaf)]])
                places |= {at: numbers[id(leaf)]} if leaf is flat.leaves[at] else {}
            elif isinstance(leaf, Tensor | int):
                return
        self.places, self.terms = places, terms


class Pending(NamedTuple):
    columns: Columns
    indices: Tensor  # on the host
    draws: Draws
    plan: Any

    def sizes(self) -> Sizes:
        columns, totals = self.columns, self.plan.totals
        sizes = [
            size if extent == FIXED else size + totals[extent] for size, extent in columns.terms
        ]
        return Sizes((columns, self.draws.step), totals[DENSE], sizes, columns.engine.device)

    def mean_sizes(self) -> list[float]:
        """Of all batches with as many samples."""
        table, count = self.columns.engine.table, len(self.indices)
        rows = (counts_of(table, level).double().mean() for level in range(table.levels))
        totals = [*(count * float(mean) for mean in rows), count]
        return [size + (extent != FIXED and totals[extent]) for size, extent in self.columns.terms]

    def batch(self) -> Any:
        return self.columns.engine.collate(self.indices, None, self.draws)


class Collation:
    """The launch that makes batches like this one, in tensors like these."""

    def __init__(self, like: Pending, leaves: list[Any]) -> None:
        engine, self._like, self._places = like.columns.engine, like, like.columns.places
        columns = []
        for at, number in self._places.items():
            column = engine.table.columns[number]
            extents = [extent for _, extent in engine.table.shape(column)]
            has_rows = column.level != DENSE and column.level in extents and column.kind != Kind.PTR
            capacity = leaves[at].shape[extents.index(column.level)] if has_rows else None
            columns.append(column._replace(capacity=capacity))
        table = engine.table._replace(columns=tuple(columns), slots=len(like.indices))
        collator = engine.collator.derived(table)
        assert isinstance(collator, DeviceCollator)
        self._collator, self._data = collator, [column.data for column in columns]
        self._addresses = list(map(Tensor.data_ptr, self._data))
        self.words: int = like.plan.words + 1  # the last says which draws

    def launch(self, words: Tensor, leaves: list[Any]) -> None:
        """Replace the tensors among `leaves`."""
        indices, plan = self._like.indices, words.data_ptr()
        draws = Draws(step=self._like.draws.step, offsets=words[-1:])
        outputs, _ = self._collator.collate_at(indices.data_ptr(), len(indices), plan, plan, draws)
        for at, output in zip(self._places, outputs, strict=True):
            leaves[at] = output

    def is_current(self) -> bool:
        """Whether the data are where they were. It raises if they are gone."""
        self._collator.prepare()
        return list(map(Tensor.data_ptr, self._data)) == self._addresses

    def write(self, batch: Pending, address: int) -> None:
        batch.plan.write(address)
        ctypes.c_int64.from_address(address + 8 * (self.words - 1)).value = batch.draws.offset()
