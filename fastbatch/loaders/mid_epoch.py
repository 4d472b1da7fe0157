"""Keeps the batches of a pass from being half old and half new."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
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

    def collate(self, collate: Collate, indices: Indices, *draws: Draws) -> object:
        if self._copy is None:
            if self._intact() and (not self._untouched or self._untouched(as_array(indices))):
                return collate(indices, *draws)
            self._copy = self._snapshot()
        return self._copy(indices, *draws)

    def batches(
        self, batches_of: Callable[[Any], Iterable[object]], schedule: Any, run: Any
    ) -> Iterator[object]:
        """The same for a run whose batches are made with no tensors of indices."""
        intact, untouched, done = self._intact, self._untouched, 0
        if self._copy is None:
            each = cpu.batches_of(run)
            for batch in batches_of(run):
                if not intact() or (untouched and not untouched(as_array(next(each)))):
                    break
                yield batch
                done += 1
            else:
                return
            self._copy = self._snapshot()
        yield from map(self._copy, itertools.islice(schedule.indices_of(run), done, None))
