"""What every order provides. tests/sampling/test_schedule_contract.py holds each one to it."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

import torch

from ..base.arguments import integer
from ..kernels.cpu import HOST
from .epochs import Epochs, P, Progress, SavedState, State
from .permutation import MAX_SEED
from .ranks import Ranks, Settings

S = TypeVar("S", bound="Scheduled")


class Schedule(abc.ABC, Generic[P]):
    """Which samples come when, epoch after epoch. `P` is a position in an epoch.

    This base class owns the seed, the epochs, and the ranks' agreement on them.
    """

    epochs: Epochs[P]
    ranks: Ranks
    device = HOST  # where the indices are made, or the data go
    asked_seed: int | None = None  # if the user gave one, and the order depends on it

    @abc.abstractmethod
    def begin(self) -> tuple[Progress[P], Iterable[object]]:
        """Use up an epoch on a pass. Return its progress, and its runs in their order.

        A run is a `Run` of positions, an iterable of each batch's indices, or a `ShardLoad`. The
        caller tells the progress of each batch, just before it hands that batch out.
        """

    @abc.abstractmethod
    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""

    @abc.abstractmethod
    def state(self, back: int = 0) -> State:
        """How far the latest pass has come, or had `back` batches ago."""

    @abc.abstractmethod
    def load_state(self, state: SavedState) -> None:
        """Make the next pass go on from `state`, or raise and change nothing."""

    @abc.abstractmethod
    def steps_left(self, state: SavedState) -> int:
        """The batches of the busiest rank, from `state` to the end of its epoch."""

    @abc.abstractmethod
    def boundary(self, state: SavedState, end: bool) -> State:
        """`state`, at the start or the end of its epoch."""

    @abc.abstractmethod
    def settings(self) -> Settings:
        """What all ranks must agree in."""

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set_epoch(epoch)

    def repeat(self) -> None:
        """Make the next pass go through the latest one's epoch again, in another order."""
        self.epochs.repeat()

    def _start(
        self, origin: P, seed: int | None, generator: torch.Generator | None, random: bool
    ) -> None:
        """End a constructor. `random` says whether the order depends on the seed."""
        self.epochs = Epochs(self.ranks.first_seed(seed, generator, random), origin)
        self.asked_seed = self.epochs.seed if seed is not None and random else None
        self._agree()

    def _agree(self) -> None:
        self.epochs.seed = self.ranks.agreed(self.epochs.seed, self.settings, self._group_device())

    def _group_device(self) -> torch.device:
        return self.device


def forwarded(name: str) -> Any:
    """An attribute of a sampler that is its schedule's."""
    return property(
        operator.attrgetter(f"_schedule.{name}"),
        lambda sampler, value: setattr(schedule_of(sampler), name, value),
    )


class Resumable:
    """The public methods of a sampler or a loader that has a `_schedule`."""

    _schedule: Any

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass to deliver a batch. Later ones count on.

        A loaded state keeps its position if it is of this epoch, and loses it otherwise.
        """
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return how far the latest pass has come: a few plain values, the same on every rank."""
        return self._schedule.state()

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`, in O(1), at any batch size and world size.

        A finished pass resumes empty under `set_epoch` of its epoch, and otherwise at the next.
        """
        self._schedule.load_state(state)


class Scheduled(Resumable):
    """A sampler of batches, which is the public side of its schedule."""

    _SCHEDULE: ClassVar[type[Schedule[Any]]]
    _schedule: Schedule[Any]

    batch_size: int = forwarded("batch_size")
    shuffle: bool = forwarded("shuffle")
    drop_last: bool = forwarded("drop_last")

    @property
    def seed(self) -> int:
        return self._schedule.epochs.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._schedule.epochs.seed = integer("seed", seed, 0, MAX_SEED)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._schedule.epochs.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_schedule" not in state:  # the first release kept the schedule's attributes here
            self._schedule = object.__new__(self._SCHEDULE)
            moved = {name.lstrip("_"): state.pop(name) for name in _MOVED & state.keys()}
            vars(self._schedule).update(moved)
            state.pop("_chunker", None)
        vars(self).update(state)


_MOVED = {
    *("batch_size", "shuffle", "drop_last", "device", "lengths", "_uneven", "_ranks", "_epochs"),
    *("_store", "_n", "_length", "_tickets", "_asked_seed", "_of_loader"),
    *("_costs", "_budgets", "_draw", "_most", "_names", "_end", "_checksums"),
}


# The inside of a sampler, for the other parts of fastbatch. It is of the sampler's `_SCHEDULE`.
schedule_of: Callable[[Scheduled], Any] = operator.attrgetter("_schedule")


def sampler_of(cls: type[S], schedule: Schedule[P], old: S | None = None) -> S:
    """Return a `cls` around `schedule`: the very object `old`, if there is one."""
    sampler = object.__new__(cls) if old is None else old
    sampler.__class__, sampler.__dict__["_schedule"] = cls, schedule
    return sampler
