"""Walks a dataset given as columns, down to its tensors and its lists of samples."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..base.arguments import as_indices, is_array, is_pandas, is_stock, warn
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.columns import check_conversion
from ..schema.containers import is_record, items_of
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.nodes import ColumnNode, Node, NoneNode, SequencesNode
from ..schema.objects import deeper
from ..schema.recipe import Packed
from ..transforms import forms, known
from ..transforms.attaching import Transform, attached, by_key
from ..transforms.forms import Form
from . import frames, huggingface, own_transforms
from .map_style import read_or_packed
from .pending import Deferred, all_steps, can_fuse, deferring, split, with_steps
from .randomness import requiring_no_draws
from .reading import by_position, is_map_style, is_store, read, subset_rows
from .samples import add_samples
from .sequences import Lists, add_fields, add_sequences, as_lists, at, holds_sequences, paddings_in
from .sparse import add_sparse
from .tensors import from_array, plain
from .vision import arrays_of
from .wrappers import Convert, Ragged, converted

ACT_WHEN_PACKED = (
    "follow_batch, exclude_keys and pad_values act when a dataset is packed. Pass them with the "
    "dataset, not with its store."
)


def add_dataset(
    builder: Builder,
    data: Any,
    name: str = "data",
    rows: Tensor | None = None,
    depth: int = 0,
    in_tuple: bool = False,
    transform: Transform | None = None,
) -> Node:
    """Add these `rows` of `data`, or all. `in_tuple` says that its samples are items of tuples."""
    if type(data) is not data.__class__:  # a loader's `dataset`, which stands for its columns
        data = getattr(data, "__wrapped__", data)
    if is_stock(data, Subset) and (chosen := subset_rows(name, data)) is not None:
        rows = chosen if rows is None else chosen[rows]
        return add_dataset(
            builder, data.dataset, name, rows, deeper(depth, name), in_tuple, transform
        )
    if transform is not None and not _takes_transform(data):
        kind = "sparse" if is_sparse_matrix(data) else "Ragged"
        raise TypeError(f"{name} is {kind}, which takes no transform. Use batch_transform=.")
    if is_store(data):
        return _add_store(builder, name, data, rows, transform)
    if isinstance(data, Ragged):
        return _add_ragged(builder, name, data, rows)
    if is_sparse_matrix(data):
        return add_sparse(builder, name, data, rows)
    if (table := _table(builder, name, data, rows)) is not None:
        return _add_columns(builder, name, *table, deeper(depth, name), transform)
    column = is_frame(data) or is_of(data, "datasets", "Column")
    if column or (is_series(data) and not (is_pandas(data) and data.dtype == object)):
        data, rows = _column(builder, name, data, rows)
    if isinstance(data, Lists):
        data, rows = _typed(at(data, rows).stacked(name), data.dtype), None
    if isinstance(data, Convert):
        node = _add_converted(builder, name, data, rows, deeper(depth, name))
        return with_steps(builder, name, node, _steps(name, transform), "tensor")
    data = by_position(name, data)
    form: Form = "array" if is_array(data) else "tensor"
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
        return _add_tensor(builder, name, plain(name, data), rows, _steps(name, transform), form)
    if is_stock(data, list) or (isinstance(data, tuple) and data and is_graph(data[0])):
        samples = data if rows is None else [data[i] for i in rows.tolist()]
        builder.expect(name, len(samples))
        return _add_read(builder, name, samples, depth, in_tuple, transform)
    if is_stock(data, TensorDataset):
        data = tuple(data.tensors)
        _require_one_length(name, data)
    if isinstance(data, tuple):
        depth = deeper(depth, name)
        items = [
            add_dataset(builder, item, f"{name}[{i}]", rows, depth, True, None if i else transform)
            for i, item in enumerate(data)
        ]
        return builder.sequence(items, data)
    if isinstance(data, Mapping):
        columns = {key: data[key] for key in data.keys()}  # noqa: SIM118 (it may iterate over rows)
        like = data if _iterates_over_keys(data) else None
        return _add_columns(builder, name, columns, rows, like, deeper(depth, name), transform)
    if not is_map_style(data):
        raise _unknown(name, data)
    builder.expect(name, len(data if rows is None else rows))
    if is_in_memory(data) and (flat := _add_flat(builder, name, data, rows, transform)):
        return flat
    if arrays := arrays_of(name, data, rows, builder.options):
        steps = [*arrays.steps, *_steps(f"{name}[0]", transform)]
        images = _add_tensor(builder, f"{name}[0]", arrays.images, arrays.rows, steps, "PIL", False)
        return builder.sequence(
            [images, builder.borrowed(f"{name}[1]", arrays.labels, arrays.rows, False)]
        )
    reader = read if split(all_steps(transform))[0] else read_or_packed  # steps that run once
    found = reader(name, data, rows, builder.options)
    if isinstance(found, Packed):
        return builder.store(name, attached(found, transform, name), None)
    return _add_read(builder, name, found, depth, in_tuple, transform)


def _takes_transform(data: object) -> bool:
    inner = data.column if isinstance(data, Convert) else data
    return not isinstance(inner, Ragged) and not is_sparse_matrix(inner)


def _add_store(
    builder: Builder, name: str, store: Any, rows: Tensor | None, transform: Transform | None
) -> Node:
    if builder.options.follow_batch or builder.options.exclude_keys:
        raise ValueError(f"{name} is a store. {ACT_WHEN_PACKED}")
    return builder.store(name, attached(store.__packed__(), transform, name), rows)


def _add_ragged(builder: Builder, name: str, ragged: Ragged, rows: Tensor | None) -> Node:
    column, rows = _column(builder, name, ragged.rows, rows, pads=True)
    builder.expect(name, len(column if rows is None else rows))
    lists = as_lists(builder, name, at(column, rows))
    return add_sequences(builder, name, lists, None if ragged.flat else ragged.padding)


def _add_converted(
    builder: Builder, name: str, convert: Convert, rows: Tensor | None, depth: int
) -> Node:
    if is_sparse_matrix(convert.column):
        if convert.mean is not None or convert.std is not None:
            raise ValueError(f"{name} is sparse, which takes no mean or std. Scale it beforehand.")
        return add_sparse(builder, name, convert.column, rows, convert.dtype)
    column = convert.column
    if is_frame(column) or is_of(column, "datasets", "Column"):
        column, rows = _column(builder, name, column, rows, pads=True)
        column = column.column if isinstance(column, Convert) else column
    column = dataclasses.replace(column, dtype=None) if isinstance(column, Lists) else column
    node = add_dataset(builder, column, name, rows, depth)
    values = node.items[0] if isinstance(node, SequencesNode) else node
    if not isinstance(values, ColumnNode):
        raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
    if isinstance(column, Ragged) and is_of(column.rows, "datasets", "Column"):  # by its format
        builder.edit(values, lambda column: column._replace(convert=None))
    builder.edit(values, lambda column: converted(name, column, convert))
    return node


def _table(
    builder: Builder, name: str, data: Any, rows: Tensor | None
) -> tuple[Mapping[Any, Any], Tensor | None, object] | None:
    """If it has named columns: those, the rows that are wanted, and what a batch is like."""
    if is_frame(data) and name == "data":
        return frames.columns_of(name, data), rows, None
    if is_record(data):
        if is_tensordict(data) and not data.batch_size:
            raise ValueError(f"{name} has no batch size. Set it to [N], the number of samples.")
        return items_of(data), rows, data
    keys = getattr(data, "column_names", None) if is_of(data, "datasets", "Dataset") else None
    columns = keys and huggingface.columns_of(name, data, rows, bool(paddings_in(builder, keys)))
    return (columns, None, None) if columns else None


def _column(
    builder: Builder, name: str, data: Any, rows: Tensor | None, pads: bool = False
) -> tuple[Any, Tensor | None]:
    """Return a library's column, or its frame as a matrix, and the rows that are wanted of that."""
    if is_frame(data) or is_series(data):
        return (frames.matrix_of if is_frame(data) else frames.column_of)(name, data), rows
    found = huggingface.column_of(name, data, rows, pads)
    return (data, rows) if found is None else (found, None)


