"""A batch's tensors, found by its recipe, and the check that the kernels may write them."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ...base import addresses
from ...kernels.table import Table
from ...schema import nodes
from ...schema.containers import is_record, is_sequence, items_of
from ...schema.graph_support import graph_support, is_graph
from ...schema.nodes import Node, Objects
from ...schema.origin import Origin
from . import dicts
from .batches import Padded
from .layout import MASKS


class Contents:
    """What a batch holds. `torch.compile` traces this, so it stays plain."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.columns: dict[int, Tensor] = {}  # as found: `require_tensors` checks that they are
        self.masks: list[Tensor] = []
        self.plans: list[Tensor] = []
        self.graphs: list[object] = []
        self.lists: list[tuple[nodes.ObjectsNode, Any, object]] = []  # in a container, at a key

    def read(self, tree: Node, batch: object, name: str = "out") -> Contents:
        if isinstance(batch, Padded):
            self._find(tree, [batch.data], 0, "out.data")
            self.masks.append(batch.mask)
        else:
            self._find(tree, [batch], 0, name)
        return self

    def tensors(self, count: int) -> list[Any]:
        """In the order of the outputs of a table of `count` columns, and then further plans."""
        return [self.columns.get(i) for i in range(count)] + self.masks + self.plans

    def belong_to(self, origin: Origin) -> None:
        """Note which store has filled the graphs, should it be another than before."""
        for graph in self.graphs:
            _support_of(graph).set_origin(graph, origin)

    def _find(self, node: Node, parent: Any, key: object, name: str) -> None:
        value = parent[key]
        if isinstance(node, nodes.ColumnNode):
            self.columns[node.column] = value
        elif isinstance(node, nodes.IndexNode):
            self._find(node.value, parent, key, name)
        elif isinstance(node, nodes.ObjectsNode):
            if not isinstance(value, list) and not (
                isinstance(parent, list | MutableMapping) and name != "out.data"
            ):
                raise TypeError(f"{name} holds Python objects, but cannot be changed in place.")
            self.lists.append((node, parent, key))
        elif isinstance(node, nodes.ListNode | nodes.SequencesNode):
            if not is_sequence(value) or len(value) != len(node.items):
                raise _unlike(name, f"a sequence of {len(node.items)}")
            for i, item in enumerate(node.items):
                self._find(item, value, i, f"{name}[{i}]")
        elif isinstance(node, nodes.DictNode):
            if type(value) is not dict and is_record(value):
                value = MappingProxyType(items_of(value))
            for each, item in zip(self._objects[node.keys], node.items):  # noqa: B905
                if not isinstance(value, Mapping) or each not in value:
                    raise _unlike(name, f"a mapping with the key {each!r}")
                self._find(item, value, each, f"{name}[{each!r}]")
        elif isinstance(node, (nodes.GraphNode, nodes.GraphDictNode, nodes.DenseNode)):
            self._graph(node, value, name)
        elif isinstance(node, nodes.ChoicesNode):
            raise TypeError(
                f"{name} holds multiple-choice tokens, which out= cannot refill. Flatten the "
                "choices into samples."
            )
        elif not isinstance(
            node, nodes.CountsNode | nodes.NoneNode | nodes.SparseNode | nodes.BlockDiagonalNode
        ):  # padding refuses the last two
            raise nodes.unknown(node)

    def _graph(self, node: nodes.AnyGraph, graph: object, name: str) -> None:
        ours = is_graph(graph) or isinstance(graph, dicts.PaddedDict)
        plan = _support_of(graph).plan_of(graph) if ours else None
        if plan is None:
            raise _unlike(name, "a batch of graphs from a Loader with pad=True, and not pickled")
        found = _support_of(graph).fields_by_type(graph)
        for key, part in node.parts_by_key(self._objects).items():
            if key not in found:
                raise _unlike(name, f"a graph with the type {key!r}")
            fields = found[key]
            self._find(part.values, [fields], 0, name if key is None else f"{name}[{key!r}]")
            self.masks += [fields[mask] for mask in MASKS if mask in fields]
        self.graphs.append(graph)
        if not any(plan is other for other in self.plans):  # a new batch's graphs share one
            self.plans.append(plan)


def _support_of(graph: object) -> Any:
    return dicts if isinstance(graph, dicts.PaddedDict) else graph_support()


def _unlike(name: str, wanted: str) -> Exception:
    return TypeError(f"{name} must be {wanted}, as in this store's batches.")


def require_tensors(table: Table, tensors: Sequence[object]) -> None:
    for column, tensor in zip(table.columns, tensors, strict=False):
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            raise TypeError(f"{column.name} of out must be a tensor, not {type(tensor).__name__}.")


def check(
    table: Table,
    tensors: Sequence[Tensor],
    wanted: Sequence[tuple[str, torch.dtype, Sequence[int]]],
    indices: Tensor,
    alignment: int,
) -> None:
    """Raise unless the kernels may write `tensors`, which are of the `wanted` names and kinds."""
    for i, ((name, dtype, shape), tensor) in enumerate(zip(wanted, tensors, strict=True)):
        last = i < len(table.columns) and table.columns[i].channels_last
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, table.device):
            raise ValueError(
                f"{name} of out is {tensor.dtype}{list(tensor.shape)} on {tensor.device}, but must "
                f"be {dtype}{list(shape)} on {table.device}."
            )
        odd = (
            tensor.requires_grad
            or tensor.is_conj()
            or tensor.is_neg()
            or not (tensor.movedim(-3, -1) if last else tensor).is_contiguous()
        )
        if odd or tensor.data_ptr() % max(alignment, tensor.element_size()):
            raise ValueError(
                f"{name} of out must be {'channels-last' if last else 'contiguous'} and aligned, "
                "as a new batch is, and not require grad."
            )
        if not addresses.is_backed(tensor):
            raise ValueError(f"The storage of {name} of out was freed or shrunk. Pass a new batch.")
    if addresses.overlap(tensors, [*(c.data for c in table.columns if c.has_data), indices]):
        raise ValueError(
            "out overlaps itself, the indices or the store's data. Pass a batch of its own."
        )
