"""The kernel of kernels/resize.py. A program makes one tile of pixels, in up to three channels."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..resize import FRACTION_BITS, ORIGINAL, TRIES, Mode
from .draws import below, key_of, passes_gate
from .launch import pointer

BLOCK = tl.constexpr(256)
_TRIES, _ORIGINAL = tl.constexpr(TRIES), tl.constexpr(ORIGINAL)
_SHIFT = tl.constexpr(2 * FRACTION_BITS - 1)
_NEAREST, _BILINEAR = tl.constexpr(int(Mode.NEAREST)), tl.constexpr(int(Mode.BILINEAR))


class _Axis(NamedTuple):
    """Of a box."""

    corner: tl.tensor
    size: tl.tensor
    center: tl.tensor  # of each pixel, within the box
    first: tl.tensor  # of each pixel's taps
    inverse: tl.tensor  # of how far the filter is stretched
    taps: tl.tensor


@triton.jit
def _tried(
    row_ptr: tl.tensor, sizes_ptr: tl.tensor, choices: tl.tensor, key: tl.tensor, first: tl.tensor
) -> tl.tuple:
    """All tries for an original at once: whether one fits, and the height and width to take."""
    number = tl.arange(0, 16)
    factors_ptr, root = (
        sizes_ptr + 2 * below(key, first + 3 + number, choices),
        tl.load(row_ptr + 5),
    )
    height = (tl.load(factors_ptr).to(tl.int64) * root >> _SHIFT) + 1 >> 1
    width = (tl.load(factors_ptr + 1).to(tl.int64) * root >> _SHIFT) + 1 >> 1
    fits = (number < _TRIES) & (height > 0) & (width > 0)
    fits &= (height <= tl.load(row_ptr + 1)) & (width <= tl.load(row_ptr + 2))
    best = tl.min(tl.where(fits, number.to(tl.int64) << 48 | height << 24 | width, 1 << 56), 0)
    found = best < 1 << 56
    tall = tl.where(found, best >> 24 & 0xFFFFFF, tl.maximum(tl.load(row_ptr + 3), 1))
    wide = tl.where(found, best & 0xFFFFFF, tl.maximum(tl.load(row_ptr + 4), 1))
    return found, tall.to(tl.int32), wide.to(tl.int32)


@triton.jit
def _axis(
    at: tl.tensor,
    corner: tl.tensor,
    size: tl.tensor,
    WANTED: tl.constexpr,
    MODE: tl.constexpr,
    ANTIALIAS: tl.constexpr,
) -> _Axis:
    scale = tl.div_rn(size.to(tl.float32), tl.full([], WANTED, tl.float32))
    center = scale * (at.to(tl.float32) + (0.0 if MODE == _NEAREST else 0.5))
    stretch = tl.maximum(scale, 1.0) if ANTIALIAS else tl.full([], 1, tl.float32)
    reach = (MODE - 1) * stretch
    first = tl.floor(center + (0.5 - reach) if MODE >= _BILINEAR else center).to(tl.int32)
    inverse = tl.div_rn(tl.full([], 1, tl.float32), stretch)
    return _Axis(corner, size, center, first, inverse, tl.ceil(2 * reach).to(tl.int32))


@triton.jit
def _tap(axis: _Axis, t: tl.tensor, MODE: tl.constexpr, ANTIALIAS: tl.constexpr) -> tl.tuple:
    """The line of the image at each pixel's tap number `t`, and its weight."""
    tap = axis.first + t
    line = tl.minimum(tl.maximum(tap, 0), axis.size - 1)
    x = tl.minimum(tl.abs((tap.to(tl.float32) + 0.5 - axis.center) * axis.inverse), MODE - 1.0)
    if MODE == _BILINEAR:
        weight = 1 - x
    else:
        a: tl.constexpr = -0.5 if ANTIALIAS else -0.75
        near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
        weight = tl.where(x < 1, near, far)
    return axis.corner + line, tl.where(line == tap, weight, 0.0) if ANTIALIAS else weight


