"""Batches that are as long as a budget of nodes, edges or tokens allows, as many in each epoch."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import integer
from ..kernels import cpu
from ..kernels.order import Order, Run
from ..kernels.table import Table
from ..padding.budget import Limit, cost_of
from ..store import Store
from .batches import BatchSchedule
from .epochs import CountedProgress, SavedState, State, check_state
from .permutation import branch
from .ranks import Settings
from .sampler import Sampler
from .slices import RankSlice

_TRIALS = 8
_TRIAL_SAMPLES = 8_000_000  # in all trials together
_REDRAWS = 64  # each fails with a chance near 1 / 9; after them comes a trial's own order
DRAWS = range(_REDRAWS + 1)
NO_DROP_LAST = "Under a budget every sample comes once, so drop_last does not apply."


def trials(length: int) -> range:
    """The epochs of seed 0 that decide how many batches an epoch has, whatever its seed."""
    return range(max(1, min(_TRIALS, _TRIAL_SAMPLES // max(length, 1))))


def redrawn(seed: int, epoch: int, draw: int) -> tuple[int, int]:
    """The seed and the epoch of an order that is drawn again."""
    return (0, 0) if draw == _REDRAWS else (branch(seed, draw), epoch)


def draw_of(state: SavedState) -> int:
    return integer("The state's draw", state["draw"], 0, _REDRAWS)


def for_ranks(fewest: int, samples: int, ranks: int) -> int:
    """So many batches, rounded up for the ranks as far as the samples go."""
    return min(-(-fewest // ranks) * ranks, samples)


class BudgetSlice:
    """Batches, by their bounds in the order, dealt to the ranks in turn."""

    def __init__(self, bounds: list[int], rank_slice: RankSlice) -> None:
        """`rank_slice` is of the batches, one a step."""
        self.bounds, self.rank_slice, self.done = bounds, rank_slice, 0

    def position(self, back: int = 0) -> int:
        self.rank_slice.done = self.done
        return self.bounds[self.rank_slice.position(back)]

    def runs(self, order: Order) -> Iterator[Run]:
        own, bounds = self.rank_slice, self.bounds
        turns = ((own.start + own.rank + i * own.ranks) % own.length for i in range(own.count))
        yield Run.of_spans(order, [range(bounds[at], bounds[at + 1]) for at in turns])
        self.done = own.steps


@dataclass(eq=False)
class Budget:
    costs: Tensor  # int64 [samples, limits]
    limits: list[int]
    batches: int | None = None  # of an epoch, on all ranks together, once that is known
    padded: bool = False  # whether each sample of a batch costs as much as its costliest

    @classmethod
    def of(cls, table: Table, limits: Sequence[Limit], pad: bool) -> Budget:
        """With `pad`, every dense graph takes as many nodes as the largest."""
        costs = [cost_of(table, limit.measures) for limit in limits]
        costs = [
            cost.max().expand_as(cost) if pad and limit.stacked else cost
            for cost, limit in zip(costs, limits, strict=True)
        ]
        padded = any(limit.stacked for limit in limits)
        return cls(torch.stack(costs, 1), [limit.most for limit in limits], padded=padded)

    def fitting(self, draws: int | None = None) -> int:
        """A batch size that never ends a batch before the limits do. `draws`: with replacement."""
        most = len(self.costs) if draws is None else draws
        for costs, limit in zip(self.costs.unbind(1), self.limits, strict=True):
            if draws is None:
                most = min(most, int((costs.sort().values.cumsum(0) <= limit).sum()))
            elif least := int(costs.min()):
                most = min(most, limit // least)
        return max(most, 1)

    def settings(self) -> Settings:
        return {"the budget": self.limits, "the samples' sizes": int(self.costs.sum())}

    def most(self, cut: Callable[[int], list[int]], length: int, random: bool) -> int:
        """The batches of every epoch. `cut` gives the bounds of one of seed 0's."""
        if self.batches is None:
            epochs = trials(length) if random else range(1)
            most = max(len(cut(epoch)) - 1 for epoch in epochs)
            # Few trials say little, but so long an epoch varies by far less than this.
            margin = math.isqrt(most) if random and len(epochs) < _TRIALS else 0
            self.batches = min(most + margin, length)
        return self.batches


