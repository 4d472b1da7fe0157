"""The split of shards: each rank takes one span of the epoch, and so loads only some of them."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..base.arguments import integer
from ..kernels.order import MAX_SAMPLES, Order, Run
from . import spans
from .cursor import Cursor
from .orders import ByShard, Part, resized
from .permutation import MAX_SEED
from .ranks import MAX_RANKS
from .slices import RankSlice
from .spans import ShardPosition, ShardSequence, Spans
from .split import Batches, Split
from .states import SavedState, State, number


class ShardLoad(NamedTuple):
    """One load of a shard."""

    part: Part
    turn: int  # among the epoch's shards
    rows: Spans | None  # positions in the part's order; None is all from `skipped` on
    skipped: int = 0


class ShardCursor(Cursor):
    """Its runs are loads. A batch may span several, so it also tells the sizes of the batches."""

    state_at_start: SavedState
    batch_size: int  # of the largest
    own: RankSlice | None = None  # of the samples, where it deals those and knows their number
    sizes: list[int] | None = None  # of this rank's batches, where it deals those
    # With unknown lengths, it must be told each batch's count, and the turn and position after it.
    note: Callable[[tuple[int, tuple[int, int]]], None] | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it starts at the start of an epoch whose length is known."""
        state = self.state_at_start
        begun = state.get("left") is not None or any(map(state.get, ("shard", "position", "cuts")))
        return self.steps is not None and not begun

    def order_of(self, load: ShardLoad, length: int) -> Order:
        """Of a shard that has turned out to be so long."""
        part = resized(load.part, length) if load.rows is None else load.part
        return part.drawn(self.state_at_start)

    def next_size(self) -> int:
        if self.sizes is not None:
            return self.sizes[self.done]
        return self.batch_size if self.own is None else self.own.size(self.done)

    def within(self, order: Order, rows: range) -> Run:
        """Those of the next batches that lie within these positions, and can be one run."""
        if self.sizes is not None:
            sizes = map(self.sizes.__getitem__, range(self.done, len(self.sizes)))
            ends = itertools.accumulate(sizes, initial=rows.start)
            inside = itertools.takewhile(rows.stop.__ge__, ends)
            return Run.of_spans(order, list(itertools.starmap(range, itertools.pairwise(inside))))
        most = len(rows) // self.batch_size
        most = most if self.own is None else max(min(most, self.own.full - self.done), 0)
        return Run(order, rows.start, most * self.batch_size, self.batch_size)


