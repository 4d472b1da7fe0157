"""Batches from a dataset that is on the device a shard at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import Device, Indices, as_device, as_indices, integer
from ..engine import Engine
from ..files import folders
from ..kernels import cpu, cuda
from ..kernels.draws import Draws
from ..kernels.order import MAX_SAMPLES
from ..kernels.torch_internals import is_tracing
from ..padding.budget import Most
from ..padding.layout import Pad
from ..padding.padder import Padder
from ..sampling.budgets import NO_DROP_LAST
from ..sampling.epochs import SavedState
from ..sampling.ranks import Ranks
from ..sampling.shard_budgets import BudgetShardSampler
from ..sampling.shards import ShardLoad, ShardProgress, ShardSampler
from ..sampling.slices import Uneven
from ..schema import cutting
from ..schema.joining import join
from ..schema.recipe import Packed
from ..store import NO_TRACING, Store, engine_of
from ..transforms import attaching
from . import accelerate_internals, lightning_internals, lightning_resume, shard_draws
from .batch_transforms import Transform
from .like_dataloader import BaseLoader, SizedIterator, check_options
from .prefetch import Prefetcher
from .repeatable import carry_generators, require_repeatable
from .shard_reader import Opened, ShardReader
from .shard_sizes import Asked


class ShardLoader(BaseLoader):
    """Loads each shard in turn, trains on it, and frees it. Batches are full across shards.

    A loaded state goes on at any batch size and world size, and loads no finished shard.

    Args:
        shards: Paths of saved stores, or keys for `load`.
        shuffle: Each epoch shuffles the order of the shards, and the samples within each.
        load: Turns a key into whatever `pack` takes. It runs on another thread, beside training.
            If it uses a global random generator, the training waits for it instead, and it finds
            that generator seeded for the shard and the epoch.
        lengths: The samples in each shard, or in all alike. Saved stores say it themselves.
            Several ranks learn them otherwise, by loading each shard once more. On one rank,
            `len()` needs them.
        prefetch: How many shards are loaded ahead. At most `1 + prefetch` are alive. With 0, no
            thread is used.
        device: Where shards go; `None` is where they are. It is resolved as each pass starts.
        verify: As for `fastbatch.load`. The checksums of saved shards are checked without it.
        partial: The paths are meant to be only a part of what `save_shards` wrote.
        max_nodes, max_edges, pad: As for `Loader`, over all shards together. They need every
            sample's size first, for which `load` is called on each shard once more.
        distributed, rank, world_size, uneven: As for `Loader`. Each rank takes one contiguous span
            of the epoch's run of shards.
        batch_size: As for `Loader`. Only under a budget may it be left out.
        seed, drop_last, generator, transform, batch_transform: As for `Loader`.
        **pack_options: Those of `pack`.

    >>> list(fastbatch.ShardLoader([0, 10], 2, load=lambda first: torch.arange(first, first + 3)))
    [tensor([0, 1]), tensor([ 2, 10]), tensor([11, 12])]
    """

    _FIXED = "dataset", "sampler", "batch_sampler", "shards"
    _asked: Asked | None = None  # until the samples' sizes, which it needs, are known

    def __init__(
        self,
        shards: Iterable[object],
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        load: Callable[[Any], object] | None = None,
        lengths: int | Iterable[int] | None = None,
        prefetch: int = 1,
        device: Device | None = None,
        verify: bool = False,
        partial: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "pad",
        max_nodes: Most = None,
        max_edges: Most = None,
        pad: Pad = False,
        transform: attaching.Transform | None = None,
        batch_transform: Transform | None = None,
        **pack_options: Any,
    ) -> None:
        check_options("ShardLoader", batch_transform, pack_options)
        pack_options |= {} if transform is None else {"transform": transform}
        if pack_options.get("freeze"):
            raise ValueError(
                "freeze=True keeps one result for all epochs, but shards are read anew in each. "
                "Save them with it, as by pack(dataset, freeze=True).save_shards(folder)."
            )
        self._saved = load is None
        self._draws = None if self._saved and transform is None else shard_draws.ShardDraws(load)
        if callable(load):
            load = shard_draws.Load(load, transform is not None)
        # Neither starts CUDA, nor asks which GPU is current: a launcher may set that later.
        named = ("cuda", device) if isinstance(device, int) else (device,)
        home = cpu.HOST if device in (None, "auto") else torch.device(*named)
        self.prefetch = integer("prefetch", prefetch, 0, 1024)
        self.batch_transform, self._device = batch_transform, device
        self._reader = ShardReader(shards, load, lengths, verify, bool(partial), pack_options)
        self._straggler: threading.Event | None = None
        ranks = Ranks(distributed, rank, world_size)
        asked = Asked(batch_size, max_nodes, max_edges, pad := pad == {} or pad)
        if batch_size is not None or not asked.budgeted:  # before any shard is counted
            asked = asked._replace(batch_size=integer("batch_size", batch_size, 1, MAX_SAMPLES))
        if asked.budgeted and drop_last:
            raise ValueError(NO_DROP_LAST)
        self._asked = asked if asked.budgeted or pad else None
        if ranks.known or not distributed:
            _measure(self, ranks, home)
        if ranks.known and ranks.place()[1] > 1:
            _count(self._reader, ranks, home)
        self.shards, lengths = self._reader.keys, self._reader.lengths
        self.dataset = None if lengths is None else range(sum(lengths))  # for its len()
        size = asked.batch_size if self._reader.sizes is None else self._reader.sizes.batch_size
        make: Callable[..., ShardSampler] = ShardSampler
        if asked.budgeted:
            make = functools.partial(BudgetShardSampler, self._reader.budget)
        self.sampler: ShardSampler = make(
            self._reader.names,
            lengths,
            MAX_SAMPLES if size is None else size,
            shuffle,
            seed=seed,
            drop_last=drop_last,
            generator=generator,
            ranks=ranks,
            uneven=uneven,
            device=home,
            augments=transform is not None or None,
        )
        carry_generators(self.sampler.__schedule__().epochs, [transform])

    @property
    def batch_sampler(self) -> None:
        if accelerate_internals.skips_batches():
            raise TypeError("A ShardLoader cannot skip batches. Resume it by load_state_dict.")

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self.sampler.drop_last

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. A `TypeError` where lengths are unknown."""
        learn_lengths(self)
        return len(self.sampler.__schedule__())

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        learn_lengths(self, always=isinstance(state, Mapping) and bool(state.get("cuts")))
        super().load_state_dict(state)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_straggler": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_shelf" in state:  # the first release's name
            state["_reader"] = state.pop("_shelf")
        vars(self).update({"_draws": shard_draws.ShardDraws(), **state})

    def __iter__(self) -> Iterator[Any]:
        if lightning := lightning_internals.is_lightning():
            lightning_resume.resume(self, self.sampler.__schedule__())
        if lightning_internals.cycles():
            self.sampler.__schedule__().repeat()
        return SizedIterator.of(lightning_internals.watched(self._pass(lightning)), self.__len__)

    def _pass(self, lightning: bool) -> Generator[object, None, None]:
        _refuse_capture()
        learn_lengths(self)
        device = None if self._device is None else as_device(self._device)
        reader, schedule = self._reader, self.sampler.__schedule__()
        schedule.device = device or cpu.HOST
        schedule.undo_peek()
        resumes = schedule.epochs.saved is not None and schedule.epochs.progress is None
        progress, loads = schedule.begin()
        if lightning:  # which never peeks, and may stop after one batch
            schedule.finish()
        progress.read_ahead = lightning_internals.reads_ahead()
        unchecked = (
            reader.unchecked[progress.rank_slice.rank :: progress.rank_slice.ranks]
            if progress.rank_slice is not None and progress.is_whole
            else []
        )
        loads = [*(ShardLoad(shard, 0, []) for shard in unchecked), *loads]
        opening = _Opening(self, progress, device, schedule.epochs.seed)
        works = map(opening.ahead, itertools.count(), loads)
        prefetcher = Prefetcher(works, self.prefetch, cuda.Background(device), self._straggler)
        leftover = _Leftover(reader)
        batches, given = None, self.batch_transform
        transform = (lambda batch: batch) if given is None else self._watch.around(given)
        try:
            for number, load in enumerate(loads):
                opened = opening.take(prefetcher, number, load)
                if resumes and opened.store is not None:
                    require_repeatable(opened.store)
                    resumes = False
                batches, freed = _batches(opened, reader, progress, leftover), False
                del opened
                for batch, position in batches:
                    if position is None:  # now, since the loop may never ask for another batch
                        batches.close()
                        prefetcher.release()
                        freed = True
                    batch = transform(batch)
                    progress.delivered(load.turn + (position is None), position or 0)
                    yield batch
                    _refuse_capture()
                    prefetcher.use()
                if not freed:
                    prefetcher.release()
                if number + 1 == len(unchecked):
                    reader.unchecked = sorted(set(reader.unchecked) - set(unchecked))
            if leftover.size and not self.drop_last:  # only where lengths are unknown
                batch = transform(leftover.collate())
                progress.delivered(len(self.shards), 0)
                yield batch
            progress.finish()
            schedule.finish()
        finally:
            if batches is not None:
                batches.close()
            self._straggler = prefetcher.close()


