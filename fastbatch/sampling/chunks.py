"""A run of an order -> batches of indices, many from each launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..base import backends, host_indices
from ..kernels.order import Run
from ..store import Store


class Chunker:
    """Makes indices on `device`, with their plans if `store` is there and uses such."""

    def __init__(self, store: Store | None, device: torch.device) -> None:
        self._device, self._owner = device, None if store is None else store._token
        beside = store if store is not None and store.device == device else None
        self._gpu = None if beside is None else beside._gpu
        backend = None if beside is None else beside.backend
        _, self._sample = backends.start(backend, device, lambda kernels: kernels.sample)

    def batches(self, run: Run) -> Iterator[Tensor]:
        """Yield each batch, ready for the current stream and known to `collate`."""
        return itertools.chain.from_iterable(self._chunk(each).batches() for each in run.chunks())

    def _chunk(self, run: Run) -> host_indices.Chunk:
        with torch.inference_mode(False):
            if self._gpu is None:
                indices, plans = self._sample(run.order, run.start, run.length, self._device), None
            else:
                indices, plans = self._gpu.sample(run)
        return host_indices.Chunk(run, indices, plans, self._owner)
