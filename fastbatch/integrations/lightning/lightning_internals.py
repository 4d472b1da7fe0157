"""Every use of a private part of Lightning. tests/test_internals.py says what each relies on.

Lightning does things with a loader that it tells it nothing of, and only the call stack shows them.
This file does not import Lightning.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, Literal

from ...schema.nodes import Json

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
    """Call this in a hook of a loader's method. Whether a loop of Lightning's has called that."""
    return sys._getframe(3).f_globals.get("__name__") in _ITERATING


def cycles() -> bool:
    """The same for `__iter__`. Whether a short loader begins again, in an epoch of a long one."""
    frame = sys._getframe(3)
    cycler = frame.f_locals.get("self") if frame.f_code.co_name == "__next__" else None
    return type(cycler).__name__ == "_MaxSizeCycle"


def index_recorder() -> Any:
    """In a prediction, the class by which Lightning finds the indices."""
    for module, _ in _callers():
        if module.endswith(".loops.prediction_loop"):
            return sys.modules[module]._IndexBatchSamplerWrapper
    return None


def recording(recorder: Any) -> Callable[[Iterable[int]], None]:
    """Return what notes a batch's indices in an instance of `index_recorder()`."""
    recorder.seen_batch_indices = []
    return lambda indices: recorder.seen_batch_indices.append(list(map(int, indices)))


def watched(batches: Generator[object, None, None]) -> Generator[object, None, None]:
    """Have a training pass end the evaluation passes that were left open.

    The sanity check and `limit_val_batches` leave one, which would keep its shards while we train.
    """
    if any(module.endswith(".loops.evaluation_loop") for module, _ in _callers()):
        _evaluations.add(batches)
        return batches
    return _training(batches)


def _training(batches: Generator[object, None, None]) -> Generator[object, None, None]:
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


def calling_trainer() -> Any:
    """The trainer whose fit loop is saving or setting up its loaders, if one is."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module.endswith(".loops.fit_loop") and name in ("setup_data", "on_save_checkpoint"):
            return frame.f_locals["self"].trainer
        frame = frame.f_back
    return None


def would_shard() -> bool:
    """Whether one of Lightning's loops is reading, and gives a `DataLoader` a sampler for ranks."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if "lightning" in (module := str(frame.f_globals.get("__name__"))) and ".loops." in module:
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            if trainer is not None:
                return bool(trainer._accelerator_connector.use_distributed_sampler)
        frame = frame.f_back
    return False


def is_sole_loader(trainer: Any, loader: object) -> bool:
    loaders = trainer.fit_loop._combined_loader.flattened
    return len(loaders) == 1 and loaders[0] is loader


@contextlib.contextmanager
def resumed_loop(trainer: Any, loader: object, loaded: Any) -> Iterator[tuple[Json | None, Any]]:
    """While the fit loop sets up its loaders: the counters to edit, and this loader's saved state.

    The counters are None for one of several loaders, and the state is None unless the run resumes.
    `loaded` is the state that the loader has been given already, if any.
    """
    fit, loop = trainer.fit_loop, loaded_fit_loop(trainer)
    states = fit._combined_loader_states_to_load
    if loop is not None:  # `estimated_stepping_batches` sets them up before it is loaded
        states = loop["state_dict"].get("combined_loader", [])
    elif not states and fit.restarting and loaded and is_sole_loader(trainer, loader):
        states = [loaded]
    stateful = [each for each in fit._combined_loader.flattened if hasattr(each, "state_dict")]
    found = [state for each, state in zip(stateful, states, strict=False) if each is loader]
    if len(states) != len(stateful) or not found:
        yield None, None
    elif not is_sole_loader(trainer, loader):
        first = loop is not None or getattr(fit, "is_resuming", fit.restarting)
        yield None, found[0] if first else None
    elif loop is not None:
        yield loop, found[0]
    else:
        yield (loop := fit.state_dict()), found[0]
        loop["state_dict"].pop("combined_loader", None)
        fit.load_state_dict(loop)


def next_epoch(loop: Json) -> int:
    return loop["epoch_progress"]["current"]["processed"]


def latest_epoch(loop: Json) -> int:
    return max(loop["epoch_progress"]["current"]["started"] - 1, 0)


def holds_a_batch_back(trainer: Any, sized: bool = True) -> bool:
    """Whether a training batch has been fetched, but not trained on.

    That does not count the one that it fetches ahead, of a loader that is not `sized`.
    """
    loop = trainer.fit_loop
    current, fetched = (
        loop.epoch_loop.batch_progress.current,
        getattr(loop._data_fetcher, "fetched", 0),
    )
    return max(fetched * sized, current.ready) > current.processed


def loaded_fit_loop(trainer: Any) -> Json | None:
    """The counters that the trainer is about to load. No public hook hands them to a DataModule."""
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    return checkpoint["loops"]["fit_loop"] if "loops" in checkpoint else None


def align(
    loop: Json, epoch: int, batches_done: int | None, cut_short: bool
) -> Literal["start", "middle", "end"]:
    """Edit the checkpoint's `fit_loop`, and return where in `epoch` the loader must go on.

    `batches_done` is the batches of a whole epoch in this run, less those that are left, if
    the loader has a length.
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
        shift = 0 if batches_done is None else batches_done - current["processed"]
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
