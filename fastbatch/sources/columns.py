"""Named columns, the columns of other libraries, and those that `Ragged` or `Convert` wraps."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import is_array, is_pandas
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.columns import check_conversion
from ..schema.containers import is_record
from ..schema.nodes import ColumnNode, Node, NoneNode, SequencesNode, StoreNode, mapped
from ..stages.transforms.attaching import by_key
from . import frames
from .options import left_out
from .padded_fields import add_fields, paddings_in
from .pending import Deferred, all_steps, split, steps_of_value, with_steps
from .reading import is_map_style, is_store, read
from .sequences import Lists, add_sequences, as_lists, as_tensor, at, each_of, holds_sequences
from .source import Input, add, values_of
from .sparse import add_sparse
from .tensors import from_array
from .wrappers import Convert, Ragged, converted, typed


def add_ragged(builder: Builder, given: Input, wide: bool = False) -> Node:
    ragged, name = given.data, given.name
    column, rows = values_of(name, ragged.rows, given.rows)
    builder.expect(name, len(column if rows is None else rows))
    lists = as_lists(builder, name, _paddable(builder, name, column, rows), wide)
    return add_sequences(builder, name, lists, None if ragged.flat else ragged.padding)


def add_converted(builder: Builder, given: Input) -> Node:
    inner = given.inner(given.data.column, transform=None, in_tuple=False)
    node, name = _converted(builder, inner, given.data), given.name
    return with_steps(builder, name, node, steps_of_value(name, given.transform), "tensor")


def _converted(builder: Builder, given: Input, convert: Convert) -> Node:
    column, name, rows, _, _, _ = given
    scaled = convert.mean is not None or convert.std is not None
    if is_sparse_matrix(column):
        if scaled:
            raise ValueError(f"{name} is sparse, which takes no mean or std. Scale it beforehand.")
        return add_sparse(builder, name, column, rows, convert.dtype)
    if is_series(column) or is_of(column, "datasets", "Column"):
        column, rows = values_of(name, column, rows)
        column = column.column if isinstance(column, Convert) else column
    column = dataclasses.replace(column, dtype=None) if isinstance(column, Lists) else column
    given = given._replace(data=column, rows=rows)
    if is_frame(column):
        node = _add_matrix(builder, given, rounds=True)
    elif isinstance(column, Ragged):
        node = add_ragged(builder, given, scaled or convert.dtype == torch.float64)
    else:
        node = add(builder, given._replace(data=as_tensor(builder, name, column, True)))
    if isinstance(node, StoreNode) and not is_store(column):  # windows, in a table of their own
        return builder.edit_store(node, lambda column: converted(name, column, convert))
    values = node.items[0] if isinstance(node, SequencesNode) else node
    if not isinstance(values, ColumnNode):
        raise TypeError(f"Convert takes one column of numbers, which {name} is not.")
    if isinstance(column, Ragged) and is_of(column.rows, "datasets", "Column"):  # by its format
        builder.edit(values, lambda column: column._replace(convert=None))
    builder.edit(values, lambda column: converted(name, column, convert, values.labels))
    return node


def add_frame(builder: Builder, given: Input) -> Node:
    """A frame that is the whole dataset gives a dict of columns, and any other one matrix."""
    frame, name = given.data, given.name
    if name != "data":
        return _add_matrix(builder, given)
    gone = left_out(builder, frames.keys_of(frame)) | frames.index_of(frame, named=False)
    return add_named(builder, given.inner(frames.columns_of(name, frame, gone)))


def _add_matrix(builder: Builder, given: Input, rounds: bool = False) -> Node:
    """Add a frame as `[N, columns]`, with the labels that shards and means are matched by."""
    frame, keys = given.data, frames.keys_of(given.data)
    builder.met.keys |= dict.fromkeys(keys)
    gone = left_out(builder, keys) | frames.index_of(frame, named=True)
    matrix = frames.matrix_of(given.name, frame, gone, rounds)
    labels = tuple([str(key) for key in keys if key not in gone])
    if split(all_steps(given.transform), one_size=True)[0]:  # whose results cannot be reordered
        labels = (f"transformed from {labels}",)
    node = add(builder, given._replace(data=matrix, in_tuple=False))
    return mapped(
        node, lambda n: dataclasses.replace(n, labels=labels) if isinstance(n, ColumnNode) else n
    )


def add_series(builder: Builder, given: Input) -> Node:
    series = given.data
    objects = is_pandas(series) and series.dtype == object and len(series) > 0
    if objects and isinstance(series.iloc[0], list | tuple | Mapping):  # as torch's loader takes it
        return add(builder, given._replace(data=series.to_numpy()))
    return add(builder, given._replace(data=frames.column_of(given.name, series)))


def values_of_series(name: str, series: Any, rows: Tensor | None) -> tuple[Any, Tensor | None]:
    return frames.column_of(name, series), rows


def add_lists(builder: Builder, given: Input) -> Node:
    """A table's column of lists that nothing pads, so that they must have one length."""
    stacked = at(given.data, given.rows).stacked(given.name)
    return add(builder, given._replace(data=typed(stacked, given.data.dtype), rows=None))


def add_named(builder: Builder, given: Input, like: object = None) -> Node:
    """Add a dict of columns, whose batches are of the class of `like`."""
    columns, name, rows, transform, depth, _ = given
    each, pads = by_key(name, transform, list(columns)), paddings_in(builder, list(columns))
    like = None if pads and not is_record(like) else like
    wanted: dict[Any, Tensor | None] = dict.fromkeys(columns, rows)
    each, gone = dict(each), left_out(builder, columns)

    def prepared(key: Any) -> Any:
        own = f"{name}[{key!r}]"
        column, wanted[key] = values_of(own, columns[key], rows)
        if key in pads or isinstance(column, list):
            column, wanted[key] = _paddable(builder, own, column, wanted[key]), None
        if key in pads and holds_sequences(column) and (steps := each.pop(key, None)) is not None:
            return list(map(Deferred(steps), each_of(column)))
        return column

    def add_column(key: Any, column: Any) -> Node:
        if column is None and is_record(like):
            return NoneNode()
        return add(builder, Input(column, f"{name}[{key!r}]", wanted[key], each.get(key), depth))

    kept = {key: prepared(key) if pads else columns[key] for key in columns if key not in gone}
    fields, padded = add_fields(builder, name, kept, add_column)
    for key in gone:  # only now is it known whether the other columns are graphs that have it
        if key in builder.met.graph_keys:
            fields[key] = add_column(key, columns[key])
        elif is_record(like) and not is_tensordict(like):
            fields[key] = NoneNode()
    fields = {key: fields[key] for key in columns if key in fields} | fields
    return builder.mapping(fields, like, batched=True, padded=padded)


def _paddable(builder: Builder, name: str, column: Any, rows: Tensor | None) -> Any:
    """Return these rows, or all, in a form that `add_fields` reads."""
    if isinstance(column, Convert) and column.mean is None and column.std is None:
        inner = _paddable(builder, name, *values_of(name, column.column, rows))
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
