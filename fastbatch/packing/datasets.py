"""Walks a dataset given as columns, down to its tensors and its lists of samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..arguments import as_indices, is_array
from .builder import Builder
from .objects import deeper
from .reading import is_in_memory, is_map_style, is_stock, read, subset_rows
from .recipe import Node
from .samples import add_samples, is_graph
from .tensors import from_array, plain
from .wrappers import Convert, Ragged, add_ragged, converted


def add_dataset(
    builder: Builder,
    data: Any,
    name: str = "data",
    rows: Tensor | None = None,
    depth: int = 0,
    in_tuple: bool = False,
) -> Node:
    """Add these `rows` of `data`, or all. `in_tuple` says that its samples are items of tuples."""
    if is_stock(data, Subset):
        chosen = subset_rows(name, data)
        rows = chosen if rows is None else chosen[rows]
        return add_dataset(builder, data.dataset, name, rows, deeper(depth, name), in_tuple)
    if isinstance(data, Ragged):
        return add_ragged(builder, name, data, rows)
    if isinstance(data, Convert):
        node = add_dataset(builder, data.column, name, rows, deeper(depth, name))
        values = node["items"][0] if node["kind"] == "sequences" else node
        if values["kind"] != "column":
            raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
        builder.edit(values, lambda column: converted(name, column, data))
        return node
    if isinstance(data, range):
        data = as_indices(data)
    elif is_array(data):
        is_text = data.dtype.kind in "USO" and data.ndim == 1
        data = list(data) if is_text else from_array(name, data)
    if isinstance(data, Tensor):
        if data.dim() == 0:
            raise ValueError(f"{name} has no dimension to count samples along. Pass [N, ...].")
        return builder.borrowed(name, plain(name, data), rows)
    if is_stock(data, list) or (isinstance(data, tuple) and data and is_graph(data[0])):
        samples = data if rows is None else [data[i] for i in rows.tolist()]
        builder.expect(name, len(samples))
        return add_samples(builder, name, samples, depth, in_tuple)
    if is_stock(data, TensorDataset):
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
    if not is_map_style(data):
        raise _unknown(name, data)
    builder.expect(name, len(data if rows is None else rows))
    if is_in_memory(data):
        from ..pyg.datasets import add_flat

        if (flat := add_flat(builder, name, data, rows)) is not None:
            return flat
    return add_samples(
        builder, name, read(name, data, rows, builder.options.freeze), depth, in_tuple
    )


def _require_one_length(name: str, tensors: tuple[Tensor, ...]) -> None:
    """A Subset's rows are checked against the first tensor only."""
    for i, tensor in enumerate(tensors):
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"Columns must have one length, but {name}[0] has {len(tensors[0])} samples and "
                f"{name}[{i}] has {len(tensor)}."
            )


def _unknown(name: str, data: Any) -> TypeError:
    kind = type(data).__name__
    if is_graph(data):
        return TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    return TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a list of samples, "
        "a dataset with __len__ and __getitem__, or a tuple or dict of these."
    )
