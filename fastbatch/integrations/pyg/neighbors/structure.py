"""A graph's edges and the fan-outs, checked and placed for the kernels."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler.base import NumNeighbors

from ....base import addresses, memory
from ....base.arguments import integer, unlabelled
from ....base.pinning import pinned
from ....formats.upgrades import Saved
from ....kernels import cuda
from ....kernels.cpu import HOST
from ....kernels.cpu.digest import digest
from ....kernels.csc import CSC, INDEX_TYPES, MAX_NODES, to_csc
from ....kernels.neighbors import EdgeType, Graph
from ....kernels.table import Column, Table, dtype_name
from ....sources.tensors import from_array

MAX_HOPS = 1_000


class Placement(NamedTuple):
    """The arguments of `pack` that say where and how a graph is kept."""

    device: torch.device
    backend: str | None
    resident: Any
    compact: bool
    copy: bool


class _Edges:
    """A CSC where the kernels read it. The loaders of one graph share it."""

    def __init__(self, csc: CSC, placement: Placement) -> None:
        device, on_host = placement.device, placement.resident == "host"
        given = [Column("edge_index", array) for array in csc[:3] if isinstance(array, Tensor)]
        columns = memory.place(given, HOST if on_host else device)
        table = Table(columns, torch.empty(1, 0, device=HOST), device)
        table = pinned(table) if csc.degrees else table
        colptr, row, *perm = (column.data for column in table.columns)
        self.csc = csc._replace(colptr=colptr, row=row, perm=perm[0] if perm else None)
        self.pins, self.fence = table.pins, cuda.Fence(device, ())


_shared: weakref.WeakValueDictionary[Hashable, _Edges] = weakref.WeakValueDictionary()


class Structure(NamedTuple):
    """As in PyG, it is the graph's when the loader is made. The one type of a `Data` is None."""

    node_types: list[Any]
    edge_types: list[Any]
    graph: Graph
    dtype: torch.dtype  # of a batch's `edge_index` and `n_id`
    edges: list[_Edges]

    @classmethod
    def of(cls, data: Any, num_neighbors: Any, replace: bool, placement: Placement) -> Structure:
        is_hetero = isinstance(data, HeteroData)
        nodes = dict(data.node_items()) if is_hetero else {None: data}
        edges = dict(data.edge_items()) if is_hetero else {None: data}
        hops, fanouts = _fanouts(num_neighbors, list(edges), is_hetero)
        kinds, sizes = list(nodes), [_num_nodes(kind, store) for kind, store in nodes.items()]
        placed, types = [], []
        for (kind, store), own in zip(edges.items(), fanouts, strict=True):
            source, target = ends_of(kind, kinds)
            placed.append(_edges(kind, store, sizes[source], sizes[target], placement))
            types.append(EdgeType(source, target, placed[-1].csc, own))
        dtypes = {store["edge_index"].dtype for store in edges.values() if "edge_index" in store}
        pins = tuple([pin for each in placed for pin in each.pins])
        graph = Graph(tuple(sizes), tuple(types), hops, replace, placement.device, pins)
        dtype = torch.int32 if dtypes == {torch.int32} else torch.int64
        return cls(kinds, list(edges), graph, dtype, placed)

    def pickled(self) -> Saved:
        graph = self.graph
        for each in self.edges:
            each.fence.join()
        edges = [
            (*each[:2], [a.to(HOST, copy=True) if torch.is_tensor(a) else a for a in each.csc])
            for each in graph.edge_types
        ]
        return {
            **{name: getattr(self, name) for name in ("node_types", "edge_types", "dtype")},
            **{name: getattr(graph, name) for name in ("num_nodes", "hops", "replace")},
            "edges": edges,
            "fanouts": [each.fanouts for each in graph.edge_types],
        }

    @classmethod
    def unpickled(cls, saved: Saved, placement: Placement) -> Structure:
        placed = [_Edges(CSC(*csc), placement) for _, _, csc in saved["edges"]]
        each = zip(saved["edges"], placed, saved["fanouts"], strict=True)
        types = tuple(
            [EdgeType(source, target, e.csc, own) for (source, target, _), e, own in each]
        )
        pins = tuple([pin for each in placed for pin in each.pins])
        rest = saved["hops"], saved["replace"], placement.device, pins
        graph = Graph(saved["num_nodes"], types, *rest)
        return cls(saved["node_types"], saved["edge_types"], graph, saved["dtype"], placed)


def require_graph(data: object) -> None:
    if not isinstance(data, Data | HeteroData):
        is_dataset = hasattr(data, "__len__") and not isinstance(data, tuple)
        raise TypeError(
            f"data must be one Data or HeteroData, not a {type(data).__name__}. "
            + ("Pass dataset[0]." if is_dataset else "For a FeatureStore, use PyG's own loader.")
        )


def name_of(kind: Hashable, key: str) -> str:
    return f"data.{key}" if kind is None else f"data[{kind!r}].{key}"


