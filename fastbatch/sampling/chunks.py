"""A run of an order -> batches of indices, many from each launch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..base import backends, host_indices
from ..kernels.order import Run
from ..store import Store, engine_of


class Chunker:
    """Makes indices on `device`, with their plans if `store` is there and uses such."""

    def __init__(self, store: Store | None, device: torch.device) -> None:
        engine = None if store is None else engine_of(store)
        self._owner = None if engine is None else engine.identity
        self._sample: Callable[[Run], tuple[Tensor, Tensor | None]]
        if engine is not None and engine.device == device:
            self._sample = engine.collator.sample
        else:
            _, sample = backends.start(None, device, lambda kernels: kernels.sample)
            self._sample = lambda run: (sample(run.order, run.start, run.length, device), None)

    def batches(self, run: Run) -> Iterator[Tensor]:
        """Yield each batch, ready for the current stream and known to `collate`."""
        return itertools.chain.from_iterable(self._chunk(each).batches() for each in run.chunks())

    def _chunk(self, run: Run) -> host_indices.Chunk:
        with torch.inference_mode(False):
            indices, plans = self._sample(run)
        return host_indices.Chunk(run, indices, plans, self._owner)
