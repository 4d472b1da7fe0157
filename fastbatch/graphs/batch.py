"""Makes real PyG `Batch` objects without their constructor, which costs more than a batch.

A `graph` node of the recipe has the graphs' class as `type`, and one of `parts` for each storage.
A part has its `key`, its `values` as a `dict` node, and `counted`, which says that `values` has a
list of each graph's `num_nodes` where the batch needs their sum. `orders` has each graph's order of
the parts, if these differ. `slices` and `increments` take the batch apart again.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.data.storage import (
    BaseStorage,
    EdgeStorage,
    GlobalStorage,
    NodeStorage,
    recursive_apply,
)

from ..schema.builder import Options
from ..schema.recipe import Assemble, Context, Node, compile_node

PartLayout = tuple[Any, tuple[str, ...], bool]  # a part's key, its values' keys, and `counted`
State = dict[str, Any]  # a storage's __dict__

_new, _set = object.__new__, object.__setattr__
_verified: set[tuple[Any, ...]] = set()


class LazyStorage(BaseStorage):
    """Works out how to take a batch apart only if somebody does. It pickles as PyG's own."""

    @functools.cached_property
    def _slice_dict(self) -> Any:
        slices, _, plan = self._recipe
        return slices([], plan)

    @functools.cached_property
    def _inc_dict(self) -> Any:
        _, increments, plan = self._recipe
        return increments([], plan)

    def apply(self, func: Callable[[Any], Any], *args: str) -> Any:
        """As PyG's, but quick for what `func` leaves alone: most loops call `batch.to(device)`."""
        if args or "_cached_attr" in self.__dict__:
            return super().apply(func, *args)
        for key, value in self._mapping.items():
            result = func(value) if type(value) is Tensor else recursive_apply(value, func)
            if result is not value:
                self[key] = result
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = BaseStorage.__getstate__(self)
        state.update(_slice_dict=self._slice_dict, _inc_dict=self._inc_dict)
        del state["_recipe"]
        return GlobalStorage if isinstance(self, GlobalStorage) else BaseStorage, (), state


class _LazyGlobal(LazyStorage, GlobalStorage):
    pass


def assembler(node: Node, context: Context) -> Assemble:
    slices, increments = slicer(node, context), compile_node(node["increments"], context)
    cls, keys = context.objects[node["type"]], [context.objects[p["key"]] for p in node["parts"]]
    top, *typed = (_state(part, context) for part in node["parts"])
    orders = None if node["orders"] is None else context.objects[node["orders"]]
    make = maker(cls)

    def assemble(outputs: list[Tensor], plan: Any) -> Any:
        state = top(outputs, plan)
        state["_num_graphs"], state["_recipe"] = plan.slots, (slices, increments, plan)
        if not typed:
            return make(state, {})
        others = {key: part(outputs, plan) for key, part in zip(keys[1:], typed, strict=True)}
        if orders is not None and (samples := plan.samples()):
            others = {key: others[key] for key in orders[samples[0]][1:]}
        return make(state, others)

    def homogeneous(outputs: list[Tensor], plan: Any) -> Any:
        recipe = slices, increments, plan
        state = {"_mapping": fields(outputs, plan), "_num_graphs": plan.slots, "_recipe": recipe}
        return make(state, {})

    if typed or node["parts"][0]["counted"]:
        return assemble
    fields = compile_node(node["parts"][0]["values"], context)
    return homogeneous


def slicer(node: Node, context: Context) -> Assemble:
    """Makes `_slice_dict`. PyG's has no entry for a type with no tensor, but then asks for one."""
    slices, objects = compile_node(node["slices"], context), context.objects
    if {objects[part["key"]] for part in node["parts"][1:]} <= set(objects[node["slices"]["keys"]]):
        return slices
    return lambda outputs, plan: collections.defaultdict(dict, slices(outputs, plan))