@dataclass(eq=False)
class BudgetSchedule(BatchSchedule):
    """Cuts the epoch's order where the next sample would break a limit, or `batch_size` is reached.

    The number of batches is that of the longest of a few trial shuffles, rounded up for the ranks.
    A shorter epoch has its largest batches halved. A longer one is drawn again.
    """

    budget: Budget

    def begin(self) -> tuple[CountedProgress, Iterable[Run]]:
        self.agree()
        start, seed, epoch = self.epochs.start, self.epochs.seed, self.epochs.next
        for draw in [self.epochs.draw] if start else DRAWS:
            order = self._drawn(seed, epoch, draw)
            bounds = self._cut(order, 0)
            if len(bounds) - 1 <= self.most:
                break
        own, self.epochs.draw = self._dealt(order, start, bounds), draw
        self.epochs.begin(own)
        return own, own.runs(self._with_draws(order))

    def samples(self) -> int:
        self._require_one_rank()
        return self.length

    def __len__(self) -> int:
        return len(self._slice_of(self._batches(self.most, self.length), 0))

    def state(self, back: int = 0) -> State:
        return {**super().state(back), "draw": self.epochs.draw}

    def load_state(self, state: SavedState) -> None:
        check_state(state, self.spec._asdict(), ("draw",))
        draw = draw_of(state)
        super().load_state(state)
        self.epochs.draw = draw

    def steps_left(self, state: SavedState) -> int:
        order = self._drawn(state["seed"], state["epoch"], state["draw"])
        return self._dealt(order, state["position"]).rank_slice.steps

    def settings(self) -> Settings:
        return {**super().settings(), **self.budget.settings()}

    @property
    def most(self) -> int:
        """The batches of an epoch, on all ranks together."""
        random = bool(self.shuffle or self.tickets)
        return self.budget.most(
            lambda epoch: self._cut(self.order(0, epoch), 0), self.length, random
        )

    def _drawn(self, seed: int, epoch: int, draw: int) -> Order:
        return self.order(*redrawn(seed, epoch, draw))._replace(seed=seed, epoch=epoch)

    def _cut(self, order: Order, start: int) -> list[int]:
        positions, budget = range(start, self.length), self.budget
        return cpu.fill(
            order, positions, self.batch_size, budget.costs, budget.limits, budget.padded
        )

    def _batches(self, fewest: int, samples: int) -> int:
        return for_ranks(fewest, samples, self.ranks.place()[1])

    def _slice_of(self, batches: int, start: int) -> RankSlice:
        return RankSlice(batches, start, self.ranks.place(), 1, self.uneven, False)

    def _dealt(self, order: Order, start: int, bounds: list[int] | None = None) -> BudgetSlice:
        """The unbroken epoch's batches if `start` is at one of its steps, and else new ones."""
        bounds = split(bounds or self._cut(order, 0), self._batches(self.most, self.length))
        steps = bounds[:-1][:: self.ranks.place()[1]]
        if start in steps or start == self.length:
            return BudgetSlice(bounds, self._slice_of(len(bounds) - 1, bounds.index(start)))
        rest = self._cut(order, start)
        rest = split(rest, self._batches(len(rest) - 1, self.length - start))
        return BudgetSlice(rest, self._slice_of(len(rest) - 1, 0))


class BudgetSampler(Sampler):
    """The `sampler` of a `Loader` that has a budget."""

    def __init__(self, store: Store, budget: Budget, **options: Any) -> None:
        if options["drop_last"]:
            raise ValueError(NO_DROP_LAST)
        self._budget = budget
        super().__init__(store, **options)

    def __schedule__(self) -> BudgetSchedule:
        plain = super().__schedule__()
        plain.name += ", under a budget"
        return BudgetSchedule(**vars(plain), budget=self._budget)

    def __setstate__(self, state: State) -> None:
        if "_budget" not in state:  # as the first release pickled it
            parts = state.pop("_costs"), state.pop("_budgets"), state.pop("_most", None)
            state["_budget"], state["_epochs"].draw = Budget(*parts), state.pop("_draw")
        vars(self).update(state)


def split(bounds: list[int], count: int) -> list[int]:
    """Halve the largest batches until there are `count`."""
    heap = [(low - high, low, high) for low, high in itertools.pairwise(bounds)]
    heapq.heapify(heap)
    while len(heap) < count:
        _, low, high = heapq.heappop(heap)
        middle = (low + high) // 2
        heapq.heappush(heap, (low - middle, low, middle))
        heapq.heappush(heap, (middle - high, middle, high))
    return [*sorted(low for _, low, _ in heap), bounds[-1]]
