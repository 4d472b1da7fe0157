"""What Lightning and Accelerate do with a loader and tell it nothing of. The stack shows it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any

_ITERATING = {f"{p}.utilities.combined_loader" for p in ("lightning.pytorch", "pytorch_lightning")}
_SKIPPER = "accelerate.data_loader", "skip_first_batches"
_evaluations: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def reads_ahead() -> bool:
    """Whether Lightning is starting this pass by fetching a batch that it will hold back.

    It does so with a loader that has no length. A state must not count that batch as done.
    """
    return any(
        module.endswith(".loops.fetchers") and name == "__iter__" for module, name in _callers()
    )


def is_lightning() -> bool:
    """Call this in `__iter__`. Whether one of Lightning's loops is starting the pass."""
    return sys._getframe(2).f_globals.get("__name__") in _ITERATING


def cycles() -> bool:
    """Call this in `__iter__`. Whether a short loader begins again, in an epoch of a long one."""
    frame = sys._getframe(2)  # the caller of `__iter__`
    cycler = frame.f_locals.get("self") if frame.f_code.co_name == "__next__" else None
    return type(cycler).__name__ == "_MaxSizeCycle"


def skips_batches() -> bool:
    """Call this in a property. Whether Accelerate reads it to rebuild us as a `DataLoader`."""
    frame = sys._getframe(2)
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == _SKIPPER


def index_recorder() -> Any:
    """In a prediction, the class by which Lightning finds the indices."""
    for module, _ in _callers():
        if module.endswith(".loops.prediction_loop"):
            return sys.modules[module]._IndexBatchSamplerWrapper
    return None


def watched(batches: Generator[Any, None, None]) -> Iterator[Any]:
    """Call this in `__iter__`. A training pass then ends the evaluation passes that were left open.

    The sanity check and `limit_val_batches` leave one, which would keep its shards while we train.
    """
    _, _, (caller, _), *others = _callers()
    if caller not in _ITERATING:
        return batches
    if any(module.endswith(".loops.evaluation_loop") for module, _ in others):
        _evaluations.add(batches)
        return batches
    return _training(batches)


def _training(batches: Generator[Any, None, None]) -> Iterator[Any]:
    try:
        while True:
            while _evaluations:
                _evaluations.pop().close()
            try:
                yield next(batches)
            except StopIteration:
                return
    finally:
        batches.close()


def _callers() -> list[tuple[str, str]]:
    """The module and the function of each frame, from the caller's outwards."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        found.append((str(frame.f_globals.get("__name__")), frame.f_code.co_name))
        frame = frame.f_back
    return [*found, ("", "")]
