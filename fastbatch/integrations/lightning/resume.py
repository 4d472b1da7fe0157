"""Brings a loader's position and Lightning's loop counters into line when a run resumes."""

from __future__ import annotations

from typing import Any

from ...epochs.epoch import Epoch
from ...epochs.states import SavedState, State
from ...pipeline.hooks import SCRIPT, Consumer
from ...schema.nodes import Json
from . import lightning_internals


def consumer(loader: Any) -> Consumer:
    """The hook of `__iter__`."""
    if not lightning_internals.is_lightning():
        return SCRIPT
    _resume(loader)
    if isinstance(epoch := loader.__epoch__(), Epoch) and lightning_internals.cycles():
        epoch.progress.repeat()
    found = Consumer(peeks=False, wrap=lightning_internals.watched)
    if (recorder := lightning_internals.index_recorder()) and loader.batch_sampler is not None:
        recorder = recorder(loader.batch_sampler)
        return found._replace(note=lightning_internals.recording(recorder), batch_sampler=recorder)
    return found


def checkpointed(loader: Any) -> State | None:
    """The hook of `state_dict`. None if the loader's plain state will do."""
    trainer = lightning_internals.calling_trainer() if lightning_internals.is_lightning() else None
    if trainer is None or not lightning_internals.is_sole_loader(trainer, loader):
        return None
    if getattr(loader.__epoch__(), "stateful", None) is not None:  # which cannot go back a batch
        return None
    return state_for(trainer, loader, _length(loader) is not None)


def state_for(trainer: Any, loader: Any, sized: bool = True) -> State:
    """The state, less any batch that was fetched but not trained on."""
    cut_short = lightning_internals.holds_a_batch_back(trainer, sized)
    return {**loader.__epoch__().state(int(cut_short)), "cut_short": cut_short}


def align(loader: Any, state: SavedState, loop: Json, limit: float) -> int:
    """For a loader that has loaded `state`. Return the epoch of the next batch.

    `limit` is the trainer's `limit_train_batches`.
    """
    done = None
    if (steps := _length(loader)) is not None:
        if (left := loader.__epoch__().steps_left(state)) > steps:
            raise ValueError(
                f"At this budget the checkpoint's epoch still takes {left} batches, but Lightning "
                f"would end it after {steps}. Resume with the budget, the batch size and the ranks "
                "that it was saved with, or from the end of an epoch."
            )
        last = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
        done = max(min(steps - left, last - 1), 0)
    where = lightning_internals.align(loop, state["epoch"], done, state.get("cut_short", False))
    if where != "middle":
        loader.load_state_dict(loader.__epoch__().boundary(state, end=where == "end"))
    return state["epoch"] + 1 if where == "end" else lightning_internals.next_epoch(loop)


def _resume(loader: Any) -> None:
    """As Lightning starts a pass, do for a plain loader what the `DataModule` does."""
    trainer = lightning_internals.calling_trainer()
    if trainer is None or getattr(trainer.datamodule, "_loader", None) is loader:
        return
    progress = loader.__epoch__().progress
    loaded = progress.saved if progress.cursor is None else None
    with lightning_internals.resumed_loop(trainer, loader, loaded) as (loop, state):
        if state is None:
            return
        loader.load_state_dict(state)  # which Lightning leaves out in several kinds of resume
        if loop is not None and "sampler" in state:  # whose position only it can read
            lightning_internals.align(loop, lightning_internals.latest_epoch(loop), None, False)
        elif loop is not None:
            # Lightning says so too late for a batch that it fetches ahead, and only to a sampler.
            epoch = align(loader, state, loop, trainer.limit_train_batches)
            if epoch != progress.next:
                loader.set_epoch(epoch)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
