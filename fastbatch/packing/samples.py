"""Turns a list of samples into columns, by the rules of torch's `default_collate`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import backends
from ..base.arguments import BaseDataset, as_indices, is_array
from ..kernels.cpu import HOST
from ..kernels.table import Column
from ..schema.batches import GraphDict
from ..schema.builder import Builder, Options
from ..schema.containers import is_record, items_of
from ..schema.graph_support import graph_support, is_graph
from ..schema.nodes import Node, NoneNode
from ..schema.objects import MAX_DEPTH, deeper, spread
from ..schema.recipe import assembler
from . import stock
from .graph_dicts import add_graph_dicts
from .pending import Pending, add_pending, unlike
from .sequences import add_fields, paddings_in
from .tensors import PAD_THEM, from_array, from_numbers, key_orders, require_same, stack

_COMPARED = 4  # samples


def add_samples(
    builder: Builder, name: str, samples: Sequence[object], depth: int = 0, in_tuple: bool = False
) -> Node:
    """Add one or more samples of one structure."""
    pyg = builder.options.pyg_collation or holds_graph(samples[0], set())
    walk = _Walk(builder, pyg)
    try:
        node = walk.add(name, samples, depth, in_tuple)
    except (TypeError, ValueError) as error:
        if rules := stock.own_rules():
            error.args = (f"{error}{rules}",)
        raise
    if not is_graph(samples[0]) and walk.as_stock:
        _compare_with_stock(name, samples, builder.options, pyg)
    return node


def _compare_with_stock(name: str, samples: Sequence[object], options: Options, pyg: bool) -> None:
    """Pack a few samples once more, on the host, so that this needs no device and no kernel."""
    few = [samples[at] for at in spread(len(samples), _COMPARED)]
    builder = Builder(options._replace(compact=False))
    builder.expect(name, len(few))
    table, recipe = builder.finish(_Walk(builder, pyg).add(name, few, 0, False), HOST, copy=False)
    assemble, collator = assembler(recipe, HOST), backends.host_collator(table)
    with HOST:  # whatever the default device is
        stock.compare(name, few, lambda rows: assemble(*collator.collate(as_indices(rows))), pyg)


def holds_graph(value: object, seen: set[int], depth: int = 0) -> bool:
    if is_graph(value.value if isinstance(value, Pending) else value):
        return True
    value = items_of(value) if is_record(value) else value
    if id(value) in seen or depth > MAX_DEPTH or not isinstance(value, Mapping | list | tuple):
        return False
    seen.add(id(value))
    items = value.values() if isinstance(value, Mapping) else value
    return any(holds_graph(item, seen, depth + 1) for item in items)


def _kind(value: object) -> str:
    numpy = sys.modules.get("numpy")
    if is_graph(value):
        return "a graph"
    if isinstance(value, GraphDict):
        return "a sample of Graphs"
    if isinstance(value, Tensor) or is_array(value):
        return "a tensor"
    if isinstance(value, str | bytes):
        return "a string"
    if isinstance(value, int | float) or (numpy and isinstance(value, numpy.number | numpy.bool_)):
        return "a number"
    if is_record(value):
        return f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        return "a mapping"
    return "a sequence" if isinstance(value, list | tuple) else f"a {type(value).__name__}"


class _Walk:
    """With graphs among the samples, the stock loader is PyG's, whose rules differ a little."""

    def __init__(self, builder: Builder, pyg: bool) -> None:
        self._builder, self._pyg, self.as_stock = builder, pyg, True

    def add(self, name: str, values: Sequence[Any], depth: int, in_tuple: bool) -> Node:
        builder, kind = self._builder, _kind(values[0])
        types = set(map(type, values))
        if Pending in types:
            if len(types) > 1:
                raise unlike(
                    name,
                    next(
                        i
                        for i, v in enumerate(values)
                        if (type(v) is Pending) != (type(values[0]) is Pending)
                    ),
                )
            self.as_stock = False
            return add_pending(
                builder, name, values, lambda own: self.add(name, own, depth, in_tuple)
            )
        if len(types) > 1:
            require_same(name, values, _kind)
        if kind == "a graph":
            self.as_stock &= not builder.options.pairwise  # PyG cannot join those
            return graph_support().add_graphs(builder, name, values)
        if kind == "a sample of Graphs":
            self.as_stock = False
            return add_graph_dicts(builder, name, values)
        if kind == "a tensor":
            tensors = [v if isinstance(v, Tensor) else from_array(name, v) for v in values]
            return builder.column(Column(name, stack(builder, name, tensors)))
        if kind == "a number":
            return builder.column(Column(name, from_numbers(name, values, self._dtype(values))))
        if kind == "a string":
            return builder.objects(name, values, as_tuple=in_tuple)
        if kind == "a mapping":
            return self._mappings(name, values, deeper(depth, name))
        if is_record(values[0]):
            return self._records(name, values, deeper(depth, name))
        if kind == "a sequence":
            return self._sequences(name, values, deeper(depth, name))
        if isinstance(values[0], BaseDataset):
            values[0].refuse_in(f"{name} of sample 0")
        raise TypeError(
            f"{name} is {kind} in sample 0, which cannot be collated. Samples may hold tensors, "
            "arrays, numbers, strings and graphs, in tuples, lists, dicts and dataclasses."
        )

    def _dtype(self, values: Sequence[object]) -> torch.dtype | None:
        """That of the stock batches, if it is the same whichever number comes first."""

        def of(value: Any) -> torch.dtype | None:
            if isinstance(value, float):
                return torch.float32 if self._pyg else torch.float64
            if isinstance(value, int):
                return torch.bool if isinstance(value, bool) else torch.int64
            return getattr(torch, value.dtype.name, None)

        dtypes = set(map(of, dict(zip(map(type, values), values, strict=True)).values()))
        return dtypes.pop() if len(dtypes) == 1 else None

    def _mappings(self, name: str, values: Sequence[Any], depth: int) -> Node:
        orders = key_orders(name, values)
        if paddings_in(self._builder, list(values[0])):
            columns = {key: [value[key] for value in values] for key in values[0]}
            return self._builder.mapping(self._padded(name, columns, depth))
        items = {
            key: self.add(f"{name}[{key!r}]", [value[key] for value in values], depth, False)
            for key in values[0]
        }
        return self._builder.mapping(items, None if self._pyg else values[0], orders)

    def _records(self, name: str, values: Sequence[Any], depth: int) -> Node:
        """Dataclasses and `TensorDict`s. A field that is always None stays None."""
        self.as_stock, each = False, list(map(items_of, values))
        key_orders(name, each)
        columns = {key: [items[key] for items in each] for key in each[0]}
        return self._builder.mapping(self._padded(name, columns, depth), values[0])

    def _padded(self, name: str, columns: dict[Any, list[Any]], depth: int) -> dict[Any, Node]:
        def add(key: object, column: Any) -> Node:
            own = f"{name}[{key!r}]"
            if isinstance(column, Tensor):
                return self._builder.column(Column(own, column))
            return (
                NoneNode()
                if all(v is None for v in column)
                else self.add(own, column, depth, False)
            )

        self.as_stock = False
        return add_fields(self._builder, name, columns, add)

    def _sequences(self, name: str, values: Sequence[Any], depth: int) -> Node:
        first = next(filter(len, values), [0])[0]
        words = isinstance(first, str | bytes | Mapping)
        way_out = (
            "Only sequences of numbers can be padded, so remove this one." if words else PAD_THEM
        )
        require_same(name, values, len, lambda size: f"of length {size}", way_out)
        items = [
            self.add(f"{name}[{i}]", [value[i] for value in values], depth, True)
            for i in range(len(values[0]))
        ]
        return self._builder.sequence(items, values[0], subclass=not self._pyg)
