"""Images that differ in size, as the flat store that `RandomResizedCrop` reads them from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import memory
from ..base.arguments import is_array, running_sum
from ..kernels import cpu
from ..kernels.cpu import HOST
from ..kernels.table import Column
from ..schema.builder import Builder
from ..schema.nodes import Node, OriginalsNode
from ..stages.transforms.columns import is_image, reads_originals
from ..stages.transforms.forms import Form
from .tensors import from_array


def are_originals(values: Sequence[Any], form: Form, steps: list[Any]) -> bool:
    """Whether these are uint8 images that the kernels can take to one size by these steps."""
    if form not in ("tensor", "array", "PIL", "Image", "Mask"):
        return False
    kinds = {(str(value.dtype).removeprefix("torch."), tuple(value.shape)) for value in values}
    shapes = [_channels_first(shape, form) for _, shape in kinds]
    if {dtype for dtype, _ in kinds} != {"uint8"} or len({shape[:-2] for shape in shapes}) > 1:
        return False
    if len(shapes[0]) not in (2, 3) or not all(is_image(s, torch.uint8, form) for s in shapes):
        return False
    return reads_originals(shapes[0][:-2], form, steps)


def add_originals(builder: Builder, name: str, values: Sequence[Any], form: Form) -> Node:
    images = [from_array(name, value) if is_array(value) else value for value in values]
    if form == "array" and images[0].dim() == 3:
        images = [image.permute(2, 0, 1) for image in images]
    builder.found_on(name, images[0].device)
    sizes = torch.tensor([image.shape[-2:] for image in images], device=HOST)
    offsets = running_sum([image.numel() for image in images])
    with memory.room(HOST, count := int(offsets[-1])):
        pixels = cpu.prefer_huge_pages(torch.empty(count, dtype=torch.uint8, device=HOST))
    for place, image in zip(pixels.split(offsets.diff().tolist()), images, strict=True):
        place.view(image.shape).copy_(image.as_subclass(Tensor))
    flat = builder.column(Column(name, pixels, builder.level(offsets)))
    sides = builder.column(Column(f"The sizes of {name}", sizes))
    return OriginalsNode(flat, sides, tuple(images[0].shape[:-2]), form)


def _channels_first(shape: tuple[int, ...], form: Form) -> tuple[int, ...]:
    return (*shape[2:], *shape[:2]) if form == "array" else shape
