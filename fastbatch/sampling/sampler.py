"""Batches of indices, epoch after epoch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import Device, as_device, integer, warn_of_len
from ..kernels import cuda
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES, Order, Run, shuffled
from ..store import Store
from .chunks import Chunker
from .epochs import Course, Epochs, State
from .permutation import MAX_SEED
from .ranks import Ranks
from .slices import Share, Uneven, as_uneven
from .weights import first_tickets


class Sampler:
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
        rank, world_size: The same shares with no communication. `seed=None` then means 0.
        uneven: Where the ranks do not divide the samples: "pad" repeats the first few, "drop"
            leaves out the last few, and "keep" gives each sample once, for evaluation.
        weights: `[n]`. Each epoch draws `num_samples`, by default `n`, with replacement.

    >>> [indices.tolist() for indices in fastbatch.Sampler(5, 2)]
    [[0, 1], [2, 3], [4]]
    >>> [indices.tolist() for indices in fastbatch.Sampler(5, 2, rank=1, world_size=2)]
    [[1, 3], [0]]
    """

    _of_loader = False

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
        weights: Any = None,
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
        self._uneven, self._ranks = as_uneven(uneven), Ranks(distributed, rank, world_size)
        self._length, self._tickets = self._n, None
        if num_samples is not None:
            if weights is None:
                raise ValueError("num_samples counts weighted draws. Pass weights= too.")
            self._length = integer("num_samples", num_samples, 1, MAX_SAMPLES)
        if weights is not None:
            tickets = first_tickets(weights, self._n)
            self._tickets = {HOST: tickets, self.device: tickets.to(self.device)}
        if self._ranks.known:
            len(self)  # raises now what the first batch would
        random = self.shuffle or weights is not None
        self._epochs = Epochs(self._ranks.first_seed(seed, generator, random), 0)
        self._asked_seed = self.seed if seed is not None and random else None
        Chunker(self._store, self.device)  # compiles now, and not in the loop
        self._agree()

    @property
    def seed(self) -> int:
        return self._epochs.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._epochs.seed = integer("seed", seed, 0, MAX_SEED)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epochs.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass to deliver a batch. Later ones count on.

        A loaded state keeps its position if it is of this epoch, and loses it otherwise.
        """
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return how far the latest pass has come: a few plain values, the same on every rank.

        >>> first, second = fastbatch.Sampler(5, 2), fastbatch.Sampler(5, 3)
        >>> next(iter(first))
        tensor([0, 1])
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [tensor([2, 3, 4])]
        """
        return self._state(0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, in O(1), at any batch size and world size.

        A finished pass resumes empty under `set_epoch` of its epoch, and otherwise at the next.
        """
        self._course.load(self._epochs, state)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        if self._of_loader:
            warn_of_len()
        return self._count()

    def __iter__(self) -> Iterator[Tensor]:
        return cuda.unbroken(self._pass(), self.device)

    def _become(self, other: Sampler) -> None:
        """Go on from the same epoch over another sampler's store, as the same object."""
        if other._course != self._course:
            self._epochs.forget_position()
        kept = {name: value for name, value in vars(self).items() if name in ("_epochs", "_draw")}
        self.__class__, self.__dict__ = type(other), vars(other) | kept

    def _count(self) -> int:
        return len(self._share(0))

    def _pass(self) -> Iterator[Tensor]:
        chunker = Chunker(self._store, self.device)
        for share, run in self._runs():
            for indices in chunker.batches(run):
                share.done += 1
                yield indices

    @property
    def _course(self) -> Course:
        order = "weighted" if self._tickets else "shuffled" if self.shuffle else "sequential"
        return Course(order, self._n, self._length)

    def _state(self, back: int) -> State:
        """The state as it was `back` batches ago."""
        return self._course.save(self._epochs, back)

    def _bound(self, state: Mapping[str, Any], end: bool) -> State:
        """`state`, at the start or the end of its epoch."""
        return {**state, "position": self._length if end else 0}

    def _steps_left(self, state: Mapping[str, Any]) -> int:
        return self._share(state["position"]).steps

    def _share(self, start: int) -> Share:
        place = self._ranks.place()
        return Share(self._length, start, place, self.batch_size, self._uneven, self.drop_last)

    def _settings(self) -> dict[str, object]:
        """What all ranks must agree in."""
        return {
            "the number of samples": self._n,
            "the order": self._course.order,
            "num_samples": self._length,
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "uneven": self._uneven,
            "seed": self._asked_seed,
            "the checksum of weights": self._tickets and int(self._tickets[HOST].sum()),
        }

    def _agree(self) -> None:
        # The indices may be made on the host, while the data say which GPU is this rank's.
        store = self._store
        device = self.device if store is None or store.device == HOST else store.device
        self._epochs.seed = self._ranks.agreed(self.seed, self._settings, device)

    def _runs(self) -> Iterator[tuple[Any, Run]]:
        """Make one pass, as runs of an order. Nothing is read or changed before the first `next`.

        The caller adds each batch to the share's `done`, just before it hands that batch out.
        """
        if self._ranks.must_agree:
            self._agree()
        epochs = self._epochs
        share = self._share(epochs.start)
        if not share.steps and not share.start:
            return
        order = self._order(epochs.seed, epochs.begin(share))
        order = order if share.ranks == 1 else order._replace(step=share.ranks)
        for first, count in share.runs():
            start = share.start + share.rank + first * share.ranks
            yield share, Run(order, start, count, self.batch_size)
        share.done = share.steps  # a rank may have a step less than others

    def _order(self, seed: int, epoch: int) -> Order:
        if self._tickets is not None:
            return shuffled(MAX_SAMPLES, seed, epoch)._replace(tickets=self._tickets)
        return shuffled(self._n, seed, epoch) if self.shuffle else Order(self._n)
