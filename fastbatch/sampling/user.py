"""A `Loader`'s schedule when it comes from one of torch's samplers, or from the user's own."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ..base.arguments import integer
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES
from . import replay
from .epochs import STATE_FORMAT, Epochs, SavedState, State, check_state
from .generators import own_generators, set_states, states_of
from .items import RandomSampler
from .permutation import MAX_SEED, draw_seed
from .ranks import Ranks, group_size, require_one_seed
from .sampler import Sampler
from .schedule import Resumable, Schedule
from .user_draws import UserDraws, rank_of

_REPEATABLE = (SequentialSampler, DistributedSampler, range)  # and not their subclasses


@dataclass
class UserProgress:
    done: int  # batches
    total: int | None
    record: replay.Record | None = None  # unless the sampler has a state, or surely repeats
    seed: int | None = None  # of a `DistributedSampler`, which stands for a record
    read_ahead: bool = False  # whether the consumer holds a batch back

    def position(self, back: int = 0) -> int | None:
        """The batches so far, or None for all."""
        done = max(self.done - back - (self.read_ahead and self.total is None), 0)
        return None if done == self.total else done


class UserSchedule(Schedule[int | None], Resumable[int | None]):
    """Batches of indices from a batch sampler.

    A sampler with a state of its own resumes by it. Any other is read again up to where it was,
    and must give the same indices.
    """

    draws: UserDraws | None = None  # if the loader has random transforms

    def __init__(self, batches: Iterable[Any], distributed: bool | None) -> None:
        self.batches, self.n, self.distributed = batches, 0, distributed
        # What the indices come from. It is the one that has an epoch.
        self.source: Any = getattr(batches, "sampler", batches)
        # Another batch sampler may read ahead, so its sampler's state would skip samples.
        inner = self.source if type(batches) is BatchSampler else batches
        self.stateful: Any = inner if _has_state(inner) else None
        super().__init__(Epochs(0, 0), Ranks(False, None, None), HOST, None)
        self._check_ranks()

    @classmethod
    def of(
        cls,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Any] | None,
        batch_size: int | None,
        drop_last: bool,
        distributed: bool | None,
    ) -> UserSchedule:
        """From `DataLoader`'s arguments, of which one sampler is given."""
        name, given = (
            ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
        )
        if not isinstance(given, Iterable):
            raise TypeError(f"{name} must be iterable, not {type(given).__name__}.")
        if isinstance(sampler, Sampler | BatchSampler):
            raise TypeError("This sampler yields whole batches. Pass it as batch_sampler=.")
        if batch_sampler is None:
            size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
            return cls(BatchSampler(given, size, bool(drop_last)), distributed)
        if sampler is not None or batch_size != 1 or drop_last:
            raise ValueError("batch_sampler= excludes sampler=, batch_size= and drop_last=.")
        return cls(given, distributed)

    def augment(self, seed: int | None, generator: torch.Generator | None) -> None:
        """Pair each batch with draws from now on. A sampler's own seed is one that ranks share."""
        if self.draws is None:
            require_one_seed(seed, generator)
            own = getattr(self.source, "seed", None)
            if seed is None and type(own) is int and own:  # 0 is the default, which nobody chose
                seed = own & MAX_SEED
            seed = draw_seed(generator) if seed is None else integer("seed", seed, 0, MAX_SEED)
            self.draws = UserDraws(seed, self.source, self.stateful is not None)

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set_epoch(epoch)
        if self.draws is not None:
            self.draws.forget_epoch()
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return
        ours = self.source
        if isinstance(ours, RandomSampler) and ours.__schedule__().epochs.next != epoch:
            ours.state_dict()  # which draws its seed, if no pass has
            ours.__schedule__().set_epoch(epoch)

    def __schedule__(self) -> UserSchedule:
        return self

    def __len__(self) -> int:
        batches: Any = self.batches
        try:
            return len(batches.__schedule__() if isinstance(batches, Sampler) else batches)
        except ValueError as error:  # PyG's way to have no length. `list` and Lightning know ours.
            raise TypeError(str(error)) from error

    def undo_peek(self) -> None:
        if isinstance(self.source, Sampler):
            self.source.__schedule__().undo_peek()
        if type(epoch := getattr(self.source, "epoch", None)) is int:  # it may have been told
            self.epochs.set_epoch(epoch)
        super().undo_peek()

    def finish(self) -> None:
        super().finish()
        if isinstance(self.source, Sampler):
            self.source.__schedule__().finish()

    def begin(self) -> tuple[UserProgress, Iterator[Iterable[Any]]]:
        self._check_ranks()
        if type(epoch := getattr(self.source, "epoch", None)) is int:
            self.epochs.set_epoch(epoch)
        start, epoch, saved = self.epochs.start, self.epochs.next, self.epochs.saved or {}
        progress, batches = UserProgress(start or 0, self._count()), self.batches
        plain = batches is self.source or type(batches) is BatchSampler
        if self.stateful is None and not (plain and type(self.source) in _REPEATABLE):
            progress.record = replay.Record()
            batches = progress.record.read(batches)
        elif type(self.source) is DistributedSampler:
            progress.seed = self.source.seed if self.source.shuffle else None
        if start and "order seed" in saved:
            check_state(saved, {"order seed": progress.seed}, ())
        run = batches if self.draws is None else self.draws.paired(batches, epoch)
        if start is None:
            run = ()
        elif progress.record is not None and start:
            state, rank = {**saved, "batches": start}, rank_of(self.source)
            if not progress.record.resumed(self.batches, iter(run), state, rank):
                raise RuntimeError(
                    f"{type(self.source if plain else self.batches).__name__} does not give the "
                    f"{start} batches again that it had given when the state was saved, so the "
                    "epoch would repeat some samples and miss others. Give it a state_dict and a "
                    "load_state_dict, or use shuffle=True or weights=. If ranks draw their own "
                    "orders, load each rank's own state. To start this epoch over, set "
                    'state["batches"] = 0.'
                )
        elif start:
            run = itertools.islice(run, start, None)
        self.epochs.begin(progress)
        return progress, self._runs(progress, run)

    def _runs(self, progress: UserProgress, run: Iterable[Any]) -> Iterator[Iterable[Any]]:
        yield run
        progress.total = progress.done

    def resize(self, n: int) -> None:
        """Serve a dataset of `n` samples from now on."""
        if n != self.n:
            self.n = n
            self.epochs.forget_position()

    def state(self, back: int = 0) -> State:
        if back:
            self._require_count()
        epoch, done = self.epochs.latest(back)
        state = {"format": STATE_FORMAT, **self.settings(), "epoch": epoch}
        state |= {} if self.draws is None else self.draws.state() | self.epochs.carried_state()
        if self.stateful is None:
            return {**state, "batches": done, **self._replay_state(done)}
        own = self.stateful.state_dict()
        return {**state, "epoch": own.get("epoch", epoch), "sampler": own}

    def _replay_state(self, done: int | None) -> State:
        generators = states_of(own_generators(self.batches))
        state: State = {"generators": generators} if generators else {}
        progress: Any = self.epochs.progress
        if progress is None:
            saved = self.epochs.saved or {}
            return state | {key: saved[key] for key in replay.KEYS if done and key in saved}
        if done and progress.seed is not None:
            return state | {"order seed": progress.seed}
        if done is None or progress.record is None or not (own := progress.record.state(done)):
            return state
        return state | own | {"rank": rank_of(self.source)}

    def load_state(self, state: SavedState) -> None:
        check_state(
            state, self.settings(), ("epoch", "batches" if self.stateful is None else "sampler")
        )
        draws, saved = self.draws and self.draws.loaded(state), copy.deepcopy(dict(state))
        if self.stateful is not None:
            epoch = integer("The state's epoch", state["epoch"], 0, MAX_SEED)
            self.stateful.load_state_dict(state["sampler"])
            self.epochs.restore({"seed": 0, "epoch": epoch}, 0, finished=False)
            self.draws, self.epochs.saved = draws, saved
            self.epochs.load_carried(state)
            return
        done = state["batches"]
        done = None if done is None else integer("The state's batches", done, 0, MAX_SAMPLES)
        self.epochs.restore({"seed": 0, "epoch": state["epoch"]}, done, finished=done is None)
        self.draws, self.epochs.saved = draws, saved
        self.epochs.load_carried(state)
        if not group_size() or hasattr(self.source, "num_replicas"):  # else they may be a rank's
            first = state.get("first generators") if done == 0 else None
            set_states(own_generators(self.batches), first or state.get("generators", {}))
        # Both, unlike set_epoch: the epoch that was saved may have been set on either.
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epochs.next)
        if type(getattr(self.source, "epoch", None)) is int:
            with contextlib.suppress(AttributeError):  # one that counts by itself has no set_epoch
                self.source.epoch = self.epochs.next

    def steps_left(self, state: SavedState) -> int:
        self._require_count()
        return 0 if state["batches"] is None else len(self) - state["batches"]

    def boundary(self, state: SavedState, end: bool) -> State:
        self._require_count()
        kept = {key: value for key, value in state.items() if key not in replay.KEYS}
        return {**kept, "batches": None if end else 0}

    def _require_count(self) -> None:
        if self.stateful is not None:
            raise TypeError(f"Only {type(self.stateful).__name__} itself can read its state.")

    def _count(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None

    def settings(self) -> State:
        identity: State = {"order": type(self.source).__name__, "n": self.n}
        if self.stateful is None:  # a count of batches means nothing at other sizes
            identity["batch_size"] = getattr(self.batches, "batch_size", None)
            identity["num_replicas"] = getattr(self.source, "num_replicas", 1)
        return identity

    def _check_ranks(self) -> None:
        size = group_size() or 1
        shards = isinstance(self.source, Sampler) or hasattr(self.source, "num_replicas")
        if size > 1 and not shards and self.distributed is not False:
            raise RuntimeError(
                f"This process is one of {size} ranks, and {type(self.source).__name__} is not "
                "known to give each its own slice. Use a DistributedSampler, or shuffle= or "
                "weights= with distributed=True; or pass distributed=False to use it as it is."
            )


class Beside(SequentialSampler):
    """A loader's `sampler` beside a batch sampler that has none: the dataset's, as in torch."""

    def __init__(self, schedule: UserSchedule) -> None:
        self._schedule = schedule

    @property
    def data_source(self) -> range:  # type: ignore[override]
        return range(self._schedule.n)

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)


def _has_state(sampler: object) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
