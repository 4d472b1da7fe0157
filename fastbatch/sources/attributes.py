"""The attributes of the samples' own containers, which every batch gets."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from ..schema.objects import copy_mapping
from .fingerprint import fingerprint


def common_container(name: str, samples: Sequence[Any]) -> Any:
    """Return the first sample with only those attributes that all samples share.

    A stock batch has its own first sample's. So a public one that differs is refused, unless it
    only mirrors an item. The others become None.
    """
    first, cleared = samples[0], []
    if not isinstance(first, MutableMapping | MutableSequence) or not hasattr(first, "__dict__"):
        return first
    try:
        empty = vars(_emptied(first))
    except (TypeError, AttributeError):  # a batch is then a plain container
        return first
    for key, value in vars(first).items():
        if isinstance(first, Mapping) and key in first and first[key] is value:
            cleared.append(key)
            continue
        if (wanted := _print(value)) != _print(empty.get(key)):  # it keeps the items
            continue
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


def _emptied(container: Any) -> Any:
    clone = copy_mapping(container)
    clone.clear()
    return clone
