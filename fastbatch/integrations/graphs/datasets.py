"""Packs an `InMemoryDataset` from its flat tensors, where they hold what `dataset[i]` gives."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.data.separate import separate

from ...base import backends, memory
from ...base.arguments import as_indices, is_array, running_sum
from ...kernels import cpu, reference
from ...kernels.python.plan import resolve
from ...kernels.table import Column, Table
from ...kernels.words import select
from ...schema.builder import Builder
from ...schema.nodes import CountsNode, Node
from ...sources import tensors
from . import cache, fields, rules
from .fields import Field, Part
from .pyg_internals import fields_of_data, flat_data, node_counts, set_cache, storage_of
from .samples import field_name, value_kind


def reads_as_stock(dataset: object) -> bool:
    """Whether `dataset` is an `InMemoryDataset` that reads its graphs in PyG's own way."""
    cls, readers = type(dataset), ("get", "__getitem__", "__getitems__")
    return (
        isinstance(dataset, InMemoryDataset)
        and "get" not in vars(dataset)
        and all(getattr(cls, r, None) is getattr(InMemoryDataset, r, None) for r in readers)
        and dataset.len() == InMemoryDataset.len(dataset)
    )


def rows_of(dataset: InMemoryDataset, rows: Tensor | None) -> Tensor | None:
    """Where these `rows` of the dataset, or all, lie in its flat tensors. None is everywhere."""
    indices, size = dataset.indices(), dataset.len()
    if len(dataset) != len(indices):
        indices = [indices[i] for i in range(len(dataset))]
    if isinstance(indices, range) and indices == range(size):
        return rows
    chosen = resolve(as_indices(indices).cpu(), size)
    return chosen if rows is None else chosen[rows]


def _require_whole(name: str, slices: object) -> set[int]:
    """PyG skips a graph that lacks a type, so that the later ones get each other's rows."""
    if not isinstance(slices, Mapping | list):
        return {len(slices)} if isinstance(slices, Tensor) else set()
    items = slices.items() if isinstance(slices, Mapping) else enumerate(slices)
    counts = {key: _require_whole(name, item) for key, item in items}
    every = set().union(*counts.values())
    if len(every) > 1:
        key = next(key for key, own in counts.items() if min(every) in own)
        raise _partial(name, key, min(every) - 1, max(every) - 1)
    return every


def _partial(name: str, key: object, some: int, every: int) -> ValueError:
    return ValueError(
        f"{name} has {key!r} for only {some} of its {every} graphs, and does not record which. "
        "Pack the list of graphs instead, or give each graph that type."
    )


def detached(name: str, dataset: InMemoryDataset) -> InMemoryDataset:
    """A copy to read from: `dataset[i]` fills a cache, which would hide the user's later edits."""
    _require_whole(name, dataset.slices)
    clone = copy.copy(dataset)
    set_cache(clone, copy.copy(cache.graphs_of(dataset)))
    if isinstance(data := flat_data(dataset), HeteroData) and dataset.slices is not None:
        # PyG keeps no slices for a type that holds at most `num_nodes`, and then cannot read it.
        clone.slices = dict(dataset.slices)
        for key, store in (*data.node_items(), *data.edge_items()):
            clone.slices.setdefault(key, {})
            if (counts := node_counts(store)) is not None and len(counts) != dataset.len():
                raise _partial(name, key, len(counts), dataset.len())
    return clone


def add_flat(
    builder: Builder, name: str, dataset: InMemoryDataset, rows: Tensor | None
) -> Node | None:
    """Add these `rows` of the dataset, or all, unless its graphs have to be read one by one."""
    if not reads_as_stock(dataset) or dataset.transform is not None:
        return None
    if builder.options.pairwise or builder.options.stacks_graphs:
        return None
    flat = _Flat.of(dataset, rows)
    return None if flat is None else flat.add(builder, name)


