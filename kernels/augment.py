"""What the collate kernels do to each sample of a column while they gather it.

The kernels compute no sine, root or logarithm, since no two processors round those alike. They
read them from tables that the host has made, so every backend gives the same bits.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .draws import Draws

AREA_BITS = 30  # of a mesh's area, in `Op.FACE`


class Op(enum.IntEnum):
    """What a step does. `w` are its words, and `u(w)` is `values[0] + values[1] * uniform(w)`."""

    # Of images.
    CROP = 0  # from `corner + below(w[0:2], corners)` on; `padding` says what lies outside
    FLIP = 1  # along `axis`: 0 is the height
    ERASE = 2  # fills a box, whose `height << 16 | width` w[0] picks of its choices, at w[1:3]
    # Of points.
    ROTATE = 3  # about `axis`, by the cosine and sine that w[0] picks of its values
    SCALE = 4  # by u(w[0])
    SHEAR = 5  # adds u(w[3 * i + j]) times coordinate j to each other coordinate i
    NEGATE = 6  # the coordinate `axis`
    JITTER = 7  # adds u of the stream w[0:2] to each coordinate, which has two values of its own
    # These pick each row of the output by the stream w[0:2].
    CHOOSE = 8  # with replacement
    SHUFFLE = 9  # one order of kernels/order.py after another
    FACE = 10  # the row of a face, picked by its area
    SURFACE = 11  # a point on that same face


class Padding(enum.IntEnum):
    """torchvision's padding modes. None reaches further than the image is large."""

    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


@dataclass(frozen=True)  # it is a constant of the Triton kernel, so it holds only plain ints
class Step:
    op: int
    word: int = 0  # the number of its first word
    gates: tuple[int, ...] = ()  # see `passes` in kernels/draws.py; a sample that fails skips it
    axis: int = 0
    size: tuple[int, int] = (0, 0)  # of the image that it is given
    corner: tuple[int, int] = (0, 0)
    corners: tuple[int, int] = (1, 1)
    padding: int = int(Padding.EDGE)
    # Where its entries of each table start, and how many it has to pick from. A step that fills
    # picks each pixel's value by the stream w[3:5].
    values: tuple[int, int] = (0, 0)
    choices: tuple[int, int] = (0, 0)
    by_source: bool = False  # whether JITTER came before the picking: copies then move together

    @property
    def fills(self) -> bool:
        return self.op == Op.ERASE or (self.op == Op.CROP and self.padding == Padding.CONSTANT)


class Images(NamedTuple):
    """For a `DENSE` column. Each pixel of the output is traced back through the steps.

    It ends at a value of the data, which is looked up, or else converted by moments that are laid
    out as the output is. Or it ends at a step that fills, with one of that step's values.
    """

    steps: tuple[Step, ...]
    shape: tuple[int, ...]  # of a sample of the output: any channels, a height and a width
    strides: tuple[int, int, int]  # of the channels, the height and the width in a row of the data
    values: Tensor  # [channels, entries] of the output's dtype, on its device
    choices: Tensor  # int32, likewise
    lookups: int = 0  # if not 0, so many of a channel's values are indexed by the data's bits
    channels_last: bool = False
    # None, or for each channel the float32 `a, b, c, d` for which `(x * a + x * b - c) / d` has the
    # very bits that each uint8 `x` looks up. A backend may compute that instead.
    formulas: tuple[tuple[float, ...], ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def channels(self) -> int:
        return math.prod(self.shape[:-2])


class Points(NamedTuple):
    """For a column on a level, along `dim` 0. Steps take float32 or float64 `[rows, 2 or 3]`.

    If its rows are picked, its level is the output's, and `source` is the level to pick from.
    """

    steps: tuple[Step, ...]
    values: Tensor  # of the data's dtype, on the output's device
    # int32 [faces, 4]: the share of its mesh's area that comes before a face, and its corners' rows
    choices: Tensor
    pick: Step | None = None
    source: int = 0


class Batched(NamedTuple):
    """For a `DENSE` column: other kernels go on where the collate kernel has ended."""

    first: Images | None
    function: Callable[[Tensor, Draws], Tensor]  # which may overwrite its batch
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False


Augment: TypeAlias = Images | Points | Batched
