"""One CUDA graph of the step: for one shape of batch, and one state of Python."""

from __future__ import annotations

import ctypes
import operator
import struct
from typing import Any

import torch
from torch import Tensor

from ..kernels import cuda, cuda_graphs
from ..kernels.torch_internals import increment_versions
from .axes import Axes
from .buffers import Inputs, Outputs
from .calls import no_collection
from .gradients import Gradients
from .leaves import flatten
from .optimizers import Update
from .pending import Collation, Pending
from .recorder import Recorder, require_same_calls
from .refusal import Refusal
from .runs import rehearse
from .shapes import LEAST_ROWS
from .torch_internals import storage_of
from .trial import Example, padded_trial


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
        self.gradients: Gradients = Gradients(trial.run.grads, (each.gradients for each in others))
        self._collation = pending and Collation(pending, self._inputs.leaves)
        # All that the host sends: the plan, the rows of each axis, and each update's options.
        lengths = [len(capacities), *(len(each.numbers() or ()) for each in trial.run.updates)]
        self._plan_words = self._collation.words if self._collation else 0
        self._words = torch.zeros(self._plan_words + sum(lengths), dtype=torch.int64, device=device)
        parts = iter(self._words[self._plan_words :].view(torch.float64).split(lengths))
        recorder = Recorder(device, axes)
        with (
            no_collection(),
            cuda_graphs.captured(others[0].cuda_graph if others else None) as self.cuda_graph,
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
            read = {*recorder.read, *(storage_of(g) for u in run.updates for g in u.grads)}
            own = [leaf for leaf in self._inputs.leaves if isinstance(leaf, Tensor)]
            outputs = [leaf for leaf in flatten(run.output).leaves if isinstance(leaf, Tensor)]
            read.update(map(storage_of, outputs))
            self.gradients.capture(before, run.grads, read)
        lasting = {s for s in read if not recorder.has_made(s)}.difference(map(storage_of, own))
        self._outputs = Outputs(run.output, axes, self.capacities, lasting)
        self._outputs.require_same(trial.outputs)
        self._inputs.keep(() if pending else read)
        self._updates: list[Update] = run.updates
        for update in run.updates:
            update.grads = []
        # These keep the memory that it uses, but for gradients, which stay their leaves' alone.
        grads = {storage_of(grad) for _, grad in before if grad is not None}
        self._read = [t.detach() for s, (t, _) in recorder.read.items() if s not in grads]
        written = (t for t in recorder.written.values() if storage_of(t) not in grads)
        self._written = [tensor for tensor in written if not tensor.is_inference()]

    def fits(self, rows: list[int]) -> bool:
        return all(map(operator.lt, rows, self.capacities))

    def numbers(self) -> list[float] | None:
        """The optimizers' for a replay now, or None if the step would now run other operators."""
        if not (self.guards.hold() and self.gradients.are_as_before()) or self.gradients.are_kept():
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
        self.gradients.assign()
        increment_versions(self._written)
        return self._outputs.copied(rows)

    def why_outdated(self) -> Refusal:
        if self.guards.hold():
            cause = "finds gradients from an earlier step that your loop has kept. Keep clones"
            return Refusal(
                cause if self.gradients.are_kept() else "finds other gradients each time"
            )
        name, line = self.guards.changed()
        return Refusal(f"reads {name}, which changes too often between steps", line)
