"""Sees each operator of one run of the step."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import operators
from .axes import AS_NUMBER, Axes
from .refusal import Line, Refusal, in_pyg, users_line
from .torch_internals import (
    Arguments,
    DispatchMode,
    Operator,
    arguments_of,
    is_composite,
    name_of,
    storage_of,
    tensors_in,
    without_function_modes,
    written_by,
)

WAITS = "waits for a value on the GPU"
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Call(NamedTuple):
    op: Operator
    numbers: list[object]  # its arguments that are, less the padded sizes of tensors
    line: Line


class Recorder(DispatchMode):
    """Notes what the step reads and writes, and what would prevent its capture."""

    def __init__(
        self,
        device: torch.device,
        axes: Axes | None = None,
        real: bool = False,
        undoes: bool = False,
    ) -> None:
        """A `real` run is never stopped. One that `undoes` keeps what it overwrites."""
        super().__init__()
        self.device, self.axes, self._real, self._undoes = device, axes, real, undoes
        self.refusal: Refusal | None = None
        self.calls: list[Call] = []
        self.sizes: set[int] = set()
        self.low_precision = False
        # Tensors from before the run, by their storages.
        self.read: dict[int, tuple[Tensor, Line]] = {}
        self.written: dict[tuple[Any, ...], Tensor] = {}
        self.writes: collections.Counter[int] = collections.Counter()
        self.paused = self.dispatching = 0
        self._made: set[int] = set()
        self._before: list[tuple[Tensor, Tensor]] = []

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Let operators run as they are."""
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    def refuse(self, cause: str) -> None:
        if not self._real:
            raise Refusal(cause)
        self.refusal = self.refusal or Refusal(cause)

    def has_made(self, storage: int) -> bool:
        return storage in self._made

    def undo(self) -> None:
        for tensor, before in reversed(self._before):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(before)

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        if is_composite(op) and not self._real:
            with self:
                return op.decompose(*args, **kwargs)
        self.dispatching += 1
        try:
            with without_function_modes():
                return self._run(op, args, kwargs)
        finally:
            self.dispatching -= 1

    def _run(self, op: Operator, args: Any, kwargs: Any) -> Any:
        given = arguments_of(op, args, kwargs)
        inputs = list(tensors_in(given.values()))
        if op.namespace != "aten" or not all(map(_is_dense, inputs)):
            if not self.paused:
                self.refuse(f"runs {op}, which is for sparse or special tensors, or is not torch's")
            return op(*args, **kwargs)
        storages = list(map(storage_of, inputs))
        if name_of(op) == "lift_fresh":  # of `torch.tensor`
            self._made.update(storages)
        if not self.paused:
            self._check(op, given, inputs)
        line = users_line()
        for storage, tensor in zip(storages, inputs, strict=True):
            if storage not in self._made and not self.paused:
                self.read.setdefault(storage, (tensor, line))
        for tensor in written_by(op, given):
            self._before_write(tensor)
        if self.axes is None or self.paused:
            result = op(*args, **kwargs)
        else:
            self.calls.append(Call(op, self._numbers(self.axes, op, given), line))
            result = operators.run(self.axes, op, given)
        outputs = [tensor for tensor in tensors_in([result]) if _is_dense(tensor)]
        for storage in {*map(storage_of, outputs)}.difference(storages):
            self._made.add(storage)
            del self.writes[storage]  # of a dead one that had this number
        if not self.paused:
            self._note(op, inputs, outputs)
        return result

    def _check(self, op: Operator, given: Arguments, inputs: list[Tensor]) -> None:
        name, away = name_of(op), [tensor for tensor in inputs if tensor.device != self.device]
        if name == "lift_fresh" and inputs[0].is_cuda:
            self.refuse("copies values from the host, as torch.tensor or a list of indices does")
        elif any(t.numel() and (t.dim() or storage_of(t) not in self._made) for t in away):
            self.refuse(f"uses a tensor on {away[0].device}")
        elif _WAITING & {*op.tags} and name != "index" and given.get("output_size") is None:
            if not is_composite(op) or name in ("item", "is_nonzero"):
                self.refuse(WAITS + in_pyg())
        elif given.get("generator") is not None:
            self.refuse("draws from a generator of its own")

    def _note(self, op: Operator, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        away = [t for t in outputs if t.device != self.device and t.numel()]
        if away and len(away) == len(outputs) and name_of(op) not in _CONSTANTS:
            waits = any(tensor.device == self.device for tensor in inputs)
            self.refuse(WAITS if waits else f"makes a tensor on {away[0].device}")
        for tensor in *inputs, *outputs:
            self.sizes.update(tensor.shape)
            self.low_precision |= tensor.dtype in (torch.bfloat16, torch.float16)

    def _before_write(self, tensor: Tensor) -> None:
        self.writes[storage := storage_of(tensor)] += 1
        key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        if storage not in self._made and key not in self.written:
            self.written[key] = tensor
            if self._undoes:
                self._before.append((view := tensor.detach(), view.clone()))

    def _numbers(self, axes: Axes, op: Operator, given: Arguments) -> list[object]:
        if name_of(op) == "lift_fresh":
            return [given["self"].tolist()]
        values = (
            given.values()
            if operators.is_pointwise(op)
            else [value for key, value in given.items() if key not in _SIZES]
        )
        return [value for value in values if isinstance(value, int | float) and value == value]


_CONSTANTS = "lift_fresh", "detach", "scalar_tensor"
_SIZES = "end", "N", "output_size"


def require_same_calls(first: list[Call], second: list[Call]) -> None:
    """Of two runs with different padding. A size that has become a number shows here."""
    for one, other in zip(*sorted([first, second], key=len, reverse=True), strict=False):
        if one[:2] != other[:2]:
            raise Refusal(AS_NUMBER, one.line)
    if len(first) != len(second):
        raise Refusal(AS_NUMBER)


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not tensor.is_nested
