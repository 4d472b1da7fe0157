"""Reads a Hugging Face `Dataset` from its Arrow table, in the dtypes that its format gives."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Container, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base.arguments import as_indices, is_stock, running_sum
from ..base.libraries import is_of
from ..schema.builder import Builder
from ..schema.nodes import Node
from ..sources import frames
from ..sources.columns import add_named
from ..sources.options import left_out
from ..sources.padded_fields import paddings_in
from ..sources.sequences import Lists, holds_sequences
from ..sources.source import Input, Source, add
from ..sources.tables_internals import indices_of
from ..sources.wrappers import typed

_TABLES = "arrow", "pandas", "polars"  # formats whose rows are tables, in the columns' own dtypes
_FEW = 32  # so small a part of a table is gathered chunk by chunk


def _add_dataset(builder: Builder, given: Input) -> Node | None:
    keys = given.data.column_names
    pads, gone = bool(paddings_in(builder, keys)), left_out(builder, keys)
    columns = _columns_of(given.name, given.data, given.rows, pads, gone)
    return add_named(builder, given.inner(columns, rows=None)) if columns else None


def _add_column(builder: Builder, given: Input) -> Node | None:
    found = _column_of(given.name, given.data, given.rows, pads=False)
    return None if found is None else add(builder, given._replace(data=found, rows=None))


def _values_of(name: str, column: Any, rows: Tensor | None) -> tuple[Any, Tensor | None]:
    found = _column_of(name, column, rows, pads=True)
    return (column, rows) if found is None else (found, None)


def _refuse_splits(builder: Builder, given: Input) -> NoReturn:
    splits = given.data
    raise TypeError(
        f"{given.name} is a {type(splits).__name__} with the splits {list(splits)}. Pass one "
        f"split, as in dataset[{next(iter(splits), 'train')!r}]."
    )


SOURCES = (
    Source(lambda data: is_of(data, "datasets", "Dataset"), _add_dataset),
    Source(lambda data: is_of(data, "datasets", "Column"), _add_column, _values_of),
    Source(
        lambda data: is_of(data, "datasets", "DatasetDict", "IterableDatasetDict"), _refuse_splits
    ),
)


def _columns_of(
    name: str, data: Any, rows: Tensor | None, pads: bool, gone: Container[Hashable] = ()
) -> dict[Hashable, Any] | None:
    """Return these rows, or all; or None if the dataset has to be read a sample at a time.

    With no format, a list is a tuple of columns, as for torch's loader, unless the batch `pads`.
    """
    library = sys.modules.get("datasets")
    if library is None or not is_stock(data, library.Dataset) or not len(data):
        return None
    form, features = data.format, data.features  # each takes as long as there are columns
    kind, shown = form["type"], set(form["columns"])
    keys = [key for key in data.column_names if key in shown]
    mixed = form["output_all_columns"] and len(keys) < data.num_columns
    keys = [key for key in keys if key not in gone]
    usual = kind in (None, "torch", "numpy", *_TABLES) and not form["format_kwargs"]
    plain = kind in _TABLES or all(_is_plain(features[key]) for key in keys)
    if not usual or mixed or not plain:
        return None
    columns = frames.columns_of(name, _table(data, keys, rows))
    if kind in _TABLES:
        return columns
    if not pads and any(isinstance(c, list) and holds_sequences(c) for c in columns.values()):
        return None  # uneven nested lists, which each format makes something else of
    sample = data.__getitems__([0 if rows is None else int(rows[0])])[0] if kind else {}
    return {
        k: _formatted(f"{name}[{k!r}]", c, sample.get(k), kind or pads) for k, c in columns.items()
    }


def _column_of(name: str, column: Any, rows: Tensor | None, pads: bool) -> Any:
    """The same for `dataset[key]`."""
    if not is_of(column.source, "datasets", "Dataset"):
        return None
    source, key = column.source, column.column_name
    if source.format["type"] == "custom":  # which may read the other columns
        return None
    alone = source.with_format(source.format["type"], [key], **source.format["format_kwargs"])
    found = _columns_of(name, alone, rows, pads)
    return found and found[key]


def _is_plain(feature: Any, depth: int = 0) -> bool:
    """Whether it is numbers or a string, and needs no decoding."""
    if is_of(feature, "datasets", "List", "LargeList", "Sequence"):
        return _is_plain(feature.feature, depth + 1)
    if not is_of(feature, "datasets", "Value", "ClassLabel"):
        return False
    return not depth or str(feature.pa_type).startswith(
        ("int", "uint", "float", "double", "half", "bool")
    )


def _table(data: Any, keys: list[str], rows: Tensor | None) -> Any:
    table, indices = data.data.table.select(keys), indices_of(data)
    if rows is not None:
        indices = rows.numpy() if indices is None else indices.take(rows.numpy())
    if indices is None:
        return table
    # `take` joins all of a table's chunks first, which their 32-bit offsets may not allow.
    if len(indices) * _FEW >= len(table) and table.nbytes < 2**31:
        return table.take(indices)
    arrow, chunks = sys.modules["pyarrow"], table.to_batches()
    wanted, order = as_indices(indices).unique(return_inverse=True)
    starts = running_sum(list(map(len, chunks)))
    parts = wanted.split(torch.searchsorted(wanted, starts).diff().tolist())
    taken = [
        chunk.take((part - start).numpy())
        for chunk, part, start in zip(chunks, parts, starts.tolist(), strict=False)
        if len(part)
    ]
    wide = arrow.schema([field.with_type(_wide(field.type)) for field in table.schema])
    return arrow.Table.from_batches(taken, table.schema).cast(wide).take(order.numpy())


def _wide(kind: Any) -> Any:
    """The same Arrow type with 64-bit offsets."""
    arrow = sys.modules["pyarrow"]
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
        return arrow.large_list(_wide(kind.value_type))
    large = {arrow.string(): arrow.large_string(), arrow.binary(): arrow.large_binary()}
    return large.get(kind, kind)


def _formatted(name: str, column: Any, sample: Any, tensors: object) -> Any:
    """Give a column the dtype of its `sample`, or else that which Python's numbers get."""
    values = column.values if isinstance(column, Lists) else column
    if not isinstance(values, Tensor):
        return column
    if hasattr(sample, "dtype"):
        dtype = sample.dtype if isinstance(sample, Tensor) else getattr(torch, sample.dtype.name)
    elif values.is_floating_point():
        dtype = torch.get_default_dtype() if tensors else torch.float64
    else:
        dtype = torch.bool if values.dtype == torch.bool else torch.int64
    if values.dtype == torch.uint64:  # which no kernel converts
        if dtype == torch.int64 and (values.view(dtype) < 0).any():
            raise ValueError(f'{name} has values that overflow int64. Use with_format("numpy").')
        values = values.to(dtype)
    if not isinstance(column, Lists):
        return typed(values, dtype) if tensors else _by_position(values, dtype)
    column = dataclasses.replace(column, values=values, dtype=dtype)
    return column if tensors else _by_position(column.stacked(name), dtype)


def _by_position(values: Tensor, dtype: torch.dtype) -> Any:
    if values.dim() > 1:
        return tuple([_by_position(each, dtype) for each in values.unbind(1)])
    return typed(values, dtype)
