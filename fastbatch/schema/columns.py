"""A column as plain values, and the conversions that it may have."""

from __future__ import annotations

import torch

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
