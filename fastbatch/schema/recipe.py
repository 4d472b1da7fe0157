"""The recipe: how a batch's containers are rebuilt around the kernel's tensors.

Its tree is plain, JSON-able data. A node is a dict with a `kind`:

- `column`: the kernel's output number `column`.
- `objects`: the samples' items of the list `values`; copied if `mutable`, and a tuple if `tuple`.
- `list`: a list of `items`, or the namedtuple or the subclass of list `type` of them.
- `dict`: `items` under `keys`, in a mapping like `like`; `orders` has each sample's key order.
- `counts`, `starts`: the samples' rows on `level`, as a list; their running sum, as a tensor.
- `shifts`: the samples' starts on `levels`, as a tensor `[B, *shape]` of `dtype`.
- `sequences`: the two `items` of a `Ragged`, which may be `flat`.
- `none`: None.
- `graph`: a PyG `Batch`; see pyg/batch.py.
- `index`, `sparse`, `sparse starts`: PyG's special tensors; see pyg/special.py.
- `call`: what `function` gives. Padding makes these; no store's recipe has one.

`values`, `type`, `like`, `orders` and `keys` are positions in the recipe's `objects`.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Table
from .batches import FlatSequences, Sequences
from .objects import copy_mapping, snapshot

Node = dict[str, Any]
# Takes the kernel's outputs and the plan, which may be None unless the store needs one.
Assemble = Callable[[list[Tensor], Any], Any]


class Recipe(NamedTuple):
    tree: Node
    objects: list[Any]  # what JSON cannot hold: classes, and lists with an item for each sample
    object_names: list[str]  # the fields that are Python objects
    per_sample: bool  # whether assembling needs the batch's indices on the host
    shares_objects: bool  # whether batches hold the user's own mutable objects, as PyG's do
    limits: list[dict[str, Any]]  # see overflow.py


class Packed(NamedTuple):
    """A store's contents, without its kernels."""

    table: Table
    recipe: Recipe

    @property
    def planned(self) -> bool:
        """Whether a batch needs a plan: to size its tensors, or to pick its Python objects."""
        return self.recipe.per_sample or self.table.levels > 0


class Context(NamedTuple):
    objects: list[Any]
    device: torch.device


def assembler(recipe: Recipe, device: torch.device) -> Assemble:
    """Turn a recipe into closures, once, so that a batch pays for no interpretation."""
    return compile_node(recipe.tree, Context(recipe.objects, device))


def compile_node(node: Node, context: Context) -> Assemble:
    return _COMPILERS[node["kind"]](node, context)


def _column(node: Node, context: Context) -> Assemble:
    position = node["column"]
    return lambda outputs, plan: outputs[position]


def _objects(node: Node, context: Context) -> Assemble:
    values, container = context.objects[node["values"]], tuple if node["tuple"] else list
    if node["mutable"]:
        return lambda outputs, plan: container(map(snapshot, plan.take(values)))
    if node["tuple"]:
        return lambda outputs, plan: tuple(plan.take(values))
    return lambda outputs, plan: plan.take(values)


def _consecutive(nodes: list[Node]) -> tuple[int, int] | None:
    """The first and the end, if the nodes are just columns that follow one another."""
    columns = [node.get("column", -1) for node in nodes]
    first = max([0, *columns[:1]])
    end = first + len(nodes)
    return (first, end) if columns and columns == list(range(first, end)) else None


def _items(nodes: list[Node], context: Context) -> Assemble:
    """Return a function that gives the nodes' values as a new list."""
    if (run := _consecutive(nodes)) is not None:
        first, end = run
        return lambda outputs, plan: outputs[first:end]  # torch.compile cannot trace an itemgetter
    items = [compile_node(node, context) for node in nodes]
    return lambda outputs, plan: [item(outputs, plan) for item in items]


def _list(node: Node, context: Context) -> Assemble:
    items = _items(node["items"], context)
    if node.get("type") is None:
        return items
    make = context.objects[node["type"]]
    if isinstance(make, list) or issubclass(make, list):
        return lambda outputs, plan: list_like(make, items(outputs, plan))
    return lambda outputs, plan: make(*items(outputs, plan))


