"""The attributes of the samples' own containers, which every batch gets."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ..schema.objects import copy_mapping
from .fingerprint import fingerprint


def common_container(name: str, samples: Sequence[Any]) -> Any:
    """Return the first sample with only those attributes that all samples share.

    A stock batch has its own first sample's. So a public one that differs is refused, unless it
    only mirrors an item. The others become None.
    """
    first, cleared = samples[0], []
    for key, value in getattr(first, "__dict__", {}).items():
        if _holds_items(first, value):
            continue
        if isinstance(first, Mapping) and key in first and first[key] is value:
            cleared.append(key)
            continue
        wanted = _print(value)
        others = (getattr(sample, "__dict__", {}).get(key) for sample in samples)
        differs = (i for i, own in enumerate(others) if own is not value and _print(own) != wanted)
        if (at := next(differs, None)) is not None and not key.startswith("_"):
            raise ValueError(
                f"The samples of {name} are {type(first).__name__} objects, and samples 0 and {at} "
                f"differ in the attribute {key!r}, of which a batch has only one. Make it an item "
                "of the sample, or return a plain dict or list."
            )
        cleared += [key] * (at is not None)
    if not cleared:
        return first
    clone = copy_mapping(first)
    vars(clone).update(dict.fromkeys(cleared))
    return clone


def _print(value: object) -> object:
    return list(value) if isinstance(value, Mapping) else None, fingerprint([value])


def _holds_items(container: Any, value: object) -> bool:
    """Whether `value` is what the container keeps its items, or its keys, in."""
    if not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes):
        return False
    return len(value) == len(container) and all(map(operator.is_, value, container))
