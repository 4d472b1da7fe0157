"""One rank's pass through one epoch."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .states import State


class Cursor:
    """Yields the runs of a pass. Whoever hands out one of their batches adds it to `done` first.

    A run is a `Run` of positions, a `ShardLoad`, or an iterable of each batch's indices.
    """

    epoch = 0
    resumes = False  # whether it follows a loaded state
    done = 0
    held: Iterable[object] = ()  # the batches that count as done, but that nobody has used yet

    def __init__(
        self, runs: Iterable[Any], steps: int | None, after: Callable[[int], State], end: State
    ) -> None:
        """`steps` are those of the busiest rank. `after` gives the position after fewer."""
        self._runs, self.steps, self._after, self._end = runs, steps, after, end
        self.notes: State = {}  # how the epoch was cut into batches

    @classmethod
    def stopped(cls, position: State) -> Cursor:
        """One that stays at `position`, which has its epoch too."""
        cursor = cls((), 0, lambda steps: position, position)
        cursor.epoch = position["epoch"]
        return cursor

    def __iter__(self) -> Iterator[Any]:
        return iter(self._runs)

    def finish(self) -> None:
        """Call this after the last batch. A rank may have had a step less than the others."""
        self.done = self.steps = max(self.done, self.steps or 0)
        self.held = ()

    def state(self, back: int = 0) -> State:
        """How far the ranks have come, or had `back` batches ago."""
        steps = max(self.done - back - operator.length_hint(self.held), 0)
        position = self._end if steps == self.steps else self._after(steps)
        return copy.deepcopy({"epoch": self.epoch, **position, **self.notes})
