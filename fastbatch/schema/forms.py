"""What a sample was, though it is stored as a row of a tensor, and the way back to that.

A form is text, so that a file can hold it.

- "tensor", or no text, is a plain tensor, and "0-dim" one that a graph's batch gives as `[1]`.
- "array" and "scalar" are NumPy's, and "number" is Python's.
- "PIL" is stored as uint8 `[C, H, W]`.
- A class of `tv_tensors` is its name, followed by its attributes as JSON if it has any.
- `LOST` is one of those that cannot be made again. An "object" is anything else.
- A `ListNode` may have been a "list" or a "tuple".
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import is_array
from .nodes import ColumnNode, ListNode, Node

LOST = "lost"
PICTURES = "PIL", "Image", "Video"
_TV_TENSORS = "Image", "Video", "Mask", "BoundingBoxes", "KeyPoints"
_MODES = "L", "LA", "RGB", "RGBA"  # those that a number of channels tells apart


def is_pillow(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def is_tv_tensor(value: object) -> bool:
    vision = sys.modules.get("torchvision.tv_tensors")
    return vision is not None and isinstance(value, vision.TVTensor)


def form_of(value: Any) -> str:
    if type(value) is Tensor:
        return "tensor"
    if is_array(value) and value.dtype.kind in "biufc":
        return "array"
    if is_pillow(value):
        return "PIL" if value.mode in _MODES else "object"
    if is_tv_tensor(value):
        name, own = type(value).__name__, vars(value)
        if name not in _TV_TENSORS or not type(value).__module__.startswith("torchvision."):
            return LOST
        try:
            return f"{name} {json.dumps(own, default=lambda enum: enum.value)}" if own else name
        except (AttributeError, TypeError):
            return LOST
    if isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):
        return "object" if isinstance(value, str | bytes) else "scalar"
    return "number" if type(value) in (bool, int, float) else "object"


def is_tv_form(form: str) -> bool:
    return form == LOST or form.partition(" ")[0] in _TV_TENSORS


def common(forms: Sequence[str]) -> str:
    """The form of samples that have these. No text is also what older files have."""
    found = set(forms) - {""}
    if len(found) > 1:
        return LOST if any(map(is_tv_form, found)) else ""
    return found.pop() if found else ""


def with_form(node: Node, form: str) -> Node:
    if not isinstance(node, ColumnNode):
        return node
    return dataclasses.replace(node, form="" if form in ("tensor", "object") else form)


def noted(node: Node, values: Sequence[object]) -> Node:
    """Return the node of these values, with their form."""
    if isinstance(node, ListNode) and not isinstance(values[0], tuple):
        return dataclasses.replace(node, form="list")
    if not isinstance(node, ColumnNode):
        return node
    kinds = list(dict(zip(map(type, values), values, strict=True)).values())
    return with_form(node, common([*map(form_of, values if is_tv_tensor(kinds[0]) else kinds)]))


def restored(row: Tensor, form: str) -> Any:
    """The sample that a row stands for. A tensor stays on its device."""
    if form == "PIL":
        return pillow_images(row.cpu()[None])[0]
    if form in ("array", "scalar"):
        return row.cpu().numpy() if form == "array" else row.cpu().numpy()[()]
    if form == "number":
        return row.item()
    name, _, attributes = form.partition(" ")
    if name not in _TV_TENSORS:
        return row
    vision = importlib.import_module("torchvision.tv_tensors")
    made, own = row.as_subclass(getattr(vision, name)), json.loads(attributes or "{}")
    for key, value in own.items():
        vars(made)[key] = tuple(value) if isinstance(value, list) else value
    if name == "BoundingBoxes":
        vars(made)["format"] = vision.BoundingBoxFormat(own["format"])
    return made


def pillow_images(batch: Tensor) -> list[Any]:
    """Of the rows of a batch on the host. Cropping one tall image is faster than decoding each."""
    make = importlib.import_module("PIL.Image")
    batch = batch.view(len(batch), -1, *batch.shape[-2:])
    count, channels, height, width = batch.shape
    mode = ("L", "LA", "RGB", "RGBA")[channels - 1]
    layout = mode if channels == 1 else f"{mode};L"  # each line has one channel after the other
    lines = batch.transpose(1, 2).numpy().tobytes()
    tall = make.frombytes(mode, (width, count * height), lines, "raw", layout)
    return [tall.crop((0, i * height, width, (i + 1) * height)) for i in range(count)]


def pixels_of(image: Any) -> Tensor:
    """The reverse of `restored`, for the form "PIL"."""
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    return pixels.view(image.height, image.width, -1).permute(2, 0, 1)
