"""Every use of a private part of Lightning. tests/test_internals.py says what each relies on.

Lightning does things with a loader that it tells it nothing of, and only the call stack shows them.
This file does not import Lightning.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, Literal

from ..schema.nodes import Json

_ITERATING = {f"{p}.utilities.combined_loader" for p in ("lightning.pytorch", "pytorch_lightning")}
_STAGES = ("ready", "started", "processed", "completed")
_evaluations: weakref.WeakSet[Generator[object, None, None]] = weakref.WeakSet()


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


def index_recorder() -> Any:
    """In a prediction, the class by which Lightning finds the indices."""
    for module, _ in _callers():
        if module.endswith(".loops.prediction_loop"):
            return sys.modules[module]._IndexBatchSamplerWrapper
    return None


def recording(collate: Callable[..., object], recorder: Any) -> Callable[..., object]:
    """Return `collate`, noting each batch's indices in an instance of `index_recorder()`."""
    recorder.seen_batch_indices = []

    def recorded(indices: Iterable[int], *draws: object) -> object:
        batch = collate(indices, *draws)
        recorder.seen_batch_indices.append(list(map(int, indices)))
        return batch

    return recorded


def watched(batches: Generator[object, None, None]) -> Iterator[object]:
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


def _training(batches: Generator[object, None, None]) -> Iterator[object]:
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


def holds_a_batch_back(trainer: Any) -> bool:
    """Whether a training batch has been fetched, but not trained on."""
    loop = trainer.fit_loop
    current, fetched = (
        loop.epoch_loop.batch_progress.current,
        getattr(loop._data_fetcher, "fetched", 0),
    )
    return max(fetched, current.ready) > current.processed


def loaded_fit_loop(trainer: Any) -> Json | None:
    """The counters that the trainer is about to load. No public hook hands them to a DataModule."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    return checkpoint["loops"]["fit_loop"] if "loops" in checkpoint else None


def align(
    loop: Json, epoch: int, batches_done: int, cut_short: bool
) -> Literal["start", "middle", "end"]:
    """Edit the checkpoint's `fit_loop`, and return where in `epoch` the loader must go on.

    `batches_done` is the batches of a whole epoch in this run, less those that are left.
    `cut_short` says that a batch had been fetched but not trained on, and will come again.

    Lightning ends an epoch by its own count of batches, and picks the next epoch by its own count
    of epochs. Both mislead after a change of world size, and after some kinds of checkpoint. Here
    they become those of the two kinds that it resumes well: in mid-epoch, and between epochs.
    """
    loop["state_dict"].pop("combined_loader", None)  # it would be loaded over the DataModule's
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    current, total = batches["current"], batches["total"]
    if not current["ready"]:
        _between_epochs(loop, epochs["current"]["processed"])
        return "start"
    if cut_short:
        for counts in (current, total):
            counts.update(dict.fromkeys(_STAGES, counts["processed"]))
        batches["is_last_batch"] = False
    if not batches["is_last_batch"]:
        # Also where max_steps or a timer stopped the run, which Lightning counts as a whole epoch.
        _set(epochs, epoch + 1, epoch + 1, epoch, epoch)
        shift = batches_done - current["processed"]
        current.update({stage: current[stage] + shift for stage in _STAGES})
        return "middle"
    # After its last batch, an epoch may still have its validation or its end hooks to run.
    if epochs["current"]["processed"] > epoch or current["completed"] < current["processed"]:
        total["completed"] = total["processed"]
        _between_epochs(loop, epoch + 1)
    return "end"


def _between_epochs(loop: Json, next_epoch: int) -> None:
    _set(loop["epoch_progress"], *[next_epoch] * 4)
    loop["epoch_loop.batch_progress"].update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)


def _set(progress: Json, *counts: int) -> None:
    for span in ("total", "current"):
        progress[span] = dict(zip(_STAGES, counts, strict=True))


def inside_fabric(loader: Any) -> object:
    """The loader that `Fabric.setup_dataloaders` has wrapped, or else the one that is given."""
    return loader._dataloader if type(loader).__name__ == "_FabricDataLoader" else loader
