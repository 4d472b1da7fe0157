"""Batches of indices, epoch after epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..base import backends
from ..base.arguments import Device, as_device, integer
from ..kernels import cuda
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES, Run
from ..store import Store, engine_of
from .batches import BatchSchedule
from .ranks import Ranks
from .schedule import Scheduled
from .slices import Uneven, as_uneven
from .weights import Weights, first_tickets

T = TypeVar("T")


class Sampler(Scheduled[int]):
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
        rank, world_size: The same slices with no communication. With `seed=None` the order is then
            that of seed 0, and only the draws of transforms follow torch's generator.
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

    _of_loader = _in_loader = False  # whether a loader has made it, or was given it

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
        self._uneven = as_uneven(uneven)
        agreed: object = distributed  # a loader that packs again passes its `Ranks` on
        self._ranks = agreed if isinstance(agreed, Ranks) else Ranks(distributed, rank, world_size)
        self._length, self._tickets = self._n, None
        if num_samples is not None:
            if weights is None:
                raise ValueError("num_samples counts weighted draws. Pass weights= too.")
            self._length = integer("num_samples", num_samples, 1, MAX_SAMPLES)
        if weights is not None:
            tickets = first_tickets(weights, self._n)
            self._tickets = {HOST: tickets, self.device: tickets.to(self.device)}
        if self._store is None or self._store.device != self.device:
            backends.start(
                None, self.device, lambda kernels: None
            )  # compiles now, and not in the loop
        augments = None if self._store is None else bool(engine_of(self._store).random)
        self._start(0, seed, generator, self.shuffle or weights is not None, augments)
        if self._ranks.known:
            len(self.__schedule__())  # raises now what the first batch would

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume.

        As a loader's `sampler` it counts this rank's samples instead, as torch's does.
        """
        schedule = self.__schedule__()
        return schedule.samples() if self._of_loader or self._in_loader else len(schedule)

    def __iter__(self) -> Iterator[Tensor]:
        return cuda.unbroken(one_pass(self, BatchSchedule.indices_of), self.device)

    def __schedule__(self) -> BatchSchedule:
        order = "weighted" if self._tickets else "shuffled" if self.shuffle else "sequential"
        base = self._epochs, self._ranks, self.device, self._asked_seed
        sizes = self.batch_size, self._uneven, self.drop_last, order, self._n, self._length
        return BatchSchedule(*(base + sizes), self._store, self.shuffle, self._tickets)


def one_pass(sampler: Sampler, batches: Callable[[BatchSchedule, Run], Iterable[T]]) -> Iterator[T]:
    """Yield the `batches` of each run. Nothing is read or changed before the first `next`."""
    (schedule := sampler.__schedule__()).undo_peek()
    progress, runs = schedule.begin()
    for run in runs:
        for batch in batches(schedule, run):
            progress.done += 1
            yield batch
    schedule.finish()


def continue_from(new: Sampler, old: Sampler) -> None:
    """Give `new` the seed and the epochs of the sampler that it replaces."""
    before = old.__schedule__()
    if before.spec != new.__schedule__().spec:
        before.epochs.forget_position()
    vars(new)["_epochs"] = before.epochs


def adopted(new: Sampler, old: Sampler | None) -> Sampler:
    """Return `new` as a loader's own sampler: in the very object `old`, if there is one."""
    vars(new)["_of_loader"] = True
    if old is None:
        return new
    continue_from(new, old)
    old.__class__, old.__dict__ = type(new), vars(new)
    return old


def is_adopted(sampler: Sampler) -> bool:
    return "_of_loader" in vars(sampler)
