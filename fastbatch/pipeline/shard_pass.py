"""Makes the batches of a pass from shards, which are loaded ahead and freed in turn."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from ..base.arguments import as_indices
from ..epochs.contiguous import ShardCursor, ShardLoad
from ..epochs.orders import Part
from ..formats import folders
from ..kernels import cpu, cuda
from ..kernels.draws import Draws
from ..kernels.order import MAX_SAMPLES, Order
from ..schema import cutting
from ..schema.joining import join
from ..schema.recipe import Packed
from ..stages.stage import Stage
from ..store.engine import Engine
from . import shard_draws
from .hooks import Pass
from .prefetch import Prefetcher
from .repeatable import require_repeatable
from .shard_reader import Opened, ShardReader


class ShardPass:
    """Its runs are the cursor's loads, numbered. A load's draws do not depend on when it runs."""

    def __init__(
        self,
        reader: ShardReader,
        cursor: ShardCursor,
        device: torch.device | None,
        place: tuple[int, int],
        prefetch: int,
        drop_last: bool,
        after: threading.Event | None,
    ) -> None:
        """`place` is the rank and the world size. `after` is as for `Prefetcher`."""
        self._reader, self._cursor, self._drop_last = reader, cursor, drop_last
        self._unchecked = reader.unchecked[place[0] :: place[1]] if cursor.is_whole else []
        checks = (ShardLoad(Part(Order(0), 0, shard), 0, []) for shard in self._unchecked)
        self.runs = list(enumerate([*checks, *cursor]))
        self._resumes, self._leftover = cursor.resumes, _Leftover(reader.stages)
        self._current: Pass | None = None
        # The loads that the training surely waits for. Off the main thread, it may run elsewhere.
        on_main = threading.current_thread() is threading.main_thread()
        self._awaited = awaited = on_main * (1 if prefetch else MAX_SAMPLES)
        unchanged = folders.unchanged(reader.keys) if reader.load is None else None

        def work(load: ShardLoad) -> Callable[[], Opened]:
            made = functools.partial(reader.open, load, cursor, device)
            return (
                made if unchanged is None else functools.partial(unchanged, load.part.shard, made)
            )

        def ahead(number: int, load: ShardLoad) -> Callable[[], Opened | None]:
            if reader.draws is None:
                return work(load)
            return functools.partial(reader.draws.ahead, work(load), number < awaited)

        self._work, works = work, itertools.starmap(ahead, self.runs)
        self._prefetcher = Prefetcher(works, prefetch, cuda.Background(device), after)

    def batches(self, run: tuple[int, ShardLoad]) -> Pass:
        self._current = self._batches(*run)
        return self._current

    def close(self) -> threading.Event | None:
        """Free all shards. See `Prefetcher.close`."""
        if self._current is not None:
            self._current.close()
        return self._prefetcher.close()

    def _batches(self, number: int, load: ShardLoad) -> Pass:
        prefetcher, reader, note = self._prefetcher, self._reader, self._cursor.note
        opened, freed = self._take(number, load), False
        with contextlib.closing(_completed(opened, self._cursor, self._leftover)) as batches:
            del opened
            for batch, position in batches:
                if position is None:  # now, since the loop may never ask for another batch
                    batches.close()
                    prefetcher.release()
                    freed = True
                if note is not None:
                    note((self._cursor.done + 1, (load.turn + (position is None), position or 0)))
                yield batch
                if cuda.is_capturing():
                    refuse_capture()
                prefetcher.use()
        if not freed:
            prefetcher.release()
        if number + 1 == len(self._unchecked):
            reader.unchecked = sorted(set(reader.unchecked) - set(self._unchecked))
        # Only where the lengths are unknown can samples be left at the end.
        if note and number + 1 == len(self.runs) and self._leftover.size and not self._drop_last:
            note((self._cursor.done + 1, (len(reader.keys), 0)))
            yield self._leftover.collate()

    def _take(self, number: int, load: ShardLoad) -> Opened:
        draws, state = self._reader.draws, self._cursor.state_at_start
        seed = shard_draws.seed_of(state["seed"], state["epoch"], load.part.shard)
        awaits = draws is not None and number < self._awaited
        with shard_draws.seeded(seed) if awaits else contextlib.nullcontext():
            opened = self._prefetcher.take()
        if opened is None:
            assert draws is not None
            opened = draws.now(self._work(load), seed)
        if opened.engine is not None:
            if self._resumes:
                require_repeatable(opened.engine)
            self._resumes = False
            self._reader.warn_once(opened.engine)
        return opened


def refuse_capture() -> None:
    if cuda.is_capturing():  # a replay would read a shard that is gone
        raise RuntimeError(cuda.IN_CAPTURE)


class _Leftover:
    """Samples of earlier shards that wait for a full batch. They keep no shard alive."""

    def __init__(self, stages: tuple[Stage, ...]) -> None:
        self.size, self.stages, self._backend = 0, stages, ""
        self._pieces: list[Packed] = []
        self._positions: list[int] = []  # of their draws, if they have any

    def add(self, engine: Engine, indices: Tensor, draws: Draws) -> None:
        self._pieces.append(cutting.copied(engine.source, indices, engine.collator))
        self.size, self._backend, self._draws = self.size + len(indices), engine.backend, draws
        self._positions += range(draws.start, draws.start + len(indices)) if engine.random else ()

    def collate(self) -> object:
        """Return them as one batch, and forget them."""
        with torch.inference_mode(False):
            engine, draws = Engine(join(self._pieces), self._backend), None
            if self._positions:
                positions = cuda.uploaded(as_indices(self._positions), engine.device)
                draws = Draws(self._draws.key, 0, 0, positions)
        self.size, self._pieces, self._positions = 0, [], []
        return engine.then(*self.stages).collate(range(engine.table.size), None, draws)


def _completed(
    opened: Opened, cursor: ShardCursor, leftover: _Leftover
) -> Generator[tuple[object, int | None], None, None]:
    """Yield each batch that this shard completes, and where the shard goes on, if it does."""
    engine, spans = opened
    if engine is None:
        return
    staged = engine.then(*leftover.stages)
    for number, (order, span) in enumerate(spans, 1):
        at, end = span.start, span.stop if number == len(spans) else None
        while at < span.stop:
            if not leftover.size and (run := cursor.within(order, range(at, span.stop))).length:
                for batch, size in zip(staged.batches(run), run.sizes(), strict=True):
                    at += size
                    yield batch, None if at == end else at
                continue
            wanted = cursor.next_size() - leftover.size
            indices = cpu.sample(order, at, min(wanted, span.stop - at))
            draws, at = order.draws(at), at + len(indices)
            if leftover.size or len(indices) < wanted:
                leftover.add(engine, indices, draws)
            if len(indices) == wanted:
                batch = (
                    leftover.collate() if leftover.size else staged.collate(indices, None, draws)
                )
                yield batch, None if at == end else at
