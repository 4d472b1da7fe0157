"""Launchers of the C++ that looks for edits in containers, tensors and memory."""

from __future__ import annotations

from typing import Any

import _fastbatch_cpu as native
import torch
from torch import Tensor


def digests(addresses: Tensor, sizes: Tensor) -> Tensor:
    """Return a checksum for each range of host memory. All three are int64, of one shape."""
    addresses, sizes = addresses.contiguous(), sizes.contiguous()
    out = torch.empty_like(addresses)
    native.digests(addresses.data_ptr(), sizes.data_ptr(), out.numel(), out.data_ptr())
    return out


def contents(containers: list[Any]) -> list[Any]:
    """Return what some dicts and lists hold now, for `same_contents`."""
    return native.contents(containers)


def same_contents(containers: list[Any], then: list[Any]) -> bool:
    """Whether the containers still hold the very same objects, in the same order."""
    return native.same_contents(containers, then)


def states(tensors: list[Tensor]) -> Tensor:
    """Return the tensors' versions and addresses now, for `same_states`."""
    rows = []
    for tensor in tensors:
        version = -1 if tensor.is_inference() else tensor._version
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            rows.append(
                (version, tensor.data_ptr(), tensor._cdata, tensor.untyped_storage()._cdata)
            )
        else:  # it has no memory of its own
            rows.append((version, -1, 0, 0))
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def same_states(tensors: list[Tensor], then: Tensor) -> bool:
    """Whether no in-place operation has touched the tensors, and none has moved."""
    return native.same_states(tensors, then.data_ptr())
