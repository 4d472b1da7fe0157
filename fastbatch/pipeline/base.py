"""The loop of both loaders, and what else they share."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from ..epochs.cursor import Cursor
from ..epochs.epoch import BaseEpoch, Resumable
from ..epochs.states import SavedState, State
from ..kernels import cuda
from ..kernels.torch_internals import is_tracing
from ..store.store import NO_TRACING
from . import batch_transforms
from .batch_transforms import Transform
from .hooks import SCRIPT, Consumer, Pass, hooks
from .like_dataloader import NO_COLLATE_FN, SizedIterator, unwrapped

FIXED = "dataset", "sampler", "batch_sampler"  # the attributes that no loader lets be set
INSIDE = "_is_made", "_consumer", "_latest", "_watch"  # and those that none pickles
_TRACED = Consumer(traced=True)


class Reader(NamedTuple):
    """Makes the batches of one pass."""

    runs: Iterable[Any]
    batches: Callable[[Any], Iterable[object]]  # of one run
    close: Callable[[], None] | None = None


class BaseLoader(Resumable):
    """Has its sampler's state. It refuses to set what would then be ignored, as torch does."""

    _FIXED: ClassVar[tuple[str, ...]]
    _is_made = False
    _consumer = SCRIPT  # of the latest pass
    _latest: Callable[[], Any] | None = None  # a weak reference to that pass
    _watch: batch_transforms.Watch | None = None
    sampler: Any
    batch_transform: Transform | None

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. See `Sampler.set_epoch`."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return how far the latest pass has come. See `Sampler.state_dict`."""
        return hooks.state(self) or self._sampler_state()

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        self.sampler.load_state_dict(state)

    def __len__(self) -> int:
        return len(self.__epoch__())

    def __iter__(self) -> Iterator[Any]:
        transform = self.batch_transform
        if is_dynamo_compiling():
            return self._pass(transform, _TRACED)
        if self._consumer is not SCRIPT:
            self._consumer = SCRIPT
        if (consumer := hooks.consumer(self)) is not SCRIPT:
            self._consumer = consumer
        if transform is not None:
            self._watch = self._watch or batch_transforms.Watch()
            transform = self._watch.around(transform)
        batches = self._pass(transform, consumer)
        object.__setattr__(self, "_latest", weakref.ref(batches))
        batches = batches if consumer.wrap is None else consumer.wrap(batches)
        return SizedIterator.of(cuda.unbroken(batches, self._capture_device), self.__len__)

    def _pass(self, transform: Transform | None, consumer: Consumer) -> Pass:
        """Nothing is read or changed before the first `next`."""
        self._before_pass(consumer)
        (epoch := self.__epoch__()).undo_peek()
        cursor = epoch.begin()
        if not consumer.peeks:  # so that it may stop after one batch
            epoch.commit()
        if cursor.steps is None and not consumer.traced and hooks.reads_ahead():
            cursor.held = [None]
        runs, batches, close = self._reader_of_pass(cursor, consumer)
        try:
            for run in runs:
                for batch in batches(run):
                    if is_tracing():
                        raise RuntimeError(NO_TRACING)
                    if transform is not None:
                        batch = transform(batch)
                    cursor.done += 1  # only now that it exists, so one that raises is not lost
                    yield batch
        finally:
            if close is not None:
                close()
        cursor.finish()
        epoch.commit()

    def __epoch__(self) -> BaseEpoch:
        return self.sampler.__epoch__()

    def _sampler_state(self) -> State:
        return self.sampler.state_dict()

    @property
    def _capture_device(self) -> torch.device:
        """The device on which a pass must not cross the start or the end of a capture."""
        raise NotImplementedError

    def _before_pass(self, consumer: Consumer) -> None:
        """Bring what the loader knows of its data up to date."""
        raise NotImplementedError

    def _reader_of_pass(self, cursor: Cursor, consumer: Consumer) -> Reader:
        raise NotImplementedError

    def __setattr__(self, name: str, value: object) -> None:
        if name == "collate_fn":
            if value is not None and getattr(value, "loader", None) is not self:
                raise ValueError(NO_COLLATE_FN.format(type(self).__name__))
        elif name not in self._FIXED or not self._is_made:
            if name == "batch_transform" and self._is_made:
                batch_transforms.check(value)
            super().__setattr__(name, value)
        elif value is not (now := getattr(self, name)) and value is not unwrapped(now):
            raise ValueError(
                f"{name} cannot be set after a {type(self).__name__} is made. Make a new one"
                f"{', or edit the dataset in place' * hasattr(self, 'refresh')}."
            )


def pass_with(loader: BaseLoader, batches: Callable[[Any, Any], Iterator[object]]) -> Iterator[Any]:
    """Return a pass in which `batches` stands in for `Engine.batches`, unless others see them."""
    if loader.batch_transform is not None or type(loader).__iter__ is not BaseLoader.__iter__:
        return iter(loader)
    made = loader._pass(None, Consumer(batches=batches))  # noqa: SLF001
    loader._consumer, loader._latest = SCRIPT, weakref.ref(made)  # noqa: SLF001
    return made
