"""Reads the frames and series of pandas, polars and Arrow, a whole column at a time.

A column becomes a tensor, a list of Python objects, `Lists`, or a dict of columns. Numbers stay in
the library's memory where it has them in one piece.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, NoReturn

from torch import Tensor

from ..base.arguments import is_array, running_sum
from ..base.libraries import is_of
from ..schema.builder import Builder, Options
from .sequences import Lists, as_lists
from .tables_internals import column_arrays
from .tensors import from_array


def columns_of(name: str, frame: Any) -> dict[Hashable, Any]:
    keys, series = _series(frame)
    if len(set(keys)) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"{name} has two columns named {twice!r}. Rename one.")
    return {
        key: column_of(f"{name}[{key!r}]", each) for key, each in zip(keys, series, strict=True)
    }


def matrix_of(name: str, frame: Any) -> Tensor:
    """Return `[N, columns]`, in the dtype that NumPy finds for them all."""
    import numpy  # noqa: PLC0415 (each of the libraries converts to it)

    if is_of(frame, "pandas", "DataFrame"):
        dtypes = set(frame.dtypes)
        if dtypes and all(map(_is_numbers, dtypes)):
            return from_array(
                name, numpy.ascontiguousarray(frame.to_numpy(numpy.result_type(*dtypes)))
            )
    elif (
        is_of(frame, "polars", "DataFrame")
        and len(set(frame.dtypes)) == 1
        and frame.dtypes[0].is_float()
    ):
        return from_array(name, frame.to_numpy(order="c"))
    arrays = []
    for key, series in zip(*_series(frame), strict=True):
        if str(key).startswith("__index_level_"):  # pandas' labels, which came along
            continue
        column = column_of(f"{name}[{key!r}]", series)
        if not isinstance(column, Tensor) or column.dim() != 1:
            raise TypeError(
                f"{name} is a frame inside a tuple or a dict, which gives one matrix, but its "
                f"column {key!r} is {getattr(series, 'dtype', None) or series.type} and not a "
                "number. Drop it, pass it as a column of its own, or encode it as numbers."
            )
        arrays.append(column.numpy())
    if not arrays:
        raise ValueError(f"{name} has no columns.")
    return from_array(name, numpy.ascontiguousarray(numpy.stack(arrays).T))


def _series(frame: Any) -> tuple[list[Any], list[Any]]:
    """The keys and the columns. Those that pandas keeps as NumPy's numbers come as arrays."""
    if is_of(frame, "pandas", "DataFrame"):
        return list(frame.columns), [
            a if _is_numbers(a.dtype) else frame.iloc[:, i]
            for i, a in enumerate(column_arrays(frame))
        ]
    if is_of(frame, "polars", "DataFrame"):
        return frame.columns, frame.get_columns()
    return frame.column_names, frame.columns


def column_of(name: str, series: Any) -> Any:
    """Categories give their values. A missing float is NaN, and any other null an error."""
    if is_array(series):
        return from_array(name, series)
    if is_of(series, "pandas", "Series"):
        return _from_pandas(name, series)
    return (
        _from_polars(name, series)
        if is_of(series, "polars", "Series")
        else _from_arrow(name, series)
    )


def _from_pandas(name: str, series: Any) -> Any:
    if _is_numbers(series.dtype):
        return from_array(name, series.to_numpy())
    pandas = sys.modules["pandas"]
    if isinstance(series.dtype, pandas.ArrowDtype):
        return _from_arrow(name, sys.modules["pyarrow"].array(series))
    if series.dtype == object:
        series = series.infer_objects()
    dtype = getattr(series.dtype, "categories", series).dtype
    if dtype.kind in "mM" or isinstance(dtype, pandas.PeriodDtype):
        _refuse_dates(name, dtype)
    if dtype.kind not in "fc" and (nulls := series.isna()).any():
        _refuse_nulls(name, nulls.to_numpy())
    return _from_numpy(name, series.to_numpy())