class _Flat:
    """Some graphs of a dataset of plain `Data` whose fields are tensors or Python objects."""

    def __init__(self, dataset: InMemoryDataset, rows: Tensor | None) -> None:
        self._dataset, self._size, self._slices = dataset, dataset.len(), dataset.slices
        mapping = fields_of_data(flat_data(dataset))
        self._values = {key: mapping[key] for key in dataset.slices if key in mapping}
        self._tensors = tuple([k for k, value in self._values.items() if isinstance(value, Tensor)])
        self._num_nodes = node_counts(storage_of(flat_data(dataset)))
        self._keys = (*self._values, *(() if self._num_nodes is None else ("num_nodes",)))
        others = tuple([key for key in self._values if key not in self._tensors])
        self._has_nodes, self._node_key = rules.node_source(self._tensors, others)
        self._rows = rows_of(dataset, rows)

    @classmethod
    def of(cls, dataset: InMemoryDataset, rows: Tensor | None) -> _Flat | None:
        """Return the flat view, or None if the graphs have to be read one by one."""
        if not rules.is_plain(type(flat_data(dataset))) or dataset.len() < 2:
            return None
        return cls(dataset, rows).if_regular()

    def if_regular(self) -> _Flat | None:
        regular = self._counts_nodes() and all(map(self._is_regular, self._values))
        return self if regular and cache.agrees(self._dataset, self._rows) else None

    def _counts_nodes(self) -> bool:
        """Whether the nodes, if they matter, can be counted without a look at each graph."""
        counts = self._num_nodes
        if "num_nodes" in self._values:
            return False
        if counts is not None:
            ints = isinstance(counts, list) and set(map(type, counts)) == {int}
            return ints and len(counts) == self._size and min(counts) >= 0
        shifted = any(rules.shift(key) == "nodes" for key in self._tensors)
        return self._node_key is not None or not (self._has_nodes or shifted)

    def _is_regular(self, key: str) -> bool:
        value, slices = self._values[key], self._slices[key]
        if type(value) is list:
            kinds = {"an object"} if set(map(type, value)) == {str} else set(map(value_kind, value))
            # An array's length may be what counts the nodes.
            counts = self._num_nodes is None and any(map(is_array, value[:1]))
            return len(value) == self._size and kinds == {"an object"} and not counts
        if type(value) is not Tensor or type(slices) is not Tensor or rules.shift(key) == "value":
            return False
        # The kernels trust these offsets, and a user may have replaced the tensor or them.
        return (
            value.layout == torch.strided
            and not value.is_nested
            and value.dim() > 0
            and (slices.shape, slices.dtype, slices.is_cpu)
            == ((self._size + 1,), torch.int64, True)
            and _are_offsets(slices, value.shape[rules.cat_dim(key)])
        )

    def add(self, builder: Builder, name: str) -> Node:
        nodes = self._node_offsets()
        keys = fields.collated_keys(builder, self._keys)
        found = {key: self._field(builder, field_name(name, key), key, nodes) for key in keys}
        num_nodes = None
        if self._num_nodes is not None and nodes is not None:
            num_nodes = CountsNode(builder.level(nodes))
        counted = nodes if self._has_nodes or num_nodes else None
        part = Part(None, found, self._keys, None, counted, num_nodes)
        return fields.graph_node(builder, Data, [part], self._first)

    def _first(self) -> Data:
        row = 0 if self._rows is None else int(self._rows[0])
        return separate(Data, flat_data(self._dataset), row, self._slices, decrement=False)

    def _node_offsets(self) -> Tensor | None:
        if self._num_nodes is not None:
            return self._chosen(running_sum(self._num_nodes))
        return None if self._node_key is None else self._chosen(self._slices[self._node_key])

    def _chosen(self, offsets: Tensor) -> Tensor:
        return offsets if self._rows is None else running_sum(offsets.diff()[self._rows])

    def _field(self, builder: Builder, name: str, key: str, nodes: Tensor | None) -> Field:
        value = self._values[key]
        if key not in self._tensors:
            chosen = value if self._rows is None else [value[i] for i in self._rows.tolist()]
            return fields.object_field(builder, name, chosen)
        builder.found_on(name, value.device)
        dim, offsets = rules.cat_dim(key) % value.dim(), self._chosen(self._slices[key])
        column = Column(name, tensors.plain(name, value).cpu().resolve_conj().resolve_neg(), 0, dim)
        if self._rows is None and column.data.is_contiguous():
            builder.lent(column.data)  # so that it is read once, straight into its narrow form
        else:
            with memory.room(cpu.HOST, int(offsets[-1]) * value.nbytes // max(value.shape[dim], 1)):
                data = builder.allocated(self._copy(column, self._slices[key]))
            column = column._replace(data=data)
        increments = nodes.diff() if nodes is not None and rules.shift(key) == "nodes" else None
        return fields.tensor_field(builder, key, column, offsets, increments)

    def _copy(self, column: Column, slices: Tensor) -> Tensor:
        data, rows = column.data, self._rows
        if rows is None:
            return memory.copy_to(data, None, cpu.HOST)
        if data.is_contiguous():
            table = Table((column,), slices.contiguous()[:, None], cpu.HOST)
            return backends.host_collator(table).collate(rows)[0][0]
        counts = slices.diff()[rows]
        spans = reference.spans(slices[rows], counts, int(counts.sum()))
        return select(data, column.dim, spans)


def _are_offsets(slices: Tensor, total: int) -> bool:
    return int(slices[0]) == 0 and int(slices[-1]) == total and int(slices.diff().min()) >= 0
