"""Notices that a dataset has changed since it was packed, at a cost that does not grow with it."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..base.addresses import locate
from ..base.arguments import is_array, is_pandas, is_stock
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix
from ..kernels import cuda
from ..kernels.cpu.watch import contents, same_contents
from ..kernels.torch_internals import version_of
from ..packing import own_transforms, reading
from ..packing.fingerprint import fingerprint
from ..packing.graph_dicts import Graphs
from ..packing.tables_internals import arrays_in
from ..packing.wrappers import Convert, Ragged
from ..schema.containers import is_record, items_of
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.objects import ATOMS, MAX_DEPTH, spread
from ..store import Store, engine_of

_PROBES = 4  # samples
_SMALL = 32  # items; of a longer container, only the probes are looked at


class Changes:
    """A record of a dataset. What it can see through takes microseconds to compare.

    That is containers, by what they hold, and tensors, by their versions. Of a dataset that reads
    its samples in a way of its own, a few are read again. Memory that the store shares is left out,
    since its edits show. With `frozen`, only lengths are compared.
    """

    def __init__(self, data: object, store: Store, frozen: bool) -> None:
        self._frozen, self._seen = frozen, set[int]()
        self._shared = {
            locate(c.data) for c in engine_of(store).source.table.columns if c.data.numel()
        }
        self._containers: list[object] = []
        self._tensors: list[Tensor] = []
        self._held: list[object] = []  # so that their ids stay their own
        self._looks: list[tuple[Callable[[], object], object]] = []
        self._dataset(data, 0)
        self._contents = contents(self._containers)
        self._versions = list(map(version_of, self._tensors))

    def found(self) -> bool:
        if self._tensors and list(map(version_of, self._tensors)) != self._versions:
            return True
        if not same_contents(self._containers, self._contents):
            return True
        try:
            for look, then in self._looks:
                if look() != then:
                    return True
        except Exception:  # a closed file, say. The store is what is left of it.
            self._looks.clear()
        return False

    def _look(self, function: Callable[..., object], *arguments: object) -> None:
        look = functools.partial(function, *arguments)
        try:
            self._looks.append((look, look()))
        except Exception:
            return

    def _is_shared(self, tensor: Tensor) -> bool:
        try:
            return locate(tensor) in self._shared
        except RuntimeError:  # it has no memory of its own, like a sparse tensor or an EdgeIndex
            return False

    def _is_copied(self, array: Any) -> bool:
        return bool(array.ndim) and (torch.device("cpu"), array.ctypes.data) not in self._shared

    def _dataset(self, data: object, depth: int) -> None:
        if isinstance(data, Store | range) or is_of(
            data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"
        ):
            return
        if is_record(data):
            data = items_of(data)
        if isinstance(data, tuple | Mapping) and not (len(data) > _SMALL and not _is_table(data)):
            columns = [data[k] for k in data.keys()] if isinstance(data, Mapping) else data  # noqa: SIM118
            self._containers += [data] if isinstance(data, dict) and not self._frozen else []
            for column in columns:
                self._dataset(column, depth + 1)
            return
        if not self._frozen and _is_plain(data):
            return self._value(data, depth)  # which covers its length, for less than `len` costs
        if reading.is_map_style(data) or isinstance(data, Ragged | Convert):
            self._look(len, data)
        if not self._frozen:
            self._look(_read, data)

    def _value(self, value: Any, depth: int) -> None:
        if type(value) in ATOMS or id(value) in self._seen or depth > 4 * MAX_DEPTH:
            return
        self._seen.add(id(value))
        self._held.append(value)
        inner: Any = ()
        if isinstance(value, Tensor):
            if not value.is_inference() and not self._is_shared(value):
                self._tensors.append(value)
        elif is_of(value, "pandas", "DataFrame"):
            self._look(_ids, value, arrays_in)
            self._held.append(arrays := arrays_in(value))
            for array in filter(self._is_copied, filter(is_array, arrays)):
                self._look(_cells, array, spread(len(value), _PROBES))
        elif is_of(value, "polars", "DataFrame") or (
            is_of(value, "polars", "Series") and value.dtype.is_numeric()
        ):
            self._look(_rows, value)
        elif is_of(value, "polars", "Series"):
            self._look(_read, value)
        elif is_sparse_matrix(value):
            inner = [vars(value)]
        elif is_array(value) or is_pandas(value):
            held = value.values if is_pandas(value) else value
            if not is_array(held) or self._is_copied(held):
                self._look(_read, value)
        elif isinstance(value, list | tuple) and len(value) > _SMALL:
            picked = operator.itemgetter(*spread(len(value), _PROBES))
            self._look(_ids, value, picked)
            self._held.append(inner := picked(value))
        elif isinstance(value, list | tuple | dict) and len(value) <= _SMALL:
            self._containers.append(value)
            inner = value.values() if isinstance(value, dict) else value
        elif is_graph(value):
            inner = graph_support().fields_by_type(value).values()
        elif is_in_memory(value):
            parts = graph_support().dataset_parts
            self._look(_ids, value, parts)
            self._held.append(held := parts(value))
            inner = held[0], held[-1]  # its flat tensors, and its indices
        elif isinstance(value, Subset | ConcatDataset | TensorDataset | Ragged | Convert | Graphs):
            inner = [vars(value)]
        for item in inner:
            self._value(item, depth + 1)


def _is_table(data: Any) -> bool:
    """Whether it is columns, though it has more than a few items."""
    return isinstance(data, Mapping) and isinstance(next(iter(data.keys())), str)


def _is_plain(data: Any) -> bool:
    """Whether its samples are nothing but what it holds."""
    if is_stock(data, Subset):
        return _is_plain(data.dataset)
    if is_stock(data, ConcatDataset):
        return len(data.datasets) <= _SMALL and all(map(_is_plain, data.datasets))
    if isinstance(data, Convert | Graphs):
        return _is_plain(data.column if isinstance(data, Convert) else data.samples)
    if is_in_memory(data):
        return graph_support().reads_as_stock(data)
    stock = is_stock(data, list) or is_stock(data, TensorDataset)
    table = is_series(data) or is_frame(data) or is_sparse_matrix(data)
    return stock or table or isinstance(data, Tensor | tuple | Ragged) or is_array(data)


def _ids(value: object, picked: Callable[[object], Any]) -> object:
    size = len(value) if isinstance(value, list) else None
    try:
        return size, *map(id, picked(value))
    except IndexError:
        return size


def _cells(array: Any, probes: list[int]) -> bytes:
    """Of a pandas block, which has its rows last."""
    return array.take(probes, -1).tobytes()


def _rows(frame: Any) -> object:
    """Of polars. As bytes, NaN equals itself."""
    read = frame.row if hasattr(frame, "row") else frame.item
    return len(frame), pickle.dumps(list(map(read, spread(len(frame), _PROBES))))


def _read(data: Any) -> object:
    if is_pandas(data):
        return len(data), repr([data.array[i] for i in spread(len(data), _PROBES)])
    data = reading.by_position("The dataset", data.column if isinstance(data, Convert) else data)
    data = data if own_transforms.unknown_of(data) is None else own_transforms.deferred(data)
    states = [(generator, generator.get_state()) for generator in cuda.generators()]
    samples = reading.fetch("the dataset", data, spread(len(data), _PROBES))
    for generator, state in states:  # which a dataset that seeds torch for itself leaves seeded
        generator.set_state(state)
    return [fingerprint(sample) for sample in samples]