def _add_columns(
    builder: Builder,
    name: str,
    columns: Mapping[Any, Any],
    rows: Tensor | None,
    like: object,
    depth: int,
    transform: Transform | None,
) -> Node:
    each, pads = by_key(name, transform, list(columns)), paddings_in(builder, list(columns))
    wanted: dict[Any, Tensor | None] = dict.fromkeys(columns, rows)
    if pads:
        columns, like = dict(columns), like if is_record(like) else None
        for key, column in columns.items():
            own = f"{name}[{key!r}]"
            column, wanted[key] = _column(builder, own, column, rows, pads=True)
            if key in pads or isinstance(column, list):
                if each.get(key) is not None and key in pads:
                    raise TypeError(
                        f"{own} is padded, and takes no transform. Use batch_transform=."
                    )
                column, wanted[key] = _paddable(builder, own, column, wanted[key]), None
            columns[key] = column

    def add(key: Any, column: Any) -> Node:
        if column is None and is_record(like):
            return NoneNode()
        return add_dataset(
            builder, column, f"{name}[{key!r}]", wanted[key], depth, False, each.get(key)
        )

    return builder.mapping(add_fields(builder, name, columns, add), like, batched=True)


def _paddable(builder: Builder, name: str, column: Any, rows: Tensor | None) -> Any:
    """Return these rows, or all, in a form that `add_fields` reads."""
    if isinstance(column, Convert) and column.mean is None and column.std is None:
        inner = _paddable(builder, name, *_column(builder, name, column.column, rows, pads=True))
        if not holds_sequences(inner):
            return Convert(inner, column.dtype)
        lists = as_lists(builder, name, inner)
        check_conversion(name, lists.values.dtype, column.dtype)
        return dataclasses.replace(lists, dtype=column.dtype)
    if is_array(column):
        column = list(column) if column.dtype == object else from_array(name, column)
    if isinstance(column, Lists | Tensor | list):
        return at(column, rows)
    if not is_map_style(column) or is_store(column):
        raise TypeError(
            f"pad_values cannot pad {name}, a {type(column).__name__}. Pass its sequences."
        )
    return read(name, column, rows, builder.options)


