"""Which epoch comes next and where it starts; and all of that as a state to save."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from ..base.arguments import integer
from .generators import Generators, set_states, states_of
from .permutation import MAX_SEED, branch

STATE_FORMAT = 1
_PEEKS = 3  # with no set_epoch. After them, `next(iter(loader))` must get on to other batches.
State: TypeAlias = dict[str, Any]
SavedState: TypeAlias = Mapping[str, Any]  # which may hold anything
P = TypeVar("P")  # a position in an epoch
P_co = TypeVar("P_co", covariant=True)


class Progress(Protocol[P_co]):
    done: int  # batches

    def position(self, back: int = 0) -> P_co:
        """How far the ranks have come in the epoch, or had `back` batches ago."""


class CountedProgress(Progress[Any], Protocol):
    """Whoever delivers a batch adds it to `done`."""


class Epochs(Generic[P]):
    lap = 0  # how often the epoch has begun again. Each lap has a seed of its own.
    draw = 0  # under a budget: how often the latest epoch's order was drawn again
    groupings: tuple[tuple[int, ...], ...] = ()  # by length: how the latest epoch was cut
    draws = 0  # which branch of the seed the transforms draw by, where the order cannot vary
    carried: Callable[[], Generators] | None = None  # finds the generators that transforms hold
    saved: SavedState | None = None  # the loaded state, until a pass has made use of it
    _peeks = _first = 0  # the peeks since it was loaded, and the latest pass's `done` at its start
    _told: int | None = None  # by set_epoch, since the latest pass began

    def __init__(self, seed: int, origin: P) -> None:
        self.seed, self._origin = seed, origin
        self.next = 0  # the epoch of the next pass
        self._loaded: tuple[int, P] | None = None  # an epoch, and the position to resume it at
        self._latest: tuple[int, Progress[P]] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.next = self._told = integer("epoch", epoch, 0, MAX_SEED)
        if self._loaded is not None and self._loaded[0] != self.next:
            self._loaded = None
        if self._loaded is None and self.lap:
            self._set_lap(0)

    def repeat(self) -> None:
        """Make the next pass another lap of the latest one's epoch, in another order."""
        self.next, self._loaded, self.saved = self.latest()[0], None, None
        self._set_lap(self.lap + 1)

    def forget_position(self) -> None:
        """For a dataset of another length, in which it would mean nothing."""
        self._loaded = self._latest = self.saved = None

    def _set_lap(self, lap: int) -> None:
        self.seed, self.lap = branch(self.seed, (lap - self.lap) << 32), lap

    def seeds(self) -> State:
        """The seed, as a state has it."""
        others = {"lap": self.lap, "draws": self.draws, **self.carried_state()}
        return {"seed": self.seed, **{key: value for key, value in others.items() if value}}

    def carried_state(self) -> State:
        return {} if self.carried is None else {"transforms": states_of(self.carried())}

    def load_carried(self, state: SavedState) -> None:
        if self.carried is not None:
            set_states(self.carried(), state.get("transforms", {}))

    @property
    def seed_of_draws(self) -> int:
        return branch(self.seed, self.draws)

    @property
    def start(self) -> P:
        """The position at which the next pass starts."""
        epoch, position = self._loaded or (None, self._origin)
        return position if epoch == self.next else self._origin

    def begin(self, progress: Progress[P]) -> int:
        """Use up the next epoch on a pass, and return it."""
        epoch, self._told, self._first = self.next, None, progress.done
        if self._loaded is None:
            self.saved = None
        self.next, self._loaded, self._latest = (epoch + 1) & MAX_SEED, None, (epoch, progress)
        return epoch

    def finish(self) -> None:
        if self._latest is not None:  # or else a state was loaded after the pass began
            self.saved = None

    def undo_peek(self, schedule: Any) -> None:
        """Load the state again if the pass that followed it was left at its first batch."""
        state, told, peeks = self.saved, self._told, self._peeks
        if state is None or self._latest is None or self._latest[1].done > self._first + 1:
            return
        if told == state["epoch"] or (told is None and peeks < _PEEKS):
            schedule.load_state(state)
            self._peeks = peeks + 1
            if told is not None:
                self.set_epoch(told)

    @property
    def progress(self) -> Progress[P] | None:
        """Of the latest pass, unless a state was loaded since."""
        return self._latest and self._latest[1]

    def latest(self, back: int = 0) -> tuple[int, P]:
        """The epoch and the position that a state has."""
        if self._latest is None:
            return self._loaded or (self.next, self._origin)
        return self._latest[0], self._latest[1].position(back)

    def restore(self, state: SavedState, position: P, finished: bool) -> None:
        """Take on the state's seed and epoch, or raise and change nothing."""
        seed = integer("The state's seed", state["seed"], 0, MAX_SEED)
        epoch = integer("The state's epoch", state["epoch"], 0, MAX_SEED)
        draws = integer("The state's draws", state.get("draws", 0), 0, MAX_SEED)
        self.lap = integer("The state's lap", state.get("lap", 0), 0, 2**31)
        self.load_carried(state)
        self.draws, self.saved, self._peeks, self._told = draws, copy.deepcopy(dict(state)), 0, None
        self.seed, self._loaded, self._latest = seed, (epoch, position), None
        self.next = (epoch + finished) & MAX_SEED


class EpochSpec(NamedTuple):
    """What an epoch of one dataset is made of. A position means nothing under another spec."""

    order: str  # "sequential", "shuffled", "weighted", ...
    n: int  # samples in the dataset
    length: int  # positions in an epoch

    def save(self, epochs: Epochs[int], back: int = 0) -> State:
        epoch, position = epochs.latest(back)
        place = {**epochs.seeds(), "epoch": epoch, "position": position}
        return {"format": STATE_FORMAT, **self._asdict(), **place}

    def load(self, epochs: Epochs[int], state: SavedState) -> None:
        check_state(state, self._asdict(), ("seed", "epoch", "position"))
        position = integer("The state's position", state["position"], 0, self.length)
        epochs.restore(state, position, finished=0 < position == self.length)


_MEANINGS = {
    "order": "the order",
    "order seed": "the seed of the DistributedSampler",
    "n": "the length of the dataset",
    "length": "the length of an epoch",
    "shards": "the number of shards",
    "names": "the checksum of the shards' names, in their order,",
    "lengths": "the checksum of the shards' lengths",
}


def check_state(state: SavedState, same: SavedState, others: tuple[str, ...]) -> None:
    """Raise unless `state` is of a known format, has the values `same`, and has the `others`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict from state_dict(), not {type(state).__name__}.")
    if (
        "format" in state
        and integer("The state's format", state["format"], 1, 2**63) > STATE_FORMAT
    ):
        raise ValueError(
            f"This state has format {state['format']}, and this fastbatch reads up to "
            f"{STATE_FORMAT}. Upgrade fastbatch."
        )
    for key, value in same.items():
        if key in state and state[key] != value:
            raise ValueError(
                f"In this state {_MEANINGS.get(key, key)} is {state[key]!r}, but here it is "
                f"{value!r}. Load it into a loader like the one that saved it."
            )
    if missing := [key for key in ("format", *same, *others) if key not in state]:
        raise ValueError(f"This is not a whole fastbatch state: it lacks {', '.join(missing)}.")
