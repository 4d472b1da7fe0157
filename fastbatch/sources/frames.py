"""Reads the frames and series of pandas, polars and Arrow, a whole column at a time.

A column becomes a tensor, a list of Python objects, `Lists`, or a dict of columns. Numbers stay in
the library's memory where it has them in one piece.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Collection, Container, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base.arguments import is_array, running_sum
from ..base.libraries import is_of
from ..kernels.cpu import HOST
from .sequences import Lists
from .tables_internals import column_arrays
from .tensors import from_array, from_numbers


def keys_of(frame: Any) -> list[Any]:
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def index_of(frame: Any, named: bool) -> set[Hashable]:
    """The columns in which pandas has saved its index, with or without those that are `named`."""
    found = {key for key in keys_of(frame) if str(key).startswith("__index_level_")}
    if named and is_of(frame, "pyarrow", "Table", "RecordBatch"):
        saved = (frame.schema.pandas_metadata or {}).get("index_columns", ())
        found.update(key for key in saved if isinstance(key, str))  # a range is no column
    return found


def first_row(frame: Any) -> list[tuple[Any, Any]]:
    """Each column's key and its first value."""
    values = (next(iter(series)) for series in _series(frame)[1])
    scalars = (v.as_py() if is_of(v, "pyarrow", "Scalar") else v for v in values)
    return list(zip(keys_of(frame), scalars, strict=True))


def columns_of(name: str, frame: Any, left_out: Container[Hashable] = ()) -> dict[Hashable, Any]:
    columns: dict[Hashable, Any] = {}
    for key, series in zip(*_series(frame), strict=True):
        if key in columns:
            raise ValueError(f"{name} has two columns named {key!r}. Rename one.")
        if key not in left_out:
            columns[key] = column_of(f"{name}[{key!r}]", series)
    return columns


def matrix_of(
    name: str, frame: Any, left_out: Collection[Hashable] = (), rounds: bool = False
) -> Tensor:
    """Return `[N, columns]`, in the dtype that NumPy finds for them all.

    Unless it `rounds`, that must hold each integer.
    """
    matrix = _joined(name, frame, left_out)
    if rounds or matrix.dtype != torch.float64 or not matrix.numel():
        return matrix
    for key, series in zip(*_series(frame), strict=True):
        kind = str(series.dtype if hasattr(series, "dtype") else series.type).lower()
        if "int64" in kind and key not in left_out:
            values = column_of(name, series).numpy()
            large = values[(values > 2**53) | (values.view("i8") < -(2**53))].tolist()
            if (
                lost := next((value for value in large if float(value) != value), None)
            ) is not None:
                raise ValueError(
                    f"{name} gives one matrix of float64, which does not hold the {lost} of its "
                    f"column {key!r}. Pass that as a column of its own, or cast it to float64."
                )
    return matrix


