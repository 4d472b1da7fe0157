"""Where an epoch's order is cut into batches: by count, or by a budget."""

from __future__ import annotations

import heapq
import itertools
import math
from typing import NamedTuple, Protocol

import torch

from ..kernels import cpu
from .budget import Budget
from .cursor import Cursor
from .orders import Part, Samples
from .permutation import branch
from .ranks import Settings
from .spans import ShardSequence, Spans
from .split import Batches, Split
from .states import SavedState, State, number

_TRIALS = 8
_TRIAL_SAMPLES = 8_000_000  # in all trials together
_REDRAWS = 64  # each fails with a chance near 1 / 9; after them comes a trial's own order


class Cut(Protocol):
    @property
    def suffix(self) -> str:
        """To the name of the order, in a state."""

    def notes_in(self, state: SavedState | None) -> State:
        """Return what the state says of how its epoch was cut, or raise. None is a new epoch."""

    def settings(self) -> Settings:
        """What all ranks must agree in."""

    def length(self, split: Split) -> int:
        """This rank's batches in every epoch."""

    def cursor(self, split: Split, state: SavedState) -> Cursor:
        """Cut what is left at `state`, and have `split` deal it out."""


class ByCount(NamedTuple):
    """Batches of one size. It lists no bounds, so an epoch may be of any length."""

    batch_size: int
    drop_last: bool
    suffix: str = ""

    def notes_in(self, state: SavedState | None) -> State:
        return {}

    def settings(self) -> Settings:
        return {"batch_size": self.batch_size, "drop_last": self.drop_last}

    def length(self, split: Split) -> int:
        return len(split.rank_slice(split.order.length, 0, self.batch_size, self.drop_last))

    def cursor(self, split: Split, state: SavedState) -> Cursor:
        return split.samples(state, self.batch_size, self.drop_last)


