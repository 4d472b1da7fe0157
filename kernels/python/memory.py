"""Host memory by its address, as the extension takes it. Only kernels/ vouches for one."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

# In the order of `Number` in cpu/kernels.h: those that can be shifted, and those that convert.
NUMBERS = (
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
)
CONVERTED = (*NUMBERS, torch.uint16, torch.uint32, torch.float16, torch.bfloat16)
# One type for all sizes, since ctypes would make one for each.
_Bytes = ctypes.c_char * 2**56


def at(address: int, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """View `count` values. The view does not keep them alive."""
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(_Bytes.from_address(address), dtype=dtype, count=count)
