"""Batches of indices, epoch after epoch."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import backends, twins
from ..arguments import Device, as_device, integer
from ..kernels import cuda
from ..kernels.order import MAX_SAMPLES, Order, shuffled
from ..store import Store
from .permutation import MAX_SEED

# Indices are made ahead, in chunks: large enough to hide a launch, too small to stall a step.
_CHUNK_INDICES = 16_384
_CHUNK_BATCHES = 128


class Sampler:
    """Yields int64 index tensors `[batch_size]`: consecutive slices of the epoch's order.

    Each pass that delivers a batch uses up an epoch, finished or not, so the next pass has a new
    order. Memory does not grow with the number of samples.

    Args:
        store_or_n: A store, or a number of samples.
        batch_size: The last batch of an epoch may be shorter, unless `drop_last`.
        shuffle: Whether the order is `permutation(n, seed=seed, epoch=epoch)` or `range(n)`.
        seed: From 0 to 2**64 - 1. `None` draws one from `generator`, or torch's global one.
        device: Where the indices are made: by default with the store, or else on the CPU.

    >>> [indices.tolist() for indices in fastbatch.Sampler(5, 2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        store_or_n: Store | int,
        batch_size: int,
        shuffle: bool = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        device: Device | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if isinstance(store_or_n, Store):
            self._store: Store | None = store_or_n
            self._n = len(store_or_n)
            self.device = store_or_n.device if device is None else as_device(device)
        elif hasattr(store_or_n, "__len__") and getattr(store_or_n, "ndim", None) != 0:
            raise TypeError(
                f"A Sampler takes a Store or a number of samples, not {type(store_or_n).__name__}."
                " Pass fastbatch.pack(data) or len(data)."
            )
        else:
            self._store, self._n = None, integer("n", store_or_n, 0, MAX_SAMPLES)
            self.device = as_device("cpu" if device is None else device)
        self.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.seed = _draw_seed(generator) if seed is None else integer("seed", seed, 0, MAX_SEED)
        self.epoch = 0  # of the next pass
        self._beside = self._store is not None and self._store.device == self.device
        backend = self._store.backend if self._store is not None and self._beside else None
        _, self._sample = backends.start(backend, self.device, lambda kernels: kernels.sample)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass to deliver a batch. Later ones count on."""
        self.epoch = integer("epoch", epoch, 0, MAX_SEED)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return (self._n + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Tensor]:
        for chunk, batches in self._chunks():
            for position, indices in enumerate(batches):
                chunk.fence.join()
                twins.register(indices, chunk, position)
                yield indices

    def _chunks(self) -> Iterator[tuple[twins.Chunk, tuple[Tensor, ...]]]:
        """Make one pass. Nothing is read or changed before the first `next`."""
        end = min(self._n, len(self) * self.batch_size)
        if not end:
            return
        size = min(self.batch_size, end)
        order = shuffled(self._n, self.seed, self.epoch) if self.shuffle else Order(self._n)
        self.epoch = (self.epoch + 1) & MAX_SEED
        step = size * max(1, min(_CHUNK_BATCHES, _CHUNK_INDICES // size))
        for start in range(0, end, step):
            yield self._chunk(order, start, min(step, end - start), size)

    @torch.inference_mode(False)  # inference tensors have no version to show an edit by
    def _chunk(
        self, order: Order, start: int, count: int, size: int
    ) -> tuple[twins.Chunk, tuple[Tensor, ...]]:
        store = self._store
        made = (
            store._sample(order, start, count, size) if store is not None and self._beside else None
        )
        indices, plans = made or (self._sample(order, start, count, self.device), None)
        fence = cuda.Fence(indices) if plans is None else cuda.Fence(indices, plans)
        owner = None if store is None else store._token
        # Unlike split, this gives each piece a version of its own.
        pieces = indices.unsafe_split(size)
        return twins.Chunk(order, start, count, size, owner, plans, fence), tuple(pieces)


def _draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
