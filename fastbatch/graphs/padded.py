"""Padded `Batch` objects.

One keeps its plan as a tensor, which a refill overwrites along with the others, even when a CUDA
graph replays it. All that depends on the samples is worked out from that when it is asked for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data.storage import BaseStorage, GlobalStorage

from ..kernels import reference
from ..kernels.table import Kind
from ..padding.batches import Padding
from ..padding.layout import MASKS
from ..padding.refill import Contents
from ..schema.nodes import fields_of
from ..schema.recipe import Assemble, Context, Node, compile_node
from . import batch

_HIDDEN = ("_plan", "_origin", "_number", "_shapes")


class _Padded(batch.LazyStorage):
    _plan: Tensor

    @property
    def _slice_dict(self) -> Any:
        slices, node = self._private("slices"), self._origin.graphs[self._number]
        objects, graph = self._origin.recipe.objects, self._parent()
        for part in node["parts"]:
            key = objects[part["key"]]
            own, mapping = (
                (slices, self._mapping)
                if key is None
                else (slices.get(key, {}), graph[key]._mapping)
            )
            _stretch(part["values"], own, mapping, self._origin)
        return slices

    @property
    def _inc_dict(self) -> Any:
        return self._private("increments")

    def _private(self, name: str) -> Any:
        origin = self._origin
        context = Context(origin.recipe.objects, origin.device)
        node = origin.graphs[self._number]
        make = (
            batch.slicer(node, context) if name == "slices" else compile_node(node[name], context)
        )
        return make([], origin.plan(self._plan, padded=True))

    def apply(self, func: Callable[[Any], Any], *args: str) -> Any:
        plan = None if args else func(self._plan)  # `clone` and `to` come through here
        if isinstance(plan, Tensor) and (plan.dtype, plan.shape) == (torch.int64, self._plan.shape):
            self._plan = plan
        return super().apply(func, *args)

    def apply_(self, func: Callable[[Any], Any], *args: str) -> Any:
        if not args:  # `record_stream` and `share_memory_` come through here
            func(self._plan)
        return super().apply_(func, *args)

    def __deepcopy__(self, memo: Any) -> Any:
        twin = super().__deepcopy__(memo)
        twin._plan = self._plan.clone()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        cls, arguments, state = super().__reduce_ex__(protocol)
        return cls, arguments, {key: value for key, value in state.items() if key not in _HIDDEN}


class _PaddedGlobal(_Padded, GlobalStorage):
    pass


def _stretch(node: Node, slices: Any, value: Any, origin: Any) -> None:
    """Give the last slot of `slices` the padding of `value`."""
    node = node.get("value", node)
    if node["kind"] == "column":
        slices[-1] = value.shape[origin.columns[node["column"]][2]]
    elif node["kind"] in ("dict", "list"):
        keys = origin.recipe.objects[node["keys"]] if "keys" in node else range(len(value))
        for key, item in zip(keys, node["items"], strict=True):
            if node["kind"] == "list" or (key in slices and key in value):
                _stretch(item, slices[key], value[key], origin)


def assembler(node: Node, padding: Padding) -> Assemble:
    layout, context, origin, capacities, shapes = padding
    objects, number = context.objects, [id(graph) for graph in origin.graphs].index(id(node))
    parts = []
    for part in node["parts"]:
        masks = layout.masks[id(part)]
        items = {key: padding.node(item) for key, item in fields_of(part, objects).items()}
        items |= {name: {"kind": "column", "column": column} for name, column in masks.items()}
        if part["counted"]:
            room = layout.rooms[masks["node_mask"]] if "node_mask" in masks else None
            if room is None:
                raise TypeError("These graphs cannot be padded: their nodes cannot be counted.")
            items["num_nodes"] = {
                "kind": "call",
                "function": lambda *_, size=capacities[room]: size,
            }
        parts.append(
            (objects[part["key"]], {k: compile_node(v, context) for k, v in items.items()})
        )
    make, slots = (
        batch.maker(objects[node["type"]]),
        layout.masks[id(node["parts"][0])]["graph_mask"],
    )
    hidden = {
        "_origin": origin,
        "_number": number,
        "_shapes": shapes,
        "_recipe": (_nothing, _nothing, None),
    }

    def assemble(outputs: list[Tensor], plan: Any) -> Any:
        states: dict[Any, batch.State] = {
            key: {"_mapping": {name: item(outputs, plan) for name, item in items.items()}}
            for key, items in parts
        }
        own = {**states.pop(None), "_num_graphs": outputs[slots].shape[0], **hidden}
        graph = make(own, states)
        top = graph.stores[0]
        vars(top).update(hidden, _plan=outputs[-1])
        object.__setattr__(
            top, "__class__", _PaddedGlobal if isinstance(top, GlobalStorage) else _Padded
        )
        return graph

    return assemble


def _nothing(outputs: list[Tensor], plan: Any) -> None:
    return None


def unpad(graph: Any) -> Any:
    top: BaseStorage = graph.stores[0]
    if not isinstance(top, _Padded):
        raise TypeError(
            "unpad takes a batch of a Loader with pad=True, which has not been pickled."
        )
    origin = top._origin
    node, objects = origin.graphs[top._number], origin.recipe.objects
    plan = origin.plan(top._plan, padded=False)
    outputs: list[Any] = [None] * len(origin.columns)
    totals = plan.totals
    for i, tensor in Contents(objects).read(node, graph, "The batch for unpad").columns.items():
        kind, level, dim = origin.columns[i]
        if tensor.shape[dim : dim + 1] != top._shapes[i][dim : dim + 1]:
            raise ValueError(
                f"A field that was padded to {list(top._shapes[i])} is now {list(tensor.shape)}, "
                "so its padding cannot be told apart. Unpad before you add or drop rows."
            )
        outputs[i] = reference.first_rows(
            tensor, dim, plan.slots + 1 if kind == Kind.PTR else totals[level]
        )
    real = compile_node(node, Context(objects, origin.device))(outputs, plan)
    for store in graph.stores:
        twin = real.stores[0] if store._key is None else real[store._key]
        masks = [store[name] for name in MASKS if name in store]
        for key, value in store.items():
            if key not in twin and key not in MASKS:
                twin[key] = _without_padding(key, value, masks)
    return real


def _without_padding(key: str, value: Any, masks: list[Tensor]) -> Any:
    """A field that the user has added: cut if it has a row for each node, edge or slot."""
    rows = value.shape[:1] if isinstance(value, Tensor) else None
    counts = {int(mask.sum()) for mask in masks if mask.shape == rows}
    if len(counts) > 1:
        raise ValueError(f"{key} may have a row for each node, edge or graph. Cut it by its mask.")
    return reference.first_rows(value, 0, counts.pop()) if counts else value
