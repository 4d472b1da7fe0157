"""Shards under a budget: the epoch's run of shards is cut into batches, and those among the ranks.

Every rank knows the size of every sample, so all cut the same batches, and take equally many.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..base.arguments import integer
from ..kernels import cpu
from ..kernels.order import Order, Run
from . import spans
from .budgets import DRAWS, Budget, draw_of, for_ranks, redrawn, split
from .epochs import STATE_FORMAT, SavedState, State, check_state
from .permutation import MAX_SEED
from .ranks import Settings
from .shards import (
    ShardLoad,
    ShardProgress,
    ShardSampler,
    ShardSchedule,
    order_within,
    span_of_rank,
)
from .slices import RankSlice
from .spans import ShardPosition, ShardSequence, Spans


class _Batches(NamedTuple):
    """Some spans of the epoch's run, joined and cut at `bounds`. Each rank has a run of those."""

    whole: Spans
    bounds: list[int]
    ranks: int
    steps: int = 0  # that were taken before this pass

    def numbers(self, rank: int, steps: int) -> range:
        """A rank's batches after so many steps of this pass."""
        return spans.own(len(self.bounds) - 1, rank, self.ranks)[self.steps + steps :]

    def samples(self, runs: Iterable[range]) -> Spans:
        """Of these runs of batches."""
        wanted = (range(self.bounds[run[0]], self.bounds[run[-1] + 1]) for run in runs if run)
        return list(itertools.chain.from_iterable(spans.parts(self.whole, wanted)))

    def left(self, steps: int) -> Spans:
        return self.samples(self.numbers(rank, steps) for rank in range(self.ranks))


class _Progress(ShardProgress):
    """Its positions have only `left`."""

    rank_slice: RankSlice

    def __init__(
        self, own: RankSlice, start: ShardPosition, batches: _Batches, sizes: list[int]
    ) -> None:
        super().__init__(own, start, _END, max(sizes, default=1))
        self._batches, self._sizes = batches, sizes

    def next_size(self) -> int:
        return self._sizes[self.rank_slice.done]

    def within(self, order: Order, rows: range) -> Run:
        sizes = map(self._sizes.__getitem__, range(self.rank_slice.done, len(self._sizes)))
        ends = itertools.accumulate(sizes, initial=rows.start)
        inside = itertools.takewhile(rows.stop.__ge__, ends)
        return Run.of_spans(order, list(itertools.starmap(range, itertools.pairwise(inside))))

    def position(self, back: int = 0) -> ShardPosition:
        steps = max(self.rank_slice.done - back, 0)
        if steps >= self.rank_slice.steps:
            return _END
        return ShardPosition(left=tuple(self._batches.left(steps))) if steps else self._start


_END = ShardPosition(left=())


