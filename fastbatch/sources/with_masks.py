"""Packs samples of an image, its masks and its labels, for the kernels to move together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..schema.builder import Builder
from ..schema.forms import form_of, noted, pixels_of, with_form
from ..schema.nodes import Node
from ..stages.transforms.geometry import picture_and_masks
from ..stages.transforms.known import ends_with_views, is_known, is_v2, name_of
from .originals import add_originals, are_originals

_TO_TENSOR = "ToTensor", "PILToTensor", "ToImage"


def add_whole(
    builder: Builder,
    name: str,
    samples: list[Any],
    steps: list[Any],
    add: Callable[[list[Any]], Node],
) -> Node | None:
    """Return None, having added nothing, unless they can be stored as columns with no loss."""
    if not (is_known(steps[0]) and is_v2(steps[0])) or len({*map(_outline, samples)}) > 1:
        return None
    columns = list(zip(*map(_leaves, samples), strict=True))
    forms = [form_of(column[0]) for column in columns]
    if not (moved := picture_and_masks(forms)) or forms[moved[0]] == "Video":
        return None
    if any(
        form_of(value) != form for own, form in zip(columns, forms, strict=True) for value in own
    ):
        return None
    if "PIL" in forms and shows_pillow(steps):  # which would miss its metadata
        return None
    values = [
        list(map(pixels_of, c) if f == "PIL" else c) for c, f in zip(columns, forms, strict=True)
    ]
    if not all(at in moved or _is_label(own) for at, own in enumerate(values)):
        return None
    if len({tuple([value.shape[-2:] for value in values[at]]) for at in moved}) > 1:
        return None
    is_even = all(_is_even(values[at]) for at in moved)
    shared = steps[:-1] if ends_with_views(steps) else steps  # the views of masks run in Python
    if not (is_even or all(are_originals(values[at], forms[at], shared) for at in moved)):
        return None

    def column(at: int) -> Node:
        if at in moved and not is_even:
            return add_originals(builder, name, values[at], forms[at])
        return with_form(add(values[at]), forms[at])

    return _tree(builder, samples[0], map(column, range(len(values))))


def shows_pillow(steps: list[Any]) -> bool:
    """Whether a step that may read an image's metadata gets it before it becomes a tensor."""
    before = itertools.takewhile(lambda step: name_of(step) not in _TO_TENSOR, steps)
    return not all(map(is_known, before))


def _items(sample: Any) -> list[Any] | None:
    """Of the containers that need no more than their items to be made again."""
    if type(sample) is dict:
        return list(sample.values())
    return list(sample) if type(sample) in (tuple, list) or hasattr(sample, "_fields") else None


def _leaves(sample: Any) -> Iterator[Any]:
    items = _items(sample)
    return iter([sample]) if items is None else itertools.chain(*map(_leaves, items))


def _outline(sample: Any) -> object:
    if (items := _items(sample)) is None:
        return None
    return type(sample), (*sample,) if type(sample) is dict else (), *map(_outline, items)


def _is_even(values: list[Any]) -> bool:
    return len({(value.shape, value.dtype) for value in values}) == 1


def _is_label(values: list[Any]) -> bool:
    if form_of(values[0]) == "tensor":
        return _is_even(values)
    return {*map(type, values)} in ({int}, {float}, {bool}, {str})


def _tree(builder: Builder, sample: Any, columns: Iterator[Node]) -> Node:
    if (items := _items(sample)) is None:
        return next(columns)
    nodes = [_tree(builder, item, columns) for item in items]
    if type(sample) is dict:
        return builder.mapping(dict(zip(sample, nodes, strict=True)))
    return noted(builder.sequence(nodes, sample), [sample])
