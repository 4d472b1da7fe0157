"""A record of a dataset, which can be compared with it as a whole or for a few samples."""

from __future__ import annotations

import array
import collections
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import Tensor

from ...base.arguments import is_array, is_pandas
from ...kernels import mapped
from ...kernels.cpu.checks import Aspect, Checks, Chosen, Rows, same_items
from ...schema.graph_support import Cuts, is_graph
from ...schema.objects import ATOMS
from . import memory
from .parts import as_array
from .record import Ignored, Record, is_compared_whole

_CONTAINERS: tuple[Any, ...] = dict, list, tuple, collections.deque
_LONG = 256  # items of a container that is too long to compare for each batch
_LARGE = 4096  # bytes, likewise
_SHARERS = 8  # samples; what more of them refer to is compared once, and not with each


class Watch:
    """A record of an object and all that it holds.

    It sees an item or an attribute replaced, and a tensor or an array moved, reshaped or written.
    Writes through `.data` and `.numpy()` leave no other trace, so the bytes are compared.

    A list, a tensor or an array with `size` items is taken to have one for each sample. That lets
    `untouched` compare a batch's samples alone. The methods are given the root, since it is not
    kept alive. Nor are the graphs of a root that is a list.

    Args:
        rows: The only samples that will be asked about.
        cuts: If given, the only tensors that are cut into samples. See `Cuts`.
        beside: More objects to watch, which are kept alive.
        skipped: By `id`, objects that another watch covers.
        is_shared: Whether edits of a tensor's or an array's values need not be seen.
        opened: Whether to watch the root's attributes and its class's, whatever that is.
        ignored: Attributes that are left out.
    """

    def __init__(
        self,
        root: Any,
        size: int | None = None,
        *,
        rows: Chosen = None,
        cuts: Cuts | None = None,
        beside: Sequence[object] = (),
        skipped: Container[int] = (),
        is_shared: Callable[[Any], bool] | None = None,
        opened: bool = False,
        ignored: Ignored | None = None,
    ) -> None:
        self._walk_again = functools.partial(_mappings_in, list(beside), skipped, opened)
        walk = _Walk(root, size, rows, cuts, skipped, is_shared, ignored)
        walk.run(beside, opened)
        walk.finish()
        self.nbytes = walk.nbytes  # of the tensors and arrays whose values are compared
        self.has_samples = bool(walk.nbytes or walk.lists)  # that are not shared
        self._root, self._rows, self._outdated = (id(root), type(root)), rows, False
        self._lists, self._cut, self._mappings = walk.lists, walk.cut, walk.mappings
        self._uncut = walk.uncut
        self.head = walk.head  # all but what is long or large
        self._rest: list[Any] = [walk.rest] if walk.rest else []
        self._rest += [memory.OnGpus(walk.on_gpus)] if walk.on_gpus else []
        self.is_empty = not (self.head or self._rest or self._lists)

    def unchanged(self, root: Any, rows: Chosen = None) -> bool:
        """Whether all is as it was. With `rows`, the insides of other samples are left out."""
        same = (id(root), type(root)) == self._root
        for own, ids, _ in self._lists if same else ():
            items = root if own is None else own
            items = items if isinstance(items, list) else list(tuple.__iter__(items))
            same = same and list.__len__(items) == len(ids) and same_items(items, ids, None)
        if rows is None and self._uncut:  # which is quicker than the same bytes in short rows
            same = same and self._same(root, None, ()) and self._uncut.unchanged()
        else:
            same = same and self.untouched(root, self._rows if rows is None else rows)
        for record in self._rest:
            same = same and record.unchanged()
        self._outdated = not same
        if not same and self._mappings:
            self._require_readable(root)
        return same

    def untouched(self, root: Any, rows: Chosen) -> bool:
        """Whether these samples are as they were, as far as a look of their own size can tell.

        Once either method has found an edit, both say no for good.
        """
        return self._same(root, rows, self._cut)

    def _same(self, root: Any, rows: Chosen, cuts: Iterable[Rows]) -> bool:
        same = not self._outdated and self.head.unchanged()
        for own, ids, record in self._lists:
            items = root if own is None else own
            same = same and (isinstance(items, tuple) or same_items(items, ids, rows))
            same = same and record.unchanged(rows)
        for cut in cuts:
            same = same and cut.unchanged(rows)
        self._outdated = not same
        return same

    def _require_readable(self, root: Any) -> None:
        """To read the dataset again would end the process, unless it has let go of the mapping."""
        broken = {mapping for mapping, is_readable in self._mappings.items() if not is_readable()}
        if broken and not broken.isdisjoint(self._walk_again(root)):
            raise ValueError(
                "A file that the dataset has mapped was closed or cut short, so the dataset cannot "
                "be read again. Map it anew, or pass the loader fastbatch.pack(dataset, copy=True)."
            )


