"""The part of a batch's transforms that runs on the host, so that a worker can do it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ...base.arguments import as_indices
from ...base.reachable import reachable
from ...kernels.cpu import HOST
from ...kernels.draws import Draws
from ...kernels.extension import native
from ...schema.forms import pillow_images, restored
from ...schema.graph_support import graph_support, is_graph
from ...schema.misplaced import refuse_datasets
from ...schema.nodes import ColumnNode, Node, Objects, ObjectsNode, RowsNode
from ...schema.samples import samples_in
from .chain import Place
from .forms import WHOLE, Form
from .generators import Seeding
from .samples import collatable, copied, opened, original, transformed, with_metadata
from .segments import Segment, Segments, of_one_kind

ON_HOST = Place(HOST, None)


class Job(NamedTuple):
    """One batch. It is all on the host."""

    value: Any  # as the kernel has made it; or None if `rows` say it all
    rows: list[int] | None  # the table's samples, where those are needed
    draws: Draws


class Stacked(NamedTuple):
    """Images that still lack their last steps."""

    images: Tensor
    segment: Segment


@dataclasses.dataclass(eq=False)
class InPython:
    name: str
    node: Node  # that a job's value is of
    objects: Objects
    form: Form
    metadata: list[Any] | None  # of each PIL image of the table
    segments: Segments
    follow_batch: list[str]
    exclude_keys: list[str]
    seeding: Seeding

    def tensors(self) -> Iterator[Any]:
        """Those that the steps hold as their state."""
        return reachable(opened(self.segments.steps.every), (Tensor,))

    def __call__(self, job: Job) -> list[Any]:
        """Return the batch, or one for each view. Each is collated, or else `Stacked`."""
        # Setting the default device would slow down each of the steps' operators.
        with contextlib.nullcontext() if torch.empty(0).is_cpu else HOST:
            return self.seeding.run(functools.partial(self._batches, job))

    def _batches(self, job: Job, seed: Callable[[int], None]) -> list[Any]:
        """It leaves the job as it is, since it may be called again."""
        run, steps = functools.partial(self._run, job.draws, seed), self.segments.steps
        made = [run(self.samples(job), steps.shared, not steps.views)]
        if steps.views:
            made = [run(list(map(copied, made[0])), view, True) for view in steps.views]
        return [m if isinstance(m, Stacked) else self.collated([*map(collatable, m)]) for m in made]

    def _run(
        self, draws: Draws, seed: Callable[[int], None], samples: Any, own: range, is_last: bool
    ) -> Any:
        steps, at, is_whole = self.segments.steps, own.start, self.form == WHOLE
        while at < own.stop:
            found = of_one_kind(samples) if at in steps.cuts else None
            if found and (segment := self.segments.longest(found[0], at, own.stop)):
                images, at = default_collate(found[1]).contiguous(), segment.stop
                if is_last and at == own.stop:
                    return Stacked(images, segment)
                with torch.autocast("cpu", enabled=False):
                    images = self.segments.operator(segment, ON_HOST, False)(images, draws)
                samples = _rows(images, segment.form)
                continue
            stop = next((cut for cut in range(at + 1, own.stop) if cut in steps.stops), own.stop)
            each, keys = steps.every[at:stop], _seeds(draws, len(samples), steps.word_at(at))
            for i, key in enumerate(keys):
                seed(key)
                samples[i] = transformed(self.name, samples[i], each, is_whole)
            at = stop
        return samples

    def samples(self, job: Job) -> list[Any]:
        """Copies, which the steps may edit."""
        if isinstance(self.node, ObjectsNode):
            values = self.objects[self.node.values]
            samples = [original(copied(values[row]), self.form, None) for row in job.rows or ()]
        elif isinstance(self.node, RowsNode):
            rows = self.objects[self.node.data].index_select(0, as_indices(job.rows or []))
            samples = _rows(rows, self.form if self.form in ("PIL", "Image") else self.node.form)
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


def _seeds(draws: Draws, count: int, word: int) -> list[int]:
    offsets = [0] if draws.offsets is None else draws.offsets.tolist()
    return native.streams(
        *draws[:3], (offsets * count if len(offsets) == 1 else offsets)[:count], word
    )
