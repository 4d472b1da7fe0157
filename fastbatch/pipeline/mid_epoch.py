"""Keeps the batches of a pass from being half old and half new."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator

from ..base.arguments import Indices
from ..epochs.cursor import Cursor
from ..kernels import cpu
from ..kernels.draws import Draws
from ..kernels.order import Run
from ..sources.watching.parts import as_array
from ..store.changes import Changes
from ..store.store import Store
from ..store.watched import pack_split
from .like_dataloader import Collate

_SECOND = operator.itemgetter(1)


class Guard:
    """Checks each batch of one pass.

    A write to a shared column shows at once, and no other edit does. So after another edit, the
    rest of the pass comes from a copy of the dataset as it is then.
    """

    def __init__(
        self, changes: Changes, store: Store, collater: Callable[[Store], Collate]
    ) -> None:
        self._changes, self._store, self._collater = changes, store, collater
        self._intact, self._untouched = changes.intact or (lambda: True), changes.untouched
        self._copy: Collate | None = None

    def collate(self, collate: Collate, indices: Indices, *draws: Draws) -> object:
        unedited = self._copy is None and self._intact()
        if unedited and (not self._untouched or self._untouched(as_array(indices))):
            return collate(indices, *draws)
        return self._snapshot()(indices, *draws)

    def batches(
        self,
        batches: Callable[[Run], Iterable[object]],
        indices_of: Callable[[Run], Iterable[Indices]],
        cursor: Cursor,
        run: Run,
    ) -> Iterator[object]:
        """The same for `batches`, which needs no tensors of indices. A check costs no Python."""
        first, check = cursor.done, self._intact
        if (untouched := self._untouched) is not None:
            each = map(as_array, cpu.batches_of(run))

            def check() -> bool:
                return self._intact() and untouched(next(each))

        def rest() -> Iterator[object]:
            if (done := cursor.done - first) < run.batches:
                yield from map(self._snapshot(), itertools.islice(indices_of(run), done, None))

        if self._copy is not None:
            return rest()
        checked = zip(iter(check, False), batches(run))  # noqa: B905 (a keyword doubles its cost)
        return itertools.chain(map(_SECOND, checked), rest())

    def _snapshot(self) -> Collate:
        if self._copy is None:
            changes, size = self._changes, len(self._store)
            changes.found()  # which raises if the dataset cannot be read
            placing = {"copy": True, "device": self._store.device}
            if len(store := pack_split(changes.data, **{**changes.options, **placing})) < size:
                raise RuntimeError(
                    f"The dataset has shrunk from {size} samples to {len(store)} during an epoch. "
                    "Remove samples between epochs, or pass copy=True to keep the old ones."
                )
            self._copy = self._collater(store)
        return self._copy
