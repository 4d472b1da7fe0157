"""Runs the step on one batch with and without padding, and compares. It changes nothing."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import cuda_graphs
from .axes import Axes
from .buffers import Inputs, Outputs
from .leaves import flatten
from .optimizers import Update
from .recorder import Recorder
from .refusal import Refusal
from .runs import Maxima, Observed, Run, Step, rehearse
from .shapes import LEAST_ROWS, Shape

# The trial pads to twice the size, so padding that shows is far outside these.
_TOLERANCE, _LOW_TOLERANCE = 0.01, 0.1


class Example(NamedTuple):
    """A step, and a batch that it has just been seen to run on."""

    step: Step
    batch: Any  # as it was before
    shape: Shape
    rows: list[int]
    device: torch.device
    maxima: Maxima
    observed: Observed


class Trial(NamedTuple):
    recorder: Recorder
    run: Run
    outputs: Outputs
    grads: list[Tensor]  # as the optimizers were given them, and as they were left
    values: list[Tensor]  # the outputs, and all else that it has written


def padded_trial(example: Example, capacities: list[int]) -> tuple[Trial, set[int]]:
    """Also return the sizes of the step's tensors without padding."""
    plain = _trial(example, None, [])
    outputs = flatten(plain.run.output).leaves
    if not plain.grads and any(getattr(leaf, "requires_grad", False) for leaf in outputs):
        raise Refusal("returns a tensor that requires a gradient. Detach it, or use no_grad")
    axes = Axes(example.device, plain.recorder.sizes)
    sizes = [axes.free_size(2 * capacity) for capacity in capacities]
    for size, rows in zip(sizes, example.rows, strict=True):
        axes.add(size, torch.full((), rows, device=example.device), LEAST_ROWS)
    padded = _trial(example, axes, sizes)
    _require_close(plain, padded, _LOW_TOLERANCE if plain.recorder.low_precision else _TOLERANCE)
    return padded, plain.recorder.sizes


def _trial(example: Example, axes: Axes | None, sizes: list[int]) -> Trial:
    inputs, grads = Inputs(example.batch, example.shape, sizes or None), list[Tensor]()
    inputs.fill(flatten(example.batch).leaves, example.rows)
    recorder = Recorder(example.device, axes, undoes=True)

    def note(update: Update) -> None:  # Adam would magnify the rounding of gradients near zero
        grads.extend(grad.clone() for grad in update.grads)

    with contextlib.ExitStack() as stack:
        stack.callback(recorder.undo)
        stack.enter_context(cuda_graphs.same_draws_after(example.device))
        if axes is not None:  # which is better found now, since a failed capture is hard to leave
            stack.enter_context(cuda_graphs.no_waits())
        run = rehearse(
            example.step, inputs.batch(), recorder, example.maxima, example.observed, note
        )
        if axes is None:
            example.observed.require_guarded(recorder, inputs.leaves)
        outputs = Outputs(run.output, axes, sizes)
        grads += [grad.clone() for _, grad in run.grads if grad is not None]
        state = [t for _, t in sorted(recorder.written.items()) if not inputs.holds(t)]
        values = [tensor.detach().clone() for tensor in (*outputs.tensors(example.rows), *state)]
    return Trial(recorder, run, outputs, grads, values)


def _require_close(plain: Trial, padded: Trial, tolerance: float) -> None:
    """All gradients count as one vector, since some are nothing but rounding."""
    shapes = [[t.shape for t in (*each.grads, *each.values)] for each in (plain, padded)]
    if shapes[0] == shapes[1]:
        norms = [
            torch.stack([_flat(one - other).norm(), _flat(one).norm()])
            for one, other in zip(_numbers(plain), _numbers(padded), strict=True)
        ]
        if not norms:
            return
        errors, sizes = torch.stack(norms).cpu().unbind(1)
        count = len(plain.grads)
        errors, sizes = (torch.cat([x[:count].norm()[None], x[count:]]) for x in (errors, sizes))
        if bool((errors <= tolerance * sizes + 1e-5).all()):
            return
    raise Refusal("gives other results on a padded batch")


def _numbers(trial: Trial) -> list[Tensor]:
    each = (t if t.is_complex() else t.double() for t in (*trial.grads, *trial.values))
    return [tensor.nan_to_num(1e30, 2e30, -2e30) for tensor in each]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.abs().double().flatten()