def _mappings_in(
    beside: list[object], skipped: Container[int], opened: bool, root: Any
) -> Iterable[object]:
    walk = _Walk(root, None, None, None, skipped, None, None, reads=False)
    walk.run(beside, opened)
    return walk.mappings


class _Walk:
    """Sorts what a root holds by when it is compared.

    `head` is compared for each batch, a sample's group with that sample, and `rest` once a pass.
    """

    def __init__(
        self,
        root: Any,
        size: int | None,
        rows: Chosen,
        cuts: Cuts | None,
        skipped: Container[int],
        is_shared: Callable[[Any], bool] | None,
        ignored: Ignored | None,
        reads: bool = True,
    ) -> None:
        self._reads = reads  # or else it only finds the mappings
        self._root, self._size, self._rows = root, size, rows
        self._cuts, self._skipped, self._is_shared = cuts, skipped, is_shared
        self.head, self.rest = Record(self._in_head, ignored), Record(self._in_rest, ignored)
        self.nbytes = 0
        self.lists: list[tuple[Any, array.array[int], Record]] = []  # with None for the root
        self.cut: list[Rows] = []
        self.uncut = Checks()  # all that is cut, in whole ranges, if all samples count
        self._cut_ranges: list[tuple[int, int]] = []
        self.mappings: dict[object, Callable[[], bool]] = {}  # and whether each can be read
        self._foreign: list[tuple[Record, int, Tensor]] = []  # which may lie in one; with its group
        self.on_gpus: list[Tensor] = []
        self._later: list[object] = []  # for `rest`
        self._ranges: list[tuple[int, int]] = []  # likewise
        self._sharers: collections.Counter[int] = collections.Counter()

    def run(self, beside: Iterable[object], opened: bool) -> None:
        root, roots = self._root, list(beside)
        if opened:
            roots += self.head.attributes(root)
            self._later += self.rest.class_attributes(type(root))
        self.head.held += roots
        self.head.walk([*roots, root], self._is_for_head, self._skipped)
        self.rest.walk(self._later, skipped=self._skipped)
        mapped.checks_of(tensor for _, _, tensor in self._foreign)  # finds them all at once
        for record, group, tensor in self._foreign:
            for check in mapped.checks_of([tensor]):
                is_readable = functools.partial(memory.passes, check)
                record.guard(group, self.mappings.setdefault(check, is_readable))

    def finish(self) -> None:
        """Read the memory."""
        if self._rows is None and self.cut and len(self._cut_ranges) == len(self.cut):
            for found in self._cut_ranges:
                self.uncut.add(Aspect.BYTES, *found)
            self.uncut.end_group()
            self.uncut.record()
        for address, size in memory.merged(self._ranges):
            self.rest.checks.add(Aspect.BYTES, address, size)
        for record in (self.head, self.rest):
            record.end_group()
            record.held = [item for item in record.held if item is not self._root]
        for record in (self.head, self.rest, *(record for _, _, record in self.lists)):
            record.finish()

    def _has_samples(self, item: Any) -> bool:
        if not issubclass(type(item), list | tuple) or self._size is None:
            return False
        count = (list if issubclass(type(item), list) else tuple).__len__(item)
        return count == self._size and (item is self._root or count > _LONG)

    def _is_for_head(self, item: Any) -> bool:
        if self._has_samples(item):
            self._add_samples(item)
        elif _is_long(item):
            self._later.append(item)
        elif is_array(item) and item.dtype.hasobject and item.size > _LONG:
            self._later += self.head.open(item)  # its objects, whose addresses it has itself
        else:
            return True
        return False

    def _add_samples(self, given: Sequence[object]) -> None:
        base: Any = list if isinstance(given, list) else tuple
        items = list(base.__iter__(given))
        record = self._sample = Record(self._in_sample)
        wanted = None if self._rows is None else set(self._rows)
        plain = ATOMS.issuperset(map(type, items))
        for row, item in enumerate(items):
            if not plain and (wanted is None or row in wanted):
                record.walk((item,), self._is_for_sample, self._skipped)
            record.end_group()
        own = given is self._root
        record.held.append([i for i in items if not is_graph(i)] if own and not plain else items)
        self.lists.append((None if own else given, array.array("Q", map(id, items)), record))

    def _is_for_sample(self, item: Any) -> bool:
        kind = type(item)
        small = kind is Tensor or (kind in (dict, list, tuple) and len(item) <= _LONG)
        if small or is_graph(item) or is_array(item):
            return True
        self._sharers[id(item)] += 1
        if self._sharers[id(item)] == _SHARERS:
            self._later.append(item)
        return self._sharers[id(item)] < _SHARERS

    def _in_head(self, data: Any) -> None:
        if not self._is_on_host(data, self.head, self.rest):
            return
        dim, offsets = (self._cuts or {}).get(id(data), (0, None))
        exact = data is self._root or offsets is not None or is_pandas(self._root)
        fits = offsets is not None or (self._cuts is None and data.shape[:1] == (self._size,))
        cut = None
        if self._size and fits and (exact or data.nbytes > _LARGE):
            bounds = None if offsets is None else as_array(offsets)
            cut = memory.rows_of(data, dim, self._size, bounds, self._rows)
        if cut is not None:
            self.cut.append(cut)
            if (found := memory.range_of(data))[1] <= data.nbytes:
                self._cut_ranges.append(found)
        elif (found := memory.range_of(data))[1] <= _LARGE:
            return self.head.checks.add(Aspect.BYTES, *found)
        else:
            self._ranges.append(found)
        if isinstance(data, Tensor):  # which shows most edits of the samples that are not compared
            (self.rest if cut is not None and exact else self.head).version(data)

    def _in_sample(self, data: Any) -> None:
        if not self._is_on_host(data, self._sample, self._sample):
            return
        if (runs := memory.runs_of(data)) is None:  # other samples lie in its gaps
            self._sample.state(memory.values_of, data)
        for run in runs or ():
            self._sample.checks.add(Aspect.BYTES, *run)

    def _in_rest(self, data: Any) -> None:
        if self._is_on_host(data, self.rest, self.rest):
            self._ranges.append(memory.range_of(data))

    def _is_on_host(self, data: Any, record: Record, for_files: Record) -> bool:
        """Whether its bytes are to be compared in memory. Any other is seen to here."""
        if self._is_shared is not None and self._is_shared(data):
            return False
        self.nbytes += data.nbytes
        if isinstance(data, Tensor):
            if data.is_cpu:
                if not data.untyped_storage().resizable():
                    self._foreign.append((record, record.groups, data))
                return self._reads
            record.version(data)
            self.on_gpus += [data] if data.is_cuda else []
        elif (mapping := memory.mapping_of(data)) is not None:
            size = memory.file_size(mapping)
            is_whole = functools.partial(memory.is_whole, mapping, size)
            is_readable = self.mappings.setdefault(mapping, is_whole)
            if size >= 0 and self._reads:  # one that is closed already is not in use
                state_of = functools.partial(memory.mapped_state, is_readable=is_readable)
                for_files.state(state_of, data)
        else:
            return self._reads
        return False


def _is_long(item: Any) -> bool:
    base = next((base for base in _CONTAINERS if issubclass(type(item), base)), None)
    if base is None:
        return is_compared_whole(item) and len(item) > _LONG
    return base.__len__(item) > _LONG