def list_like(like: Any, items: list[Any]) -> list[Any]:
    """Put `items` in a copy of `like`, which is of a subclass of list, or in one of that class."""
    made = list.__new__(like) if isinstance(like, type) else copy.copy(like)
    list.__setitem__(made, slice(None), items)
    return made


def _sequences(node: Node, context: Context) -> Assemble:
    first, second = (item["column"] for item in node["items"])

    def flat(outputs: list[Tensor], plan: Any) -> FlatSequences:
        if outputs[first].shape[0] >= 2**31:
            raise ValueError("This batch has too many rows for int32 cu_seqlens. Make it smaller.")
        return FlatSequences(outputs[first], outputs[second])

    return (
        flat if node["flat"] else lambda outputs, plan: Sequences(outputs[first], outputs[second])
    )


def _dict(node: Node, context: Context) -> Assemble:
    keys, items = context.objects[node["keys"]], _items(node["items"], context)
    like, orders = (
        None if node[k] is None else context.objects[node[k]] for k in ("like", "orders")
    )

    def plain(outputs: list[Tensor], plan: Any) -> dict[Any, Any]:
        return dict(zip(keys, items(outputs, plan)))  # noqa: B905 (a keyword doubles its cost)

    def general(outputs: list[Tensor], plan: Any) -> Mapping[Any, Any]:
        values = plain(outputs, plan)
        if orders is not None and (samples := plan.samples()):
            values = {key: values[key] for key in orders[samples[0]]}
        return values if like is None else mapping_like(like, values)

    if like is not None or orders is not None:
        return general
    if (run := _consecutive(node["items"])) is None:
        return plain
    first, end = run
    return lambda outputs, plan: dict(zip(keys, outputs[first:end]))  # noqa: B905


def mapping_like(like: Any, values: dict[Any, Any]) -> Mapping[Any, Any]:
    """Put `values` in a copy of the mutable mapping `like`, or in a new one of that class."""
    if not isinstance(like, MutableMapping):
        return like(values)
    mapping = copy_mapping(like)
    mapping.update(values)
    return mapping


def _counts(node: Node, context: Context) -> Assemble:
    level = node["level"]
    return lambda outputs, plan: plan.counts(level)


def starts_of(plan: Any, level: int) -> list[int]:
    """Where each sample starts in the batch on `level`, and the total."""
    if level == DENSE:
        return list(range(plan.slots + 1))
    return [0, *itertools.accumulate(plan.counts(level))]


def _starts(node: Node, context: Context) -> Assemble:
    level = node["level"]
    return lambda outputs, plan: torch.tensor(starts_of(plan, level), device=HOST)


def _shifts(node: Node, context: Context) -> Assemble:
    levels, shape, dtype = node["levels"], node["shape"], getattr(torch, node["dtype"])

    def shifts(outputs: list[Tensor], plan: Any) -> Tensor:
        out = torch.zeros(plan.slots, *shape, dtype=dtype, device=HOST)
        for lane, level in enumerate(levels if out.numel() else ()):
            out.view(len(out), -1)[:, lane] = out.new_tensor(starts_of(plan, level)[:-1])
        return out

    return shifts


def _pyg(node: Node, context: Context) -> Assemble:
    from ..graphs import batch, special

    return {"graph": batch.assembler, **special.ASSEMBLERS}[node["kind"]](node, context)


_COMPILERS: dict[str, Callable[[Node, Context], Assemble]] = {
    "column": _column,
    "objects": _objects,
    "list": _list,
    "dict": _dict,
    "sequences": _sequences,
    "call": lambda node, context: node["function"],
    "counts": _counts,
    "starts": _starts,
    "shifts": _shifts,
    "none": lambda node, context: lambda outputs, plan: None,
    **dict.fromkeys(("graph", "index", "sparse", "sparse starts"), _pyg),
}
