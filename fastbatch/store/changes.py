"""Whether a loader's dataset is still what was packed."""

from __future__ import annotations

import collections
import contextlib
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ..base.addresses import held_elsewhere, is_dense
from ..base.arguments import is_array, is_pandas, is_stock
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix
from ..kernels import cuda
from ..schema.containers import is_record, items_of
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.objects import deeper, spread
from ..sources import own_transforms, reading
from ..sources.fingerprint import fingerprint
from ..sources.graph_dicts import Graphs
from ..sources.reading import Leaf
from ..sources.watching import memory
from ..sources.watching.datasets import Attributes, Plain, Polars
from ..sources.watching.in_memory import InMemory
from ..sources.watching.parts import Part, Untouched, joined
from ..sources.watching.record import Record
from ..sources.watching.watch import Watch
from ..sources.wrappers import Convert, Ragged
from ..stages.transforms import known
from ..stages.transforms.generators import generators_kept
from .store import Store, engine_of

_PROBES = 4  # samples that are read again
_NAME = "The dataset"


class Changes:
    """A record of a dataset. Make it before packing, and call `record` with the store.

    Whatever the store has copied is compared: see sources/watching. Shared memory needs no look,
    since its edits show. Of a dataset that reads its samples in a way of its own, a few are read
    again too. With `copy=True` only the length counts, as for such a dataset with `freeze=True`.
    """

    def __init__(self, data: object, options: Mapping[str, Any]) -> None:
        self.data, self.options = data, options
        self._copy, self._freeze = bool(options.get("copy")), bool(options.get("freeze"))
        self.shares = False  # whether writes to any column show in the store
        self.copied: list[Any] = []  # the datasets of the other columns
        self._found, self._count = False, 0
        self._checks: list[Callable[[], bool]] = []
        self._attributes: list[Attributes] = []
        self._heads: list[Record] = []  # of the objects that hold the columns
        self._around: Watch | None = None
        self._parts: list[list[Part]] = []  # of each column that was copied
        self._probes: list[object] | None = None
        with contextlib.suppress(Exception):  # packing will say what is wrong
            self._probes = list(map(_probe, self._unknown))

    def record(self, store: Store) -> None:
        before, self._probes, self._size = (
            self._probes,
            list(map(_probe, self._unknown)),
            len(store),
        )
        if before not in (None, self._probes):
            raise ValueError(
                "A sample of the dataset differs when it is read again, as if it counted its reads "
                "or went by the clock, and packing would keep one version for all epochs. Do what "
                "varies in Loader(..., transform=t), or keep the stock DataLoader. To keep one "
                "version, pass freeze=True."
            )
        if not self._copy:
            self._watch(store)

    def should_copy(self) -> bool:
        """Whether all beside a frame's matrix is small. To share that, each batch's rows of the
        frame would have to be compared, which takes ten times as long as to gather them."""
        if type(self.data) not in (tuple, dict) or len(self._columns) < 2:
            return False
        matrices = [c for c in self._columns if is_pandas(c) and c.ndim == 2]
        others = [c for c in self._columns if not (is_pandas(c) and c.ndim == 2)]
        small = all(_is_dense(c) or is_pandas(c) for c in others)
        return bool(matrices and small) and sum(c.nbytes for c in others) <= 4 * matrices[0].size

    def found(self) -> bool:
        if self._copy or self._freeze:
            self._found |= self.length() != self._size
        if self._around is not None and not self._around.unchanged(None):
            self._found = True
        elif self._checks and not all([unchanged() for unchanged in self._checks]):
            self._found = True  # all are asked, since one may raise
        if self._unknown and not self._found:
            self._found = list(map(_probe_again, self._unknown)) != self._probes
            for watch in self._attributes:
                watch.after_reading()
        return self._found

    def length(self) -> int:
        """Of the dataset as it is now, if that can be told."""
        try:
            return _length_of(next(_columns_of(self.data)))
        except Exception:  # a closed file, say
            return self._size

    @functools.cached_property
    def intact(self) -> Callable[[], bool] | None:
        """The check that no column has been replaced, if there are several and writes show."""
        if not self.shares or self._count < 2:
            return None
        each = [head.bound() for head in self._heads if head]
        return each[0] if len(each) == 1 else lambda: all([check() for check in each])

    @functools.cached_property
    def untouched(self) -> Untouched | None:
        """The check of a batch's copied columns, if it has shared ones too, which show edits."""
        return self.check_of_copies() if self.shares else None

    def check_of_copies(self) -> Untouched | None:
        checks = [joined(parts) for parts in self._parts]
        return (lambda indices: all([check(indices) for check in checks])) if checks else None

    @property
    def reads_again(self) -> bool:
        """Whether packing runs the user's own `__getitem__`."""
        return bool(self._unknown)

    @functools.cached_property
    def _columns(self) -> list[Any]:
        return list(_columns_of(self.data))

    @functools.cached_property
    def _unknown(self) -> list[Any]:
        frozen = self._copy or self._freeze
        return [] if frozen else [column for column in self._columns if not _is_plain(column)]

    def _watch(self, store: Store) -> None:
        engine = engine_of(store)
        columns = engine.source.table.columns
        self._unclaimed = collections.Counter(_place(c.data) for c in columns if c.data.numel())
        self._count = len(columns) + len(engine.stores)
        covered, shared = set[int](), set[int]()
        for column in self._columns:
            parts = []
            for leaf in reading.leaves(_NAME, Leaf(column, None, None)):
                if _is_dense(leaf.dataset) and self._is_shared(leaf.dataset):
                    shared.add(id(leaf.dataset))
                else:
                    covered.add(id(leaf.dataset))
                    self.copied.append(leaf.dataset)
                    parts.append(Part(self._watched(leaf), leaf.rows, leaf.places))
            self._parts += [parts] if any(part.untouched for part in parts) else []
        around = Watch(
            None, beside=[self.data], skipped=covered - shared, is_shared=lambda t: id(t) in shared
        )
        self._heads.append(around.head)
        self._around = None if around.is_empty else around
        if (transform := self.options.get("transform")) is not None:
            each = transform.values() if isinstance(transform, Mapping) else [transform]
            steps = Watch(None, beside=[transform], skipped=_run_live(known.steps_of(*each)))
            self._checks.append(functools.partial(steps.unchanged, None))

    def _watched(self, leaf: Leaf) -> Untouched | None:
        data, rows = leaf.dataset, leaf.rows
        watch: InMemory | Plain | Polars
        if isinstance(data, Store):
            own = [column.data for column in data.__packed__().table.columns]
            self.shares |= len(self._columns) > 1 and bool(held_elsewhere(own))
        if _is_constant(data):
            return None
        if not _is_plain(data):
            if self._freeze:
                return None
            read, skipped = functools.partial(_read, data), _run_live(own_transforms.steps_in(data))
            self._attributes.append(watch := Attributes(data, rows, read, skipped))
        elif is_in_memory(data):
            watch = InMemory(data, rows)
        elif is_of(data, "polars", "DataFrame", "Series"):
            watch = Polars(data)
        else:
            watch = Plain(data, _length_of(data), rows, self._is_shared)
            self._heads += [] if watch.has_copies else [watch.head]
        self._checks.append(watch.unchanged)
        return watch.untouched if watch.has_copies else None

    def _is_shared(self, data: Any) -> bool:
        """Each of the store's columns stands for one of the dataset's."""
        places = [_place(data)]
        if not self._unclaimed[places[0]] and is_array(data) and data.ndim == 2:
            places = list(map(_place, data.T)) if data.flags.f_contiguous else []  # as in a frame
        found = [place for place in places if self._unclaimed[place] > 0]
        self._unclaimed.subtract(found)
        self.shares |= bool(found)
        return bool(found) and found == places


