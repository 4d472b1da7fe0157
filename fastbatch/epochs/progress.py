"""What lasts from one pass to the next: the seed, the epoch, and where that is to go on."""

from __future__ import annotations

import copy
from collections.abc import Callable

from ..base.arguments import integer
from ..base.generators import Generators, set_states, states_of
from .cursor import Cursor
from .permutation import MAX_SEED, branch
from .states import SavedState, State, number

_PEEKS = 3  # with no set_epoch. After them, `next(iter(loader))` must get on to other batches.


class Progress:
    """A position here is some keys of a state: "epoch", and those of the split and the cut."""

    next = 0  # the epoch of the next pass
    lap = 0  # how often the epoch has begun again. Each lap has a seed of its own.
    draws = 0  # which branch of the seed the transforms draw by, where the order cannot vary
    carried: Callable[[], Generators] | None = None  # finds the generators that transforms hold
    cursor: Cursor | None = None  # of the latest pass, unless a state was loaded since
    saved: SavedState | None = None  # the loaded state, until a pass has made use of it
    _loaded: State | None = None  # its position, until a pass begins
    _peeks = 0  # since it was loaded
    _told: int | None = None  # by set_epoch, since the latest pass began

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def set_epoch(self, epoch: int) -> None:
        self.next = self._told = integer("epoch", epoch, 0, MAX_SEED)
        if self._loaded is not None and self._loaded["epoch"] != self.next:
            self._loaded = None
        if self._loaded is None and self.lap:
            self._set_lap(0)

    def repeat(self) -> None:
        """Make the next pass another lap of the latest one's epoch, in another order."""
        self.next, self._loaded, self.saved = self.position({})["epoch"], None, None
        self._set_lap(self.lap + 1)

    def _set_lap(self, lap: int) -> None:
        self.seed, self.lap = branch(self.seed, (lap - self.lap) << 32), lap

    def forget_position(self) -> None:
        """For a dataset of another length, in which it would mean nothing."""
        self._loaded = self.cursor = self.saved = None

    def upcoming(self, start: State) -> State:
        """The state that the next pass begins at. `start` is the position of a new epoch."""
        loaded = self._loaded
        position = loaded if loaded is not None and loaded["epoch"] == self.next else start
        return {"seed": self.seed, "draws": self.draws, "epoch": self.next, **position}

    def begin(self, cursor: Cursor) -> None:
        """Use up the next epoch on this pass."""
        cursor.epoch, cursor.resumes = self.next, self._loaded is not None
        if self._loaded is None:
            self.saved = None
        self.next, self.cursor = (self.next + 1) & MAX_SEED, cursor
        self._loaded = self._told = None

    def undo_peek(self, load_state: Callable[[SavedState], None]) -> None:
        """Load the state again if the pass that followed it was left at its first batch."""
        state, told, peeks = self.saved, self._told, self._peeks
        if state is None or self.cursor is None or self.cursor.done > 1:
            return
        if told == state["epoch"] or (told is None and peeks < _PEEKS):
            load_state(state)
            self._peeks = peeks + 1
            if told is not None:
                self.set_epoch(told)

    def position(self, start: State, back: int = 0) -> State:
        """That of the latest pass, or else of the next."""
        if self.cursor is not None:
            return self.cursor.state(back)
        return copy.deepcopy(self._loaded or {"epoch": self.next, **start})

    def seeds(self) -> State:
        """As a state has them."""
        others = {"lap": self.lap, "draws": self.draws, **self.generators()}
        return {"seed": self.seed, **{key: value for key, value in others.items() if value}}

    def generators(self) -> State:
        return {} if self.carried is None else {"transforms": states_of(self.carried())}

    def load(self, state: SavedState, seeds: SavedState, position: State, finished: bool) -> None:
        """Go on from this `position` of the state's epoch, or raise and change nothing."""
        seed, draws = (number(seeds, key, MAX_SEED) for key in ("seed", "draws"))
        epoch, lap = number(state, "epoch", MAX_SEED), number(seeds, "lap", 2**31)
        if self.carried is not None:
            set_states(self.carried(), state.get("transforms", {}))
        self.seed, self.draws, self.lap, self.next = seed, draws, lap, (epoch + finished) & MAX_SEED
        self.saved, self._loaded = copy.deepcopy(dict(state)), {"epoch": epoch, **position}
        self.cursor, self._peeks, self._told = None, 0, None

    def pickled(self) -> State:
        """In plain values. Unlike a state, it also says whether the next pass resumes."""
        cursor, seeds = self.cursor, {"seed": self.seed, "lap": self.lap, "draws": self.draws}
        return {
            **seeds,
            "next epoch": self.next,
            "set epoch": self._told,
            "latest position": cursor and cursor.state(),
            "loaded position": self._loaded,
            "loaded state": self.saved if cursor is None or cursor.done <= 1 else None,
        }

    @classmethod
    def unpickled(cls, saved: State) -> Progress:
        made, latest = cls(saved["seed"]), saved["latest position"]
        made.lap, made.draws, made.next = saved["lap"], saved["draws"], saved["next epoch"]
        made.cursor, made.saved = latest and Cursor.stopped(latest), saved["loaded state"]
        made._loaded, made._told = saved["loaded position"], saved["set epoch"]
        return made
