"""Gives transforms to the values of a packed dataset, and takes them off again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from ...kernels.table import DENSE
from ...kernels.words import values_of
from ...schema import nodes
from ...schema.forms import LOST, is_tv_form, restored
from ...schema.nodes import ColumnNode, DictNode, ListNode, Node, TransformNode
from ...schema.recipe import Packed
from . import forms, geometry, known
from .samples import Pending, pending

Transform: TypeAlias = "Callable[[Any], Any] | Mapping[Any, Transform | None]"


def check(transform: object, name: str = "transform") -> None:
    if isinstance(transform, Mapping):
        for key, each in transform.items():
            check(each, f"{name}[{key!r}]")
        geometry.require_one_draw(transform)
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


def forms_below(node: Node, packed: Packed) -> list[str]:
    """Of all values that a node holds."""
    found = []
    for each in nodes.walk(node):
        if isinstance(each, nodes.StoreNode):
            store = packed.recipe.stores[each.store]
            found += forms_below(store.recipe.tree, store)
        elif isinstance(each, ColumnNode):
            column = packed.table.columns[each.column]
            found += geometry.with_pixels(each.form, len(column.shape) - 1)
        elif isinstance(each, nodes.OriginalsNode):
            found += geometry.with_pixels(each.form, 2)
        elif isinstance(each, TransformNode):
            found.append("Mask" if each.form == forms.WHOLE else each.form)
        if isinstance(each, TransformNode) and (sample := _first_of(each, packed)) is not None:
            found += geometry.forms_in(sample)
    return found


def _first_of(node: TransformNode, packed: Packed) -> Pending | None:
    """Its first sample, if only the steps' result can show whether that is a mask."""
    value, objects = node.value, packed.recipe.objects
    if not packed.table.size or not geometry.may_make_targets(steps := objects[node.steps]):
        return None
    if isinstance(value, ColumnNode):
        column = packed.table.columns[value.column]
        row = values_of(column, column.data[:1])[0].cpu()
        return pending(restored(row, node.form), node.form, steps)
    if isinstance(value, nodes.ObjectsNode):
        return Pending(objects[value.values][0], node.form, steps)
    return None


def _takes_whole(name: str, node: Node, transform: Transform, packed: Packed) -> bool:
    """Whether the transform gets the whole of a list or a dict, as it would without a store."""
    if not isinstance(node, ListNode | DictNode) or not node.items:
        return False
    inside = [forms_below(item, packed) for item in node.items]
    if isinstance(node, DictNode):
        keys = packed.recipe.objects[node.keys]
        geometry.require_targets_moved(name, transform, dict(zip(keys, inside, strict=True)))
    if not geometry.takes_whole(transform, inside, isinstance(node, DictNode)):
        return False
    if any(LOST in each for each in inside):
        raise forms.lost(name)
    plain = ListNode, DictNode, nodes.ObjectsNode, nodes.NoneNode
    for each in nodes.walk(node):
        if isinstance(each, TransformNode):
            fits = not each.summary or not geometry.has_targets(forms_below(each, packed))
        elif isinstance(each, ColumnNode):
            fits = packed.table.columns[each.column].level == DENSE
        else:
            fits = isinstance(each, plain)
        if not fits:
            raise TypeError(
                f"transform must get each image of {name} together with its mask, boxes or "
                "keypoints, but this store has parts that are padded, transformed or subsets of "
                "others. Pass transform= with the samples, and not with their store."
            )
    return True


def _is_list_of_atoms(node: Node) -> bool:
    """Such as token ids, which are one value to a transform."""
    if not isinstance(node, ListNode) or node.form != "list" or not node.items:
        return False
    first = node.items[0]
    return isinstance(first, nodes.ObjectsNode) or getattr(first, "form", "") == "number"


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
        if (whole := _takes_whole(name, node, transform, packed)) or _is_list_of_atoms(node):
            by_key(name, transform, None)
            steps, form = known.steps_of(transform), forms.WHOLE if whole else "object"
            return node_of(name, node, steps, form, keep) if steps else node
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
        if isinstance(node, TransformNode) and not node.summary:  # it only has a memory format
            inner = attach(node.value, transform, name)
            last = node.channels_last
            return dataclasses.replace(inner, channels_last=last) if steps else node  # type: ignore[call-arg]
        if isinstance(node, TransformNode):
            steps = [*objects[node.steps], *known.snapshot(steps)]
            return dataclasses.replace(node, steps=keep(steps), summary=known.summary(steps))
        if isinstance(node, ColumnNode):
            column = packed.table.columns[node.column]
            if column.level != DENSE:
                raise TypeError(
                    f"{name} is padded or sparse, and takes no transform. Use batch_transform=."
                )
            form = "tensor"
            if not column.convert or is_tv_form(node.form):
                form = forms.of_store(name, node.form, values_of(column, column.data[:1]), steps)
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
        if isinstance(node, TransformNode):
            return dataclasses.replace(node, channels_last=last)
        for at in nodes.referred(node, nodes.Role.COLUMN) if last else ():
            column = packed.table.columns[at]
            if isinstance(node, nodes.GraphNode | nodes.GraphDictNode) and len(column.shape) == 4:
                raise ValueError(
                    f"memory_format cannot lay out {column.name}, which is a field of graphs. "
                    "Leave it out, and convert that field in batch_transform=."
                )
        return node

    stores = tuple([in_format(store, memory_format) for store in packed.recipe.stores])
    return packed._replace(
        recipe=packed.recipe._replace(
            tree=change(packed.recipe.tree), objects=objects, stores=stores
        )
    )
