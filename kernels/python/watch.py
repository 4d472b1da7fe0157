"""Looks for edits in containers, tensors and memory."""

from __future__ import annotations

import ctypes
import itertools
import operator

from torch import Tensor

from .memory import at

_PIECE_BYTES = 2**20
_STATE_WORDS = 6  # of `State` in cpu/bindings_watch.cpp


def digests(addresses: int, sizes: int, count: int, out: int) -> None:
    """Unlike the extension's, they are valid only within this process."""
    found = list(map(_digest, at(addresses, count).tolist(), at(sizes, count).tolist()))
    words = at(out, count)
    words.copy_(words.new_tensor(found))


def _digest(address: int, size: int) -> int:
    state = 0
    for done in range(0, size, _PIECE_BYTES):
        state = hash((state, ctypes.string_at(address + done, min(_PIECE_BYTES, size - done))))
    return state


def contents(containers: list[object]) -> list[object]:
    found: list[object] = []
    for container in containers:
        found.append(container)
        if isinstance(container, dict):
            found += itertools.chain.from_iterable(dict.items(container))
        elif isinstance(container, list):
            found += list.__iter__(container)
    return found


def same_contents(containers: list[object], then: list[object]) -> bool:
    now = contents(containers)
    return len(now) == len(then) and all(map(operator.is_, now, then))


def same_states(tensors: list[Tensor], states: int, version_attribute: str) -> bool:
    rows = at(states, len(tensors) * _STATE_WORDS).view(-1, _STATE_WORDS)[:, :4].tolist()
    return all(
        (version < 0 or getattr(tensor, version_attribute) == version)
        and (address < 0 or tensor.data_ptr() == address)
        and (elements < 0 or tensor.numel() == elements)
        and (grad < 0 or tensor.requires_grad == grad)
        for tensor, (version, address, elements, grad) in zip(tensors, rows, strict=True)
    )
