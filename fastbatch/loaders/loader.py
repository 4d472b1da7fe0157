"""A Sampler and a Store in one, with the face of a DataLoader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import SequentialSampler

from ..adapter import drop_worker_options
from ..api import pack
from ..base.arguments import Requested, warn
from ..kernels import cuda
from ..kernels.torch_internals import is_tracing
from ..packing.datasets import is_empty
from ..padding.budget import Limit, Most, limits_of
from ..padding.layout import Pad, Room
from ..padding.padder import Padder
from ..sampling.budgets import BudgetSampler
from ..sampling.chunks import Chunker
from ..sampling.epochs import State
from ..sampling.sampler import Sampler
from ..sampling.slices import Uneven
from ..store import NO_TRACING, Store, engine_of
from . import batch_transforms, callers, like_dataloader
from .changes import Changes
from .orders import ForeignOrder

_CHANGED = "The dataset has changed since it was packed, and this loader serves it as it was."
_REFRESH = "Call loader.refresh() after each change, to pack it again."


class _InOrder(Sampler, SequentialSampler):  # type: ignore[misc]
    """Lightning's `overfit_batches` tells by this class that a loader does not shuffle."""


class _InOrderUnderBudget(BudgetSampler, SequentialSampler):  # type: ignore[misc]
    pass


class _Options(NamedTuple):
    """What `refresh` needs."""

    packing: dict[str, Any]
    ordering: dict[str, Any]
    max_nodes: Most
    max_edges: Most
    pad: Pad