def ends_of(edge_type: Any, node_types: list[Any]) -> tuple[int, int]:
    """The numbers of its two node types."""
    if edge_type is None:
        return 0, 0
    for end in edge_type[0], edge_type[-1]:
        if end not in node_types:
            raise ValueError(
                f"The edge type {edge_type} has nodes of type {end!r}, but the graph has only "
                f"{node_types}. Set {name_of(end, 'num_nodes')}."
            )
    return node_types.index(edge_type[0]), node_types.index(edge_type[-1])


def as_tensor(name: str, values: Any) -> Tensor:
    """Of a tensor, an array, a `Series` or a list."""
    values = values.as_tensor() if isinstance(values, EdgeIndex) else unlabelled(values)
    if hasattr(values, "__array__") and not isinstance(values, Tensor):
        return from_array(name, values)
    try:
        return values if isinstance(values, Tensor) else torch.tensor(values, device=HOST)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers.") from error


def node_ids(name: str, ids: Tensor, num_nodes: int) -> Tensor:
    """Return them in one of `INDEX_TYPES`, or raise unless they are nodes."""
    if not ids.numel():
        return ids.long()  # `torch.tensor([])` is float
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {dtype_name(ids.dtype)}.")
    ids = ids if ids.dtype in INDEX_TYPES else ids.long()
    for value in map(int, ids.aminmax()):
        if not 0 <= value < num_nodes:
            raise ValueError(
                f"{name} has the node {value}, but there are {num_nodes:,} nodes, numbered from 0."
            )
    return ids


def pairs(name: str, given: Any, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    """The two checked rows of something like an `edge_index`."""
    index = as_tensor(name, given)
    if not index.numel():
        index = index.new_empty(2, 0)
    if index.dim() != 2 or len(index) != 2 or index.layout != torch.strided:
        raise ValueError(f"{name} must be dense, of shape [2, edges], not {list(index.shape)}.")
    return node_ids(f"{name}[0]", index[0], sources), node_ids(f"{name}[1]", index[1], targets)


def _num_nodes(kind: Hashable, store: Any) -> int:
    name = name_of(kind, "num_nodes")
    if (count := store.num_nodes) is None:
        raise ValueError(f"The number of nodes cannot be told from the fields. Set {name}.")
    return integer(name, count, 0, MAX_NODES)


def _edges(kind: Hashable, store: Any, sources: int, targets: int, placement: Placement) -> _Edges:
    for sparse in "adj", "adj_t":
        if sparse in store:
            raise NotImplementedError(
                f"{name_of(kind, sparse)} is not served. Keep the edges in edge_index alone, and "
                "pass ToSparseTensor() as the loader's transform."
            )
    name = name_of(kind, "edge_index")
    index = as_tensor(name, store["edge_index"] if "edge_index" in store else [])  # noqa: SIM401
    key = None
    if index.is_cpu and index.layout == torch.strided:
        where = placement.device, placement.resident == "host"
        key = addresses.view_of(index), digest(index), sources, targets, where
    if (edges := _shared.get(key)) is not None:
        edges.fence.join()
        return edges
    csc = to_csc(*pairs(name, index, sources, targets), sources, targets)
    if max(csc.degrees, default=0) > MAX_NODES:
        raise ValueError(f"{name} has more than {MAX_NODES:,} edges into one node.")
    edges = _Edges(csc, placement)
    return edges if key is None else _shared.setdefault(key, edges)


def _fanouts(given: Any, kinds: list[Any], is_hetero: bool) -> tuple[int, list[tuple[int, ...]]]:
    """The number of hops, and each edge type's fan-outs."""
    values, default = (
        (given.values, given.default) if isinstance(given, NumNeighbors) else (given, None)
    )
    if not isinstance(values, Mapping):
        own = _listed("num_neighbors", values)
        return len(own), [own] * len(kinds)
    if not is_hetero:
        raise TypeError("num_neighbors is by edge type, which needs a HeteroData. Pass one list.")
    by_name = NumNeighbors(dict(values)).values
    names = [next(iter(NumNeighbors({kind: []}).values)) for kind in kinds]
    if unknown := sorted(by_name.keys() - {*names}):
        raise ValueError(
            f"num_neighbors has the edge type {unknown[0].to_tuple()}, but the graph has {kinds}."
        )
    found = []
    for kind, name in zip(kinds, names, strict=True):
        if (own := by_name.get(name, default)) is None:
            raise ValueError(f"num_neighbors lacks the edge type {kind}. Give it zeros to skip it.")
        found.append(_listed(f"num_neighbors[{kind}]", own))
        if len(found[-1]) != len(found[0]):
            raise ValueError(
                f"num_neighbors has {len(found[0])} hops for {kinds[0]}, but {len(found[-1])} for "
                f"{kind}. Give all the same number of hops, with 0 where a type is to be skipped."
            )
    return len(found[0]) if found else 0, found


def _listed(name: str, fanouts: Any) -> tuple[int, ...]:
    if not hasattr(fanouts, "__len__") or isinstance(fanouts, str):
        raise TypeError(f"{name} must be a list with a number for each hop, not {fanouts!r}.")
    integer(f"The number of hops in {name}", len(fanouts), 0, MAX_HOPS)
    return tuple([integer(f"Each number in {name}", each, -1, MAX_NODES) for each in fanouts])
