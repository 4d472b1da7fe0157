"""Padding that a model may divide by: no two dummy nodes coincide, and no dummy edge has length 0.

The mask cannot help there, since a gradient of 0 times an infinite one is NaN.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.table import Column

POSITIONS = ("pos", "positions", "coords", "coord")  # the keys of coordinates
LENGTHS = ("dist", "len", "vec")  # parts of the keys of edges' lengths, with or without those
_SPACING = 1.5  # about a chemical bond, in angstroms


def are_positions(column: Column) -> bool:
    data = column.data
    return column.has_data and data.is_floating_point() and data.dim() == 2 and column.dim == 0


def positions(column: Column, rows: int) -> Tensor:
    """Points of a lattice. The last is the origin, and each one before it is a little further."""
    out = torch.zeros(rows, column.width, dtype=column.dtype, device=HOST)
    if axes := min(column.width, 3):
        line = torch.arange(math.ceil(rows ** (1 / axes)) + 1, device=HOST)
        points = torch.cartesian_prod(*[line] * axes).view(-1, axes)
        nearest = points.square().sum(1).argsort(stable=True)[:rows]
        out[:, :axes] = points[nearest.flip(0)] * _SPACING
    return out


def edges(column: Column, rows: int, sources: int, targets: int) -> Tensor:
    """From the last but one of `sources` nodes to the last of `targets`."""
    if max(sources, targets) - 1 > (most := torch.iinfo(column.dtype).max):
        raise ValueError(
            f"In a padded batch {column.name} points to node {max(sources, targets) - 1}, but "
            f"{column.dtype} holds up to {most}. Store it as int64, or use a smaller budget."
        )
    ends = torch.tensor([[sources - 2], [targets - 1]], dtype=column.dtype, device=HOST)
    return ends.repeat(1, rows)


def ones(column: Column, rows: int) -> Tensor:
    shape = [rows if d == column.dim else size for d, size in enumerate(column.data.shape)]
    return torch.ones(shape, dtype=column.dtype, device=HOST)
