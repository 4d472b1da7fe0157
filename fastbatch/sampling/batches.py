"""Schedules whose epoch is one run of positions, which are dealt to the ranks in turn."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base import backends, host_indices
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES, Order, Run, shuffled
from ..store import Store, engine_of
from .epochs import CountedProgress, EpochSpec, SavedState, State
from .ranks import Settings
from .schedule import Schedule
from .slices import RankSlice, Uneven


@dataclass(eq=False)
class PositionSchedule(Schedule[int]):
    """One integer says how far the ranks have come."""

    batch_size: int
    uneven: Uneven
    drop_last: bool
    name: str  # these three are as in `EpochSpec`
    n: int
    length: int

    @property
    def spec(self) -> EpochSpec:
        return EpochSpec(self.name, self.n, self.length)

    def rank_slice(self, start: int) -> RankSlice:
        place = self.ranks.place()
        return RankSlice(self.length, start, place, self.batch_size, self.uneven, self.drop_last)

    def __len__(self) -> int:
        return len(self.rank_slice(0))

    def samples(self) -> int:
        return RankSlice(self.length, 0, self.ranks.place(), 1, self.uneven, False).count

    def state(self, back: int = 0) -> State:
        return self.spec.save(self.epochs, back)

    def load_state(self, state: SavedState) -> None:
        self.spec.load(self.epochs, state)

    def steps_left(self, state: SavedState) -> int:
        return self.rank_slice(state["position"]).steps

    def boundary(self, state: SavedState, end: bool) -> State:
        return {**state, "position": self.length if end else 0}

    def settings(self) -> Settings:
        return {
            "the number of samples": self.n,
            "the order": self.name,
            "num_samples": self.length,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "uneven": self.uneven,
            "seed": self.asked_seed,
        }


@dataclass(eq=False)
class BatchSchedule(PositionSchedule):
    """Batches of one size: in order, shuffled, or drawn by weight."""

    store: Store | None
    shuffle: bool
    tickets: dict[torch.device, Tensor] | None

    def begin(self) -> tuple[CountedProgress, Iterable[Run]]:
        if self.ranks.must_agree:
            self.agree()
        epochs = self.epochs
        own = self.rank_slice(epochs.start)
        if not own.steps and not own.start:
            return own, ()
        return own, own.runs(self._with_draws(self.order(epochs.seed, epochs.begin(own))))

    def _with_draws(self, order: Order) -> Order:
        return order._replace(seed=self.epochs.seed_of_draws) if self.epochs.draws else order

    def indices_of(self, run: Run) -> Iterator[Tensor]:
        """Yield each batch's indices, ready for the current stream and known to `collate`."""
        return itertools.chain.from_iterable(self._chunk(each).batches() for each in run.chunks())

    def _chunk(self, run: Run) -> host_indices.Chunk:
        engine = None if self.store is None else engine_of(self.store)
        with torch.inference_mode(False):
            if engine is not None and engine.device == self.device:
                made = engine.collator.sample(run)  # with their plans, if it uses such
            else:
                _, sample = backends.start(None, self.device, lambda kernels: kernels.sample)
                made = sample(run.order, run.start, run.length, self.device), None
        return host_indices.Chunk(run, *made, engine and engine.identity)

    def settings(self) -> Settings:
        checksum = self.tickets and int(self.tickets[HOST].sum())
        return {**super().settings(), "the checksum of weights": checksum}

    def order(self, seed: int, epoch: int) -> Order:
        if self.tickets is not None:
            return shuffled(MAX_SAMPLES, seed, epoch)._replace(tickets=self.tickets)
        return (
            shuffled(self.n, seed, epoch) if self.shuffle else Order(self.n, seed=seed, epoch=epoch)
        )

    def _group_device(self) -> torch.device:
        # The indices may be made on the host, while the data say which GPU is this rank's.
        store = self.store
        return self.device if store is None or store.device == HOST else store.device
