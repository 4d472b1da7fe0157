"""The recipe: how a batch's containers are rebuilt around the kernel's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Plan, Table
from . import nodes
from .batches import FlatSequences, LeftSequences, Sequences, TextBatch
from .containers import list_like, mapping_like
from .graph_support import graph_support
from .nodes import Assemble, Json, Node, Objects
from .objects import snapshot
from .overflow import Limit


class Recipe(NamedTuple):
    tree: Node
    objects: Objects
    object_names: list[str]  # the fields that are Python objects
    per_sample: bool  # whether assembling needs the batch's indices on the host
    shares_objects: bool  # whether batches hold the user's own mutable objects, as PyG's do
    limits: list[Limit]
    stores: tuple[Packed, ...] = ()  # that are columns, each with its selection for these samples

    def state(self) -> Json:
        """Plain containers, for a pickle. It leaves the `stores` to its caller."""
        limits = [limit._asdict() for limit in self.limits]
        fields = {name: value for name, value in self._asdict().items() if name != "stores"}
        return {**fields, "tree": nodes.to_json(self.tree), "limits": limits}

    @classmethod
    def from_state(cls, state: Json) -> Recipe:
        limits = [Limit(**limit) for limit in state["limits"]]
        return cls(**state)._replace(tree=nodes.from_json(state["tree"]), limits=limits)


class Packed(NamedTuple):
    """A store's contents, without its kernels."""

    table: Table
    recipe: Recipe

    @property
    def planned(self) -> bool:
        """Whether a batch needs a plan: to size its tensors, or to pick its Python objects."""
        return self.recipe.per_sample or self.table.levels > 0 or bool(self.recipe.stores)


class Context(NamedTuple):
    objects: Objects
    device: torch.device


def assembler(recipe: Recipe, device: torch.device) -> Assemble:
    """Turn a recipe into closures, once, so that a batch pays for no interpretation."""
    return compile_node(recipe.tree, Context(recipe.objects, device))


def compile_node(node: Node, context: Context) -> Assemble:
    match node:
        case nodes.ColumnNode(position):
            return lambda outputs, plan: outputs[position]
        case nodes.ObjectsNode():
            return _objects(node, context)
        case nodes.ListNode():
            return _list(node, context)
        case nodes.DictNode():
            return _dict(node, context)
        case nodes.SequencesNode():
            return _sequences(node, context)
        case nodes.ChoicesNode(nodes.ColumnNode(position)):
            return lambda outputs, plan: (
                outputs[position].transpose(1, 2).clone(memory_format=torch.contiguous_format)
            )
        case nodes.CountsNode(level):
            return lambda outputs, plan: plan.counts(level)
        case nodes.StartsNode(level):
            return lambda outputs, plan: torch.tensor(starts_of(plan, level), device=HOST)
        case nodes.SparseStartsNode(levels):
            return lambda outputs, plan: torch.stack(
                [torch.tensor(starts_of(plan, each), device=HOST) for each in levels], 1
            )
        case nodes.ShiftsNode():
            return _shifts(node, context)
        case nodes.NoneNode():
            return lambda outputs, plan: None
        case nodes.CallNode(function):
            return function
        case nodes.GraphDictNode(values) | nodes.DenseNode(values, None):
            return compile_node(values, context)
        case (
            nodes.GraphNode()
            | nodes.DenseNode()
            | nodes.StackedNode()
            | nodes.IndexNode()
            | nodes.BlockDiagonalNode()
            | nodes.SparseNode()
        ):
            return graph_support().assembler(node, context)
    raise nodes.unknown(node)


def _objects(node: nodes.ObjectsNode, context: Context) -> Assemble:
    values, container = context.objects[node.values], tuple if node.tuple else list
    if node.mutable:
        return lambda outputs, plan: container(map(snapshot, plan.take(values)))
    if node.tuple:
        return lambda outputs, plan: tuple(plan.take(values))
    return lambda outputs, plan: plan.take(values)


def _consecutive(items: Sequence[Node]) -> tuple[int, int] | None:
    """The first and the end, if the nodes are just columns that follow one another."""
    columns = [node.column if isinstance(node, nodes.ColumnNode) else -1 for node in items]
    first = max([0, *columns[:1]])
    end = first + len(items)
    return (first, end) if columns and columns == list(range(first, end)) else None


def _items(items: Sequence[Node], context: Context) -> Assemble:
    """Return a function that gives the nodes' values as a new list."""
    if (run := _consecutive(items)) is not None:
        first, end = run
        return lambda outputs, plan: outputs[first:end]  # torch.compile cannot trace an itemgetter
    each = [compile_node(item, context) for item in items]
    return lambda outputs, plan: [item(outputs, plan) for item in each]


def _list(node: nodes.ListNode, context: Context) -> Assemble:
    items = _items(node.items, context)
    if node.type is None:
        return items
    make = context.objects[node.type]
    if not (isinstance(make, type) and issubclass(make, tuple)):
        return lambda outputs, plan: list_like(make, items(outputs, plan))
    return lambda outputs, plan: make(*items(outputs, plan))


def _sequences(node: nodes.SequencesNode, context: Context) -> Assemble:
    first, second = (item.column for item in node.items)

    def flat(outputs: list[Tensor], plan: Plan) -> FlatSequences:
        if outputs[first].shape[0] >= 2**31:
            raise ValueError("This batch has too many rows for int32 cu_seqlens. Make it smaller.")
        return FlatSequences(outputs[first], outputs[second])

    padded = LeftSequences if node.left else Sequences
    return flat if node.flat else lambda outputs, plan: padded(outputs[first], outputs[second])


def _dict(node: nodes.DictNode, context: Context) -> Assemble:
    keys, items = context.objects[node.keys], _items(node.items, context)
    like, orders = (None if at is None else context.objects[at] for at in (node.like, node.orders))

    like = TextBatch if node.padded and like is None else like

    def plain(outputs: list[Tensor], plan: Plan) -> dict[Hashable, object]:
        return dict(zip(keys, items(outputs, plan)))  # noqa: B905 (a keyword doubles its cost)

    def general(outputs: list[Tensor], plan: Plan) -> Mapping[Hashable, object]:
        values = plain(outputs, plan)
        if orders is not None and (samples := plan.samples()):
            values = {key: values[key] for key in orders[samples[0]]}
        return values if like is None else mapping_like(like, values)

    if like is TextBatch and orders is None:
        return lambda outputs, plan: TextBatch(zip(keys, items(outputs, plan)))  # noqa: B905
    if like is not None or orders is not None:
        return general
    if (run := _consecutive(node.items)) is None:
        return plain
    first, end = run
    return lambda outputs, plan: dict(zip(keys, outputs[first:end]))  # noqa: B905


def starts_of(plan: Plan, level: int) -> list[int]:
    """Where each sample starts in the batch on `level`, and the total."""
    if level == DENSE:
        return list(range(plan.slots + 1))
    return [0, *itertools.accumulate(plan.counts(level))]


def _shifts(node: nodes.ShiftsNode, context: Context) -> Assemble:
    levels, shape, dtype = node.levels, node.shape, getattr(torch, node.dtype)

    def shifts(outputs: list[Tensor], plan: Plan) -> Tensor:
        out = torch.zeros(plan.slots, *shape, dtype=dtype, device=HOST)
        for lane, level in enumerate(levels if out.numel() else ()):
            out.view(len(out), -1)[:, lane] = out.new_tensor(starts_of(plan, level)[:-1])
        return out

    return shifts
