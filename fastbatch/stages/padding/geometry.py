"""Padding that a model may divide by: no two dummy nodes coincide, and no dummy edge has length 0.

The mask cannot help there, since a gradient of 0 times an infinite one is NaN.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.cpu import HOST
from ...kernels.table import Column, Spread
from ...schema.graph_fields import POSITIONS

_POSITION_WORDS = {*POSITIONS, "position", "coordinates", "xyz", "loc", "r"}
_FEATURE_PARTS = ("feat", "attr", "label")
_LENGTH_WORDS = {"r", "d", "rij", "dij"}
_LENGTH_PARTS = ("dist", "len", "vec")
_SPACING = 1.5  # about a chemical bond, in angstroms


def position_keys(fields: dict[str, Column]) -> list[str]:
    """Which of a graph's fields hold coordinates: by their keys, or else all that could."""
    level = fields["ptr"].level if "ptr" in fields else None
    own = {key: column for key, column in fields.items() if column.level == level}
    if named := [key for key, column in own.items() if are_positions(key, column)]:
        return named
    # Beside atomic numbers or hidden features, `x` is what equivariant models call coordinates.
    features = {"y"} if own.keys() & {"z", "h"} else {"x", "y"}
    return [
        key
        for key, column in own.items()
        if _are_points(column) and column.shape[-1] in (2, 3) and column.dtype.is_floating_point
        if key not in features and not any(part in key for part in _FEATURE_PARTS)
    ]


def are_positions(key: str, column: Column) -> bool:
    """Of a field of nodes, by its key."""
    dtype = column.dtype
    named = key in POSITIONS or (
        column.shape[-1] in (2, 3) and not _POSITION_WORDS.isdisjoint(_words(key))
    )
    numbers = dtype.is_floating_point or dtype in (torch.int32, torch.int64)
    return named and numbers and _are_points(column)


def _are_points(column: Column) -> bool:
    """`[nodes, axes]`, or `[nodes, conformers, axes]`."""
    plain = column.has_data and not column.dim and not column.shifts
    return plain and len(column.shape) > 1 and column.shape[-1] > 0


def are_edges(column: Column) -> bool:
    pairs = column.data.shape[:-1] == (2,) and bool(column.dim and column.shifts)
    return pairs and not column.dtype.is_floating_point


def are_lengths(key: str) -> bool:
    """Of a field of edges."""
    return any(part in key for part in _LENGTH_PARTS) or not _LENGTH_WORDS.isdisjoint(_words(key))


def _words(key: str) -> list[str]:
    return key.lower().split("_")


def positions(column: Column, rows: int, own: int, types: int) -> Tensor:
    """A walk through a lattice that ends by its corner. Each point is a neighbour of the last.

    Of several `types` of nodes, this one, number `own`, has planes of the lattice to itself. The
    corner is the origin, unless the dtype would then round two points to one.
    """
    shape, dtype = column.shape[1:], column.dtype
    out, axes = torch.zeros(rows, *shape, dtype=dtype, device=HOST), min(shape[-1], 3)
    exact = int(1 / torch.finfo(dtype).eps / _SPACING) if dtype.is_floating_point else 2**62
    side = max(round(rows ** (1 / axes)), 2)
    side += side**axes < rows
    if side * types > 2 * exact:
        raise ValueError(
            f"A padded batch may have {rows:,} dummy nodes, but {column.name} is {dtype}, which "
            f"keeps only {(2 * exact // types) ** axes:,} of them apart. Store it as float32, or "
            "pass a max_nodes of at most that."
        )
    steps = torch.arange(rows, device=HOST).flip(0)
    lines = steps[:, None] // side ** torch.arange(axes, device=HOST)
    points = torch.where(lines // side % 2 == 0, lines % side, side - 1 - lines % side)
    points[:, -1] = points[:, -1] * types + own
    points -= max(side * types - exact, 0)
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
