"""The kernel of kernels/adjust.py. A program takes one image through all steps, in place.

So a step can use all of the image that the one before has made, with only a barrier between them.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ..adjust import Change
from . import colors
from .colors import BLOCK, read, write
from .draws import below, key_of, passes_gate, uniform
from .launch import pointer
from .resize import rounded

_SATURATION, _HUE, _CONTRAST, _AUTOCONTRAST, _EQUALIZE, _SHARPNESS, _BLUR, _AFFINE = (
    tl.constexpr(int(Change[name]))
    for name in "SATURATION HUE CONTRAST AUTOCONTRAST EQUALIZE SHARPNESS BLUR AFFINE".split()  # noqa: SIM905
)
_ONE = tl.constexpr(1)  # the interpreter takes no plain integer to the left of a constant
_RADIAN = tl.constexpr(math.pi / 180)
_EVEN = tl.constexpr(12582912.0)  # adding it rounds a float32 to the nearest integer


@triton.jit
def _drawn(values_ptr: tl.tensor, key: tl.tensor, first: tl.tensor, K: tl.constexpr) -> tl.tensor:
    share = uniform(key, first + K, tl.float64)
    return tl.load(values_ptr + 2 * K) + tl.load(values_ptr + 2 * K + 1) * share


@triton.jit
def _cos_sin(degrees: tl.tensor) -> tl.tuple:
    """By their series, in doubles. The library's functions keep a table on the stack."""
    turns = tl.floor(degrees / 360 + 0.5)
    x = (degrees - 360 * turns) * tl.full([], _RADIAN, tl.float64)
    cos, sin = x * 0 + 1, x * 0 + 1
    for k in tl.static_range(26, 0, -2):
        cos = 1 - cos * (x * x) * tl.full([], 1 / (k * (k - 1)), tl.float64)
        sin = 1 - sin * (x * x) * tl.full([], 1 / (k * (k + 1)), tl.float64)
    return cos, sin * x


@triton.jit
def _matrix(values_ptr: tl.tensor, key: tl.tensor, first: tl.tensor) -> tl.tuple:
    cos, sin = _cos_sin(_drawn(values_ptr, key, first, 0))
    scale = _drawn(values_ptr, key, first, 3)
    cos, sin = cos / scale, sin / scale
    run, wide = _cos_sin(_drawn(values_ptr, key, first, 4))
    other, tall = _cos_sin(_drawn(values_ptr, key, first, 5))
    c, d = tall / other * cos - sin, tall / other * sin + cos
    a, b = cos + wide / run * c, sin + wide / run * d
    left, top = tl.load(values_ptr + 12), tl.load(values_ptr + 13)
    x = left + tl.floor(_drawn(values_ptr, key, first, 1) + 0.5)
    y = top + tl.floor(_drawn(values_ptr, key, first, 2) + 0.5)
    across = a.to(tl.float32), b.to(tl.float32), (left - a * x - b * y).to(tl.float32)
    return across, (c.to(tl.float32), d.to(tl.float32), (top - c * x - d * y).to(tl.float32))


