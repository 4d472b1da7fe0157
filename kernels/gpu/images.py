"""The collate kernel's part for `Images`. A tile lies in one image: its draws are scalars."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..augment import Op, Padding
from .draws import below, key_of, passes, stream
from .launch import pointer
from .tiles import Batch, Member, read, sample_at

_FLIP = tl.constexpr(int(Op.FLIP))
_ERASE = tl.constexpr(int(Op.ERASE))
_CONSTANT = tl.constexpr(int(Padding.CONSTANT))
_REFLECT = tl.constexpr(int(Padding.REFLECT))
_SYMMETRIC = tl.constexpr(int(Padding.SYMMETRIC))


class _Pixels(NamedTuple):
    channel: tl.tensor
    y: tl.tensor
    x: tl.tensor
    fill: tl.tensor  # the entry among the channel's values, or -1 if no later step has filled it


@triton.jit
def _moved(at: tl.tensor, key: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return at + S.corner[AXIS] + below(key, S.word + AXIS, S.corners[AXIS])


@triton.jit
def _folded(at: tl.tensor, SIZE: tl.constexpr, PADDING: tl.constexpr) -> tl.tensor:
    """The place within the image that a place in its padding repeats."""
    if PADDING >= _REFLECT:
        edge: tl.constexpr = 1 if PADDING == _SYMMETRIC else 0
        at = tl.where(at < 0, -edge - at, at)
        at = tl.where(at >= SIZE, 2 * SIZE - 2 + edge - at, at)
    return tl.minimum(tl.maximum(at, 0), SIZE - 1)


@triton.jit
def _within(at: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (at >= start) & (at < start + size)


@triton.jit
def _filled(pixels: _Pixels, hit: tl.tensor, key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    entry = tl.zeros_like(pixels.fill) + S.values[0]
    if S.values[1] > 1:
        pixel = (pixels.channel * S.size[0] + pixels.y) * S.size[1] + pixels.x
        entry += below(stream(key, S.word + 3), pixel, S.values[1])
    return tl.where(hit & (pixels.fill < 0), entry, pixels.fill)


@triton.jit
def _back(
    pixels: _Pixels, key: tl.tensor, choices_ptr: tl.tensor, A: tl.constexpr, K: tl.constexpr
) -> _Pixels:
    """Where the pixels were before step number `K`."""
    S: tl.constexpr = A.steps[K]  # as an argument, Triton 3.6 would not take it for a constant
    y, x, fill, passed = pixels.y, pixels.x, pixels.fill, passes(key, S)
    if S.op == _FLIP:
        if S.axis == 0:
            y = S.size[0] - 1 - y
        else:
            x = S.size[1] - 1 - x
    elif S.op == _ERASE:
        box = tl.load(choices_ptr + S.choices[0] + below(key, S.word, S.choices[1]))
        height, width = box >> 16, box & 0xFFFF
        hit = _within(y, below(key, S.word + 1, S.size[0] + 1 - height), height)
        hit &= _within(x, below(key, S.word + 2, S.size[1] + 1 - width), width)
        fill = _filled(pixels, passed & hit, key, S)
    else:
        y, x = _moved(y, key, 0, S), _moved(x, key, 1, S)
        if S.padding == _CONSTANT:
            inside = _within(y, 0, S.size[0]) & _within(x, 0, S.size[1])
            fill = _filled(pixels, passed & ~inside, key, S)
        y, x = _folded(y, S.size[0], S.padding), _folded(x, S.size[1], S.padding)
    return _Pixels(
        pixels.channel, tl.where(passed, y, pixels.y), tl.where(passed, x, pixels.x), fill
    )


@triton.jit
def _pixels(lane: tl.tensor, A: tl.constexpr) -> _Pixels:
    """The pixels at these places in an image of the output."""
    if A.channels_last:
        channel, pixel = lane % A.shape[0], lane // A.shape[0]
    else:
        channel, pixel = lane // (A.shape[1] * A.shape[2]), lane % (A.shape[1] * A.shape[2])
    return _Pixels(channel, pixel // A.shape[2], pixel % A.shape[2], tl.zeros_like(lane) - 1)


@triton.jit
def gather_image(
    column: Member,
    batch: Batch,
    values_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    tile: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Make one tile of one image. Padding, and an image whose index is out of range, is zeros."""
    A: tl.constexpr = G.augment
    size: tl.constexpr = A.shape[0] * A.shape[1] * A.shape[2]
    tiles: tl.constexpr = G.widths[0] // G.tile
    row, lane = tile // tiles, (tile % tiles).to(tl.int32) * G.tile + tl.arange(0, G.tile)
    sample = sample_at(batch, row, tile % tiles == 0, G)
    key, pixels = key_of(batch.draws, row, sample >= 0), _pixels(lane, A)
    for k in tl.static_range(len(A.steps) - 1, -1, -1):
        pixels = _back(pixels, key, choices_ptr, A, k)
    channel, fill, valid = pixels.channel, pixels.fill, lane < tl.where(sample >= 0, size, 0)
    source = channel * A.strides[0] + pixels.y * A.strides[1] + pixels.x * A.strides[2]
    source, own = sample * column.stride + source, valid & (fill < 0)
    if A.lookups > 0:
        found = tl.load(pointer(column.source, G.word) + source, own, 0).to(tl.int32)
        entry = tl.where(fill < 0, found & (A.lookups - 1), fill)
        values = tl.load(values_ptr + (channel * A.entries + entry), valid, 0)
    else:
        values = tl.reshape(read(column, source, lane, own, G), [G.tile])
        if A.entries > 0:
            fills = tl.load(values_ptr + (channel * A.entries + fill), valid & ~own, 0)
            values = tl.where(own, values, fills)
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    out_ptr = tl.multiple_of(column.out.to(tl.pointer_type(G.out_word)), 16)
    tl.store(out_ptr + (row * size + lane), values, lane < size)
