"""Samplers of single indices, for people who keep their `DataLoader`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
import torch.utils.data
from torch import Tensor

from ..base.arguments import integer
from ..formats.upgrades import Saved
from ..kernels import cpu
from ..kernels.order import CHUNK_INDICES, MAX_SAMPLES, Order, shuffled
from .cursor import Cursor
from .cuts import ByCount
from .epoch import Epoch, Resumable
from .interleaved import Interleaved
from .orders import Samples
from .permutation import MAX_SEED, branch, draw_seed
from .progress import Progress
from .ranks import MAX_RANKS, Ranks, group_size
from .slices import Uneven
from .states import SavedState, State


class _Iterator(itertools.chain[int]):
    """Tells torchdata whether its pass had begun: if so, a finished one must resume empty."""

    opened: list[Iterator[Iterator[int]]]
    restate: Callable[[], None]
    reopen: Callable[[], Iterator[Iterator[int]]]

    def state_dict(self) -> State:
        return {"begun": bool(self.opened)}

    def load_state_dict(self, state: SavedState) -> None:
        if not state["begun"]:
            self.restate()
        elif not self.opened:
            self.opened.append(self.reopen())


class _Items(Resumable):
    """What both samplers have: passes that start at their first index, and a state."""

    _INSIDE = ("_progress",)
    _progress: Progress

    def __iter__(self) -> Iterator[int]:
        opened: list[Iterator[Iterator[int]]] = []

        def lists() -> Iterator[Iterator[int]]:
            if not opened:
                opened.append(self._open())
            yield from opened[0]

        iterator = cast(_Iterator, _Iterator.from_iterable(lists()))
        iterator.opened, iterator.restate, iterator.reopen = opened, self._restate, self._reopen
        return iterator

    def _restate(self) -> None:
        """Say again what the user had said before torchdata loaded a state."""

    def _reopen(self) -> Iterator[Iterator[int]]:
        """Open the pass of the loaded state, even if it had finished."""
        self._progress.set_epoch(self._progress.position({})["epoch"])
        self._restate()
        return self._open()

    def _open(self) -> Iterator[Iterator[int]]:
        return self._lists(self.__epoch__().begin())

    def _lists(self, cursor: Cursor) -> Iterator[Iterator[int]]:
        """The position is read off each list's iterator, so that an index costs no Python."""
        for order, start, count, _, _ in cursor:
            while count:
                indices = self._indices(order, start, min(CHUNK_INDICES, count)).tolist()
                start, count = start + len(indices) * order.step, count - len(indices)
                cursor.held, cursor.done = (items := iter(indices)), cursor.done + len(indices)
                yield items

    def _indices(self, order: Order, start: int, most: int) -> Tensor:
        """From 1 to `most` of this rank's, from the position `start` on."""
        return cpu.sample(order, start, most)

    def _epoch_of(self, samples: Samples, ranks: Ranks, uneven: Uneven) -> Epoch:
        return Epoch(self._progress, ByCount(1, False), Interleaved(samples, ranks, uneven, False))

    def _to_pickle(self) -> Saved:
        return {"progress": self._progress.pickled()}

    def _from_pickle(self, saved: Saved) -> None:
        self._progress = Progress.unpickled(saved["progress"])


class RandomSampler(_Items, torch.utils.data.RandomSampler):
    """torch's `RandomSampler` in O(1) memory, with a state to resume from.

    The first pass draws a seed from `generator`, or from torch's global one. Later passes are
    further epochs of that seed, so a state fixes them too. Seeding the generator anew starts over.

    >>> sorted(fastbatch.RandomSampler(range(3), num_samples=6))
    [0, 0, 1, 1, 2, 2]
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(data_source, replacement, num_samples, generator)
        self._progress = Progress()
        # What the generator was seeded with, and our first draw since: either shows a new seeding.
        self._marks: tuple[int | None, int | None] = None, None
        self.__epoch__()  # raises now

    def state_dict(self) -> State:
        if self._marks[0] is None:
            self._draw()
        return super().state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        super().load_state_dict(state)
        self._marks = self._origin(), None

    def _draw(self) -> None:
        """Draw, as torch's sampler does for each pass. Use the draw if the generator is new."""
        drawn, (origin, first) = draw_seed(self.generator), self._marks
        reseeded = origin != self._origin() or drawn == first
        if reseeded and not self._progress.upcoming({}).get("position"):
            self._progress = Progress(drawn)
        if reseeded or first is None:
            self._marks = self._origin(), drawn

    def _origin(self) -> int:
        return (self.generator or torch.default_generator).initial_seed()

    def _open(self) -> Iterator[Iterator[int]]:
        self._draw()
        return super()._open()

    def __epoch__(self) -> Epoch:
        n = integer("len(data_source)", len(self.data_source), 1, MAX_SAMPLES)
        length = integer("num_samples", self.num_samples, 1, MAX_SAMPLES)
        samples = Samples(n, length, "with replacement" if self.replacement else "shuffled")
        return self._epoch_of(samples, Ranks(None, 0, 1), "pad")

    def _indices(self, order: Order, start: int, most: int) -> Tensor:
        # With replacement, each sample has an equal part of up to 2**62 tickets.
        size = MAX_SAMPLES // order.n * order.n if self.replacement else order.n
        lap, start = divmod(start, size)
        own = shuffled(size, branch(order.seed, lap), order.epoch)
        indices = cpu.sample(own, start, min(most, size - start))
        return indices % order.n if self.replacement else indices


class DistributedSampler(_Items, torch.utils.data.DistributedSampler[int]):
    """torch's `DistributedSampler` in O(1) memory, with a state that resumes on any world size.

    As with torch's, the order changes only through `set_epoch`.

    >>> list(fastbatch.DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False))
    [1, 3, 0]
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if None in (num_replicas, rank) and group_size() is None:
            raise RuntimeError(
                "There is no process group. Call init_process_group first, or pass num_replicas= "
                "and rank=."
            )
        size = group_size() if num_replicas is None else num_replicas
        size = integer("num_replicas", size, 1, MAX_RANKS)
        rank = integer("rank", torch.distributed.get_rank() if rank is None else rank, 0, size - 1)
        self._progress = Progress()
        super().__init__(dataset, size, rank, shuffle, seed, drop_last)
        self._asked: int | None = None  # by set_epoch, since the latest pass began
        self.num_samples = len(self.__epoch__())  # torch's floats would fail past 2**53
        self.total_size = self.num_samples * size

    @property
    def seed(self) -> int:
        return self._progress.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._progress.seed = integer("seed", seed, -(2**63), MAX_SEED) & MAX_SEED

    @property
    def epoch(self) -> int:
        return self._progress.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the passes to come. A loaded state of another is dropped."""
        self._progress.set_epoch(epoch)
        self._asked = self.epoch

    def _restate(self) -> None:
        # torchdata loads a state as the loop starts, which is after the loop's set_epoch.
        if self._asked is not None:
            self._progress.set_epoch(self._asked)

    def _open(self) -> Iterator[Iterator[int]]:
        epoch, lists, self._asked = self.epoch, super()._open(), None
        self._progress.set_epoch(epoch)
        return lists

    def __epoch__(self) -> Epoch:
        n = integer("len(dataset)", len(cast(Sized, self.dataset)), 0, MAX_SAMPLES)
        samples = Samples(n, n, "shuffled" if self.shuffle else "sequential")
        ranks = Ranks(None, self.rank, self.num_replicas)
        return self._epoch_of(samples, ranks, "drop" if self.drop_last else "pad")
