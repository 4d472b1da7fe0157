"""What the host knows about the index tensors that a Sampler has handed out.

A graph batch is sized on the host, so its indices are needed there. Reading them back would wait
for the device. The host computes the same order itself instead: the *twin* of the device's.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels import cpu, cuda
from ..kernels.order import Run


class Chunk:
    """Consecutive batches of an epoch, whose indices one launch has made."""

    def __init__(self, run: Run, indices: Tensor, plans: Tensor | None, owner: object) -> None:
        """`owner` is the token of the Sampler's store, or None. `plans` are for that store."""
        self._run, self._indices, self._plans, self.owner = run, indices, plans, owner
        self.device, self.fence = indices.device, cuda.Fence(indices.device, [indices, plans])
        self.planned_for = None if plans is None else owner

    def batches(self) -> Iterator[Tensor]:
        """Yield each batch's indices, ready for the current stream and known to `find`."""
        (_, _, length, size, _), plans, join = self._run, self._plans, self.fence.join
        # Inference tensors have no version to show an edit by. Unlike split, this gives each piece
        # a version of its own.
        with torch.inference_mode(False):
            pieces = self._indices.unsafe_split(size)
        places = zip(
            range(0, 8 * length, 8 * size),
            [*[size] * (len(pieces) - 1), pieces[-1].numel()],
            itertools.count(self._indices.data_ptr(), 8 * size),
            itertools.count(*(0, 0) if plans is None else (plans.data_ptr(), 8 * plans.stride(0))),
        )
        for indices, place in zip(pieces, places, strict=False):
            join()
            key = id(indices)
            twin = _twins[key] = Twin(indices, functools.partial(_twins.pop, key))
            twin.chunk, twin.place = self, place
            yield indices

    @functools.cached_property
    def on_host(self) -> Tensor:
        """The same indices."""
        return cpu.sample(self._run.order, self._run.start, self._run.length)


class Twin(weakref.ref[Tensor]):
    """Says that a tensor is a batch of `chunk`, for as long as it has not been edited."""

    __slots__ = ("chunk", "place")
    chunk: Chunk
    place: tuple[int, int, int, int]  # its bytes into the chunk, its count, its address, its plan's


# By identity, and not as an attribute of the tensor, which pickling would take along.
_twins: dict[int, Twin] = {}
find = _twins.get  # takes id(indices)