class _Opening:
    """Opens the shards of one pass, so that their draws do not depend on when that happens."""

    def __init__(
        self, loader: ShardLoader, progress: ShardProgress, device: torch.device | None, seed: int
    ) -> None:
        own = vars(loader)
        self._open = functools.partial(own["_reader"].open, progress=progress, device=device)
        self._unchanged = folders.unchanged(loader.shards) if own.get("_saved") else None
        self._draws: shard_draws.ShardDraws | None = own["_draws"]  # unless no code of theirs runs
        self._seed_of = functools.partial(shard_draws.seed_of, seed, progress.epoch)
        # The loads that the training surely waits for. Off the main thread, it may run elsewhere.
        on_main = threading.current_thread() is threading.main_thread()
        self._awaited = on_main * (1 if loader.prefetch else MAX_SAMPLES)

    def ahead(self, number: int, load: ShardLoad) -> Callable[[], Opened | None]:
        if self._draws is None:
            return self._work(load)
        return functools.partial(self._draws.ahead, self._work(load), number < self._awaited)

    def take(self, prefetcher: Prefetcher[Any], number: int, load: ShardLoad) -> Opened:
        if self._draws is None:
            return prefetcher.take()
        seed = self._seed_of(load.shard)
        with shard_draws.seeded(seed) if number < self._awaited else contextlib.nullcontext():
            opened = prefetcher.take()
        return opened or self._draws.now(self._work(load), seed)

    def _work(self, load: ShardLoad) -> Callable[[], Opened]:
        work = functools.partial(self._open, load)
        if self._unchanged is None:
            return work
        return functools.partial(self._unchanged, load.shard, work)


