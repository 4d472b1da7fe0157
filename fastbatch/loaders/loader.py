"""A Sampler and a Store in one, with the face of a DataLoader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C import _is_tracing as is_tracing
from torch.compiler import is_dynamo_compiling
from torch.utils.data import SequentialSampler

from ..arguments import warn
from ..kernels import cuda
from ..packing.pack import pack
from ..padding.budget import Limit, Most, limits_of
from ..padding.layout import Room
from ..padding.padder import Padder
from ..sampling.budgets import BudgetSampler
from ..sampling.chunks import Chunker
from ..sampling.epochs import State
from ..sampling.sampler import Sampler
from ..sampling.share import Uneven
from .dataloader import drop_worker_options
from .orders import ForeignOrder


class _InOrder(Sampler, SequentialSampler):  # type: ignore[misc]
    """Lightning's `overfit_batches` tells by this class that a loader does not shuffle."""


class _InOrderUnderBudget(BudgetSampler, SequentialSampler):  # type: ignore[misc]
    pass


class Loader:
    """Packs the data once, then yields the batches of torch's or PyG's `DataLoader`.

    It is not a `DataLoader` subclass, since frameworks rebuild or replace those.

    Args:
        data_or_store: Whatever `pack` takes. It stays in `.dataset`, and its store in `.store`.
        batch_size, shuffle, seed, drop_last, generator: As for `Sampler`, which is `.sampler`.
        distributed, rank, world_size, uneven, weights, num_samples: As for `Sampler` too.
        sampler, batch_sampler: Any of torch's, or your own, in place of that `Sampler`. They cost
            Python for each index.
        max_nodes, max_edges: Fill each batch up to these, with at most `batch_size` graphs. For
            `HeteroData`, an integer is the total, and a dict has a budget for each type.
        pad: Give every batch the same shapes. Graphs get a dummy graph in one more slot, and
            `node_mask`, `edge_mask` and `graph_mask`. Any other batch comes as `(data, mask)`.
        pin_memory: Pin the batches of a store on the CPU, where there is CUDA.
        batch_transform: Runs on each batch, on the device; what it returns is yielded.
        **pack_options: Those of `pack`. `num_workers` and its like are accepted and ignored.

    >>> list(fastbatch.Loader({"x": torch.arange(3)}, batch_size=2))
    [{'x': tensor([0, 1])}, {'x': tensor([2])}]
    """

    collate_fn = None
    num_workers = 0
    prefetch_factor = None
    persistent_workers = False
    worker_init_fn = None
    multiprocessing_context = None
    timeout = 0
    in_order = True
    pin_memory_device = ""

    def __init__(
        self,
        data_or_store: Any = None,
        batch_size: int = 1,
        shuffle: bool | None = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "pad",
        weights: Any = None,
        num_samples: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        max_nodes: Most = None,
        max_edges: Most = None,
        pad: bool = False,
        pin_memory: bool = False,
        batch_transform: Callable[[Any], Any] | None = None,
        **pack_options: Any,
    ) -> None:
        if data_or_store is None:
            data_or_store = pack_options.pop("dataset", None)  # DataLoader's name for it
        check_options("Loader", batch_transform, pack_options)
        self.batch_transform = batch_transform
        self.dataset, self.generator, self.pin_memory = data_or_store, generator, bool(pin_memory)
        self.store = pack(data_or_store, **pack_options)
        budgeted = max_nodes is not None or max_edges is not None
        limits = limits_of(self.store._packed, max_nodes, max_edges, bool(pad)) if budgeted else []
        if limits and batch_size == 1:
            warn("batch_size, the most graphs in a batch, is 1. Raise it to fill the budget.")
        # Only Triton reads indices on the device, and only where the host does not plan ahead.
        self._on_device = self.store.backend == "triton" and not pad and not limits
        ordering: dict[str, Any] = {
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
            "weights": weights,
            "num_samples": num_samples,
        }
        self.sampler: Any
        self.batch_sampler: Any = None
        self._foreign: ForeignOrder | None = None
        if sampler is None and batch_sampler is None:
            self.sampler = _sampler_maker(bool(shuffle) or weights is not None, limits)(
                self.store,
                batch_size,
                bool(shuffle),
                drop_last=drop_last,
                device=None if self._on_device else "cpu",
                generator=generator,
                distributed=distributed,
                uneven=uneven,
                **ordering,
            )
        else:
            ordering.update(shuffle=shuffle or None, uneven=None if uneven == "pad" else uneven)
            _refuse_beside_a_sampler(**ordering, max_nodes=max_nodes, max_edges=max_edges)
            self._foreign = ForeignOrder.of(
                len(self.store), sampler, batch_sampler, batch_size, drop_last, distributed
            )
            self.sampler, self.batch_sampler = self._foreign.source, self._foreign.batches
        self._shapes: tuple[int, dict[Room, int]] | None = None
        if pad:
            self._start_padding(limits, repeats=weights is not None or self._foreign is not None)

    @property
    def batch_size(self) -> int | None:
        return getattr(self._batcher, "batch_size", None)

    @property
    def drop_last(self) -> bool:
        return getattr(self._batcher, "drop_last", False)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. See `Sampler.set_epoch`."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> State:
        """Return how far the latest pass has come. See `Sampler.state_dict`."""
        return self._order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        self._order.load_state_dict(state)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        sampler, store = self.sampler, self.store
        direct = (
            self._foreign is None
            and sampler._store is store
            and (sampler.device == store.device or not self._on_device)
            and not (self._pins or is_dynamo_compiling())
        )
        return self._direct() if direct else self._general()

    def _start_padding(self, limits: Sequence[Limit], repeats: bool) -> None:
        """Fix the shapes of all batches. `repeats` says whether one may hold a sample twice."""
        size, layout = self.batch_size, self.store._padders.layout
        if size is None:
            raise ValueError("pad=True needs a batch sampler that has a batch_size.")
        self._shapes = size + layout.dummy, layout.capacities(size, limits, repeats)
        self._maker()  # compiles now, and raises now

    def _direct(self) -> Iterator[Any]:
        """The kernels read each batch's indices where they were made: they need no tensor."""
        store, padder, transform = self.store, self._padder, self.batch_transform
        for share, run in self.sampler._runs():
            for batch in store._batches(run) if padder is None else padder.batches(run):
                if is_tracing():
                    store.collate([])  # raises
                if transform is not None:
                    batch = transform(batch)
                share.done += 1
                yield batch

    def _general(self) -> Iterator[Any]:
        # In each loop a batch is counted once it exists, so one that raises is not lost.
        make = self._maker()
        if self._foreign is not None:
            for progress, indices in self._foreign.one_pass():
                batch = make(indices)
                progress.done += 1
                yield batch
        else:
            chunker = Chunker(self.sampler._store, self.sampler.device)
            for share, run in self.sampler._runs():
                for indices in chunker.batches(run):
                    batch = make(indices)
                    share.done += 1
                    yield batch

    @property
    def _order(self) -> Sampler | ForeignOrder:
        return self.sampler if self._foreign is None else self._foreign

    @property
    def _batcher(self) -> object:
        return self.sampler if self._foreign is None else self.batch_sampler

    @property
    def _padder(self) -> Padder | None:
        return None if self._shapes is None else self.store._padders.of(*self._shapes)

    @property
    def _pins(self) -> bool:
        return self.pin_memory and self.store.device.type == "cpu" and cuda.available()

    def _maker(self) -> Callable[[Any], Any]:
        """Return the function from indices to what is yielded."""
        store, padder, transform = self.store, self._padder, self.batch_transform
        collate: Callable[[Any], Any] = store.collate if padder is None else padder.collate
        if self._pins:
            collate = functools.partial(
                store._collate if padder is None else padder.collate, finish=cuda.pin
            )
        return collate if transform is None else lambda indices: transform(collate(indices))


def _sampler_maker(random: bool, limits: Sequence[Limit]) -> Callable[..., Sampler]:
    if limits:
        return functools.partial(BudgetSampler if random else _InOrderUnderBudget, limits=limits)
    return Sampler if random else _InOrder


def _refuse_beside_a_sampler(**options: object) -> None:
    if clashes := [f"{name}=" for name, value in options.items() if value is not None]:
        raise ValueError(f"A sampler decides the order, so it excludes {', '.join(clashes)}.")


def check_options(name: str, batch_transform: object, options: dict[str, Any]) -> None:
    """Leave only `pack`'s in `options`. None that would change a batch is ignored."""
    if options.pop("collate_fn", None) is not None:
        raise TypeError(
            f"{name} does not take collate_fn=. Batches are those of the stock collation: pass "
            "batch_transform= to change them."
        )
    if batch_transform is not None and not callable(batch_transform):
        raise TypeError(f"batch_transform must be callable, not {batch_transform!r}.")
    drop_worker_options(options)
    if unknown := sorted(options.keys() - set(pack.__kwdefaults__ or ())):
        raise TypeError(f"{name} got unexpected arguments: {', '.join(unknown)}.")
