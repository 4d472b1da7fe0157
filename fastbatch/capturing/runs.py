"""One run of the step under watch: a real one, or one that leaves nothing behind."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import optimizers
from .calls import Calls
from .functions import Padded, WithoutWaits
from .guards import Guards
from .leaves import Flat, flatten
from .optimizers import Update
from .recorder import Recorder
from .refusal import Refusal, last_users, summary
from .torch_internals import storage_of

Step: TypeAlias = Callable[[Any], Any]
Grads: TypeAlias = list[tuple[Tensor, Tensor | None]]  # leaves, each with its `.grad`
Maxima: TypeAlias = Callable[[Flat], list[tuple[Tensor, int]]]  # the known ones of a batch


class Observed(NamedTuple):
    """What a real run has shown, if it changed nothing in Python."""

    guards: Guards
    grads: Grads  # from before it

    def require_guarded(self, recorder: Recorder, batch: list[Any]) -> None:
        """Raise if a run has read a tensor that the guards have not come upon."""
        found = *self.guards.tensors, *(grad for _, grad in self.grads), *batch
        dense = (t for t in found if isinstance(t, Tensor) and t.layout == torch.strided)
        for storage in recorder.read.keys() - set(map(storage_of, dense)):
            if recorder.read[storage][0].numel():
                raise Refusal("reads a tensor that cannot be watched", recorder.read[storage][1])


class Observer:
    """Runs the step for real, and learns whether a replay could stand in for it."""

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, Calls()
        self._groups: list[dict[str, Any]] = []

    def run(
        self, batch: object, device: torch.device, maxima: Maxima
    ) -> tuple[Any, Observed | Refusal | None]:
        """Return the step's output too. None says that it ran code for the first time."""
        flat, recorder, calls = flatten(batch), Recorder(device, real=True), Calls()
        guards: Guards | Refusal
        try:
            guards = Guards(self._step, self._calls, self._groups)
            grads = [(t, t.grad) for t in guards.tensors if t.is_leaf and t.is_floating_point()]
        except Refusal as refusal:
            guards = refusal
        groups: list[dict[str, Any]] = []
        with _modes(recorder, maxima(flat), groups, None), calls.noted(recorder):
            output = self._step(batch)
        known = self._calls.covers(calls) and [*map(id, groups)] == [*map(id, self._groups)]
        self._calls, self._groups = calls, groups
        if (refused := recorder.refusal or calls.refusal) is not None or not known:
            return output, refused
        if isinstance(guards, Refusal):
            return output, guards
        if not guards.hold():
            name, line = guards.changed()
            return output, Refusal(f"changes {name} in Python, which a replay would not", line)
        if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
            return output, Refusal(
                "runs inside an autocast, which keeps its casts. Move that into the step"
            )
        return output, _unguarded(guards, calls) or Observed(guards, grads)


def _unguarded(guards: Guards, calls: Calls) -> Refusal | None:
    """A closure that the step has called, though the guards have not come upon it."""
    inner = {each for code in calls.users for each in code.co_consts if isinstance(each, CodeType)}
    for code in calls.users.keys() - calls.standard - guards.functions - inner:
        if set(code.co_freevars) - {"__class__"}:
            return Refusal("calls a closure that cannot be watched", (code, code.co_firstlineno))
    return None


class Run(NamedTuple):
    output: Any
    grads: Grads  # of the leaves whose `.grad` it has replaced
    updates: list[Update]


def rehearse(
    step: Step,
    batch: object,
    recorder: Recorder,
    maxima: Maxima,
    observed: Observed,
    update: Callable[[Update], None],
) -> Run:
    """Run the step, and put all of Python back as it was. `update` stands in for an optimizer."""
    now, updates = [(leaf, leaf.grad) for leaf, _ in observed.grads], list[Update]()

    def instead(each: Update) -> None:
        each.follow(updates)
        updates.append(each)
        update(each)

    _assign(observed.grads)
    try:
        with _modes(recorder, maxima(flatten(batch)), [], instead):
            output = step(batch)
        if not all(each.has_its_options() for each in updates):
            raise Refusal("changes an optimizer's options for a while")
        grads = [(leaf, leaf.grad) for leaf, grad in observed.grads if leaf.grad is not grad]
        return Run(output, grads, updates)
    except Exception as error:
        line = last_users(traceback.walk_tb(error.__traceback__))
        raise Refusal(f"fails with fixed shapes ({summary(error)})", line) from error
    finally:
        _assign(now)
        if not observed.guards.hold():
            observed.guards.restore()


def _assign(grads: Grads) -> None:
    for leaf, grad in grads:
        leaf.grad = grad


@contextlib.contextmanager
def _modes(
    recorder: Recorder,
    maxima: list[tuple[Tensor, int]],
    groups: list[dict[str, Any]],
    instead: Callable[[Update], None] | None,
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(optimizers.intercepted(recorder, groups, instead))
        if recorder.axes is not None:
            stack.enter_context(Padded(recorder, recorder.axes))
        stack.enter_context(WithoutWaits(recorder, maxima))
        stack.enter_context(recorder)
        yield
