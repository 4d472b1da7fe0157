"""Predicts whether a store is worth its cost to a pass, so that `register` can step aside.

The unit is the time in which PyG collates one small graph. Nothing is timed, so a script takes the
same paths in every run.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..kernels.torch_internals import AnyLoader

PART = 8  # to look at one more dataset of a concatenation
BYTES = 150_000  # that are copied in one unit
PACK = 100  # to pack anything at all
_WORKER = 1_000  # to start one
_ALLOWANCE = 600  # that may be lost without consequence
_REPAID = 1 / 8  # of the time on the stock path; so much more may be spent on packing again
_REMEMBERED = 16  # datasets
_PATIENCE = 4  # looks' worth of samples, after which a pass that was to be short gets its look


class TooCostlyError(Exception):
    """Packing has cost more than it has saved so far."""


class Costs(NamedTuple):
    look: float  # for edits
    pack: float
    copy: float  # of one sample's bytes
    key: object  # tells the dataset from most others, without keeping it alive


class Account:
    """What packing has cost one `register`, and has not saved yet."""

    def __init__(self) -> None:
        self.debt = 0.0
        self.latest: Usage | None = None  # the latest first pass of a loader
        self._packed: dict[object, bool] = {}  # of the datasets that were asked for lately

    def allows(self, key: object, again: bool) -> bool:
        """Whether to pack. Despite a debt, yes for a new dataset that is back for another pass.

        `again` says that this very pass has asked before.
        """
        packed = self._packed.pop(key, None)
        allowed = self.debt <= _ALLOWANCE or (packed is False and not again)
        self._packed[key] = allowed or bool(packed)
        if len(self._packed) > _REMEMBERED:
            del self._packed[next(iter(self._packed))]
        return allowed


class Usage:
    """One pass over a loader: what it is expected to take, and what it has taken."""

    def __init__(
        self,
        account: Account,
        loader: AnyLoader,
        costs: Costs,
        length: int,
        device: torch.device | None,
    ) -> None:
        self._costs, self.length = costs, length
        self._account, self._asked, self._charged, self.taken = account, False, False, 0
        uploads = device is not None and device.type != "cpu"
        self._gain = 1 + 2 * self._costs.copy * uploads  # a sample, on being served
        self._workers = 0 if loader.persistent_workers else _WORKER * loader.num_workers
        self.next_look = _PATIENCE * self._costs.look / self._gain  # when so many are taken

    def pays(self, before: Usage | None) -> bool:
        """Whether a look saves time, if this pass is as long as the loader's pass `before`."""
        expected = self.length if before is None else before.taken
        return self._costs.look <= max(expected * self._gain + self._workers, PART)

    def waits(self) -> bool:
        """Whether a loader's first pass should show that it is long before it gets its look."""
        other, self._account.latest = self._account.latest, self
        if other is not None and other.taken:  # new loaders tend to be used alike
            return other.taken < other.length and not self.pays(other)
        if self._costs.look and self._costs.pack > _ALLOWANCE and not self._workers:
            self.next_look = 1  # `next(iter(loader))` then costs nothing
            return True
        return False

    def before_packing(self) -> None:
        """Charge for reading the whole dataset, once a pass, or raise `TooCostlyError`."""
        if not self._charged:
            again, self._asked = self._asked, True
            if not self._account.allows(self._costs.key, again):
                raise TooCostlyError
            self._account.debt = max(self._account.debt, 0) + self._costs.pack - self._workers
            self._charged = True

    def served(self, samples: int) -> None:
        self.taken += samples
        self._account.debt -= samples * self._gain

    def collated(self, samples: int) -> None:
        """The same, for samples that the stock loader has collated."""
        self.taken += samples
        self._account.debt -= samples * (1 + self._costs.copy) * _REPAID

    def is_due(self) -> bool:
        """Whether a pass on the stock path should try for a store now. It does ever more rarely."""
        if self.taken < self.next_look:
            return False
        self.next_look = 2 * self.taken + 1 if self.pays(None) else math.inf
        return self.pays(None)
