"""`Images` of kernels/augment.py in plain torch, on any device and with no wait for it."""

from __future__ import annotations

import torch
from torch import Tensor

from .augment import Images, Op, Padding, Step
from .draws import below, passes, stream, word
from .table import Conversion, strides
from .words import as_words, converted


def augmented(images: Images, convert: Conversion | None, batch: Tensor, keys: Tensor) -> Tensor:
    """Apply the steps to rows of the data, which are contiguous."""
    count, (height, width), last = len(batch), images.shape[-2:], images.channels_last
    shapes = [(-1, 1, 1), (1, -1, 1), (1, 1, -1)]  # all is computed in the order of the memory
    channel, *at = (
        torch.arange(size, device=batch.device).view(1, *shapes[(dim - last) % 3])
        for dim, size in enumerate((images.channels, height, width))
    )
    keys, line = keys.view(-1, 1, 1, 1), channel * images.values.shape[1]
    fills = []
    for step in reversed(images.steps):
        passed = passes(keys, step.gates)
        before, filled = _back(images, step, keys, *at)
        if filled is not None:
            fills.append((passed & filled, line + _fill(step, keys, channel, *at)))
        at = [torch.where(passed, *pair) for pair in zip(before, at, strict=True)]
    steps = images.strides
    source = (channel * steps[0] + at[0] * steps[1] + at[1] * steps[2]).expand(count, -1, -1, -1)
    out = as_words(batch).flatten(1).gather(1, source.flatten(1)).view(source.shape)
    values = as_words(images.values).flatten()
    if images.lookups:
        out = values[line + (out.long() & images.lookups - 1)]
    else:
        out = as_words(converted(convert, out.view(batch.dtype)))
    for filled, entries in reversed(fills):
        out = torch.where(filled, values[entries], out)
    shape = count, *images.shape
    result = batch.new_empty_strided(shape, strides(shape, last), dtype=images.dtype)
    as_words(result).copy_(out.permute(0, 3, 1, 2) if last else out.reshape(shape))
    return result


def _back(
    images: Images, step: Step, keys: Tensor, y: Tensor, x: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """Return where the pixels were before a step, and which of them it fills."""
    at = [y, x]
    if step.op == Op.FLIP:
        at[step.axis] = step.size[step.axis] - 1 - at[step.axis]
        return at, None
    if step.op == Op.ERASE:
        first, count = step.choices
        box = images.choices[first + below(word(keys, step.word), count)]
        inside = []
        for axis, size in enumerate((box >> 16, box & 0xFFFF)):
            start = below(word(keys, step.word + 1 + axis), step.size[axis] - size + 1)
            inside.append((at[axis] >= start) & (at[axis] < start + size))
        return at, inside[0] & inside[1]
    outside = []
    for axis, side in enumerate(step.size):
        corner = step.corner[axis] + below(word(keys, step.word + axis), step.corners[axis])
        moved = at[axis] + corner
        outside.append((moved < 0) | (moved >= side))
        if step.padding in (Padding.REFLECT, Padding.SYMMETRIC):
            edge = int(step.padding == Padding.SYMMETRIC)
            moved = torch.where(moved < 0, -edge - moved, moved)
            moved = torch.where(moved >= side, 2 * side - 2 + edge - moved, moved)
        at[axis] = moved.clamp(0, side - 1)
    return at, outside[0] | outside[1] if step.fills else None


def _fill(step: Step, keys: Tensor, channel: Tensor, y: Tensor, x: Tensor) -> Tensor | int:
    """Return each pixel's entry among its channel's values."""
    (first, count), (height, width) = step.values, step.size
    if count == 1:
        return first
    pixel = (channel * height + y) * width + x
    return first + below(word(stream(keys, step.word + 3), pixel), count)
