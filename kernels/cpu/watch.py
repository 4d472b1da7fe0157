"""Launchers of the C++ that looks for edits in containers, tensors and memory."""

from __future__ import annotations

import array
from typing import TypeVar

import torch
from torch import Tensor

from ..extension import native
from ..torch_internals import VERSION_ATTRIBUTE, address_of, version_of

T = TypeVar("T")


def digests(addresses: Tensor, sizes: Tensor) -> Tensor:
    """Return a checksum for each range of host memory. All three are int64, of one shape."""
    addresses, sizes = addresses.contiguous(), sizes.contiguous()
    out = torch.empty_like(addresses)
    native.digests(addresses.data_ptr(), sizes.data_ptr(), out.numel(), out.data_ptr())
    return out


def digest(tensor: Tensor) -> int:
    """Return a checksum of a plain host tensor's values."""
    data = tensor.contiguous()
    return digest_at(data.data_ptr(), data.nbytes)


def digest_at(address: int, size: int) -> int:
    words = array.array("q", [address, size, 0])
    at = words.buffer_info()[0]
    native.digests(at, at + 8, 1, at + 16)
    return words[2]


def contents(containers: list[T]) -> list[object]:
    """Return what some dicts and lists hold now, for `same_contents`."""
    return native.contents(containers)


def same_contents(containers: list[T], then: list[object]) -> bool:
    """Whether the containers still hold the very same objects, in the same order."""
    return native.same_contents(containers, then)


def states(tensors: list[Tensor], views: list[Tensor]) -> Tensor:
    """Return a `State` of bindings_watch.cpp for each of `tensors + views`.

    `views` share the version of a tensor that is watched in full.
    """
    rows = array.array("q")
    for group, in_full in ((tensors, True), (views, False)):
        for t in group:
            version = version_of(t) if in_full and not t.is_inference() else -1
            grad = t.requires_grad if t.is_floating_point() or t.is_complex() else -1
            if type(t) is Tensor and t.layout is torch.strided:
                elements, storage = t.numel() if in_full else -1, address_of(t.untyped_storage())
                rows.extend((version, t.data_ptr(), elements, grad, address_of(t), storage))
            else:  # it has no memory of its own
                rows.extend((version, -1, -1, grad, address_of(t), 0))
    return torch.frombuffer(rows or array.array("q", [0]), dtype=torch.int64)


def same_states(tensors: list[Tensor], then: Tensor) -> bool:
    """Whether the tensors have the versions, addresses, sizes and `requires_grad` of `then`."""
    return native.same_states(tensors, then.data_ptr(), VERSION_ATTRIBUTE)
