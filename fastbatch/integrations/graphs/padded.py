"""Padded `Batch` objects.

One keeps its plan as a tensor, which a refill overwrites along with the others, even when a CUDA
graph replays it. All that depends on the samples is worked out from that when it is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import GlobalStorage

from ...kernels.table import Plan
from ...schema.graph_support import Fields
from ...schema.nodes import (
    Assemble,
    DictNode,
    GraphDictNode,
    GraphNode,
    ListNode,
    Node,
    ObjectsNode,
    column_of,
    unknown,
)
from ...schema.origin import Origin
from ...schema.recipe import compile_node
from ...stages.padding.unpadding import add_the_users, unpadded
from . import batch
from .pyg_internals import LazyStorage, RefilledStorage, fields_by_type, fields_of, maker, parent_of

_OURS = "_plan", "_origin", "_number", "_shapes"


class _Padded(RefilledStorage):
    _OURS = _OURS
    _plan: Tensor
    _origin: Origin
    _number: int  # among the graphs of the origin's recipe
    _shapes: list[tuple[int, ...]]  # of the padded table's outputs

    def _node(self) -> GraphNode:
        if not isinstance(node := self._origin.graphs[self._number], GraphNode):
            raise AttributeError("A dense batch cannot be taken apart.")
        return node

    def _slices(self) -> Fields:
        node, context = self._node(), self._origin.context
        slices = batch.slicer(node, context)([], self._origin.plan(self._plan, padded=True))
        graph = parent_of(self)
        fields = {} if graph is None else fields_by_type(graph)
        fields[None] = fields_of(self)
        for key, part in node.parts_by_key(context.objects).items():
            own = slices if key is None else slices.get(key, {})
            _stretch(part.values, own, fields.get(key, {}), self._origin)
        return slices

    def _increments(self) -> Fields:
        node, context = self._node(), self._origin.context
        plan = self._origin.plan(self._plan, padded=True)
        return compile_node(node.increments, context)([], plan)

    def apply(self, func: Callable[[Tensor], object], *args: str) -> LazyStorage:
        plan = None if args else func(self._plan)  # `clone` and `to` come through here
        if isinstance(plan, Tensor) and (plan.dtype, plan.shape) == (torch.int64, self._plan.shape):
            self._plan = plan
        return super().apply(func, *args)

    def apply_(self, func: Callable[[Tensor], object], *args: str) -> LazyStorage:
        if not args:  # `record_stream` and `share_memory_` come through here
            func(self._plan)
        return super().apply_(func, *args)

    def __deepcopy__(self, memo: dict[int, object]) -> _Padded:
        clone = super().__deepcopy__(memo)
        vars(clone)["_plan"] = self._plan.clone()
        return clone


class _PaddedGlobal(_Padded, GlobalStorage):
    pass


def _stretch(node: Node, slices: Any, value: Any, origin: Origin) -> None:
    """Give the last slot of `slices` the padding of `value`."""
    if (column := column_of(node)) is not None:
        slices[-1] = value.shape[origin.columns[column].dim]
    elif isinstance(node, ListNode):
        for item, own, part in zip(node.items, slices, value, strict=True):
            _stretch(item, own, part, origin)
    elif isinstance(node, DictNode):
        for key, item in node.children(origin.recipe.objects).items():
            if key in slices and key in value:
                _stretch(item, slices[key], value[key], origin)
    elif not isinstance(node, ObjectsNode):  # which have one for each slot
        raise unknown(node)


def padded_assembler(
    parts: dict[Hashable, dict[str, Assemble]],
    origin: Origin,
    number: int,
    shapes: list[tuple[int, ...]],
) -> Assemble:
    """`parts` makes each storage's fields, masks included. `_Padded` explains the rest."""
    node = origin.graphs[number]
    assert not isinstance(node, GraphDictNode) and node.type is not None
    make = maker(origin.recipe.objects[node.type])

    def assemble(outputs: list[Tensor], plan: Plan | None) -> Batch:
        typed = {
            key: {name: item(outputs, plan) for name, item in items.items()}
            for key, items in parts.items()
        }
        fields = typed.pop(None)
        state = {"_plan": outputs[-1], "_origin": origin, "_number": number, "_shapes": shapes}
        graph = make(fields, typed, {}, fields["graph_mask"].shape[0], state)
        top = graph.stores[0]
        object.__setattr__(
            top, "__class__", _PaddedGlobal if isinstance(top, GlobalStorage) else _Padded
        )
        return graph

    return assemble


# `torch.compile` traces these two, so they go by the storage's `__dict__`.
def plan_of(graph: BaseData) -> Tensor | None:
    """None unless it is a padded batch."""
    return graph.stores[0].__dict__.get("_plan")


def set_origin(graph: Batch, origin: Origin) -> None:
    top = graph.stores[0]
    if top.__dict__["_origin"] is not origin:
        top.__dict__["_origin"] = origin


def unpad(graph: BaseData) -> Batch:
    if not isinstance(top := graph.stores[0], _Padded):
        raise TypeError(
            "unpad takes a batch of a Loader with pad=True, which has not been pickled."
        )
    real = unpadded(graph, *map(vars(top).__getitem__, _OURS))
    for kind, fields in fields_by_type(graph).items():
        add_the_users(fields, real.stores[0] if kind is None else real[kind])
    return real
