"""`Resize` and `RandomResizedCrop` -> the step of kernels/resize.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import cuda
from ...kernels.cpu import HOST
from ...kernels.draws import gate
from ...kernels.resize import FRACTION_BITS, Mode, Resize
from ...schema.forms import restored
from .boxes import boxes, sides_of
from .known import UnsupportedError, Words, name_of

_PILLOW_MODES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class Originals(NamedTuple):
    """Images that differ in size."""

    pixels: Tensor  # uint8: each as `[channels, height, width]`, end to end
    starts: Tensor  # int64 [images], where the sizes are
    sizes: Tensor  # int64 [images, 2]

    def rows(self, step: Any) -> Tensor:
        """What `Resize` needs to know of each."""
        sizes = self.sizes.double()
        root = (sizes.prod(1).sqrt() * 2**FRACTION_BITS).round()
        rest = torch.stack([*_middle(step, *sizes.unbind(1)), root], 1).long()
        return torch.cat([self.starts[:, None], self.sizes, rest], 1)


class OriginalImages:
    """The same on the host, each in the form in which it was packed."""

    def __init__(self, originals: Originals, channels: tuple[int, ...], form: str) -> None:
        self._originals = Originals(*(each.cpu() for each in originals))
        self._channels, self._form = channels, form

    def __getitem__(self, row: int) -> Any:
        pixels, starts, sizes = self._originals
        shape = *self._channels, *sizes[row].tolist()
        image = pixels.narrow(0, int(starts[row]), math.prod(shape)).view(shape)
        image = image.permute(1, 2, 0) if self._form == "array" and self._channels else image
        return restored(image.clone(memory_format=torch.contiguous_format), self._form)


def mode_of(step: Any, *allowed: str) -> str:
    mode = getattr(step.interpolation, "value", step.interpolation)
    if (mode := _PILLOW_MODES.get(mode, mode)) not in allowed:
        raise UnsupportedError(f"its interpolation is {mode}")
    return mode


def resize_of(
    step: Any,
    shape: Sequence[int],
    form: str,
    word: int,
    device: torch.device,
    originals: Originals | None,
) -> Resize:
    channels, height, width = shape
    mode = mode_of(step, "nearest", "nearest-exact", "bilinear", "bicubic")
    if form == "Mask" and mode == "nearest-exact":  # on which releases of torchvision differ
        raise UnsupportedError("it is given a Mask, and its interpolation is nearest-exact")
    mode = "nearest" if form == "Mask" else mode + "-exact" * ((form, mode) == ("PIL", "nearest"))
    found, sizes = 0.0, torch.tensor([[height, width]], device=HOST)
    if name_of(step) == "Resize":
        size = step(torch.zeros(1, height, width, dtype=torch.uint8, device=HOST)).shape[1:]
    elif originals is None:
        size, (drawn, found) = (
            step.size,
            boxes(height * width, step.scale, step.ratio, 1, shape[:0:-1]),
        )
        sizes = torch.cat([drawn.flip(1), torch.stack(_middle(step, *sizes.double().unbind(1)), 1)])
    else:  # a factor of 2**8 or more fits no image either
        size, factors = step.size, sides_of(1, step.scale, step.ratio).flip(1).clamp(max=2**8)
        sizes = (factors * 2**FRACTION_BITS).round()
    if min(size) < 1 or channels * math.prod(size) >= 2**30:
        raise UnsupportedError("it leaves no pixel, or too many")
    return Resize(
        channels,
        (height, width),
        (int(size[0]), int(size[1])),
        int(Mode[mode.upper().replace("-", "_")]),
        form == "PIL" or bool(step.antialias),
        word,
        gate(word + Words.GATE, found),
        cuda.uploaded(sizes.int(), device),
        originals and originals.pixels,
    )


def _middle(step: Any, height: Tensor, width: Tensor) -> list[Tensor]:
    """The box if no try fits: the largest at the nearest ratio that is allowed."""
    tall, wide = (width / min(step.ratio)).round(), (height * max(step.ratio)).round()
    return [height.minimum(tall).clamp(min=1), width.minimum(wide).clamp(min=1)]
