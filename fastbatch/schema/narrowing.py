"""Conversions to a narrower float type: none may overflow, or lose digits before it centres."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..base import memory
from ..kernels.cpu import HOST
from ..kernels.table import Column, Conversion
from ..kernels.words import converted, select

_PIECE = 2**18  # values are converted at a time
_BEYOND_FLOAT32 = torch.float64, torch.int64, torch.int32, torch.uint32
_FAR = 16  # deviations from zero. A mean that is nearer costs at most four of float32's bits.


def normalized(column: Column, dtype: torch.dtype, mean: Tensor, std: Tensor) -> Column:
    """Return it as `(row - mean) / std`. Those are float64 `[width]`, or the mean is int64.

    The kernels narrow first. Where that would show, the column is converted now. The choice goes
    by the moments and not by the data, so that all shards make the same.
    """
    source, moments = column.data.dtype, torch.stack([mean.double(), std])
    exact, scale = torch.promote_types(dtype, torch.float32), std.abs()
    far = (moments[0].abs() > _FAR * scale) & (source in _BEYOND_FLOAT32)
    if exact == torch.float64:
        now = source == torch.int64 and bool((far & (moments[0].abs() > 2**53)).any())
    else:
        extreme = (scale > 2.0**64) | (scale < 2.0**-64) | (moments[0].abs() > 2.0**64)
        now = bool((far | extreme).any())
    if not now:
        return column._replace(convert=Conversion(dtype, moments.to(exact)))
    data, width, restored = _distinct(column.data, moments)
    mean, std = mean[:width].to(data.device), std[:width].to(data.device)
    with memory.room(data.device, data.numel() * dtype.itemsize):
        out = data.new_empty(data.shape, dtype=dtype)
    step = max(_PIECE // max(width, 1), 1)
    for piece, place in zip(data.split(step), out.split(step), strict=True):
        place.copy_((_centred(piece.reshape(len(piece), width), mean) / std).view(piece.shape))
        _require_finite(column.name, piece, place)
    return column._replace(data=restored(out))


def _centred(values: Tensor, mean: Tensor) -> Tensor:
    if values.dtype != torch.int64:
        return values.double() - mean
    # By halves: float64 does not hold every int64, and a difference of two may wrap round.
    high = mean // 2**32
    return ((values >> 32) - high).double() * 2**32 + ((values & 2**32 - 1) - (mean - high * 2**32))


def narrowed(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, or an error if that overflows."""
    out = values.to(dtype)
    if out is not values:
        _require_finite(name, values, out)
    return out


def require_no_overflow(column: Column, rows: Tensor | None = None) -> None:
    """Read these rows, or all, if the column's dtype has values that its conversion cannot give."""
    convert, data = column.convert, column.data
    if convert is None or not convert.dtype.is_floating_point or not data.numel():
        return
    moments = convert.moments
    if data.is_floating_point():
        if torch.finfo(data.dtype).max <= torch.finfo(convert.dtype).max:
            return
    else:
        limits = torch.iinfo(torch.uint8 if data.dtype == torch.bool else data.dtype)
        ends = torch.tensor([[limits.min], [limits.max]], device=HOST)
        if converted(convert, ends.expand(2, column.width)).isfinite().all():
            return
    if rows is None:
        data, width, _ = _distinct(data, moments)
        convert = convert._replace(moments=None if moments is None else moments[:, :width].clone())
    step = max(_PIECE // data[0].numel(), 1)
    for part in (data if rows is None else rows.to(data.device)).split(step):
        piece = part if rows is None else select(data, 0, part)
        _require_finite(column.name, piece, converted(convert, piece.clone()))


def _require_finite(name: str, values: Tensor, out: Tensor) -> None:
    if out.sum(dtype=torch.float32).isfinite():  # which is quicker to see
        return
    if (lost := out.isinf() & values.double().isfinite()).any():
        raise ValueError(
            f"{name} has the value {values.double()[lost][0].item():g}, which overflows "
            f"{out.dtype}. Give Convert a wider dtype, or a mean and a std that scale it down."
        )


def _distinct(
    data: Tensor, moments: Tensor | None
) -> tuple[Tensor, int, Callable[[Tensor], Tensor]]:
    """Rows that have the values of windows once, their width, and the way back to windows."""
    width = data.shape[1:].numel()
    if len(data) > 1 and 0 < data.stride(0) < width and data[0].is_contiguous():
        period = math.gcd(width, data.stride(0))
        if moments is None or torch.equal(moments[:, period:], moments[:, :-period]):
            count = ((len(data) - 1) * data.stride(0) + width) // period
            rows = data.as_strided((count, period), (period, 1))
            return rows, period, lambda out: out.as_strided(data.shape, data.stride())
    return data, width, lambda out: out
