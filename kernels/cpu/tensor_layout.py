"""Finds where torch keeps a tensor's address, shape and dtype, so that C++ can compare them.

Asking each of a dataset's tensors through Python takes longer than reading all of their bytes. The
extension does not link to torch, so the places are found in a tensor whose values are known.
"""

from __future__ import annotations

import ctypes
import functools

import torch

from ..extension import native
from ..torch_internals import address_of

MAX_DIMS = 5  # torch keeps more sizes than these elsewhere
_MAX_WORDS = 24


@functools.cache
def is_known() -> bool:
    """Whether all the places were found. The extension then has them."""
    with torch.inference_mode(False):
        tensor = torch.empty(1_018, dtype=torch.int16, device="cpu")[17:].view(7, 11, 13)
    storage = tensor.untyped_storage()
    try:
        own = _words(address_of(tensor), tensor.numel())
        held = _words(address_of(storage), storage.nbytes())
        first = own.index(address_of(storage))  # the counts of references come before it
        if not {*tensor.shape, *tensor.stride(), tensor.storage_offset()} <= set(own[first:]):
            return False
        pointer = len(_words(id(tensor), address_of(tensor))) - 1
        data = held.index(storage.data_ptr())
    except ValueError:
        return False
    native.set_tensor_layout(pointer, first, len(own), first, data, len(held) - 1)
    return True


def _words(address: int, last: int) -> list[int]:
    """Those from `address` on, up to the first that equals `last`."""
    words: list[int] = []
    while words[-1:] != [last]:
        if len(words) == _MAX_WORDS:
            raise ValueError(last)
        words.append(ctypes.c_uint64.from_address(address + 8 * len(words)).value)
    return words
