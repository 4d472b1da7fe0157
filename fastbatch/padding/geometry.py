"""Padding that a model may divide by: no two dummy nodes coincide, and no dummy edge has length 0.

The mask cannot help there, since a gradient of 0 times an infinite one is NaN.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.table import Column, Spread
from ..schema.graph_fields import POSITIONS

_POSITION_WORDS = {*POSITIONS, "position", "coordinates", "xyz", "loc", "r"}
_LENGTH_WORDS = {"r", "d", "rij", "dij"}
_LENGTH_PARTS = ("dist", "len", "vec")
_SPACING = 1.5  # about a chemical bond, in angstroms


def are_positions(key: str, column: Column) -> bool:
    """Of a field of nodes: `[nodes, axes]`, or `[nodes, conformers, axes]`."""
    shape, dtype = column.shape, column.dtype
    if not column.has_data or len(shape) < 2 or column.dim or column.shifts or not shape[-1]:
        return False
    named = key in POSITIONS or (
        shape[-1] in (2, 3) and not _POSITION_WORDS.isdisjoint(_words(key))
    )
    return named and (dtype.is_floating_point or dtype in (torch.int32, torch.int64))


def are_edges(column: Column) -> bool:
    pairs = column.data.shape[:-1] == (2,) and bool(column.dim and column.shifts)
    return pairs and not column.dtype.is_floating_point


def are_lengths(key: str) -> bool:
    """Of a field of edges."""
    return any(part in key for part in _LENGTH_PARTS) or not _LENGTH_WORDS.isdisjoint(_words(key))


def _words(key: str) -> list[str]:
    return key.lower().split("_")


def positions(column: Column, rows: int, own: int, types: int) -> Tensor:
    """A walk through a lattice that ends by the origin. Each point is a neighbour of the last.

    Of several `types` of nodes, this one, number `own`, has planes of the lattice to itself. The
    walk turns back before the dtype would round two points to one.
    """
    shape, dtype = column.shape[1:], column.dtype
    out, axes = torch.zeros(rows, *shape, dtype=dtype, device=HOST), min(shape[-1], 3)
    exact = int(1 / torch.finfo(dtype).eps / _SPACING) if dtype.is_floating_point else rows * types
    side = max(min(math.ceil(rows ** (1 / axes)), exact // types), 2)
    turn = side**axes - 1
    steps = turn - (torch.arange(rows, device=HOST).flip(0) % (2 * turn) - turn).abs()
    lines = steps[:, None] // side ** torch.arange(axes, device=HOST)
    points = torch.where(lines // side % 2 == 0, lines % side, side - 1 - lines % side)
    points[:, -1] = points[:, -1] * types + own
    out[..., :axes] = points.view(rows, *[1] * (len(shape) - 1), axes).double() * _SPACING
    return out


def paired(column: Column, nodes: int, ends: tuple[int, ...]) -> Column:
    """Let dummy edges join pairs of dummy nodes. `ends` has 0 for a source and 1 for a target.

    No edge then follows another, so they add no triplets to a model such as DimeNet.
    """
    if nodes - 1 > (most := torch.iinfo(column.dtype).max):
        raise ValueError(
            f"In a padded batch {column.name} points to node {nodes - 1}, but {column.dtype} "
            f"holds up to {most}. Store it as int64, or use a smaller budget."
        )
    spread = tuple([Spread(end, nodes - 1 + end, 2) for end in ends])
    return column._replace(shifts=column.shifts[:1] * len(ends), spread=spread)


def ones(column: Column, rows: int) -> Tensor:
    shape = [rows if d == column.dim else size for d, size in enumerate(column.shape)]
    return torch.ones(shape, dtype=column.dtype, device=HOST)