def learn_lengths(loader: ShardLoader, always: bool = False) -> None:
    """Count the shards' samples if several ranks need that, as once a process group has started."""
    reader, schedule = vars(loader)["_reader"], loader.sampler.__schedule__()
    measured = _measure(loader, schedule.ranks, schedule.device)
    if measured or (reader.lengths is None and (always or schedule.ranks.place()[1] > 1)):
        loader.sampler.set_lengths(lengths := _count(reader, schedule.ranks, schedule.device))
        vars(loader)["dataset"] = range(sum(lengths))
    if measured and isinstance(loader.sampler, BudgetShardSampler):
        loader.sampler.budget, loader.sampler.batch_size = reader.budget, reader.sizes.batch_size


def _measure(loader: ShardLoader, ranks: Ranks, device: torch.device) -> bool:
    """Learn the samples' sizes if they are needed and not yet known, and say whether it did."""
    reader, asked = vars(loader)["_reader"], vars(loader).get("_asked")
    if asked is not None:
        with shard_draws.seeded(0):
            outlines = ranks.shared(reader.outlines, reader.names, device)
        reader.learn_sizes(outlines, asked)
        vars(loader)["_asked"] = None
    return asked is not None


def _count(reader: ShardReader, ranks: Ranks, device: torch.device) -> list[int]:
    if reader.lengths is None:
        with shard_draws.seeded(0):
            reader.lengths, reader.counted = ranks.shared(reader.count, reader.names, device), True
    return reader.lengths


def _refuse_capture() -> None:
    if cuda.is_capturing():  # a replay would read a shard that is gone
        raise RuntimeError(cuda.IN_CAPTURE)


class _Leftover:
    """Samples of earlier shards that wait for a full batch. They keep no shard alive."""

    def __init__(self, reader: ShardReader) -> None:
        self.size, self._backend, self._reader = 0, "", reader
        self._pieces: list[Packed] = []
        self._positions: list[int] = []  # of their draws, if they have any

    def add(self, store: Store, indices: Tensor, draws: Draws) -> None:
        engine = engine_of(store)
        self._pieces.append(cutting.copied(engine.source, indices, engine.collator))
        self.size, self._backend, self._draws = self.size + len(indices), store.backend, draws
        self._positions += range(draws.start, draws.start + len(indices)) if engine.random else ()

    def collate(self) -> object:
        """Return them as one batch, and forget them."""
        with torch.inference_mode(False):
            engine, draws = Engine(join(self._pieces), self._backend), None
            if self._positions:
                positions = cuda.uploaded(as_indices(self._positions), engine.device)
                draws = Draws(self._draws.key, 0, 0, positions)
        self.size, self._pieces, self._positions = 0, [], []
        padder = self._reader.padder(engine)
        return _collate(Store(engine), padder, range(engine.table.size), draws)


def _collate(store: Store, padder: Padder | None, indices: Indices, draws: Draws | None) -> object:
    engine = engine_of(store)
    if padder is not None:
        return padder.collate(indices, None, draws if engine.random else None)
    return engine.collate(indices, None, draws) if engine.random else store.collate(indices)


def _batches(
    opened: Opened, reader: ShardReader, progress: ShardProgress, leftover: _Leftover
) -> Generator[tuple[object, int | None], None, None]:
    """Yield each batch that this shard completes, and where the shard goes on, if it does."""
    store, spans, padder = opened
    if store is None:
        return
    reader.warn_once(store)
    for number, (order, span) in enumerate(spans, 1):
        at, end = span.start, span.stop if number == len(spans) else None
        while at < span.stop:
            if not leftover.size and (run := progress.within(order, range(at, span.stop))).length:
                sizes = map(len, run.spans) if run.spans else itertools.repeat(run.batch_size)
                for batch in (padder or engine_of(store)).batches(run):
                    if is_tracing():
                        raise RuntimeError(NO_TRACING)
                    at += next(sizes)
                    yield batch, None if at == end else at
                continue
            wanted = progress.next_size() - leftover.size
            indices = cpu.sample(order, at, min(wanted, span.stop - at))
            draws, at = Draws.at(order, at), at + len(indices)
            if leftover.size or len(indices) < wanted:
                leftover.add(store, indices, draws)
            if len(indices) == wanted:
                batch = (
                    leftover.collate() if leftover.size else _collate(store, padder, indices, draws)
                )
                yield batch, None if at == end else at
