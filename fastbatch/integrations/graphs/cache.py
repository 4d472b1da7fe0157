"""Whether an `InMemoryDataset`'s cached graphs are still what its flat tensors hold.

`dataset[i]` caches a graph of views into the flat tensors. If one of those is replaced later, or a
cached graph is edited, PyG goes on serving the cache, and so must we.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.data.separate import separate

from ...schema.graph_support import Cuts, Fields
from . import compare, rules
from .pyg_internals import (
    Cache,
    cache_of,
    fields_by_type,
    fields_of_data,
    flat_data,
    node_counts,
    storage_of,
)

# Graphs are compared a block at a time, so that each is fetched from memory only once.
_BLOCK = 128
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_Check = Callable[[Sequence[Any], list[int]], bool]  # of cached graphs or values, and their rows


class Deferred(MutableSequence[BaseData]):
    """Stands in for the cache that PyG's own loader would have filled.

    The graphs that a store has served are cut when somebody first asks for them, from the flat
    tensors as they were. `dataset[i]` and copies of the dataset thus behave as without `register`.
    """

    def __init__(self, graphs: Cache, dataset: InMemoryDataset) -> None:
        self.graphs = graphs
        self.restart(dataset)

    def restart(self, dataset: InMemoryDataset) -> None:
        self.served = torch.zeros(len(self.graphs), dtype=torch.bool, device="cpu")
        data = copy.copy(flat_data(dataset))
        for store in data.stores:
            vars(store).update(_shell(vars(store)))
        self.source = data, _shell(dataset.slices)

    def is_current(self, dataset: InMemoryDataset) -> bool:
        """Whether none of the dataset's flat tensors has been replaced."""
        return compare.same(self.source, (flat_data(dataset), dataset.slices), compare.same_memory)

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, at: int | slice) -> BaseData:
        if isinstance(at, slice):
            return [self[i] for i in range(len(self))[at]]
        if self.graphs[at] is None and self.served[at]:
            data, slices = self.source
            with torch.inference_mode(False):
                self.graphs[at] = separate(
                    type(data), data, at % len(self), slices, decrement=False
                )
        return self.graphs[at]

    def __setitem__(self, at: Any, graph: BaseData) -> None:
        self.graphs[at], self.served[at] = graph, False

    def __delitem__(self, at: int | slice) -> None:
        self._fill()
        del self.graphs[at]
        self.served = self.served.new_zeros(len(self))

    def insert(self, index: int, value: BaseData) -> None:
        self._fill()
        self.graphs.insert(index, value)
        self.served = self.served.new_zeros(len(self))

    def __reduce__(self) -> tuple[type, tuple[Cache]]:
        return list, (self[:],)

    def _fill(self) -> None:
        self.graphs[:] = self[:]


def _shell(value: object) -> Any:
    """The same contents, in containers of their own."""
    if type(value) is dict:
        return {key: _shell(item) for key, item in value.items()}
    return list(value) if type(value) is list else value


def graphs_of(dataset: InMemoryDataset) -> Cache | None:
    """The dataset's cache, less deferred graphs that the flat tensors would give again."""
    cache = cache_of(dataset)
    if isinstance(cache, Deferred):
        return cache.graphs if cache.is_current(dataset) else cache[:]
    return cache


def agrees(dataset: InMemoryDataset, rows: Tensor | None) -> bool:
    """Whether no cached graph among `rows`, or all, differs from the flat tensors."""
    cache = graphs_of(dataset)
    if cache is None:
        return True
    if len(cache) != dataset.len():
        return False
    wanted = range(len(cache)) if rows is None else rows.tolist()
    return next(differing(cache, flat_data(dataset), dataset.slices, wanted), None) is None


