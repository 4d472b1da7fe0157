"""Keeps the stores of lists of graphs, which cannot be weakly referenced, from loader to loader.

A list's record holds neither the list nor its graphs, and ends when any of these graphs is freed.
The graphs may outlive their list, so only the last few lists keep their stores without a loader.
"""

from __future__ import annotations

import collections
import copy
import weakref
from collections.abc import Callable, Sequence

from torch_geometric.data import Data
from torch_geometric.data.data import BaseData

from ...kernels.cpu.checks import Chosen
from ...sources.watching.watch import Watch
from ..graphs.pyg_internals import parent_of, storage_of
from ..serving.rules import KEPT_STORES

_KEPT_LISTS = 4


class _ListWatch(Watch):
    def __init__(self, graphs: Sequence[BaseData]) -> None:
        super().__init__(graphs, len(graphs))
        key, this = id(graphs), weakref.ref(self)

        def end(graph: object) -> None:
            if (watch := this()) is not None and _watches.get(key) is watch:
                _watches.pop(key, None)
                _stores.pop(key, None)

        self._references = [weakref.ref(graph, end) for graph in graphs]


# Both by the list's id. Another list that gets the same id has to have the same graphs too.
_watches: weakref.WeakValueDictionary[int, _ListWatch] = weakref.WeakValueDictionary()
_stores: dict[int, collections.deque[object]] = {}


def current(
    graphs: Sequence[BaseData], rows: Chosen, before_packing: Callable[[], None]
) -> tuple[Watch, collections.deque[object]]:
    """Return a watch that is the same for as long as the graphs are, and where to keep stores."""
    key = id(graphs)
    watch, stores = _watches.get(key), _stores.pop(key, None)
    if watch is None or not watch.unchanged(graphs, rows):
        _watches.pop(key, None)
        before_packing()
        watch, stores = _ListWatch(graphs), None
        _watches[key] = watch
    _stores[key] = stores = collections.deque(maxlen=KEPT_STORES) if stores is None else stores
    for old in list(_stores)[:-_KEPT_LISTS]:
        _stores.pop(old, None)
    return watch, stores


def readable(graphs: Sequence[BaseData]) -> list[BaseData]:
    """A graph that took a freed one's `__dict__` cannot count its nodes, but its copy can."""
    return [
        copy.copy(g) if type(g) is Data and parent_of(storage_of(g)) is None else g for g in graphs
    ]


def forget() -> None:
    _watches.clear()
    _stores.clear()