def _typed(values: Tensor, dtype: torch.dtype | None) -> Tensor | Convert:
    return values if dtype is None or dtype == values.dtype else Convert(values, dtype)


def _steps(name: str, transform: Transform | None) -> list[Any]:
    """Of one value, which is no mapping."""
    by_key(name, transform, None)
    return known.steps_of(transform)


def _add_read(
    builder: Builder,
    name: str,
    samples: Sequence[Any],
    depth: int,
    in_tuple: bool,
    transform: Transform | None,
) -> Node:
    if transform is not None:
        with requiring_no_draws(all_steps(transform)):
            samples = list(map(deferring(name, samples[0], transform), samples))
    return add_samples(builder, name, samples, depth, in_tuple)


def _add_tensor(
    builder: Builder,
    name: str,
    data: Tensor,
    rows: Tensor | None,
    steps: list[Any],
    form: Form,
    shared: bool = True,
) -> Node:
    if form == "array" and data.dim() == 1:  # NumPy gives numbers, not arrays
        form = "tensor"
    if form == "tensor" and steps:
        form = forms.expected(name, data, steps)
    if not split(steps, one_size=True)[0]:
        return with_steps(builder, name, builder.borrowed(name, data, rows, shared), steps, form)
    builder.expect(name, len(data if rows is None else rows))
    builder.found_on(name, data.device)
    deferred, each = Deferred(*steps), data.cpu() if rows is None else data.cpu()[rows]
    with requiring_no_draws(steps):
        samples = [deferred(forms.restored(row, form)) for row in each]
    return add_samples(builder, name, samples)


def _add_flat(
    builder: Builder, name: str, data: Any, rows: Tensor | None, transform: Transform | None
) -> Node | None:
    """Add an `InMemoryDataset` from its flat tensors, unless each graph has to be read."""
    own, options = known.steps_of(data.transform), builder.options
    steps = [*own, *_steps(name, transform)]
    if (
        (own and not own_transforms.is_wanted(data, options))
        or split(steps)[0]
        or not can_fuse(steps, options)
    ):
        return None
    bare = own_transforms.replaced(data, lambda transform: None)
    node = graph_support().add_flat(builder, name, bare, rows)
    return node and with_steps(builder, name, node, steps, "object")


def is_empty(data: Any) -> bool:
    """Whether there are no samples, which `pack` refuses."""
    if is_sparse_matrix(data):
        return not data.shape[0]
    if is_record(data) and not is_tensordict(data):
        return all(is_empty(column) for column in items_of(data).values() if column is not None)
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
    if is_of(data, "polars", "LazyFrame"):
        return TypeError(f"{name} is a LazyFrame, which has no rows yet. Pass frame.collect().")
    if is_graph(data):
        return TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    return TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a list of samples, "
        "a dataset with __len__ and __getitem__, or a tuple or dict of these."
    )
