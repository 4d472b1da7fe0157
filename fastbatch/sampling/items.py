"""Samplers of single indices, for people who keep their `DataLoader`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any, cast

import torch
import torch.utils.data
from torch import Tensor

from ..arguments import integer
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order, shuffled
from .epochs import Course, Epochs, State
from .permutation import MAX_SEED, draw_seed
from .ranks import MAX_RANKS, group_size
from .sampler import CHUNK_INDICES
from .share import Share, Uneven


class _Progress:
    """A pass's position, read off its list iterator, so that an index costs no Python."""

    def __init__(self, share: Share) -> None:
        self.share, self.made = share, 0
        self.items: Iterator[int] = iter(())

    def position(self, back: int = 0) -> int:
        self.share.done = self.made - operator.length_hint(self.items)
        return self.share.position(back)


class _Iterator(itertools.chain[int]):
    """Tells torchdata whether its pass had begun: if so, a finished one must resume empty."""

    sampler: _Items
    opened: list[Iterator[Iterator[int]]]

    def state_dict(self) -> State:
        return {"begun": bool(self.opened)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["begun"] and not self.opened:
            self.opened.append(self.sampler._reopen())


class _Items:
    """What both samplers share: passes that start at their first index, and a state."""

    _epochs: Epochs
    _told = False  # whether set_epoch has named the next pass's epoch

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. A loaded state of another epoch is dropped."""
        self._epochs.set_epoch(epoch)
        self._told = True

    def state_dict(self) -> State:
        """Return how far the latest pass has come, as a few plain values."""
        return self._epochs.save(self._course())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, in O(1)."""
        told = self._epochs.next if self._told else None
        self._epochs.load(self._course(), state)
        # torchdata loads when the loop starts, which is after the loop's set_epoch.
        if told is not None and state["position"] == state["length"]:
            self._epochs.set_epoch(told)
        else:
            self._told = False

    def __iter__(self) -> Iterator[int]:
        opened: list[Iterator[Iterator[int]]] = []

        def lists() -> Iterator[Iterator[int]]:
            if not opened:
                opened.append(self._open())
            yield from opened[0]

        iterator = cast(_Iterator, _Iterator.from_iterable(lists()))
        iterator.sampler, iterator.opened = self, opened
        return iterator

    def _reopen(self) -> Iterator[Iterator[int]]:
        """Open the pass of the loaded state, unless set_epoch has asked for another."""
        if not self._told:
            self._epochs.set_epoch(self._epochs.save(self._course())["epoch"])
        elif not self._epochs.start:
            # torchdata may drop this pass unread, so it is not opened before its first index.
            return itertools.chain.from_iterable(self._open() for _ in range(1))
        return self._open()

    def _open(self) -> Iterator[Iterator[int]]:
        progress, course = _Progress(self._share(self._epochs.start)), self._course()
        epoch, self._told = self._epochs.begin(progress), False
        return self._lists(progress, course.n, self._epochs.seed, epoch)

    def _lists(self, progress: _Progress, n: int, seed: int, epoch: int) -> Iterator[Iterator[int]]:
        share = progress.share
        while progress.made < share.count:
            start = share.start + share.rank + progress.made * share.ranks
            most = min(CHUNK_INDICES, share.count - progress.made)
            indices = self._indices(n, seed, epoch, start, most).tolist()
            progress.items, progress.made = iter(indices), progress.made + len(indices)
            yield progress.items

    def _course(self) -> Course:
        raise NotImplementedError

    def _share(self, start: int) -> Share:
        raise NotImplementedError

    def _indices(self, n: int, seed: int, epoch: int, start: int, most: int) -> Tensor:
        """Return from 1 to `most` of this rank's indices, from position `start` on."""
        raise NotImplementedError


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
        self._epochs, self._seeded = Epochs(0), False
        self._marks: tuple[int, int] | None = None  # the generator's seed, and its first draw
        self._course()

    def state_dict(self) -> State:
        if not self._seeded:
            self._draw()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._seeded, self._marks = True, None

    def _draw(self) -> None:
        origin = (self.generator or torch.default_generator).initial_seed()
        drawn, marks = draw_seed(self.generator), self._marks
        reseeded = marks is not None and (origin != marks[0] or drawn == marks[1])
        if reseeded or not self._seeded:
            self._epochs.seed, self._seeded = drawn, True
            self._epochs.set_epoch(self._epochs.next if self._told else 0)
        if reseeded or marks is None:
            self._marks = origin, drawn

    def _open(self) -> Iterator[Iterator[int]]:
        self._draw()
        return super()._open()

    def _course(self) -> Course:
        n = integer("len(data_source)", len(self.data_source), 1, MAX_SAMPLES)
        length = integer("num_samples", self.num_samples, 1, MAX_SAMPLES)
        return Course("with replacement" if self.replacement else "shuffled", n, length)

    def _share(self, start: int) -> Share:
        return Share(self.num_samples, start, (0, 1), 1, "pad", False)

    def _indices(self, n: int, seed: int, epoch: int, start: int, most: int) -> Tensor:
        # With replacement, each sample has an equal share of up to 2**62 tickets.
        size = MAX_SAMPLES // n * n if self.replacement else n
        lap, start = divmod(start, size)
        # Any odd multiplier does: it keeps a lap from being a neighbouring seed's first.
        order = shuffled(size, (seed + lap * 0xD1B54A32D192ED03) & MAX_SEED, epoch)
        indices = cpu.sample(order, start, min(most, size - start))
        return indices % n if self.replacement else indices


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
        self._epochs = Epochs(0)
        super().__init__(dataset, size, rank, shuffle, seed, drop_last)
        self._told = False
        self.num_samples = self._share(0).count  # torch divides in floats, which fails past 2**53
        self.total_size = self.num_samples * size

    @property
    def seed(self) -> int:
        return self._epochs.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._epochs.seed = integer("seed", seed, -(2**63), MAX_SEED) & MAX_SEED

    @property
    def epoch(self) -> int:
        return self._epochs.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def _open(self) -> Iterator[Iterator[int]]:
        epoch, lists = self.epoch, super()._open()
        self._epochs.set_epoch(epoch)
        return lists

    def _course(self) -> Course:
        n = integer("len(dataset)", len(cast(Sized, self.dataset)), 0, MAX_SAMPLES)
        return Course("shuffled" if self.shuffle else "sequential", n, n)

    def _share(self, start: int) -> Share:
        uneven: Uneven = "drop" if self.drop_last else "pad"
        return Share(self._course().n, start, (self.rank, self.num_replicas), 1, uneven, False)

    def _indices(self, n: int, seed: int, epoch: int, start: int, most: int) -> Tensor:
        order = shuffled(n, seed, epoch) if self.shuffle else Order(n)
        return cpu.sample(order._replace(step=self.num_replicas), start, most)
