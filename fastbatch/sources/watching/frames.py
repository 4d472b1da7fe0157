"""Where pandas keeps a frame's or a series' values, and whether those of polars are the same."""

from __future__ import annotations

from typing import Any

from ...base.arguments import is_array
from ..tables_internals import arrays_in, storage_of


def parts(frame: Any) -> list[object]:
    """The objects that it is made of. An edit replaces one of them, or writes to an array."""
    found = list(frame.axes)
    for block in arrays_in(frame):
        found += [block] if is_array(block) else storage_of(block)
    return found


def identity(frame: Any) -> list[int]:
    return list(map(id, parts(frame)))


def arrays(frame: Any) -> list[Any]:
    """Those of its parts that can be written, with the samples first."""
    return [part.T for part in parts(frame) if is_array(part)]


def has_others(frame: Any) -> bool:
    """Whether it has columns that are no plain arrays, as those in Arrow's memory."""
    return not all(map(is_array, arrays_in(frame)))


def same_polars(clone: Any, data: Any) -> bool:
    """An edit copies the memory that the two share. `equals` alone passes over a cast."""
    types = (each.dtypes if hasattr(each, "columns") else each.dtype for each in (clone, data))
    return bool(next(types) == next(types) and clone.equals(data))
