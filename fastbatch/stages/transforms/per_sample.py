"""Runs transforms on each sample in Python, and collates the results as the stock loader does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ...kernels.cpu import HOST
from ...kernels.draws import stream
from ...kernels.table import Plan
from ...schema.graph_support import graph_support, is_graph
from ...schema.misplaced import refuse_datasets
from ...schema.nodes import Assemble, Node, Objects, ObjectsNode
from ...schema.samples import samples_in
from ..stage import Request
from .forms import WHOLE, Form
from .generators import generators_kept, seed
from .known import describe
from .samples import collatable, copied, original, transformed


class PerSample(NamedTuple):
    name: str
    value: Assemble  # of the batch before the steps
    node: Node  # that `value` is made from
    objects: Objects
    form: Form
    metadata: list[Any] | None  # of each PIL image of the table
    steps: list[Any]
    word: int
    device: torch.device
    channels_last: bool
    follow_batch: list[str]
    exclude_keys: list[str]

    def batch(self, outputs: list[Any], plan: Plan | None, request: Request) -> object:
        draws, _, _, each = request
        samples = self._samples(self.value(outputs, plan), plan)
        if not samples:
            raise ValueError(
                f"An empty batch has no shape after {describe(self.steps[0])}. Pass an index."
            )
        seeds = stream(draws.keys(len(samples), HOST), self.word).tolist()
        with generators_kept(), HOST:
            batch = self._collated(list(map(self._transformed, samples, seeds)))

        def placed(tensor: Tensor) -> Tensor:
            last = self.channels_last and tensor.dim() == 4
            tensor = tensor.to(
                self.device, memory_format=torch.channels_last if last else torch.preserve_format
            )
            return tensor if each is None else each(tensor)

        return _mapped(placed, batch)

    def _samples(self, batch: Any, plan: Plan | None) -> list[Any]:
        if isinstance(self.node, ObjectsNode):
            rows = map(copied, batch) if self.form in ("object", WHOLE) else batch
        elif self.form in ("PIL", "Image"):
            rows = batch.cpu()
        else:
            return samples_in(self.node, batch, self.objects)
        if plan is None or self.metadata is None:
            return [original(row, self.form, None) for row in rows]
        each = zip(rows, plan.take(self.metadata), strict=True)
        return [original(row, self.form, metadata) for row, metadata in each]

    def _transformed(self, sample: Any, key: int) -> Any:
        seed(key)
        return collatable(transformed(self.name, sample, self.steps, self.form == WHOLE))

    def _collated(self, samples: list[Any]) -> Any:
        first = samples[0]
        first = [*first.values()] if isinstance(first, Mapping) else first
        parts = first if isinstance(first, list | tuple) else [first]
        for graph in filter(is_graph, parts):
            refuse_datasets(graph, f"After its transforms, a field of {self.name}", {})
        try:
            if any(map(is_graph, parts)):
                return graph_support().stock_collate(samples, self.follow_batch, self.exclude_keys)
            if self.exclude_keys and isinstance(samples[0], Mapping):
                left_out = set(self.exclude_keys)
                samples = [{k: v for k, v in s.items() if k not in left_out} for s in samples]
            return default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"After its transforms, {self.name} cannot be collated: {error}"
            ) from error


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
