"""Walks a dataset given as columns, down to its tensors and its lists of samples."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..base.arguments import as_indices, is_array, is_stock, warn
from ..schema.builder import Builder
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.nodes import ColumnNode, Node, SequencesNode
from ..schema.objects import deeper
from .reading import by_position, is_map_style, read, subset_rows
from .samples import add_samples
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
    if type(data) is not data.__class__:  # a loader's `dataset`, which stands for its columns
        data = getattr(data, "__wrapped__", data)
    if is_stock(data, Subset) and (chosen := subset_rows(name, data)) is not None:
        rows = chosen if rows is None else chosen[rows]
        return add_dataset(builder, data.dataset, name, rows, deeper(depth, name), in_tuple)
    if isinstance(data, Ragged):
        return add_ragged(builder, name, data, rows)
    if isinstance(data, Convert):
        node = add_dataset(builder, data.column, name, rows, deeper(depth, name))
        values = node.items[0] if isinstance(node, SequencesNode) else node
        if not isinstance(values, ColumnNode):
            raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
        builder.edit(values, lambda column: converted(name, column, data))
        return node
    data = by_position(name, data)
    if isinstance(data, Mapping) and name == "data" and _holds_samples(data):
        data = [data[i] for i in range(len(data))]
    if isinstance(data, range):
        data = as_indices(data)
    elif is_array(data):
        is_text = data.dtype.kind in "USO" and data.ndim == 1
        # A row of np.matrix has two dimensions, and so has the stock loader's sample.
        keeps_rank = name == "data" and data.ndim == 2 and len(data) and data[0].ndim == 2
        data = list(data) if is_text else from_array(name, data)
        data = data[:, None] if keeps_rank else data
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
        keys = list(data.keys())  # a table may count and iterate over its rows instead
        fields = {k: add_dataset(builder, data[k], f"{name}[{k!r}]", rows, depth) for k in keys}
        return builder.mapping(fields, data if _iterates_over_keys(data) else None)
    if not is_map_style(data):
        raise _unknown(name, data)
    builder.expect(name, len(data if rows is None else rows))
    if is_in_memory(data) and (flat := graph_support().add_flat(builder, name, data, rows)):
        return flat
    return add_samples(builder, name, read(name, data, rows, builder.options), depth, in_tuple)


def is_empty(data: Any) -> bool:
    """Whether there are no samples, which `pack` refuses."""
    if isinstance(data, tuple | Mapping):
        columns = [data[key] for key in data.keys()] if isinstance(data, Mapping) else data  # noqa: SIM118
        return all(map(is_empty, columns))
    return (
        hasattr(data, "__len__")
        and getattr(data, "ndim", 1) != 0
        and not isinstance(data, str | bytes)
        and not is_graph(data)
        and len(data) == 0
    )


def _iterates_over_keys(data: Mapping[Any, object]) -> bool:
    return next(iter(data), None) is next(iter(data.keys()), None)


def _holds_samples(data: Mapping[Any, Any]) -> bool:
    """Whether a mapping has samples by their positions, as a `DataLoader` would take it."""
    keys = list(data.keys())
    if not keys or not all(isinstance(key, numbers.Integral) for key in keys):
        return False
    values = [data[key] for key in keys]
    either = Tensor, list, tuple, Mapping
    if any(is_map_style(v) and not isinstance(v, either) and not is_array(v) for v in values):
        return False  # a Series or a dataset is no sample
    arrays = all((isinstance(v, Tensor) or is_array(v)) and v.ndim > 0 for v in values)
    alike = not arrays or len({(value.shape, value.dtype) for value in values}) == 1
    samples = alike and sorted(keys) == list(range(len(keys)))
    lists = all(type(value) is list for value in values) and len(set(map(len, values))) == 1
    if (arrays and alike) or (lists and samples):
        warn(
            f"A dict with integer keys may hold samples or columns, and this one is read as "
            f"{'samples' if samples else 'columns'}. To say which, pass list(data.values()) for "
            "samples, or tuple(data.values()) for columns."
        )
    return samples


def _require_one_length(name: str, tensors: tuple[Tensor, ...]) -> None:
    """A Subset's rows are checked against the first tensor only."""
    for i, tensor in enumerate(tensors):
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"Columns must have one length, but {name}[0] has {len(tensors[0])} samples and "
                f"{name}[{i}] has {len(tensor)}."
            )


def _unknown(name: str, data: object) -> TypeError:
    kind = type(data).__name__
    if isinstance(data, str | os.PathLike):
        return TypeError(
            f"{name} is a {kind}, which cannot be packed. For a saved store, pass "
            "fastbatch.load(path); for shards, use fastbatch.ShardLoader(paths, ...)."
        )
    if is_graph(data):
        return TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    return TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a list of samples, "
        "a dataset with __len__ and __getitem__, or a tuple or dict of these."
    )
