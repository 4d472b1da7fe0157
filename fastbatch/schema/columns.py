"""A column as plain values, and the conversions that it may have."""

from __future__ import annotations

import math
import zlib
from typing import TypedDict

import torch
from torch import Tensor

from ..kernels.table import Column, Compact, Conversion, DenseRow, Kind, Padding

MAX_MULTIPLE = 2**24  # that sequences are padded to
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.int32,
    torch.uint32,
    torch.int64,
)


def check_conversion(name: str, source: torch.dtype, target: torch.dtype) -> None:
    if target in FLOATS:
        allowed = source in FLOATS + _INTEGERS
    else:
        allowed = source in {torch.int32: _INTEGERS[:-2], torch.int64: _INTEGERS}.get(target, ())
    if not allowed:
        raise TypeError(
            f"{name} is {source}, which Convert does not turn into {target}: values could be lost. "
            "Convert it yourself before packing."
        )


def check_padding(column: Column) -> None:
    """Raise unless the output's dtype holds the pad value. A float type may round it."""
    value, dtype = column.padding.value, column.dtype
    if value == 0:
        return
    try:
        held = torch.tensor(value, dtype=dtype, device="cpu").item()
    except (RuntimeError, OverflowError, ValueError):
        held = None
    rounded = (
        dtype.is_floating_point and held is not None and math.isfinite(held) == math.isfinite(value)
    )
    if (held != value and not rounded) or dtype.itemsize > 8:
        raise ValueError(
            f"{column.name} is {dtype}, which cannot be padded with {value}. Choose another value, "
            "or widen it as it is gathered: fastbatch.Convert(column, torch.int64)."
        )


def pair_dtype(dtype: torch.dtype, places: int = 0) -> torch.dtype:
    """Of the data of a `SCATTER` column with such values, and so many places in a sample."""
    return torch.int64 if dtype.itemsize > 4 or places > 2**31 else torch.int32


class Encoded(TypedDict):
    """All that a stored column has besides its data. Pickles have it under these keys."""

    name: str
    kind: int
    level: int
    dim: int
    shifts: tuple[int, ...]
    dtype: torch.dtype  # of the data
    convert: tuple[torch.dtype, Tensor | None] | None
    padding: tuple[float, bool, int]
    row: tuple[torch.dtype, tuple[int, ...]] | None
    side: int | None
    closed: bool
    compact: tuple[torch.dtype, int] | None


def encode(column: Column) -> Encoded:
    """What pickles, files and the check of schemas all start from."""
    return {
        "name": column.name,
        "kind": int(column.kind),
        "level": column.level,
        "dim": column.dim,
        "shifts": column.shifts,
        "dtype": column.data.dtype,
        "convert": None if column.convert is None else (column.dtype, column.convert.moments),
        "padding": (*column.padding,),
        "row": column.row and (*column.row,),
        "side": column.side,
        "closed": column.closed,
        "compact": column.compact and (*column.compact,),
    }


def decode(encoded: Encoded, data: Tensor) -> Column:
    """`data` may be viewed as another dtype of the same size."""
    convert = None
    if given := encoded.get("convert"):  # which pickles of format 1 lack
        convert = Conversion(given[0], None if given[1] is None else given[1].cpu())
    layout = encoded["level"], encoded["dim"], encoded["shifts"]
    column = Column(
        encoded["name"], data.view(encoded["dtype"]), *layout, Kind(encoded["kind"]), convert
    )
    if "row" not in encoded:  # the rest has come with format 3
        return column
    padding, row = Padding(*encoded["padding"]), encoded["row"] and DenseRow(*encoded["row"])
    compact = encoded["compact"] and Compact(*encoded["compact"])
    return column._replace(
        padding=padding, row=row, side=encoded["side"], closed=encoded["closed"], compact=compact
    )


def describe(column: Column) -> str:
    """What must be equal in columns that are joined. Levels and shifts depend on the samples."""
    encoded = encode(column)
    if not column.has_data:
        return f"a {Kind(encoded['kind']).name.lower()} vector"
    stored = column if column.compact else column.data  # each shard has its own narrowest form
    shape = ["*" if d == encoded["dim"] else str(n) for d, n in enumerate(stored.shape)]
    text = f"{stored.dtype}[{', '.join(shape)}]"
    if encoded["convert"] is not None:
        dtype, moments = encoded["convert"]
        checksum = moments is not None and zlib.crc32(repr(moments.tolist()).encode())
        text += f" as {dtype}" + (f", normalized by moments {checksum:08x}" if checksum else "")
    if column.row is not None:
        text = f"sparse {column.row.dtype}{list(column.row.shape)}"
    if column.side is not None:
        return f"{text} for each pair of nodes"
    if column.kind == Kind.STACK and column.padding == Padding():
        return f"{text}, padded"
    return text if column.padding == Padding() else f"{text} with {column.padding}"
