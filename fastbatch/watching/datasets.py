"""Watches of one dataset each, for a loader that looks once in each pass."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import is_pandas
from ..kernels.cpu import HOST
from ..kernels.cpu.checks import Chosen
from ..schema.graph_support import graph_support
from . import frames
from .parts import as_array
from .watch import Watch

_TURNS = 64  # passes, in which the large tensors of an `InMemoryDataset` are compared once
_LEAST_ROWS = 4
_SMALL, _SMALL_ROW = 2**15, 64  # bytes of a tensor, and for each graph, that are not large


class Plain:
    """A dataset whose samples are nothing but what it holds. Each look covers all of `rows`."""

    def __init__(
        self, data: Any, size: int, rows: Tensor | None, is_shared: Callable[[Any], bool]
    ) -> None:
        chosen = None if rows is None else as_array(rows)
        self._data, self._watch = data, Watch(data, size, rows=chosen, is_shared=is_shared)
        self.has_copies = self._watch.has_samples or (is_pandas(data) and frames.has_others(data))

    def unchanged(self) -> bool:
        return self._watch.unchanged(self._data)

    def untouched(self, rows: Chosen) -> bool:
        return self._watch.untouched(self._data, rows)


class Attributes(Plain):
    """A dataset that reads its samples in a way of its own, as far as its attributes show."""

    def __init__(self, data: Any, rows: Tensor | None) -> None:
        # To compare all for a small part would cost more than to read that part.
        few = rows is not None and 2 * len(rows) < len(data)
        self._data, self._rows = data, as_array(rows) if few and rows is not None else None
        self._watch, self.has_copies = self._record(), True

    def after_reading(self) -> None:
        """Take on what reading has changed, such as a cache. That may change in mid-epoch too."""
        if not self.unchanged():
            self._watch, self.has_copies = self._record(), False

    def untouched(self, rows: Chosen) -> bool:
        return not self.has_copies or super().untouched(rows)

    def _record(self) -> Watch:
        return Watch(self._data, len(self._data), rows=self._rows, opened=True)


class Polars:
    """A frame or a series. An edit copies the memory that its clone shares, and so never shows."""

    has_copies = True

    def __init__(self, data: Any) -> None:
        self._data, self._then = data, data.clone()

    def unchanged(self) -> bool:
        return bool(self._data.equals(self._then))

    def untouched(self, rows: Chosen) -> bool:
        chosen = list(rows or ())
        return len(self._data) == len(self._then) and self._data[chosen].equals(self._then[chosen])


class InMemory:
    """A stock `InMemoryDataset`, whose epoch takes less time than to read its flat tensors.

    So those that are large are compared by their versions, and by other graphs in each pass. The
    same goes for PyG's cache of graphs.
    """

    has_copies = True

    def __init__(self, dataset: Any, rows: Tensor | None) -> None:
        self._support = support = graph_support()
        self._dataset, self._size = dataset, dataset.len()
        self._parts = data, *others = support.dataset_parts(dataset)
        self._rows, self._places = support.rows_of(dataset, rows), support.rows_of(dataset, None)
        self._chosen = None if self._rows is None else as_array(self._rows)
        own = torch.arange(self._size, device=HOST) if self._rows is None else self._rows
        turns = max(min(len(own) // _LEAST_ROWS, _TURNS), 1)
        self._turns, self._passes = [as_array(own[i::turns]) for i in range(turns)], 0
        cuts = support.cuts_of(dataset, max(_SMALL, _SMALL_ROW * self._size))
        self._flat = Watch(data, self._size, rows=self._chosen, cuts=cuts, beside=others)
        self._agrees = support.agrees(dataset, self._rows)
        self._record_cache()

    def unchanged(self) -> bool:
        rows, self._passes = self._turns[self._passes % len(self._turns)], self._passes + 1
        if not (self._same_parts() and self._flat.unchanged(self._parts[0], rows)):
            return False
        if self._support.cache_of(self._dataset) is self._cache and (
            self._cached is None
            or self._cached.unchanged(self._graphs, rows if self._agrees else None)
        ):
            return True
        # To have read graphs is no edit.
        if same := self._agrees and self._support.agrees(self._dataset, self._rows):
            self._record_cache()
        return same

    def untouched(self, rows: Chosen) -> bool:
        rows = rows if self._places is None else as_array(self._places[list(rows or ())])
        return self._flat.untouched(self._parts[0], rows)

    def _same_parts(self) -> bool:
        return all(map(operator.is_, self._support.dataset_parts(self._dataset), self._parts))

    def _record_cache(self) -> None:
        self._cache = self._support.cache_of(self._dataset)
        self._graphs = graphs = self._support.graphs_of(self._dataset)
        agrees = self._agrees  # and so holds only views of the flat tensors
        self._cached = None
        if graphs is not None:
            self._cached = Watch(graphs, len(graphs), rows=self._chosen, is_shared=lambda _: agrees)
