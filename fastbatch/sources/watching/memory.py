"""Where the values of a tensor or an array lie, and whether they are still the same."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.addresses import is_backed
from ...kernels import cuda, mapped
from ...kernels.cpu.checks import Chosen, Rows
from ...kernels.cpu.digest import digest, digest_at
from ...kernels.hashes import mix
from ...kernels.table import reach, span

_PIECE_BYTES = 2**24  # that are summed on a GPU at once, which takes three times as many
_RUNS = 4
_MAPPED_BYTES = 2**28  # a larger file is not read for edits


class Layout(NamedTuple):
    """Of a tensor or an array that has values. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, data: Any) -> Layout:
        if isinstance(data, Tensor):
            size = data.element_size()
            return cls(data.data_ptr(), data.shape, tuple([s * size for s in data.stride()]), size)
        return cls(data.__array_interface__["data"][0], data.shape, data.strides, data.itemsize)

    def range(self) -> tuple[int, int]:
        """The lowest address, and the bytes from there to past the highest."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        return self.address + low, sum(map(abs, reaches)) + self.itemsize

    def without(self, *dims: int) -> Layout:
        shape, strides = (
            tuple(value for dim, value in enumerate(each) if dim not in dims)
            for each in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)


def range_of(data: Any) -> tuple[int, int]:
    return (data.data_ptr(), span(data)) if isinstance(data, Tensor) else Layout.of(data).range()


def rows_of(data: Any, dim: int, size: int, offsets: Chosen, rows: Chosen) -> Rows | None:
    """Record each sample's part, cut along `dim`; or return None if they are too interleaved."""
    layout = Layout.of(data)
    step, row = layout.strides[dim], layout.without(dim)
    if step == 0 or (step < 0 and offsets is not None):
        return None
    low, whole = row.range()
    if whole <= max(abs(step), data.nbytes // layout.shape[dim]):
        return Rows((low, step, whole, 1, 0), size, offsets, rows)
    # The dimensions that lie outside the samples', as in `edge_index` or a frame, give the pieces.
    spans = [abs(stride) * (n > 1) for n, stride in zip(row.shape, row.strides, strict=True)]
    order = sorted(range(len(spans)), key=spans.__getitem__, reverse=True)
    for count in range(1, len(order) + 1):
        if (width := row.without(*order[:count]).range()[1]) <= abs(step):
            stride = math.gcd(*(spans[d] for d in order[:count]))
            if count == 1 or stride >= abs(step) * layout.shape[dim]:
                pieces = (whole - width) // stride + 1
                return Rows((low, step, width, pieces, stride), size, offsets, rows)
    return None


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join ranges that overlap or touch, as the views of one tensor do."""
    found: list[list[int]] = []
    for start, size in sorted(ranges):
        if found and start <= found[-1][1]:
            found[-1][1] = max(found[-1][1], start + size)
        else:
            found.append([start, start + size])
    return [(start, end - start) for start, end in found]


def mapping_of(array: Any) -> mmap.mmap | None:
    """What an array's memory belongs to, if that can be closed under it."""
    while hasattr(array, "base"):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def file_size(mapping: mmap.mmap) -> int:
    """Of the file behind a mapping; or -1 once that is closed."""
    if mapping.closed:
        return -1
    try:
        return mapping.size()
    except OSError:  # it has no file
        return len(mapping)


def is_whole(mapping: mmap.mmap, size: int) -> bool:
    return file_size(mapping) >= size


def passes(check: mapped.Check) -> bool:
    try:
        return check()
    except RuntimeError:
        return False


def mapped_state(array: Any, is_readable: Callable[[], bool]) -> object:
    """Differs once its file is written. The file may be far larger than the memory."""
    if not is_readable():
        return None
    state = None
    with contextlib.suppress(OSError, TypeError, AttributeError):  # it has no file, or none now
        status = os.stat(array.filename)
        state = status.st_size, status.st_mtime_ns
    start, size = range_of(array)
    return state, size <= _MAPPED_BYTES and digest_at(start, size)


def runs_of(data: Any) -> list[tuple[int, int]] | None:
    """The ranges that its values fill, if those are few: one, or two as in an `edge_index`."""
    if (found := range_of(data))[1] <= 2 * data.nbytes:
        return [found]
    if len(data) <= _RUNS and data.ndim > 1 and range_of(data[0])[1] <= data[0].nbytes:
        return [range_of(row) for row in data]
    return None


def values_of(data: Any) -> object:
    """A digest of a tensor or an array, without what lies in its gaps."""
    if isinstance(data, Tensor):
        return is_backed(data) and digest(data.detach())
    return hash(data.tobytes())


class OnGpus:
    """The values of tensors on GPUs, as sums that take a 512th of their size."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._pieces = list(_in_pieces(tensors))
        self._then = self._now()

    def unchanged(self) -> bool:
        return cuda.is_capturing() or self._now() == self._then

    def _now(self) -> list[int]:
        sums = list(map(_sums, self._pieces))  # all are queued before the first wait
        return [digest(each.cpu()) for each in sums]


def _in_pieces(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors' memory as bytes, in groups that are on one device and small enough to copy."""
    piece: list[Tensor] = []
    size = 0
    for tensor in sorted(tensors, key=Tensor.get_device):
        whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        for part in whole[reach(tensor) - span(tensor) : reach(tensor)].split(_PIECE_BYTES):
            if piece and (size + len(part) > _PIECE_BYTES or part.device != piece[0].device):
                yield piece
                piece, size = [], 0
            piece.append(part)
            size += len(part)
    if piece:
        yield piece


def _sums(piece: list[Tensor]) -> Tensor:
    """Each is of 4 KB, weighted so that an edit leaves it the same once in 2**32 times."""
    keys = _keys(piece[0].device)
    filling = piece[0].new_zeros(-sum(map(len, piece)) % (4 * len(keys)))
    return (torch.cat([*piece, filling]).view(torch.int32).view(-1, len(keys)) * keys).sum(1)


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.tensor([mix(i + 1) - 2**63 for i in range(1024)], device=device)
