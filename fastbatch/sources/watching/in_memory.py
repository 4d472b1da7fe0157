"""The watch of a stock `InMemoryDataset`, whose epoch takes less time than to read its tensors."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from ...kernels import mapped
from ...kernels.cpu.checks import Aspect, Chosen
from ...schema.graph_support import graph_support
from ...schema.objects import spread
from . import memory
from .parts import as_array
from .record import Record
from .watch import Watch

_PROBES = 4  # graphs
_SMALL, _SMALL_ROW = 2**15, 64  # bytes of a tensor, and for each graph, that are not large


class InMemory:
    """Each look is one call to C++, for all objects, all versions, and the bytes of a few graphs.

    Tensors that are small, such as labels, are compared whole. Only if something differs is all
    compared, since reading a graph changes PyG's cache, and is no edit.
    """

    has_copies = True

    def __init__(self, dataset: Any, rows: Tensor | None) -> None:
        self._support = support = graph_support()
        self._dataset, size = dataset, dataset.len()
        self._parts = data, *others = support.dataset_parts(dataset)
        self._rows, self._places = support.rows_of(dataset, rows), support.rows_of(dataset, None)
        chosen = None if self._rows is None else as_array(self._rows)
        own = range(size) if chosen is None else chosen
        self._probes = [own[i] for i in spread(len(own), _PROBES)]
        self._cuts = support.cuts_of(dataset, max(_SMALL, _SMALL_ROW * size))
        self._flat = Watch(data, size, rows=chosen, cuts=self._cuts, beside=others)
        self._edited: Watch | None = None  # the cached graphs, if they are not mere views
        if not support.agrees(dataset, self._rows):
            graphs = support.graphs_of(dataset) or ()
            self._edited = Watch(graphs, len(graphs), rows=chosen)
        self._record()

    def unchanged(self) -> bool:
        if self._quick is not None and self._quick.unchanged():
            return True
        support, dataset = self._support, self._dataset
        same = all(map(operator.is_, support.dataset_parts(dataset), self._parts))
        if not (same and self._flat.unchanged(self._parts[0])):
            return False
        if self._edited is not None:
            return self._edited.unchanged(support.graphs_of(dataset))
        if same := support.agrees(dataset, self._rows):
            self._record()
        return same

    def untouched(self, rows: Chosen) -> bool:
        rows = rows if self._places is None else as_array(self._places[list(rows or ())])
        return self._flat.untouched(self._parts[0], rows)

    def _record(self) -> None:
        """Make the quick record, unless there is something that it cannot cover."""
        names, self._quick = self._support.dataset_names, None
        if self._edited is not None or not vars(self._dataset).keys() >= set(names):
            return
        dense: list[Any] = []
        record = Record(dense.append)
        record.walk([record.attribute(self._dataset, name) for name in names][:-1])
        flat = list(dense)
        if (graphs := self._support.graphs_of(self._dataset)) is not None:
            record.open(graphs)
            record.walk([graphs[row] for row in self._probes[:1]])  # it has only views
        on_host = all(isinstance(data, Tensor) and data.is_cpu for data in flat)
        if on_host and not mapped.checks_of(flat):
            for tensor in flat:
                record.version(tensor)
                for part in self._parts_of(tensor):
                    record.checks.add(Aspect.BYTES, *memory.range_of(part))
            record.end_group()
            record.finish()
            self._quick = record

    def _parts_of(self, tensor: Tensor) -> list[Tensor]:
        if id(tensor) not in self._cuts:
            return [tensor]
        dim, offsets = self._cuts[id(tensor)]
        bounds = (offsets[row : row + 2].tolist() for row in self._probes)
        parts = [tensor.narrow(dim, start, end - start) for start, end in bounds if end > start]
        return [row for part in parts for row in part] if dim else parts
