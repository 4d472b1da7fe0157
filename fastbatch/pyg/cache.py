"""Whether an `InMemoryDataset`'s cached graphs are still what its flat tensors hold.

`dataset[i]` caches a graph of views into the flat tensors. If one of those is replaced later, or a
cached graph is edited, PyG goes on serving the cache, and so must we.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch_geometric.data import Data

from . import rules

# Graphs are compared a block at a time, so that each is fetched from memory only once.
_BLOCK = 128
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")
_Check = Callable[[Sequence[Any], list[int]], bool]  # of a key's cached values, and their rows


def agrees(dataset: Any, values: dict[str, Any], rows: Tensor | None) -> bool:
    """Compare the cached graphs among `rows`, or all, with the dataset's flat `values`."""
    cache = getattr(dataset, "_data_list", None)
    if cache is None:
        return True
    if len(cache) != dataset.len():
        return False
    wanted = range(len(cache)) if rows is None else rows.tolist()
    cached = [i for i in wanted if cache[i] is not None]
    checks = {
        key: _views_of(value, rules.cat_dim(key), dataset.slices[key])
        if isinstance(value, Tensor)
        else _items_of(value)
        for key, value in values.items()
    }
    if (num_nodes := vars(dataset._data._store).get("_num_nodes")) is not None:
        checks["num_nodes"] = _items_of(num_nodes)
    keys = list(checks)
    for start in range(0, len(cached), _BLOCK):
        block = cached[start : start + _BLOCK]
        graphs = [cache[i] for i in block]
        if set(map(type, graphs)) != {Data}:
            return False
        mappings = [graph._store._mapping for graph in graphs]
        if not all(map(keys.__eq__, map(list, mappings))):
            return False
        for key, check in checks.items():
            if not check([mapping[key] for mapping in mappings], block):
                return False
    return True


def _items_of(values: list[Any]) -> _Check:
    return lambda found, rows: all(map(operator.is_, found, map(values.__getitem__, rows)))


def _views_of(base: Tensor, dim: int, slices: Tensor) -> _Check:
    dim, sizes = dim % base.dim(), slices.diff()
    addresses = slices[:-1] * (base.stride(dim) * base.element_size()) + base.data_ptr()
    # An empty tensor's address reads as 0.
    starts, lengths = (addresses * (sizes * base.numel() > 0)).tolist(), sizes.tolist()
    before, after = tuple(base.shape[:dim]), tuple(base.shape[dim + 1 :])
    shapes = {length: (*before, length, *after) for length in set(lengths)}
    dtype, strides = {base.dtype}, {base.stride()}

    def check(found: Sequence[Any], rows: list[int]) -> bool:
        return (
            set(map(type, found)) == {Tensor}
            and list(map(Tensor.data_ptr, found)) == [starts[i] for i in rows]
            and all(map(operator.eq, map(_SHAPE, found), [shapes[lengths[i]] for i in rows]))
            and set(map(_DTYPE, found)) == dtype
            and set(map(Tensor.stride, found)) == strides
        )

    return check
