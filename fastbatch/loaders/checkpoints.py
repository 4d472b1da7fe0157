"""Brings the loop counters in a Lightning checkpoint into line with the loader's state.

Lightning ends an epoch by its own count of batches, and picks the next epoch by its own count of
epochs. Both mislead after a change of world size, and after some kinds of checkpoint. Here they
become those of the two kinds that it resumes well: in mid-epoch, and between epochs.
"""

from __future__ import annotations

from typing import Any, Literal

_STAGES = ("ready", "started", "processed", "completed")


def align(
    loop: dict[str, Any], epoch: int, batches_done: int, cut_short: bool
) -> Literal["start", "middle", "end"]:
    """Edit the checkpoint's `fit_loop`, and return where in `epoch` the loader must go on.

    `batches_done` is the batches of a whole epoch in this run, less those that are left.
    `cut_short` says that a batch had been fetched but not trained on, and will come again.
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


def _between_epochs(loop: dict[str, Any], next_epoch: int) -> None:
    _set(loop["epoch_progress"], *[next_epoch] * 4)
    loop["epoch_loop.batch_progress"].update(current=dict.fromkeys(_STAGES, 0), is_last_batch=False)


def _set(progress: dict[str, Any], *counts: int) -> None:
    for span in ("total", "current"):
        progress[span] = dict(zip(_STAGES, counts, strict=True))