class Loader(like_dataloader.Fixed):
    """Packs the data once, then yields the batches of torch's or PyG's `DataLoader`.

    It is not a `DataLoader` subclass, since frameworks rebuild or replace those.

    Args:
        data_or_store: Whatever `pack` takes, or an empty split. It stays in `.dataset`, whose
            `len()` is the number of samples even for columns. Its store is `.store`.
        batch_size, shuffle, seed, drop_last, generator: As for `Sampler`, which is `.sampler`.
        distributed, rank, world_size, uneven, weights, num_samples: As for `Sampler` too.
        sampler, batch_sampler: Any of torch's, or your own, in place of that `Sampler`. They cost
            Python for each index.
        max_nodes, max_edges: Fill each batch up to these, with at most `batch_size` graphs. For
            `HeteroData`, an integer is the total, and a dict has a budget for each type.
        pad: Give every batch the same shapes. Graphs get a dummy graph in one more slot, and
            `node_mask`, `edge_mask` and `graph_mask`. Any other batch comes as `(data, mask)`. A
            dict also says whether a field has rows for "nodes", "edges" or "graphs".
        pin_memory: Pin the batches of a store on the CPU, where there is CUDA.
        batch_transform: Runs on each whole batch, on the device; what it returns is yielded.
        **pack_options: Those of `pack`. `num_workers` and its like are accepted and ignored.

    >>> list(fastbatch.Loader({"x": torch.arange(3)}, batch_size=2))
    [{'x': tensor([0, 1])}, {'x': tensor([2])}]
    """

    num_workers = 0
    prefetch_factor = None
    persistent_workers = False
    worker_init_fn = None
    multiprocessing_context = None
    timeout = 0
    in_order = True
    pin_memory_device = ""

    _FIXED = "dataset", "sampler", "batch_sampler"
    # A pickle may lack these.
    _options: _Options | None = None
    _changes: Changes | None = None
    _remedy: str | None = None  # what to do after a change, if not `refresh`
    _warned = False
    _recorder: Any = None  # of the indices, for Lightning's prediction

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
        pad: Pad = False,
        pin_memory: bool = False,
        batch_transform: Callable[[Any], Any] | None = None,
        **pack_options: Any,
    ) -> None:
        if data_or_store is None:
            data_or_store = pack_options.pop("dataset", None)  # DataLoader's name for it
        check_options("Loader", batch_transform, pack_options)
        self.batch_transform = batch_transform
        self.generator, self.pin_memory = generator, bool(pin_memory)
        vars(self)["dataset"] = like_dataloader.unwrapped(data_or_store)
        ordering: dict[str, Any] = {
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
            "weights": weights,
            "num_samples": num_samples,
        }
        foreign = None
        if sampler is not None or batch_sampler is not None:
            ordering.update(shuffle=shuffle or None, uneven=None if uneven == "pad" else uneven)
            _refuse_beside_a_sampler(**ordering, max_nodes=max_nodes, max_edges=max_edges)
            foreign = ForeignOrder.of(sampler, batch_sampler, batch_size, drop_last, distributed)
        ordering.update(batch_size=batch_size, shuffle=bool(shuffle), drop_last=drop_last)
        ordering.update(generator=generator, distributed=distributed, uneven=uneven)
        self._foreign: ForeignOrder | None = foreign
        self.store: Store
        self.sampler: Any
        self._shapes: tuple[int, dict[Room, int]] | None
        self._on_device: bool
        self._pack(_Options(pack_options, ordering, max_nodes, max_edges, pad))

    @property
    def dataset(self) -> Any:
        if callers.skips_batches():
            return self.store  # which, unlike the dataset, hands `collate_fn` the indices
        return like_dataloader.as_dataset(vars(self)["dataset"], len(self.store))

    @dataset.setter
    def dataset(self, data: Any) -> None:  # only before `__init__`, by a subclass
        vars(self)["dataset"] = data

    @property
    def batch_sampler(self) -> Any:
        if self._recorder is not None:
            return self._recorder
        return (
            like_dataloader.Batches(self.sampler)
            if self._foreign is None
            else self._foreign.batches
        )

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return like_dataloader.CollateFn(self)

    @property
    def batch_size(self) -> int | None:
        return getattr(self._batcher, "batch_size", None)

    @property
    def drop_last(self) -> bool:
        return getattr(self._batcher, "drop_last", False)

    def refresh(self, *, weights: Any = None) -> None:
        """Pack `dataset` again, as it is now. The seed and the epoch go on; all ranks must call it.

        `weights` replace the old ones, as a dataset of another length needs. If it raises, the
        loader is as it was.

        >>> loader = fastbatch.Loader(pool := [1, 2], 4)
        >>> pool.append(3)
        >>> loader.refresh()
        >>> list(loader)
        [tensor([1, 2, 3])]
        """
        if self._remedy is not None:
            raise RuntimeError(f"This loader is a DataModule's. {self._remedy}")
        if (options := self._options) is None:
            raise RuntimeError("An older fastbatch pickled this loader without its options.")
        packing, ordering = {**options.packing, "device": self.store.device}, {**options.ordering}
        if self._foreign is None and self.sampler._of_loader:
            own = ("seed", "batch_size", "shuffle", "drop_last")
            ordering |= {name: getattr(self.sampler, name) for name in own}
            ordering |= {} if weights is None else {"weights": weights}
        else:
            _refuse_beside_a_sampler(weights=weights)
        self._pack(options._replace(packing=packing, ordering=ordering))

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
        return self.sampler._count() if self._foreign is None else len(self._foreign)

    def __iter__(self) -> Iterator[Any]:
        if is_dynamo_compiling():
            return self._general(self.batch_transform)
        sampler, store, own = self.sampler, self.store, self._foreign is None
        device, transform, recorder = store.device, self.batch_transform, None
        if callers.is_lightning():
            recorder = callers.index_recorder()
            if own and callers.cycles():
                sampler._epochs.repeat()
        if recorder or self._recorder is not None:
            self._recorder = recorder and recorder(self._batcher)
        if transform is not None:
            transform = self._watch.around(transform)
        direct = (
            own
            and sampler._store is store
            and (not self._on_device or sampler.device == device)
            and not ((self.pin_memory and self._pins) or recorder)
        )
        batches = self._direct(transform) if direct else self._general(transform)
        return like_dataloader.Pass.of(cuda.unbroken(batches, device), self.__len__)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = (
            name == "sampler" and isinstance(value, Sampler) and vars(self).get("_foreign") is None
        )
        if ours:
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_changes": None, "_recorder": None}

    def _pack(self, options: _Options) -> None:
        """Make all that depends on the data, and only then take it on."""
        data, foreign, ordering = vars(self)["dataset"], self._foreign, options.ordering
        store = pack_split(data, **options.packing)
        pad, budget = options.pad and len(store) > 0, (options.max_nodes, options.max_edges)
        budgeted = budget != (None, None) and len(store) > 0
        limits = limits_of(engine_of(store).packed, *budget, bool(pad)) if budgeted else []
        if limits and ordering["batch_size"] == 1:
            warn("batch_size, the most graphs in a batch, is 1. Raise it to fill the budget.")
        # Only Triton reads indices on the device, and only where the host does not plan ahead.
        on_device, shapes = engine_of(store).reads_device_indices and not pad and not limits, None
        weighted = ordering["weights"] is not None
        if foreign is None:
            make = _sampler_maker(ordering["shuffle"] or weighted, limits)
            sampler = make(store, device=None if on_device else "cpu", **ordering)
            sampler._of_loader = True
        if pad:
            size = getattr(sampler if foreign is None else foreign.batches, "batch_size", None)
            shapes = _shapes(store, size, limits, weighted or foreign is not None, options.pad)
        if foreign is not None:
            foreign.resize(len(store))
        elif "sampler" in vars(self) and self.sampler._of_loader:
            self.sampler._become(sampler)
        elif "sampler" in vars(self) and self.sampler._course.n != len(store):
            raise ValueError(
                f"The dataset has {len(store)} samples now, but the Sampler that you have set is "
                f"for {self.sampler._course.n}. Set one for {len(store)} first."
            )
        vars(self).setdefault("sampler", sampler if foreign is None else foreign.source)
        self.store, self._shapes, self._on_device, self._options = store, shapes, on_device, options
        self._warned, self._changes = False, None
        self._look_for_changes()

    def _look_for_changes(self) -> None:
        if self._changes is None:
            packing = {"freeze": True} if self._options is None else self._options.packing
            frozen = bool(packing.get("freeze") or packing.get("copy"))
            self._changes = Changes(vars(self)["dataset"], self.store, frozen)
        elif not self._warned and self._changes.found():
            self._warned = True
            warn(f"{_CHANGED} {self._remedy or _REFRESH}")

    def _direct(self, transform: Callable[[Any], Any] | None) -> Iterator[Any]:
        """The kernels read each batch's indices where they were made: they need no tensor."""
        self._look_for_changes()
        store, padder = self.store, self._shapes and self._padder
        for share, run in self.sampler._runs():
            for batch in engine_of(store).batches(run) if padder is None else padder.batches(run):
                if is_tracing():
                    raise RuntimeError(NO_TRACING)
                if transform is not None:
                    batch = transform(batch)
                share.done += 1
                yield batch

    def _general(self, transform: Callable[[Any], Any] | None) -> Iterator[Any]:
        if not is_dynamo_compiling():
            self._look_for_changes()
        collate, foreign, recorder = self._collater(), self._foreign, self._recorder
        if recorder is not None:
            recorder.seen_batch_indices = []
        if foreign is not None:
            collate = foreign.guarded(collate, vars(self)["dataset"])
        # A batch is counted once it exists, so one that raises is not lost.
        for progress, indices in self._own_pass() if foreign is None else foreign.one_pass():
            batch = collate(indices)
            if transform is not None:
                batch = transform(batch)
            if recorder is not None:
                recorder.seen_batch_indices.append(list(map(int, indices)))
            progress.done += 1
            yield batch

    def _own_pass(self) -> Iterator[tuple[Any, Any]]:
        chunker = Chunker(self.sampler._store, self.sampler.device)
        for share, run in self.sampler._runs():
            for indices in chunker.batches(run):
                yield share, indices

    def _collate_samples(self, samples: Any) -> Any:
        """See `like_dataloader.CollateFn`."""
        own = self.store, vars(self)["dataset"]
        if isinstance(samples, Requested) and any(samples.data is each for each in own):
            batch = self._collater()(samples.indices)
        elif self._shapes is not None:
            raise TypeError("A padded Loader cannot collate samples that were read one by one.")
        else:
            packing = {} if self._options is None else self._options.packing
            placing: dict[str, Any] = {
                "device": self.store.device,
                "backend": engine_of(self.store).asked,
            }
            batch = pack(list(samples), **packing | placing).collate(range(len(samples)))
        return batch if self.batch_transform is None else self.batch_transform(batch)

    @property
    def _order(self) -> Sampler | ForeignOrder:
        return self.sampler if self._foreign is None else self._foreign

    @property
    def _batcher(self) -> object:
        return self.sampler if self._foreign is None else self._foreign.batches

    @property
    def _padder(self) -> Padder | None:
        if self._shapes is None:
            return None
        (slots, capacities), padders = self._shapes, engine_of(self.store).padders
        return padders.of(
            slots, capacities if self._options else padders.layout.adopted(capacities)
        )

    @property
    def _pins(self) -> bool:
        return self.pin_memory and self.store.device.type == "cpu" and cuda.available()

    def _collater(self) -> Callable[[Any], Any]:
        """Return the function from indices to a batch."""
        store, padder = self.store, self._padder
        if self._pins:
            collate = engine_of(store).collate if padder is None else padder.collate
            return functools.partial(collate, each=cuda.pin)
        return store.collate if padder is None else padder.collate


