"""What a server must be told about a library's loaders and datasets."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ...kernels.cpu.checks import Chosen
from ...kernels.torch_internals import AnyLoader
from ...schema.builder import Options
from ...schema.objects import spread
from ...sources.watching.parts import Untouched, as_array
from .costs import Costs

T = TypeVar("T")
KEPT_STORES = 4  # for one dataset: under different transforms or follow_batch
_PROBES = 16


class NotServedError(Exception):
    """Says why a loader takes the stock path, and the way out."""


class Source(NamedTuple):
    """A collection of samples behind a dataset. Sources of equal versions share a store."""

    versions: tuple[object, ...]  # stamps, which stay the same for as long as its samples do
    whole: Callable[[], object]  # all of its samples, as something to pack
    size: int
    rows: Tensor | None  # which of these the loader's dataset has; None is all
    frozen: bool  # whether a second read may give other samples
    nbytes: int = 0  # if known
    stores: collections.deque[object] | None = None  # holds stores for as long as the dataset lives
    untouched: Untouched | None = None  # checks a batch's rows of `whole`
    note_served: Callable[[Tensor], None] | None = None  # takes rows of `whole`, if it wants them


class Look(NamedTuple):
    """How to look at a dataset."""

    freeze: bool
    before_packing: Callable[[], None]  # or anything else that reads it all; it may raise
    thorough: bool = False  # whether to look at all samples now, and not at each with its batch
    augment: bool = False
    device: torch.device | None = None  # of the store
    shares: bool = False  # whether the store will share the dense tensors that are there

    def probes(self, size: int, rows: Tensor | None) -> Chosen:
        """The samples to look at now. A few show most edits before the first batch."""
        if self.thorough:
            return None
        places = spread(size if rows is None else len(rows), _PROBES)
        return as_array(places if rows is None else rows[places])


class Rules(Protocol):
    library: str  # its name, for messages
    shares_tensors: bool  # whether a store of its datasets may

    def require_stock_collation(self, loader: AnyLoader) -> None:
        """Raise `NotServedError` unless the loader collates as its library does."""

    def options(self, loader: AnyLoader, freeze: bool) -> Options:
        """How to pack its dataset, so that no batch differs from the loader's own."""

    def source_of(self, dataset: object, rows: Tensor | None, look: Look) -> Source:
        """Describe these rows, or all, of a dataset with no wrapper, or raise `NotServedError`."""

    def costs_of(self, dataset: object, freeze: bool) -> Costs: ...

    def same_batch(self, ours: object, theirs: object) -> bool: ...

    def samples_in(self, batch: object) -> int:
        """Of a stock batch. It may be a guess."""

    def forget(self) -> None:
        """Drop all records of datasets, and the stores that they keep."""


_states: dict[tuple[int, type], Any] = {}


def attached(owner: object, kind: type[T]) -> T:
    """Return the `kind` that lives as long as `owner`. It is no attribute: copies take those."""
    key = id(owner), kind
    if key not in _states:
        weakref.finalize(owner, _states.pop, key, None).atexit = False
        _states[key] = kind()
    return _states[key]


def forget_attached() -> None:
    _states.clear()
