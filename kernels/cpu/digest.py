"""Launchers of the checksum of host memory, which is for comparisons within one process."""

from __future__ import annotations

import array

from torch import Tensor

from ..extension import native


def digest(tensor: Tensor) -> int:
    """Return a checksum of a plain host tensor's values."""
    data = tensor.contiguous()
    return digest_at(data.data_ptr(), data.nbytes)


def digest_at(address: int, size: int) -> int:
    words = array.array("q", [address, size, 0])
    at = words.buffer_info()[0]
    native.digests(at, at + 8, 1, at + 16)
    return words[2]
