"""Schedules whose epoch is one run of positions, which are dealt to the ranks in turn."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..base import backends, host_indices
from ..base.arguments import Device, as_device, integer
from ..kernels.backend import Backend
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES, Order, Run, shuffled
from ..store import Store, engine_of
from .epochs import CountedProgress, EpochSpec, SavedState, State
from .ranks import Ranks, Settings
from .schedule import Schedule
from .slices import RankSlice, Uneven, as_uneven
from .weights import Weights, first_tickets

T = TypeVar("T")


class PositionSchedule(Schedule[int]):
    """One integer says how far the ranks have come."""

    batch_size: int
    uneven: Uneven
    drop_last: bool

    @property
    @abc.abstractmethod
    def spec(self) -> EpochSpec: ...

    def rank_slice(self, length: int, start: int) -> RankSlice:
        place = self.ranks.place()
        return RankSlice(length, start, place, self.batch_size, self.uneven, self.drop_last)

    def __len__(self) -> int:
        return len(self.rank_slice(self.spec.length, 0))

    def state(self, back: int = 0) -> State:
        return self.spec.save(self.epochs, back)

    def load_state(self, state: SavedState) -> None:
        self.spec.load(self.epochs, state)

    def steps_left(self, state: SavedState) -> int:
        return self.rank_slice(self.spec.length, state["position"]).steps

    def boundary(self, state: SavedState, end: bool) -> State:
        return {**state, "position": self.spec.length if end else 0}

    def settings(self) -> Settings:
        return {
            "the number of samples": self.spec.n,
            "the order": self.spec.order,
            "num_samples": self.spec.length,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "uneven": self.uneven,
            "seed": self.asked_seed,
        }


class BatchSchedule(PositionSchedule):
    """Batches of one size: in order, shuffled, or drawn by weight. `Sampler` has the arguments."""

    of_loader = False

    def __init__(
        self,
        store_or_n: Store | int,
        batch_size: int,
        shuffle: bool,
        *,
        seed: int | None,
        drop_last: bool,
        device: Device | None,
        generator: torch.Generator | None,
        distributed: bool | None,
        rank: int | None,
        world_size: int | None,
        uneven: Uneven,
        weights: Weights | None,
        num_samples: int | None,
    ) -> None:
        if isinstance(store_or_n, Store):
            self.store: Store | None = store_or_n
            self.n = len(store_or_n)
            self.device = store_or_n.device if device is None else as_device(device)
        elif hasattr(store_or_n, "__len__") and getattr(store_or_n, "ndim", None) != 0:
            raise TypeError(
                f"A Sampler takes a Store or a number of samples, not {type(store_or_n).__name__}."
                " Pass fastbatch.pack(data) or len(data)."
            )
        else:
            self.store, self.n = None, integer("n", store_or_n, 0, MAX_SAMPLES)
            self.device = as_device("cpu" if device is None else device)
        self.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.uneven, self.ranks = as_uneven(uneven), Ranks(distributed, rank, world_size)
        self.length, self.tickets = self.n, None
        if num_samples is not None:
            if weights is None:
                raise ValueError("num_samples counts weighted draws. Pass weights= too.")
            self.length = integer("num_samples", num_samples, 1, MAX_SAMPLES)
        if weights is not None:
            tickets = first_tickets(weights, self.n)
            self.tickets = {HOST: tickets, self.device: tickets.to(self.device)}
        if self.store is None or self.store.device != self.device:
            self._backend()  # compiles now, and not in the loop
        if self.ranks.known:
            len(self)  # raises now what the first batch would
        self._start(0, seed, generator, self.shuffle or weights is not None)

    @property
    def spec(self) -> EpochSpec:
        order = "weighted" if self.tickets else "shuffled" if self.shuffle else "sequential"
        return EpochSpec(order, self.n, self.length)

    def begin(self) -> tuple[CountedProgress, Iterable[Run]]:
        if self.ranks.must_agree:
            self._agree()
        epochs = self.epochs
        own = self.rank_slice(self.length, epochs.start)
        if not own.steps and not own.start:
            return own, ()
        return own, own.runs(self.order(epochs.seed, epochs.begin(own)))

    def deliver(self, batches_of: Callable[[Run], Iterable[T]]) -> Iterator[T]:
        """Make one pass. Nothing is read or changed before the first `next`."""
        progress, runs = self.begin()
        for run in runs:
            for batch in batches_of(run):
                progress.done += 1
                yield batch

    def indices_of(self, run: Run) -> Iterator[Tensor]:
        """Yield each batch's indices, ready for the current stream and known to `collate`."""
        return itertools.chain.from_iterable(self._chunk(each).batches() for each in run.chunks())

    def _chunk(self, run: Run) -> host_indices.Chunk:
        engine = None if self.store is None else engine_of(self.store)
        with torch.inference_mode(False):
            if engine is not None and engine.device == self.device:
                made = engine.collator.sample(run)  # with their plans, if it uses such
            else:
                made = self._backend().sample(run.order, run.start, run.length, self.device), None
        return host_indices.Chunk(run, *made, engine and engine.identity)

    def _backend(self) -> Backend:
        """The kernels that make indices away from the store."""
        return backends.start(None, self.device, lambda kernels: kernels)[1]

    def settings(self) -> Settings:
        checksum = self.tickets and int(self.tickets[HOST].sum())
        return {**super().settings(), "the checksum of weights": checksum}

    def continue_from(self, other: BatchSchedule) -> None:
        """Take over the seed and the epochs of a schedule that this one replaces."""
        if other.spec != self.spec:
            other.epochs.forget_position()
        self.epochs = other.epochs

    def order(self, seed: int, epoch: int) -> Order:
        if self.tickets is not None:
            return shuffled(MAX_SAMPLES, seed, epoch)._replace(tickets=self.tickets)
        return shuffled(self.n, seed, epoch) if self.shuffle else Order(self.n)

    def _group_device(self) -> torch.device:
        # The indices may be made on the host, while the data say which GPU is this rank's.
        store = self.store
        return self.device if store is None or store.device == HOST else store.device