class ByBudget:
    """Ends a batch where the next sample would break a limit, or `batch_size` is reached.

    The number of batches is that of the longest of a few trial shuffles, rounded up for the ranks.
    A shorter epoch has its largest batches halved. A longer one is drawn again.
    """

    suffix = ", under a budget"

    def __init__(self, batch_size: int, drop_last: bool, budget: Budget) -> None:
        self.batch_size, self.drop_last = min(batch_size, budget.batch_size), drop_last
        self.budget, self._counts = budget, dict[int, int]()  # of `_most`, by the world size

    def notes_in(self, state: SavedState | None) -> State:
        return {"draw": number(state or {}, "draw", _REDRAWS)}

    def settings(self) -> Settings:
        sizes = {
            "the budget": self.budget.limits,
            "the samples' sizes": int(self.budget.costs.sum()),
        }
        return {"batch_size": self.batch_size, "drop_last": self.drop_last, **sizes}

    def length(self, split: Split) -> int:
        total = self._for_ranks(self._most(split), split.order.length, split)
        if not self.drop_last:
            split.rank_slice(total, 0, 1, False)  # raises if the ranks would drop them all
        return len(split.batch_slice(total, 0, self.drop_last))

    def cursor(self, split: Split, state: SavedState) -> Cursor:
        """The unbroken epoch's batches if `state` is at one of its steps, and else new ones."""
        self.length(split)
        most, start = self._most(split), split.boundary(end=False)
        begun = any(state[key] != start[key] for key in start)
        for draw in [state.get("draw", 0)] if begun else range(_REDRAWS + 1):
            key = (0, 0) if draw == _REDRAWS else (branch(state["seed"], draw), state["epoch"])
            batches = self._whole(split, key, state if begun else None)
            if len(batches.bounds) - 1 <= most:
                break
        if batches.bounds[:1] == [0]:
            batches = self._halved(batches, most, split)
        done = split.first_batch(batches, state) if batches.bounds else None
        if done is None:
            batches = self._rest(split, key, batches, split.left(state))
            batches, done = self._halved(batches, len(batches.bounds) - 1, split), 0
        own = split.batch_slice(len(batches.bounds) - 1, done, self.drop_last)
        cursor = split.batches(batches, own, state)
        cursor.notes = self.notes_in({"draw": draw, **batches.notes})
        return cursor

    def _varies(self, samples: Samples) -> bool:
        """Whether epochs may differ in the batches that they need."""
        return samples.is_random

    def _whole(self, split: Split, key: tuple[int, int], state: SavedState | None) -> Batches:
        """Those of the order with this seed and epoch, as they were cut before `state`."""
        nothing = Batches(split.order.parts(*key), [], [], {})
        return ByBudget._rest(self, split, key, nothing, [range(split.order.length)])

    def _rest(self, split: Split, key: tuple[int, int], whole: Batches, left: Spans) -> Batches:
        """Cut what is left of that anew."""
        return whole._replace(spans=left, bounds=self._bounds(whole.parts, left))

    def _bounds(self, parts: list[Part], wanted: Spans) -> list[int]:
        """Of the longest batches, among the `wanted` positions once they are joined."""
        budget, size, bounds = self.budget, self.batch_size, [0]
        pieces = [
            (parts[turn], span)
            for turn, rows in ShardSequence([part.length for part in parts]).by_shard(wanted)
            for span in rows
        ]
        if len(pieces) == 1 and (part := pieces[0][0]).order.samples is None:  # nothing to join
            span, costs = pieces[0][1], budget.costs[part.first :]
            found = cpu.fill(part.order, span, size, costs, budget.limits, budget.padded)
            return [bound - span.start for bound in found] if span.start else found
        last = budget.costs[:0]  # the batch that the next piece may still add to
        for part, span in pieces:
            samples = cpu.sample(part.order, span.start, len(span)) + part.first
            costs, done = torch.cat([last, budget.costs[samples]]), bounds[-1]
            *starts, _ = budget.fill(costs, size)
            bounds += [done + start for start in starts[1:]]
            last = costs[starts[-1] :]
        return [*bounds, bounds[-1] + len(last)] if len(last) else bounds

    def _most(self, split: Split) -> int:
        """The batches that any epoch may need, on all ranks together."""
        samples, ranks = split.order.samples, split.ranks.place()[1]
        if ranks not in self._counts:
            epochs = trials(samples.length) if self._varies(samples) else range(1)
            most = max(len(self._whole(split, (0, epoch), None).bounds) - 1 for epoch in epochs)
            # Few trials say little, but so long an epoch varies by far less than this.
            margin = math.isqrt(most) if self._varies(samples) and len(epochs) < _TRIALS else 0
            self._counts[ranks] = min(most + margin, samples.length)
        return self._counts[ranks]

    def _for_ranks(self, fewest: int, samples: int, split: Split) -> int:
        """With `drop_last`, the batches that do not go round are dropped instead."""
        return fewest if self.drop_last else for_ranks(fewest, samples, split.ranks.place()[1])

    def _halved(self, batches: Batches, fewest: int, split: Split) -> Batches:
        count = self._for_ranks(fewest, batches.bounds[-1] - batches.bounds[0], split)
        return batches._replace(bounds=halved(batches.bounds, count))


def trials(length: int) -> range:
    """The epochs of seed 0 that decide how many batches an epoch has, whatever its seed."""
    return range(max(1, min(_TRIALS, _TRIAL_SAMPLES // max(length, 1))))


def for_ranks(fewest: int, samples: int, ranks: int) -> int:
    """So many batches, rounded up for the ranks as far as the samples go."""
    return min(-(-fewest // ranks) * ranks, samples)


def halved(bounds: list[int], count: int) -> list[int]:
    """Halve the largest batches until there are `count`."""
    if len(bounds) > count:
        return bounds
    heap = [(low - high, low, high) for low, high in itertools.pairwise(bounds)]
    heapq.heapify(heap)
    while len(heap) < count:
        _, low, high = heapq.heappop(heap)
        middle = (low + high) // 2
        heapq.heappush(heap, (low - middle, low, middle))
        heapq.heappush(heap, (middle - high, middle, high))
    return [*sorted(low for _, low, _ in heap), bounds[-1]]
