"""The part of a batch's transforms that runs on the host, so that a worker can do it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ...kernels.backend import Operator
from ...kernels.cpu import HOST
from ...kernels.draws import Draws
from ...kernels.extension import native
from ...schema.forms import pillow_images, restored
from ...schema.graph_support import graph_support, is_graph
from ...schema.misplaced import refuse_datasets
from ...schema.nodes import ColumnNode, Node, Objects, ObjectsNode
from ...schema.samples import samples_in
from .chain import Place
from .forms import WHOLE, Form
from .generators import Seeding
from .samples import collatable, copied, original, transformed, with_metadata
from .segments import Kind, Segment, pixels_in


class Job(NamedTuple):
    """One batch. It is all on the host."""

    value: Any  # as the kernel has made it; or None for Python objects
    rows: list[int] | None  # the table's samples, where those are needed
    draws: Draws


class Stacked(NamedTuple):
    """Images that still lack the last segment."""

    images: Tensor
    others: dict[
        int, Any
    ]  # the samples of another kind by their places, which have been through it


@dataclasses.dataclass(eq=False)
class InPython:
    name: str
    node: Node  # that a job's value is of
    objects: Objects
    form: Form
    metadata: list[Any] | None  # of each PIL image of the table
    segments: list[Segment]
    follow_batch: list[str]
    exclude_keys: list[str]
    seeding: Seeding
    _operators: dict[int, Operator] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_operators": {}}

    def __call__(self, job: Job) -> Any:
        """Return the collated batch, or `Stacked` if the last segment runs on the batch."""
        # Setting the default device would slow down each of the steps' operators.
        with contextlib.nullcontext() if torch.empty(0).is_cpu else HOST:
            return self.seeding.run(functools.partial(self._batch, job))

    def _batch(self, job: Job, seed: Callable[[int], None]) -> Any:
        """It leaves the job as it is, since it may be called again."""
        samples = self.samples(job)
        *draws, given = job.draws
        offsets = [0] if given is None else given.tolist()
        offsets = (offsets * len(samples) if len(offsets) == 1 else offsets)[: len(samples)]
        for at, segment in enumerate(self.segments):
            seeds, steps = native.streams(*draws, offsets, segment.word), segment.steps

            def alone(sample: Any, key: int, steps: list[Any] = steps) -> Any:
                seed(key)
                return transformed(self.name, sample, steps, self.form == WHOLE)

            if segment.given is None or segment.made is None:
                samples = list(map(alone, samples, seeds))
                continue
            images, odd = _stacked(samples, segment.given)
            others = {i: alone(samples[i], seeds[i]) for i in odd}
            if segment is self.segments[-1]:
                return Stacked(images, {i: collatable(each) for i, each in others.items()})
            if at not in self._operators:
                self._operators[at] = segment.operator(Place(HOST, None))
            samples = _rows(self._operators[at](images, job.draws), segment.made.form)
            samples = [others.get(i, sample) for i, sample in enumerate(samples)]
        return self.collated(list(map(collatable, samples)))

    def samples(self, job: Job) -> list[Any]:
        """Copies, which the steps may edit."""
        if isinstance(self.node, ObjectsNode):
            values = self.objects[self.node.values]
            samples = [original(copied(values[row]), self.form, None) for row in job.rows or ()]
        elif isinstance(self.node, ColumnNode) or self.form in ("PIL", "Image"):
            form = self.form if self.form in ("PIL", "Image") else getattr(self.node, "form", "")
            samples = _rows(job.value if form == "PIL" else job.value.clone(), form)
        else:
            return samples_in(self.node, copied(job.value), self.objects)
        if self.metadata is None or job.rows is None:
            return samples
        return [
            with_metadata(s, self.metadata[row]) for s, row in zip(samples, job.rows, strict=True)
        ]

    def collated(self, samples: list[Any]) -> Any:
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


def _rows(batch: Tensor, form: Form) -> list[Any]:
    if form == "PIL":
        return pillow_images(batch)
    rows = list(batch.unbind())
    return rows if form in ("", "tensor") else [restored(row, form) for row in rows]


def _stacked(samples: list[Any], kind: Kind) -> tuple[Tensor, list[int]]:
    """Return the samples as one new batch, and the places of those that are of another kind."""
    (form, shape, dtype), rows, odd = kind, [], []
    for at, sample in enumerate(samples):
        is_plain = type(sample) is Tensor and sample.is_cpu and not sample.requires_grad
        own, row = ("tensor", sample) if is_plain else pixels_in(sample) or ("", None)
        if own != form or row is None or row.shape != shape or row.dtype != dtype:
            odd.append(at)
            row = torch.zeros(shape, dtype=dtype)
        rows.append(row)
    return default_collate(rows).contiguous(), odd
