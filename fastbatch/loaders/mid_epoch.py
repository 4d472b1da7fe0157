"""Keeps the batches of a pass from being half old and half new."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..base.arguments import Indices
from ..kernels import cpu
from ..kernels.draws import Draws
from ..watching.parts import as_array
from .changes import Changes
from .like_dataloader import Collate


class Guard:
    """Checks each batch of one pass.

    A write to a shared column shows at once, and no other edit does. So after another edit, the
    rest of the pass comes from a copy of the dataset as it is then, which `snapshot` makes.
    """

    def __init__(self, changes: Changes, snapshot: Callable[[], Collate]) -> None:
        self._changes, self._snapshot = changes, snapshot  # which keeps the checks valid
        self._intact, self._untouched = changes.intact or (lambda: True), changes.untouched
        self._copy: Collate | None = None
        self._rest: Iterator[Indices] | None = None  # of a run

    def collate(self, collate: Collate, indices: Indices, *draws: Draws) -> object:
        if self._copy is None:
            if self._intact() and (not self._untouched or self._untouched(as_array(indices))):
                return collate(indices, *draws)
            self._copy = self._snapshot()
        return self._copy(indices, *draws)

    def check_of(self, run: Any) -> Callable[[], bool]:
        """For batches that are made with no tensors of indices: the check of each in turn."""
        self._rest = None
        if self._copy is not None:
            return never
        if (untouched := self._untouched) is None:
            return self._intact
        each = map(as_array, cpu.batches_of(run))
        return lambda: self._intact() and untouched(next(each))

    def instead(self, schedule: Any, run: Any, done: int) -> object:
        """Return the run's next batch from the copy. Call it for all the run's others too."""
        self._copy = self._copy or self._snapshot()
        self._rest = self._rest or itertools.islice(schedule.indices_of(run), done, None)
        return self._copy(next(self._rest))


def never() -> bool:
    return False