def pack_split(data: Any, **options: Any) -> Store:
    """`pack`, except that a dataset with no samples gives a store with none."""
    no_columns = type(data) in (tuple, dict) and not data
    if isinstance(data, Store) or no_columns or not is_empty(data):
        return pack(data, **options)
    return pack([0], **options).subset([])


def _shapes(
    store: Store, size: int | None, limits: Sequence[Limit], repeats: bool, pad: Pad
) -> tuple[int, dict[Room, int]]:
    """Fix the shapes of all batches. `repeats` says whether one may hold a sample twice."""
    if size is None:
        raise ValueError("pad=True needs a batch sampler that has a batch_size.")
    layout = engine_of(store).padders.layout
    shapes = size + layout.dummy, layout.capacities(size, limits, repeats, pad)
    engine_of(store).padders.of(*shapes)  # compiles now, and raises now
    return shapes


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
        raise TypeError(like_dataloader.NO_COLLATE_FN.format(name))
    batch_transforms.check(batch_transform)
    drop_worker_options(options)
    if unknown := sorted(options.keys() - set(pack.__kwdefaults__ or ())):
        raise TypeError(f"{name} got unexpected arguments: {', '.join(unknown)}.")
    for key in {"follow_batch", "exclude_keys"} & options.keys():  # they are read again later
        if isinstance(options[key], Iterator):
            options[key] = list(options[key])
