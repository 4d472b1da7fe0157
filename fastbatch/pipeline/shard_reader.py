"""A `ShardLoader`'s shards: their lengths, and each one as a checked store on the device."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..base import memory
from ..base.arguments import integer
from ..epochs import spans
from ..epochs.contiguous import ShardCursor, ShardLoad
from ..epochs.orders import Shards
from ..epochs.ranks import Ranks
from ..epochs.sampling import Sampling
from ..formats import folders, pickling, reading
from ..formats.upgrades import Saved
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order
from ..schema import cutting, nesting
from ..schema.aligning import aligned, labels_of
from ..schema.builder import Options
from ..schema.graph_fields import UNITS
from ..schema.joining import require_one_schema
from ..schema.nodes import DenseNode, walk
from ..schema.recipe import Packed
from ..sources.datasets import is_empty
from ..sources.progress import Progress
from ..stages.dense import units_in
from ..stages.padding.budget import Sizes, require_room
from ..stages.stage import Stage
from ..stages.transforms import attaching
from ..store import api
from ..store.building import Target, build, warn_of_python
from ..store.engine import Engine
from ..store.store import Store
from . import shard_draws
from .fitting import Fit
from .shard_sizes import ShardSizes, outline_of

T = TypeVar("T")
_PLAIN = "keys", "load", "verify", "options", "lengths", "counted", "unchecked"  # in a pickle


class Opened(NamedTuple):
    """A shard, and the positions of its orders that this rank takes."""

    engine: Engine | None  # None if it is empty
    rows: list[tuple[Order, range]]


@dataclasses.dataclass(eq=False)
class ShardReader:
    keys: list[Any]
    load: Callable[[Any], object] | None
    verify: bool
    options: dict[str, Any]  # of `pack`
    asked: Sizes
    lengths: list[int] | None = None
    counted: bool = False  # whether `lengths` were learned by loading
    # No pass needs a shard that is said to be empty, but what is said must be checked.
    unchecked: list[int] = dataclasses.field(default_factory=list)
    sizes: ShardSizes | None = None  # where `asked` needs them, once they are known
    model: tuple[object, Packed] | None = None  # a shard's key and its schema
    fit: Fit | None = None  # to the sizes
    warned: bool = False

    @classmethod
    def of(
        cls,
        shards: Iterable[Any],
        load: Callable[[Any], object] | None,
        lengths: int | Iterable[int] | None,
        verify: bool,
        partial: bool,
        asked: Sizes,
        options: dict[str, Any],
    ) -> ShardReader:
        """Check a `ShardLoader`'s arguments."""
        unordered = isinstance(shards, str | bytes | os.PathLike | set | frozenset | Store)
        if unordered or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list of paths or keys, not a {type(shards).__name__}. For a "
                'folder, pass sorted(Path(folder).glob("*.safetensors")).'
            )
        if not (keys := list(shards)):
            raise ValueError("There are no shards: the list is empty.")
        if load is not None and not callable(load):
            raise TypeError(f"load must be callable, not {load!r}.")
        if load is not None and verify:
            raise ValueError(
                "verify= checks saved stores. With load=, verify inside that function."
            )
        if load is None and (odd := [k for k in keys if not isinstance(k, str | os.PathLike)]):
            raise TypeError(f"The shard {odd[0]!r} is no path. Pass load= to turn it into data.")
        keys = folders.checked(keys, bool(partial), local=load is None)
        attaching.check(options.get("transform"))
        if api.options_of(**options).on_host:
            raise ValueError('Shards go to the device. For resident="host", use fastbatch.Loader.')
        made = cls(keys, load, bool(verify), options, asked)
        made.lengths = made._lengths(lengths)
        if lengths is not None:
            made.unchecked = [shard for shard, n in enumerate(made.lengths or ()) if not n]
        if load is None and api.options_of(**options).dense:  # so the first sets the layout
            _named(made._checked, keys[0])
        if load is None and made._transforms:
            made._try_transforms()
        return made

    def pickled(self) -> Saved:
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "asked": self.asked._asdict(),
            "sizes": self.sizes and self.sizes.pickled(),
            "model": self.model and (self.model[0], pickling.state_of(self.model[1])),
        }

    @classmethod
    def unpickled(cls, saved: Saved) -> ShardReader:
        sizes, model = saved["sizes"], saved["model"]
        return cls(
            **{name: saved[name] for name in _PLAIN},
            asked=Sizes(**saved["asked"]),
            sizes=sizes and ShardSizes.unpickled(sizes),
            model=model and (model[0], pickling.from_state(model[1], cpu.HOST)),
        )

    @functools.cached_property
    def draws(self) -> shard_draws.ShardDraws | None:
        """None if no code of the user's runs as a shard is opened."""
        plain = self.load is None and self.options.get("transform") is None
        return None if plain else shard_draws.ShardDraws(self.load)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return () if self.fit is None else self.fit.stages

    def learn(
        self,
        ranks: Ranks,
        device: torch.device,
        batch_size: int,
        draws: int | None,
        always: bool = False,
    ) -> None:
        """Load the shards for their sizes or lengths, if those are needed.

        A `batch_size` of MAX_SAMPLES is as many as fit. `draws` are an epoch's, if it has weights.
        """
        if self.fit is None and self.asked != Sizes():
            if self.sizes is None:
                with shard_draws.seeded(0):
                    outlines = ranks.shared(self._outlines, self.names, device)
                self._take_outlines(outlines, batch_size, draws)
            else:
                self.fit = self.sizes.fitted(self.asked, batch_size, draws)
        elif self.lengths is None and (always or draws or (ranks.known and ranks.place()[1] > 1)):
            with shard_draws.seeded(0):
                self.lengths, self.counted = ranks.shared(self._count, self.names, device), True

    def describe(self, sampling: Sampling, batch_size: int) -> int:
        """Tell `sampling` what is known of the shards, and return the batch size."""
        sampling.shards, sampling.n = Shards.of(self.names, self.lengths), sum(self.lengths or ())
        weights = sampling.n if sampling.tickets is None else len(sampling.tickets[cpu.HOST])
        if self.lengths is not None and weights != sampling.n:
            raise ValueError(f"weights has shape [{weights}], but there are {sampling.n} samples.")
        if self.fit is None:
            return batch_size
        sampling.budget = self.fit.budget
        return self.fit.batch_size

    def _try_transforms(self) -> None:
        """On two samples, so that they raise now, and warn now."""
        if (first := api.opened(self.keys[0], now=True)).table.size:
            few = cutting.smallest(first.source, range(min(first.table.size, 2)))
            api.pack(Store(Engine(few, None)), **self._transforms)
            self.warned = True

    @property
    def _transforms(self) -> dict[str, Any]:
        given = {key: self.options.get(key) for key in ("transform", "memory_format")}
        return {key: value for key, value in given.items() if value is not None}

    def warn_once(self, engine: Engine) -> None:
        """Of transforms that run in Python."""
        if engine.per_sample and not self.warned:
            self.warned = True
            warn_of_python(engine)

    @property
    def names(self) -> list[str | None]:
        """What tells the shards apart on any machine: keys, without the folder that all are in."""
        paths = [os.fspath(key) for key in self.keys if isinstance(key, str | os.PathLike)]
        levels = zip(*[path.split(os.sep)[:-1] for path in paths], strict=False)
        shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))

        def name(key: object) -> str | None:
            if isinstance(key, str | os.PathLike):
                return "/".join(os.fspath(key).split(os.sep)[shared:])
            if isinstance(key, tuple):
                return repr([part if isinstance(part, str | int) else None for part in key])
            return str(key) if isinstance(key, numbers.Integral) else None

        return list(map(name, self.keys))

    def open(self, load: ShardLoad, cursor: ShardCursor, device: torch.device | None) -> Opened:
        """Load a shard. An error keeps its type where it can, and gains the shard's name."""
        return _named(self._open, self.keys[load.part.shard], load, cursor, device)

    def _count(self, shards: range) -> list[int]:
        """Load each of these shards to learn its length, and free it."""
        return self._each(lambda key: _length_of(self._read(key)), shards)

    def _outlines(self, shards: range) -> list[Packed | None]:
        """The same for the sizes of its samples. An empty shard has none."""

        def outline(key: object) -> Packed | None:
            engine = self._checked(key, sizes_only=True)
            return None if engine is None else outline_of(self._transformed(engine), self.asked)

        return self._each(outline, shards)

    def _take_outlines(self, outlines: list[Packed | None], *fitting: Any) -> None:
        """Take on those of all shards, or raise with the name of one that does not fit."""
        lengths = [0 if each is None else each.table.size for each in outlines]
        found = [(key, each) for key, each in zip(self.keys, outlines, strict=True) if each]
        for key, *given in zip(self.keys, itertools.count(), lengths):
            _named(self._require_length, key, *given)
        if not found:
            raise ValueError("All shards are empty, so there is nothing to budget or to pad.")
        try:
            self.fit = (sizes := ShardSizes.of([own for _, own in found])).fitted(
                self.asked, *fitting
            )
        except (ValueError, torch.OutOfMemoryError):
            for key, each in found:
                _named(
                    lambda key, own: ShardSizes.of([own]).fitted(self.asked, *fitting), key, each
                )
            raise
        self.counted |= self.lengths is None
        self.sizes, self.lengths = sizes, lengths

    def _each(self, work: Callable[[object], T], shards: range) -> list[T]:
        found = []
        with Progress(len(shards), "Counting samples", "shards") as progress:
            for shard in shards:
                found.append(_named(work, self.keys[shard]))
                progress.advance(1)
        return found

    def _require_length(self, key: object, shard: int, length: int) -> None:
        if self.lengths is not None and length != self.lengths[shard]:
            source = "were counted before" if self.counted else "were stated"
            raise ValueError(f"it has {length} samples, but {self.lengths[shard]} {source}.")

    def _transformed(
        self, engine: Engine, device: torch.device | None = None, backend: str | None = None
    ) -> Engine:
        later = self._transforms if self.load is None else {}  # so only where the data end up
        return build(engine, Options(), Target(device, backend, **later))

    def _open(
        self, key: object, load: ShardLoad, cursor: ShardCursor, device: torch.device | None
    ) -> Opened:
        length = _length_of(engine := self._read(key))
        self._require_length(key, load.part.shard, length)
        if load.skipped > length:
            raise ValueError(f"it has {length} samples, but the state had passed {load.skipped}.")
        rows = [range(load.skipped, length)] if load.rows is None else load.rows
        if engine is None or not spans.size(rows):
            return Opened(None, [])
        engine, order = self._conformed(key, engine), cursor.order_of(load, length)
        own, first = [(order, each) for each in rows], load.part.first
        samples: Tensor | slice = slice(first, first + length)  # among those of all shards
        few = load.rows is not None and 2 * spans.size(rows) <= length
        if few and engine.device == cpu.HOST:  # read and move only these
            indices = torch.cat([cpu.sample(order, each.start, len(each)) for each in rows])
            engine = Engine(cutting.smallest(engine.readable(), indices), engine.asked)
            plain, samples = (
                Order(len(indices), seed=order.seed, epoch=order.epoch),
                first + indices,
            )
            places = itertools.accumulate(map(len, rows), initial=0)
            own = [
                (plain._replace(base=order.base + each.start - at), range(at, at + len(each)))
                for each, at in zip(rows, places, strict=False)
            ]
        stays = device in (None, engine.device)
        engine = self._transformed(engine, device, self.options.get("backend"))
        if stays and self.load is not None:  # which may fill the same buffer again meanwhile
            engine = engine.unshared()
        if self.sizes is not None:
            engine = self.sizes.checked(engine, samples, bool(self.stages))
        if cursor.sizes is None:
            most = (
                cursor.batch_size
                if cursor.own is None
                else min(cursor.batch_size, cursor.own.length)
            )
            require_room(engine.table.guard, most, ())
        memory.touch(column.data for column in engine.source.table.columns)
        engine.then(*self.stages)  # compiles now, beside the training
        return Opened(engine, own)

    def _read(self, key: Any, sizes_only: bool = False) -> Engine | None:
        options, now = api.options_of(**self.options), {} if self.load is None else self._transforms
        data: Any
        if self.load is None:
            needs_data = not sizes_only or options.dense or bool(self._transforms)
            data = api.opened(key, now=self.verify or needs_data)
        else:
            data = shard_draws.loaded(self.load, key, self.options.get("transform") is not None)
        if is_empty(data) if self.load else not data.table.size:
            return None
        # A shard is read anew in each epoch, so nothing random in it stays frozen.
        augment: Any = "none" if self.options.get("freeze") else "known"
        options = options._replace(freeze=True, augment=augment)
        if options.dense and self.model is not None:  # a few graphs may fit several layouts
            options = options._replace(units=(*_units_of(self.model[1]), *options.units))
        engine = build(data, options, Target(copy=self.options.get("copy", False), **now))
        if engine.stores:  # batches that span shards are cut from one table
            return Engine(nesting.flattened(engine.readable()), engine.asked)
        return engine

    def _checked(self, key: object, sizes_only: bool = False) -> Engine | None:
        engine = self._read(key, sizes_only)
        return engine and self._conformed(key, engine)

    def _conformed(self, key: object, engine: Engine) -> Engine:
        """Require the schema of the first shard that was loaded, and return it in that order."""
        if self.model is None:
            if labels_of(engine.source) and key is not self.keys[0]:
                engine = engine.unshared()  # `load` may fill the same buffer again
            self.model = self._first_schema(key, engine.source)
        name, model = self.model
        if aligned(schema := cutting.schema_of(engine.source), model) is not schema:
            engine = Engine(aligned(engine.readable(), model), engine.asked)  # which reads the data
            schema = cutting.schema_of(engine.source)
        try:
            require_one_schema([model, schema])
        except ValueError as error:
            raise ValueError(f"its schema is not that of shard {name!r}: {error}.") from None
        return engine

    def _first_schema(self, key: object, loaded: Packed) -> tuple[object, Packed]:
        """A matrix's order is that of the list's first shard, whatever the rank or the epoch."""
        before = itertools.takewhile(lambda other: other is not key, self.keys)
        for other in before if labels_of(loaded) else ():
            if (engine := _named(self._read, other, True)) is not None:
                return other, cutting.schema_of(engine.source)
        return key, cutting.schema_of(loaded)

    def _lengths(self, lengths: int | Iterable[int] | None) -> list[int] | None:
        if lengths is None:
            return None if self.load else list(map(reading.length_of, self.keys))
        one = not isinstance(lengths, Iterable) or getattr(lengths, "ndim", None) == 0
        given: list[object] = [lengths] * len(self.keys) if one else list(lengths)  # type: ignore[arg-type]
        if isinstance(lengths, Mapping) or len(given) != len(self.keys):
            raise ValueError(
                f"lengths must be one integer, or a list of {len(self.keys)}: one a shard."
            )
        counts = [integer("Each of lengths", length, 0, MAX_SAMPLES) for length in given]
        integer("The sum of lengths", sum(counts), 0, MAX_SAMPLES)
        return counts


def _units_of(packed: Packed) -> list[tuple[str, str]]:
    graphs = [node for node in walk(packed.recipe.tree) if isinstance(node, DenseNode)]
    units = units_in(packed, graphs[0]) if len(graphs) == 1 else {}
    return [(key, unit) for key, unit in units.items() if unit in UNITS]


def _length_of(engine: Engine | None) -> int:
    return 0 if engine is None else engine.table.size


def _named(work: Callable[..., T], key: object, *arguments: object) -> T:
    try:
        with torch.inference_mode(False):
            return work(key, *arguments)
    except Exception as error:
        shown = os.fspath(key) if isinstance(key, os.PathLike) else key
        message = f"Shard {shown!r} failed with {type(error).__name__}: {error}"
        raise _like(error, message) from error


def _like(error: Exception, message: str) -> Exception:
    if not isinstance(error, StopIteration):  # that would pass for the end of the epoch
        try:
            named = type(error)(message)
            if "Shard" in str(named):
                return named
        except Exception:  # it takes other arguments
            pass
    return RuntimeError(message)
