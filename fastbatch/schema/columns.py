"""A column as plain values, and the conversions that it may have."""

from __future__ import annotations

import zlib
from typing import TypedDict

import torch
from torch import Tensor

from ..kernels.table import Column, Conversion, Kind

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


class Encoded(TypedDict):
    """All that a stored column has besides its data. Pickles have it under these keys."""

    name: str
    kind: int
    level: int
    dim: int
    shifts: tuple[int, ...]
    dtype: torch.dtype  # of the data
    convert: tuple[torch.dtype, Tensor | None] | None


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
    }


def decode(encoded: Encoded, data: Tensor) -> Column:
    """`data` may be viewed as another dtype of the same size."""
    convert = None
    if given := encoded.get("convert"):  # which pickles of format 1 lack
        convert = Conversion(given[0], None if given[1] is None else given[1].cpu())
    layout = encoded["level"], encoded["dim"], encoded["shifts"]
    return Column(
        encoded["name"], data.view(encoded["dtype"]), *layout, Kind(encoded["kind"]), convert
    )


def describe(column: Column) -> str:
    """What must be equal in columns that are joined. Levels and shifts depend on the samples."""
    encoded = encode(column)
    if not column.has_data:
        return f"a {Kind(encoded['kind']).name.lower()} vector"
    shape = ["*" if d == encoded["dim"] else str(n) for d, n in enumerate(column.data.shape)]
    text = f"{encoded['dtype']}[{', '.join(shape)}]"
    if encoded["convert"] is not None:
        dtype, moments = encoded["convert"]
        checksum = moments is not None and zlib.crc32(repr(moments.tolist()).encode())
        text += f" as {dtype}" + (f", normalized by moments {checksum:08x}" if checksum else "")
    return text
