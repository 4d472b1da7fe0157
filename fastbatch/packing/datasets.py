"""Walks a dataset given as columns, down to its tensors and its lists of samples."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..arguments import as_indices, is_array
from ..kernels import reference
from .builder import Builder
from .objects import deeper
from .recipe import Node
from .samples import add_samples, is_graph
from .tensors import from_array, plain


def add_dataset(
    builder: Builder,
    data: Any,
    name: str = "data",
    rows: Tensor | None = None,
    depth: int = 0,
    in_tuple: bool = False,
) -> Node:
    """Add these `rows` of `data`, or all. `in_tuple` says that its samples are items of tuples."""
    if _is_stock(data, Subset):
        chosen = _rows_of(data, name)
        rows = chosen if rows is None else chosen[rows]
        return add_dataset(builder, data.dataset, name, rows, deeper(depth, name), in_tuple)
    if isinstance(data, range):
        data = as_indices(data)
    elif is_array(data):
        is_text = data.dtype.kind in "USO" and data.ndim == 1
        data = list(data) if is_text else from_array(name, data)
    if isinstance(data, Tensor):
        if data.dim() == 0:
            raise ValueError(f"{name} has no dimension to count samples along. Pass [N, ...].")
        return builder.borrowed(name, plain(name, data), rows)
    if isinstance(data, list) or (isinstance(data, tuple) and data and is_graph(data[0])):
        samples = data if rows is None else [data[i] for i in rows.tolist()]
        builder.expect(name, len(samples))
        return add_samples(builder, name, samples, depth, in_tuple)
    _refuse_transform(name, data)
    if _is_stock(data, TensorDataset):
        data = tuple(data.tensors)
        _require_one_length(name, data)
    if isinstance(data, tuple):
        depth = deeper(depth, name)
        items = [
            add_dataset(builder, item, f"{name}[{i}]", rows, depth, True)
            for i, item in enumerate(data)
        ]
        return builder.sequence(items, data)
    if isinstance(data, Mapping):
        depth = deeper(depth, name)
        fields = {k: add_dataset(builder, data[k], f"{name}[{k!r}]", rows, depth) for k in data}
        return builder.mapping(fields, data)
    pyg = sys.modules.get("torch_geometric.data")
    if pyg is not None and isinstance(data, pyg.InMemoryDataset):
        from ..pyg.datasets import add_in_memory

        return add_in_memory(builder, name, data, rows)
    raise _unknown(name, data)


def _is_stock(data: Any, base: type) -> bool:
    """Whether `data` is a `base` that reads its samples as `base` does."""
    methods = "__getitem__", "__getitems__", "__len__"
    return isinstance(data, base) and all(
        getattr(type(data), method, None) is getattr(base, method, None) for method in methods
    )


def _rows_of(subset: Subset[Any], name: str) -> Tensor:
    parent: Any = subset.dataset
    if isinstance(parent, Mapping) or (isinstance(parent, tuple) and not is_graph(parent[0])):
        raise TypeError(f"{name} is a Subset of columns, not of samples. Use a TensorDataset.")
    try:
        rows = reference.resolve(as_indices(subset.indices).cpu(), len(parent))
    except (IndexError, TypeError) as error:
        raise type(error)(f"{name} is a Subset with bad indices. {error}") from None
    if rows.dim() != 1:
        raise ValueError(f"{name} is a Subset with indices of shape {list(rows.shape)}, not [N].")
    return rows


def _require_one_length(name: str, tensors: tuple[Tensor, ...]) -> None:
    """A Subset's rows are checked against the first tensor only."""
    for i, tensor in enumerate(tensors):
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"Columns must have one length, but {name}[0] has {len(tensors[0])} samples and "
                f"{name}[{i}] has {len(tensor)}."
            )


def _refuse_transform(name: str, data: Any) -> None:
    transform = None if is_graph(data) else getattr(data, "transform", None)
    if transform is not None and not isinstance(data, tuple | Mapping):
        raise ValueError(
            f"{name} has the transform {transform!r}, which packing would run only once. If it "
            "gives the same result every time, pack list(dataset). Otherwise remove it, and "
            "transform each batch."
        )


def _unknown(name: str, data: Any) -> TypeError:
    kind = type(data).__name__
    if is_graph(data):
        return TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str):
        return TypeError(
            f"{name} is a {kind}, whose samples may differ each time they are read. If they do "
            "not, pack [dataset[i] for i in range(len(dataset))]."
        )
    return TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a TensorDataset, an "
        "InMemoryDataset, a list of samples, or a tuple or dict of these."
    )
