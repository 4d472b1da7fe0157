"""A `ShardLoader`'s shards: their lengths, and each one as a checked store on the device."""

from __future__ import annotations

import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import api
from ..base import memory
from ..base.arguments import integer
from ..building import build, warn_of_python
from ..engine import Engine
from ..files import folders, reading
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order
from ..packing.datasets import is_empty
from ..packing.dense import units_in
from ..packing.progress import Progress
from ..padding.budget import require_room
from ..padding.padder import Padder
from ..sampling import spans
from ..sampling.budgets import Budget
from ..sampling.shards import ShardLoad, ShardProgress
from ..schema import cutting, nesting
from ..schema.aligning import aligned, labels_of
from ..schema.builder import Options
from ..schema.graph_fields import UNITS
from ..schema.graph_support import graph_support
from ..schema.joining import require_one_schema
from ..schema.nodes import DenseNode, SparseNode, walk
from ..schema.recipe import Packed
from ..store import Store, engine_of, unread
from ..transforms import attaching
from .shard_sizes import Asked, ShardSizes, outline_of

T = TypeVar("T")


class Opened(NamedTuple):
    """A shard, and the positions of its orders that this rank takes."""

    store: Store | None  # None if it is empty
    rows: list[tuple[Order, range]]
    padder: Padder | None = None


