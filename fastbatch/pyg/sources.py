"""Where a loader's graphs come from, and whether they have changed since the last look.

Each collection of graphs has *version stamps*: objects that stay the same for as long as its
contents do. Nothing here keeps a dataset object alive.
"""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from typing import Any

from torch import Tensor
from torch_geometric.data import Dataset, InMemoryDataset

from ..base.arguments import as_indices, is_stock
from ..graphs import cache, datasets, pyg_internals, rules
from ..graphs.pyg_internals import cache_of, flat_data, set_cache
from ..kernels.cpu.watch import contents, same_contents
from ..packing.reading import is_map_style
from ..schema.graph_support import is_graph
from ..serving import sources
from ..serving.rules import Look, NotServedError, Source, attached
from ..serving.watch import KEPT_STORES, Watch
from . import lists
from .watch import GraphWatch

HIDDEN_EDIT = (
    "An attribute of the dataset's _data was replaced after an epoch. fastbatch serves the new "
    "values, where PyG alone would go on serving the old ones from its cache."
)


def source_of(dataset: Any, rows: Tensor | None, look: Look) -> Source:
    """Describe these rows, or all, of a dataset that has no wrapper, or raise `NotServedError`."""
    kind = type(dataset).__name__
    if (is_stock(dataset, list) or type(dataset) is tuple) and dataset and is_graph(dataset[0]):
        watch, kept = lists.current(dataset, look.before_packing)
        whole = functools.partial(lists.readable, dataset)
        return Source((watch,), whole, len(dataset), rows, False, watch.nbytes, kept)
    if datasets.reads_as_stock(dataset):
        return _in_memory(dataset, rows, sources.freezes_transform(dataset, look, "PyG"), look)
    if not is_map_style(dataset):
        raise NotServedError(f"{kind} is not a map-style dataset. Pass a list of its graphs.")
    if isinstance(dataset, InMemoryDataset):
        reason = f"{kind} reads its graphs in a way of its own."
    elif isinstance(dataset, list | tuple):
        reason = f"The {kind} does not hold graphs."
    else:
        where = "may keep its graphs on disk" if isinstance(dataset, Dataset) else "is not known"
        reason = f"The dataset type {kind} {where}."
    return sources.unknown(dataset, rows, look, GraphWatch, "PyG", reason)


def forget() -> None:
    """Drop every record, and the stores that they keep."""
    sources.forget()
    _caches.clear()
    lists.forget()


_caches: weakref.WeakValueDictionary[int, _Cache] = weakref.WeakValueDictionary()


class _Flat:
    """The flat tensors that an `InMemoryDataset` shares with its slices."""

    def __init__(self) -> None:
        self.stores: collections.deque[object] = collections.deque(maxlen=KEPT_STORES)
        self.watch: Watch | None = None
        self.cache: _Cache | None = None  # the latest, which thus outlives a short-lived slice
        self._slices: object = None

    def current(self, dataset: InMemoryDataset, rows: Tensor | None, look: Look) -> Watch:
        data, slices, rows = flat_data(dataset), dataset.slices, None if look.thorough else rows
        if self.watch is None or slices is not self._slices or not self.watch.unchanged(rows):
            self.stores.clear()
            self.watch = None
            look.before_packing()
            self.watch, self._slices = GraphWatch([data, slices], _cuts(dataset)), slices
        return self.watch


def _cuts(dataset: InMemoryDataset) -> dict[int, tuple[int, Tensor]]:
    """Where plain `Data`'s flat tensors are cut into samples. See `Watch`."""
    data, shape = flat_data(dataset), (dataset.len() + 1,)
    if not dataset.slices or not rules.is_plain(type(data)):
        return {}
    return {
        id(data[key]): (rules.cat_dim(key), offsets)
        for key, offsets in dataset.slices.items()
        if key in data and type(offsets) is Tensor and offsets.shape == shape
    }


