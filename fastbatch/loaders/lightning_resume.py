"""Brings a loader's position and Lightning's loop counters into line when a run resumes."""

from __future__ import annotations

from typing import Any

from ..sampling.epochs import SavedState, State
from ..sampling.schedule import Schedule
from ..schema.nodes import Json
from . import lightning_internals


def state_for(trainer: Any, schedule: Schedule[Any], sized: bool = True) -> State:
    """The state, less any batch that was fetched but not trained on."""
    cut_short = lightning_internals.holds_a_batch_back(trainer, sized)
    return {**schedule.state(int(cut_short)), "cut_short": cut_short}


def checkpointed(loader: Any, schedule: Schedule[Any]) -> State | None:
    """Call this when Lightning asks for a plain loader's state. None if its plain one will do."""
    trainer = lightning_internals.calling_trainer()
    if trainer is None or not lightning_internals.is_sole_loader(trainer, loader):
        return None
    if getattr(schedule, "stateful", None) is not None:  # which cannot go back a batch
        return None
    return state_for(trainer, schedule, _length(loader) is not None)


def align(loader: Any, schedule: Schedule[Any], state: SavedState, loop: Json, limit: float) -> int:
    """For a loader that has loaded `state`. Return the epoch of the next batch.

    `limit` is the trainer's `limit_train_batches`.
    """
    done = None
    if (steps := _length(loader)) is not None:
        if (left := schedule.steps_left(state)) > steps:
            raise ValueError(
                f"At this budget the checkpoint's epoch still takes {left} batches, but Lightning "
                f"would end it after {steps}. Resume with the budget, the batch size and the ranks "
                "that it was saved with, or from the end of an epoch."
            )
        last = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
        done = max(min(steps - left, last - 1), 0)
    where = lightning_internals.align(loop, state["epoch"], done, state.get("cut_short", False))
    if where != "middle":
        loader.load_state_dict(schedule.boundary(state, end=where == "end"))
    return state["epoch"] + 1 if where == "end" else lightning_internals.next_epoch(loop)


def resume(loader: Any, schedule: Schedule[Any]) -> None:
    """Call this when Lightning starts a pass. Do for a plain loader what the `DataModule` does."""
    trainer = lightning_internals.calling_trainer()
    if trainer is None or getattr(trainer.datamodule, "_loader", None) is loader:
        return
    loaded = schedule.epochs.saved if schedule.epochs.progress is None else None
    with lightning_internals.resumed_loop(trainer, loader, loaded) as (loop, state):
        if state is None:
            return
        loader.load_state_dict(state)  # which Lightning leaves out in several kinds of resume
        if loop is not None and "sampler" in state:  # whose position only it can read
            lightning_internals.align(loop, lightning_internals.latest_epoch(loop), None, False)
        elif loop is not None:
            # Lightning says so too late for a batch that it fetches ahead, and only to a sampler.
            epoch = align(loader, schedule, state, loop, trainer.limit_train_batches)
            if epoch != schedule.epochs.next:
                loader.set_epoch(epoch)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
