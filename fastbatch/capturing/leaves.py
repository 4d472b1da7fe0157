"""A batch or a step's output as a flat list, and the way back."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..schema.containers import is_record, items_of, list_like, with_items
from ..schema.graph_support import graph_support, is_graph


class Flat(NamedTuple):
    leaves: list[Any]
    keys: list[Hashable]  # each leaf's, in its own container
    containers: list[tuple[Hashable, type, int]]  # each with its key and its length


def flatten(value: object) -> Flat:
    flat = Flat([], [], [])
    _add(flat, None, value)
    return flat


def _add(flat: Flat, key: Hashable, value: object) -> None:
    if isinstance(value, Tensor) or (items := _items(value)) is None:
        flat.leaves.append(value)
        flat.keys.append(key)
        return
    flat.containers.append((key, type(value), len(items)))
    for name, item in items.items():
        _add(flat, name, item)


def _items(value: Any) -> Mapping[Any, Any] | None:
    """None for a leaf. A list with a Python value for each sample is one."""
    if type(value) is dict:
        return value
    if isinstance(value, list | tuple):
        if isinstance(value, list) and all(isinstance(item, str | float) for item in value):
            return None
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_graph(value):
        return graph_support().fields_by_type(value)
    return items_of(value) if isinstance(value, Mapping) or is_record(value) else None


def rebuilt(like: Any, leaves: Iterator[object]) -> Any:
    """Return new containers of the same kinds around other leaves."""
    if isinstance(like, Tensor) or (items := _items(like)) is None:
        return next(leaves)
    values = {key: rebuilt(item, leaves) for key, item in items.items()}
    if is_graph(like):
        for kind, fields in graph_support().fields_by_type(graph := copy.copy(like)).items():
            fields.update(values[kind])
        return graph
    if not isinstance(like, list | tuple):
        return with_items(like, values)
    made = list(values.values())
    return type(like)(*made) if hasattr(like, "_fields") else list_like(like, made)
