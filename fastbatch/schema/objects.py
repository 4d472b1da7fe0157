"""Python objects in samples: strings, lists of numbers, NumPy values. They stay on the host."""

from __future__ import annotations

import copy
from collections.abc import MutableMapping, MutableSequence
from typing import Any, TypeVar

from torch import Tensor

from ..base.arguments import is_array

T = TypeVar("T")
MAX_DEPTH = 32
ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})


def deeper(depth: int, name: str) -> int:
    """Return the depth inside the container `name`. A cycle runs into the limit too."""
    if depth >= MAX_DEPTH:
        shown = name if len(name) <= 60 else name[:60] + "..."
        raise ValueError(
            f"{shown} is nested more than {MAX_DEPTH} containers deep, or contains itself."
        )
    return depth + 1


def snapshot(value: Any, name: str = "", depth: int = 0) -> object:
    """Copy built-in containers, arrays and tensors, so that an edit of one reaches no other.

    Objects of other classes are shared, as PyG shares them: they may not be copyable.
    """
    kind = type(value)
    if kind is list or kind is tuple:
        if ATOMS.issuperset(map(type, value)):
            return kind(value)
        depth = deeper(depth, name)
        return kind([snapshot(item, name, depth) for item in value])
    if kind is dict:
        depth = deeper(depth, name)
        return {key: snapshot(item, name, depth) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy.copy(value) if kind is set or kind is bytearray or is_array(value) else value


def copy_mapping(mapping: T) -> T:
    """Copy a container but not its values. `copy.copy` alone would share a dict that it wraps."""
    clone = copy.copy(mapping)
    for name, value in list(getattr(clone, "__dict__", {}).items()):
        if isinstance(value, MutableMapping | MutableSequence):
            vars(clone)[name] = copy.copy(value)
    return clone


def spread(count: int, most: int) -> list[int]:
    """Up to `most` positions out of `count`, evenly from the first to the last."""
    return sorted({i * (count - 1) // (most - 1) for i in range(most)}) if count else []