@triton.jit
def rounded(values: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """`rounded` of kernels/resize.py."""
    return tl.minimum(tl.maximum(tl.floor(values + 0.5), 0.0), 255.0) if WHOLE else values


@triton.jit
def _resampled(
    planes_ptr: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    down: _Axis,
    across: _Axis,
    MODE: tl.constexpr,
    ANTIALIAS: tl.constexpr,
) -> tl.tensor:
    """Each pixel resamples its own few rows, so that no program needs another's."""
    WHOLE: tl.constexpr = planes_ptr.dtype.element_ty == tl.uint8
    made, total = tl.zeros(live.shape, tl.float32), tl.zeros([1, BLOCK], tl.float32)
    t = tl.cast(0, tl.int32)
    while t < down.taps:
        y, outer = _tap(down, t, MODE, ANTIALIAS)
        row, weights = tl.zeros(live.shape, tl.float32), tl.zeros([1, BLOCK], tl.float32)
        u = tl.cast(0, tl.int32)
        while u < across.taps:
            x, inner = _tap(across, u, MODE, ANTIALIAS)
            row += tl.load(planes_ptr + (y * width + x), live, 0).to(tl.float32) * inner
            weights += inner
            u += 1
        made += rounded(row * (1 / weights), WHOLE and MODE != _BILINEAR) * outer
        total += outer
        t += 1
    return rounded(made * (1 / total), WHOLE)


@triton.jit
def resize_kernel(
    batch: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    sizes: tl.tensor,
    choices: tl.tensor,
    first: tl.tensor,
    gate: tl.tuple,
    given: tl.tuple,
    draws: tl.tuple,
    WORD: tl.constexpr,
    SHAPE: tl.constexpr,
    PLANES: tl.constexpr,
    MODE: tl.constexpr,
    ANTIALIAS: tl.constexpr,
    ORIGINALS: tl.constexpr,
) -> None:
    """`SHAPE` is that of a result. The `given` size is no constant, as shards may differ."""
    SIZE: tl.constexpr = SHAPE[1] * SHAPE[2]
    TILES: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    GROUPS: tl.constexpr = (SHAPE[0] + PLANES - 1) // PLANES
    number = tl.program_id(0)
    slot, sizes_ptr = (number // (TILES * GROUPS)).to(tl.int64), pointer(sizes, tl.int32)
    key = key_of(draws, slot, slot >= 0)
    if ORIGINALS:
        row_ptr = pointer(batch, tl.int64) + slot * _ORIGINAL
        height = tl.maximum(tl.load(row_ptr + 1), 1).to(tl.int32)
        width = tl.maximum(tl.load(row_ptr + 2), 1).to(tl.int32)
        found, tall, wide = _tried(row_ptr, sizes_ptr, choices, key, first)
        image_ptr = pointer(pixels, WORD) + tl.load(row_ptr)
    else:
        height, width = tl.cast(given[0], tl.int32), tl.cast(given[1], tl.int32)
        found, last = passes_gate(key, gate[0], gate[1]), tl.cast(choices, tl.int32) - 1
        size_ptr = sizes_ptr + 2 * tl.where(found, below(key, first, last), last)
        tall, wide = tl.load(size_ptr), tl.load(size_ptr + 1)
        image_ptr = pointer(batch, WORD) + slot * SHAPE[0] * height * width
    top = tl.where(found, below(key, first + 1, height - tall + 1), (height - tall) // 2)
    left = tl.where(found, below(key, first + 2, width - wide + 1), (width - wide) // 2)
    channel = (number // TILES % GROUPS * PLANES + tl.arange(0, PLANES))[:, None]
    place = (number % TILES * BLOCK + tl.arange(0, BLOCK))[None, :]
    live, own = (channel < SHAPE[0]) & (place < SIZE), tl.minimum(place, SIZE - 1)
    down = _axis(own // SHAPE[2], top, tall, SHAPE[1], MODE, ANTIALIAS)
    across = _axis(own % SHAPE[2], left, wide, SHAPE[2], MODE, ANTIALIAS)
    planes_ptr = image_ptr + channel.to(tl.int64) * height * width
    if MODE >= _BILINEAR:
        made = _resampled(planes_ptr, live, width, down, across, MODE, ANTIALIAS).to(WORD)
    else:
        y, x = top + tl.minimum(down.first, tall - 1), left + tl.minimum(across.first, wide - 1)
        made = tl.load(planes_ptr + (y * width + x), live, 0)
    tl.store(pointer(out, WORD) + (slot * SHAPE[0] + channel) * SIZE + place, made, live)
