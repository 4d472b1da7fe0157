"""A Sampler and a Store in one, which stands in for a DataLoader."""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import SequentialSampler

from ..api import options_of, pack
from ..base.arguments import Indices, Requested, integer, warn
from ..kernels import cuda
from ..kernels.draws import Draws
from ..kernels.order import MAX_SAMPLES
from ..kernels.torch_internals import is_tracing
from ..packing.datasets import is_empty
from ..padding.budget import Limit, Most, limits_of, require_room
from ..padding.layout import Axis, Pad
from ..padding.padder import Padder
from ..sampling.budgets import Budget, BudgetSampler
from ..sampling.epochs import SavedState
from ..sampling.lengths import GroupedSampler, Lengths, lengths_of
from ..sampling.sampler import Sampler, adopted, is_adopted
from ..sampling.slices import Uneven
from ..sampling.user import Beside, UserSchedule
from ..sampling.weights import Weights
from ..store import NO_TRACING, Store, engine_of
from ..transforms import attaching
from ..watching.watch import Watch
from . import accelerate_internals, lightning_internals, lightning_resume
from .batch_transforms import Transform
from .changes import Changes
from .like_dataloader import (
    DEFAULT_SIZE,
    BaseLoader,
    Batches,
    Collate,
    CollateFn,
    Deferred,
    SizedIterator,
    as_dataset,
    check_options,
    guarded,
    unwrapped,
)
from .mid_epoch import Guard, never
from .repeatable import carry_generators, require_repeatable, steps_of

RELOAD = "To pack its data again as it fits, give the Trainer reload_dataloaders_every_n_epochs=1."
_OFTEN = 3
_PROGRESS = "epoch", "position", "batches", "samples"  # in a state, all are 0 at the very start


class _InOrder(Sampler, SequentialSampler):  # type: ignore[misc]
    """Lightning's `overfit_batches` tells by this class that a loader does not shuffle."""


class _InOrderUnderBudget(BudgetSampler, SequentialSampler):  # type: ignore[misc]
    pass


class _InOrderByLength(GroupedSampler, SequentialSampler):  # type: ignore[misc]
    pass


