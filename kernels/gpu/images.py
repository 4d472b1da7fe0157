"""The collate kernel's part for `Images`. A tile lies in one image: its draws are scalars.

Its `y` is a column and its `x` a row, so they are traced back apart, and once for all its planes.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..augment import Op, Padding
from .draws import below, key_of, passes, stream
from .launch import pointer
from .rows import sample_at
from .tiles import Batch, Member, converted, shown_in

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
def _pixels(plane: tl.tensor, line: tl.tensor, item: tl.tensor, A: tl.constexpr) -> _Pixels:
    """The pixels at these places of `A.matrix`."""
    channel, y, x = plane, line, item
    if A.channels_last:
        channel, x = item % A.shape[0], item // A.shape[0]
    if A.matrix[1] != A.shape[1]:  # the lines are joined
        y, x = x // A.shape[2], x % A.shape[2]
    return _Pixels(
        channel.to(tl.int32), y.to(tl.int32), x.to(tl.int32), tl.full([1, 1], -1, tl.int32)
    )


@triton.jit
def gather_image(
    column: Member,
    batch: Batch,
    values: tl.tensor,
    choices: tl.tensor,
    number: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Make one tile of one image. One whose index is out of range is zeros."""
    A: tl.constexpr = G.augment
    PLANES: tl.constexpr = A.block[0]
    LINES: tl.constexpr = A.block[1]
    ITEMS: tl.constexpr = A.block[2]
    DOWN: tl.constexpr = (A.matrix[1] + LINES - 1) // LINES
    ACROSS: tl.constexpr = (A.matrix[2] + ITEMS - 1) // ITEMS
    SIZE: tl.constexpr = A.shape[0] * A.shape[1] * A.shape[2]
    TILES: tl.constexpr = A.matrix[0] // PLANES * DOWN * ACROSS
    slot, number = (number // TILES).to(tl.int64), number % TILES
    plane = number // (DOWN * ACROSS) * PLANES
    line = (number // ACROSS % DOWN * LINES + tl.arange(0, LINES))[:, None]
    item = (number % ACROSS * ITEMS + tl.arange(0, ITEMS))[None, :]
    within = (line < A.matrix[1]) & (item < A.matrix[2])
    place = (plane * A.matrix[1] + line) * A.matrix[2] + item
    shown = shown_in(batch, slot, G)
    sample = sample_at(batch, shown, shown < batch.given, G)
    key, valid = key_of(batch.draws, shown, shown < batch.given), within & (sample >= 0)
    data_ptr = pointer(column.source, G.word) + sample * column.stride
    planes: tl.tuple = ()
    for p in tl.static_range(PLANES):
        pixels = _pixels(plane + p, line, item, A)
        for k in tl.static_range(len(A.steps) - 1, -1, -1):
            pixels = _back(pixels, key, pointer(choices, tl.int32), A, k)
        channel, fill = pixels.channel, pixels.fill
        own, values_ptr = valid & (fill < 0), pointer(values, G.out_word) + channel * A.entries
        source = pixels.y * A.strides[1] + pixels.x * A.strides[2]
        found = tl.load(data_ptr + source + channel * A.strides[0], own, 0)
        if A.lookups > 0:
            entry = tl.where(fill < 0, found.to(tl.int32) & (A.lookups - 1), fill)
            made = tl.load(values_ptr + entry, valid, 0)
        else:
            lane = tl.reshape(place + p * A.matrix[1] * A.matrix[2], [LINES * ITEMS])
            flat, read = tl.reshape(found, [LINES * ITEMS, 1]), tl.reshape(own, [LINES * ITEMS])
            made = tl.reshape(converted(flat, column.extra, lane, SIZE, read, G), [LINES, ITEMS])
            if A.entries > 0:
                made = tl.where(own, made, tl.load(values_ptr + fill + 0 * place, valid & ~own, 0))
        planes = planes + (made,)  # noqa: RUF005 (Triton cannot unpack)
    # Not through pointer(): Triton 3.6 drops a hint on the result of a call.
    out_ptr = tl.multiple_of(column.out.to(tl.pointer_type(G.out_word)), 16) + slot * SIZE
    for p in tl.static_range(PLANES):
        tl.store(out_ptr + place + p * A.matrix[1] * A.matrix[2], planes[p], within)