def _state(part: Node, context: Context) -> Assemble:
    values = compile_node(part["values"], context)

    def counted(outputs: list[Tensor], plan: Any) -> State:
        mapping = values(outputs, plan)
        counts = mapping["num_nodes"]
        mapping["num_nodes"] = sum(counts)
        return {"_mapping": mapping, "_num_nodes": counts}

    return counted if part["counted"] else lambda outputs, plan: {"_mapping": values(outputs, plan)}


@functools.lru_cache(maxsize=128)
def maker(cls: type) -> Callable[[State, dict[Any, State]], Any]:
    """Return a function from the state of the top storage, and of each type's, to the batch."""
    blank = Batch(_base_cls=cls)
    base = next(base for base in (Data, HeteroData, TemporalData) if issubclass(cls, base))
    if _layout(blank) != _layout(base()):  # its __init__ sets something, so each batch must run it
        return functools.partial(_construct, cls)
    batch_cls, shared = type(blank), vars(blank)

    def homogeneous(state: State, typed: dict[Any, State]) -> Any:
        batch, storage = _new(batch_cls), _new(_LazyGlobal)
        state["_parent"] = weakref.ref(batch)
        _set(storage, "__dict__", state)
        _set(batch, "__dict__", {**shared, "_store": storage})
        return batch

    def heterogeneous(state: State, typed: dict[Any, State]) -> Any:
        batch, top = _new(batch_cls), _new(LazyStorage)
        parent = weakref.ref(batch)
        top.__dict__.update(state, _parent=parent)
        nodes: dict[Any, Any] = {}
        edges: dict[Any, Any] = {}
        for key, own in typed.items():
            table, kind = (edges, EdgeStorage) if type(key) is tuple else (nodes, NodeStorage)
            table[key] = storage = _new(kind)
            storage.__dict__.update(own, _parent=parent, _key=key)
        batch.__dict__.update(
            shared, _global_store=top, _node_store_dict=nodes, _edge_store_dict=edges
        )
        return batch

    return heterogeneous if base is HeteroData else homogeneous


def _construct(cls: type, state: State, typed: dict[Any, State]) -> Any:
    batch = Batch(_base_cls=cls)
    slices, increments, plan = state.pop("_recipe")
    state.update(_slice_dict=slices([], plan), _inc_dict=increments([], plan))
    for key, own in {None: state, **typed}.items():
        storage = batch.stores[0] if key is None else batch[key]
        storage._mapping.update(own.pop("_mapping"))
        vars(storage).update(own)
    return batch


def _layout(graph: Any) -> tuple[Any, ...]:
    """A graph's private attributes, and its storages' classes, keys and private attributes."""
    storages = [(type(s), s._key, list(s._mapping), set(vars(s))) for s in graph.stores]
    return set(vars(graph)), storages


def verify(
    cls: type, parts: Sequence[PartLayout], options: Options, first: Callable[[], Any]
) -> None:
    """Compare our idea of a batch's keys and private state with one that PyG makes, once."""
    signature = cls, parts, options, Batch.from_data_list.__func__
    if signature in _verified:
        return
    with torch.device("cpu"):  # whatever the default device is
        # Twice, since PyG fails on one sorted edge alone.
        real = Batch.from_data_list([first()] * 2, options.follow_batch, options.exclude_keys)
    states: dict[Any, State] = {
        key: {"_mapping": dict.fromkeys(keys), **({"_num_nodes": []} if counted else {})}
        for key, keys, counted in parts
    }
    nothing = (lambda outputs, plan: None,) * 2
    top = {**states.pop(None), "_num_graphs": 1, "_recipe": (*nothing, None)}
    ours = _construct(cls, top, states)
    if _layout(real) != _layout(ours):
        raise RuntimeError(
            f"PyG {torch_geometric.__version__} lays out a batch of {cls.__name__} as "
            f"{_layout(real)}, where fastbatch expects {_layout(ours)}. Use PyG's own loader."
        )
    _verified.add(signature)