def _joined(name: str, frame: Any, left_out: Collection[Hashable]) -> Tensor:
    import numpy  # noqa: PLC0415 (each of the libraries converts to it)

    if is_of(frame, "pandas", "DataFrame") and not left_out:
        dtypes = set(frame.dtypes)
        if dtypes and all(map(_is_numbers, dtypes)):
            return from_array(
                name, numpy.ascontiguousarray(frame.to_numpy(numpy.result_type(*dtypes)))
            )
    elif (
        is_of(frame, "polars", "DataFrame")
        and not left_out
        and len(set(frame.dtypes)) == 1
        and frame.dtypes[0].is_float()
    ):
        return from_array(name, frame.to_numpy(order="c"))
    arrays = []
    for key, series in zip(*_series(frame), strict=True):
        if key in left_out:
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
    if series.dtype == object and series.dropna().infer_objects().dtype.kind == "f":
        series = pandas.to_numeric(series)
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
    if str(dtype) in ("Int128", "UInt128"):  # which NumPy lacks
        return from_numbers(name, series.to_list())
    if dtype == polars.Struct:
        return columns_of(name, series.struct.unnest())
    if dtype in (polars.List, polars.Array):
        lists = series.arr.to_list() if dtype == polars.Array else series
        counts = lists.list.len()
        items = lists.filter(counts > 0).explode()
        return _lists(_from_polars(f"an item of {name}", items), counts.to_numpy(), series.to_list)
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
        # `to_numpy_ndarray` would read what lies under a null.
        flat = _from_arrow(name, whole.storage)
        storage = arrow.FixedSizeListArray.from_arrays(flat.numpy().ravel(), flat.shape[1])
        return from_array(name, arrow.ExtensionArray.from_storage(kind, storage).to_numpy_ndarray())
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        import pyarrow.compute as compute  # noqa: PLC0415

        items = _from_arrow(f"an item of {name}", compute.list_flatten(array))
        if types.is_fixed_size_list(kind) and isinstance(items, Tensor):
            return items.view(len(array), kind.list_size, *items.shape[1:])
        return _lists(items, compute.list_value_length(array).to_numpy(), array.to_pylist)
    if types.is_primitive(kind) and getattr(array, "num_chunks", 1) > 1:
        array = array.combine_chunks()  # in less time than `to_numpy` joins them
    return _from_numpy(name, array.to_numpy(zero_copy_only=False))


def _from_numpy(name: str, array: Any) -> Any:
    if array.dtype.kind not in "USO":
        return from_array(name, array)
    values = array.tolist()
    # Arrays of numbers may be images, whose transform gives them one shape.
    plain = all(is_array(value) and value.dtype != object for value in values)
    return values if plain else _from_objects(name, values)


def _from_objects(name: str, values: list[Any]) -> Any:
    """Of what pandas keeps as Python's objects, as it does all lists and structs."""
    numpy, kinds = sys.modules["numpy"], set(map(type, values))
    nulls = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    numeric = [kind for kind in kinds if issubclass(kind, int | float | numpy.number | numpy.bool_)]
    if kinds and kinds <= {*numeric, *nulls} and any(issubclass(k, float) for k in numeric):
        return from_array(name, numpy.array([math.nan if type(v) in nulls else v for v in values]))
    for masked in (value for value in values if isinstance(value, numpy.ma.MaskedArray)):
        from_array(name, masked)  # which refuses what is missing
    if kinds & nulls:
        _refuse_nulls(name, numpy.array([type(value) in nulls for value in values]))
    if len(numeric) == len(kinds):
        return (
            from_numbers(name, values) if kinds == {int} else from_array(name, numpy.array(values))
        )
    if kinds == {dict} and all(value.keys() == values[0].keys() for value in values):
        return {k: _from_objects(f"{name}[{k!r}]", [v[k] for v in values]) for k in values[0]}
    if not kinds <= {list, tuple, numpy.ndarray} or any(getattr(v, "ndim", 1) < 1 for v in values):
        return values
    if kinds == {numpy.ndarray} and {(v.ndim, v.dtype.kind in "biuf") for v in values} == {
        (1, True)
    }:
        items = from_array(name, numpy.concatenate(values))
    else:
        items = _from_objects(f"an item of {name}", list(itertools.chain.from_iterable(values)))
    return _lists(items, list(map(len, values)), lambda: list(map(_as_python, values)))


def _as_python(value: Any) -> Any:
    """With lists for the arrays that pandas reads from Parquet."""
    if isinstance(value, dict):
        return {key: _as_python(item) for key, item in value.items()}
    value = value.tolist() if is_array(value) else value
    return list(map(_as_python, value)) if type(value) is list else value


def _lists(items: Any, counts: Any, as_objects: Callable[[], list[Any]]) -> Any:
    """Lists of anything but numbers, or of lists of one length, are left to Python."""
    if isinstance(items, Lists) and items.is_even:
        items = items.stacked("")
    if isinstance(items, list) and not items:  # whose type is unknown
        items = torch.empty(0, device=HOST)
    if not isinstance(items, Tensor):
        return as_objects()
    return Lists(items.contiguous(), running_sum(counts))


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
