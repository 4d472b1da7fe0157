"""Batches of indices, epoch after epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from ..base.arguments import Device, warn_of_len
from ..kernels import cuda
from ..store import Store
from .batches import BatchSchedule
from .schedule import Scheduled, forwarded
from .slices import Uneven
from .weights import Weights


class Sampler(Scheduled):
    """Yields int64 index tensors `[batch_size]`: consecutive slices of the epoch's order.

    Each pass that delivers a batch uses up an epoch, finished or not, so the next pass has a new
    order. Memory does not grow with the number of samples, except by 8 bytes for each weight.

    Args:
        store_or_n: A store, or a number of samples.
        batch_size: Of one rank. The last batch of an epoch may be shorter, unless `drop_last`.
        shuffle: Whether the order is `permutation(n, seed=seed, epoch=epoch)` or `range(n)`.
        seed: From 0 to 2**64 - 1. `None` draws one from `generator`, or torch's global one.
        device: Where the indices are made: by default with the store, or else on the CPU.
        distributed: `True` gives each rank of the process group `order[rank::world_size]`, under
            rank 0's seed; every rank must make the sampler. `False` gives each rank everything.
            In a group of several ranks, `None` raises.
        rank, world_size: The same slices with no communication. `seed=None` then means 0.
        uneven: Where the ranks do not divide the samples: "pad" repeats the first few, "drop"
            leaves out the last few, and "keep" gives each sample once, for evaluation.
        weights: `[n]`. Each epoch draws `num_samples`, by default `n`, with replacement.

    >>> [indices.tolist() for indices in fastbatch.Sampler(5, 2)]
    [[0, 1], [2, 3], [4]]
    >>> [indices.tolist() for indices in fastbatch.Sampler(5, 2, rank=1, world_size=2)]
    [[1, 3], [0]]
    >>> first, second = fastbatch.Sampler(5, 2), fastbatch.Sampler(5, 3)
    >>> next(iter(first))
    tensor([0, 1])
    >>> second.load_state_dict(first.state_dict())
    >>> list(second)
    [tensor([2, 3, 4])]
    """

    _SCHEDULE: ClassVar[type[BatchSchedule]] = BatchSchedule
    _schedule: BatchSchedule

    device: torch.device = forwarded("device")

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
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "pad",
        weights: Weights | None = None,
        num_samples: int | None = None,
    ) -> None:
        self._schedule = BatchSchedule(
            store_or_n,
            batch_size,
            shuffle,
            seed=seed,
            drop_last=drop_last,
            device=device,
            generator=generator,
            distributed=distributed,
            rank=rank,
            world_size=world_size,
            uneven=uneven,
            weights=weights,
            num_samples=num_samples,
        )

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        if self._schedule.of_loader:
            warn_of_len()
        return len(self._schedule)

    def __iter__(self) -> Iterator[Tensor]:
        return cuda.unbroken(self._schedule.deliver(self._schedule.indices_of), self.device)
