"""SGD, Adam and AdamW with their options in a tensor, which a schedule can change between replays.

torch's own steps take those options as numbers, and a CUDA graph would keep the first for ever.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_steps
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_steps

from ..kernels import cuda
from .recorder import Recorder
from .torch_internals import foreach, has_step_hooks

SCHEDULED = frozenset({"lr", "betas", "eps", "weight_decay", "momentum", "dampening"})
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class Update:
    """One step of one parameter group."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        self.group, self._is_sgd = group, type(optimizer) is SGD
        self._decoupled = type(optimizer) is AdamW or group.get("decoupled_weight_decay")
        self.params = [param for param in group["params"] if param.grad is not None]
        self.grads = [param.grad for param in self.params]
        self._states = [optimizer.state.get(param, {}) for param in self.params]
        self._steps = [] if self._is_sgd else self._state("step")
        self._on_host = all(step.is_cpu for step in self._steps)
        self._options = {key: group[key] for key in group.keys() & SCHEDULED}
        self.follow([])

    def follow(self, earlier: list[Update]) -> None:
        """Those are the updates before this one, in the same run of the step."""
        done = collections.Counter(id(param) for update in earlier for param in update.params)
        self._ahead = [done[id(param)] + 1 for param in self.params]
        self._form = self._form_of(self._counts())

    def has_its_options(self) -> bool:
        return all(self.group[key] is value for key, value in self._options.items())

    def numbers(self) -> list[float] | None:
        """Those of the next step, or None if that would take other operators."""
        group, counts = self.group, self._counts()
        if self._form_of(counts) != self._form:
            return None
        lr, decay = float(group["lr"]), group["weight_decay"]
        if self._is_sgd:
            return [-lr, decay, group["momentum"], 1 - group["dampening"]]
        (first, second), decay = group["betas"], 1 - lr * decay if self._decoupled else decay
        options = [-lr, decay, first, 1 - first, second, 1 - second, group["eps"]]
        return [*map(float, options), *(counts[:1] if self._form[-1] else counts)]

    def count(self) -> None:
        """Do the host's part of a step."""
        if self._steps and self._on_host:
            foreach("add_", self._steps, _ONE, alpha=1)  # a number would be wrapped for each

    def apply(self, numbers: Tensor) -> None:
        """Do the device's part. `numbers` are float64."""
        exact = torch.promote_types(self.params[0].dtype, torch.float32)
        rate, decay, *options = numbers.to(exact).unbind()
        grads = foreach("neg", self.grads) if self.group["maximize"] else self.grads
        if self.group["weight_decay"] and self._decoupled:
            foreach("mul_", self.params, decay)
        elif self.group["weight_decay"]:
            grads = foreach("add", grads, foreach("mul", self.params, decay))
        if self._is_sgd:
            changes = foreach("mul", self._sgd(grads, *options), rate)
        else:
            changes = self._adam(grads, numbers, *options[:5])
        foreach("add_", self.params, changes)

    def _sgd(self, grads: list[Tensor], momentum: Tensor, share: Tensor) -> list[Tensor]:
        if not self.group["momentum"]:
            return grads
        buffers = _blend(self._state("momentum_buffer"), momentum, grads, share)
        if not self.group["nesterov"]:
            return buffers
        if self.group["foreach"] is False or self.group["fused"]:
            return foreach("add", grads, foreach("mul", buffers, momentum))
        foreach(
            "add_", grads, foreach("mul", buffers, momentum)
        )  # torch's default edits `.grad` too
        return grads

    def _adam(self, grads: list[Tensor], numbers: Tensor, *options: Tensor) -> list[Tensor]:
        first, rest_of_first, second, rest_of_second, eps = options
        means = _blend(self._state("exp_avg"), first, grads, rest_of_first)
        squares = foreach("mul", grads, grads)
        squares = _blend(self._state("exp_avg_sq"), second, squares, rest_of_second)
        if self.group["amsgrad"]:
            foreach("maximum_", highest := self._state("max_exp_avg_sq"), squares)
            squares = highest
        if not self._on_host:
            foreach("add_", self._steps, 1)
        counts = numbers[7:] if self._on_host else torch.stack(self._steps).double()
        rates, scales = numbers[0] / (1 - numbers[2] ** counts), (1 - numbers[4] ** counts).sqrt()

        def each(values: Tensor) -> Any:  # one for all tensors takes one kernel for all
            return values.to(eps.dtype)[0] if len(values) == 1 else values.to(eps.dtype).unbind()

        roots = foreach("sqrt", squares)
        foreach("div_", roots, each(scales))
        foreach("add_", roots, eps, alpha=1)  # with no alpha, torch would read eps on the host
        return foreach("mul", foreach("div", means, roots), each(rates))

    def _state(self, name: str) -> list[Tensor]:
        return [state[name] for state in self._states]

    def _counts(self) -> list[float]:
        pairs = zip(self._steps, self._ahead, strict=False) if self._on_host else ()
        return [step.item() + ahead for step, ahead in pairs]

    def _form_of(self, counts: list[float]) -> tuple[bool, ...]:
        group = self.group
        return bool(group["weight_decay"]), bool(group.get("momentum")), len(set(counts)) == 1


def _blend(old: list[Tensor], kept: Tensor, new: list[Tensor], share: Tensor) -> list[Tensor]:
    foreach("mul_", old, kept)
    foreach("add_", old, foreach("mul", new, share))
    return old


def _is_known(optimizer: Optimizer, arguments: list[object]) -> bool:
    if type(optimizer) not in (SGD, Adam, AdamW) or has_step_hooks(optimizer) or any(arguments):
        return False
    return not any(
        group["differentiable"]
        or any(getattr(value, "is_cuda", False) for value in (group["lr"], *group.get("betas", ())))
        or any(param.is_complex() for param in group["params"])
        for group in optimizer.param_groups
    )


@contextlib.contextmanager
def intercepted(
    recorder: Recorder, groups: list[dict[str, Any]], instead: Callable[[Update], None] | None
) -> Iterator[None]:
    """Add the `groups` of each of those optimizers that steps. `instead` takes its place."""
    thread, stack = threading.get_ident(), contextlib.ExitStack()

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != thread:
            return
        if hasattr(optimizer, "found_inf"):
            recorder.refuse("scales its loss by a GradScaler. bfloat16 needs none")
        if not _is_known(optimizer, [*args[1:], *kwargs.values()]):
            return
        stack.enter_context(recorder.pause())
        groups.extend(own := optimizer.param_groups)
        if instead is not None:
            with torch.no_grad():
                for update in [Update(optimizer, group) for group in own]:
                    if update.params:
                        instead(update)
            stack.callback(setattr, optimizer, "param_groups", own)
            empty = {"params": [], "capturable": cuda.is_capturing(), "fused": None}
            optimizer.param_groups = [own[0] | empty]

    def after(*_: object) -> None:
        if threading.get_ident() == thread:
            stack.close()

    with before_steps(before), after_steps(after), stack:
        yield
