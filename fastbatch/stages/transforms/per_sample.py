"""Runs transforms on each sample in Python, and collates the results as the stock loader does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ...kernels import cuda
from ...kernels.draws import Draws
from ...kernels.table import Plan
from ...schema.graph_support import graph_support, is_graph
from ...schema.nodes import Assemble, CallNode, ObjectsNode, RowsNode, TransformNode, walk
from ...schema.recipe import Context, compile_node
from ...schema.samples import on_host
from ..stage import Later, Request
from .chain import Place
from .forms import WHOLE
from .generators import Seeding, generators_of
from .in_python import ON_HOST, InPython, Job, Stacked
from .known import describe
from .samples import leaves, opened
from .segments import Segments, Steps

_FEW = 4  # images


class PerSample:
    def __init__(
        self, node: TransformNode, context: Context, place: Place, follow: list[str]
    ) -> None:
        """`node.steps` refers to the steps and their word."""
        self._node, self._objects, self._place = node, context.objects, place
        by_rows = isinstance(node.value, ObjectsNode | RowsNode)
        self._value: Assemble | None = None if by_rows else compile_node(node.value, context)
        self._follow = [*dict.fromkeys([*follow, *node.follow_batch])]
        self._steps, self._word = context.objects[node.steps]
        self._is_nested = any(isinstance(each, CallNode) for each in walk(node.value))

    def batch(self, outputs: list[Any], plan: Plan | None, request: Request) -> object:
        if not request.samples:
            raise ValueError(
                f"An empty batch has no shape after {describe(self._steps[0])}. Pass an index."
            )
        if request.ahead and self._is_nested:  # it needs the result of another
            return Later([], lambda _: self.batch(outputs, plan, request._replace(ahead=False)))
        needs_rows = self._value is None or self._node.notes is not None
        rows = plan.samples() if plan and needs_rows else None
        value = None if self._value is None else on_host(self._value(outputs, plan))
        job = Job(value, rows, _on_host(request.draws))
        if request.ahead and self._suits_workers:
            return Later([(self._python, job)], lambda made: self._finished(next(made), request))
        if request.ahead:
            return Later([], lambda _: self._finished(self._python(job), request))
        return self._finished(self._python(job), request)

    @functools.cached_property
    def _python(self) -> InPython:
        node, objects = self._node, self._objects
        notes = None if node.notes is None else objects[node.notes]
        steps = Steps.of(self._steps, self._word, node.form == WHOLE)
        source = node.name, node.value, objects, node.form, notes
        keys = self._follow, list(node.exclude_keys)
        return InPython(*source, Segments(steps), *keys, Seeding(self._has_generators))

    @functools.cached_property
    def _has_generators(self) -> bool:
        return bool(generators_of(opened(self._steps)))

    @functools.cached_property
    def _suits_workers(self) -> bool:
        """Each would have its own copy of a step's generator, and none may touch a GPU."""
        value = self._node.value
        held = self._objects[value.values][0] if isinstance(value, ObjectsNode) else None
        on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in leaves(held))
        return not (on_gpu or self._has_generators)

    def _finished(self, made: list[Any], request: Request) -> object:
        device, each = self._place.device, request.each

        def placed(tensor: Tensor) -> Tensor:
            last = self._node.channels_last and tensor.dim() == 4
            layout = torch.channels_last if last else torch.preserve_format
            tensor = tensor.to(device, memory_format=layout)
            return tensor if each is None else each(tensor)

        made = [self._last(m, request.draws) if isinstance(m, Stacked) else m for m in made]
        return _mapped(placed, made if self._python.segments.steps.views else made[0])

    def _last(self, stacked: Stacked, draws: Draws) -> Tensor:
        """Triton compiles for each size, and a few images may have one by chance."""
        images, place = stacked.images, self._place
        if len(images) < _FEW:
            place, draws = ON_HOST, _on_host(draws)
        operator = self._python.segments.operator(stacked.segment, place, self._node.channels_last)
        with torch.autocast(place.device.type, enabled=False):
            return operator(cuda.uploaded(images, place.device), draws)


def _on_host(draws: Draws) -> Draws:
    return draws if draws.offsets is None else draws._replace(offsets=draws.offsets.cpu())


def _mapped(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Replace each tensor of a batch that the stock collation has just made."""
    if isinstance(batch, Tensor):
        return function(batch)
    if is_graph(batch):
        for fields in graph_support().fields_by_type(batch).values():
            _mapped(function, fields)
    elif isinstance(batch, MutableMapping | list):
        for key in list(batch) if isinstance(batch, Mapping) else range(len(batch)):
            batch[key] = _mapped(function, batch[key])
    elif hasattr(batch, "_fields"):
        return type(batch)(*(_mapped(function, item) for item in batch))
    return batch
