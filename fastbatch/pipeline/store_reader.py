"""Makes the batches of a pass from one store."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..base.arguments import Indices
from ..epochs.cursor import Cursor
from ..epochs.sampler import Sampler, indices_of
from ..epochs.user import UserEpoch
from ..kernels.draws import Draws
from ..stages.stage import Each, Stage
from ..store.store import Store, engine_of
from ..store.watched import Watched
from .base import Reader
from .hooks import Consumer
from .like_dataloader import Collate, guarded
from .mid_epoch import Guard
from .workers import Workers


class Collation(NamedTuple):
    """What a loader does with its store."""

    stages: tuple[Stage, ...]
    each: Each  # pins the tensors, if that is asked
    order: Sampler | UserEpoch
    workers: Workers | None = None

    def of(self, store: Store) -> Collate:
        """Return the function from indices, and perhaps their draws, to a batch."""
        engine, each = engine_of(store).then(*self.stages), self.each
        paired = isinstance(self.order, UserEpoch) and self.order.draws is not None
        if not (self.stages or each or engine.random or paired):
            return store.collate  # which torch.compile can trace

        def collate(indices: Indices, draws: Draws | None = None) -> object:
            return engine.collate(indices, each, draws)

        return collate

    def begun(self, store: Store) -> Collate:
        """The same, up to what workers can do."""
        begin = engine_of(store).then(*self.stages).begin
        return lambda indices, draws=None: begin(indices, self.each, draws)

    def reader(self, watched: Watched, cursor: Cursor, consumer: Consumer) -> Reader:
        (data, _, store, changes), order, guard = watched, self.order, None
        is_plain = not (consumer.traced or consumer.deferred or consumer.note)
        workers = self.workers if is_plain and engine_of(store).per_sample else None
        collater = self.of if workers is None else self.begun
        if not consumer.traced and changes is not None and (changes.intact or changes.untouched):
            guard = Guard(changes, store, collater)
        needs_indices = not is_plain or self.each or workers
        if isinstance(order, Sampler) and not needs_indices and order.__sampling__.store is store:
            # The kernels read each batch's indices where they were made: they need no tensor.
            engine = engine_of(store)
            batches = (engine := engine.then(*self.stages) if self.stages else engine).batches
            if consumer.batches is not None:
                batches = functools.partial(consumer.batches, engine)
            if guard is None:
                return Reader(cursor, batches)
            indices = functools.partial(indices_of, order)
            return Reader(cursor, functools.partial(guard.batches, batches, indices, cursor))
        collate = collater(store)
        if guard is not None:
            collate = functools.partial(guard.collate, collate)
        if consumer.note is not None:
            collate = functools.partial(_noted, collate, consumer.note)
        if isinstance(order, UserEpoch):
            collate = guarded(collate, data, order.n)
        if consumer.deferred:
            collate = functools.partial(functools.partial, collate)
        if workers is not None:
            whole = workers.batches(collate, _arguments(order, cursor))
            return Reader([whole], iter, whole.close)
        if isinstance(order, Sampler):
            return Reader(cursor, lambda run: (collate(each) for each in indices_of(order, run)))
        each = map if order.draws is None else itertools.starmap
        return Reader(cursor, functools.partial(each, collate))


def _arguments(order: Sampler | UserEpoch, cursor: Cursor) -> Iterator[tuple[Any, ...]]:
    """Of each batch of a pass."""
    for run in cursor:
        if isinstance(order, Sampler):
            yield from zip(indices_of(order, run))
        else:
            yield from zip(run) if order.draws is None else run


def _noted(
    collate: Collate, note: Callable[[Indices], None], indices: Indices, *draws: Draws
) -> object:
    batch = collate(indices, *draws)
    note(indices)
    return batch