class Contiguous(Split):
    """Ranks that are dealt batches take unequal numbers of samples, so a position is then a list
    of the spans that are left. Otherwise it is a `ShardPosition`."""

    takes_turns = False
    order: ByShard

    def require_lengths(self) -> None:
        if self.order.shards.lengths is None:
            raise TypeError("These shards' lengths are unknown. Pass lengths= to get a len().")

    def boundary(self, end: bool) -> State:
        if self.of_batches:
            return {"left": [] if end else None}
        return ShardPosition(len(self.order.shards.names) if end else 0).state()

    def position_in(self, state: SavedState) -> State:
        if not self.of_batches:
            return self._position(state).state()
        left, low, length = [], 0, self.order.length
        for start, stop in state["left"] or ():
            start = integer("The state's start of a span", start, low, length - 1)
            low = integer("The state's end of a span", stop, start + 1, length)
            left.append([start, low])
        return {"left": None if state["left"] is None else left}

    def _position(self, state: SavedState) -> ShardPosition:
        names, lengths, _ = self.order.shards
        shard = number(state, "shard", len(names))
        most = MAX_SAMPLES if shard < len(names) else 0
        if lengths is not None:
            parts = self.order.parts(*(number(state, key, MAX_SEED) for key in ("seed", "epoch")))
            most = sum(part.length for part in parts[shard:])
        place = ShardPosition(shard, number(state, "position", most))
        if state["cuts"] and lengths is None:
            raise ValueError("This state was saved with known lengths. Pass lengths= here too.")
        left = most - place.position
        for ranks, taken in state["cuts"]:
            ranks = integer("The state's world size", ranks, 1, MAX_RANKS)
            taken = integer("The state's samples taken", taken, 1, left // ranks)
            place, left = place.after(ranks, taken), left - ranks * taken
        return place

    def samples(self, state: SavedState, batch_size: int, drop_last: bool) -> ShardCursor:
        parts = self.order.parts(state["seed"], state["epoch"])
        start = ShardPosition(state["shard"], state["position"], tuple(map(tuple, state["cuts"])))
        if self.order.shards.lengths is None:
            return self._of_unknown_lengths(parts, start, state, batch_size)
        run, length = ShardSequence([part.length for part in parts]), self.order.length
        left = run.left(start)
        own = self.rank_slice(length, length - spans.size(left), batch_size, drop_last)
        # Ranks that go on with their own spans pad as they would have.
        same_ranks = start.cuts and start.cuts[-1][0] == own.ranks
        whole = run.left(start._replace(cuts=start.cuts[:-1])) if same_ranks else left
        cursor = ShardCursor(
            _loads(parts, _span_of_rank(left, whole, own)),
            own.steps,
            lambda steps: start.after(own.ranks, own.taken(steps)).state(),
            self.boundary(end=True),
        )
        cursor.state_at_start, cursor.batch_size, cursor.own = state, batch_size, own
        return cursor

    def _of_unknown_lengths(
        self, parts: list[Part], start: ShardPosition, state: SavedState, batch_size: int
    ) -> ShardCursor:
        if (ranks := self.ranks.place()[1]) > 1:
            raise ValueError(
                f"To give {ranks} ranks equal slices, the shards' lengths must be known. Call "
                "len(loader) on every rank first, which counts them."
            )
        loads = [ShardLoad(part, turn, None) for turn, part in enumerate(parts)][start.shard :]
        loads[:1] = [load._replace(skipped=start.position) for load in loads[:1]]
        ends = collections.deque([(0, start[:2])], maxlen=4)

        def after(steps: int) -> State:
            return ShardPosition(*dict(ends)[steps]).state()

        cursor = ShardCursor(loads, None, after, self.boundary(end=True))
        cursor.state_at_start, cursor.batch_size, cursor.note = state, batch_size, ends.append
        return cursor

    def left(self, state: SavedState) -> Spans:
        whole = [(0, self.order.length)]
        return list(itertools.starmap(range, whole if state["left"] is None else state["left"]))

    def first_batch(self, batches: Batches, state: SavedState) -> int | None:
        if state["left"] is None or (left := self.left(state)) == batches.spans:
            return 0
        ranks, count = self.ranks.place()[1], len(batches.bounds) - 1
        steps = bisect.bisect_left(batches.bounds, left[0].start) if left else count
        return min(steps * ranks, count) if _left_after(batches, ranks, steps) == left else None

    def batches(self, batches: Batches, own: RankSlice, state: SavedState) -> ShardCursor:
        bounds, ranks, before = batches.bounds, own.ranks, own.start // own.ranks
        count, start = len(bounds) - 1, {"left": state["left"]}
        left = [spans.own(count, rank, ranks)[before:] for rank in range(ranks)]
        mine = _span_of_rank(left, [range(count)], own)

        def after(steps: int) -> State:
            left = _left_after(batches, ranks, before + steps)
            return {"left": [[span.start, span.stop] for span in left]} if steps else start

        loads = _loads(batches.parts, _positions(batches, mine))
        cursor = ShardCursor(loads, own.steps, after, self.boundary(end=True))
        cursor.sizes = [bounds[i + 1] - bounds[i] for each in mine for i in each]
        cursor.state_at_start, cursor.batch_size = state, max(cursor.sizes, default=1)
        return cursor


def _loads(parts: list[Part], positions: Spans) -> list[ShardLoad]:
    found = ShardSequence([part.length for part in parts]).by_shard(positions)
    return [ShardLoad(parts[turn], turn, rows) for turn, rows in found]


def _positions(batches: Batches, numbers: Iterable[range]) -> Spans:
    """Of the batches with these numbers."""
    wanted = (range(batches.bounds[run[0]], batches.bounds[run[-1] + 1]) for run in numbers if run)
    return list(itertools.chain.from_iterable(spans.parts(batches.spans, wanted)))


def _left_after(batches: Batches, ranks: int, steps: int) -> Spans:
    count = len(batches.bounds) - 1
    return _positions(batches, (spans.own(count, rank, ranks)[steps:] for rank in range(ranks)))


def _span_of_rank(left: Spans, whole: Spans, own: RankSlice) -> Spans:
    """A rank's span of what is `left` of `whole`.

    If it can, it pads with its own last sample, which needs no other shard.
    """
    mine = spans.part(left, spans.own(spans.size(left), own.rank, own.ranks)[: own.count])
    if spans.size(mine) == own.count:
        return mine
    total = spans.size(whole)
    spare = (spans.own(total, own.rank, own.ranks) or [own.rank % total])[-1]
    return mine + spans.part(whole, range(spare, spare + 1))