class _Cache:
    """PyG's cache of a dataset's graphs, which some of its slices share."""

    def __init__(self, deferred: cache.Deferred) -> None:
        self.deferred = deferred
        self._flat: Watch | None = None
        self._watch: Watch | None = None
        self._odd: list[int] = []
        self._filled: list[int] = []

    @staticmethod
    def of(dataset: InMemoryDataset) -> _Cache | None:
        found = cache_of(dataset)
        if found is None or dataset.len() < 2:
            return None
        deferred = found if isinstance(found, cache.Deferred) else None
        graphs = found if deferred is None else deferred.graphs
        if (record := _caches.get(id(graphs))) is None:
            record = _Cache(cache.Deferred(graphs, dataset) if deferred is None else deferred)
        attached(dataset, _Reader).cache = _caches[id(graphs)] = record
        return record

    def version(self, dataset: InMemoryDataset, flat: Watch, look: Look) -> Watch | None:
        """None, unless some cached graph differs from the flat tensors."""
        deferred, graphs = self.deferred, self.deferred.graphs
        everywhere = range(len(graphs))
        if flat is not self._flat:
            self._flat, self._watch = flat, None
            if not deferred.is_current(dataset):
                if deferred.served.any():
                    look.warn(HIDDEN_EDIT)
                    edited = set(cache.differing(graphs, *deferred.source, everywhere))
                    graphs[:] = [graphs[i] if i in edited else None for i in everywhere]
                deferred.restart(dataset)
        if self._watch is None or not self._watch.unchanged():
            self._watch = None
            self._filled = [i for i in everywhere if graphs[i] is not None]
            if self._filled:
                look.before_packing()
            self._odd = list(
                cache.differing(graphs, flat_data(dataset), dataset.slices, everywhere)
            )
            self._watch = GraphWatch([graphs[i] for i in self._odd], views=[graphs])
        return self._watch if self._odd else None

    def covers(self, rows: Tensor | None) -> bool:
        """Whether serving these rows, or all, would add nothing to the cache."""
        served = self.deferred.served
        if not (own := served if rows is None else served[rows]).all() and own.any():
            served = served.index_fill(0, as_indices(self._filled), True)  # PyG has read those
        return bool((served if rows is None else served[rows]).all())


class _Reader:
    """Holds the `_Cache` of one dataset object."""

    cache: _Cache | None = None


def _in_memory(dataset: InMemoryDataset, rows: Tensor | None, frozen: bool, look: Look) -> Source:
    rows, transform = datasets.rows_of(dataset, rows), dataset.transform
    state, record = attached(flat_data(dataset), _Flat), _Cache.of(dataset)
    flat, state.cache = state.current(dataset, rows, look), record or state.cache
    cached = None if record is None else record.version(dataset, flat, look)
    applied = None
    if transform is not None:
        applied = (
            sources.frozen(transform)[0]
            if frozen
            else (sources.watch_of(transform, GraphWatch), sources.autocast())
        )

    def whole() -> InMemoryDataset:
        base = pyg_internals.unsliced(dataset, transform)
        set_cache(base, None if record is None or cached is None else record.deferred.graphs)
        return base

    mappings = list(pyg_internals.fields_by_type(flat_data(dataset)).values())
    parts = pyg_internals.dataset_parts(dataset)
    then = contents(mappings)

    def untouched() -> bool:
        same_parts = all(map(operator.is_, pyg_internals.dataset_parts(dataset), parts))
        return same_parts and same_contents(mappings, then) and flat.unwritten()

    noted = dataset.len() < 2 or (record is not None and record.covers(rows))
    note = None if noted else functools.partial(_note_served, dataset)
    versions, size = (flat, cached, applied), dataset.len()
    return Source(versions, whole, size, rows, frozen, flat.nbytes, state.stores, untouched, note)


def _note_served(dataset: InMemoryDataset, rows: Tensor) -> None:
    """Leave the cache as if `get` had read these rows."""
    if cache_of(dataset) is None:
        set_cache(dataset, [None] * dataset.len())
    if (record := _Cache.of(dataset)) is not None:
        set_cache(dataset, record.deferred)
        record.deferred.served[rows] = True
