"""What a padded batch is made of, and the way back from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import reference
from ..schema.batches import FlatSequences, Sequences
from ..schema.graph_support import is_graph
from ..schema.nodes import Role, roles_of
from ..schema.recipe import Assemble, Context, Node, compile_node, list_like, mapping_like
from .layout import Layout, Room


class Padded(NamedTuple):
    """A padded batch that is not itself a graph."""

    data: Any  # the usual batch, with one row for each slot
    mask: Tensor  # bool [slots]: which rows are samples


class Padding(NamedTuple):
    """All that a padded batch is assembled by."""

    layout: Layout
    context: Context
    origin: Any
    capacities: dict[Room, int]
    shapes: list[tuple[int, ...]]

    def assembler(self, tree: Node) -> Assemble:
        """Return the function from a padded table's outputs to its batch."""
        data, mask = compile_node(self.node(tree), self.context), self.layout.mask
        if mask is None:
            return data
        return lambda outputs, plan: Padded(data(outputs, plan), outputs[mask])

    def node(self, node: Node) -> Node:
        """The node of a value with its padding."""
        kind = node.get("kind")
        if kind == "index":  # its sizes and order would be those of the first batch for ever
            return self.node(node["value"])
        if kind == "objects":
            return {"kind": "call", "function": padded_objects(node, self.context)}
        if kind == "graph":
            from ..graphs.padded import assembler

            return {"kind": "call", "function": assembler(node, self)}
        lists = {
            name: list(map(self.node, node[name]))
            for name, role in roles_of(node).items()
            if role is Role.NODES
        }
        return {**node, **lists, "orders": None}


def padded_objects(node: Node, context: Context) -> Assemble:
    """Padding is an empty string among strings, and None among other objects."""
    real, values = compile_node(node, context), context.objects[node["values"]]
    first = values[0] if len(values) else None
    blank = first[:0] if isinstance(first, str | bytes) else None

    def objects(outputs: list[Tensor], plan: Any) -> Any:
        items = real(outputs, plan)
        return items + type(items)([blank] * (plan.slots - len(items)))

    return objects


def unpad(batch: Any) -> Any:
    """Return the batch of the same samples without padding, in new tensors. It waits for the GPU.

    The batch may have been cloned, moved or refilled.

    >>> batch = next(iter(fastbatch.Loader(torch.tensor([5, 6]), 3, pad=True)))
    >>> batch
    Padded(data=tensor([5, 6, 0]), mask=tensor([ True,  True, False]))
    >>> fastbatch.unpad(batch)
    tensor([5, 6])
    """
    if isinstance(batch, Padded):
        if not (batch.mask.long().diff() > 0).any():
            return _cut(batch.data, int(batch.mask.sum()))
        raise IndexError("This batch has a gap: one of its indices was out of range.")
    if is_graph(batch):
        from ..graphs.padded import unpad

        return unpad(batch)
    raise TypeError(f"unpad takes a batch of a Loader with pad=True, not a {type(batch).__name__}.")


def _cut(value: Any, count: int) -> Any:
    if isinstance(value, Tensor):
        return reference.first_rows(value, 0, count)
    if is_graph(value):
        return unpad(value)
    if isinstance(value, Sequences):
        longest = int(value.lengths.max())
        return Sequences(
            reference.first_rows(value.padded[:count], 1, longest), _cut(value.lengths, count)
        )
    if isinstance(value, FlatSequences):
        return FlatSequences(
            _cut(value.values, int(value.cu_seqlens[count])), _cut(value.cu_seqlens, count + 1)
        )
    if isinstance(value, Mapping):
        items = {key: _cut(item, count) for key, item in value.items()}
        return mapping_like(value if hasattr(value, "update") else type(value), items)
    if value and isinstance(value[0], str | bytes):
        return value[:count]
    parts = [_cut(item, count) for item in value]
    if isinstance(value, list):
        return list_like(value, parts)
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
