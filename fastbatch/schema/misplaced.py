"""Finds a wrapper inside a sample, where a batch would merely list it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import Subset

from ..base.arguments import BaseDataset
from .containers import is_record, items_of
from .graph_support import is_graph
from .objects import ATOMS, MAX_DEPTH


def refuse_datasets(value: Any, name: str, seen: dict[int, object], depth: int = 0) -> None:
    """Raise if `value` is or holds one. `seen` keeps what it has visited alive, for its id."""
    if isinstance(value, BaseDataset):
        value.refuse_in(name)
    items = _inside(value) if id(value) not in seen and depth < MAX_DEPTH else ()
    if not ATOMS.issuperset(map(type, items)):
        seen[id(value)] = value
        for item in items:
            refuse_datasets(item, name, seen, depth + 1)


def _inside(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Subset):
        return [value.dataset]
    if is_graph(value):
        return value.to_dict().values()
    value = items_of(value) if is_record(value) else value
    return value.values() if isinstance(value, Mapping) else ()
