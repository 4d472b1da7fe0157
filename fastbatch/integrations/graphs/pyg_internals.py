"""Every use of a private part of PyG. tests/test_internals.py says what each relies on."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableSequence, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch_geometric import EdgeIndex, Index, edge_index, index
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset, TemporalData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import (
    BaseStorage,
    EdgeStorage,
    GlobalStorage,
    NodeStorage,
    recursive_apply,
)

from ...schema.graph_support import Fields

State: TypeAlias = dict[str, object]  # attributes of ours for a batch's top storage, which keeps it
Typed: TypeAlias = Mapping[Hashable, Fields]  # by node or edge type
Counts: TypeAlias = Mapping[Hashable, list[int]]  # each graph's `num_nodes`, by type or None
# Takes the top storage's fields, the others', their counts, the number of graphs, and our state.
Make: TypeAlias = Callable[[Fields, Typed, Counts, int, State], Batch]
Cache: TypeAlias = MutableSequence[BaseData | None]

_new, _set = object.__new__, object.__setattr__

# These cost no Python frame, since some run for every graph of a dataset.
fields_of: Callable[[BaseStorage], Fields] = operator.attrgetter("_mapping")
storage_of: Callable[[Data], BaseStorage] = operator.attrgetter("_store")
fields_of_data: Callable[[Data], Fields] = operator.attrgetter("_store._mapping")
unwrapped: Callable[[EdgeIndex | Index], Tensor] = operator.attrgetter("_data")
flat_data: Callable[[InMemoryDataset], BaseData] = operator.attrgetter("_data")
# All that decides a stock dataset's graphs, its cache aside.
PART_NAMES = "_data", "slices", "transform", "_indices"
CACHE_NAME = "_data_list"
dataset_parts: Callable[[InMemoryDataset], tuple[object, ...]] = operator.attrgetter(*PART_NAMES)


def fields_by_type(graph: BaseData) -> dict[Hashable, Fields]:
    """The dicts that hold a graph's fields. Its own is under None."""
    return {storage._key: storage._mapping for storage in graph.stores}


def state_names(graph: BaseData) -> tuple[str, ...]:
    """The chain of attributes that leads to all that decides how a graph is collated."""
    if type(graph) is not Data:
        return ("__dict__",)
    # Not the storage's whole `__dict__` if that can be helped, since PyG keeps caches there.
    counted = "num_nodes" in fields_of_data(graph) and node_counts(storage_of(graph)) is not None
    return "_store", "__dict__" if counted else "_mapping"


def types_of(graph: HeteroData) -> tuple[Hashable, ...]:
    """The keys of a graph's storages, in PyG's order: None, the node types, the edge types."""
    return None, *graph._node_store_dict, *graph._edge_store_dict


def canonical_type(graph: HeteroData, names: Sequence[str]) -> Hashable:
    """The edge type that PyG takes these for, which may leave its relation out, or its ends."""
    return graph._to_canonical(*names)


def storages_of(graphs: Sequence[HeteroData], key: Hashable) -> list[BaseStorage]:
    """Each graph's storage of one type, or None. Unlike `graph[key]`, it adds none."""
    if key is None:
        return [graph._global_store for graph in graphs]
    table = "_edge_store_dict" if isinstance(key, tuple) else "_node_store_dict"
    return [vars(graph)[table].get(key) for graph in graphs]


def parent_of(storage: BaseStorage) -> BaseData | None:
    return storage._parent()


def node_counts(storage: BaseStorage) -> list[int] | None:
    """Of collated graphs that have the key `num_nodes`: each one's value, unchecked."""
    return vars(storage).get("_num_nodes")


def slices_and_increments(batch: Batch) -> tuple[Fields, Fields]:
    return batch._slice_dict, batch._inc_dict


def cache_of(dataset: InMemoryDataset) -> Cache | None:
    """The graphs that `dataset[i]` has cut from the flat tensors."""
    return getattr(dataset, CACHE_NAME, None)


def set_cache(dataset: InMemoryDataset, cache: Cache | None) -> None:
    dataset._data_list = cache


def unsliced(dataset: InMemoryDataset, transform: object) -> InMemoryDataset:
    """A stock dataset of all graphs in the flat tensors, with no cache."""
    whole = InMemoryDataset(None, transform)
    whole._data, whole.slices = dataset._data, dataset.slices
    return whole


def sparse_storage_parts(name: str, values: Sequence[Any]) -> dict[str, Sequence[Tensor]]:
    """The tensors that all of torch-sparse's `values` hold, by their constructor's arguments."""
    keys = "row", "rowptr", "col", "value", "rowcount", "colptr", "colcount", "csr2csc", "csc2csr"
    each = {key: [getattr(value.storage, f"_{key}") for value in values] for key in keys}
    held = {key: [part is not None for part in parts] for key, parts in each.items()}
    if len(set(held["value"])) > 1:
        at = held["value"].index(False)
        raise ValueError(f"{name} has no values in sample {at}, but others have. Give it some.")
    found: dict[str, Sequence[Tensor]] = {key: each[key] for key in keys if all(held[key])}
    if "row" not in found and "rowptr" not in found:
        found["row"] = [value.storage.copy().row() for value in values]
    return found


def joined_index(
    data: Tensor, size: int | None, is_sorted: bool, each: tuple[list[Any], ...]
) -> Index:
    """`each` has the samples' lengths, sizes and claims to be sorted."""
    out = Index(data, dim_size=size, is_sorted=is_sorted)
    out._cat_metadata = index.CatMetadata(*each)
    return out


