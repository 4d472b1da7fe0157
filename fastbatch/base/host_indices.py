"""What the host knows about the index tensors that a Sampler has handed out.

A graph batch is sized on the host, so its indices are needed there. Reading them back would wait
for the device. The host computes the same order itself instead.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ..kernels import cpu, cuda
from ..kernels.backend import DeviceCollator, Outputs
from ..kernels.draws import Draws
from ..kernels.order import Run
from ..kernels.torch_internals import version_of
from .arguments import as_indices


class Chunk:
    """Consecutive batches of an epoch, whose indices one launch has made."""

    def __init__(self, run: Run, indices: Tensor, plans: Tensor | None, owner: object) -> None:
        """`owner` is the `identity` of the Sampler's engine, which `plans` are for, or None."""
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
            entry = _known[key] = HostIndices(indices, functools.partial(_known.pop, key))
            entry.chunk, entry.place = self, place
            yield indices

    def draws(self, first: int) -> Draws:
        """Of the batch that starts so many indices into the chunk."""
        return self._run.order.draws(self._run.start + first * self._run.order.step)

    @functools.cached_property
    def on_host(self) -> Tensor:
        """The same indices."""
        return cpu.sample(self._run.order, self._run.start, self._run.length)


class HostIndices(weakref.ref[Tensor]):
    """Says that a tensor is a batch of `chunk`, for as long as it has not been edited."""

    __slots__ = ("chunk", "place")
    chunk: Chunk
    place: tuple[int, int, int, int]  # its bytes into the chunk, its count, its address, its plan's


# By identity, and not as an attribute of the tensor, which pickling would take along.
_known: dict[int, HostIndices] = {}
find = _known.get  # takes id(indices)


def draws_of(indices: object) -> Draws | None:
    """Those of the indices' positions in their epoch, if a Sampler made them.

    Not in a capture: its replays read whatever has been copied into the tensor by then.
    """
    entry = find(id(indices))
    if (
        entry is None
        or not isinstance(indices, Tensor)
        or version_of(indices)
        or cuda.is_capturing()
    ):
        return None
    return entry.chunk.draws(entry.place[0] // 8)


def collate(
    collator: DeviceCollator,
    identity: object,
    device: torch.device,
    indices: Tensor,
    draws: Draws | None = None,
) -> Outputs:
    """Collate a planned table's indices: with no wait, if a Sampler made them."""
    entry = find(id(indices))
    if entry is not None and not version_of(indices):
        chunk, (offset, count, address, plan) = entry.chunk, entry.place
        # `indices.data = ...` leaves the version alone.
        if indices.data_ptr() == address and indices.numel() == count:
            ours = chunk.planned_for is identity
            if ours or chunk.device == device:
                chunk.fence.join()
                host = chunk.on_host.data_ptr() + offset
                return collator.collate_at(host, count, address, plan if ours else 0, draws)
    return collator.collate(as_indices(indices.cpu()), None, draws)
