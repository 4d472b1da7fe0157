"""Batches that are as long as a budget of nodes and edges allows, in equal numbers every epoch."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..base.arguments import integer, warn
from ..kernels import cpu
from ..kernels.order import Order, Run
from ..padding.budget import Limit, cost_of
from ..store import Store, engine_of
from .epochs import Course, State, check_state
from .permutation import branch
from .sampler import Sampler
from .slices import Share

_TRIALS = 8
_TRIAL_SAMPLES = 8_000_000  # in all trials together
_REDRAWS = 64  # each fails with a chance near 1 / 9; after them comes a trial's own order


def trials(length: int) -> range:
    """The epochs of seed 0 that decide how many batches an epoch has, whatever its seed."""
    return range(max(1, min(_TRIALS, _TRIAL_SAMPLES // max(length, 1))))


class _Deal:
    """Batches, by their bounds in the order, dealt to the ranks in turn."""

    def __init__(self, bounds: list[int], share: Share) -> None:
        self.bounds, self.share, self.done = bounds, share, 0

    @property
    def steps(self) -> int:
        """Those that were left when the pass began."""
        return self.share.steps

    def position(self, back: int = 0) -> int:
        self.share.done = self.done
        return self.bounds[self.share.position(back)]

    def mine(self) -> Iterator[range]:
        for step in range(self.share.count):
            at = (self.share.start + self.share.rank + step * self.share.ranks) % self.share.length
            yield range(self.bounds[at], self.bounds[at + 1])


class BudgetSampler(Sampler):
    """Cuts the epoch's order where the next sample would break a limit, or `batch_size` is reached.

    The number of batches is that of the longest of a few trial shuffles, rounded up for the ranks.
    A shorter epoch has its largest batches halved. A longer one is drawn again.
    """

    def __init__(
        self, store: Store, *arguments: Any, limits: Sequence[Limit], **options: Any
    ) -> None:
        if options.get("drop_last"):
            raise ValueError("Under a budget every sample comes once, so drop_last does not apply.")
        self._costs = torch.stack(
            [cost_of(engine_of(store).table, limit.measures) for limit in limits], 1
        )
        self._budgets, self._draw = [limit.most for limit in limits], 0
        super().__init__(store, *arguments, **options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._course._asdict(), ("draw",))
        draw = integer("The state's draw", state["draw"], 0, _REDRAWS)
        super().load_state_dict(state)
        self._draw = draw

    @property
    def _course(self) -> Course:
        course = super()._course
        return course._replace(order=f"{course.order}, under a budget")

    def _count(self) -> int:
        return len(self._share_of(self._batches(self._most, self._length), 0))

    def _state(self, back: int) -> State:
        return {**super()._state(back), "draw": self._draw}

    def _steps_left(self, state: Mapping[str, Any]) -> int:
        order = self._drawn(state["seed"], state["epoch"], state["draw"])
        return self._deal(order, state["position"]).steps

    def _settings(self) -> dict[str, object]:
        return {
            **super()._settings(),
            "the budget": self._budgets,
            "the samples' sizes": int(self._costs.sum()),
        }

    def _runs(self) -> Iterator[tuple[Any, Run]]:
        self._agree()
        start, seed, epoch = self._epochs.start, self.seed, self.epoch
        draws: Iterable[int] = [self._draw] if start else range(_REDRAWS + 1)
        for draw in draws:
            order = self._drawn(seed, epoch, draw)
            bounds = self._cut(order, 0)
            if len(bounds) - 1 <= self._most:
                break
        deal, self._draw = self._deal(order, start, bounds), draw
        if len(deal.share) > len(self):  # only where a state's order was drawn for another budget
            warn(
                f"This epoch still takes {len(deal.share)} batches, but len() is {len(self)}. "
                "A loop that stops at len(), as Lightning's does, will miss the last samples."
            )
        self._epochs.begin(deal)
        yield deal, Run.of_spans(order, list(deal.mine()))
        deal.done = deal.steps

    @functools.cached_property
    def _most(self) -> int:
        """The batches of an epoch on one rank."""
        epochs = trials(self._length) if self.shuffle or self._tickets else range(1)
        most = max(len(self._cut(self._order(0, epoch), 0)) - 1 for epoch in epochs)
        # Few trials say little, but so long an epoch varies by far less than this.
        margin = (
            math.isqrt(most)
            if len(trials(self._length)) < _TRIALS and (self.shuffle or self._tickets)
            else 0
        )
        return min(most + margin, self._length)

    def _drawn(self, seed: int, epoch: int, draw: int) -> Order:
        return self._order(0, 0) if draw == _REDRAWS else self._order(branch(seed, draw), epoch)

    def _cut(self, order: Order, start: int) -> list[int]:
        return cpu.fill(
            order, range(start, self._length), self.batch_size, self._costs, self._budgets
        )

    def _batches(self, fewest: int, samples: int) -> int:
        """So many batches, rounded up for the ranks as far as the samples go."""
        ranks = self._ranks.place()[1]
        return min(-(-fewest // ranks) * ranks, samples)

    def _share_of(self, batches: int, start: int) -> Share:
        return Share(batches, start, self._ranks.place(), 1, self._uneven, False)

    def _deal(self, order: Order, start: int, bounds: list[int] | None = None) -> _Deal:
        """The unbroken epoch's batches if `start` is at one of its steps, and else new ones."""
        bounds = _split(bounds or self._cut(order, 0), self._batches(self._most, self._length))
        steps = bounds[:-1][:: self._ranks.place()[1]]
        if start in steps or start == self._length:
            return _Deal(bounds, self._share_of(len(bounds) - 1, bounds.index(start)))
        rest = self._cut(order, start)
        rest = _split(rest, self._batches(len(rest) - 1, self._length - start))
        return _Deal(rest, self._share_of(len(rest) - 1, 0))


def _split(bounds: list[int], count: int) -> list[int]:
    """Halve the largest batches until there are `count`."""
    heap = [(low - high, low, high) for low, high in itertools.pairwise(bounds)]
    heapq.heapify(heap)
    while len(heap) < count:
        _, low, high = heapq.heappop(heap)
        middle = (low + high) // 2
        heapq.heappush(heap, (low - middle, low, middle))
        heapq.heappush(heap, (middle - high, middle, high))
    return [*sorted(low for _, low, _ in heap), bounds[-1]]