def joined_edge_index(
    data: Tensor, size: tuple[int | None, ...], row: int | None, each: tuple[list[Any], ...]
) -> EdgeIndex:
    """`each` has the samples' lengths, sizes, sorted rows and claims to be undirected."""
    orders = {0: edge_index.SortOrder.ROW, 1: edge_index.SortOrder.COL, None: None}
    out, (lengths, sizes, rows, undirected) = EdgeIndex(data), each
    out._sparse_size, out._sort_order, out._is_undirected = size, orders[row], all(undirected)
    out._cat_metadata = edge_index.CatMetadata(
        nnz=lengths,
        sparse_size=sizes,
        sort_order=list(map(orders.__getitem__, rows)),
        is_undirected=undirected,
    )
    return out


class LazyStorage(BaseStorage):
    """Works out how to take a batch apart only if somebody does. It pickles as PyG's own.

    Its `_recipe` is the functions that make the slices and the increments, and the batch's plan.
    """

    _OURS: tuple[str, ...] = ("_recipe",)

    @functools.cached_property
    def _slice_dict(self) -> Fields:
        slices, _, plan = self._recipe
        return slices([], plan)

    @functools.cached_property
    def _inc_dict(self) -> Fields:
        _, increments, plan = self._recipe
        return increments([], plan)

    def apply(self, func: Callable[[Tensor], object], *args: str) -> LazyStorage:
        """As PyG's, but quick for what `func` leaves alone: most loops call `batch.to(device)`."""
        if args or "_cached_attr" in self.__dict__:
            return super().apply(func, *args)
        for key, value in self._mapping.items():
            result = func(value) if type(value) is Tensor else recursive_apply(value, func)
            if result is not value:
                self[key] = result
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()], State]:
        state = BaseStorage.__getstate__(self)
        if hasattr(self, "_slice_dict"):  # which a dense batch has not
            state.update(_slice_dict=self._slice_dict, _inc_dict=self._inc_dict)
        state = {key: value for key, value in state.items() if key not in self._OURS}
        return GlobalStorage if isinstance(self, GlobalStorage) else BaseStorage, (), state


class RefilledStorage(LazyStorage):
    """Of a batch whose samples change. A subclass has `_slices()` and `_increments()`."""

    _slice_dict = property(operator.methodcaller("_slices"))
    _inc_dict = property(operator.methodcaller("_increments"))


class _LazyGlobal(LazyStorage, GlobalStorage):
    pass


def empty_batch(cls: type) -> Batch:
    return Batch(_base_cls=cls)


@functools.lru_cache(maxsize=128)
def maker(cls: type) -> Make:
    """Return what makes a batch of `cls` without its constructor, which costs more than a batch."""
    blank = empty_batch(cls)
    base = next(base for base in (Data, HeteroData, TemporalData) if issubclass(cls, base))
    if layout(blank) != layout(base()):  # its __init__ sets something, so each batch must run it
        return functools.partial(construct, cls)
    batch_cls, shared = type(blank), vars(blank)

    def homogeneous(fields: Fields, typed: Typed, counts: Counts, size: int, state: State) -> Batch:
        batch, storage = _new(batch_cls), _new(_LazyGlobal)
        state["_mapping"], state["_num_graphs"], state["_parent"] = fields, size, weakref.ref(batch)
        if counts:
            state["_num_nodes"] = counts[None]
        _set(storage, "__dict__", state)
        _set(batch, "__dict__", {**shared, "_store": storage})
        return batch

    def heterogeneous(
        fields: Fields, typed: Typed, counts: Counts, size: int, state: State
    ) -> Batch:
        batch, top = _new(batch_cls), _new(LazyStorage)
        parent = weakref.ref(batch)
        top.__dict__.update(state, _mapping=fields, _num_graphs=size, _parent=parent)
        nodes: dict[Hashable, BaseStorage] = {}
        edges: dict[Hashable, BaseStorage] = {}
        for key, own in typed.items():
            table, kind = (edges, EdgeStorage) if type(key) is tuple else (nodes, NodeStorage)
            table[key] = storage = _new(kind)
            storage.__dict__.update(_mapping=own, _parent=parent, _key=key)
        for key, each in counts.items():
            storage = top if key is None else edges[key] if type(key) is tuple else nodes[key]
            storage.__dict__["_num_nodes"] = each
        batch.__dict__.update(
            shared, _global_store=top, _node_store_dict=nodes, _edge_store_dict=edges
        )
        return batch

    return heterogeneous if base is HeteroData else homogeneous


def construct(
    cls: type, fields: Fields, typed: Typed, counts: Counts, size: int, state: Fields
) -> Batch:
    """A `Make` through the constructor, whose storages are PyG's own."""
    batch = empty_batch(cls)
    if "_recipe" in state:
        slices, increments, plan = state.pop("_recipe")
        state.update(_slice_dict=slices([], plan), _inc_dict=increments([], plan))
    vars(batch.stores[0]).update(state, _num_graphs=size)
    for key, own in {None: fields, **typed}.items():
        storage = batch.stores[0] if key is None else batch[key]
        storage._mapping.update(own)
        if key in counts:
            vars(storage)["_num_nodes"] = counts[key]
    return batch


def stacked_batch(fields: Fields) -> Batch:
    """As `DenseDataLoader` makes it, which does not record the number of graphs."""
    batch = maker(Data)(fields, {}, {}, 0, {})
    del vars(batch._store)["_num_graphs"]
    return batch


def layout(graph: BaseData) -> tuple[object, ...]:
    """A graph's private attributes, and its storages' classes, keys and private attributes."""
    storages = [(type(s), s._key, list(s._mapping), set(vars(s))) for s in graph.stores]
    return set(vars(graph)), storages
