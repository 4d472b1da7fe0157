"""The split of a store: the ranks take turns, so one integer says how far they have come."""

from __future__ import annotations

from ..kernels.order import Run
from .cursor import Cursor
from .slices import RankSlice
from .spans import Spans
from .split import Batches, Split
from .states import SavedState, State, number


class Interleaved(Split):
    takes_turns = True

    def boundary(self, end: bool) -> State:
        return {"position": self.order.length if end else 0}

    def position_in(self, state: SavedState) -> State:
        return {"position": number(state, "position", self.order.length)}

    def samples(self, state: SavedState, batch_size: int, drop_last: bool) -> Cursor:
        (part,) = self.order.parts(state["seed"], state["epoch"])
        own = self.rank_slice(part.length, state["position"], batch_size, drop_last)
        runs, end = own.runs(part.drawn(state)), {"position": part.length}
        return Cursor(runs, own.steps, lambda steps: {"position": own.position(steps)}, end)

    def left(self, state: SavedState) -> Spans:
        return [range(state["position"], self.order.length)]

    def first_batch(self, batches: Batches, state: SavedState) -> int | None:
        bounds, start = batches.bounds, state["position"] - batches.spans[0].start
        return (
            bounds.index(start) if start in bounds[:: self.ranks.place()[1]] + bounds[-1:] else None
        )

    def batches(self, batches: Batches, own: RankSlice, state: SavedState) -> Cursor:
        bounds = batches.bounds
        if first := batches.spans[0].start:
            bounds = [first + bound for bound in bounds]
        turns = ((own.start + own.rank + i * own.ranks) % own.length for i in range(own.count))
        mine = [range(bounds[at], bounds[at + 1]) for at in turns]
        runs, end = [Run.of_spans(batches.parts[0].drawn(state), mine)], self.boundary(end=True)
        return Cursor(runs, own.steps, lambda steps: {"position": bounds[own.position(steps)]}, end)
