"""kernels/colors.py for the kernel of adjust.py. Each function takes one whole image through."""

from __future__ import annotations

import triton
import triton.language as tl

from ..adjust import Change
from .resize import rounded

BLOCK = tl.constexpr(1024)
_LEVELS, _SHARE = tl.constexpr(256 - 1e-3), tl.constexpr(1 / 255)
_BRIGHTNESS, _SATURATION, _GRAY, _POSTERIZE, _SOLARIZE = (
    tl.constexpr(int(Change[name]))
    for name in ("BRIGHTNESS", "SATURATION", "GRAY", "POSTERIZE", "SOLARIZE")
)


@triton.jit
def read(image_ptr: tl.tensor, i: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(image_ptr + i, live, 0).to(tl.float32)


@triton.jit
def write(image_ptr: tl.tensor, i: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    tl.store(image_ptr + i, values.to(image_ptr.dtype.element_ty), live)


@triton.jit
def _clamped(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays."""
    return tl.where(x < 0, 0.0, tl.where(x > high, high, x))


@triton.jit
def _finished(x: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    return tl.floor(tl.minimum(tl.maximum(x, 0.0), 255.0)) if WHOLE else _clamped(x, 1.0)


@triton.jit
def _gray(red: tl.tensor, green: tl.tensor, blue: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """In doubles, which round as torch's fused multiply-adds do, also in the interpreter."""
    first = (red * 0.2989).to(tl.float64)
    second = first + green.to(tl.float64) * tl.full([], 0.587, tl.float32).to(tl.float64)
    third = blue.to(tl.float64) * tl.full([], 0.114, tl.float32).to(tl.float64)
    made = (second.to(tl.float32).to(tl.float64) + third).to(tl.float32)
    return tl.floor(made) if WHOLE else made


@triton.jit
def mean(image_ptr: tl.tensor, SHAPE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = SHAPE[1] * SHAPE[2]
    total = tl.zeros([BLOCK], tl.float32)
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        live = i < SIZE
        gray = read(image_ptr, i, live)
        if SHAPE[0] == 3:
            green, blue = read(image_ptr, SIZE + i, live), read(image_ptr, 2 * SIZE + i, live)
            gray = _gray(gray, green, blue, WHOLE)
        total += gray
    return (tl.sum(total.to(tl.float64), 0) / SIZE).to(tl.float32)


@triton.jit
def each_value(
    image_ptr: tl.tensor,
    change: tl.tensor,
    factor: tl.tensor,
    other: tl.tensor,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Posterize or solarize; or else multiply by `factor`, and add `other`."""
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        x = read(image_ptr, i, i < SIZE)
        if change == _POSTERIZE:
            scale = factor * (1 / 256) if WHOLE else factor
            x = _clamped(tl.floor(x * scale), factor - 1) * tl.div_rn(factor * 0 + 1, scale)
        elif change == _SOLARIZE:
            x = tl.where(x >= factor, (255.0 if WHOLE else 1.0) - x, x)
        else:
            x = _finished(x * factor + other, WHOLE)
        write(image_ptr, i, x, i < SIZE)


@triton.jit
def _turned(away: tl.tensor, high: tl.tensor, spread: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    share = _clamped(tl.minimum(tl.abs(away), tl.abs(6 - tl.abs(away))) - 1, 1.0)
    made = tl.where(share == 0, high, _clamped(high - share * spread, 1.0))
    return tl.floor(made * _LEVELS) if WHOLE else made


@triton.jit
def each_pixel(
    image_ptr: tl.tensor,
    change: tl.tensor,
    drawn: tl.tensor,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """The saturation, the gray or the hue of three channels of `SIZE` pixels."""
    factor, rest = drawn.to(tl.float32), (1 - drawn).to(tl.float32)
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        live = i < SIZE
        red, green = read(image_ptr, i, live), read(image_ptr, SIZE + i, live)
        blue = read(image_ptr, 2 * SIZE + i, live)
        if change == _GRAY:
            red = _gray(red, green, blue, WHOLE)
            green, blue = red, red
        elif change == _SATURATION:
            other = _gray(red, green, blue, WHOLE) * rest
            red = _finished(red * factor + other, WHOLE)
            green = _finished(green * factor + other, WHOLE)
            blue = _finished(blue * factor + other, WHOLE)
        else:
            if WHOLE:
                red, green, blue = red * _SHARE, green * _SHARE, blue * _SHARE
            high = tl.maximum(tl.maximum(red, green), blue)
            spread = high - tl.minimum(tl.minimum(red, green), blue)
            others = tl.where(green == high, blue - red + 2 * spread, red - green + 4 * spread)
            sixths = tl.where(red == high, green - blue, others)
            sixths = tl.div_rn(sixths, tl.maximum(spread, 1e-30)) + (6 * drawn).to(tl.float32)
            red = _turned(sixths, high, spread, WHOLE)
            green = _turned(sixths - 2, high, spread, WHOLE)
            blue = _turned(sixths - 4, high, spread, WHOLE)
        write(image_ptr, i, red, live)
        write(image_ptr, SIZE + i, green, live)
        write(image_ptr, 2 * SIZE + i, blue, live)


@triton.jit
def autocontrast(plane_ptr: tl.tensor, SIZE: tl.constexpr, WHOLE: tl.constexpr) -> None:
    lows = tl.zeros([BLOCK], tl.float32) + tl.load(plane_ptr).to(tl.float32)
    highs = lows
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        x = tl.where(i < SIZE, read(plane_ptr, i, i < SIZE), lows)
        lows, highs = tl.minimum(lows, x), tl.maximum(highs, x)
    least = tl.min(lows, 0)
    spread = tl.max(highs, 0) - least
    low = tl.where(spread > 0, least, 0.0)
    step = tl.zeros_like(lows) + tl.where(spread > 0, spread * _SHARE if WHOLE else spread, 1.0)
    tl.debug_barrier()  # all have read the first pixel
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        made = _finished(tl.div_rn(read(plane_ptr, i, i < SIZE) - low, step), WHOLE)
        write(plane_ptr, i, made, i < SIZE)


@triton.jit
def _levels(plane_ptr: tl.tensor, i: tl.tensor, live: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    x = read(plane_ptr, i, live)
    return (x if WHOLE else _finished(x * _LEVELS, True)).to(tl.int32)


@triton.jit
def equalize(plane_ptr: tl.tensor, SIZE: tl.constexpr, WHOLE: tl.constexpr) -> None:
    level = tl.arange(0, 256)
    counts = tl.where(level == 0, SIZE - (SIZE + BLOCK - 1) // BLOCK * BLOCK, 0)  # the idle lanes'
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        counts += tl.histogram(_levels(plane_ptr, i, i < SIZE, WHOLE), 256)
    before = tl.cumsum(counts, 0) - counts
    step = tl.max(tl.where(counts > 0, before, 0), 0) // 255
    table = tl.where(step > 0, tl.minimum((before + step // 2) // tl.maximum(step, 1), 255), level)
    tl.debug_barrier()
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        made = tl.gather(table, _levels(plane_ptr, i, i < SIZE, WHOLE), 0).to(tl.float32)
        write(plane_ptr, i, made if WHOLE else made * _SHARE, i < SIZE)


@triton.jit
def sharpness(
    image_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    rest: tl.tensor,
    SHAPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """It leaves the result in the spare image."""
    W: tl.constexpr = SHAPE[2]
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * W
    for done in range(0, SIZE, BLOCK):
        i = done + tl.arange(0, BLOCK)
        y, x = i // W % SHAPE[1], i % W
        inner = (i < SIZE) & (y > 0) & (y < SHAPE[1] - 1) & (x > 0) & (x < W - 1)
        middle, total = read(image_ptr, i, i < SIZE), tl.zeros([BLOCK], tl.float32)
        for k in tl.static_range(-1, 2):
            above, below = read(image_ptr, i + k - W, inner), read(image_ptr, i + k + W, inner)
            total += above + read(image_ptr, i + k, inner) + below
        smooth = rounded((total + 4 * middle) * (1 / 13), WHOLE)
        made = tl.where(inner, middle + (smooth - middle) * rest, middle)
        write(spare_ptr, i, _finished(made, WHOLE), i < SIZE)
