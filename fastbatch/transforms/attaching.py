"""Gives transforms to the values of a packed dataset, and takes them off again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from ..kernels.table import DENSE
from ..kernels.words import values_of
from ..schema import nodes
from ..schema.nodes import ColumnNode, DictNode, ListNode, Node, TransformNode
from ..schema.recipe import Packed
from . import forms, known

Transform: TypeAlias = "Callable[[Any], Any] | Mapping[Any, Transform | None]"


def check(transform: object, name: str = "transform") -> None:
    if isinstance(transform, Mapping):
        for key, each in transform.items():
            check(each, f"{name}[{key!r}]")
    elif isinstance(transform, type):
        raise TypeError(
            f"{name} is the class {transform.__name__}. Pass {transform.__name__}(...)."
        )
    elif transform is not None and not callable(transform):
        way_out = " Put them in a Compose." if isinstance(transform, list | tuple) else ""
        raise TypeError(
            f"{name} must be callable, or a dict of transforms by key, not "
            f"{type(transform).__name__}.{way_out}"
        )


def by_key(name: str, transform: Transform | None, keys: list[Any] | None) -> Mapping[Any, Any]:
    """The transforms of a mapping with these keys; or if they are None, raise if there are such."""
    if transform is None or (keys is None and not isinstance(transform, Mapping)):
        return {}
    if keys is None:
        raise TypeError(f"transform is a dict, but a sample of {name} is none. Pass one transform.")
    if not isinstance(transform, Mapping):
        raise TypeError(
            f"A sample of {name} is a dict, so say which of its values to transform, as in "
            f"transform={{{keys[0]!r}: t}}."
        )
    if missing := [key for key in transform if key not in keys]:
        raise ValueError(f"transform has the key {missing[0]!r}, but {name} has only {keys}.")
    return transform


def node_of(
    name: str, value: Node, steps: list[Any], form: str, keep: Callable[[object], int]
) -> TransformNode:
    """`value` with these steps. `keep` stores them beside the recipe."""
    return TransformNode(value, keep(known.snapshot(steps)), name, form, known.summary(steps))


def attached(packed: Packed, transform: Transform | None, name: str = "data") -> Packed:
    """Return the same with `transform`, after any that it has."""
    objects, stores = list(packed.recipe.objects), list(packed.recipe.stores)

    def keep(value: object) -> int:
        objects.append(value)
        return len(objects) - 1

    def attach(node: Node, transform: Transform | None, name: str) -> Node:
        if transform is None:
            return node
        if isinstance(node, nodes.StoreNode):
            stores[node.store] = attached(stores[node.store], transform, name)
            return node
        if isinstance(node, ListNode) and node.items:
            first = attach(node.items[0], transform, f"{name}[0]")
            return dataclasses.replace(node, items=(first, *node.items[1:]))
        if isinstance(node, DictNode):
            children = node.children(objects)
            each = by_key(name, transform, list(children))
            items = (attach(child, each.get(k), f"{name}[{k!r}]") for k, child in children.items())
            return dataclasses.replace(node, items=tuple(items))
        by_key(name, transform, None)
        steps, form = known.steps_of(transform), "object"
        if isinstance(node, TransformNode):
            steps = [*objects[node.steps], *known.snapshot(steps)]
            return dataclasses.replace(node, steps=keep(steps), summary=known.summary(steps))
        if isinstance(node, ColumnNode):
            column = packed.table.columns[node.column]
            if column.level != DENSE:
                raise TypeError(
                    f"{name} is padded or sparse, and takes no transform. Use batch_transform=."
                )
            form = (
                "tensor"
                if column.convert
                else forms.expected(name, values_of(column, column.data[:1]), steps)
            )
        elif not isinstance(node, nodes.GraphNode | nodes.DenseNode | nodes.ObjectsNode):
            kind = "Ragged" if isinstance(node, nodes.SequencesNode) else "Graphs"
            raise TypeError(f"{name} is {kind}, which takes no transform. Use batch_transform=.")
        return node_of(name, node, steps, form, keep) if steps else node

    tree = attach(packed.recipe.tree, transform, name)
    return packed._replace(
        recipe=packed.recipe._replace(tree=tree, objects=objects, stores=tuple(stores))
    )


def in_format(packed: Packed, memory_format: torch.memory_format | None) -> Packed:
    """Return the same with all images, which are `[B, C, H, W]`, in this memory format."""
    if memory_format is None:
        return packed
    if memory_format not in (torch.channels_last, torch.contiguous_format):
        raise ValueError(
            f"memory_format is torch.channels_last or torch.contiguous_format, not "
            f"{memory_format!r}."
        )
    objects: list[Any] = [*packed.recipe.objects, []]
    last = memory_format == torch.channels_last

    def change(node: Node) -> Node:
        if isinstance(node, ListNode | DictNode):
            return dataclasses.replace(node, items=tuple([*map(change, node.items)]))
        if isinstance(node, ColumnNode) and last:
            column = packed.table.columns[node.column]
            if column.level == DENSE and column.data.dim() == 4:
                node = TransformNode(node, len(objects) - 1, column.name, "tensor", "")
        return (
            dataclasses.replace(node, channels_last=last)
            if isinstance(node, TransformNode)
            else node
        )

    stores = tuple([in_format(store, memory_format) for store in packed.recipe.stores])
    return packed._replace(
        recipe=packed.recipe._replace(
            tree=change(packed.recipe.tree), objects=objects, stores=stores
        )
    )
