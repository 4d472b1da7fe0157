"""The collate kernel's part for `Points`. Each row draws for itself."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..augment import AREA_BITS, Op
from ..hashes import ROUNDS
from ..order import MIN_DOMAIN
from .draws import below, key_of, passes, stream, uniform, word
from .launch import pointer
from .rows import Rows
from .sample import shuffle
from .tiles import Batch, Member, Tile, starts_of

_ROTATE = tl.constexpr(int(Op.ROTATE))
_SCALE = tl.constexpr(int(Op.SCALE))
_SHEAR = tl.constexpr(int(Op.SHEAR))
_NEGATE = tl.constexpr(int(Op.NEGATE))
_CHOOSE = tl.constexpr(int(Op.CHOOSE))
_SHUFFLE = tl.constexpr(int(Op.SHUFFLE))
_SURFACE = tl.constexpr(int(Op.SURFACE))
_AREA_BITS = tl.constexpr(AREA_BITS)
_MIN_DOMAIN = tl.constexpr(MIN_DOMAIN)
_ROUNDS = tl.constexpr(ROUNDS)


class _Picked(NamedTuple):
    """Rows of the output."""

    rows: Rows  # whose sources are the rows or the faces that were picked
    key: tl.tensor  # of each one's sample
    own: tl.tensor  # its number in that sample
    picked: tl.tensor  # the number of the sample's row or face that it comes from


@triton.jit
def _shuffled(key: tl.tensor, own: tl.tensor, count: tl.tensor) -> tl.tensor:
    last = tl.maximum(count, _MIN_DOMAIN) - 1
    # Its bit length, from the exponent of a float that holds it exactly.
    low_bits = ((last.to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1022) >> 1
    first = own // count * _ROUNDS
    keys: tl.tuple = ()
    for k in tl.static_range(_ROUNDS):
        keys = keys + (word(key, first + k),)  # noqa: RUF005 (Triton cannot unpack)
    return shuffle((own % count).to(tl.int64), count, low_bits, (last >> low_bits) + 1, keys)


@triton.jit
def _face(faces_ptr: tl.tensor, share: tl.tensor, count: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The last of each mesh's faces that starts by `share`."""
    found, longest = tl.zeros_like(count), tl.max(count, 0)
    while longest > 1:
        half = count >> 1
        found += tl.where(
            tl.load(faces_ptr + (found + half).to(tl.int64) * 4, live, 0) <= share, half, 0
        )
        count, longest = count - half, longest - (longest >> 1)
    return found


@triton.jit
def pick_rows(
    column: Member, batch: Batch, rows: Rows, choices_ptr: tl.tensor, G: tl.constexpr
) -> _Picked:
    A: tl.constexpr = G.augment  # Triton 3.6 does not take it for a constant otherwise
    line, slot, live = batch.slots + 1, rows.slot, rows.live
    key, first = key_of(batch.draws, slot, live), tl.load(column.starts_ptr + line + slot, live, 0)
    own = tl.where(live, rows.source - first, 0).to(tl.int32)
    if A.pick is None:
        source, picked = rows.source, own
    else:
        level_ptr = starts_of(batch, A.source) + slot
        first, picker = tl.load(level_ptr + line, live, 0), stream(key, A.pick.word)
        count = (tl.load(level_ptr + 1, live, _MIN_DOMAIN) - tl.load(level_ptr, live, 0)).to(
            tl.int32
        )
        if A.pick.op == _CHOOSE:
            picked = below(picker, own, count)
        elif A.pick.op == _SHUFFLE:
            picked = _shuffled(picker, own, count).to(tl.int32)
        else:
            share = (word(picker, 3 * own) >> (32 - _AREA_BITS)).to(tl.int32)
            picked = _face(choices_ptr + first * 4, share, count, live)
        source = first + picked
    return _Picked(Rows(source, live, slot, rows.filled), key, own, picked)


