"""Every use of a private part of pandas and of Hugging Face's datasets.

tests/test_internals.py says what each relies on.
"""

from __future__ import annotations

from typing import Any


def indices_of(dataset: Any) -> Any:
    """The rows of its Arrow table that a shuffled or filtered `Dataset` has, or None for all."""
    return None if dataset._indices is None else dataset._indices.column(0)


def arrays_in(frame: Any) -> list[Any]:
    """What a pandas frame keeps its columns in. Asking it for them takes 10 us a column."""
    return [block.values for block in frame._mgr.blocks]


def column_arrays(frame: Any) -> list[Any]:
    """The same for each column in turn."""
    return list(frame._iter_column_arrays())


def storage_of(array: Any) -> list[Any]:
    """What one of pandas' extension arrays keeps its values in."""
    held = [value for name, value in vars(array).items() if name != "_cache"]
    return [array._ndarray, array.dtype] if hasattr(array, "_ndarray") else held