def cuts_of(dataset: InMemoryDataset, least_bytes: int = 0) -> Cuts:
    """Where `get` cuts the flat tensors of at least this size into graphs."""
    data, slices, cuts = flat_data(dataset), dataset.slices or {}, {}
    for store, (kind, fields) in zip(data.stores, fields_by_type(data).items(), strict=True):
        for key, offsets in (slices if kind is None else slices.get(kind, {})).items():
            value = fields.get(key)
            if not (type(value) is type(offsets) is Tensor and value.layout is torch.strided):
                continue
            if value.dim() and value.nbytes >= least_bytes and len(offsets) == dataset.len() + 1:
                dim = (data.__cat_dim__(key, value, store) or 0) % value.dim()
                if (
                    offsets[0] == 0
                    and offsets[-1] == value.shape[dim]
                    and offsets.diff().min() >= 0
                ):
                    cuts[id(value)] = dim, offsets
    return cuts


def differing(cache: Cache, data: BaseData, slices: Fields, rows: Iterable[int]) -> Iterator[int]:
    """Yield the rows whose cached graph is not what `get` would now cut from `data`."""
    cached = [i for i in rows if cache[i] is not None]
    all_agree = _quick_check(data, slices) if cached else None
    for start in range(0, len(cached), _BLOCK):
        block = cached[start : start + _BLOCK]
        if all_agree is None or not all_agree([cache[i] for i in block], block):
            for i in block:
                fresh = separate(type(data), data, i, slices, decrement=False)
                if not compare.same(cache[i], fresh, compare.same_memory):
                    yield i


def _quick_check(data: BaseData, slices: Fields) -> _Check | None:
    """A check of many graphs at once, for plain `Data` of tensors and objects."""
    if not rules.is_plain(type(data)):
        return None
    checks, storage = {}, storage_of(data)
    for key in (key for key in slices if key in storage):
        value = storage[key]
        if type(slices[key]) is not Tensor or type(value) not in (Tensor, list):
            return None
        if type(value) is Tensor and (value.layout != torch.strided or not value.dim()):
            return None
        views = type(value) is Tensor
        checks[key] = (
            _views_of(value, rules.cat_dim(key), slices[key]) if views else _items_of(value)
        )
    if (num_nodes := node_counts(storage)) is not None:
        checks["num_nodes"] = _items_of(num_nodes)
    keys = list(checks)

    def check(graphs: Sequence[Data], rows: list[int]) -> bool:
        if set(map(type, graphs)) != {Data}:
            return False
        mappings = list(map(fields_of_data, graphs))
        return all(map(keys.__eq__, map(list, mappings))) and all(
            check([mapping[key] for mapping in mappings], rows) for key, check in checks.items()
        )

    return check


def _items_of(values: Sequence[object]) -> _Check:
    return lambda found, rows: all(map(operator.is_, found, map(values.__getitem__, rows)))


def _views_of(base: Tensor, dim: int, slices: Tensor) -> _Check:
    dim, sizes = dim % base.dim(), slices.diff()
    addresses = slices[:-1] * (base.stride(dim) * base.element_size()) + base.data_ptr()
    # An empty tensor's address reads as 0.
    starts, lengths = (addresses * (sizes * base.numel() > 0)).tolist(), sizes.tolist()
    before, after = tuple(base.shape[:dim]), tuple(base.shape[dim + 1 :])
    shapes = {length: (*before, length, *after) for length in set(lengths)}
    dtype, strides = {base.dtype}, {base.stride()}
    differentiable = base.is_floating_point() or base.is_complex()

    def check(found: Sequence[Tensor], rows: list[int]) -> bool:
        return (
            set(map(type, found)) == {Tensor}
            and list(map(Tensor.data_ptr, found)) == [starts[i] for i in rows]
            and all(map(operator.eq, map(_SHAPE, found), [shapes[lengths[i]] for i in rows]))
            and set(map(_DTYPE, found)) == dtype
            and not (differentiable and any(map(_REQUIRES_GRAD, found)))
            and set(map(Tensor.stride, found)) == strides
        )

    return check
