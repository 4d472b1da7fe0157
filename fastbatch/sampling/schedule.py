"""What every order provides. tests/sampling/test_schedule_contract.py holds each one to it."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic

import torch

from ..base.arguments import integer
from .epochs import Epochs, P, Progress, SavedState, State
from .permutation import MAX_SEED, draw_seed
from .ranks import Ranks, Settings


@dataclass(eq=False)
class Schedule(abc.ABC, Generic[P]):
    """Which samples come when, epoch after epoch. `P` is a position in an epoch.

    A sampler makes one for each use, from its attributes as they are then. What lasts is `epochs`,
    which has the seed, and `ranks`, which knows whether they have agreed.
    """

    epochs: Epochs[P]
    ranks: Ranks
    device: torch.device  # where the indices are made, or the data go
    asked_seed: int | None  # if the user gave one, and the order depends on it

    @abc.abstractmethod
    def begin(self) -> tuple[Progress[P], Iterable[object]]:
        """Use up an epoch on a pass. Return its progress, and its runs in their order.

        A run is a `Run` of positions, an iterable of each batch's indices, or a `ShardLoad`. Just
        before it hands a batch out, the caller adds it to `done`; for shards, calls `delivered`.
        """

    @abc.abstractmethod
    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""

    def samples(self) -> int:
        """This rank's samples in a whole epoch. As with torch's samplers, before `drop_last`."""
        raise NotImplementedError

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

    def undo_peek(self) -> None:
        """Call this before `begin`, and `finish` once the pass is known to be no mere peek."""
        self.epochs.undo_peek(self)

    def finish(self) -> None:
        self.epochs.finish()

    def repeat(self) -> None:
        """Make the next pass go through the latest one's epoch again, in another order."""
        self.epochs.repeat()

    def agree(self) -> None:
        """Take rank 0's seed, the first time that there is a group to ask. A collective."""
        self.epochs.seed = self.ranks.agreed(self.epochs.seed, self.settings, self._group_device())

    def _group_device(self) -> torch.device:
        return self.device

    def _require_one_rank(self) -> None:
        """For `samples`, where the ranks are dealt whole batches of unequal sizes."""
        if self.ranks.place()[1] > 1:
            raise TypeError(
                "These batches differ in size, so a rank has another number of samples in each "
                "epoch. Count them in the loop. len(loader.dataset) is that of all ranks."
            )


class Resumable(Generic[P]):
    """The public state of whatever has a schedule."""

    def __schedule__(self) -> Schedule[P]:
        """For the other parts of fastbatch. So named, it is neither public nor a subclass's."""
        raise NotImplementedError

    def state_dict(self) -> State:
        """Return how far the latest pass has come: a few plain values, the same on every rank."""
        return self.__schedule__().state()

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`, in O(1), at any batch size and world size.

        A finished pass resumes empty under `set_epoch` of its epoch, and otherwise at the next.
        A pass that is left at its first batch is a peek, and keeps the position.
        """
        self.__schedule__().load_state(state)


class Scheduled(Resumable[P]):
    """What the samplers of batches have in common."""

    _ranks: Ranks

    def _start(
        self,
        origin: P,
        seed: int | None,
        generator: torch.Generator | None,
        random: bool,
        augments: bool | None,
    ) -> None:
        """End a constructor. The flags say whether the order, and transforms, need the seed."""
        self._epochs = Epochs(self._ranks.first_seed(seed, generator, random), origin)
        if seed is None and self._ranks.are_apart and augments is not False:
            # Where there may be no transform, the script's random numbers are left as they are.
            unused = augments is None and generator is None
            self._epochs.draws = torch.initial_seed() if unused else draw_seed(generator)
        self._asked_seed = self.seed if seed is not None and random else None
        self.__schedule__().agree()

    @property
    def seed(self) -> int:
        return self._epochs.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._epochs.seed, self._epochs.draws = integer("seed", seed, 0, MAX_SEED), 0

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epochs.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass to deliver a batch. Later ones count on.

        A loaded state keeps its position if it is of this epoch, and loses it otherwise.
        """
        self._epochs.set_epoch(epoch)
