"""One CUDA graph of the step: for one shape of batch, and one state of Python."""

from __future__ import annotations

import ctypes
import operator
import struct
from typing import Any

import torch
from torch import Tensor

from ..kernels import cuda
from ..kernels.torch_internals import increment_versions
from .axes import Axes
from .buffers import Inputs, Outputs
from .calls import no_collection
from .optimizers import Update
from .pending import Collation, Pending
from .recorder import Recorder, require_same_calls
from .runs import Grads, rehearse
from .shapes import LEAST_ROWS
from .torch_internals import foreach, storage_of
from .trial import Example, padded_trial

_GRAD = operator.attrgetter("grad")


class Graph:
    """Graphs share their memory, so whatever outlasts a replay is copied out of it."""

    cuda_graph: torch.cuda.CUDAGraph

    def __init__(
        self, example: Example, pending: Pending | None, capacities: list[int], others: list[Graph]
    ) -> None:
        """With `pending` it collates its batches, and otherwise each is copied in."""
        device, (self.guards, before) = example.device, example.observed
        trial, taken = padded_trial(example, capacities)
        axes = Axes(device, taken)
        self.capacities = list(map(axes.free_size, capacities))
        self._inputs = Inputs(example.batch, example.shape, self.capacities)
        shared = {id(leaf): grad for other in others for leaf, grad in other.grads_after}
        self.grads_after: Grads = [
            (leaf, None if grad is None else _buffer(leaf, shared.get(id(leaf))))
            for leaf, grad in trial.run.grads
        ]
        self._collation = pending and Collation(pending, self._inputs.leaves)
        # All that the host sends: the plan, the rows of each axis, and each update's options.
        lengths = [len(capacities), *(len(each.numbers() or ()) for each in trial.run.updates)]
        self._plan_words = self._collation.words if self._collation else 0
        self._words = torch.zeros(self._plan_words + sum(lengths), dtype=torch.int64, device=device)
        parts = iter(self._words[self._plan_words :].view(torch.float64).split(lengths))
        recorder = Recorder(device, axes)
        with (
            no_collection(),
            cuda.captured(others[0].cuda_graph if others else None) as self.cuda_graph,
        ):
            if self._collation:
                self._collation.launch(self._words[: self._plan_words], self._inputs.leaves)
            for size, rows in zip(self.capacities, next(parts).long(), strict=True):
                axes.add(size, rows, LEAST_ROWS)
            run = rehearse(
                example.step,
                self._inputs.batch(),
                recorder,
                example.maxima,
                example.observed,
                lambda update: update.apply(next(parts)),
            )
            require_same_calls(trial.recorder.calls, recorder.calls)
            made = [grad.detach() for _, grad in run.grads if grad is not None]
            if made:
                foreach("copy_", [grad for _, grad in self.grads_after if grad is not None], made)
        self._outputs = Outputs(run.output, axes, self.capacities)
        self._outputs.require_same(trial.outputs)
        self._updates: list[Update] = run.updates
        used = {*recorder.read, *map(storage_of, self._outputs.tensors(example.rows))}
        used |= {storage_of(grad) for update in run.updates for grad in update.grads}
        self._inputs.keep(() if pending else used)
        self._before = [each for each in before if each[1] is None or storage_of(each[1]) in used]
        self._leaves = [leaf for leaf, _ in self._before]
        self._grads = [grad for _, grad in self._before]
        self._written = [t for t in recorder.written.values() if not t.is_inference()]
        self._read = [tensor.detach() for tensor, _ in recorder.read.values()]  # keeps their memory

    def fits(self, rows: list[int]) -> bool:
        return all(map(operator.lt, rows, self.capacities))

    def numbers(self) -> list[float] | None:
        """The optimizers' for a replay now, or None if the step would now run other operators."""
        if not (
            self.guards.hold() and all(map(operator.is_, map(_GRAD, self._leaves), self._grads))
        ):
            return None
        if self._collation and not self._collation.is_current():
            return None
        numbers: list[float] = []
        for update in self._updates:
            if (own := update.numbers()) is None:
                return None
            numbers += own
        return numbers

    def replay(self, batch: Any, rows: list[int], numbers: list[float]) -> Any:
        """`batch` is pending, or else its leaves."""
        if count := self._words.numel():
            staged = cuda.staging(count, self._words.device)
            address, numbers = staged.data_ptr(), [*rows, *numbers]
            if self._collation:
                self._collation.write(batch, address)
            rest = (ctypes.c_char * (8 * len(numbers))).from_address(address + 8 * self._plan_words)
            struct.pack_into(f"{len(numbers)}d", rest, 0, *numbers)
            self._words.copy_(staged, non_blocking=True)
        self._inputs.fill(batch, rows)
        self.cuda_graph.replay()
        for update in self._updates:
            update.count()
        for leaf, grad in self.grads_after:
            if leaf.grad is not grad:
                leaf.grad = grad
        increment_versions(self._written)
        return self._outputs.copied(rows)


def _buffer(leaf: Tensor, shared: Tensor | None) -> Tensor:
    fits = shared is not None and (shared.shape, shared.dtype) == (leaf.shape, leaf.dtype)
    return shared if shared is not None and fits else torch.zeros_like(leaf)