class _Options(NamedTuple):
    """What `refresh` needs."""

    packing: dict[str, Any]
    ordering: dict[str, Any]
    max_nodes: Most
    max_edges: Most
    pad: Pad
    max_tokens: int | None = None
    group_by_length: bool = False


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
            come to, with at most `batch_size` samples. Flat sequences count by their sum.
        group_by_length: Put sequences of similar lengths in a batch, and shuffle the batches.
        pad: Give every batch the same shapes. Graphs get a dummy graph in one more slot, and
            `node_mask`, `edge_mask` and `graph_mask`; dense ones get only `graph_mask`. Any other
            batch comes as `(data, mask)`, and repeats its samples to fill up. A dict also says
            whether a field has rows for "nodes", "edges" or "graphs", where its counts fit several.
        pin_memory: Pin the batches of a store on the CPU, where there is CUDA.
        transform: For each sample, as for `pack`. Its draws depend only on the seed, the epoch and
            the sample's position in the epoch.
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
    _weights: Watch | None = None
    _owner: Callable[[Loader], None] | None = None  # looks for edits in its place
    _latest: Callable[[], Any] | None = None  # a weak reference to the generator of a pass
    _repacked = 0  # before so many passes in a row
    _fitting: int | None = None  # the batch size that a budget alone has given
    _recorder: Any = None  # of the indices, for Lightning's prediction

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
        check_options("Loader", batch_transform, pack_options)
        pack_options |= {} if transform is None else {"transform": transform}
        self.batch_transform = batch_transform
        self.generator, self.pin_memory = generator, bool(pin_memory)
        vars(self)["dataset"] = unwrapped(data_or_store)
        ordering: dict[str, Any] = {
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
            "weights": weights,
            "num_samples": num_samples,
        }
        custom, pad = None, pad == {} or pad
        if batch_size is DEFAULT_SIZE:
            batch_size = 1 if (max_nodes, max_edges, max_tokens) == (None,) * 3 else None
        if sampler is not None or batch_sampler is not None:
            ordering.update(shuffle=shuffle or None, uneven=None if uneven == "pad" else uneven)
            others = {name: value for name, value in ordering.items() if name != "seed"}
            others.update(max_nodes=max_nodes, max_edges=max_edges, max_tokens=max_tokens)
            _refuse_beside_a_sampler(**others, group_by_length=group_by_length or None)
            custom = UserSchedule.of(sampler, batch_sampler, batch_size, drop_last, distributed)
        ordering.update(batch_size=batch_size, shuffle=bool(shuffle), drop_last=drop_last)
        ordering.update(generator=generator, distributed=distributed, uneven=uneven)
        self._custom: UserSchedule | None = custom  # from sampler= or batch_sampler=
        self.store: Store
        self.sampler: Any
        self._shapes: tuple[int, dict[Axis, int]] | None
        self._on_device: bool
        sizes = max_nodes, max_edges, pad, max_tokens, bool(group_by_length)
        self._pack(_Options(pack_options, ordering, *sizes))

    @property
    def dataset(self) -> Any:
        if accelerate_internals.skips_batches():
            return self.store  # which, unlike the dataset, hands `collate_fn` the indices
        length = len(self.store) if self._changes is None else self._changes.length()
        return as_dataset(vars(self)["dataset"], length)

    @dataset.setter
    def dataset(self, data: object) -> None:  # only before `__init__`, by a subclass
        vars(self)["dataset"] = data

    @property
    def generator(self) -> torch.Generator | None:
        # Each pass of a DataLoader draws from its generator, or from the training's. Ours do not.
        skips = accelerate_internals.skips_batches()
        return torch.Generator() if skips else vars(self)["generator"]

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        vars(self)["generator"] = generator

    @property
    def pin_memory(self) -> bool:
        """For a DataLoader that Accelerate builds, the batches are pinned already."""
        asked = vars(self)["pin_memory"]
        return asked and (is_dynamo_compiling() or not accelerate_internals.skips_batches())

    @pin_memory.setter
    def pin_memory(self, pin_memory: bool) -> None:
        vars(self)["pin_memory"] = pin_memory

    @property
    def batch_sampler(self) -> Any:
        if accelerate_internals.skips_batches():
            return Deferred(self, functools.partial(self._pass, None, deferred=True))
        if self._recorder is not None:
            return self._recorder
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
        self._renew(weights, alone=False)

    def _renew(
        self, weights: Weights | None = None, alone: bool = True, store: Store | None = None
    ) -> None:
        """`refresh`, perhaps with no other rank, or with a store that needs no packing."""
        if (options := self._options) is None:
            raise RuntimeError("An older fastbatch pickled this loader without its options.")
        packing, ordering = {**options.packing, "device": self.store.device}, {**options.ordering}
        if self._custom is None and is_adopted(self.sampler):
            self.sampler.__schedule__().agree()  # if the group has started only now
            own = ("seed", "batch_size", "shuffle", "drop_last")
            ordering |= {name: getattr(self.sampler, name) for name in own}
            ordering["generator"] = None
            if options.ordering["batch_size"] is None and self.batch_size == self._fitting:
                ordering["batch_size"] = None
            ordering |= {} if weights is None else {"weights": weights}
        else:
            _refuse_beside_a_sampler(weights=weights)
        self._pack(options._replace(packing=packing, ordering=ordering), alone, store)

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        self._follow_edits()
        if isinstance(state, Mapping) and any(map(state.get, _PROGRESS)):
            require_repeatable(self.store)
        super().load_state_dict(state)

    def __len__(self) -> int:
        changes = None if is_dynamo_compiling() else self._changes
        if changes is not None and changes.length() != len(self.store):
            running = self._latest and self._latest()
            if running is None or running.gi_frame is None:
                self._follow_edits()
        return len(self._order.__schedule__())

    def __iter__(self) -> Iterator[Any]:
        transform, recorder = self.batch_transform, None
        if is_dynamo_compiling():
            return self._pass(transform, traced=True)
        if lightning := lightning_internals.is_lightning():
            lightning_resume.resume(self, self._order.__schedule__())
            recorder = lightning_internals.index_recorder()
            if self._custom is None and lightning_internals.cycles():
                self._order.__schedule__().repeat()
        if recorder or self._recorder is not None:
            self._recorder = recorder and recorder(self._batcher)
        if transform is not None:
            transform = self._watch.around(transform)
        batches = self._pass(transform, lightning=lightning)
        vars(self)["_latest"] = weakref.ref(batches)
        return SizedIterator.of(cuda.unbroken(batches, self.store.device), self.__len__)

    def __setattr__(self, name: str, value: object) -> None:
        ours = (
            name == "sampler" and isinstance(value, Sampler) and vars(self).get("_custom") is None
        )
        if ours:
            vars(value)["_in_loader"] = True
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(
            ("_changes", "_weights", "_owner", "_latest", "_recorder")
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_foreign" in state:  # the first release's name
            state["_custom"] = state.pop("_foreign")
        vars(self).update(state)

    def _pack(self, options: _Options, alone: bool = False, store: Store | None = None) -> None:
        """Make all that depends on the data, and only then take it on."""
        data, custom, ordering = vars(self)["dataset"], self._custom, options.ordering
        changes = self._changes
        if store is None or (changes is None and self._owner is None):
            changes = Changes(data, options.packing)
            if store is None:
                copies = {"copy": True} if changes.should_copy() else {}
                store = pack_split(data, **{**options.packing, **copies})
            changes.record(store)
        if custom is not None and not engine_of(store).random and len(store):
            _refuse_beside_a_sampler(seed=ordering["seed"])
        pad, most = len(store) > 0 and options.pad, (options.max_nodes, options.max_edges)
        asks = most != (None, None)
        budgeted = asks and len(store) > 0
        if budgeted:
            engine_of(store).padders.require_shapes()
        limits = limits_of(engine_of(store).packed, *most, bool(pad)) if budgeted else []
        lengths = _lengths(store, options)
        budget, fitting = _budget(store, limits, lengths, options), None
        if ordering["batch_size"] is None and (asks or options.max_tokens is not None):
            fitting = 1 if budget is None else budget.fitting(_draws(ordering, len(store)))
            ordering = {**ordering, "batch_size": fitting}
        # Only Triton reads indices on the device, and only where the host does not plan ahead.
        on_device, shapes = (
            engine_of(store).reads_device_indices and not (pad or limits or lengths),
            None,
        )
        weighted, old = ordering["weights"] is not None, vars(self).get("sampler")
        if custom is None:
            random = ordering["shuffle"] or weighted
            make = _sampler_maker(random, budget, lengths if options.group_by_length else None)
            if alone and old is not None:  # other ranks may see no edit, or see it at another time
                ordering = {**ordering, "distributed": old.__schedule__().ranks}
            sampler = make(store, device=None if on_device else "cpu", **ordering)
        size = getattr(sampler if custom is None else custom.batches, "batch_size", None)
        if size is not None and lengths is None:
            largest = size if pad or weighted else min(size, len(store))
            require_room(engine_of(store).table.guard, largest, limits)
        if pad:
            shapes = _shapes(store, size, limits, weighted or custom is not None, options.pad)
        if custom is not None:
            if engine_of(store).random:
                custom.augment(ordering["seed"], ordering["generator"])
            custom.resize(len(store))
            batched = custom.source is custom.batches
            vars(self).setdefault("sampler", Beside(custom) if batched else custom.source)
        elif old is None or is_adopted(old):
            vars(self)["sampler"] = adopted(sampler, old)
        elif (n := old.__schedule__().n) != len(store):
            raise ValueError(
                f"The dataset has {len(store)} samples now, but the Sampler that you have set is "
                f"for {n}. Set one for {len(store)} first."
            )
        self.store, self._shapes, self._on_device, self._options = store, shapes, on_device, options
        self._fitting, self._changes = fitting, changes
        carry_generators(self._order.__schedule__().epochs, steps_of(store))
        self._weights = Watch(None, beside=[ordering["weights"]]) if weighted else None

    def _follow_edits(self) -> None:
        if self._owner is not None:
            self._owner(self)
        elif self._changes is not None:
            vars(self)["_repacked"] = self._repacked + 1 if self._changes.found() else 0
            if self._repacked:
                self._renew()
            if self._repacked == _OFTEN and self._changes.reads_again:
                warn(
                    f"The dataset has changed before each of the last {_OFTEN} epochs, so each has "
                    "read and packed it again. If its samples stay the same, pass freeze=True."
                )
        elif self._options is not None:  # it was pickled, and its records were not
            packing = self._options.packing
            self._renew(store=self.store if packing.get("freeze") or packing.get("copy") else None)
        if self._weights is not None and not self._weights.unchanged(None):
            self._renew(store=self.store)

    def _pass(
        self,
        transform: Transform | None,
        traced: bool = False,
        deferred: bool = False,
        lightning: bool = False,
    ) -> Iterator[object]:
        if not (traced and is_dynamo_compiling()):
            self._follow_edits()
        schedule = (self.sampler if self._custom is None else self._custom).__schedule__()
        schedule.undo_peek()
        batches_of, guard = self._batches_of(schedule, traced, deferred)
        progress, runs = schedule.begin()
        if lightning:  # which never peeks, and may stop after one batch
            schedule.finish()
            if self._custom is not None:
                progress.read_ahead = lightning_internals.reads_ahead()
        for run in runs:
            is_whole, first = None if guard is None else guard.check_of(run), progress.done
            for batch in batches_of(run):
                if is_whole is not None and not is_whole():
                    assert guard is not None
                    batch, is_whole = guard.instead(schedule, run, progress.done - first), never
                if is_tracing():
                    raise RuntimeError(NO_TRACING)
                if transform is not None:
                    batch = transform(batch)
                progress.done += 1  # only now that it exists, so one that raises is not lost
                yield batch
        schedule.finish()

    def _batches_of(
        self, schedule: Any, traced: bool, deferred: bool
    ) -> tuple[Callable[[Any], Iterable[object]], Guard | None]:
        """Return the function from a run to its batches, and any guard that it does not ask."""
        store, recorder = self.store, self._recorder
        own = self._custom is None and schedule.store is store
        pins = vars(self)["pin_memory"] and self._pins
        needs_indices = traced or deferred or pins or recorder is not None
        in_place = own and (not self._on_device or schedule.device == store.device)
        changes, guard = None if traced else self._changes, None
        if changes is not None and (changes.intact or changes.untouched):
            guard = Guard(changes, functools.partial(self._snapshot, changes))
        if in_place and not needs_indices:
            # The kernels read each batch's indices where they were made: they need no tensor.
            return (self._padder if self._shapes else engine_of(store)).batches, guard
        collate = self._collater()
        if guard is not None:
            collate = functools.partial(guard.collate, collate)
        if recorder is not None:
            collate = lightning_internals.recording(collate, recorder)
        if self._custom is not None:
            collate = guarded(collate, vars(self)["dataset"], schedule.n)
        if deferred:
            collate = functools.partial(functools.partial, collate)
        if self._custom is None:
            return lambda run: (collate(indices) for indices in schedule.indices_of(run)), None
        each = map if self._custom.draws is None else itertools.starmap
        return functools.partial(each, collate), None

    def _snapshot(self, changes: Changes) -> Collate:
        """Return the collation of a copy of the dataset as it is now."""
        changes.found()  # which raises if it cannot be read
        placing = {"copy": True, "device": self.store.device}
        clone, store = copy.copy(self), pack_split(changes.data, **{**changes.options, **placing})
        if len(store) < len(self.store):
            raise RuntimeError(
                f"The dataset has shrunk from {len(self.store)} samples to {len(store)} during an "
                "epoch. Remove samples between epochs, or pass copy=True to keep the old ones."
            )
        clone.store = store
        return Loader._collater(clone)

    def _collate_samples(self, samples: Any) -> object:
        """See `CollateFn`."""
        own = self.store, vars(self)["dataset"]
        if isinstance(samples, Requested) and callable(samples.indices):  # see `Deferred`
            batch = samples.indices()
        elif isinstance(samples, Requested) and any(samples.data is each for each in own):
            batch = self._collater()(samples.indices)
        elif self._shapes is not None:
            raise TypeError("A padded Loader cannot collate samples that were read one by one.")
        else:
            packing = {} if self._options is None else self._options.packing
            placing = {"device": self.store.device, "backend": engine_of(self.store).asked}
            batch = pack_split(list(samples), **packing | placing).collate(range(len(samples)))
        return batch if self.batch_transform is None else self.batch_transform(batch)

    @property
    def _order(self) -> Any:
        return self.sampler if self._custom is None else self._custom

    @property
    def _batcher(self) -> object:
        return self.sampler if self._custom is None else self._custom.batches

    @property
    def _padder(self) -> Padder:
        assert self._shapes is not None
        return engine_of(self.store).padders.of(*self._shapes)

    @property
    def _pins(self) -> bool:
        return self.pin_memory and self.store.device.type == "cpu" and cuda.available()

    def _collater(self) -> Collate:
        """Return the function from indices, and perhaps their draws, to a batch."""
        engine, each = engine_of(self.store), cuda.pin if self._pins else None
        make = self._padder.collate if self._shapes else engine.collate
        if engine.random or (self._custom is not None and self._custom.draws is not None):

            def with_draws(indices: Indices, draws: Draws | None = None) -> object:
                if is_dynamo_compiling():
                    return torch.compiler.disable(with_draws)(indices, draws)
                return make(indices, each, draws or engine.draws_for(indices))

            return with_draws
        if each is not None:
            return functools.partial(make, each=each)
        return make if self._shapes else self.store.collate


def managed(loader: Loader, changes: Changes | None, owner: Callable[[Loader], None]) -> Loader:
    """Leave the packing to an owner, which is called before each pass, and may call `replace`."""
    vars(loader).update(_changes=changes, _owner=owner)
    return loader


def replace(loader: Loader, store: Store, changes: Changes | None) -> None:
    """Make a managed loader serve another store, with no word to other ranks."""
    loader._renew(store=store)  # noqa: SLF001
    vars(loader).update(dataset=store, _changes=changes)


def pack_split(data: object, **options: Any) -> Store:
    """`pack`, except that a dataset with no samples gives a store with none."""
    no_columns = type(data) in (tuple, dict) and not data
    if isinstance(data, Store) or no_columns or not is_empty(data):
        return pack(data, **options)
    attaching.check(options.pop("transform", None))
    options_of(**options)
    placing = options.keys() & {
        "device",
        "backend",
        "resident",
    }  # the others have nothing to act on
    return pack([0], **{key: options[key] for key in placing}).subset([])


def _shapes(
    store: Store, size: int | None, limits: Sequence[Limit], repeats: bool, pad: Pad
) -> tuple[int, dict[Axis, int]]:
    """Fix the shapes of all batches. `repeats` says whether one may hold a sample twice."""
    if size is None:
        raise ValueError("pad=True needs a batch sampler that has a batch_size.")
    shapes = engine_of(store).padders.layout.shapes(size, limits, repeats, pad)
    engine_of(store).padders.of(*shapes)  # compiles now, and raises now
    return shapes


def _lengths(store: Store, options: _Options) -> Lengths | None:
    """The samples' lengths, if the order goes by them."""
    if (options.max_tokens is None and not options.group_by_length) or not len(store):
        return None
    if options.pad or (options.max_nodes, options.max_edges) != (None, None):
        raise ValueError(
            "max_tokens and group_by_length exclude max_nodes, max_edges and pad, which gives all "
            "batches one size. For a few shapes, pass pad_to_multiple_of."
        )
    if engine_of(store).stores:
        engine_of(store).padders.require_shapes()
    return lengths_of(store, options.max_tokens)


def _budget(
    store: Store, limits: Sequence[Limit], lengths: Lengths | None, options: _Options
) -> Budget | None:
    if lengths is not None:
        return Budget(lengths.each[:, None], [lengths.max_tokens], padded=lengths.padded)
    return Budget.of(engine_of(store).table, limits, bool(options.pad)) if limits else None


def _draws(ordering: dict[str, Any], n: int) -> int | None:
    """How many samples an epoch draws with replacement, if it does."""
    if ordering["weights"] is None:
        return None
    count = ordering["num_samples"]
    return n if count is None else integer("num_samples", count, 1, MAX_SAMPLES)


def _sampler_maker(
    random: bool, budget: Budget | None, grouped: Lengths | None
) -> Callable[..., Sampler]:
    if grouped is not None:
        return functools.partial(GroupedSampler if random else _InOrderByLength, lengths=grouped)
    if budget is None:
        return Sampler if random else _InOrder
    return functools.partial(BudgetSampler if random else _InOrderUnderBudget, budget=budget)


def _refuse_beside_a_sampler(**options: object) -> None:
    if clashes := [f"{name}=" for name, value in options.items() if value is not None]:
        raise ValueError(f"A sampler decides the order, so it excludes {', '.join(clashes)}.")
