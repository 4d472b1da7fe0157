"""Compares graphs and batches, down to their tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from ...base.arguments import is_array
from ...kernels.torch_internals import sparse_parts
from .pyg_internals import fields_by_type, node_counts, slices_and_increments, unwrapped


def same(a: Any, b: Any, same_tensor: Callable[[Tensor, Tensor], bool]) -> bool:
    """Whether `a` and `b` agree in types, keys and their order, and by `same_tensor`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout) and all(
            map(same_tensor, dense_parts(a), dense_parts(b))
        )
    if isinstance(a, BaseData):
        return same(_contents(a), _contents(b), same_tensor)
    if isinstance(a, SparseTensor):
        return same([a.sizes(), a.coo()], [b.sizes(), b.coo()], same_tensor)
    if isinstance(a, Mapping):
        return list(a) == list(b) and all(same(a[key], b[key], same_tensor) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(same(x, y, same_tensor) for x, y in zip(a, b, strict=True))
    if is_array(a):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return bool(a == b)


def same_memory(a: Tensor, b: Tensor) -> bool:
    first, second = ((t.data_ptr(), t.stride(), t.device, t.requires_grad) for t in (a, b))
    return first == second


def _contents(graph: BaseData) -> list[object]:
    contents: list[object] = [fields_by_type(graph), list(map(node_counts, graph.stores))]
    if not isinstance(graph, Batch):
        return contents
    private = [
        sorted(d.items(), key=lambda item: str(item[0])) for d in slices_and_increments(graph)
    ]
    return [contents, graph.num_graphs, private]


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold a tensor's data."""
    if tensor.layout != torch.strided:
        return sparse_parts(tensor)
    return [unwrapped(tensor) if isinstance(tensor, EdgeIndex | Index) else tensor]
