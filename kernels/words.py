"""Moves and converts rows of any dtype in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from .table import Column, Conversion

WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_words(data: Tensor) -> Tensor:
    """View `data` as integers of its size: torch cannot index or copy every dtype as itself."""
    return data.view(WORDS.get(data.element_size(), data.dtype))


def select(data: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`index_select` for every dtype."""
    out = data.new_empty((*data.shape[:dim], len(rows), *data.shape[dim + 1 :]))
    torch.index_select(as_words(data), dim, rows, out=as_words(out))
    return out


def converted(convert: Conversion | None, values: Tensor) -> Tensor:
    if convert is None:
        return values
    dtype, moments = convert
    if moments is None:
        return values.to(dtype)
    mean, std = moments.to(values.device).view(2, *values.shape[1:])
    return values.to(moments.dtype).sub_(mean).div_(std).to(dtype)


def values_of(column: Column, stored: Tensor) -> Tensor:
    """Return some rows of a column's data as they are in a batch, before any shift."""
    if column.one_hot:
        stored = stored.int() == torch.arange(column.one_hot, device=stored.device)
    return converted(column.conversion, stored)


def widened(column: Column) -> Column:
    """Return a column that holds its values as they are, for code that reads them."""
    if column.compact is None:
        return column
    return column._replace(data=values_of(column, column.data), compact=None)
