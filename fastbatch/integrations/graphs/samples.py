"""Packs a list of graphs, by the rules of PyG's `collate`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage, NodeStorage
from torch_geometric.typing import SparseTensor, TensorFrame
from torch_geometric.utils import is_sparse

from ...base.arguments import as_indices, running_sum
from ...kernels.cpu import HOST
from ...kernels.table import Column
from ...schema.builder import Builder
from ...schema.nodes import CountsNode, Node, StackedNode
from ...schema.objects import deeper
from ...sources import tensors
from ...sources.samples import add_samples
from . import fields, hetero, rules, sparse, special
from .fields import Field, Part
from .pyg_internals import fields_of, storage_of, storages_of, types_of, unwrapped

Values: TypeAlias = list[Any]  # of one field: one for each graph


def add_graphs(builder: Builder, name: str, graphs: Sequence[BaseData]) -> Node:
    """Add one or more graphs of one class, with the same keys."""
    tensors.require_same(name, graphs, type, lambda cls: f"a {cls.__name__}")
    cls, orders = type(graphs[0]), None
    if builder.options.stacks_graphs:
        if not issubclass(cls, Data):
            raise TypeError(f"{name} holds {cls.__name__}, not Data.")
        samples = [{key: graph[key] for key in graph.keys()} for graph in graphs]  # noqa: SIM118
        return StackedNode(add_samples(builder, name, samples))
    if issubclass(cls, HeteroData):
        graphs, orders = hetero.completed(builder, name, graphs)
        stores = {key: storages_of(graphs, key) for key in types_of(graphs[0])}
    elif issubclass(cls, Data | TemporalData):
        stores = {None: list(map(storage_of, graphs))}
    else:
        raise TypeError(f"{name} holds {cls.__name__}, not Data, HeteroData or TemporalData.")
    parts = [_Stores(builder, name, graphs, key, each).add() for key, each in stores.items()]
    return fields.graph_node(builder, cls, parts, lambda: graphs[0], orders)


def value_kind(value: object) -> str:
    """Which branch of PyG's collation `value` takes."""
    if isinstance(value, EdgeIndex | Index):
        return f"an {type(value).__name__}"
    if is_sparse(value):
        return "a sparse tensor"
    if isinstance(value, Tensor):
        return "a tensor"
    if isinstance(value, TensorFrame):
        return "a TensorFrame"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0:
        return "a list of tensors" if isinstance(value[0], Tensor | SparseTensor) else "an object"
    return "an object"


def field_name(dataset: str, key: str) -> str:
    return key if dataset == "data" else f"{dataset}.{key}"


