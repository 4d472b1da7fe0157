"""Where training frameworks need a loader to act otherwise. integrations/ sets these."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

from ..epochs.states import State

Pass: TypeAlias = Generator[object, None, None]


class Consumer(NamedTuple):
    """How some code reads one pass. The defaults are a script's."""

    peeks: bool = True  # whether it may take one batch only to look at it
    wrap: Callable[[Pass], Pass] | None = None
    note: Callable[[Any], None] | None = None  # is told each batch's indices
    batch_sampler: Any = None  # what it must find as the loader's
    deferred: bool = False  # whether it takes a function that makes each batch
    traced: bool = False  # by torch.compile
    batches: Callable[[Any, Any], Iterator[object]] | None = None  # in place of `Engine.batches`


SCRIPT = Consumer()


@dataclasses.dataclass
class Hooks:
    """A loader's public methods call these directly, since they go by who has called those."""

    consumer: Callable[[Any], Consumer] = lambda loader: SCRIPT  # in `__iter__`
    state: Callable[[Any], State | None] = lambda loader: None  # in place of `state_dict`'s
    reads_ahead: Callable[[], bool] = bool  # whether the first batch will be held back
    rebuilds: Callable[[], bool] = bool  # whether an attribute is read to make a `DataLoader` of it
    would_shard: Callable[[], bool] = bool  # whether a `DataLoader` would get a sampler for ranks


hooks = Hooks()
