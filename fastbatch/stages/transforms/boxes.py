"""The sizes of the boxes that `RandomErasing` and `RandomResizedCrop` draw, as a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.cpu import HOST
from ...kernels.resize import TRIES

_GRID = 256  # areas, and as many ratios


class Boxes(NamedTuple):
    """torchvision draws an area and a ratio until the box fits, up to ten times."""

    sizes: Tensor  # int64 [boxes, 2]: those of an even grid of areas and ratios that fit
    found: float  # the probability that one of the tries does


def boxes(
    area: int, scale: Sequence[float], ratio: Sequence[float], least: int, most: Sequence[int]
) -> Boxes:
    """A box's first side is `ratio` times its second. Both are from `least` to `most`."""
    sizes = sides_of(area, scale, ratio).round().long()
    sizes = sizes[((sizes >= least) & (sizes <= sizes.new_tensor(most))).all(1)]
    return Boxes(sizes, 1 - (1 - len(sizes) / _GRID**2) ** TRIES)


def sides_of(area: float, scale: Sequence[float], ratio: Sequence[float]) -> Tensor:
    """Float64 `[boxes, 2]`, for an even grid of areas and ratios."""
    areas = area * midpoints(scale[0], scale[1], _GRID)[:, None]
    ratios = midpoints(math.log(ratio[0]), math.log(ratio[1]), _GRID).exp()
    return torch.stack([areas * ratios, areas / ratios], 2).sqrt().view(-1, 2)


def midpoints(low: float, high: float, count: int) -> Tensor:
    """Of `count` equal parts of a range, as float64."""
    parts = torch.arange(count, dtype=torch.float64, device=HOST)
    return low + (parts + 0.5) * ((high - low) / count)
