"""A Sampler and a Store in one, which stands in for a DataLoader."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.compiler import is_dynamo_compiling

from ..base.arguments import Requested
from ..epochs.cursor import Cursor
from ..epochs.epoch import BaseEpoch
from ..epochs.ranks import Ranks, Settings
from ..epochs.sampler import Sampler, made_by_loader
from ..epochs.sampling import Sampling
from ..epochs.slices import Uneven, as_uneven
from ..epochs.states import SavedState, State
from ..epochs.user import UserEpoch
from ..epochs.weights import Weights
from ..formats.upgrades import Saved
from ..kernels import cuda
from ..stages.padding.budget import Most, Pad, Sizes
from ..stages.stage import Stage
from ..stages.transforms import attaching
from ..stages.transforms.applying import steps_in
from ..store.adapter import ignore_workers
from ..store.store import Store, engine_of
from ..store.watched import Watched, pack_split
from .base import FIXED, INSIDE, BaseLoader, Reader
from .batch_transforms import Transform
from .feed import Feed, Order, refuse_beside_a_sampler
from .fitting import checked_size
from .hooks import SCRIPT, Consumer, hooks
from .like_dataloader import (
    DEFAULT_SIZE,
    Batches,
    CollateFn,
    Deferred,
    as_dataset,
    check_options,
    unwrapped,
)
from .repeatable import carry_generators, require_repeatable
from .store_reader import Collation
from .worker_options import Option
from .workers import Workers

RELOAD = "To pack its data again as it fits, give the Trainer reload_dataloaders_every_n_epochs=1."
_UNUSED = "in_order", "pin_memory_device"  # of the options for workers
_PROGRESS = "epoch", "position", "batches", "samples"  # in a state, all are 0 at the very start


class Loader(BaseLoader):
    """Packs the data once, then yields the batches of torch's or PyG's `DataLoader`.

    Each pass begins with a look for edits of the dataset, its transforms and the weights, and packs
    again if it finds one. A store needs no such look.

    It is not a `DataLoader` subclass, since frameworks rebuild or replace those.

    Args:
        data_or_store: Whatever `pack` takes, or an empty split. It stays in `.dataset`, whose
            `len()` is the number of samples even for columns. Its store is `.store`.
        batch_size, shuffle, seed, drop_last, generator: As for `Sampler`, which is `.sampler`.
        distributed, rank, world_size, uneven, weights, num_samples: As for `Sampler` too.
        sampler, batch_sampler: Any of torch's, or your own, in place of that `Sampler`. They cost
            Python for each index.
        max_nodes, max_edges: Fill each batch up to these, with at most `batch_size` graphs if you
            pass that. For `HeteroData`, an integer is the total, and a dict is by type. With
            `dense`, `max_nodes` bounds a batch's graphs times its longest.
        max_tokens: For sequences: the most that a batch's samples times their padded length may
            come to, with at most `batch_size` samples. Flat sequences count by their sum. With
            `pad`, the padded length is that of the longest of all.
        group_by_length: Put sequences of similar lengths in a batch, and shuffle the batches.
        pad: Give every batch the same shapes. Graphs get a dummy graph in one more slot, and
            `node_mask`, `edge_mask` and `graph_mask`; dense ones get only `graph_mask`. Any other
            batch comes as `(data, mask)`, and repeats its samples to fill up. A dict also says
            whether a field has rows for "nodes", "edges" or "graphs", where its counts fit several.
        pin_memory: Pin the batches of a store on the CPU, where there is CUDA.
        transform: For each sample, as for `pack`. Its draws depend only on the seed, the epoch and
            the sample's position in the epoch.
        batch_transform: Runs on each whole batch, on the device; what it returns is yielded.
        **pack_options: Those of `pack`; and `num_workers` and its like, as for `DataLoader`.
            Workers run only the transforms that fastbatch does not know, and change no batch.

    >>> list(fastbatch.Loader({"x": torch.arange(3)}, batch_size=2))
    [{'x': tensor([0, 1])}, {'x': tensor([2])}]
    """

    num_workers, prefetch_factor = Option("num_workers"), Option("prefetch_factor")
    persistent_workers, timeout = Option("persistent_workers"), Option("timeout")
    worker_init_fn = Option("worker_init_fn")
    multiprocessing_context = Option("multiprocessing_context")
    in_order = True
    pin_memory_device = ""

    _FIXED: ClassVar[tuple[str, ...]] = *FIXED, "store"
    _INSIDE: ClassVar[tuple[str, ...]] = (
        *INSIDE,
        *("sampler", "_given_dataset", "_pin_memory", "_feed", "_custom", "_owner", "_workers"),
    )
    _custom: UserEpoch | None = None  # from sampler= or batch_sampler=
    _workers: Workers | None = None
    _owner: Callable[[Loader], None] | None = None  # looks for edits in its place
    _last_stages: tuple[Stage, ...] = ()  # see `Feed`
    _settings: Settings | None = None  # see `Ranks`

    def __init__(
        self,
        data_or_store: object = None,
        batch_size: int | None = DEFAULT_SIZE,
        shuffle: bool | None = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "pad",
        weights: Weights | None = None,
        num_samples: int | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[object] | None = None,
        max_nodes: Most = None,
        max_edges: Most = None,
        max_tokens: int | None = None,
        group_by_length: bool = False,
        pad: Pad = False,
        pin_memory: bool = False,
        transform: attaching.Transform | None = None,
        batch_transform: Transform | None = None,
        **pack_options: object,
    ) -> None:
        if data_or_store is None:
            data_or_store = pack_options.pop("dataset", None)  # DataLoader's name for it
        workers = check_options("Loader", batch_transform, pack_options)
        pack_options |= {} if transform is None else {"transform": transform}
        sizes = Sizes(max_nodes, max_edges, max_tokens, bool(group_by_length), pad == {} or pad)
        if batch_size is DEFAULT_SIZE:
            batch_size = None if sizes.limit else 1
        self.batch_transform, self.pin_memory = batch_transform, pin_memory
        self._given_dataset = unwrapped(data_or_store)
        if sampler is not None or batch_sampler is not None:
            ours = {**sizes._asdict(), "group_by_length": group_by_length or None, "pad": None}
            ours |= {"shuffle": shuffle or None, "uneven": None if uneven == "pad" else uneven}
            ours |= {"rank": rank, "world_size": world_size, "num_samples": num_samples}
            refuse_beside_a_sampler(**ours, weights=weights)
            self._custom = UserEpoch.of(sampler, batch_sampler, batch_size, drop_last, distributed)
        else:
            batch_size = checked_size(batch_size, drop_last, sizes)
            ranks = Ranks(distributed, rank, world_size, self._settings)
            sampling = Sampling(0, ranks, as_uneven(uneven))
        watched = Watched.of(self._given_dataset, pack_options)
        self._feed = feed = Feed(watched, sizes, seed, generator, weights, self._last_stages)
        if self._custom is None:
            size, device = feed.start(sampling, batch_size, num_samples)
            self.sampler = made_by_loader(
                sampling, size, shuffle, drop_last, device, seed, generator, bool(feed.last_stages)
            )
        else:
            feed.serve(self._custom, feed.watched, None)
            self.sampler = self._custom.sampler
        self._hire(workers)
        self._is_made = True

    def _hire(self, options: dict[str, Any]) -> None:
        """Workers serve only steps in Python, and must read the sampler ahead."""
        self._workers = None
        if not options.get("num_workers") or not engine_of(self._feed.watched.store).per_sample:
            ignore_workers(options)
        elif self._custom is not None and self._custom.stateful is not None:
            ignore_workers(options, "To resume exactly, a sampler with a state of its own gets")
        else:
            self._workers = Workers({k: v for k, v in options.items() if k not in _UNUSED})

    @property
    def store(self) -> Store:
        return self._feed.watched.store if self._is_made else self._early_store

    @store.setter
    def store(self, store: Store) -> None:  # only before `__init__`, by a subclass
        self._early_store = store

    @property
    def dataset(self) -> Any:
        if hooks.rebuilds():
            return self.store  # which, unlike the dataset, hands `collate_fn` the indices
        changes = self._feed.watched.changes
        return as_dataset(
            self._given_dataset, len(self.store) if changes is None else changes.length()
        )

    @dataset.setter
    def dataset(self, data: object) -> None:  # only before `__init__`, by a subclass
        self._given_dataset = data

    @property
    def generator(self) -> torch.Generator | None:
        # Each pass of a DataLoader draws from its generator, or from the training's. Ours do not.
        return torch.Generator() if hooks.rebuilds() else self._feed.generator

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        if self._is_made:  # or else a subclass has set it, and will pass it to `__init__`
            self._feed.generator = generator

    @property
    def pin_memory(self) -> bool:
        """For a DataLoader that is built on this one, the batches are pinned already."""
        return self._pin_memory and (is_dynamo_compiling() or not hooks.rebuilds())

    @pin_memory.setter
    def pin_memory(self, pin_memory: bool) -> None:
        self._pin_memory = bool(pin_memory)

    @property
    def batch_sampler(self) -> Any:
        if hooks.rebuilds():
            return Deferred(self, functools.partial(self._pass, None, Consumer(deferred=True)))
        if self._consumer.batch_sampler is not None:
            return self._consumer.batch_sampler
        return Batches(self.sampler) if self._custom is None else self._custom.batches

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return CollateFn(self, self._collate_samples)

    @property
    def batch_size(self) -> int | None:
        return getattr(self._batcher, "batch_size", None)

    @property
    def drop_last(self) -> bool:
        return getattr(self._batcher, "drop_last", False)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. See `Sampler.set_epoch`."""
        self._order.set_epoch(epoch)

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        self._follow_edits()
        if isinstance(state, Mapping) and any(map(state.get, _PROGRESS)):
            require_repeatable(engine_of(self.store))
        (self.sampler.load_state_dict if self._custom is None else self._custom.load_state)(state)

    def refresh(self, *, weights: Weights | None = None) -> None:
        """Pack `dataset` again, as it is now. The seed and the epoch go on; all ranks must call it.

        Each pass does so by itself after an edit that it can see. `weights` replace the old ones,
        as a dataset of another length needs. If it raises, the loader is as it was.

        >>> loader = fastbatch.Loader(pool := [1, 2], 4, weights=[1, 0])
        >>> pool.append(3)
        >>> loader.refresh(weights=[0, 0, 1])
        >>> list(loader)
        [tensor([3, 3, 3])]
        """
        if self._owner is not None:
            raise RuntimeError(f"This loader is a DataModule's. {RELOAD}")
        feed = self._feed
        weights = feed.weights if weights is None else weights
        feed.serve(self._order, feed.watched.again(), weights, agree=True)

    def __len__(self) -> int:
        changes = None if is_dynamo_compiling() else self._feed.watched.changes
        if changes is not None and changes.length() != len(self.store):
            running = self._latest and self._latest()
            if running is None or running.gi_frame is None:
                self._follow_edits()
        return len(self.__epoch__())

    def __setattr__(self, name: str, value: object) -> None:
        if name != "sampler" or not isinstance(value, Sampler) or self._custom is not None:
            super().__setattr__(name, value)
            return
        if value.__sampling__.role == "alone":
            value.__sampling__.role = "given"
        object.__setattr__(self, name, value)

    def __epoch__(self) -> BaseEpoch:
        return self.sampler.__epoch__() if self._custom is None else self._custom

    def _sampler_state(self) -> State:
        return self.sampler.state_dict() if self._custom is None else self._custom.state()

    @property
    def _order(self) -> Order:
        return self.sampler if self._custom is None else self._custom

    @property
    def _batcher(self) -> object:
        return self.sampler if self._custom is None else self._custom.batches

    @property
    def _capture_device(self) -> torch.device:
        return self._feed.watched.store.device

    def _follow_edits(self, consumer: Consumer = SCRIPT) -> None:
        feed = self._feed
        if consumer.traced and is_dynamo_compiling() and feed.stages is not None:
            return
        if self._owner is not None:
            self._owner(self)
        feed.follow_edits(
            self.sampler if self._custom is None else self._custom, self._owner is None
        )

    _before_pass = _follow_edits

    def _collation(self) -> Collation:
        pins = self._pin_memory and self.store.device.type == "cpu" and cuda.available()
        order = self.sampler if self._custom is None else self._custom
        return Collation(self._feed.stages or (), cuda.pin if pins else None, order, self._workers)

    def _reader_of_pass(self, cursor: Cursor, consumer: Consumer) -> Reader:
        return self._collation().reader(self._feed.watched, cursor, consumer)

    def _collate_samples(self, samples: Any) -> object:
        """See `CollateFn`."""
        if self._feed.stages is None:
            self._follow_edits()
        collation = self._collation()
        if isinstance(samples, Requested) and callable(samples.indices):  # see `Deferred`
            batch = samples.indices()
        elif isinstance(samples, Requested) and (
            samples.data is self.store or samples.data is self._given_dataset
        ):
            batch = collation.of(self.store)(samples.indices)
        elif collation.stages:
            raise TypeError("A padded Loader cannot collate samples that were read one by one.")
        else:
            placing = {"device": self.store.device, "backend": self.store.backend}
            store = pack_split(list(samples), **self._feed.watched.options | placing)
            batch = store.collate(range(len(samples)))
        return batch if self.batch_transform is None else self.batch_transform(batch)

    def _to_pickle(self) -> Saved:
        feed, custom = self._feed, self._custom
        arguments = {name: getattr(feed, name) for name in ("seed", "generator", "weights")}
        return {
            "arguments": {**arguments, **feed.sizes._asdict(), "pin_memory": self._pin_memory},
            "pack options": feed.watched.options,
            "dataset": self._given_dataset,
            "packed from": feed.watched.data,
            "store": self.store,
            "fitting batch size": feed.fitting,
            "workers": self._workers and self._workers.options,
            "sampler": self.sampler if custom is None else custom.pickled(),
        }

    def _from_pickle(self, saved: Saved) -> None:
        given, sampler = saved["arguments"], saved["sampler"]
        watched = Watched(saved["packed from"], saved["pack options"], saved["store"], None)
        sizes = Sizes(*(given[name] for name in Sizes._fields))
        self._feed = Feed(watched, sizes, given["seed"], given["generator"], given["weights"])
        self._feed.last_stages, self._feed.fitting = self._last_stages, saved["fitting batch size"]
        self._given_dataset, self._pin_memory = saved["dataset"], given["pin_memory"]
        self._workers = Workers(saved["workers"]) if saved.get("workers") else None
        self._custom = UserEpoch.unpickled(sampler) if isinstance(sampler, dict) else None
        object.__setattr__(
            self, "sampler", sampler if self._custom is None else self._custom.sampler
        )
        self._is_made = True
        with contextlib.suppress(AttributeError):  # in a cycle, these may be unfinished
            carry_generators(self.__epoch__().progress, steps_in(self.store.__packed__().recipe))


def manage(loader: Loader, watched: Watched, owner: Callable[[Loader], None]) -> Loader:
    """Have it serve this store, with no word to other ranks. `owner` is called before each pass."""
    feed, order = loader._feed, loader._order  # noqa: SLF001
    if watched.store is not loader.store:
        feed.serve(order, watched, feed.weights)
    feed.watched, loader._given_dataset, loader._owner = watched, watched.store, owner  # noqa: SLF001
    return loader
