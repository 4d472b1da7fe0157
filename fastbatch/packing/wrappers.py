"""Columns that say how they are to be collated: `Ragged` and `Convert`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import Requested, is_array, is_pandas, unlabelled
from ..kernels.cpu import HOST
from ..kernels.table import Column, Conversion, Kind
from ..schema.builder import Builder
from ..schema.columns import FLOATS, check_conversion
from ..schema.nodes import Node, SequencesNode
from .tensors import concatenate, from_array


class Ragged:
    """A column of sequences, each `[length, ...]`: tensors, arrays or lists of numbers.

    A batch is `(padded, lengths)`: `[B, longest, ...]` with zeros after each sequence, as from
    `pad_sequence(batch_first=True)`, and int64 `[B]`. With `flat`, it is `(values, cu_seqlens)`:
    `[total, ...]` and int32 `[B + 1]`, as variable-length attention takes them.

    >>> fastbatch.pack(fastbatch.Ragged([[1, 2], [3]])).collate([1, 0]).padded.tolist()
    [[3, 0], [1, 2]]
    """

    def __init__(self, rows: Iterable[Any], flat: bool = False) -> None:
        if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            raise TypeError(f"Ragged takes a list of sequences, not {type(rows).__name__}.")
        self.rows, self.flat = list(rows), bool(flat)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self, indices)


class Convert:
    """A column that is stored small, and gathered as `(row.to(dtype) - mean) / std`.

    Args:
        column: A tensor or array `[N, ...]`, a list of such rows, or a `Ragged`.
        dtype: A float type; or int32 or int64, if that holds every value of the column's type.
            16-bit floats are computed in float32, and rounded once.
        mean, std: In the stored units, so up to 255 for images. They broadcast against a row as in
            torch. Where that fails, one value for each of a row's first dimension will do too.

    >>> pixels = torch.tensor([[0, 255]], dtype=torch.uint8)
    >>> fastbatch.pack(fastbatch.Convert(pixels, torch.float32, 127.5, 127.5)).collate([0])
    tensor([[-1.,  1.]])
    """

    def __init__(self, column: Any, dtype: torch.dtype, mean: Any = None, std: Any = None) -> None:
        if dtype not in (*FLOATS, torch.int32, torch.int64):
            raise TypeError(f"Convert makes 16- to 64-bit floats, int32 or int64, not {dtype!r}.")
        if not dtype.is_floating_point and (mean is not None or std is not None):
            raise ValueError(f"mean and std need a float dtype, not {dtype}.")
        self.column, self.dtype, self.mean, self.std = column, dtype, mean, std

    def __len__(self) -> int:
        return len(self.column)

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self, indices)


def add_ragged(builder: Builder, name: str, ragged: Ragged, rows: Tensor | None) -> Node:
    chosen = ragged.rows if rows is None else [ragged.rows[i] for i in rows.tolist()]
    builder.expect(name, len(chosen))
    if set(map(type, chosen)) != {Tensor}:
        chosen = [_as_sequence(f"{name} of sample {i}", row) for i, row in enumerate(chosen)]
    if scalars := [i for i, row in enumerate(chosen) if row.dim() == 0]:
        raise ValueError(f"{name} of sample {scalars[0]} is one number, not a sequence.")
    data, _, offsets = concatenate(builder, name, chosen, 0)
    level = builder.level(offsets)
    values = builder.column(
        Column(name, data, level, kind=Kind.COPY if ragged.flat else Kind.STACK)
    )
    ends = (
        builder.generated(Kind.PTR, level, torch.int32)
        if ragged.flat
        else builder.generated(Kind.COUNTS, level)
    )
    return SequencesNode((values, ends), ragged.flat)


def _as_sequence(name: str, row: object) -> Tensor:
    row = unlabelled(row)
    if isinstance(row, Tensor) or is_array(row):
        return row if isinstance(row, Tensor) else from_array(name, row)
    try:
        return torch.tensor(row, device=HOST)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is no sequence of numbers: {error}") from None


def converted(name: str, column: Column, convert: Convert) -> Column:
    check_conversion(name, column.data.dtype, convert.dtype)
    if column.convert is not None:
        raise TypeError(f"{name} is converted twice.")
    if convert.mean is None and convert.std is None:
        same = convert.dtype == column.data.dtype
        return column if same else column._replace(convert=Conversion(convert.dtype))
    exact, row = torch.promote_types(convert.dtype, torch.float32), column.data.shape[1:]
    mean = _moment(f"The mean of {name}", 0 if convert.mean is None else convert.mean, exact, row)
    std = _moment(f"The std of {name}", 1 if convert.std is None else convert.std, exact, row)
    if not std.all():
        raise ValueError(f"The std of {name} has a zero, which would make every batch infinite.")
    return column._replace(convert=Conversion(convert.dtype, torch.stack([mean, std])))


def _moment(name: str, value: Any, dtype: torch.dtype, row: torch.Size) -> Tensor:
    """One number for each value of a row."""
    try:
        given = torch.as_tensor(
            value.tolist() if is_pandas(value) else value, dtype=dtype, device=HOST
        ).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be numbers: {error}") from None
    if not given.isfinite().all():
        raise ValueError(f"{name} is not finite.")
    shapes = [given.shape, (*given.shape, *[1] * (len(row) - 1))][: 1 + (given.dim() == 1)]
    for shape in shapes:
        try:
            return given.reshape(shape).expand(1, *row).flatten()
        except RuntimeError:
            continue
    raise ValueError(f"{name} has shape {list(given.shape)}, but a row has shape {list(row)}.")
