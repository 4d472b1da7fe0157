"""Batches of indices, epoch after epoch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import SequentialSampler

from ..base import backends, host_indices
from ..base.arguments import Device, as_device, integer
from ..formats.upgrades import Saved
from ..kernels import cpu, cuda
from ..kernels.order import MAX_SAMPLES, Run
from ..store.engine import Engine
from ..store.store import Store, engine_of
from .epoch import Epoch, Resumable
from .permutation import MAX_SEED, draw_seed
from .ranks import Ranks
from .sampling import Sampling
from .slices import Uneven, as_uneven
from .weights import Weights

T = TypeVar("T")


class Sampler(Resumable):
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

    _INSIDE = "__sampling__", "device"
    __sampling__: Sampling  # for the other parts of fastbatch
    batch_size: int
    shuffle: bool
    drop_last: bool
    device: torch.device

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
        store = store_or_n if isinstance(store_or_n, Store) else None
        if store is None and hasattr(store_or_n, "__len__") and getattr(store_or_n, "ndim", 1) != 0:
            raise TypeError(
                f"A Sampler takes a Store or a number of samples, not {type(store_or_n).__name__}."
                " Pass fastbatch.pack(data) or len(data)."
            )
        n = integer("n", store_or_n, 0, MAX_SAMPLES) if store is None else len(store)
        home = cpu.HOST if store is None else store.device
        home = home if device is None else as_device(device)
        sampling = Sampling(n, Ranks(distributed, rank, world_size), as_uneven(uneven), store)
        sampling.weigh(weights, num_samples, home)
        if store is None or store.device != home:
            backends.start(None, home, lambda kernels: None)  # compiles now, and not in the loop
        _start(self, sampling, batch_size, shuffle, drop_last, home, seed, generator)

    @property
    def seed(self) -> int:
        return self.__sampling__.progress.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        progress = self.__sampling__.progress
        progress.seed, progress.draws = integer("seed", seed, 0, MAX_SEED), 0

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self.__sampling__.progress.next

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.__sampling__.progress.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass to deliver a batch. Later ones count on.

        A loaded state keeps its position if it is of this epoch, and loses it otherwise.
        """
        self.__sampling__.progress.set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume.

        As a loader's `sampler` it counts this rank's samples instead, as torch's does.
        """
        epoch = self.__epoch__()
        return len(epoch) if self.__sampling__.role == "alone" else epoch.samples()

    def __iter__(self) -> Iterator[Tensor]:
        if self.__sampling__.shards is not None:
            raise TypeError("Shards have no indices in common. Iterate over their loader.")
        return cuda.unbroken(one_pass(self, functools.partial(indices_of, self)), self.device)

    def __epoch__(self) -> Epoch:
        return self.__sampling__.epoch(self.batch_size, self.shuffle, self.drop_last, self.device)

    def _to_pickle(self) -> Saved:
        store = self.__sampling__.store
        with_store = store is not None and store.device == self.device  # wherever that is loaded
        return {"device": None if with_store else self.device, **self.__sampling__.pickled()}

    def _from_pickle(self, saved: Saved) -> None:
        fields = {name: saved[name] for name in saved.keys() - {"format", "device"}}
        self.device = saved["device"] or saved["store"].device
        self.__sampling__ = Sampling.unpickled(fields, self.device)
        _show_order(self)


class _InOrder(Sampler, SequentialSampler):  # type: ignore[misc]
    """A loader's own, if it does not shuffle. Code for `DataLoader`s tells that by the class."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (Sampler,), self.__getstate__()


def _show_order(sampler: Sampler) -> None:
    if (sampling := sampler.__sampling__).role == "made":
        sampler.__class__ = Sampler if sampler.shuffle or sampling.tickets else _InOrder


