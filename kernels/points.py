"""`Points` of kernels/augment.py in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from .augment import AREA_BITS, Op, Points, Step
from .draws import below, passes, stream, uniform, word
from .hashes import ROUNDS, feistel
from .order import MIN_DOMAIN
from .words import select


def augmented(
    points: Points, data: Tensor, keys: Tensor, rows: Tensor, first: Tensor, count: Tensor
) -> Tensor:
    """Make rows of the output. For each there is its sample's key, its number in that sample,
    and where the rows that it may pick start and how many they are.
    """
    pick, picked = points.pick, rows
    if pick is not None:
        own = stream(keys, pick.word)
        if pick.op == Op.CHOOSE:
            picked = below(word(own, rows), count)
        elif pick.op == Op.SHUFFLE:
            picked = _shuffled(own, rows, count)
        else:
            picked = _face(points.choices, word(own, 3 * rows) >> 32 - AREA_BITS, first, count)
    if pick is not None and pick.op == Op.SURFACE:
        a, b, c = data[points.choices[first + picked, 1:].long()].unbind(1)
        u, v = (word(own, 3 * rows + k)[:, None] for k in (1, 2))
        outside = (u >> 8) + (v >> 8) > 2**24
        u, v = uniform(u, data.dtype), uniform(v, data.dtype)
        u, v = torch.where(outside, 1 - u, u), torch.where(outside, 1 - v, v)
        out = a + u * (b - a) + v * (c - a)
    else:
        out = select(data, 0, first + picked)
    for step in points.steps:
        moved = _moved(points, step, list(out.unbind(1)), keys, picked if step.by_source else rows)
        out = torch.where(passes(keys, step.gates)[:, None], torch.stack(moved, 1), out)
    return out


def _shuffled(keys: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    last = count.clamp(min=MIN_DOMAIN) - 1
    low_bits = sum((last >> bit > 0).long() for bit in range(32)) // 2
    network = [word(keys, rows // count * ROUNDS + k) for k in range(ROUNDS)]
    values, walking = rows % count, torch.ones_like(rows, dtype=torch.bool)
    while walking.any():
        moved = feistel(values, low_bits, (last >> low_bits) + 1, network)
        values = torch.where(walking, moved, values)
        walking = values >= count
    return values


def _face(choices: Tensor, share: Tensor, first: Tensor, count: Tensor) -> Tensor:
    """The last of each mesh's faces that starts by `share`."""
    found = torch.zeros_like(share)
    while (count > 1).any():
        half = count >> 1
        found += half * (choices[first + found + half, 0] <= share)
        count = count - half
    return found


def _moved(points: Points, step: Step, p: list[Tensor], keys: Tensor, rows: Tensor) -> list[Tensor]:
    values, dims = points.values[step.values[0] :], range(len(p))

    def drawn(words: Tensor, at: int = 0) -> Tensor:
        return values[at] + values[at + 1] * uniform(words, values.dtype)

    if step.op == Op.ROTATE:
        at = 2 * below(word(keys, step.word), step.values[1])
        cos, sin, i, j = values[at], values[at + 1], (step.axis + 1) % 3, (step.axis + 2) % 3
        p[i], p[j] = cos * p[i] + sin * p[j], cos * p[j] - sin * p[i]
    elif step.op == Op.SCALE:
        p = [each * drawn(word(keys, step.word)) for each in p]
    elif step.op == Op.SHEAR:
        terms = [[drawn(word(keys, step.word + 3 * i + j)) * p[j] for j in dims] for i in dims]
        p = [sum((terms[i][j] for j in dims if j != i), p[i]) for i in dims]
    elif step.op == Op.NEGATE:
        p[step.axis] = -p[step.axis]
    else:
        own = stream(keys, step.word)
        p = [p[i] + drawn(word(own, rows * len(p) + i), 2 * i) for i in dims]
    return p