class _Stores:
    """One storage of every graph."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        graphs: Sequence[BaseData],
        key: Hashable,
        stores: list[BaseStorage],
    ) -> None:
        self._builder, self._graphs, self._key, self._stores = builder, graphs, key, stores
        self._name = name if key is None else f"{name}[{key!r}]"
        self._plain = rules.is_plain(type(graphs[0]))

    def add(self) -> Part:
        builder, excluded = self._builder, self._builder.options.exclude_keys
        mappings = list(map(fields_of, self._stores))
        orders = tensors.key_orders(self._name, mappings, excluded | fields.NOT_COLLATED)
        found = {
            key: self._field(field_name(self._name, key), key, [m[key] for m in mappings], 0)
            for key in fields.collated_keys(builder, list(mappings[0]))
        }
        nodes = num_nodes = None
        if isinstance(self._stores[0], NodeStorage) and not isinstance(self._graphs[0], Batch):
            has_nodes = operator.attrgetter("can_infer_num_nodes")
            if orders is not None:  # a key that is left out may still decide this
                tensors.require_same("Whether nodes can be counted", self._stores, has_nodes)
            nodes = running_sum(self._node_counts) if has_nodes(self._stores[0]) else None
        if "num_nodes" in mappings[0] and "num_nodes" not in excluded:
            num_nodes = self._num_nodes([mapping["num_nodes"] for mapping in mappings])
        return Part(self._key, found, tuple(mappings[0]), orders, nodes, num_nodes)

    @functools.cached_property
    def _nodes(self) -> list[int | None]:
        """Each graph's nodes, or None where PyG cannot tell."""
        return [store.num_nodes for store in self._stores]

    @functools.cached_property
    def _node_counts(self) -> Tensor:
        counts = [count or 0 for count in self._nodes]
        if set(map(type, counts)) != {int} or min(counts) < 0:
            counts = [_as_count(self._name, i, count) for i, count in enumerate(counts)]
        return as_indices(counts)

    def _num_nodes(self, values: Values) -> Node:
        if set(map(type, values)) != {int}:  # their sum keeps their type
            return self._builder.objects(field_name(self._name, "num_nodes"), values)
        return CountsNode(self._builder.level(running_sum(values)))

    def _field(self, name: str, key: str, values: Values, depth: int) -> Field:
        builder, kind = self._builder, value_kind(values[0])
        if key in builder.options.pairwise and not depth:
            data, offsets = tensors.concatenate_pairs(builder, name, values, self._node_counts)
            return fields.tensor_field(builder, key, Column(name, data), offsets, None)
        if set(map(type, values)) not in ({Tensor}, {str}, {int}, {float}):
            tensors.require_same(name, values, value_kind)
        if kind == "a tensor":
            return self._tensor(name, key, values)
        if kind in ("an EdgeIndex", "an Index"):
            return special.index_field(builder, name, values, self._tensor(name, key, values))
        if kind == "a sparse tensor":
            tensors.require_same(name, values, value_kind)
            return sparse.sparse_field(builder, name, values, self._cat_dim(name, key, values))
        if kind == "a number":
            if builder.options.pyg_collation:  # PyG leaves these on the CPU, wherever the rest is
                builder.found_on(name, HOST)
            column = Column(name, tensors.from_numbers(name, values))
            increments = self._increments(name, key, values)
            form = "number" if type(values[0]) in (bool, int, float) else "scalar"
            return fields.tensor_field(builder, key, column, builder.one_each, increments, form)
        if kind == "an object":
            return fields.object_field(builder, name, values)
        if kind == "a mapping":
            return self._mapping(name, values, deeper(depth, name))
        if kind == "a list of tensors":
            return self._list(name, key, values, deeper(depth, name))
        raise TypeError(f"{name} is {kind}, which cannot be packed. Name it in exclude_keys.")

    def _mapping(self, name: str, values: Values, depth: int) -> Field:
        keys, orders = list(values[0]), tensors.key_orders(name, values)
        inner = [
            self._field(f"{name}[{key!r}]", str(key), [value[key] for value in values], depth)
            for key in keys
        ]

        def gather(nodes: list[Node]) -> Node:
            return self._builder.mapping(dict(zip(keys, nodes, strict=True)), orders=orders)

        return fields.nested_field(inner, gather)

    def _list(self, name: str, key: str, values: Values, depth: int) -> Field:
        tensors.require_same(name, values, len, lambda size: f"of length {size}")
        inner = [
            self._field(f"{name}[{i}]", key, [value[i] for value in values], depth)
            for i in range(len(values[0]))
        ]
        field = fields.nested_field(inner, self._builder.sequence)
        if isinstance(values[0], tuple):
            return field._replace(value=dataclasses.replace(field.value, form="tuple"))  # type: ignore[call-arg]
        return field

    def _cat_dim(self, name: str, key: str, values: Values) -> Any:
        dims = self._ask(name, "__cat_dim__", key, values)
        tensors.require_same(f"__cat_dim__ of {name}", dims, lambda dim: dim)
        return dims[0]

    def _tensor(self, name: str, key: str, values: Values) -> Field:
        bare = list(map(unwrapped, values)) if isinstance(values[0], EdgeIndex | Index) else values
        tensors.plain(f"{name} of sample 0", bare[0])
        dim = rules.cat_dim(key) if self._plain else self._cat_dim(name, key, values)
        if bare is not values and (dim is None or dim % bare[0].dim() != bare[0].dim() - 1):
            kind = type(values[0]).__name__
            raise ValueError(f"{name} is an {kind}, but __cat_dim__ is not its last dimension.")
        if dim is None or values[0].dim() == 0:
            data, dim = tensors.stack(self._builder, name, values).cpu(), 0
            offsets = self._builder.one_each
            increments = self._increments(name, key, values, stacked=True)
        else:
            data, dim, offsets = tensors.concatenate(self._builder, name, bare, dim)
            increments = self._increments(name, key, values)
        column = Column(name, data, dim=dim)
        form = "" if values[0].dim() else "0-dim"
        return fields.tensor_field(self._builder, key, column, offsets, increments, form)

    def _increments(
        self, name: str, key: str, values: Values, stacked: bool = False
    ) -> Tensor | None:
        """Return `__inc__` of every graph, as `[N, ...]`, or None if all are 0."""
        rule = rules.shift(key) if self._plain else "value"
        if rule == "none":
            return None
        if rule == "nodes" and None not in self._nodes:
            return self._node_counts
        answers = self._ask(name, "__inc__", key, [v[None] for v in values] if stacked else values)
        if none := [i for i, answer in enumerate(answers) if answer is None]:
            raise ValueError(f"__inc__ is None for {name} of sample {none[0]}. Set its num_nodes.")
        if isinstance(answers[0], Tensor):
            return tensors.stack(None, f"__inc__ of {name}", answers).cpu()
        try:
            increments = torch.tensor(answers, device=HOST)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"__inc__ must give integers for {name}: {error}") from None
        return increments if increments.dim() > 1 or increments.any() else None

    def _ask(self, name: str, method: str, key: str, values: Values) -> list[Any]:
        ask, answers = getattr(type(self._graphs[0]), method), []
        try:
            for graph, value, store in zip(self._graphs, values, self._stores, strict=True):
                answers.append(ask(graph, key, value, store))
        except Exception as error:
            raise ValueError(
                f"{method} fails for {name} of sample {len(answers)}, as it would in PyG: {error}"
            ) from error
        return answers


def _as_count(name: str, sample: int, count: Any) -> int:
    try:
        if operator.index(count) >= 0:
            return operator.index(count)
    except TypeError:
        pass
    field = field_name(name, "num_nodes")
    raise ValueError(f"{field} of sample {sample} is {count!r}. It must be an integer from 0.")
