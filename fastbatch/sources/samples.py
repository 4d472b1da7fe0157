"""Turns a list of samples into columns, by the rules of torch's `default_collate`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import backends
from ..base.arguments import BaseDataset, as_indices, is_array
from ..base.libraries import is_tensordict
from ..kernels.cpu import HOST
from ..kernels.table import Column
from ..schema import forms
from ..schema.batches import GraphDict
from ..schema.builder import Builder
from ..schema.containers import is_record, is_sequence, items_of
from ..schema.graph_support import graph_support, is_graph
from ..schema.nodes import Node, NoneNode
from ..schema.objects import MAX_DEPTH, deeper, spread
from ..schema.recipe import assembler
from . import stock
from .attributes import common_container
from .graph_dicts import add_graph_dicts
from .options import left_out, note_graph
from .padded_fields import add_fields, paddings_in
from .pending import Pending, add_pending
from .tensors import PAD_THEM, from_array, from_numbers, key_orders, require_same, stack

_COMPARED = 4  # samples


def add_samples(
    builder: Builder, name: str, samples: Sequence[object], depth: int = 0, in_tuple: bool = False
) -> Node:
    """Add one or more samples of one structure."""
    graphs = list(_graphs_in(samples[0], set()))
    for graph in graphs:
        note_graph(builder, graph)
    pyg = builder.options.pyg_collation or any(map(is_graph, graphs))
    walk = _Walk(builder, pyg)
    try:
        node = walk.add(name, samples, depth, in_tuple)
    except (TypeError, ValueError) as error:
        if rules := stock.own_rules():
            error.args = (f"{error}{rules}",)
        raise
    if not is_graph(samples[0]) and walk.as_stock:
        _compare_with_stock(name, samples, builder, pyg)
    return node


def _compare_with_stock(name: str, samples: Sequence[object], parent: Builder, pyg: bool) -> None:
    """Pack a few samples once more, on the host, so that this needs no device and no kernel."""
    few = [samples[at] for at in spread(len(samples), _COMPARED)]
    builder = Builder(parent.options._replace(compact=False), parent)
    builder.expect(name, len(few))
    table, recipe = builder.finish(_Walk(builder, pyg).add(name, few, 0, False), HOST, copy=False)
    assemble, collator = assembler(recipe, HOST), backends.host_collator(table)
    with HOST:  # whatever the default device is
        stock.compare(name, few, lambda rows: assemble(*collator.collate(as_indices(rows))), pyg)


def _graphs_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    """PyG's, and samples of `Graphs`."""
    value = value.value if isinstance(value, Pending) else value
    if is_graph(value) or isinstance(value, GraphDict):
        yield value
        return
    items = items_of(value) if is_record(value) else value
    opens = isinstance(items, Mapping) or is_sequence(items)
    if opens and id(value) not in seen and depth <= MAX_DEPTH:
        seen.add(id(value))
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _graphs_in(item, seen, depth + 1)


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
    return "a sequence" if is_sequence(value) else f"a {type(value).__name__}"


class _Walk:
    """With graphs among the samples, the stock loader is PyG's, whose rules differ a little."""

    def __init__(self, builder: Builder, pyg: bool) -> None:
        self._builder, self._pyg, self.as_stock = builder, pyg, True

    def add(self, name: str, values: Sequence[Any], depth: int, in_tuple: bool) -> Node:
        builder, kind = self._builder, _kind(values[0])
        types = set(map(type, values))
        if Pending in types:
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
            return forms.noted(builder.column(Column(name, stack(builder, name, tensors))), values)
        if kind == "a number":
            numbers = from_numbers(name, values, self._dtype(values))
            return forms.noted(builder.column(Column(name, numbers)), values)
        if kind == "a string":
            return builder.objects(name, values, as_tuple=in_tuple)
        if kind == "a mapping":
            return self._mappings(name, values, deeper(depth, name))
        if is_record(values[0]):
            return self._records(name, values, deeper(depth, name))
        if kind == "a sequence":
            return forms.noted(self._sequences(name, values, deeper(depth, name)), values)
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
        kept = self._kept(values)
        orders = key_orders(name, kept)
        columns = {key: [value[key] for value in kept] for key in kept[0]}
        if paddings_in(self._builder, list(columns)):
            fields, padded = self._padded(name, columns, depth)
            return self._builder.mapping(fields, padded=padded)
        items = {
            k: self.add(f"{name}[{k!r}]", column, depth, False) for k, column in columns.items()
        }
        like = None if self._pyg else common_container(name, values)
        return self._builder.mapping(items, like, orders)

    def _records(self, name: str, values: Sequence[Any], depth: int) -> Node:
        """Dataclasses and `TensorDict`s. A field that is always None stays None."""
        self.as_stock, each = False, self._kept(list(map(items_of, values)))
        key_orders(name, each)
        columns = {key: [items[key] for items in each] for key in each[0]}
        fields = self._padded(name, columns, depth)[0]
        if not is_tensordict(values[0]):  # and so does one that is excluded
            fields = dict.fromkeys(items_of(values[0]), NoneNode()) | fields
        return self._builder.mapping(fields, values[0])

    def _kept(self, values: Sequence[Any]) -> Sequence[Any]:
        """The mappings without their excluded keys."""
        if not (gone := left_out(self._builder, (key for value in values for key in value))):
            return values
        self.as_stock = False
        return [{key: value[key] for key in value if key not in gone} for value in values]

    def _padded(
        self, name: str, columns: dict[Any, list[Any]], depth: int
    ) -> tuple[dict[Any, Node], bool]:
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
        if len(set(map(type, values))) > 1 and any(hasattr(v, "_fields") for v in values):
            fields = [getattr(value, "_fields", None) for value in values]
            if len(set(fields) - {None}) > 1:  # the stock loader would join them by position
                require_same(name, fields, str, "a tuple of {}".format, "Give them one class.")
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
        like = values[0] if self._pyg else common_container(name, values)
        return self._builder.sequence(items, like, subclass=not self._pyg)
