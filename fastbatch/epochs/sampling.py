"""All of a `Sampler` that is not public, and the one place that puts an `Epoch` together."""

from __future__ import annotations

import dataclasses
from typing import Literal

import torch

from ..base.arguments import integer
from ..formats.upgrades import Saved
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES
from ..store.store import Store
from .budget import Budget
from .contiguous import Contiguous
from .cuts import ByBudget, ByCount, Cut
from .epoch import Epoch
from .grouping import ByLength
from .interleaved import Interleaved
from .orders import ByShard, Samples, Shards, Tickets
from .progress import Progress
from .ranks import Ranks
from .slices import Uneven
from .split import Split
from .weights import Weights, first_tickets


@dataclasses.dataclass(eq=False)
class Sampling:
    n: int  # 0 for shards of unknown lengths
    ranks: Ranks
    uneven: Uneven
    store: Store | None = None
    shards: Shards | None = None
    budget: Budget | None = None
    tickets: Tickets | None = None
    num_samples: int | None = None
    # Whether it stands alone, was given to a loader, or was made by one.
    role: Literal["alone", "given", "made"] = "alone"
    asked_seed: int | None = None
    progress: Progress = dataclasses.field(default_factory=Progress)
    _latest: tuple[object, Epoch] | None = dataclasses.field(default=None, init=False)

    def epoch(self, batch_size: int, shuffle: bool, drop_last: bool, device: torch.device) -> Epoch:
        """It is kept until these change. So replace a `Sampling` that was used, and edit none."""
        settings = batch_size, shuffle, drop_last, device
        if self._latest is None or self._latest[0] != settings:
            self._latest = settings, self._epoch(*settings)
        return self._latest[1]

    def _epoch(
        self, batch_size: int, shuffle: bool, drop_last: bool, device: torch.device
    ) -> Epoch:
        name = "weighted" if self.tickets else "shuffled" if shuffle else "sequential"
        samples, budget = (
            Samples(self.n, self.num_samples or self.n, name, self.tickets),
            self.budget,
        )
        cut: Cut = ByCount(batch_size, drop_last)
        if budget is not None:
            cut = (ByLength if budget.grouped else ByBudget)(batch_size, drop_last, budget)
        dealing = self.ranks, self.uneven, budget is not None
        split: Split = (
            Interleaved(samples, *dealing)
            if self.shards is None
            else Contiguous(ByShard(samples, self.shards), *dealing)
        )
        # The indices may be made on the host, while the data say which GPU is this rank's.
        if self.store is not None and self.store.device != HOST:
            device = self.store.device
        return Epoch(self.progress, cut, split, device, self.asked_seed)

    @property
    def draws(self) -> int | None:
        """How many samples an epoch draws by weight, if it does."""
        return None if self.tickets is None else self.num_samples or len(self.tickets[HOST])

    def weigh(self, weights: Weights | None, num_samples: int | None, device: torch.device) -> None:
        """Shards whose lengths are unknown take any number of weights for now."""
        if num_samples is not None:
            if weights is None:
                raise ValueError("num_samples counts weighted draws. Pass weights= too.")
            self.num_samples = integer("num_samples", num_samples, 1, MAX_SAMPLES)
        if weights is not None:
            known = self.shards is None or self.shards.lengths is not None
            self._place(first_tickets(weights, self.n if known else None), device)

    def _place(self, tickets: torch.Tensor, device: torch.device) -> None:
        devices = {HOST} if self.shards is not None else {HOST, device}
        if self.store is not None and self.store.backend == "triton":
            devices.add(self.store.device)
        self.tickets = {each: tickets.to(each) for each in devices}

    def pickled(self) -> Saved:
        plain = "n", "uneven", "store", "num_samples", "role", "asked_seed"
        return {
            **{name: getattr(self, name) for name in plain},
            "ranks": self.ranks.pickled(),
            "shards": self.shards and (self.shards.names, self.shards.lengths),
            "budget": self.budget and self.budget._asdict(),
            "tickets": self.tickets and self.tickets[HOST],
            "progress": self.progress.pickled(),
        }

    @classmethod
    def unpickled(cls, saved: Saved, device: torch.device) -> Sampling:
        """`torch.load` may have put the tensors on any device."""
        shards, budget, tickets = saved["shards"], saved["budget"], saved["tickets"]
        parts = {
            "ranks": Ranks.unpickled(saved["ranks"]),
            "shards": shards and Shards.of(*shards),
            "budget": budget and Budget(**{**budget, "costs": budget["costs"].cpu()}),
            "tickets": None,
            "progress": Progress.unpickled(saved["progress"]),
        }
        made = cls(**{**saved, **parts})
        if tickets is not None:
            made._place(tickets.cpu(), device)
        return made
