"""What the collate kernels read: columns of rows, and levels that say whose rows they are."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

DENSE = -1  # the level "one row a sample", which needs no offsets


class Kind(enum.IntEnum):
    """Where a column's values come from. The C++ and Triton kernels use the same numbers."""

    COPY = 0  # the samples' rows of `data`
    BATCH = 1  # for each row, the position of its sample in the batch
    PTR = 2  # where each sample's rows start, and the total


class Column(NamedTuple):
    """One tensor of a batch: the rows of all samples, laid end to end along `dim` of `data`.

    Seen flat, `data` is `[outer, total, width]`. It is contiguous, except that a `DENSE` column
    may have any stride between rows. A `DENSE` column has `dim` 0 and no shifts.

    `shifts` names the levels whose running sums are added to the values: none, one for all
    values, or one for each of the `outer * width` values of a row.
    """

    name: str
    data: Tensor  # empty unless `kind` is COPY, but always of the output's dtype and device
    level: int = DENSE
    dim: int = 0
    shifts: tuple[int, ...] = ()
    kind: Kind = Kind.COPY

    @property
    def outer(self) -> int:
        return math.prod(self.data.shape[: self.dim])

    @property
    def width(self) -> int:
        return math.prod(self.data.shape[self.dim + 1 :])

    @property
    def stride(self) -> int:
        """Elements from one row to the next if the column is dense, else from one outer part."""
        if self.level == DENSE:
            return self.data.stride(0)
        return self.data.shape[self.dim] * self.width


class Table(NamedTuple):
    """A packed dataset. The kernels trust it: its offsets must lie inside its columns."""

    columns: tuple[Column, ...]
    offsets: Tensor  # int64 [samples + 1, levels], on the host: one sample is one cache line
    device: torch.device
    selection: Tensor | None = None  # int64, on the host: a subset's index -> sample

    @property
    def levels(self) -> int:
        return self.offsets.shape[1]

    @property
    def size(self) -> int:
        """How many indices are valid."""
        return self.offsets.shape[0] - 1 if self.selection is None else self.selection.shape[0]


class Plan(Protocol):
    """What the host knows of one batch. It keeps no column alive."""

    @property
    def totals(self) -> Sequence[int]:
        """The batch's rows on each level; then, so that `DENSE` indexes it, its samples."""

    def samples(self) -> list[int]:
        """The table's samples that the indices stand for."""

    def counts(self, level: int) -> list[int]:
        """Each sample's rows on `level`."""


class Collator(Protocol):
    """A table joined to one backend's collate kernel."""

    def collate(self, indices: Tensor) -> tuple[list[Tensor], Plan]:
        """Return one new tensor a column, for contiguous int64 `[B]` indices on the host."""