@triton.jit
def _pixel(
    plane_ptr: tl.tensor, y: tl.tensor, x: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Its value, or 0 outside the image; and whether it is inside."""
    inside = live & (y >= 0) & (y < SHAPE[1]) & (x >= 0) & (x < SHAPE[2])
    return read(plane_ptr, y.to(tl.int32) * SHAPE[2] + x.to(tl.int32), inside), inside


@triton.jit
def _affine(
    image_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    values_ptr: tl.tensor,
    matrix: tl.tuple,
    SHAPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """It leaves the result in the spare image."""
    SIZE: tl.constexpr = SHAPE[1] * SHAPE[2]
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        row, column, live = (i // SHAPE[2]).to(tl.float32), (i % SHAPE[2]).to(tl.float32), i < SIZE
        x = matrix[0][0] * column + (matrix[0][1] * row + matrix[0][2])
        y = matrix[1][0] * column + (matrix[1][1] * row + matrix[1][2])
        for channel in range(SHAPE[0]):
            plane_ptr = image_ptr + channel * SIZE
            fill = tl.load(values_ptr + 16 + channel).to(tl.float32)
            if tl.load(values_ptr + 14) == 0:
                made, inside = _pixel(plane_ptr, y + _EVEN - _EVEN, x + _EVEN - _EVEN, live, SHAPE)
                made = tl.where(inside, made, fill)
            else:
                top, left = tl.floor(y), tl.floor(x)
                made, covered = tl.zeros_like(x), tl.zeros_like(x)
                for k in tl.static_range(4):
                    found, within = _pixel(plane_ptr, top + k // 2, left + k % 2, live, SHAPE)
                    weight = y - top if k // 2 else 1 - (y - top)
                    weight *= x - left if k % 2 else 1 - (x - left)
                    made, covered = made + found * weight, covered + tl.where(within, weight, 0.0)
                made = tl.where(tl.load(values_ptr + 15) == 0, made, (made - fill) * covered + fill)
            write(spare_ptr, channel * SIZE + i, rounded(made, WHOLE), live)


@triton.jit
def _convolve(
    from_ptr: tl.tensor,
    to_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    radius: tl.tensor,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """Along the axis of this `LENGTH` and `STEP`, which is reflected at its ends."""
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        at, live = i // STEP % LENGTH, i < SIZE
        made = read(from_ptr, i, live) * tl.load(weights_ptr).to(tl.float32)
        r = tl.cast(1, tl.int32)
        while r <= radius:
            before, after = tl.abs(at - r) - at, LENGTH - 1 - tl.abs(LENGTH - 1 - at - r) - at
            pair = read(from_ptr, i + before * STEP, live) + read(from_ptr, i + after * STEP, live)
            made += pair * tl.load(weights_ptr + r).to(tl.float32)
            r += 1
        write(to_ptr, i, rounded(made, to_ptr.dtype.element_ty == tl.uint8), live)


@triton.jit
def _change(
    image_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    change: tl.tensor,
    values_ptr: tl.tensor,
    key: tl.tensor,
    first: tl.tensor,
    SHAPE: tl.constexpr,
    CHANGES: tl.constexpr,
) -> None:
    """`CHANGES` has a bit for each that may come. The others are not compiled."""
    WHOLE: tl.constexpr = image_ptr.dtype.element_ty == tl.uint8
    PIXELS: tl.constexpr = SHAPE[1] * SHAPE[2]
    SIZE: tl.constexpr = SHAPE[0] * PIXELS
    drawn = _drawn(values_ptr, key, first, 0)
    if (change >= _SATURATION) & (change <= _HUE):
        if _ONE * 7 << _SATURATION & CHANGES:
            colors.each_pixel(image_ptr, change, drawn, PIXELS, WHOLE)
    elif change <= _CONTRAST:
        other = tl.cast(0, tl.float32)
        if _ONE << _CONTRAST & CHANGES:  # noqa: SIM102 (only this condition is a constant)
            if change == _CONTRAST:
                other = colors.mean(image_ptr, SHAPE, WHOLE) * (1 - drawn).to(tl.float32)
        colors.each_value(image_ptr, change, drawn.to(tl.float32), other, SIZE, WHOLE)
    elif change <= _EQUALIZE:
        for channel in range(SHAPE[0]):
            if change == _AUTOCONTRAST:
                if _ONE << _AUTOCONTRAST & CHANGES:
                    colors.autocontrast(image_ptr + channel * PIXELS, PIXELS, WHOLE)
            elif _ONE << _EQUALIZE & CHANGES:
                colors.equalize(image_ptr + channel * PIXELS, PIXELS, WHOLE)
    elif change == _BLUR:
        if _ONE << _BLUR & CHANGES:
            across, down = tl.load(values_ptr).to(tl.int32), tl.load(values_ptr + 1).to(tl.int32)
            _convolve(image_ptr, spare_ptr, values_ptr + 2, across, SIZE, 1, SHAPE[2])
            tl.debug_barrier()
            _convolve(spare_ptr, image_ptr, values_ptr + 3 + across, down, SIZE, SHAPE[2], SHAPE[1])
    else:
        if change == _SHARPNESS:
            if _ONE << _SHARPNESS & CHANGES:
                colors.sharpness(image_ptr, spare_ptr, (1 - drawn).to(tl.float32), SHAPE, WHOLE)
        elif _ONE << _AFFINE & CHANGES:
            _affine(image_ptr, spare_ptr, values_ptr, _matrix(values_ptr, key, first), SHAPE, WHOLE)
        tl.debug_barrier()
        for done in range(0, SIZE, BLOCK):
            i = done + tl.arange(0, BLOCK)
            write(image_ptr, i, read(spare_ptr, i, i < SIZE), i < SIZE)


@triton.jit
def adjust_kernel(
    batch: tl.tensor,
    spare: tl.tensor,
    steps: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    choices: tl.tensor,
    values: tl.tensor,
    draws: tl.tuple,
    WORD: tl.constexpr,
    SHAPE: tl.constexpr,
    CHANGES: tl.constexpr,
) -> None:
    """`spare` has room for the batch as float32, if a change needs that."""
    slot = tl.program_id(0).to(tl.int64)
    key, start = key_of(draws, slot, slot >= 0), slot * (SHAPE[0] * SHAPE[1] * SHAPE[2])
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    image_ptr = tl.multiple_of(tl.cast(batch, tl.int64).to(tl.pointer_type(WORD)), 16) + start
    spare_ptr = tl.multiple_of(tl.cast(spare, tl.int64).to(tl.pointer_type(tl.float32)), 16) + start
    done = tl.cast(0, tl.int64)
    while done < count:
        step_ptr = pointer(steps, tl.int64) + done * width
        length, own = tl.load(step_ptr + 2), tl.load(step_ptr + 4)
        group = below(key, tl.load(step_ptr + 3), tl.load(step_ptr + 1))
        at = tl.load(step_ptr) + group * length + below(key, own, length)
        choice_ptr = pointer(choices, tl.int64) + 4 * at
        change, gate = tl.load(choice_ptr).to(tl.int32), tl.cast(5, tl.int64)
        applies = (change > 0) & passes_gate(key, own + 1, tl.load(choice_ptr + 3))
        while gate < width:
            applies &= passes_gate(key, tl.load(step_ptr + gate), tl.load(step_ptr + gate + 1))
            gate += 2
        if applies:
            values_ptr = pointer(values, tl.float64) + tl.load(choice_ptr + 1)
            first = tl.load(choice_ptr + 2)
            _change(image_ptr, spare_ptr, change, values_ptr, key, first, SHAPE, CHANGES)
        tl.debug_barrier()
        done += 1