def _is_numbers(dtype: Any) -> bool:
    """Whether a pandas dtype is one of NumPy's numbers, which have no null."""
    return isinstance(dtype, sys.modules["numpy"].dtype) and dtype.kind in "biufc"


def _from_polars(name: str, series: Any) -> Any:
    polars, dtype = sys.modules["polars"], series.dtype
    if dtype.is_temporal():
        _refuse_dates(name, dtype)
    if series.null_count() and not dtype.is_float():
        _refuse_nulls(name, series.is_null().to_numpy())
    if dtype == polars.Struct:
        return columns_of(name, series.struct.unnest())
    if dtype in (polars.List, polars.Array):
        lists = series.arr.to_list() if dtype == polars.Array else series
        counts = lists.list.len()
        items = lists.filter(counts > 0).explode()
        return _lists(
            name, _from_polars(f"an item of {name}", items), counts.to_numpy(), series.to_list
        )
    return (
        _from_numpy(name, series.to_numpy())
        if dtype.is_numeric() or dtype == polars.Boolean
        else series.to_list()
    )


def _from_arrow(name: str, array: Any) -> Any:
    arrow, kind = sys.modules["pyarrow"], array.type
    types = arrow.types
    if types.is_dictionary(kind):
        return _from_arrow(name, array.cast(kind.value_type))
    if types.is_temporal(kind):
        _refuse_dates(name, kind)
    if array.null_count and not types.is_floating(kind):
        _refuse_nulls(name, array.is_null().to_numpy(zero_copy_only=False))
    if types.is_struct(kind):
        return columns_of(name, arrow.table(array.flatten(), [field.name for field in kind]))
    if isinstance(kind, arrow.FixedShapeTensorType):
        whole = array.combine_chunks() if isinstance(array, arrow.ChunkedArray) else array
        return from_array(name, whole.to_numpy_ndarray())
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        import pyarrow.compute as compute  # noqa: PLC0415

        items = _from_arrow(f"an item of {name}", compute.list_flatten(array))
        if types.is_fixed_size_list(kind) and isinstance(items, Tensor):
            return items.view(len(array), kind.list_size, *items.shape[1:])
        return _lists(name, items, compute.list_value_length(array).to_numpy(), array.to_pylist)
    if types.is_primitive(kind) and getattr(array, "num_chunks", 1) > 1:
        array = array.combine_chunks()  # in less time than `to_numpy` joins them
    return _from_numpy(name, array.to_numpy(zero_copy_only=False))


def _from_numpy(name: str, array: Any) -> Any:
    if array.dtype.kind not in "USO":
        return from_array(name, array)
    values, numpy = array.tolist(), sys.modules["numpy"]
    lists = filter(len, values) if values and isinstance(values[0], list | tuple) else ()
    first = next(iter(lists), None)
    if first is None or (kind := numpy.asarray(first).dtype.kind) not in "biuf":
        return values
    return as_lists(
        Builder(Options()), name, list(map(numpy.asarray, values)) if kind == "f" else values
    )


def _lists(name: str, items: Any, counts: Any, as_objects: Any) -> Any:
    if isinstance(items, Lists):
        items = items.stacked(f"an item of {name}")
    return (
        Lists(items.contiguous(), running_sum(counts))
        if isinstance(items, Tensor)
        else as_objects()
    )


def _refuse_dates(name: str, dtype: object) -> NoReturn:
    raise TypeError(
        f"{name} is {dtype}, and a tensor holds no dates or times. Drop the column, or turn it "
        "into numbers, such as the days since its first date."
    )


def _refuse_nulls(name: str, nulls: Any) -> NoReturn:
    raise ValueError(
        f"{name} is null at position {nulls.argmax()}, and {nulls.sum():,} times in all. Only a "
        "float has a NaN for that. Fill the nulls, or drop those rows."
    )
