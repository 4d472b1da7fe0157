"""Named columns, the columns of other libraries, and those that `Ragged` or `Convert` wraps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import is_array
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.columns import check_conversion
from ..schema.containers import is_record, items_of
from ..schema.nodes import ColumnNode, Node, NoneNode, SequencesNode, StoreNode, mapped
from ..transforms.attaching import Transform, by_key
from . import frames, huggingface
from .options import left_out
from .padded_fields import add_fields, paddings_in
from .pending import Deferred, all_steps, split
from .reading import is_map_style, is_store, read
from .sequences import Lists, add_sequences, as_lists, as_tensor, at, each_of, holds_sequences
from .sparse import add_sparse
from .tensors import from_array
from .wrappers import Convert, Ragged, converted

Add = Callable[..., Node]  # `add_dataset`, for a column that needs nothing more from here


def add_ragged(
    builder: Builder, name: str, ragged: Ragged, rows: Tensor | None, wide: bool = False
) -> Node:
    column, rows = column_of(name, ragged.rows, rows, pads=True)
    builder.expect(name, len(column if rows is None else rows))
    lists = as_lists(builder, name, _paddable(builder, name, column, rows), wide)
    return add_sequences(builder, name, lists, None if ragged.flat else ragged.padding)


def add_converted(
    builder: Builder, name: str, convert: Convert, rows: Tensor | None, depth: int, add_dataset: Add
) -> Node:
    column, scaled = convert.column, convert.mean is not None or convert.std is not None
    if is_sparse_matrix(column):
        if scaled:
            raise ValueError(f"{name} is sparse, which takes no mean or std. Scale it beforehand.")
        return add_sparse(builder, name, column, rows, convert.dtype)
    if is_series(column) or is_of(column, "datasets", "Column"):
        column, rows = column_of(name, column, rows, pads=True)
        column = column.column if isinstance(column, Convert) else column
    column = dataclasses.replace(column, dtype=None) if isinstance(column, Lists) else column
    if is_frame(column):
        node = add_matrix(builder, name, column, rows, depth, None, add_dataset, rounds=True)
    elif isinstance(column, Ragged):
        node = add_ragged(builder, name, column, rows, scaled or convert.dtype == torch.float64)
    else:
        node = add_dataset(builder, as_tensor(builder, name, column, True), name, rows, depth)
    if isinstance(node, StoreNode) and not is_store(column):  # windows, in a table of their own
        return builder.edit_store(node, lambda column: converted(name, column, convert))
    values = node.items[0] if isinstance(node, SequencesNode) else node
    if not isinstance(values, ColumnNode):
        raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
    if isinstance(column, Ragged) and is_of(column.rows, "datasets", "Column"):  # by its format
        builder.edit(values, lambda column: column._replace(convert=None))
    builder.edit(values, lambda column: converted(name, column, convert, values.labels))
    return node


def add_matrix(
    builder: Builder,
    name: str,
    frame: Any,
    rows: Tensor | None,
    depth: int,
    transform: Transform | None,
    add_dataset: Add,
    rounds: bool = False,
) -> Node:
    """Add a frame as `[N, columns]`, with the labels that shards and means are matched by."""
    keys = frames.keys_of(frame)
    builder.met.keys |= dict.fromkeys(keys)
    gone = left_out(builder, keys) | frames.index_of(frame, named=True)
    matrix = frames.matrix_of(name, frame, gone, rounds)
    labels = tuple([str(key) for key in keys if key not in gone])
    if split(all_steps(transform), one_size=True)[0]:  # whose results cannot be put in order later
        labels = (f"transformed from {labels}",)
    node = add_dataset(builder, matrix, name, rows, depth, False, transform)
    return mapped(
        node, lambda n: dataclasses.replace(n, labels=labels) if isinstance(n, ColumnNode) else n
    )


def table_of(
    builder: Builder, name: str, data: Any, rows: Tensor | None
) -> tuple[Mapping[Any, Any], Tensor | None, object] | None:
    """If it has named columns: those, the rows that are wanted, and what a batch is like."""
    if is_frame(data) and name == "data":
        gone = left_out(builder, frames.keys_of(data)) | frames.index_of(data, named=False)
        return frames.columns_of(name, data, gone), rows, None
    if is_record(data):
        if is_tensordict(data) and not data.batch_size:
            raise ValueError(f"{name} has no batch size. Set it to [N], the number of samples.")
        return items_of(data), rows, data
    if is_of(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise TypeError(
            f"{name} is a {type(data).__name__} with the splits {list(data)}. Pass one split, as "
            f"in dataset[{next(iter(data), 'train')!r}]."
        )
    if not is_of(data, "datasets", "Dataset"):
        return None
    keys = data.column_names
    pads, gone = bool(paddings_in(builder, keys)), left_out(builder, keys)
    columns = huggingface.columns_of(name, data, rows, pads, gone)
    return (columns, None, None) if columns else None


def column_of(
    name: str, data: Any, rows: Tensor | None, pads: bool = False
) -> tuple[Any, Tensor | None]:
    """Return a library's column, and the rows that are wanted of that."""
    if is_series(data):
        return frames.column_of(name, data), rows
    found = huggingface.column_of(name, data, rows, pads)
    return (data, rows) if found is None else (found, None)


