"""Reads torchvision's datasets that are one array of pixels, without making an image of each."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from ..base.arguments import is_array
from ..kernels.cpu import HOST
from ..schema.builder import Builder, Options
from ..schema.nodes import Node
from ..sources import own_transforms
from ..sources.datasets import add_tensor
from ..sources.pending import steps_of_value
from ..sources.reading import Leaf, leaves
from ..sources.source import Input, Source
from ..sources.tensors import from_array
from ..stages.transforms import known

# By whose `__getitem__` it is: the attribute with the labels, and the dimensions in C, H, W order.
_LAYOUTS = {
    "torchvision.datasets.mnist.MNIST": ("targets", None),
    "torchvision.datasets.cifar.CIFAR10": ("targets", (0, 3, 1, 2)),
    "torchvision.datasets.svhn.SVHN": ("labels", (0, 1, 2, 3)),
}
# These keep their images in memory too, and are read one by one.
_IN_MEMORY = {
    *_LAYOUTS,
    *(
        f"torchvision.datasets.{name}"
        for name in ("mnist.QMNIST", "semeion.SEMEION", "stl10.STL10", "usps.USPS")
    ),
}


def is_in_memory(dataset: object) -> bool:
    """Whether it is one of torchvision's, whose samples follow from its attributes."""
    return _reader_of(dataset) in _IN_MEMORY


def _reader_of(dataset: object) -> str | None:
    """The class whose `__getitem__` reads it."""
    reader = getattr(type(dataset), "__getitem__", None)
    name = f"{getattr(reader, '__module__', '')}.{getattr(reader, '__qualname__', '')}"
    return None if hasattr(type(dataset), "__getitems__") else name.removesuffix(".__getitem__")


class Arrays(NamedTuple):
    images: Tensor  # uint8 [N, C, H, W]
    labels: Tensor
    rows: Tensor | None  # those that are wanted
    steps: list[Any]  # of the dataset's own transform


def _add(builder: Builder, given: Input) -> Node | None:
    name = given.name
    given.expect(builder)
    if (arrays := _arrays_of(name, given.data, given.rows, builder.options)) is None:
        return None
    steps = [*arrays.steps, *steps_of_value(f"{name}[0]", given.transform)]
    images = add_tensor(builder, f"{name}[0]", arrays.images, arrays.rows, steps, "PIL", False)
    labels = builder.borrowed(f"{name}[1]", arrays.labels, arrays.rows, False)
    return builder.sequence([images, labels])


SOURCE = Source(lambda data: isinstance(data, ConcatDataset) or _reader_of(data) in _LAYOUTS, _add)


def _arrays_of(name: str, dataset: Any, rows: Tensor | None, options: Options) -> Arrays | None:
    """Return these samples, or all, unless they have to be read one by one."""
    parts = []
    for leaf in leaves(name, Leaf(dataset, rows, None)):
        part = _arrays(name, leaf, options)
        if part is None:
            return None
        parts.append((part, leaf.places))
    first = parts[0][0]
    if len(parts) == 1:
        places = parts[0][1]
        return first if places is None or bool((places.diff() == 1).all()) else None
    if any(
        p.images.shape[1:] != first.images.shape[1:] or not known.are_same(p.steps, first.steps)
        for p, _ in parts
    ):
        return None
    count = len(dataset if rows is None else rows)
    images = first.images.new_empty(count, *first.images.shape[1:])
    labels = first.labels.new_empty(count)
    for part, places in parts:
        images[places], labels[places] = part.images[part.rows], part.labels[part.rows]
    return Arrays(images, labels, None, first.steps)


def _arrays(name: str, leaf: Leaf, options: Options) -> Arrays | None:
    dataset, layout = leaf.dataset, _LAYOUTS.get(_reader_of(leaf.dataset) or "")
    if layout is None or dataset.target_transform is not None:
        return None
    steps = known.steps_of(dataset.transform)
    if not all(map(known.is_deterministic, steps)) and not own_transforms.is_wanted(
        dataset, options
    ):
        return None
    (attribute, dims), count = layout, len(dataset)
    images, labels = dataset.data, getattr(dataset, attribute)
    if isinstance(labels, list) and set(map(type, labels)) == {int}:
        labels = torch.tensor(labels, device=HOST)
    images, labels = (
        from_array(name, t) if is_array(t) and t.dtype.kind in "iu" else t for t in (images, labels)
    )
    if not (
        type(images) is type(labels) is Tensor
        and (images.dtype, images.dim(), labels.dim()) == (torch.uint8, 3 if dims is None else 4, 1)
        and min(len(images), len(labels)) >= count
        and labels.dtype == torch.int64
    ):
        return None
    images = images[:count, None] if dims is None else images[:count].permute(dims)
    return Arrays(images, labels[:count], leaf.rows, steps) if images.shape[1] in (1, 3) else None
