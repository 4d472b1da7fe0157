"""Notices edits to graphs, for much less than it costs to read them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from ..graphs import compare
from ..graphs.pyg_internals import fields_of_data, node_counts, storage_of
from ..serving.watch import Watch


class GraphWatch(Watch):
    """It does not keep a graph alive that is one of its roots."""

    def __init__(
        self,
        roots: Iterable[object],
        cuts: Mapping[int, tuple[int, Tensor]] | None = None,
        views: Iterable[object] = (),
    ) -> None:
        # For each way to reach a graph's state: the graphs, and what it gave.
        self._states_of: dict[Any, tuple[list[Any], list[Any]]] = {
            fields_of_data: ([], []),
            vars: ([], []),
        }
        super().__init__(roots, cuts, views)

    def unchanged(self, rows: Tensor | None = None) -> bool:
        return self._same_graphs() and super().unchanged(rows)

    def _same_graphs(self) -> bool:
        """Whether no graph has been given another's state, as by `__dict__.update`."""
        try:
            return all(
                all(map(operator.is_, map(state_of, map(weakref.ref.__call__, graphs)), states))
                for state_of, (graphs, states) in self._states_of.items()
            )
        except (AttributeError, TypeError):  # one has been freed
            return False

    def _state(self, graph: object, state_of: Any) -> Any:
        graphs, states = self._states_of[state_of]
        graphs.append(weakref.ref(graph))
        states.append(state_of(graph))
        return states[-1]

    def _opened(self, item: Any) -> list[object] | None:
        if type(item) is Data:  # its other state is not collated
            counted = node_counts(storage := storage_of(item)) is not None
            return [self._state(item, fields_of_data), *[vars(storage)] * counted]
        if isinstance(item, BaseData):
            return [self._state(item, vars)]
        return [vars(item)] if isinstance(item, BaseStorage) else super()._opened(item)

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        return compare.dense_parts(tensor)
