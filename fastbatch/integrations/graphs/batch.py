"""A `GraphNode` -> real PyG `Batch` objects, and the check that they are laid out as PyG's."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from ...kernels.table import Plan
from ...schema.builder import Options
from ...schema.nodes import Assemble, DenseNode, GraphNode, StackedNode
from ...schema.recipe import Context, compile_node
from .pyg_internals import State, construct, layout, maker, stacked_batch

PartLayout = tuple[Hashable, tuple[str, ...], bool]  # a part's key, its values' keys, and `counted`

_verified: set[tuple[object, ...]] = set()


def assembler(node: GraphNode, context: Context) -> Assemble:
    slices, increments = slicer(node, context), compile_node(node.increments, context)
    make, parts = maker(context.objects[node.type]), node.parts_by_key(context.objects)
    values = {key: compile_node(part.values, context) for key, part in parts.items()}
    counted, fields = [key for key, part in parts.items() if part.counted], values[None]
    orders = None if node.orders is None else context.objects[node.orders]

    def homogeneous(outputs: list[Tensor], plan: Plan) -> Batch:
        own = fields(outputs, plan)
        counts: dict[Hashable, list[int]] = {}
        if counted:
            counts[None] = each = own["num_nodes"]
            own["num_nodes"] = sum(each)
        return make(own, {}, counts, plan.slots, {"_recipe": (slices, increments, plan)})

    def heterogeneous(outputs: list[Tensor], plan: Plan) -> Batch:
        keys = orders[samples[0]] if orders is not None and (samples := plan.samples()) else values
        typed, counts = {key: values[key](outputs, plan) for key in keys}, {}
        for key in counted:
            counts[key] = each = typed[key]["num_nodes"]
            typed[key]["num_nodes"] = sum(each)
        state: State = {"_recipe": (slices, increments, plan)}
        return make(typed.pop(None), typed, counts, plan.slots, state)

    return heterogeneous if len(parts) > 1 else homogeneous


def dense_assembler(node: DenseNode, context: Context) -> Assemble:
    assert node.type is not None
    make, fields = maker(context.objects[node.type]), compile_node(node.values, context)
    return lambda outputs, plan: make(fields(outputs, plan), {}, {}, plan.slots, {})


def stacked_assembler(node: StackedNode, context: Context) -> Assemble:
    fields = compile_node(node.values, context)
    return lambda outputs, plan: stacked_batch(fields(outputs, plan))


def slicer(node: GraphNode, context: Context) -> Assemble:
    """Makes the slices. PyG's have no entry for a type with no tensor, but it then asks for one."""
    slices, objects = compile_node(node.slices, context), context.objects
    if {objects[part.key] for part in node.parts[1:]} <= set(objects[node.slices.keys]):
        return slices
    return lambda outputs, plan: collections.defaultdict(dict, slices(outputs, plan))


def verify(
    cls: type, parts: Sequence[PartLayout], options: Options, first: Callable[[], BaseData]
) -> None:
    """Compare our idea of a batch's keys and private state with one that PyG makes, once."""
    signature = cls, parts, options, Batch.from_data_list.__func__
    if signature in _verified:
        return
    with torch.device("cpu"):  # whatever the default device is
        # Twice, since PyG fails on one sorted edge alone.
        real = Batch.from_data_list([first()] * 2, options.follow_batch, options.exclude_keys)
    typed = {key: dict.fromkeys(keys) for key, keys, _ in parts}
    counts = {key: [0] for key, _, counted in parts if counted}
    nothing = (lambda outputs, plan: None,) * 2
    ours = construct(cls, typed.pop(None), typed, counts, 1, {"_recipe": (*nothing, None)})
    if layout(real) != layout(ours):
        raise RuntimeError(
            f"PyG {torch_geometric.__version__} lays out a batch of {cls.__name__} as "
            f"{layout(real)}, where fastbatch expects {layout(ours)}. Use PyG's own loader."
        )
    _verified.add(signature)
