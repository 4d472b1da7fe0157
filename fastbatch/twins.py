"""What the host knows about the index tensors that a Sampler has handed out.

A graph batch is sized on the host, so its indices are needed there. Reading them back would wait
for the device. The host computes the same order itself instead: the *twin* of the device's.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

from torch import Tensor

from .kernels import cpu, cuda
from .kernels.order import Order


@dataclass(eq=False)
class Chunk:
    """Consecutive batches of an epoch, whose indices one launch has made."""

    order: Order
    start: int
    count: int
    batch_size: int
    owner: object | None  # the token of the Sampler's store
    plans: Tensor | None  # on the device, for that store: a row for each batch
    fence: cuda.Fence

    @functools.cached_property
    def on_host(self) -> tuple[Tensor, ...]:
        """Each batch's indices."""
        return cpu.sample(self.order, self.start, self.count).split(self.batch_size)


class Twin(weakref.ref[Tensor]):
    """Says that a tensor is batch `position` of `chunk`, for as long as its version is 0."""

    __slots__ = ("chunk", "key", "position")
    chunk: Chunk
    key: int
    position: int


# By identity, and not as an attribute of the tensor, which pickling would take along.
_twins: dict[int, Twin] = {}
find = _twins.get  # takes id(indices)


def register(indices: Tensor, chunk: Chunk, position: int) -> None:
    twin = Twin(indices, _forget)
    twin.chunk, twin.key, twin.position = chunk, id(indices), position
    _twins[twin.key] = twin


def _forget(twin: Twin, twins: dict[int, Twin] = _twins) -> None:  # globals may be gone at exit
    del twins[twin.key]
