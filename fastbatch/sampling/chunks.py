"""A run of an order -> batches of indices, many from each launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .. import backends, twins
from ..kernels import cuda
from ..kernels.order import Order
from ..store import Store

# Indices are made ahead, in chunks: large enough to hide a launch, too small to stall a step.
CHUNK_INDICES = 16_384
_CHUNK_BATCHES = 128


def chunks(order: Order, start: int, count: int, batch_size: int) -> Iterator[tuple[int, int]]:
    """Cut a run into chunks of whole batches, each as its start and its count."""
    step = batch_size * max(1, min(_CHUNK_BATCHES, CHUNK_INDICES // batch_size))
    for made in range(0, count, step):
        yield start + made * order.step, min(step, count - made)


class Chunker:
    """Makes indices on `device`, with their plans if `store` is there and uses such."""

    def __init__(self, store: Store | None, device: torch.device) -> None:
        self._device, self._owner = device, None if store is None else store._token
        self._beside = store if store is not None and store.device == device else None
        backend = None if self._beside is None else self._beside.backend
        _, self._sample = backends.start(backend, device, lambda kernels: kernels.sample)

    def run(
        self, order: Order, start: int, count: int, batch_size: int, twinned: bool
    ) -> Iterator[Iterable[Tensor]]:
        """Yield the batches of each chunk of `count` positions. Only the last may be short.

        Indices that only host kernels will see need not be `twinned`.
        """
        size = min(batch_size, count)
        for first, length in chunks(order, start, count, size):
            chunk, batches = self._chunk(order, first, length, size)
            yield _with_twins(chunk, batches) if twinned else batches

    @torch.inference_mode(False)  # inference tensors have no version to show an edit by
    def _chunk(
        self, order: Order, start: int, count: int, size: int
    ) -> tuple[twins.Chunk, Iterable[Tensor]]:
        made = None if self._beside is None else self._beside._sample(order, start, count, size)
        indices, plans = made or (self._sample(order, start, count, self._device), None)
        fence = cuda.Fence(indices) if plans is None else cuda.Fence(indices, plans)
        # Unlike split, this gives each piece a version of its own.
        pieces = indices.unsafe_split(size)
        return twins.Chunk(order, start, count, size, self._owner, plans, fence), pieces


def _with_twins(chunk: twins.Chunk, batches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Make each batch ready for the current stream, and known to `collate`."""
    for position, indices in enumerate(batches):
        chunk.fence.join()
        twins.register(indices, chunk, position)
        yield indices
