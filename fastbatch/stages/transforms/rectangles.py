"""torchvision's steps that crop, pad or erase a rectangle, as the collate kernel does them."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from ...kernels.draws import gate
from .boxes import boxes
from .forms import Form
from .fused import Fused, Gates
from .known import UnsupportedError, Words, is_v2

_CLASSES = {"tensor": "torch.Tensor", "PIL": "PIL.Image.Image"}
_CLASSES |= {name: f"torchvision.tv_tensors._{name.lower()}.{name}" for name in ("Image", "Mask")}


def random_crop(fused: Fused, step: Any, form: Form, word: int, gates: Gates) -> None:
    fill, (height, width) = fill_of(form, step) or [0], step.size
    sides = _sides(step.padding or 0)
    if is_v2(step):  # it keeps left, right, top and bottom
        sides = [sides[0], sides[2], sides[1], sides[3]]
    size = fused.size[0] + sides[1] + sides[3], fused.size[1] + sides[0] + sides[2]
    lacking = [max(width - size[1], 0), max(height - size[0], 0)] * 2
    if any(lacking) and not step.pad_if_needed:
        raise ValueError(
            f"it crops {height}x{width} pixels, but the padded image has {size[0]}x{size[1]}. "
            "Crop less, or pass pad_if_needed=True"
        )
    together = [a + b for a, b in zip(sides, lacking, strict=True)]
    for each in [together] if is_v2(step) else [sides, lacking]:
        fused.pad(each, step.padding_mode, fill, gates)
    fused.crop((int(height), int(width)), None, word, gates)


def center_crop(fused: Fused, step: Any, gates: Gates) -> None:
    size = [int(side) for side in step.size]
    tall, wide = (max(side - own, 0) for side, own in zip(size, fused.size, strict=True))
    fused.pad([wide // 2, tall // 2, (wide + 1) // 2, (tall + 1) // 2], "constant", [0], gates)
    corner = [round((own - side) / 2) for side, own in zip(size, fused.size, strict=True)]
    fused.crop(size, corner, 0, gates)


def pad(fused: Fused, step: Any, form: Form, gates: Gates) -> None:
    fused.pad(_sides(step.padding), step.padding_mode, fill_of(form, step) or [0], gates)


def erase(fused: Fused, step: Any, word: int, gates: Gates) -> None:
    height, width = fused.size
    fill = None if step.value is None or isinstance(step.value, str) else _numbers(step.value)
    if len(fused.shape) != 3:
        raise UnsupportedError("a sample is not [C, H, W]")
    found = boxes(height * width, step.scale, step.ratio, 0, (height - 1, width - 1))
    fused.erase(found, fill, word, gates + gate(word + Words.GATE, step.p * found.found))


def fill_of(form: Form, step: Any) -> list[float] | None:
    fill = step.fill
    if isinstance(fill, Mapping):
        wanted = _CLASSES.get(form, _CLASSES["Image"])
        own = (
            v
            for k, v in fill.items()
            if isinstance(k, type) and f"{k.__module__}.{k.__name__}" == wanted
        )
        fill = next(own, fill.get("others", "none"))
    return None if fill is None else _numbers(fill)


def _sides(padding: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = [int(side) for side in _numbers(padding)]
    return sides * (4 // len(sides))


def _numbers(value: Any) -> list[float]:
    if isinstance(value, str):
        raise UnsupportedError("it has no number to fill this kind of image with")
    return [float(each) for each in ([value] if isinstance(value, numbers.Real) else value)]