@triton.jit
def _point(data_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Three coordinates. In a plane, the third is 0."""
    at = data_ptr + row.to(tl.int64) * DIMS
    x, y = tl.load(at, live, 0), tl.load(at + 1, live, 0)
    return x, y, tl.load(at + 2, live, 0) if DIMS > 2 else tl.zeros_like(x)


@triton.jit
def _on_face(
    data_ptr: tl.tensor, choices_ptr: tl.tensor, rows: _Picked, G: tl.constexpr
) -> tl.tuple:
    face_ptr, live = choices_ptr + rows.rows.source * 4, rows.rows.live
    picker = stream(rows.key, G.augment.pick.word)
    a = _point(data_ptr, tl.load(face_ptr + 1, live, 0), live, G.augment.dims)
    b = _point(data_ptr, tl.load(face_ptr + 2, live, 0), live, G.augment.dims)
    c = _point(data_ptr, tl.load(face_ptr + 3, live, 0), live, G.augment.dims)
    u, v = uniform(picker, 3 * rows.own + 1, G.word), uniform(picker, 3 * rows.own + 2, G.word)
    outside = u > 1 - v  # their sum would round
    u, v = tl.where(outside, 1 - u, u), tl.where(outside, 1 - v, v)
    return (
        a[0] + u * (b[0] - a[0]) + v * (c[0] - a[0]),
        a[1] + u * (b[1] - a[1]) + v * (c[1] - a[1]),
        a[2] + u * (b[2] - a[2]) + v * (c[2] - a[2]),
    )


@triton.jit
def _drawn(values_ptr: tl.tensor, key: tl.tensor, number: tl.tensor) -> tl.tensor:
    low = tl.load(values_ptr)
    return low + tl.load(values_ptr + 1) * uniform(key, number, low.dtype)


@triton.jit
def _moved(
    p: tl.tuple, rows: _Picked, values_ptr: tl.tensor, A: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The points after step number `K`."""
    S: tl.constexpr = A.steps[K]  # as an argument, Triton 3.6 would not take it for a constant
    DIMS: tl.constexpr = A.dims
    x, y, z, key, at = p[0], p[1], p[2], rows.key, values_ptr + S.values[0]
    if S.op == _ROTATE:
        angle_ptr = at + 2 * below(key, S.word, S.values[1])
        cos, sin = tl.load(angle_ptr), tl.load(angle_ptr + 1)
        if S.axis == 0:
            y, z = cos * y + sin * z, cos * z - sin * y
        elif S.axis == 1:
            z, x = cos * z + sin * x, cos * x - sin * z
        else:
            x, y = cos * x + sin * y, cos * y - sin * x
    elif S.op == _SCALE:
        scale = _drawn(at, key, S.word)
        x, y, z = x * scale, y * scale, z * scale
    elif S.op == _SHEAR:
        x, y = x + _drawn(at, key, S.word + 1) * y, y + _drawn(at, key, S.word + 3) * x
        if DIMS > 2:
            x, y = x + _drawn(at, key, S.word + 2) * z, y + _drawn(at, key, S.word + 5) * z
            z = z + _drawn(at, key, S.word + 6) * p[0] + _drawn(at, key, S.word + 7) * p[1]
    elif S.op == _NEGATE:  # by a product, since Triton's negation of 0 is 0
        x *= -1 if S.axis == 0 else 1
        y *= -1 if S.axis == 1 else 1
        z *= -1 if S.axis == 2 else 1
    else:
        noise, first = stream(key, S.word), (rows.picked if S.by_source else rows.own) * DIMS
        x, y = x + _drawn(at, noise, first), y + _drawn(at + 2, noise, first + 1)
        if DIMS > 2:
            z += _drawn(at + 4, noise, first + 2)
    passed = passes(key, S)
    return tl.where(passed, x, p[0]), tl.where(passed, y, p[1]), tl.where(passed, z, p[2])


@triton.jit
def move_points(
    column: Member,
    tile: Tile,
    picked: _Picked,
    values: tl.tensor,
    choices: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Fill one tile of a column whose items are points."""
    A: tl.constexpr = G.augment
    DIMS: tl.constexpr = A.dims
    data_ptr, live, row = pointer(column.source, G.word), picked.rows.live, tl.arange(0, G.rows)
    if A.pick is not None and A.pick.op == _SURFACE:
        p = _on_face(data_ptr, pointer(choices, tl.int32), picked, G)
    else:
        p = _point(data_ptr, picked.rows.source, live, DIMS)
    for k in tl.static_range(len(A.steps)):
        p = _moved(p, picked, pointer(values, G.word), A, k)
    at, within = (tile.row + row) * DIMS, row < tile.rows
    for d in tl.static_range(DIMS):
        padding = tl.load(pointer(column.extra, G.word) + at + d, within & ~live) if G.filled else 0
        tl.store(pointer(column.out, G.word) + at + d, tl.where(live, p[d], padding), within)