def _columns_of(data: Any, depth: int = 0) -> Iterator[Any]:
    if is_record(data):
        data = {key: value for key, value in items_of(data).items() if value is not None}
    if not _has_columns(data):
        yield data
        return
    for column in map(data.__getitem__, data.keys()) if isinstance(data, Mapping) else data:
        yield from _columns_of(column, deeper(depth, _NAME))


def _has_columns(data: Any) -> bool:
    if not reading.is_columns(data) or not len(data) or _is_constant(data):
        return False
    if isinstance(data, Mapping):  # with integer keys it may hold samples
        return not isinstance(next(iter(data.keys())), numbers.Integral)
    return not is_graph(data[0])


def _length_of(column: Any) -> int:
    return column.shape[0] if is_sparse_matrix(column) else len(column)


def _place(data: Any) -> object:
    return data.get_device() if isinstance(data, Tensor) else -1, *memory.range_of(data)


def _is_dense(data: object) -> bool:
    return is_array(data) or (isinstance(data, Tensor) and is_dense(data))


def _is_constant(data: object) -> bool:
    arrow = is_of(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray")
    return isinstance(data, Store | range) or arrow or is_of(data, "numpy.lib.npyio", "NpzFile")


def _is_plain(data: Any) -> bool:
    """Whether its samples are nothing but what it holds."""
    if is_stock(data, Subset):
        return _is_plain(data.dataset)
    if is_stock(data, ConcatDataset):
        return all(map(_is_plain, data.datasets))
    if isinstance(data, Convert | Graphs):
        return _is_plain(data.column if isinstance(data, Convert) else data.samples)
    if is_in_memory(data):
        return graph_support().reads_as_stock(data)
    if not reading.is_map_style(data):  # so only a source can read it
        return True
    stock = is_stock(data, list) or is_stock(data, TensorDataset) or type(data) in (tuple, dict)
    table = is_series(data) or is_frame(data) or is_sparse_matrix(data)
    return (
        stock or table or isinstance(data, Tensor | Ragged) or is_array(data) or _is_constant(data)
    )


def _run_live(steps: Iterable[object]) -> set[int]:
    """The ids of the steps that run in Python for each batch, so that their edits show."""
    return {id(step) for step in steps if not (known.is_known(step) or known.is_marked(step))}


def _read(data: Any, *rows: int) -> list[object]:
    data = data.column if isinstance(data, Convert) else data
    data = data if own_transforms.unknown_of(data) is None else own_transforms.deferred(data)
    with generators_kept(cuda.generators()):  # which a dataset may seed for itself
        return reading.fetch("the dataset", data, list(rows))


def _probe(data: Any) -> object:
    samples = _read(data, *spread(len(data), _PROBES))
    return len(data), [fingerprint(sample, whole=True) for sample in samples]


def _probe_again(data: Any) -> object:
    try:
        return _probe(data)
    except Exception as error:
        raise RuntimeError(
            f"The loader reads a few samples of {type(data).__name__} again in each epoch, to see "
            f"whether they have changed, and that failed: {error!r}. If the dataset is to be read "
            "only once, pass freeze=True, or pass the loader fastbatch.pack(dataset)."
        ) from error
