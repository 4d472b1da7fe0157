"""Watches of one dataset each, for a loader that looks once in each pass."""

from __future__ import annotations

import collections
from collections.abc import Callable, Set
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ...base.arguments import BaseDataset, is_pandas
from ...kernels.cpu.checks import Chosen
from ...schema.objects import spread
from ..reading import is_map_style
from . import frames
from .parts import as_array
from .record import Record
from .watch import Watch

_TRIED = 9  # samples, to learn what reading changes


class Plain:
    """A dataset whose samples are nothing but what it holds. Each look covers all of `rows`."""

    def __init__(
        self, data: Any, size: int, rows: Tensor | None, is_shared: Callable[[Any], bool]
    ) -> None:
        chosen = None if rows is None else as_array(rows)
        opened = not (is_map_style(data) or isinstance(data, BaseDataset))  # only a source reads it
        self._data = data
        self._watch = Watch(data, size, rows=chosen, is_shared=is_shared, opened=opened)
        self.has_copies = self._watch.has_samples or (is_pandas(data) and frames.has_others(data))

    def unchanged(self) -> bool:
        return self._watch.unchanged(self._data)

    def untouched(self, rows: Chosen) -> bool:
        return self._watch.untouched(self._data, rows)

    @property
    def head(self) -> Record:
        return self._watch.head


class Attributes(Plain):
    """A dataset that reads its samples in a way of its own, as far as its attributes show.

    Those that reading changes, such as a cache or a count, are left out. `read` reads samples by
    their positions, and `skipped` has the ids of objects that need no watch.
    """

    def __init__(
        self, data: Any, rows: Tensor | None, read: Callable[..., object], skipped: Set[int]
    ) -> None:
        # To compare all for a small part would cost more than to read that part.
        few = rows is not None and 2 * len(rows) < len(data)
        self._data, self._rows = data, as_array(rows) if few and rows is not None else None
        self._skipped, self._ignored = skipped, collections.defaultdict[int, set[str]](set)
        self._watch, self.has_copies = self._record(), True
        own = range(len(data)) if rows is None else as_array(rows)
        tried = [own[at] for at in spread(len(own), _TRIED)]
        read(*tried[1::2])
        if not self.unchanged():
            self._ignore_what_changes(read, tried[::2])
            self._watch = self._record()

    def after_reading(self) -> None:
        """Take on what reading has changed all the same, as in the dataset's class."""
        if not self.unchanged():
            self._watch = self._record()

    def _record(self) -> Watch:
        options: dict[str, Any] = {"skipped": self._skipped, "ignored": self._ignored}
        return Watch(self._data, len(self._data), rows=self._rows, opened=True, **options)

    def _ignore_what_changes(self, read: Callable[..., object], rows: list[int]) -> None:
        owners, slots = [self._data], []
        for owner in owners:
            for name, value in getattr(owner, "__dict__", {}).items():
                if not isinstance(value, Dataset):
                    watch = Watch(None, beside=[value], skipped=self._skipped)
                    slots.append((owner, name, value, watch))
                elif all(value is not other for other in owners):
                    owners.append(value)
        for row in rows:
            read(row)
            for owner, name, value, watch in slots:
                if vars(owner).get(name) is not value or not watch.unchanged(None):
                    self._ignored[id(owner)].add(name)


class Polars:
    """A frame or a series. An edit copies the memory that its clone shares, and so never shows."""

    has_copies = True

    def __init__(self, data: Any) -> None:
        self._data, self._then = data, data.clone()

    def unchanged(self) -> bool:
        return frames.same_polars(self._then, self._data)

    def untouched(self, rows: Chosen) -> bool:
        chosen = list(rows or ())
        return len(self._data) == len(self._then) and self._data[chosen].equals(self._then[chosen])
