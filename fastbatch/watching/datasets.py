"""Watches of one dataset each, for a loader that looks once in each pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..base.arguments import is_pandas
from ..kernels.cpu.checks import Chosen
from . import frames
from .parts import as_array
from .watch import Watch


class Plain:
    """A dataset whose samples are nothing but what it holds. Each look covers all of `rows`."""

    def __init__(
        self, data: Any, size: int, rows: Tensor | None, is_shared: Callable[[Any], bool]
    ) -> None:
        chosen = None if rows is None else as_array(rows)
        self._data, self._watch = data, Watch(data, size, rows=chosen, is_shared=is_shared)
        self.has_copies = self._watch.has_samples or (is_pandas(data) and frames.has_others(data))

    def unchanged(self) -> bool:
        return self._watch.unchanged(self._data)

    def untouched(self, rows: Chosen) -> bool:
        return self._watch.untouched(self._data, rows)


class Attributes(Plain):
    """A dataset that reads its samples in a way of its own, as far as its attributes show."""

    def __init__(self, data: Any, rows: Tensor | None) -> None:
        # To compare all for a small part would cost more than to read that part.
        few = rows is not None and 2 * len(rows) < len(data)
        self._data, self._rows = data, as_array(rows) if few and rows is not None else None
        self._watch, self.has_copies = self._record(), True

    def after_reading(self) -> None:
        """Take on what reading has changed, such as a cache. That may change in mid-epoch too."""
        if not self.unchanged():
            self._watch, self.has_copies = self._record(), False

    def untouched(self, rows: Chosen) -> bool:
        return not self.has_copies or super().untouched(rows)

    def _record(self) -> Watch:
        return Watch(self._data, len(self._data), rows=self._rows, opened=True)


class Polars:
    """A frame or a series. An edit copies the memory that its clone shares, and so never shows."""

    has_copies = True

    def __init__(self, data: Any) -> None:
        self._data, self._then = data, data.clone()

    def unchanged(self) -> bool:
        return bool(self._data.equals(self._then))

    def untouched(self, rows: Chosen) -> bool:
        chosen = list(rows or ())
        return len(self._data) == len(self._then) and self._data[chosen].equals(self._then[chosen])