def add_columns(
    builder: Builder,
    name: str,
    columns: Mapping[Any, Any],
    rows: Tensor | None,
    like: object,
    depth: int,
    transform: Transform | None,
    add_dataset: Add,
) -> Node:
    each, pads = by_key(name, transform, list(columns)), paddings_in(builder, list(columns))
    like = None if pads and not is_record(like) else like
    wanted: dict[Any, Tensor | None] = dict.fromkeys(columns, rows)
    each, gone = dict(each), left_out(builder, columns)

    def prepared(key: Any) -> Any:
        own = f"{name}[{key!r}]"
        column, wanted[key] = column_of(own, columns[key], rows, pads=True)
        if key in pads or isinstance(column, list):
            column, wanted[key] = _paddable(builder, own, column, wanted[key]), None
        if key in pads and holds_sequences(column) and (steps := each.pop(key, None)) is not None:
            return list(map(Deferred(steps), each_of(column)))
        return column

    def add(key: Any, column: Any) -> Node:
        if column is None and is_record(like):
            return NoneNode()
        return add_dataset(
            builder, column, f"{name}[{key!r}]", wanted[key], depth, False, each.get(key)
        )

    kept = {key: prepared(key) if pads else columns[key] for key in columns if key not in gone}
    fields, padded = add_fields(builder, name, kept, add)
    for key in gone:  # only now is it known whether the other columns are graphs that have it
        if key in builder.met.graph_keys:
            fields[key] = add(key, columns[key])
        elif is_record(like) and not is_tensordict(like):
            fields[key] = NoneNode()
    fields = {key: fields[key] for key in columns if key in fields} | fields
    return builder.mapping(fields, like, batched=True, padded=padded)


def _paddable(builder: Builder, name: str, column: Any, rows: Tensor | None) -> Any:
    """Return these rows, or all, in a form that `add_fields` reads."""
    if isinstance(column, Convert) and column.mean is None and column.std is None:
        inner = _paddable(builder, name, *column_of(name, column.column, rows, pads=True))
        if not holds_sequences(inner):
            return Convert(inner, column.dtype)
        lists = as_lists(builder, name, inner, column.dtype == torch.float64)
        check_conversion(name, lists.values.dtype, column.dtype)
        return dataclasses.replace(lists, dtype=column.dtype)
    if is_frame(column):
        column = frames.matrix_of(name, column, frames.index_of(column, named=True))
    if is_array(column):
        column = list(column) if column.dtype == object else from_array(name, column)
    if isinstance(column, Lists | Tensor | list):
        return at(column, rows)
    if not is_map_style(column) or is_store(column):
        raise TypeError(
            f"pad_values cannot pad {name}, a {type(column).__name__}. Pass its sequences."
        )
    return read(name, column, rows, builder.options)
