"""Named columns, the columns of other libraries, and those that `Ragged` or `Convert` wraps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..base.arguments import is_array
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.columns import check_conversion
from ..schema.containers import is_record, items_of
from ..schema.nodes import ColumnNode, Node, NoneNode, SequencesNode, StoreNode
from ..transforms.attaching import Transform, by_key
from . import frames, huggingface
from .reading import is_map_style, is_store, read
from .sequences import Lists, add_fields, add_sequences, as_lists, at, holds_sequences, paddings_in
from .sparse import add_sparse
from .tensors import from_array
from .wrappers import Convert, Ragged, converted

Add = Callable[..., Node]  # `add_dataset`, for a column that needs nothing more from here


def add_ragged(builder: Builder, name: str, ragged: Ragged, rows: Tensor | None) -> Node:
    column, rows = column_of(builder, name, ragged.rows, rows, pads=True)
    builder.expect(name, len(column if rows is None else rows))
    lists = as_lists(builder, name, _paddable(builder, name, column, rows))
    return add_sequences(builder, name, lists, None if ragged.flat else ragged.padding)


def add_converted(
    builder: Builder, name: str, convert: Convert, rows: Tensor | None, depth: int, add_dataset: Add
) -> Node:
    if is_sparse_matrix(convert.column):
        if convert.mean is not None or convert.std is not None:
            raise ValueError(f"{name} is sparse, which takes no mean or std. Scale it beforehand.")
        return add_sparse(builder, name, convert.column, rows, convert.dtype)
    column = convert.column
    if is_frame(column) or is_of(column, "datasets", "Column"):
        column, rows = column_of(builder, name, column, rows, pads=True)
        column = column.column if isinstance(column, Convert) else column
    column = dataclasses.replace(column, dtype=None) if isinstance(column, Lists) else column
    node = add_dataset(builder, column, name, rows, depth)
    if isinstance(node, StoreNode) and not is_store(column):  # windows, in a table of their own
        return builder.edit_store(node, lambda column: converted(name, column, convert))
    values = node.items[0] if isinstance(node, SequencesNode) else node
    if not isinstance(values, ColumnNode):
        raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
    if isinstance(column, Ragged) and is_of(column.rows, "datasets", "Column"):  # by its format
        builder.edit(values, lambda column: column._replace(convert=None))
    builder.edit(values, lambda column: converted(name, column, convert))
    return node


def table_of(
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


def column_of(
    builder: Builder, name: str, data: Any, rows: Tensor | None, pads: bool = False
) -> tuple[Any, Tensor | None]:
    """Return a library's column, or its frame as a matrix, and the rows that are wanted of that."""
    if is_frame(data) or is_series(data):
        return (frames.matrix_of if is_frame(data) else frames.column_of)(name, data), rows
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
    wanted: dict[Any, Tensor | None] = dict.fromkeys(columns, rows)
    if pads:
        columns, like = dict(columns), like if is_record(like) else None
        for key, column in columns.items():
            own = f"{name}[{key!r}]"
            column, wanted[key] = column_of(builder, own, column, rows, pads=True)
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
        inner = _paddable(builder, name, *column_of(builder, name, column.column, rows, pads=True))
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
