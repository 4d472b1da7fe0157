"""A box of each image, resized: its definition, and the same in plain torch.

Rows are resampled before columns. Of uint8, the result is rounded, and a half goes up. Bicubic rows
overshoot, so those are clamped and rounded too, as in Pillow. Bilinear rows are not, which keeps
the result within one level of torchvision's, whether that rounds them or not.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .draws import below, passes, word

TRIES = 10
FRACTION_BITS = 20  # of the square roots that size the box of an original
ORIGINAL = 6  # the int64 that describe one: see `Resize`


class Mode(enum.IntEnum):
    """The kernels use the same numbers. From `BILINEAR` on, they are the filter's reach plus 1."""

    NEAREST = 0
    NEAREST_EXACT = 1
    BILINEAR = 2
    BICUBIC = 3


class Resize(NamedTuple):
    """Of `[B, channels, *given]`; or if there are `pixels`, of originals that differ in size.

    With `w` its words, a box lies at `below(w[1:3])`. If no size is found for it, it is the middle.

    - `sizes` are heights and widths. `w[0]` picks one, unless `found` fails, which takes the last.
    - For originals they are factors of the root of the area, which `w[3:13]` pick until one fits.
      A row of the batch is then where an original starts in `pixels`, its height and width, the
      height and width of its middle, and that root.
    """

    channels: int
    given: tuple[int, int]
    size: tuple[int, int]
    mode: int
    antialias: bool
    word: int
    found: tuple[int, ...]  # gates
    sizes: Tensor  # int32 [choices, 2], on the batch's device
    pixels: Tensor | None = None  # uint8: each original as `[channels, height, width]`

    def boxes(self, batch: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's top and left, and its box's height and width. Both are `[B, 2]`."""
        if self.pixels is None:
            last, found = len(self.sizes) - 1, passes(keys, self.found)
            sizes = self.sizes[torch.where(found, below(word(keys, self.word), last), last)].long()
            spares = [side - sizes[:, axis] for axis, side in enumerate(self.given)]
        else:
            given, sizes = batch[:, 1:3].clamp(min=1), batch[:, 3:5].clamp(min=1)
            found = torch.zeros_like(keys, dtype=torch.bool)
            for number in reversed(range(self.word + 3, self.word + 3 + TRIES)):
                factors = self.sizes[below(word(keys, number), len(self.sizes))]
                tried = (factors * batch[:, 5:] >> 2 * FRACTION_BITS - 1) + 1 >> 1
                fits = ((tried > 0) & (tried <= given)).all(1)
                sizes, found = torch.where(fits[:, None], tried, sizes), found | fits
            spares = list((given - sizes).unbind(1))
        corners = [
            torch.where(found, below(word(keys, self.word + 1 + axis), spare + 1), spare // 2)
            for axis, spare in enumerate(spares)
        ]
        return torch.stack(corners, 1), sizes


def resized(step: Resize, batch: Tensor, keys: Tensor) -> Tensor:
    """It waits for a device only to read the sizes of originals."""
    corners, sizes = step.boxes(batch, keys)
    if step.pixels is None:
        return _resized(step, batch, corners, sizes)
    made = []
    for i, (start, *sides) in enumerate(batch[:, :3].tolist()):
        shape = 1, step.channels, *(max(side, 1) for side in sides)
        image = step.pixels[start : start + math.prod(shape)].view(shape).to(batch.device)
        made.append(_resized(step, image, corners[i : i + 1], sizes[i : i + 1]))
    return torch.cat(made)


def rounded(like: Tensor, values: Tensor) -> Tensor:
    """As the dtype of `like` would hold them. A half goes up, as in Pillow."""
    return values if like.is_floating_point() else values.add_(0.5).floor_().clamp_(0, 255)


def _resized(step: Resize, batch: Tensor, corners: Tensor, sizes: Tensor) -> Tensor:
    exact = torch.promote_types(batch.dtype, torch.float32)
    columns = batch.permute(0, 3, 1, 2).to(exact, memory_format=torch.contiguous_format)
    columns = _resampled(step, columns, 1, corners[:, 1], sizes[:, 1])
    columns = rounded(batch, columns) if step.mode == Mode.BICUBIC else columns
    rows = _resampled(step, columns.permute(0, 3, 2, 1), 0, corners[:, 0], sizes[:, 0])
    made = batch.new_empty(len(batch), step.channels, *step.size)
    return made.copy_(rounded(batch, rows).permute(0, 2, 1, 3))


def _resampled(step: Resize, lines: Tensor, axis: int, start: Tensor, size: Tensor) -> Tensor:
    """Resample dimension 1: each line of the result is a weighted sum of a few."""
    count, given, *rest = lines.shape
    taps, weights = _taps(step, given, step.size[axis], size.view(-1, 1, 1).to(lines.dtype))
    first = start + torch.arange(count, device=lines.device) * given
    taps = (taps.long() + first.view(-1, 1, 1)).flatten(0, 1)
    table = lines.reshape(count * given, -1).contiguous()
    weights = weights.flatten(0, 1)
    summed = functional.embedding_bag(taps, table, mode="sum", per_sample_weights=weights)
    return summed.view(count, -1, *rest)


def _taps(step: Resize, given: int, wanted: int, size: Tensor) -> tuple[Tensor, Tensor]:
    """The lines of its box that each line of the result is made of, and their weights."""
    scale = size / torch.full_like(size, wanted)  # a GPU would multiply by a number's inverse
    at = torch.arange(wanted, dtype=size.dtype, device=size.device)[:, None]
    centers = scale * (at if step.mode == Mode.NEAREST else at + 0.5)
    if (reach := step.mode - Mode.NEAREST_EXACT) < 1:
        return torch.minimum(centers.floor(), size - 1), torch.ones_like(centers)
    stretch = scale.clamp(min=1) if step.antialias else torch.ones_like(scale)
    most = math.ceil(2 * reach * (max(given / wanted, 1) if step.antialias else 1))
    taps = (centers - reach * stretch + 0.5).floor() + torch.arange(most, device=size.device)
    x = ((taps + 0.5 - centers) / stretch).abs().clamp(max=reach)
    weights = 1 - x if reach == 1 else _cubic(x, -0.5 if step.antialias else -0.75)
    if step.antialias:  # it leaves out what lies beyond the box; the other repeats the edge
        weights = weights * ((taps >= 0) & (taps < size))
    return torch.minimum(taps.clamp(min=0), size - 1), weights / weights.sum(2, keepdim=True)


def _cubic(x: Tensor, a: float) -> Tensor:
    """Keys' kernel, from 0 to 2."""
    return torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
