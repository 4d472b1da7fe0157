"""The draws of transforms, where the order comes from a sampler that brings no positions."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..base.arguments import integer
from ..base.host_indices import draws_of
from ..kernels.draws import Draws
from ..kernels.order import MAX_SAMPLES
from .permutation import MAX_SEED, branch
from .ranks import group_size
from .states import SavedState, State, number


class UserDraws:
    """Counts the samples. Ranks take turns, as under a `DistributedSampler`.

    A sampler that is never told of an epoch repeats its first, and gets a lap with new draws. One
    with a state of its own may go on anywhere, so its samples are counted through all epochs.
    """

    def __init__(
        self,
        source: object,
        stateful: bool,
        seed: int,
        lap: int = 0,
        samples: int = 0,
        epoch: int | None = None,
    ) -> None:
        self._source, self._stateful = source, stateful
        self._seed, self._lap, self._samples = seed, lap, samples
        self._epoch = epoch  # of the latest pass

    def pickled(self) -> State:
        return {
            "seed": self._seed,
            "lap": self._lap,
            "samples": self._samples,
            "epoch": self._epoch,
        }

    def forget_epoch(self) -> None:
        """The next pass is meant to have its epoch's draws, even if the last one had them."""
        self._lap, self._epoch = 0, None

    def paired(self, batches: Iterable[Any], epoch: int) -> Iterator[tuple[Any, Draws]]:
        """Yield each batch's indices with their draws."""
        if self._epoch is not None:
            self._lap = self._lap + 1 if epoch == self._epoch else 0
        self._epoch, samples = epoch, self._samples if self._stateful else 0
        seed, epoch = (self._seed, 0) if self._stateful else (branch(self._seed, self._lap), epoch)
        rank = rank_of(self._source)
        ranks = getattr(self._source, "num_replicas", group_size() or 1)
        for indices in batches:
            draws = Draws.of(seed, epoch, rank + samples * ranks, ranks)
            self._samples = samples = samples + _count(indices)
            yield indices, draws_of(indices) or draws

    def state(self) -> State:
        return {
            "seed": self._seed,
            **({"samples": self._samples} if self._stateful else {"lap": self._lap}),
        }

    def loaded(self, state: SavedState) -> UserDraws:
        """Return a copy that goes on from `state`, which may be from a loader with no transform."""
        seed = integer("The state's seed", state.get("seed", self._seed), 0, MAX_SEED)
        lap = 0 if state.get("batches") is None else number(state, "lap", 2**31)
        samples = number(state, "samples", MAX_SAMPLES)
        return UserDraws(self._source, self._stateful, seed, lap, samples)


def rank_of(sampler: object) -> int:
    """Whose slice it gives. If it does not say, that of this process."""
    return getattr(sampler, "rank", torch.distributed.get_rank() if group_size() else 0)


def _count(indices: Any) -> int:
    count = operator.length_hint(indices, 1)
    nested = count and hasattr(indices, "__getitem__") and getattr(indices, "ndim", 1)
    return count * _count(indices[0]) if nested and not isinstance(indices, str) else count
