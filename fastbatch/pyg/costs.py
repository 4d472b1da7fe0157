"""Predicts whether a store is worth its cost to a pass, so that `register` can step aside.

The unit is the time in which PyG collates one small graph. Nothing is timed, so a script takes the
same paths in every run.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData

from ..graphs import rules
from ..graphs.pyg_internals import cache_of, fields_by_type, flat_data
from ..schema.graph_support import is_graph

_BYTES = 150_000  # that are copied in one unit
_PACK = 100  # to pack anything at all
_PART = 8  # to look at one more dataset of a concatenation
_MANY_PARTS = 16  # are not looked at one by one
_WORKER = 1_000  # to start one
_ALLOWANCE = 600  # that may be lost without consequence
_REPAID = 1 / 8  # of the time on PyG's path; so much more may be spent on packing again
_REMEMBERED = 16  # datasets
_PATIENCE = 4  # looks' worth of samples, after which a pass that was to be short gets its look


class TooCostlyError(Exception):
    """Packing has cost more than it has saved so far."""


class Costs(NamedTuple):
    look: float  # for edits
    pack: float
    copy: float  # of one sample's bytes
    key: object  # tells the dataset from most others, without keeping it alive


def costs_of(dataset: Any, freeze: bool, count: int | None = None) -> Costs:
    """The costs for `count` of its samples, or all. They take no longer to find than one batch."""
    count = len(dataset) if count is None else count
    if isinstance(dataset, Subset):
        return costs_of(dataset.dataset, freeze, count)
    if isinstance(dataset, ConcatDataset) and len(parts := dataset.datasets) <= _MANY_PARTS:
        looks, packs, copies, keys = zip(*(costs_of(part, freeze) for part in parts), strict=True)
        return Costs(sum(looks), sum(packs), max(copies), keys)
    size = len(dataset)
    key: object = id(dataset), size
    if isinstance(dataset, ConcatDataset):
        return Costs(0 if freeze else size / 16 + _PART * len(parts), _PACK + 3 * size, 0, key)
    if isinstance(dataset, list | tuple) and size and is_graph(dataset[0]):
        copy, key = _copy_of(dataset[0]), (id(dataset[0]), id(dataset[-1]), size)
        return Costs(size * (1 / 16 + copy / 2), _PACK + size * (2 + 4 * copy), copy, key)
    if isinstance(dataset, InMemoryDataset) and not (freeze and dataset.transform is not None):
        size, cached = dataset.len(), len(cache_of(dataset) or ())
        copy = _copy_of(flat_data(dataset)) / size
        flat = dataset.transform is None and rules.is_plain(type(flat_data(dataset)))
        pack = _PACK + size * ((1 / 16 if flat else 3) + 4 * copy) + cached / 3
        return Costs(cached / 32 + count * copy / 2, pack, copy, id(flat_data(dataset)))
    return Costs(0, _PACK + 2 * size, 0, key)


def _copy_of(graph: BaseData) -> float:
    values = (value for fields in fields_by_type(graph).values() for value in fields.values())
    return sum(v.nbytes for v in values if type(v) is Tensor and v.layout is torch.strided) / _BYTES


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
        self, account: Account, loader: Any, freeze: bool, device: torch.device | None
    ) -> None:
        try:
            self._costs, self._length = costs_of(loader.dataset, freeze), len(loader.dataset)
        except Exception:  # `serve` will say what is wrong with it
            self._costs, self._length = Costs(0, 0, 0, None), 0
        self._account, self._asked, self._charged, self.taken = account, False, False, 0
        uploads = device is not None and device.type != "cpu"
        self._gain = 1 + 2 * self._costs.copy * uploads  # a sample, on being served
        self._workers = 0 if loader.persistent_workers else _WORKER * loader.num_workers
        self.next_look = _PATIENCE * self._costs.look / self._gain  # when so many are taken

    def pays(self, before: Usage | None) -> bool:
        """Whether a look saves time, if this pass is as long as the loader's pass `before`."""
        expected = self._length if before is None else before.taken
        return self._costs.look <= max(expected * self._gain + self._workers, _PART)

    def waits(self) -> bool:
        """Whether a loader's first pass should show that it is long before it gets its look."""
        other, self._account.latest = self._account.latest, self
        if other is not None and other.taken:  # new loaders tend to be used alike
            return other.taken < other._length and not self.pays(other)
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
        """The same, for samples that PyG has collated."""
        self.taken += samples
        self._account.debt -= samples * (1 + self._costs.copy) * _REPAID

    def is_due(self) -> bool:
        """Whether a pass on PyG's path should try for a store now. It does ever more rarely."""
        if self.taken < self.next_look:
            return False
        self.next_look = 2 * self.taken + 1 if self.pays(None) else math.inf
        return self.pays(None)
