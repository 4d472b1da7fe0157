"""Stores a column in the narrowest form that gives back the same bits."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ..base import addresses, memory
from ..kernels import cpu
from ..kernels.table import DENSE, Column, Compact, Kind
from ..kernels.words import select

# By size. A type holds only values of a wider one, and an integer type's only as integers.
_NARROW = (
    *(torch.uint8, torch.int8, torch.uint16, torch.int16, torch.bfloat16, torch.float16),
    *(torch.int32, torch.uint32, torch.float32),
)
_WIDE = torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64
_FORMS = {
    wide: [
        (narrow, Compact(wide))
        for narrow in _NARROW
        if narrow.itemsize < wide.itemsize and narrow.is_floating_point <= wide.is_floating_point
    ]
    for wide in _WIDE
}
_PIECE_BYTES = 2**22  # are narrowed at a time
_PROBE_BYTES = 2**10


def forms_of(column: Column) -> list[tuple[torch.dtype, Compact]]:
    """The dtypes that the kernels can widen to this column, and how; the smallest first."""
    dtype, shape = column.dtype, column.shape
    if column.kind not in (Kind.COPY, Kind.STACK) or column.convert or dtype not in _FORMS:
        return []
    each_part = len(column.shifts) == 1 or column.width == 1
    if column.shifts and (dtype.is_floating_point or not each_part):
        return []
    forms = list(_FORMS[dtype])
    if len(shape) == 2 and 1 < shape[1] < 2**16 and not column.dim and not column.shifts:
        forms.insert(
            0, (torch.uint8 if shape[1] < 2**8 else torch.uint16, Compact(dtype, shape[1]))
        )
    return forms


def compact_all(
    columns: list[Column],
    left: Container[int],
    rows: Mapping[int, Tensor],
    ours: Container[torch.UntypedStorage],
) -> list[int]:
    """Replace host columns by narrow copies of their `rows`, and return the places of those.

    Some are to be `left` as they are. Storages that are `ours` are used up.
    """
    if all(i in left for i in range(len(columns))):
        return []
    found = [i for i, c in enumerate(columns) if c.has_data and c.data.is_cpu and c.data.numel()]
    holders = collections.Counter(columns[i].data.untyped_storage() for i in found)
    dense = [columns[i].data for i in found if columns[i].level == DENSE and i not in rows]
    # Rows that overlap are stored once as they are.
    spans = (
        addresses.shared_spans(dense)
        if len(dense) > 1 or not all(map(Tensor.is_contiguous, dense))
        else []
    )
    windows = {addresses.view_of(tensor) for span in spans for tensor in span.tensors}
    done: dict[object, Column | None] = {}
    places = []
    for i in sorted(found, key=lambda i: columns[i].data.nbytes):  # each makes room for the next
        column, kept, view = columns[i], rows.get(i), addresses.view_of(columns[i].data)
        if i in left or (kept is None and view in windows):
            continue
        if (
            key := (
                view,
                id(kept),
                column.dim,
                bool(column.shifts),
                column.kind,
                not column.convert,
            )
        ) not in done:
            storage = column.data.untyped_storage()
            done[key] = _compacted(
                column, kept, kept is None and holders[storage] == 1 and storage in ours
            )
        if (narrow := done[key]) is not None:
            columns[i] = column._replace(data=narrow.data, compact=narrow.compact)
            places.append(i)
    return places


def _compacted(column: Column, rows: Tensor | None, consume: bool) -> Column | None:
    """Return a copy of these rows of a host column, or of all; or None if no form holds them.

    With `consume`, the column's own memory is given up as it is read, so that the peak stays.
    """
    if not (forms := forms_of(column)):
        return None
    pieces = _Pieces(column.data.view(-1) if column.dim else column.data, rows)
    consume &= pieces.count > pieces.step
    for dtype, compact in forms:
        one_hot = bool(compact.one_hot)
        # What is given up must be known to fit.
        if pieces.may_fit(dtype, one_hot) and (not consume or pieces.narrow(dtype, one_hot, None)):
            shape = pieces.count, *((1,) if one_hot else pieces.data.shape[1:])
            with memory.room(cpu.HOST, math.prod(shape) * dtype.itemsize):
                out = cpu.prefer_huge_pages(torch.empty(shape, dtype=dtype, device=cpu.HOST))
            if pieces.narrow(dtype, one_hot, out, consume):
                return column._replace(
                    data=out.view(column.shape) if column.dim else out, compact=compact
                )
    return None


class _Pieces:
    """Some rows of a tensor, or all, read a few megabytes at a time."""

    def __init__(self, data: Tensor, rows: Tensor | None) -> None:
        self.data, self._rows, self.count = data, rows, len(data if rows is None else rows)
        row_bytes = data.nbytes // len(data)
        self.step, few = max(_PIECE_BYTES // row_bytes, 1), max(_PROBE_BYTES // row_bytes, 1)
        self._probes = [self._piece(0, few)]  # and then the piece that a form has failed on

    def may_fit(self, dtype: torch.dtype, one_hot: bool) -> bool:
        return all(cpu.narrow(probe, dtype, one_hot, None) for probe in self._probes)

    def narrow(
        self, dtype: torch.dtype, one_hot: bool, out: Tensor | None, consume: bool = False
    ) -> bool:
        for start in range(0, self.count, self.step):
            values, end = self._piece(start, self.step), start + self.step
            if not cpu.narrow(
                values, dtype, one_hot, out if out is None or not start else out[start:]
            ):
                self._probes[1:] = [values]
                return False
            if consume:
                cpu.release(self.data[:end])
        return True

    def _piece(self, start: int, size: int) -> Tensor:
        if self._rows is None:
            piece = self.data if size >= self.count else self.data[start : start + size]
            return piece.resolve_neg().contiguous()
        return select(self.data, 0, self._rows[start : start + size])
