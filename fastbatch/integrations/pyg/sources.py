"""Where a loader's graphs come from, and whether they have changed since the last look.

Each collection of graphs has *version stamps*: objects that stay the same for as long as its
contents do. Nothing here keeps a dataset object alive.
"""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric.data import Dataset, InMemoryDataset

from ...base.arguments import as_indices, is_stock
from ...kernels.cpu.checks import Chosen
from ...schema.graph_support import is_graph
from ...sources.reading import is_map_style
from ...sources.watching.watch import Watch
from ..graphs import cache, datasets, pyg_internals
from ..graphs.pyg_internals import cache_of, flat_data, set_cache
from ..serving import sources
from ..serving.rules import KEPT_STORES, Look, NotServedError, Source, attached
from . import lists


def source_of(dataset: Any, rows: Tensor | None, look: Look) -> Source:
    """Describe these rows, or all, of a dataset that has no wrapper, or raise `NotServedError`."""
    kind = type(dataset).__name__
    if (is_stock(dataset, list) or type(dataset) is tuple) and dataset and is_graph(dataset[0]):
        watch, kept = lists.current(dataset, look.probes(len(dataset), rows), look.before_packing)
        whole = functools.partial(lists.readable, dataset)
        untouched = functools.partial(watch.untouched, dataset)
        return Source((watch,), whole, len(dataset), rows, False, watch.nbytes, kept, untouched)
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
    return sources.unknown(dataset, rows, look, "PyG", reason)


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

    def current(self, dataset: InMemoryDataset, probes: Chosen, look: Look) -> Watch:
        data, slices, watch = flat_data(dataset), dataset.slices, self.watch
        if watch is None or slices is not self._slices or not watch.unchanged(data, probes):
            self.stores.clear()
            self.watch = watch = None
            look.before_packing()
            watch = Watch(data, dataset.len(), cuts=cache.cuts_of(dataset), beside=[slices])
            self.watch, self._slices = watch, slices
        return watch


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

    def version(self, dataset: InMemoryDataset, flat: Watch, probes: Chosen, look: Look) -> object:
        """None, unless some cached graph differs from the flat tensors."""
        deferred, graphs = self.deferred, self.deferred.graphs
        everywhere = range(len(graphs))
        if flat is not self._flat:
            self._flat, self._watch = flat, None
            if not deferred.is_current(dataset):
                if deferred.served.any():  # PyG would go on serving the replaced tensors
                    edited = set(cache.differing(graphs, *deferred.source, everywhere))
                    graphs[:] = [graphs[i] if i in edited else None for i in everywhere]
                deferred.restart(dataset)
        if self._watch is None or not self._watch.unchanged(graphs, probes):
            self._watch = None
            self._filled = [i for i in everywhere if graphs[i] is not None]
            if self._filled:
                look.before_packing()
            self._odd = list(
                cache.differing(graphs, flat_data(dataset), dataset.slices, everywhere)
            )
            self._watch = Watch(graphs, len(graphs), is_shared=lambda _: not self._odd)
        return self._watch if self._odd else None

    def check(self) -> Callable[[Chosen], bool]:
        """Return the check of a batch's cached graphs."""
        assert self._watch is not None
        return functools.partial(self._watch.untouched, self.deferred.graphs)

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
    probes = look.probes(dataset.len(), rows)
    flat, state.cache = state.current(dataset, probes, look), record or state.cache
    cached = None if record is None else record.version(dataset, flat, probes, look)
    steps = None if transform is None or frozen else sources.watch_of(transform, look)
    applied: object = None if steps is None else (steps, sources.autocast())
    if transform is not None and frozen:
        applied = sources.frozen(transform)[0]

    def whole() -> InMemoryDataset:
        base = pyg_internals.unsliced(dataset, transform)
        set_cache(base, None if record is None or cached is None else record.deferred.graphs)
        return base

    parts, in_cache = (
        pyg_internals.dataset_parts(dataset),
        None if record is None else record.check(),
    )

    def untouched(chosen: Chosen) -> bool:
        return (
            all(map(operator.is_, pyg_internals.dataset_parts(dataset), parts))
            and flat.untouched(parts[0], chosen)
            and (in_cache is None or in_cache(chosen))
            and (steps is None or steps.untouched(transform, None))
        )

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
