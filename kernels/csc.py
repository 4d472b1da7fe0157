"""One type of edges, by their targets: the compressed sparse columns that sampling reads."""

from __future__ import annotations

import bisect
import itertools
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .extension import WHY_ABSENT, native

MAX_NODES = 2**31 - 1  # of one type; and the most edges that end in one node
INDEX_TYPES = torch.uint8, torch.int16, torch.int32, torch.int64
Indices: TypeAlias = tuple[int, int, int]  # of cpu/neighbors.h


class CSC(NamedTuple):
    """The edges into node `i` are `colptr[i]` to `colptr[i + 1]`, in their original order."""

    colptr: Tensor
    row: Tensor  # each edge's source
    perm: Tensor | None  # each edge's column in `edge_index`, unless that was sorted so
    degrees: tuple[int, ...]  # all that occur but 0, the highest first
    nodes: tuple[int, ...]  # how many have each of those


class MostEdges:
    """The most edges that one hop can sample for some number of nodes."""

    def __init__(self, csc: CSC, fanout: int, replace: bool) -> None:
        each = [d if fanout < 0 else fanout if replace else min(d, fanout) for d in csc.degrees]
        edges = (count * nodes for count, nodes in zip(each, csc.nodes, strict=True))
        self._each, self._nodes = [*each, 0], [0, *itertools.accumulate(csc.nodes)]
        self._edges = [0, *itertools.accumulate(edges)]

    def of(self, nodes: int, repeats: int = 0) -> int:
        """Up to `repeats` of the nodes are the same as an earlier one."""
        at = bisect.bisect_right(self._nodes, distinct := nodes - repeats) - 1
        rest = (distinct - self._nodes[at]) * self._each[at]
        return self._edges[at] + rest + repeats * self._each[0]


def narrowest(most: int) -> torch.dtype:
    return next(dtype for dtype in INDEX_TYPES if most <= torch.iinfo(dtype).max)


def indices(vector: Tensor | None) -> Indices:
    return (0, 0, 0) if vector is None else (vector.data_ptr(), vector.itemsize, vector.stride(0))


def to_csc(row: Tensor, col: Tensor, sources: int, targets: int) -> CSC:
    """`row` and `col` are in range, and of `INDEX_TYPES`. The result is on their device."""
    build = _by_counting if row.is_cpu and not WHY_ABSENT else _by_sorting
    colptr, row, perm = build(row, col, targets, narrowest(len(row)), narrowest(sources - 1))
    degrees, nodes = colptr.diff().unique(return_counts=True)
    found = (tuple(each[degrees > 0].flip(0).tolist()) for each in (degrees, nodes))
    return CSC(colptr, row, perm, *found)


def _by_counting(
    row: Tensor, col: Tensor, targets: int, of_edges: torch.dtype, of_nodes: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """It needs no memory but the result's."""
    colptr = row.new_empty(targets + 1, dtype=of_edges)
    sources, perm = (row.new_empty(len(row), dtype=dtype) for dtype in (of_nodes, of_edges))
    for each in colptr, sources, perm:
        native.prefer_huge_pages(each.data_ptr(), each.nbytes)
    arrays = map(indices, (row, col, colptr.zero_(), sources, perm))
    return colptr, sources, None if native.to_csc(*arrays, len(row), targets) else perm


def _by_sorting(
    row: Tensor, col: Tensor, targets: int, of_edges: torch.dtype, of_nodes: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    row, col = row.to(of_nodes, copy=True), col.int()
    colptr = torch.bincount(col + 1, minlength=targets + 1).cumsum(0).to(of_edges)
    if bool((col[:-1] <= col[1:]).all()):
        return colptr, row, None
    perm = col.argsort(stable=True)
    return colptr, row[perm], perm.to(of_edges)
