"""Records of Python objects and host memory, which C++ compares with what is there later.

They hold addresses. Whoever fills one keeps the objects alive, and checks an owner of memory before
that memory.
"""

from __future__ import annotations

import array
import enum
from collections.abc import Callable
from typing import TypeAlias

from ..extension import native

# Samples, as int64. A negative one counts from the end, and one out of range is an IndexError.
Chosen: TypeAlias = "array.array[int] | None"


class Aspect(enum.IntEnum):
    """What is compared. bindings_watch.cpp has the same."""

    CONTENTS = 0  # which objects a dict or a list holds
    ATTRIBUTE = 1  # which object, or which int, an attribute is; and the owner's class
    TENSOR = 2  # a plain tensor's address, shape, strides and dtype. See tensor_layout.py.
    BUFFER = 3  # the same for an array
    BYTES = 4


def _span(rows: Chosen, size: int) -> tuple[int, int, int]:
    return (0, size, size) if rows is None else (*rows.buffer_info(), size)


class Checks:
    """Checks in groups, one for each sample."""

    def __init__(self) -> None:
        self._table, self._offsets = array.array("Q"), array.array("q", [0])
        self._addresses, self._size = (0, 0), 0

    def __bool__(self) -> bool:
        return bool(self._table)

    def add(self, aspect: Aspect, address: int, detail: int = 0, held_in: int = 0) -> None:
        """`detail` is a size, or the `id` of an attribute's name.

        `held_in` is the `id` of the dict that has the attribute, which is then prefetched. It must
        be alive at `record`.
        """
        self._table.extend((aspect, address, detail, 0, 0, held_in))

    def end_group(self) -> None:
        self._offsets.append(len(self._table) // 6)

    def record(self) -> None:
        """Note the values of all groups as they are now."""
        self._addresses = self._table.buffer_info()[0], self._offsets.buffer_info()[0]
        self._size = len(self._offsets) - 1
        native.same_checks(*self._addresses, *_span(None, self._size), True)

    def unchanged(self, rows: Chosen = None) -> bool:
        return native.same_checks(*self._addresses, *_span(rows, self._size), False)

    def bound(self, without: int) -> Callable[[], bool]:
        """Return the check of the objects alone: of no bytes, and no attribute of this name."""
        rows = (self._table[at : at + 6] for at in range(0, len(self._table), 6))
        kept = (row for row in rows if row[0] != Aspect.BYTES and row[2] != without)
        return native.bound_checks(b"".join(map(bytes, kept)))


class Rows:
    """The digest of each sample's part of a tensor or an array.

    Sample `i` is `pieces` ranges, `stride` bytes apart. Each covers one row of `width` bytes, or
    with `offsets` several, and rows are `step` bytes apart.
    """

    def __init__(
        self, layout: tuple[int, int, int, int, int], size: int, offsets: Chosen, rows: Chosen
    ) -> None:
        """`layout` is the address, step, width, pieces and stride. It reads `rows`, or all."""
        self._size, self._offsets, self._values = size, offsets, array.array("q", [0]) * size
        tables = 0 if offsets is None else offsets.buffer_info()[0], self._values.buffer_info()[0]
        self._fields = array.array("q", [*layout, *tables])
        self._address = self._fields.buffer_info()[0]
        native.same_rows(self._address, *_span(rows, size), True)

    def unchanged(self, rows: Chosen) -> bool:
        return native.same_rows(self._address, *_span(rows, self._size), False)


def same_items(items: list[object], ids: array.array[int], rows: Chosen) -> bool:
    """Whether a list has the objects with these ids at these places, or at all."""
    return native.same_items(items, ids.buffer_info()[0], *_span(rows, len(ids)))
