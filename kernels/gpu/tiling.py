"""How much of a column one program of the collate kernel fills."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from triton import next_power_of_2

from ..augment import Images
from ..table import Kind
from .tiles import Code, Group

_SECTOR = 32  # bytes
_LINE = 128
# About a thread's instructions: for a program, for each of its rows, and for each of its items.
_COSTS = 150, 35, 12


class Tuning(NamedTuple):
    """The collate kernel's programs. `python -m benchmarks.sweep` finds the best for a GPU."""

    warps: int
    # What a thread writes. More of it spreads a program's set-up further, but takes registers.
    thread_bytes: int
    measured_on: str | None = None


TUNING = Tuning(**json.loads(Path(__file__).with_name("tuning.json").read_text()))


def tiled(group: Group, widths: Sequence[int]) -> tuple[int, int, list[int]]:
    """Return a tile's most items and most rows, and the items that it has in each column."""
    threads, word = 32 * TUNING.warps, group.out_word.primitive_bitwidth // 8
    items, rows = TUNING.thread_bytes // (group.words * max(word, 4)), TUNING.thread_bytes // 16
    if group.kind == Kind.SCATTER:  # its rows are the pairs that are placed at a time
        return 2 * threads * items, 2 * threads, [2 * threads * items] * len(widths)
    # A row or an item that needs more than an address needs more registers, and a mask is small.
    small = group.kind in (Kind.PTR, Kind.COUNTS, Kind.MASK) or (group.stacked and word == 1)
    if group.augment is not None:
        rows = 1 if group.augment.pick is not None else rows // 2
    elif group.dense or group.side >= 0 or small:
        rows //= 2
    items //= 4 if group.lanes and not group.single else 1 + (group.normalized or group.filled)
    shapes = [
        (threads << i, threads << r)
        for i in range(max(items, 1).bit_length())
        for r in range(min(max(rows, 1).bit_length(), i + 1))
        if r == i or not group.single
    ]

    def lengths(shape: tuple[int, int]) -> list[int]:
        return [_length(*shape, width, _SECTOR // (group.words * word)) for width in widths]

    def cost(shape: tuple[int, int]) -> float:
        """Of one row of each column."""
        program = _COSTS[0] + (_COSTS[1] * shape[1] + _COSTS[2] * shape[0]) / threads
        return program * sum(w / n for w, n in zip(widths, lengths(shape), strict=True))

    best = min(shapes, key=cost)
    return *best, lengths(best)


def _length(items: int, rows: int, width: int, multiple: int) -> int:
    """The most items, in whole sectors, that touch no more than `rows` wherever a tile starts."""
    if rows * width <= items:
        return rows * width
    return min(items, (rows - 1) * width // max(multiple, 1) * max(multiple, 1))


def tiled_images(images: Images, code: Code) -> Code:
    """Add how an image is seen as planes of lines, and the block of those that is a tile."""
    (channels, height, width), size = code.shape, images.dtype.itemsize
    planes, lines, items = (1, height, width * channels) if images.channels_last else code.shape
    if items * size % 16:  # a line would end inside a store
        lines, items = 1, lines * items
    depth = max(count for count in (1, 2, 3, 4) if planes % count == 0)
    each = TUNING.thread_bytes // (4 if images.lookups else 8) // depth
    pixels = 32 * TUNING.warps << max(each.bit_length() - 1, 0)
    blocks = [
        (depth, min(pixels >> bits, next_power_of_2(lines)), min(1 << bits, next_power_of_2(items)))
        for bits in range(pixels.bit_length() - 1, -1, -1)
        if 1 << bits >= min(_LINE // size, items, pixels)
    ]
    code = dataclasses.replace(code, matrix=(planes, lines, items))
    return min((dataclasses.replace(code, block=block) for block in blocks), key=image_tiles)


def image_tiles(code: Code) -> int:
    return math.prod(-(-size // part) for size, part in zip(code.matrix, code.block, strict=True))