def _start(
    sampler: Sampler,
    sampling: Sampling,
    batch_size: object,
    shuffle: object,
    drop_last: object,
    device: torch.device,
    seed: int | None,
    generator: torch.Generator | None,
    augments: bool | None = None,
) -> None:
    """`augments` says whether stages need the seed, besides any of the store's."""
    sampler.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
    sampler.shuffle, sampler.drop_last, sampler.device = bool(shuffle), bool(drop_last), device
    sampler.__sampling__, ranks, progress = sampling, sampling.ranks, sampling.progress
    random = sampler.shuffle or sampling.tickets is not None
    if sampling.store is not None:
        augments = augments or engine_of(sampling.store).random
    progress.seed = ranks.first_seed(seed, generator, random)
    if seed is None and ranks.are_apart and augments is not False:
        # Where there may be no transform, the script's random numbers are left as they are.
        unused = augments is None and generator is None
        progress.draws = torch.initial_seed() if unused else draw_seed(generator)
    sampling.asked_seed = progress.seed if seed is not None and random else None
    _try(sampler.__epoch__(), sampling, agree=True)
    _show_order(sampler)


def _try(epoch: Epoch, sampling: Sampling, agree: bool) -> None:
    """Raise now what the first batch would."""
    if agree and sampling.ranks.must_agree:
        epoch.agree()
    if sampling.ranks.known and (sampling.shards is None or sampling.shards.lengths is not None):
        len(epoch)


def made_by_loader(sampling: Sampling, *arguments: Any) -> Sampler:
    """The other arguments are those of `_start`."""
    sampler, sampling.role = object.__new__(Sampler), "made"
    _start(sampler, sampling, *arguments)
    return sampler


def resample(
    sampler: Sampler, sampling: Sampling, batch_size: int, device: torch.device, agree: bool
) -> None:
    """Have a loader's own sampler go on with other data, or raise and change nothing."""
    epoch = sampling.epoch(batch_size, sampler.shuffle, sampler.drop_last, device)
    _try(epoch, sampling, agree)
    if epoch.identity() != sampler.__epoch__().identity():
        sampling.progress.forget_position()
    sampler.__sampling__, sampler.batch_size, sampler.device = sampling, batch_size, device
    _show_order(sampler)


def continue_from(new: Sampler, old: Sampler) -> None:
    """Give `new` the seed and the epochs of the sampler that it replaces."""
    progress = old.__sampling__.progress
    if old.__epoch__().identity() != new.__epoch__().identity():
        progress.forget_position()
    new.__sampling__ = dataclasses.replace(new.__sampling__, progress=progress)


def one_pass(sampler: Sampler, batches: Callable[[Run], Iterable[T]]) -> Iterator[T]:
    """Yield the `batches` of each run. Nothing is read or changed before the first `next`."""
    (epoch := sampler.__epoch__()).undo_peek()
    for run in (cursor := epoch.begin()):
        for batch in batches(run):
            cursor.done += 1
            yield batch
    cursor.finish()
    epoch.commit()


def indices_of(sampler: Sampler, run: Run) -> Iterator[Tensor]:
    """Yield each batch's indices, ready for the current stream and known to `collate`."""
    store = sampler.__sampling__.store
    chunk = functools.partial(_chunk, None if store is None else engine_of(store), sampler.device)
    return itertools.chain.from_iterable(chunk(each).batches() for each in run.chunks())


def _chunk(engine: Engine | None, device: torch.device, run: Run) -> host_indices.Chunk:
    made: tuple[Tensor, Tensor | None]
    with torch.inference_mode(False):
        if run.order.samples is not None:  # which only the host has
            made = cpu.sample(run.order, run.start, run.length, device), None
        elif engine is not None and engine.device == device:
            made = engine.collator.sample(run)  # with their plans, if it uses such
        else:
            _, sample = backends.start(None, device, lambda kernels: kernels.sample)
            made = sample(run.order, run.start, run.length, device), None
    return host_indices.Chunk(run, *made, engine and engine.identity)
