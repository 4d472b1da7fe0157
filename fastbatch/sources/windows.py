"""Keeps samples that are overlapping windows of one sequence as rows of one tensor.

It goes by their values, so a `__getitem__` that copies or converts its slices is served too. Each
sample is compared with the one before it, and starts anew where they do not overlap.
"""

from __future__ import annotations

import collections
import ctypes
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.reference import same_bits
from ..kernels.table import Table
from ..kernels.words import as_words
from ..schema.columns import describe
from ..schema.recipe import Packed

ADVICE = (
    "Pass the windows as a view instead, such as tokens.unfold(0, length, stride), or for [N, C] "
    "data x.unfold(0, length, stride).transpose(1, 2), with the time first in each row. Rows "
    "that overlap are then stored once, and need no pad_values."
)
_LEAST_GAIN = 2
_WIDE = 32  # values; a shorter row that starts out constant is more likely a label


def shift_of(rows: Tensor, places: Tensor) -> int:
    """By how many values a flat row is ahead of that of the sample before it, or else its width."""
    flat = as_words(rows.flatten(1).contiguous().cpu()) if rows.dim() > 1 else rows.new_empty(0, 1)
    size, found = flat.element_size(), collections.Counter[int]()
    each = (
        [ctypes.string_at(row.data_ptr(), row.nbytes) for row in flat] if flat.shape[1] > 1 else []
    )
    for (before, after), apart in zip(
        itertools.pairwise(each), places.diff().tolist(), strict=False
    ):
        at = before.find(after[: len(after) // 2], size)
        if at > 0 and apart > 0 and not at % (size * apart) and after.startswith(before[at:]):
            found[at // size // apart] += 1
    return next((s for s, count in found.most_common(1) if 4 * count >= len(each)), flat.shape[1])


def overlaps(rows: Tensor, places: Tensor) -> bool:
    """Whether the rows are windows, with the time first or last. Constant rows are not."""
    if rows.dim() < 2 or _is_constant(rows):
        return False
    return any(shift_of(each, places) < rows[0].numel() for each in (rows, rows.movedim(-1, 1)))


def shifts_of(tensors: Sequence[Tensor], places: Tensor) -> list[int] | None:
    """Each column's shift, if the first few samples overlap enough. A constant row has 0."""
    shifts = [shift_of(tensor, places) for tensor in tensors]
    pairs = zip(shifts, tensors, strict=True)
    shifts = [0 if shift >= _WIDE and _is_constant(tensor) else shift for shift, tensor in pairs]
    kept = sum(shift * t.element_size() for shift, t in zip(shifts, tensors, strict=True))
    return (
        shifts if any(shifts) and _LEAST_GAIN * kept <= sum(t[0].nbytes for t in tensors) else None
    )


def _is_constant(rows: Tensor) -> bool:
    return same_bits(rows[1:], rows[:-1])


class UnlikeError(Exception):
    """The samples differ in their schema, or have stopped overlapping."""


class Growing:
    """A vector in one buffer. Many small ones would each keep a freed part's memory from reuse."""

    def __init__(self) -> None:
        self.values = self._buffer = torch.empty(0, device=HOST)

    def append(self, more: Tensor) -> None:
        start, end = len(self.values), len(self.values) + len(more)
        if end > len(self._buffer):
            self._buffer = more.new_empty(2 * end)
            self._buffer[:start] = self.values
        self._buffer[start:end] = more
        self.values = self._buffer[:end]


def joined(parts: Iterable[tuple[Packed, Tensor]], shifts: list[int]) -> tuple[Packed, Tensor]:
    """Join dense parts, each given with its samples' positions. Return each sample's row too.

    Where a sample starts anew, the rows before its own are of no sample.
    """
    model: Packed | None = None
    pieces, rows = [Growing() for _ in shifts], Growing()
    last: list[Tensor] = []  # the sample before the part, and its position
    for packed, places in parts:
        model = model or packed
        if _schema(packed) != _schema(model):
            raise UnlikeError
        flats = [as_words(c.data.reshape(len(places), -1)) for c in packed.table.columns]
        if last:
            *flats, places = (torch.cat(pair) for pair in zip(last, [*flats, places], strict=True))
        own = _rows(flats, places, shifts)
        for kept, flat, shift in zip(pieces, flats, shifts, strict=True):
            if not last:
                kept.append(flat[0])
            kept.append(_new_values(flat, own, shift))
        rows.append(own[1:] + rows.values[-1] if last else own)
        last = [t[-1:] for t in (*flats, places)]
        plain = len(rows.values) * sum(flat[0].nbytes for flat in flats)
        if (
            int(rows.values[-1])
            * sum(s * f.element_size() for s, f in zip(shifts, flats, strict=True))
            > plain
        ):
            raise UnlikeError
    assert model is not None
    size, columns = int(rows.values[-1]) + 1, []
    for column, kept, shift in zip(model.table.columns, pieces, shifts, strict=True):
        row = column.data[0].contiguous()
        values = kept.values.clone().view(row.dtype)
        columns.append(
            column._replace(data=values.as_strided((size, *row.shape), (shift, *row.stride())))
        )
    offsets = torch.empty(size + 1, 0, dtype=torch.int64, device=HOST)
    return Packed(
        Table(tuple(columns), offsets, model.table.device), model.recipe
    ), rows.values.clone()


def _new_values(flat: Tensor, rows: Tensor, shift: int) -> Tensor:
    """What follows the first sample's values, if the samples have these rows."""
    values, steps = flat.new_zeros(int(rows[-1]) * shift), rows.diff()
    for step in steps.unique().tolist():
        chosen, new = (steps == step).nonzero()[:, 0] + 1, min(step * shift, flat.shape[1])
        at = rows[chosen, None] * shift - torch.arange(new, 0, -1, device=HOST)
        values[at] = flat[chosen, flat.shape[1] - new :]
    return values


def _rows(flats: list[Tensor], places: Tensor, shifts: list[int]) -> Tensor:
    """The samples' rows, from 0: as far apart as their positions are, if they overlap so."""
    gap = max(
        -(-flat.shape[1] // shift) for flat, shift in zip(flats, shifts, strict=True) if shift
    )
    if any(not shift and not _is_constant(flat) for flat, shift in zip(flats, shifts, strict=True)):
        raise UnlikeError
    apart = places.diff()
    steps = torch.full_like(apart, gap)
    for step in apart[(apart >= 0) & (apart < gap)].unique().tolist():
        agree = apart == step
        for flat, shift in zip(flats, shifts, strict=True):
            shared = max(flat.shape[1] - step * shift, 0)
            before, after = flat[:-1, step * shift :], flat[1:, :shared]
            if not torch.equal(before, after):
                agree &= (before == after).all(1).cpu()
        steps[agree] = step
    return torch.cat([steps.new_zeros(1), steps.cumsum(0)])


def _schema(packed: Packed) -> object:
    table, recipe = packed
    return (
        recipe.tree,
        recipe.objects,
        packed.planned,
        table.device,
        list(map(describe, table.columns)),
    )
