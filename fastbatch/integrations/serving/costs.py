"""Predicts whether a store is worth its cost to a pass, so that `register` can step aside.

The unit is the time in which PyG collates one small graph. Nothing is timed, so a script takes the
same paths in every run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...kernels.torch_internals import AnyLoader
from ...schema.objects import spread

BYTES = 150_000  # that are copied in one unit
_PART = 6  # to look at one more dataset of a concatenation
_MANY_PARTS = 16  # are not estimated one by one
_BATCH = 1 / 2  # that the stock loader takes for any batch, and a store does not
_WORKER = 1_000  # to start one
_SMALL_LOOK = 8  # is never declined
_ALLOWANCE = 600  # that may be lost without consequence, once
_REPAID = 1 / 16  # of the time on the stock path; so much more may be spent on packing again
_REMEMBERED = 16  # datasets
_PATIENCE = 4  # looks' worth of samples, after which a pass that was to be short gets its look


class TooCostlyError(Exception):
    """Packing has cost more than it has saved so far."""


class Costs(NamedTuple):
    look: float  # for edits
    pack: float
    copy: float  # of one sample's bytes
    key: object  # tells the dataset from most others, without keeping it alive
    sample: float = 1  # for the stock loader to read and collate one, besides `copy`


def concatenated(dataset: Any, costs_of: Callable[[Any], Costs]) -> Costs:
    """Estimate those of a `ConcatDataset` from a few of its parts."""
    parts, size = dataset.datasets, len(dataset)
    few = [parts[i] for i in spread(len(parts), _MANY_PARTS) if len(parts[i])]
    looks, packs, copies, keys, samples = zip(*map(costs_of, few), strict=True)
    scale = size / sum(map(len, few))
    # Each batch is split by part, and each part's samples are compared in a call of their own.
    look = _PART * len(parts) + size * (1 + min(len(parts) / 10, 4)) / 50 + scale * sum(looks)
    return Costs(look, scale * sum(packs), max(copies), (keys, size), min(samples) + 1 / 50)


class Account:
    """What packing has cost one `register`, and has not saved yet."""

    def __init__(self) -> None:
        self.debt = 0.0
        self.latest: Usage | None = None  # the latest first pass of a loader
        self._packed: dict[object, bool] = {}  # of the datasets that were asked for lately

    def allows(self, key: object, again: bool, allowance: float) -> bool:
        """Whether to pack. Despite a debt, yes for a new dataset that is back for another pass.

        `again` says that this very pass has asked before.
        """
        packed = self._packed.pop(key, None)
        allowed = self.debt <= allowance or (packed is False and not again)
        self._packed[key] = allowed or bool(packed)
        if len(self._packed) > _REMEMBERED:
            del self._packed[next(iter(self._packed))]
        return allowed


class Usage:
    """One pass over a loader: what it is expected to take, and what it has taken."""

    is_reused = False  # whether the loader has made a pass before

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
        self._stock = costs.sample + _BATCH / (loader.batch_size or length or 1)
        self._gain = self._stock + 2 * costs.copy * uploads  # a sample, on being served
        self._workers = 0 if loader.persistent_workers else _WORKER * loader.num_workers
        self.next_look = _PATIENCE * self._costs.look / self._gain  # when so many are taken

    def pays(self, before: Usage | None) -> bool:
        """Whether a look saves time, if this pass is as long as the loader's pass `before`."""
        expected = self.length if before is None else before.taken
        return self._costs.look <= max(expected * self._gain + self._workers, _SMALL_LOOK)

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
            if not self._account.allows(self._costs.key, again, _ALLOWANCE * self.is_reused):
                raise TooCostlyError
            self._account.debt = max(self._account.debt, 0) + self._costs.pack - self._workers
            self._charged = True

    def served(self, samples: int) -> None:
        self.taken += samples
        self._account.debt -= samples * (self._gain - self._costs.look / max(self.length, 1))

    def collated(self, samples: int) -> None:
        """The same, for samples that the stock loader has collated."""
        self.taken += samples
        self._account.debt -= samples * (self._stock + self._costs.copy) * _REPAID

    def is_due(self) -> bool:
        """Whether a pass on the stock path should try for a store now. It does ever more rarely."""
        if self.taken < self.next_look:
            return False
        self.next_look = 2 * self.taken + 1 if self.pays(None) else math.inf
        return self.pays(None)
