"""Columns that say how they are to be collated: `Ragged` and `Convert`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..base.arguments import BaseDataset, Requested
from ..base.libraries import is_of, is_series, is_sparse_matrix
from ..formats.upgrades import Pickled, Saved
from ..kernels.table import Column, Conversion, Padding
from ..schema.columns import FLOATS, check_conversion
from ..schema.narrowing import normalized
from .moments import moments_of
from .sequences import padding_of


class Ragged(BaseDataset, Pickled):
    """A column of sequences, each `[length, ...]`: tensors, arrays or lists of numbers.

    A batch is `(padded, lengths)`: `[B, longest, ...]`, as from `pad_sequence(batch_first=True)`,
    and int64 `[B]`. With `flat`, it is `(values, cu_seqlens)`: `[total, ...]` and int32 `[B + 1]`,
    as variable-length attention takes them.

    Args:
        rows: The sequences, or a table's column of lists.
        pad_value: What fills each sequence up. Under `Convert` it is of the new dtype.
        padding_side: "right" or "left".
        pad_to_multiple_of: Round the longest up to a multiple of this.

    >>> fastbatch.pack(fastbatch.Ragged([[1, 2], [3]])).collate([1, 0]).padded.tolist()
    [[3, 0], [1, 2]]
    >>> rows = fastbatch.Ragged([[1, 2], [3]], pad_value=9, padding_side="left")
    >>> fastbatch.pack(rows).collate([1, 0]).padded.tolist()
    [[9, 3], [1, 2]]
    """

    _INSIDE = ("padding",)

    def __init__(
        self,
        rows: Iterable[Any],
        flat: bool = False,
        *,
        pad_value: float = 0,
        padding_side: Literal["left", "right"] = "right",
        pad_to_multiple_of: int | None = None,
    ) -> None:
        if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            raise TypeError(f"Ragged takes a list of sequences, not {type(rows).__name__}.")
        self.padding = padding_of(pad_value, padding_side, pad_to_multiple_of)
        if flat and self.padding != Padding():
            raise ValueError("A flat Ragged has no padding. Leave out flat=True, or its options.")
        whole = is_of(rows, "pyarrow", "Array", "ChunkedArray") or is_of(rows, "polars", "Series")
        whole |= type(rows) is list or is_of(rows, "datasets", "Column")
        self.rows: Any = rows if whole else list(rows)
        self.flat = bool(flat)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self, indices)

    def _to_pickle(self) -> Saved:
        return {"padding": tuple(self.padding)}

    def _from_pickle(self, saved: Saved) -> None:
        self.padding = Padding(*saved["padding"])


class Convert(BaseDataset):
    """A column that is stored small, and gathered as `(row.to(dtype) - mean) / std`.

    Args:
        column: A tensor or array `[N, ...]`, a list of such rows, a numeric frame or a `Ragged`.
        dtype: A float type; or int32 or int64, if that holds every value of the column's type.
            16-bit floats are computed in float32, and rounded once. An overflow raises.
        mean, std: In the stored units, so up to 255 for images. They broadcast against a row as in
            torch. Where that fails, one value for each of a row's first dimension will do too.
            A pandas `Series`, a frame of one row or a dict goes with a frame's columns by label.
            If the mean is over 16 deviations from zero, float64 and 32- or 64-bit integers are
            centred in float64, once, when packing.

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
        return self.column.shape[0] if is_sparse_matrix(self.column) else len(self.column)

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self, indices)


def typed(values: Tensor, dtype: torch.dtype | None) -> Tensor | Convert:
    return values if dtype is None or dtype == values.dtype else Convert(values, dtype)


def converted(name: str, column: Column, convert: Convert, labels: Sequence[str] = ()) -> Column:
    check_conversion(name, column.data.dtype, convert.dtype)
    if column.convert is not None:
        raise TypeError(f"{name} is converted twice.")
    if convert.mean is None and convert.std is None:
        same = convert.dtype == column.data.dtype
        return column if same else column._replace(convert=Conversion(convert.dtype))
    series = getattr(convert.column, "name", None) if is_series(convert.column) else None
    moments = moments_of(name, convert.mean, convert.std, column.data.shape[1:], labels, series)
    return normalized(column, convert.dtype, *moments)
