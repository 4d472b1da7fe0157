"""What follows the kernel on a whole batch of images. None of it waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...base import backends
from ...kernels import cpu, cuda, images
from ...kernels.augment import Images
from ...kernels.draws import Draws, passes
from ...kernels.table import Column, Conversion, Table

# Of a batch and its samples' keys. It leaves the batch as it is.
Operator: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Pass(NamedTuple):
    """Steps that the kernel could have done, had they come first."""

    images: Images
    convert: Conversion | None

    @classmethod
    def of(cls, steps: Images, convert: Conversion | None) -> Pass:
        if convert is not None and convert.moments is not None:
            convert = convert._replace(moments=cuda.uploaded(convert.moments, steps.values.device))
        return cls(steps, convert)

    def run(self, batch: Tensor, keys: Tensor, draws: Draws) -> Tensor:
        batch = batch.contiguous()
        if not batch.is_cpu:
            return images.augmented(*self, batch, keys)
        column = Column("images", batch, convert=self.convert, augment=self.images)
        table = Table((column,), keys.new_empty(len(batch) + 1, 0), cpu.HOST)
        every = torch.arange(len(batch), device=cpu.HOST)
        (made,), _ = backends.host_collator(table).collate(every, None, draws)
        return made


class Gated(NamedTuple):
    """For only the samples that pass the gates."""

    chain: Chain
    gates: tuple[int, ...]

    def run(self, batch: Tensor, keys: Tensor, draws: Draws) -> Tensor:
        passed = passes(keys, self.gates).view(-1, *[1] * (batch.dim() - 1))
        return torch.where(passed, self.chain.run(batch, keys, draws), batch)


class Chain(NamedTuple):
    stages: list[Stage]

    def constants(self) -> Iterator[Tensor]:
        for stage in self.stages:
            if isinstance(stage, Gated):
                yield from stage.chain.constants()
            elif isinstance(stage, Pass):
                yield from _tensors([*stage.images, *(stage.convert or ())])
            else:
                yield from _tensors(vars(stage).values())

    def apply(self, batch: Tensor, draws: Draws) -> Tensor:
        return self.run(batch, draws.keys(len(batch), batch.device), draws)

    def run(self, batch: Tensor, keys: Tensor, draws: Draws) -> Tensor:
        for stage in self.stages:
            if isinstance(stage, Pass | Gated):
                batch = stage.run(batch, keys, draws)
            else:
                batch = stage(batch, keys)
        return batch


Stage: TypeAlias = Operator | Pass | Gated


def _tensors(values: Iterable[object]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