@dataclass(eq=False)
class BudgetShardSchedule(ShardSchedule):
    """As `BudgetSchedule`, every epoch has as many batches. The budget's costs are by shard."""

    budget: Budget | None  # None until the samples' sizes are known

    @property
    def end(self) -> ShardPosition:
        return _END

    def begin(self) -> tuple[ShardProgress, list[ShardLoad]]:
        self.agree()
        seed, epoch, start = self.epochs.seed, self.epochs.next, self.epochs.start
        for draw in DRAWS if start.left is None else [self.epochs.draw]:
            shuffle = redrawn(seed, epoch, draw)
            bounds = self._cut(shuffle, self._all)
            if len(bounds) - 1 <= self._most:
                break
        batches, self.epochs.draw = self._dealt(shuffle, start, bounds), draw
        own, turns = self._slice_of(batches), self._turns(*shuffle)
        whole, left = range(len(batches.bounds) - 1), range(own.ranks)
        mine = span_of_rank([batches.numbers(rank, 0) for rank in left], [whole], own)
        sizes = [batches.bounds[i + 1] - batches.bounds[i] for each in mine for i in each]
        samples = batches.samples(mine)
        loads = [
            ShardLoad(turns[t], t, rows) for t, rows in self._sequence(turns).by_shard(samples)
        ]
        return self._begun(_Progress(own, start, batches, sizes), shuffle), loads

    def samples(self) -> int:
        self._require_one_rank()
        return super().samples()

    def rank_slice(self, left: int | None = None) -> RankSlice | None:
        """Of the batches of a whole epoch, one a step."""
        if self.budget is None:
            return None
        place = self.ranks.place()
        count = for_ranks(self._most, spans.size(self._all), place[1])
        return RankSlice(count, 0, place, 1, self.uneven, False)

    def state(self, back: int = 0) -> State:
        epoch, place = self.epochs.latest(back)
        where = {"epoch": epoch, "draw": self.epochs.draw, "left": self._listed(place)}
        return {"format": STATE_FORMAT, **self._identity(), **self.epochs.seeds(), **where}

    def load_state(self, state: SavedState) -> None:
        check_state(state, self._identity(), ("seed", "epoch", "draw", "left"))
        draw, place = draw_of(state), self._place(state)
        self.epochs.restore(state, place, finished=place == _END)
        self.epochs.draw = draw

    def boundary(self, state: SavedState, end: bool) -> State:
        return {**state, "left": [] if end else None}

    def steps_left(self, state: SavedState) -> int:
        seed, epoch = (
            integer(f"The state's {k}", state[k], 0, MAX_SEED) for k in ("seed", "epoch")
        )
        shuffle, place = redrawn(seed, epoch, draw_of(state)), self._place(state)
        if place.left is None:
            return len(self)
        return self._slice_of(self._dealt(shuffle, place, self._cut(shuffle, self._all))).steps

    def settings(self) -> Settings:
        return {**super().settings(), **({} if self.budget is None else self.budget.settings())}

    def _identity(self) -> State:
        identity = super()._identity()
        return {**identity, "order": f"{identity['order']}, under a budget"}

    def _listed(self, place: ShardPosition) -> list[list[int]] | None:
        return None if place.left is None else [[span.start, span.stop] for span in place.left]

    def _place(self, state: SavedState) -> ShardPosition:
        if state["left"] is None:
            return ShardPosition()
        left, low, total = [], 0, spans.size(self._all)
        for start, stop in state["left"]:
            start = integer("The state's start of a span", start, low, total - 1)
            low = integer("The state's end of a span", stop, start + 1, total)
            left.append(range(start, low))
        return ShardPosition(left=tuple(left))

    @property
    def _all(self) -> Spans:
        return [range(sum(self.lengths or ()))]

    @property
    def _most(self) -> int:
        assert self.budget is not None
        cut, length = self._cut, spans.size(self._all)
        return self.budget.most(lambda epoch: cut((0, epoch), self._all), length, self.shuffle)

    def _sequence(self, turns: list[int]) -> ShardSequence:
        assert self.lengths is not None
        return ShardSequence([self.lengths[shard] for shard in turns])

    def _costs(self, shuffle: tuple[int, int], wanted: Spans) -> Iterator[torch.Tensor]:
        """Of these positions of the epoch's run, in their order, a part of a shard at a time."""
        assert self.budget is not None and self.lengths is not None
        turns, each = self._turns(*shuffle), self.budget.costs.split(self.lengths)
        for turn, rows in self._sequence(turns).by_shard(wanted):
            costs = each[shard := turns[turn]]
            order = order_within(shard, len(costs), shuffle if self.shuffle else None)
            yield from (costs[cpu.sample(order, span.start, len(span))] for span in rows)

    def _cut(self, shuffle: tuple[int, int], wanted: Spans) -> list[int]:
        """The bounds of the longest batches, among the `wanted` positions once they are joined."""
        budget, bounds = self.budget, [0]
        assert budget is not None
        last = budget.costs[:0]  # the batch that the next shard may still add to
        for costs in self._costs(shuffle, wanted):
            rows, done = torch.cat([last, costs]), bounds[-1]
            given = Order(len(rows)), range(len(rows)), self.batch_size, rows, budget.limits
            *starts, _ = cpu.fill(*given, budget.padded)
            bounds += [done + start for start in starts[1:]]
            last = rows[starts[-1] :]
        return [*bounds, bounds[-1] + len(last)] if len(last) else bounds

    def _dealt(self, shuffle: tuple[int, int], start: ShardPosition, bounds: list[int]) -> _Batches:
        """The unbroken epoch's batches if `start` is at one of its steps, and else new ones."""
        ranks = self.ranks.place()[1]
        bounds = split(bounds, for_ranks(self._most, bounds[-1], ranks))
        batches = _Batches(self._all, bounds, ranks)
        if start.left is None:
            return batches
        left = list(start.left)
        steps = bisect.bisect_left(bounds, left[0].start) if left else 0
        if batches.left(steps) == left:
            return batches._replace(steps=steps)
        bounds = self._cut(shuffle, left)
        return _Batches(left, split(bounds, for_ranks(len(bounds) - 1, bounds[-1], ranks)), ranks)

    def _slice_of(self, batches: _Batches) -> RankSlice:
        count, done = len(batches.bounds) - 1, batches.steps * batches.ranks
        # What is left of an epoch may be too little to go round, and is then dropped in peace.
        total = max(count, batches.ranks)
        return RankSlice(total, total - count + done, self.ranks.place(), 1, self.uneven, False)


class BudgetShardSampler(ShardSampler):
    """The `sampler` of a `ShardLoader` that has a budget."""

    def __init__(self, budget: Budget | None, *arguments: Any, **options: Any) -> None:
        self.budget = budget
        super().__init__(*arguments, **options)

    def __schedule__(self) -> BudgetShardSchedule:
        fields: dict[str, Any] = vars(super().__schedule__())
        return BudgetShardSchedule(**fields, budget=self.budget)
