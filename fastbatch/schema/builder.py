"""Collects a dataset's columns, levels and Python objects while it is walked."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..base import addresses, memory
from ..kernels.cpu import HOST
from ..kernels.cpu.digest import digest
from ..kernels.table import DENSE, Column, Kind, Padding, Table
from ..kernels.words import widened
from . import cutting, nesting, overflow
from .columns import check_padding
from .compacting import compact_all
from .containers import pattern_of, sequence_pattern
from .misplaced import refuse_datasets
from .narrowing import require_no_overflow
from .nodes import (
    ColumnNode,
    DictNode,
    ListNode,
    Node,
    Objects,
    ObjectsNode,
    StoreNode,
    TransformNode,
    walk,
)
from .objects import ATOMS, snapshot
from .recipe import Packed, Recipe


class Options(NamedTuple):
    """How a dataset is read."""

    follow_batch: frozenset[str] = frozenset()
    exclude_keys: frozenset[str] = frozenset()
    freeze: bool = False
    pyg_collation: bool = False  # whether PyG's rules apply even to samples that hold no graph
    repair: bool = True  # whether what the stock loader collates wrongly is put right, or refused
    share_objects: bool = False  # whether batches hold the user's mutable objects, and not copies
    freezes_all: bool = False  # whether `freeze` was said of every dataset, and not of this one
    # Which random transforms of a dataset's own are applied to each batch, and not when reading.
    augment: Literal["none", "known", "all"] = "none"
    paddings: tuple[tuple[Hashable, Padding], ...] = ()  # of the keys in `pad_values`
    dense: bool = False
    units: tuple[tuple[str, str], ...] = ()  # what `dense` says that some keys have rows for
    pairwise: frozenset[str] = frozenset()
    stacks_graphs: bool = False  # whether graphs are collated as by PyG's `DenseDataLoader`
    compact: bool = True
    on_host: bool | None = None  # for a GPU; None leaves a store as it is
    takes_transform: bool = True  # whether an error may advise `transform=`


@dataclasses.dataclass
class Met:
    """What the walk of a dataset has found for the options to act on."""

    graphs: bool = False
    graph_keys: set[Hashable] = dataclasses.field(default_factory=set)  # known if any are excluded
    keys: dict[Hashable, None] = dataclasses.field(default_factory=dict)  # of all mappings
    excluded: set[Hashable] = dataclasses.field(default_factory=set)
    padded: set[Hashable] = dataclasses.field(default_factory=set)
    numbers: set[Hashable] = dataclasses.field(default_factory=set)  # one a sample, beside those


class Builder:
    """Each method adds something to the store, and returns the recipe's node for it."""

    def __init__(self, options: Options, parent: Builder | None = None) -> None:
        """It has a `parent` if it packs only some of that one's samples."""
        self.options = options
        self.met: Met = Met() if parent is None else parent.met
        self.count = 0
        self.per_sample = False
        self.limits: list[overflow.Limit] = []
        self._counted: str | None = None
        self._columns: list[Column] = []
        self._borrowed: dict[int, Tensor | None] = {}  # the user's columns, and the rows wanted
        self._copied: list[int] = []  # those of them that must not be shared
        self._lent: list[Tensor] = []  # the user's joined tensors, which are copied at the end
        self._allocated: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._levels: list[Tensor] = []
        self._levels_by_digest: dict[int, list[int]] = {}
        self._objects: Objects = []
        self._object_names: list[str] = []
        self._shares_objects = False
        self._devices: dict[torch.device, str] = {}
        self._stores: list[Packed] = []

    def expect(self, name: str, count: int) -> None:
        """Note that `name` has `count` samples, as everything else must."""
        if self._counted is None:
            if count == 0:
                raise ValueError(f"The dataset is empty: {name} has no samples.")
            self._counted, self.count = name, count
        elif count != self.count:
            raise ValueError(
                f"Columns must have one length, but {self._counted} has {self.count} samples and "
                f"{name} has {count}."
            )

    def repairs(self, fault: str, way_out: str) -> None:
        """Note that batches will be right where the stock loader's are not."""
        if not self.options.repair:
            raise ValueError(f"{fault}, which PyG collates wrongly. {way_out}")

    def found_on(self, name: str, device: torch.device) -> None:
        self._devices.setdefault(device, name)

    @functools.cached_property
    def one_each(self) -> Tensor:
        """The offsets of one row a sample."""
        return torch.arange(self.count + 1, device=HOST)

    def level(self, offsets: Tensor) -> int:
        """Return the level with these int64 offsets `[count + 1]`. Equal levels are shared."""
        alike = self._levels_by_digest.setdefault(digest(offsets), [])
        for level in alike:
            if torch.equal(self._levels[level], offsets):
                return level
        alike.append(len(self._levels))
        self._levels.append(offsets)
        return alike[-1]

    def counts(self, level: int) -> Tensor:
        return self._levels[level].diff()

    def rows(self, column: Column, offsets: Tensor) -> Column:
        """Return a joined column on the level of these offsets, unless it needs none."""
        one_each = column.data.shape[0] == self.count and torch.equal(offsets, self.one_each)
        plain = column.dim == 0 and not column.shifts
        return column._replace(level=DENSE if one_each and plain else self.level(offsets))

    def column(self, column: Column) -> ColumnNode:
        """Add a column whose data nobody else holds."""
        self._columns.append(column)
        return ColumnNode(len(self._columns) - 1)

    def allocated(self, data: Tensor) -> Tensor:
        """Note that `data` was made for one column, so its memory may be given up at the end."""
        self._allocated.add(data.untyped_storage())
        return data

    def lent(self, data: Tensor) -> Tensor:
        """Note that the user holds `data`, so that a column of it is copied at the end."""
        self._lent.append(data)
        return data

    def borrowed(
        self, name: str, data: Tensor, rows: Tensor | None, shared: bool = True
    ) -> ColumnNode:
        """Add these rows, or all, of the user's dense tensor, which the store may have `shared`."""
        self.expect(name, len(data if rows is None else rows))
        if not addresses.is_backed(data):
            raise ValueError(f"The storage of {name} was freed or shrunk, so it has no values.")
        self.found_on(name, data.device)
        self._borrowed[len(self._columns)] = rows
        self._copied += [] if shared else [len(self._columns)]
        return self.column(Column(name, data.detach()))

    def store(self, name: str, packed: Packed, rows: Tensor | None) -> StoreNode:
        """Add these samples, or all, of what is packed already. Its memory is shared."""
        packed = packed if rows is None else cutting.selected(packed, rows)
        self.expect(name, packed.table.size)
        self.found_on(name, packed.table.device)
        packed = packed if self.options.compact else uncompacted(packed)
        self._stores.append(nesting.renamed(packed, name))
        return StoreNode(len(self._stores) - 1)

    def generated(self, kind: Kind, level: int, dtype: torch.dtype = torch.int64) -> ColumnNode:
        """Add a vector that is made from the plan, such as `batch` or `ptr`."""
        nothing = torch.empty(0, dtype=dtype, device=HOST)
        return self.column(Column(kind.name.lower(), nothing, level, kind=kind))

    def column_at(self, node: ColumnNode) -> Column:
        return self._columns[node.column]

    def edit(self, node: ColumnNode, change: Callable[[Column], Column]) -> None:
        """Replace the column of a node that was added."""
        self._columns[node.column] = change(self._columns[node.column])

    def edit_store(self, node: StoreNode, change: Callable[[Column], Column]) -> StoreNode:
        """The same for a store that is one column."""
        table, recipe = self._stores[node.store]
        if not isinstance(recipe.tree, ColumnNode):
            raise TypeError(
                f"Convert takes one column of numbers, but {table.columns[0].name} has more."
            )
        require_no_overflow(column := change(widened(table.columns[0])))
        self._stores[node.store] = Packed(table._replace(columns=(column,)), recipe)
        return node

    def keep(self, value: object) -> int:
        """Keep what JSON cannot hold beside the recipe, and return its position."""
        self._objects.append(value)
        return len(self._objects) - 1

    def kept(self, position: int) -> Any:
        return self._objects[position]

    def objects(
        self, name: str, values: Sequence[object], *, as_tuple: bool = False, copied: bool = False
    ) -> ObjectsNode:
        """Add a Python object for each sample. `copied` ones are never seen by the user."""
        kept = list(values)
        if not copied and not ATOMS.issuperset(map(type, values)):
            for i, value in enumerate(values):
                refuse_datasets(value, f"{name} of sample {i}", {})
            if self.options.share_objects:
                self._shares_objects = True
            else:
                kept = [snapshot(value, f"{name} of sample {i}") for i, value in enumerate(values)]
        mutable = any(a is not b for a, b in zip(kept, values, strict=True))
        self.per_sample = True
        self._object_names.append(name)
        return ObjectsNode(self.keep(kept), mutable, as_tuple)

    def sequence(self, items: list[Node], like: object = None, subclass: bool = False) -> Node:
        """Gather nodes in a list; or like `like`, for a namedtuple, or for any `subclass`."""
        kept: object = None
        if isinstance(like, tuple) and hasattr(like, "_fields"):
            kept = type(like)
        elif subclass:
            kept = sequence_pattern(like)
        return ListNode(tuple(items), None if kept is None else self.keep(kept))

    def mapping(
        self,
        items: Mapping[Any, Node],
        like: object = None,
        orders: Sequence[tuple[Hashable, ...]] | None = None,
        batched: bool = False,
        padded: bool = False,
    ) -> DictNode:
        """Gather nodes in a dict, or a mapping like `like`. `orders` are the samples' keys."""
        pattern = None if like is None else pattern_of(like, items, batched)
        self.met.keys |= dict.fromkeys(items)
        self.per_sample |= orders is not None
        return DictNode(
            self.keep(list(items)),
            tuple(items.values()),
            None if pattern is None else self.keep(pattern),
            None if orders is None else self.keep(orders),
            padded,
        )

    def finish(self, tree: Node, device: torch.device | None, *, copy: bool) -> Packed:
        """Move everything to `device`, by default the one that the data are on."""
        if self._counted is None:
            raise ValueError("The dataset is empty: it has no columns.")
        for i, column in enumerate(self._columns):
            check_padding(column)
            require_no_overflow(column, self._borrowed.get(i))
        device = device or self.home()
        rows = {i: kept for i, kept in self._borrowed.items() if kept is not None}
        selection = self._shared_selection(rows, device, copy or bool(self._copied))
        if selection is not None:
            rows, self.count = {}, len(self._columns[0].data)
        lent = {data.untyped_storage() for data in self._lent}
        copied = {i for i, c in enumerate(self._columns) if c.data.untyped_storage() in lent}
        copied.update(self._borrowed if copy else self._copied)
        if self.options.compact:
            shared = {i for i in self._borrowed if i not in copied and i not in rows}
            shared = {i for i in shared if addresses.is_ready(self._columns[i].data, device)}
            # Images are read by their transforms.
            inner = (node.value for node in walk(tree) if isinstance(node, TransformNode))
            left = shared | {node.column for node in inner if isinstance(node, ColumnNode)}
            for i in compact_all(self._columns, left, rows, self._allocated):
                copied.discard(i)
                rows.pop(i, None)
        columns = memory.place(self._columns, device, rows, copied)
        offsets = (
            torch.stack(self._levels, 1)
            if self._levels
            else torch.empty(self.count + 1, 0, dtype=torch.int64, device=HOST)
        )
        objects = self._objects, self._object_names
        recipe = Recipe(tree, *objects, self.per_sample, self._shares_objects, self.limits)
        packed = Packed(Table(columns, offsets, device, selection), recipe)
        return nesting.with_stores(packed, self._stores, copy) if self._stores else packed

    @property
    def on_host(self) -> bool:
        """Whether the data are to stay there, as is asked or as those of a column do."""
        stays = any(store.table.on_host for store in self._stores)
        return stays if self.options.on_host is None else self.options.on_host

    def home(self) -> torch.device:
        if len(stored := {store.table.device for store in self._stores}) == 1:
            return stored.pop()  # the other columns go to the stores
        if len(self._devices) > 1:
            places = " and ".join(f"{name} is on {at}" for at, name in self._devices.items())
            raise ValueError(f"A store has one device, but {places}. Pass device=.")
        return next(iter(self._devices), HOST)

    def _shared_selection(
        self, rows: dict[int, Tensor], device: torch.device, copy: bool
    ) -> Tensor | None:
        """If the dataset is one subset of dense tensors, its rows may not need gathering.

        That is so if the tensors are in place, or if all of them are smaller, as windows are.
        """
        if self.per_sample or self._stores or not rows or len(rows) != len(self._columns):
            return None
        size = len(self._columns[0].data)
        same = all(kept is rows[0] or torch.equal(kept, rows[0]) for kept in rows.values())
        tensors = [column.data for column in self._columns]
        if not same or not all(len(t) == size and addresses.is_ready(t, t.device) for t in tensors):
            return None
        in_place = not copy and all(tensor.device == device for tensor in tensors)
        gathered = sum(tensor[:1].nbytes for tensor in tensors) * len(rows[0])
        return rows[0] if in_place or addresses.nbytes(tensors) < gathered else None


def uncompacted(packed: Packed) -> Packed:
    """Return the same with all values in the dtypes of its batches."""
    table, recipe = packed
    return Packed(
        table._replace(columns=tuple([*map(widened, table.columns)])),
        recipe._replace(stores=tuple([*map(uncompacted, recipe.stores)])),
    )
