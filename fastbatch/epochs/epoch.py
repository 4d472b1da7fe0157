"""An epoch is an order, a cut and a split. tests/epochs/test_epoch_contract.py holds it to this."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import torch

from ..formats.upgrades import Pickled
from ..kernels.cpu import HOST
from .cursor import Cursor
from .cuts import Cut
from .progress import Progress
from .ranks import Settings
from .split import Split
from .states import STATE_FORMAT, SavedState, State, check_state


class BaseEpoch(abc.ABC):
    """Which samples come when, pass after pass."""

    progress: Progress

    @abc.abstractmethod
    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""

    @abc.abstractmethod
    def begin(self) -> Cursor:
        """Use up an epoch on a pass."""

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
        self.progress.set_epoch(epoch)

    def undo_peek(self) -> None:
        """Call this before `begin`, and `commit` once the pass is known to be no mere peek."""
        if self.progress.saved is not None:
            self.progress.undo_peek(self.load_state)

    def commit(self) -> None:
        if self.progress.cursor is not None:  # or else a state was loaded after the pass began
            self.progress.saved = None


class Epoch(BaseEpoch):
    """A sampler makes another when its attributes change, with the same `progress`."""

    def __init__(
        self,
        progress: Progress,
        cut: Cut,
        split: Split,
        device: torch.device = HOST,
        asked_seed: int | None = None,
    ) -> None:
        """`device` is this rank's. `asked_seed` is the user's, if the order depends on it."""
        self.progress, self.order, self.cut, self.split = progress, split.order, cut, split
        self.device, self._asked_seed, self._start = device, asked_seed, split.boundary(end=False)

    def __len__(self) -> int:
        self.split.require_lengths()
        return self.cut.length(self.split)

    def samples(self) -> int:
        """This rank's samples in a whole epoch. As with torch's samplers, before `drop_last`."""
        if self.split.of_batches and self.split.ranks.place()[1] > 1:
            raise TypeError(
                "These batches differ in size, so a rank has another number of samples in each "
                "epoch. Count them in the loop. len(loader.dataset) is that of all ranks."
            )
        self.split.require_lengths()
        return self.split.rank_slice(self.order.length, 0, 1, False).count

    def begin(self) -> Cursor:
        if self.split.ranks.must_agree:
            self.agree()
        cursor = self.cut.cursor(self.split, state := self.progress.upcoming(self._start))
        if cursor.steps != 0 or not self._start.items() <= state.items():
            self.progress.begin(cursor)  # which an epoch with no batch at all does not need
        return cursor

    def identity(self) -> State:
        identity = self.order.identity()
        return {**identity, "order": identity["order"] + self.cut.suffix}

    def state(self, back: int = 0) -> State:
        position = self.progress.position(self._new_position(), back)
        return {"format": STATE_FORMAT, **self.identity(), **self.progress.seeds(), **position}

    def load_state(self, state: SavedState) -> None:
        same = self.identity()
        if None in same.values() or (isinstance(state, Mapping) and state.get("n", 0) is None):
            same = {key: same[key] for key in same if key not in ("n", "lengths")}  # of shards
        check_state(state, same, ("seed", "epoch", *self._new_position()))
        position = self.split.position_in(state)
        finished = position == self.split.boundary(end=True) != self._start
        self.progress.load(state, state, {**position, **self.cut.notes_in(state)}, finished)

    def steps_left(self, state: SavedState) -> int:
        return self.cut.cursor(self.split, state).steps or 0

    def boundary(self, state: SavedState, end: bool) -> State:
        return {**state, **self.split.boundary(end)}

    def settings(self) -> Settings:
        samples, identity = self.order.samples, self.identity()
        return {
            "the number of samples": samples.n,
            "the order": identity["order"],
            "the shards' names, order and lengths": [identity.get(k) for k in ("names", "lengths")],
            "num_samples": samples.length,
            **self.cut.settings(),
            "uneven": self.split.uneven,
            "seed": self._asked_seed,
            "the checksum of weights": samples.tickets and int(samples.tickets[HOST].sum()),
        }

    def agree(self) -> None:
        """Take rank 0's seed, the first time that there is a group to ask. A collective."""
        self.progress.seed = self.split.ranks.agreed(self.progress.seed, self.settings, self.device)

    def _new_position(self) -> State:
        return {**self._start, **self.cut.notes_in(None)}


class Resumable(Pickled):
    """The public state of whatever has an epoch."""

    def __epoch__(self) -> BaseEpoch:
        """For the other parts of fastbatch. So named, it is neither public nor a subclass's."""
        raise NotImplementedError

    def state_dict(self) -> State:
        """Return how far the latest pass has come: a few plain values, the same on every rank."""
        return self.__epoch__().state()

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`, in O(1), at any batch size and world size.

        A finished pass resumes empty under `set_epoch` of its epoch, and otherwise at the next.
        A pass that is left at its first batch is a peek, and keeps the position.
        """
        self.__epoch__().load_state(state)
