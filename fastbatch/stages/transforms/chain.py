"""What follows the collate kernel on a whole batch of images. None of it waits for the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...base import backends
from ...base.pinning import pinned
from ...kernels import cuda, reference
from ...kernels.adjust import Adjust, Choices
from ...kernels.backend import Backend, ImageStep, Operator
from ...kernels.cpu import HOST
from ...kernels.draws import Draws, passes
from ...kernels.pins import Pin
from ...kernels.resize import Resize
from ...kernels.table import Column, Table
from .fused import Fused, Gates


class Place(NamedTuple):
    device: torch.device
    backend: str | None


class Adjusting(NamedTuple):
    steps: tuple[Choices, ...]
    shape: tuple[int, int, int]
    dtype: torch.dtype


class Resizing(NamedTuple):
    step: Resize
    shape: tuple[int, ...]  # of a result, which for a mask may lack the channel
    dtype: torch.dtype


class Chosen(NamedTuple):
    """Each option runs on all samples, and its result is kept for those that pass its gates."""

    options: list[tuple[Gates, list[Link]]]
    keeps_shape: bool  # so that a sample may pass none


Link: TypeAlias = Fused | Adjusting | Resizing | Chosen | Callable[[Tensor], Tensor]


def chain_of(links: Sequence[Link], place: Place, channels_last: bool = False) -> Operator:
    """With `channels_last`, the last link is `Fused`."""

    def make(kernels: Backend) -> Operator:
        compiler = _Compiler(kernels, place.device)
        run = compiler.chain(links, channels_last)
        fence = cuda.Fence(place.device, (), compiler.tables, [p.readers for p in compiler.pins])

        def chain(batch: Tensor, draws: Draws, pins: object = compiler.pins) -> Tensor:
            fence.join()
            return run(batch, draws)

        return chain

    return backends.start(place.backend, place.device, make)[1]


class _Compiler:
    def __init__(self, kernels: Backend, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        self.tables: list[Tensor] = []  # that the operators read
        self.pins: list[Pin] = []

    def chain(self, links: Sequence[Link], channels_last: bool = False) -> Operator:
        return functools.partial(_in_turn, list(self._operators(links, channels_last)))

    def _operators(self, links: Sequence[Link], channels_last: bool) -> Iterator[Operator]:
        for at, link in enumerate(links, 1):
            if isinstance(link, Fused):
                if (last := channels_last and at == len(links)) or not link.does_nothing:
                    yield self._fused(link, last)
                elif link.shape != link.given[0]:
                    yield functools.partial(_reshaped, link.shape)
            elif isinstance(link, Adjusting):
                upload = functools.partial(cuda.uploaded, device=self._device)
                step = Adjust.of(link.shape, link.steps, upload)
                self.tables += step.steps, step.choices, step.values
                yield functools.partial(_adjusted, self._typed(step, link.dtype), link.shape)
            elif isinstance(link, Resizing):
                yield self._resizing(link)
            elif isinstance(link, Chosen):
                options = [(gates, self.chain(own)) for gates, own in link.options]
                yield functools.partial(_chosen, options, link.keeps_shape)
            else:
                yield functools.partial(_mapped, link)

    def _fused(self, fused: Fused, channels_last: bool) -> Operator:
        (images, convert), (shape, dtype) = fused.finish(self._device, channels_last), fused.given
        row = torch.empty(1, *shape, dtype=dtype, device=HOST)
        column = Column("images", row, convert=convert, augment=images)
        self.tables += column.tables
        return self._kernels.operator(column, dtype, self._device)

    def _resizing(self, link: Resizing) -> Operator:
        step = link.step
        if step.pixels is not None:
            table = pinned(Table((Column("images", step.pixels),), step.sizes, self._device))
            step = step._replace(pixels=table.columns[0].data)
            self.pins += table.pins
        self.tables += [table for table in (step.sizes, step.pixels) if table is not None]
        return functools.partial(_resized, self._typed(step, link.dtype), step, link.shape)

    def _typed(self, step: ImageStep, dtype: torch.dtype) -> Operator:
        """As in torchvision, other integers are worked on as float32. So are narrower floats."""
        if dtype in (torch.uint8, torch.float32, torch.float64):
            kernels: Backend = reference if dtype == torch.float64 else self._kernels
            return kernels.operator(step, dtype, self._device)
        operator = self._kernels.operator(step, torch.float32, self._device)
        return lambda batch, draws: operator(batch.float(), draws).to(dtype)


def _in_turn(operators: list[Operator], batch: Tensor, draws: Draws) -> Tensor:
    for operator in operators:
        batch = operator(batch, draws)
    return batch


def _reshaped(shape: tuple[int, ...], batch: Tensor, draws: Draws) -> Tensor:
    return batch.resize_(len(batch), *shape)


def _adjusted(operator: Operator, shape: tuple[int, ...], batch: Tensor, draws: Draws) -> Tensor:
    if (own := batch.shape)[1:] == shape:
        return operator(batch, draws)
    return operator(batch.resize_(len(batch), *shape), draws).resize_(
        own
    )  # a view would not own it


def _resized(
    operator: Operator, step: Resize, shape: tuple[int, ...], batch: Tensor, draws: Draws
) -> Tensor:
    given = batch.view(-1, step.channels, *step.given) if step.pixels is None else batch
    made = operator(given, draws)
    return made if len(shape) == 3 else made.resize_(len(batch), *shape)


def _mapped(function: Callable[[Tensor], Tensor], batch: Tensor, draws: Draws) -> Tensor:
    return function(batch)


def _chosen(
    options: list[tuple[Gates, Operator]], keeps_shape: bool, batch: Tensor, draws: Draws
) -> Tensor:
    keys, made = draws.keys(len(batch), batch.device), batch if keeps_shape else None
    for gates, operator in options:
        own = operator(batch.clone(), draws)
        passed = passes(keys, gates).view(-1, *[1] * (own.dim() - 1))
        made = own if made is None else torch.where(passed, own, made)
    assert made is not None
    return made
