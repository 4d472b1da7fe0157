"""What packing asks about a column's values."""

from __future__ import annotations

import torch
from torch import Tensor

from ..words import as_words
from .memory import CONVERTED, at

_BLOCK = 2**20  # values at a time, which bounds the temporaries


def extremes(
    number: int, data: int, outer: int, width: int, offsets: int, count: int, lows: int, highs: int
) -> None:
    limits, ends = torch.iinfo(torch.int64), at(offsets, count + 1)
    least, greatest = at(lows, count).fill_(limits.max), at(highs, count).fill_(limits.min)
    total, step = int(ends[-1]), _BLOCK // max(outer * width, 1) + 1
    values = at(data, outer * total * width, CONVERTED[number]).view(outer, total, width)
    for first in range(int(ends[0]), total if values.numel() else 0, step):
        block = values[:, first : first + step]
        rows = torch.arange(first, first + block.shape[1], device="cpu")
        samples = torch.searchsorted(ends, rows, right=True) - 1
        least.scatter_reduce_(0, samples, block.amin((0, 2)).long(), "amin")
        greatest.scatter_reduce_(0, samples, block.amax((0, 2)).long(), "amax")


def narrow(wide: int, small: int, one_hot: int, values: int, count: int, out: int) -> bool:
    given, dtype = at(values, count, CONVERTED[wide]), CONVERTED[small]
    result = _places(given.view(-1, one_hot), dtype) if one_hot else _narrowed(given, dtype)
    if result is not None and out:
        at(out, len(result), dtype).copy_(result)
    return result is not None


def _narrowed(values: Tensor, dtype: torch.dtype) -> Tensor | None:
    if dtype.is_floating_point:  # processors differ in what they make of NaN and subnormals
        normal = (values.abs() >= torch.finfo(dtype).tiny) | (values == 0)
        result = values.where(normal, 1).to(dtype)
    elif values.is_floating_point():  # a conversion out of range is undefined
        limits = torch.iinfo(dtype)
        result = values.double().nan_to_num().clamp(limits.min, limits.max).to(dtype)
    else:
        result = values.to(dtype)
    return result if torch.equal(as_words(result.to(values.dtype)), as_words(values)) else None


def _places(rows: Tensor, dtype: torch.dtype) -> Tensor | None:
    """That of each row's only 1, or the width for none."""
    ones = rows == 1
    counts = ones.sum(1)
    if not torch.equal(as_words(ones.to(rows.dtype)), as_words(rows)) or (counts > 1).any():
        return None
    return ones.view(torch.uint8).argmax(1).where(counts == 1, rows.shape[1]).to(dtype)


def prefer_huge_pages(address: int, size: int) -> None:
    """This is advice to the system, which Python cannot give for memory that it has not mapped."""


release = prefer_huge_pages


def catch_bus_errors() -> None:
    """Only the C++ kernel can."""
