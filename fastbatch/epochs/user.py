"""A `Loader`'s epoch when it comes from one of torch's samplers, or from the user's own."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ..base.arguments import integer
from ..base.generators import own_generators, set_states, states_of
from ..formats.upgrades import Saved
from ..kernels.order import MAX_SAMPLES
from . import replay
from .cursor import Cursor
from .epoch import BaseEpoch
from .items import RandomSampler
from .permutation import MAX_SEED, draw_seed
from .progress import Progress
from .ranks import group_size, require_one_seed
from .sampler import Sampler
from .states import STATE_FORMAT, SavedState, State, check_state, number
from .user_draws import UserDraws, rank_of

_REPEATABLE = (SequentialSampler, DistributedSampler, range)  # and not their subclasses


class UserEpoch(BaseEpoch):
    """Batches of indices from a batch sampler. A position counts them, and is None at the end.

    A sampler with a state of its own resumes by it. Any other is read again up to where it was,
    and must give the same indices.
    """

    draws: UserDraws | None = None  # if the loader has random transforms

    def __init__(self, batches: Iterable[Any], distributed: bool | None) -> None:
        self.batches, self.n, self.distributed, self.progress = batches, 0, distributed, Progress()
        # What the indices come from. It is the one that has an epoch.
        self.source: Any = getattr(batches, "sampler", batches)
        # Another batch sampler may read ahead, so its sampler's state would skip samples.
        inner = self.source if type(batches) is BatchSampler else batches
        self.stateful: Any = inner if _has_state(inner) else None

    @property
    def sampler(self) -> Any:
        """What a `DataLoader` would have as its own."""
        return _Beside(self) if self.source is self.batches else self.source

    def pickled(self) -> Saved:
        given = {"batch_sampler": self.batches, "distributed": self.distributed, "n": self.n}
        draws = self.draws and self.draws.pickled()
        return {**given, "progress": self.progress.pickled(), "draws": draws}

    @classmethod
    def unpickled(cls, saved: Saved) -> UserEpoch:
        made, draws = cls(saved["batch_sampler"], saved["distributed"]), saved["draws"]
        made.n, made.progress = saved["n"], Progress.unpickled(saved["progress"])
        made.draws = draws and UserDraws(made.source, made.stateful is not None, **draws)
        return made

    @classmethod
    def of(
        cls,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Any] | None,
        batch_size: int | None,
        drop_last: bool,
        distributed: bool | None,
    ) -> UserEpoch:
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
            given = BatchSampler(given, size, bool(drop_last))
        elif sampler is not None or batch_size != 1 or drop_last:
            raise ValueError("batch_sampler= excludes sampler=, batch_size= and drop_last=.")
        made = cls(given, distributed)
        made._check_ranks()
        return made

    def augment(self, seed: int | None, generator: torch.Generator | None) -> None:
        """Pair each batch with draws from now on. A sampler's own seed is one that ranks share."""
        if self.draws is None:
            require_one_seed(seed, generator)
            own = getattr(self.source, "seed", None)
            if seed is None and type(own) is int and own:  # 0 is the default, which nobody chose
                seed = own & MAX_SEED
            seed = draw_seed(generator) if seed is None else integer("seed", seed, 0, MAX_SEED)
            self.draws = UserDraws(self.source, self.stateful is not None, seed)

    def set_epoch(self, epoch: int) -> None:
        self.progress.set_epoch(epoch)
        if self.draws is not None:
            self.draws.forget_epoch()
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return
        ours = self.source
        if isinstance(ours, RandomSampler) and ours.__epoch__().progress.next != epoch:
            ours.state_dict()  # which draws its seed, if no pass has
            ours.__epoch__().set_epoch(epoch)

    def __len__(self) -> int:
        batches: Any = self.batches
        try:
            return len(batches.__epoch__() if isinstance(batches, Sampler) else batches)
        except ValueError as error:  # PyG's way to have no length. `list` and Lightning know ours.
            raise TypeError(str(error)) from error

    def undo_peek(self) -> None:
        if isinstance(self.source, Sampler):
            self.source.__epoch__().undo_peek()
        if type(epoch := getattr(self.source, "epoch", None)) is int:  # it may have been told
            self.progress.set_epoch(epoch)
        super().undo_peek()

    def commit(self) -> None:
        super().commit()
        if isinstance(self.source, Sampler):
            self.source.__epoch__().commit()

    def begin(self) -> Cursor:
        self._check_ranks()
        if type(epoch := getattr(self.source, "epoch", None)) is int:
            self.progress.set_epoch(epoch)
        state, batches, total = self.progress.upcoming({"batches": 0}), self.batches, self._count()
        start, record, seed = state["batches"], None, None
        plain = batches is self.source or type(batches) is BatchSampler
        if self.stateful is None and not (plain and type(self.source) in _REPEATABLE):
            batches = (record := replay.Record()).read(batches)
        elif type(self.source) is DistributedSampler and self.source.shuffle:
            seed = self.source.seed  # which stands for a record
        if start and "order seed" in state:
            check_state({**state, "format": STATE_FORMAT}, {"order seed": seed}, ())
        run = batches if self.draws is None else self.draws.paired(batches, state["epoch"])
        if start is None:
            run, start, total = (), 0, 0
        elif start and record is None:
            run = itertools.islice(run, start, None)
        elif start and record and not record.resumed(self.batches, iter(run), state, self._rank):
            raise RuntimeError(
                f"{type(self.source if plain else self.batches).__name__} does not give the "
                f"{start} batches again that it had given when the state was saved, so the epoch "
                "would repeat some samples and miss others. Give it a state_dict and a "
                "load_state_dict, or use shuffle=True or weights=. If ranks draw their own orders, "
                'load each rank\'s own state. To start this epoch over, set state["batches"] = 0.'
            )
        rank = self._rank

        def after(steps: int) -> State:
            if (done := start + steps) and seed is not None:
                return {"batches": done, "order seed": seed}
            own = record and record.state(done)
            return {"batches": done, **own, "rank": rank} if own else {"batches": done}

        cursor = Cursor([run], None if total is None else total - start, after, {"batches": None})
        self.progress.begin(cursor)
        return cursor

    @property
    def _rank(self) -> int:
        return rank_of(self.source)

    def resize(self, n: int) -> None:
        """Serve a dataset of `n` samples from now on."""
        if n != self.n:
            self.n = n
            self.progress.forget_position()

    def state(self, back: int = 0) -> State:
        if back:
            self._require_count()
        position = self.progress.position({"batches": 0}, back)
        state = {"format": STATE_FORMAT, **self.settings()}
        state |= {} if self.draws is None else self.draws.state() | self.progress.generators()
        if self.stateful is not None:
            own = self.stateful.state_dict()
            return {**state, "epoch": own.get("epoch", position["epoch"]), "sampler": own}
        generators = states_of(own_generators(self.batches))
        return state | position | ({"generators": generators} if generators else {})

    def load_state(self, state: SavedState) -> None:
        key = "batches" if self.stateful is None else "sampler"
        check_state(state, self.settings(), ("epoch", key))
        draws = self.draws and self.draws.loaded(state)
        number(state, "epoch", MAX_SEED)  # raises before the sampler is changed
        if self.stateful is not None:
            self.stateful.load_state_dict(state["sampler"])
            self.progress.load(state, {}, {"batches": 0}, finished=False)
            self.draws = draws
            return
        done = None if state["batches"] is None else number(state, "batches", MAX_SAMPLES)
        record = copy.deepcopy({key: state[key] for key in replay.KEYS if done and key in state})
        self.progress.load(state, {}, {"batches": done, **record}, finished=done is None)
        self.draws = draws
        if not group_size() or hasattr(self.source, "num_replicas"):  # else they may be a rank's
            first = state.get("first generators") if done == 0 else None
            set_states(own_generators(self.batches), first or state.get("generators", {}))
        # Both, unlike set_epoch: the epoch that was saved may have been set on either.
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.progress.next)
        if type(getattr(self.source, "epoch", None)) is int:
            with contextlib.suppress(AttributeError):  # one that counts by itself has no set_epoch
                self.source.epoch = self.progress.next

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


class _Beside(SequentialSampler):
    """A loader's `sampler` beside a batch sampler that has none: the dataset's, as in torch."""

    def __init__(self, epoch: UserEpoch) -> None:
        self._epoch = epoch

    @property
    def data_source(self) -> range:  # type: ignore[override]
        return range(self._epoch.n)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set_epoch(epoch)


def _has_state(sampler: object) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
