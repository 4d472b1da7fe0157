"""The way back from a padded batch."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ...kernels import reference
from ...kernels.table import Kind
from ...schema.batches import FlatSequences, LeftSequences, Sequences
from ...schema.containers import is_record, items_of, list_like, with_items
from ...schema.graph_support import Fields, graph_support, is_graph
from ...schema.origin import Origin
from ...schema.recipe import compile_node
from . import dicts
from .batches import Padded
from .contents import Contents
from .layout import MASKS


def unpad(batch: Any) -> Any:
    """Return the batch of the same samples without padding, in new tensors. It waits for the GPU.

    The batch may have been cloned, moved or refilled.

    >>> batch = next(iter(fastbatch.Loader(torch.tensor([5, 6]), 3, pad=True)))
    >>> batch
    Padded(data=tensor([5, 6, 5]), mask=tensor([ True,  True, False]))
    >>> fastbatch.unpad(batch)
    tensor([5, 6])
    """
    if isinstance(batch, Padded):
        if not (batch.mask.long().diff() > 0).any():
            return _cut(batch.data, int(batch.mask.sum()))
        raise IndexError("This batch has a gap: one of its indices was out of range.")
    if is_graph(batch):
        return graph_support().unpad(batch)
    if (own := dicts.padded(batch)) is not None and own.plan is not None:
        real = unpadded(own, own.plan, own.origin, own.number, own.shapes)
        add_the_users(batch, real)
        return real
    if isinstance(batch, dict) and "graph_mask" in batch:
        raise TypeError(
            "unpad knows a dict's samples by the graph_mask that the loader gave, and this is a "
            "copy of it. Move the batch by its own .to(device), or unpad it first."
        )
    raise TypeError(f"unpad takes a batch of a Loader with pad=True, not a {type(batch).__name__}.")


def _cut(value: Any, count: int) -> Any:
    if isinstance(value, Tensor):
        return reference.first_rows(value, 0, count)
    if is_graph(value) or dicts.padded(value) is not None:
        return unpad(value)
    if isinstance(value, Sequences):
        longest = max(value.lengths[:count].tolist(), default=0)
        first = value.padded.shape[1] - longest if isinstance(value, LeftSequences) else 0
        rows = reference.first_rows(value.padded[:count, first:], 1, longest)
        return type(value)(rows, _cut(value.lengths, count))
    if isinstance(value, FlatSequences):
        return FlatSequences(
            _cut(value.values, int(value.cu_seqlens[count])), _cut(value.cu_seqlens, count + 1)
        )
    if isinstance(value, Mapping) or is_record(value):
        return with_items(value, {key: _cut(item, count) for key, item in items_of(value).items()})
    if value is None:
        return None
    if value and isinstance(value[0], str | bytes):
        return value[:count]
    parts = [_cut(item, count) for item in value]
    if not isinstance(value, tuple):
        return list_like(value, parts)
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def unpadded(
    graph: object, words: Tensor, origin: Origin, number: int, shapes: list[tuple[int, ...]]
) -> Any:
    """The batch of the same samples, with the fields that the recipe knows."""
    node, context = origin.graphs[number], origin.context
    plan, found = origin.plan(words, padded=False), Contents(context.objects)
    outputs: list[Any] = [None] * len(origin.columns)
    totals = plan.totals
    for i, tensor in found.read(node, graph, "The batch for unpad").columns.items():
        kind, level, dim, longest = origin.columns[i]
        padded = slice(dim, dim + 1 + len(longest))
        if tensor.shape[padded] != shapes[i][padded]:
            raise ValueError(
                f"A field that was padded to {list(shapes[i])} is now "
                f"{list(tensor.shape)}, so its padding cannot be told apart. Unpad before you "
                "add or drop rows."
            )
        rows = plan.slots if longest else plan.slots + 1 if kind == Kind.PTR else totals[level]
        for at, own in enumerate(longest, 1):
            tensor = tensor.narrow(at, 0, max(plan.counts(own), default=0))
        outputs[i] = reference.first_rows(tensor, dim, rows)
    return compile_node(node, context)(outputs, plan)


def add_the_users(fields: Fields, real: MutableMapping[str, Any]) -> None:
    """Give `real` the fields that the user has added to a padded batch."""
    masks = [fields[name] for name in MASKS if name in fields]
    for key, value in fields.items():
        if key not in real and key not in MASKS:
            real[key] = _without_padding(key, value, masks)


def _without_padding(key: str, value: Any, masks: list[Tensor]) -> object:
    """A field that the user has added: cut if it has a row for each node, edge or slot."""
    rows = value.shape[:1] if isinstance(value, Tensor) else None
    counts = {int(mask.sum()) for mask in masks if mask.shape == rows}
    if len(counts) > 1:
        raise ValueError(f"{key} may have a row for each node, edge or graph. Cut it by its mask.")
    return reference.first_rows(value, 0, counts.pop()) if counts else value