class ShardReader:
    def __init__(
        self,
        shards: Iterable[Any],
        load: Callable[[Any], object] | None,
        lengths: int | Iterable[int] | None,
        verify: bool,
        partial: bool,
        pack_options: dict[str, Any],
    ) -> None:
        if isinstance(
            shards, str | bytes | os.PathLike | set | frozenset | Store
        ) or not isinstance(shards, Iterable):
            raise TypeError(
                f"shards must be a list of paths or keys, not a {type(shards).__name__}. For a "
                'folder, pass sorted(Path(folder).glob("*.safetensors")).'
            )
        keys, self._load, self._verify = list(shards), load, bool(verify)
        if not keys:
            raise ValueError("There are no shards: the list is empty.")
        if load is not None and not callable(load):
            raise TypeError(f"load must be callable, not {load!r}.")
        if load is not None and verify:
            raise ValueError(
                "verify= checks saved stores. With load=, verify inside that function."
            )
        if load is None and (odd := [k for k in keys if not isinstance(k, str | os.PathLike)]):
            raise TypeError(f"The shard {odd[0]!r} is no path. Pass load= to turn it into data.")
        self.keys: list[Any] = folders.checked(keys, partial, local=load is None)
        self._backend = pack_options.pop("backend", None)
        self._pack_options = pack_options
        attaching.check(pack_options.get("transform"))
        if api.options_of(**pack_options).on_host:
            raise ValueError('Shards go to the device. For resident="host", use fastbatch.Loader.')
        self.lengths = self._lengths(lengths)
        # No pass needs a shard that is said to be empty, but what is said must be checked.
        self.unchecked = (
            [] if lengths is None else [i for i, n in enumerate(self.lengths or ()) if not n]
        )
        self._model: tuple[object, Packed] | None = None  # a shard's key and its schema
        if load is None and api.options_of(**pack_options).dense:  # so the first sets the layout
            _named(self._checked, self.keys[0])
        if load is None and self._transforms:
            self._try_transforms()

    _warned = False
    _summed: tuple[list[int] | None, list[int]] = None, []  # `lengths`, and their running sums
    counted = False  # whether `lengths` were learned by loading
    sizes: ShardSizes | None = None  # under a budget or padding, once they are known

    def _try_transforms(self) -> None:
        """On two samples, so that they raise now, and warn now."""
        if first := api.load(self.keys[0]):
            few = cutting.smallest(engine_of(first).source, range(min(len(first), 2)))
            api.pack(Store(Engine(few, None)), **self._transforms)
            self._warned = True

    @property
    def _transforms(self) -> dict[str, Any]:
        given = {key: self._pack_options.get(key) for key in ("transform", "memory_format")}
        return {key: value for key, value in given.items() if value is not None}

    def warn_once(self, store: Store) -> None:
        """Of transforms that run in Python."""
        if engine_of(store).per_sample and not self._warned:
            self._warned = True
            warn_of_python(store)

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

    def open(self, load: ShardLoad, progress: ShardProgress, device: torch.device | None) -> Opened:
        """Load a shard. An error keeps its type where it can, and gains the shard's name."""
        return _named(self._open, self.keys[load.shard], load, progress, device)

    def count(self, shards: range) -> list[int]:
        """Load each of these shards to learn its length, and free it."""
        return self._each(lambda key: len(self._read(key) or ()), shards)

    def outlines(self, shards: range) -> list[Packed | None]:
        """The same for the sizes of its samples. An empty shard has none."""

        def outline(key: object) -> Packed | None:
            store = self._checked(key, sizes_only=True)
            return None if store is None else outline_of(engine_of(self._transformed(store)))

        return self._each(outline, shards)

    def learn_sizes(self, outlines: list[Packed | None], asked: Asked) -> None:
        """Take on the outlines of all shards, or raise with the name of one that does not fit."""
        lengths = [0 if each is None else each.table.size for each in outlines]
        found = [(key, each) for key, each in zip(self.keys, outlines, strict=True) if each]
        for key, *given in zip(self.keys, itertools.count(), lengths):
            _named(self._require_length, key, *given)
        if not found:
            raise ValueError("All shards are empty, so there is nothing to budget or to pad.")
        try:
            self.sizes = ShardSizes([each for _, each in found], asked)
        except (ValueError, torch.OutOfMemoryError):
            for key, each in found:
                _named(lambda key, own: ShardSizes([own], asked), key, each)
            raise
        self.counted |= self.lengths is None
        self.lengths = lengths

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
        self, store: Store, device: torch.device | None = None, backend: str | None = None
    ) -> Store:
        later = self._transforms if self._load is None else {}  # so only where the data end up
        return build(store, Options(), device, backend, **later)

    def _open(
        self, key: object, load: ShardLoad, progress: ShardProgress, device: torch.device | None
    ) -> Opened:
        store = self._read(key)
        length = 0 if store is None else len(store)
        self._require_length(key, load.shard, length)
        if load.skipped > length:
            raise ValueError(f"it has {length} samples, but the state had passed {load.skipped}.")
        order = progress.order(load.shard, length)
        rows = [range(load.skipped, length)] if load.rows is None else load.rows
        if store is None or not spans.size(rows):
            return Opened(None, [])
        store = self._conformed(key, store)
        own = [(order, each) for each in rows]
        starts = self._starts()
        first = starts[load.shard] if starts else 0
        samples: Tensor | slice = slice(first, first + length)  # among those of all shards
        few = load.rows is not None and 2 * spans.size(rows) <= length
        if few and store.device == cpu.HOST:  # read and move only these
            indices = torch.cat([cpu.sample(order, each.start, len(each)) for each in rows])
            engine, samples = engine_of(store), first + indices
            store = Store(Engine(cutting.smallest(engine.readable(), indices), engine.asked))
            plain = Order(len(store), seed=order.seed, epoch=order.epoch)
            places = itertools.accumulate(map(len, rows), initial=0)
            own = [
                (plain._replace(base=order.base + each.start - at), range(at, at + len(each)))
                for each, at in zip(rows, places, strict=False)
            ]
        stays = device in (None, store.device)
        store = self._transformed(store, device, self._backend)
        if stays and self._load is not None:  # which may fill the same buffer again meanwhile
            engine = engine_of(store).unshared()
            store = store if engine is engine_of(store) else Store(engine)
        if self.sizes is not None:
            store = Store(self.sizes.checked(engine_of(store), samples))
        if self.budget is None:
            most = min(progress.batch_size, starts[-1] if starts else progress.batch_size)
            require_room(engine_of(store).table.guard, most, ())
        memory.touch(column.data for column in engine_of(store).source.table.columns)
        return Opened(store, own, self.padder(engine_of(store)))

    def _starts(self) -> list[int]:
        """Each shard's first sample, and the total; or nothing while the lengths are unknown."""
        if self.lengths is not None and self._summed[0] is not self.lengths:
            self._summed = self.lengths, list(itertools.accumulate(self.lengths, initial=0))
        return self._summed[1]

    @property
    def budget(self) -> Budget | None:
        return None if self.sizes is None else self.sizes.budget

    def padder(self, engine: Engine) -> Padder | None:
        return None if self.sizes is None else self.sizes.padder(engine)

    def _read(self, key: Any, sizes_only: bool = False) -> Store | None:
        data = api.load(key, None, self._verify) if self._load is None else self._load(key)
        plain = self._load is None and not self._transforms
        if sizes_only and plain and not api.options_of(**self._pack_options).dense:
            data = unread(data)
        if is_empty(data):
            return None
        given = self._pack_options
        augment: Any = "none" if given.get("freeze") else "known"
        # A shard is read anew in each epoch, so nothing random in it stays frozen.
        options = api.options_of(**given)._replace(freeze=True, augment=augment)
        if options.dense and self._model is not None:  # a few graphs may fit several layouts
            options = options._replace(units=(*_units_of(self._model[1]), *options.units))
        now = {} if self._load is None else self._transforms
        store = build(data, options, None, copy=given.get("copy", False), **now)
        engine = engine_of(store)  # batches that span shards are cut from one table
        if not engine.stores and not _is_outdated(engine.source):
            return store
        packed = nesting.flattened(engine.readable())
        packed = graph_support().upgraded(packed) if _is_outdated(packed) else packed
        return Store(Engine(packed, engine.asked))

    def _checked(self, key: object, sizes_only: bool = False) -> Store | None:
        store = self._read(key, sizes_only)
        return None if store is None else self._conformed(key, store)

    def _conformed(self, key: object, store: Store) -> Store:
        """Require the schema of the first shard that was loaded, and return it in that order."""
        engine = engine_of(store)
        if self._model is None or _is_outdated(self._model[1]):  # as it may be in a pickle
            if labels_of(engine.source) and key is not self.keys[0]:
                engine = engine.unshared()  # `load` may fill the same buffer again
            self._model = self._first_schema(key, engine.source)
        name, model = self._model
        if aligned(schema := cutting.schema_of(engine.source), model) is not schema:
            engine = Engine(aligned(engine.readable(), model), engine.asked)  # which reads the data
            schema = cutting.schema_of(engine.source)
        try:
            require_one_schema([model, schema])
        except ValueError as error:
            raise ValueError(f"its schema is not that of shard {name!r}: {error}.") from None
        return store if engine is engine_of(store) else Store(engine)

    def _first_schema(self, key: object, loaded: Packed) -> tuple[object, Packed]:
        """A matrix's order is that of the list's first shard, whatever the rank or the epoch."""
        before = itertools.takewhile(lambda other: other is not key, self.keys)
        for other in before if labels_of(loaded) else ():
            if (store := _named(self._read, other, True)) is not None:
                return other, cutting.schema_of(engine_of(store).source)
        return key, cutting.schema_of(loaded)

    def _lengths(self, lengths: int | Iterable[int] | None) -> list[int] | None:
        if lengths is None:
            return None if self._load else list(map(reading.length_of, self.keys))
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


def _is_outdated(packed: Packed) -> bool:
    """Whether an older release has packed it, in a way that does not join with today's."""
    return any(isinstance(n, SparseNode) and n.dim == (0, 1) for n in walk(packed.recipe.tree))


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
