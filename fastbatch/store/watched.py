"""A dataset, its store, and the record that shows whether the one is still the other."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..sources.datasets import is_empty
from ..stages.transforms import attaching
from .api import options_of, pack
from .changes import Changes
from .store import Store

_PLACING = {"device", "backend", "resident"}  # the options that act on a store with no samples


class Watched(NamedTuple):
    data: Any
    options: dict[str, Any]  # of `pack`
    store: Store
    changes: Changes | None  # which no pickle holds

    @classmethod
    def of(cls, data: object, options: dict[str, Any], **placing: Any) -> Watched:
        changes = Changes(data, options)
        copies = {"copy": True} if changes.should_copy() else {}
        changes.record(store := pack_split(data, **{**options, **placing, **copies}))
        return cls(data, options, store, changes)

    def again(self) -> Watched:
        """Pack the dataset as it is now, on the same device."""
        return Watched.of(self.data, self.options, device=self.store.device)

    def current(self) -> Watched:
        """Return itself, unless the dataset may have been edited."""
        if self.changes is not None:
            return self.again() if self.changes.found() else self
        if not (self.options.get("freeze") or self.options.get("copy")):
            return self.again()
        (changes := Changes(self.data, self.options)).record(self.store)
        return self._replace(changes=changes)


def pack_split(data: object, **options: Any) -> Store:
    """`pack`, except that a dataset with no samples gives a store with none."""
    no_columns = type(data) in (tuple, dict) and not data
    if isinstance(data, Store) or no_columns or not is_empty(data):
        return pack(data, **options)
    attaching.check(options.pop("transform", None))
    options_of(**options)
    return pack([0], **{key: options[key] for key in options.keys() & _PLACING}).subset([])
