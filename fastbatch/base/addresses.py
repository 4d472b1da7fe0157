"""Where tensors lie in memory: which are the same, which overlap, and how many bytes they take."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.table import reach, span
from ..kernels.torch_internals import holders_of

# Here `data_ptr()` is an address. On MPS it is a buffer's handle plus an offset, and on XLA 0.
_LINEAR = ("cpu", "cuda")
View = tuple[object, ...]


def locate(tensor: Tensor) -> tuple[Hashable, int]:
    """Return the memory that a tensor lies in, and its first byte there.

    Storages can overlap, as those of NumPy's views do, but that shows only by their addresses.
    """
    storage, offset = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
    if tensor.device.type in _LINEAR:
        return tensor.device, storage.data_ptr() + offset
    return storage, offset


def is_dense(tensor: Tensor) -> bool:
    """Whether its values lie in memory of its own, by its strides."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not tensor.is_nested and not wraps


def is_backed(tensor: Tensor) -> bool:
    """Whether the tensor's storage holds all of it, and has not been freed or shrunk."""
    return tensor.untyped_storage().nbytes() >= reach(tensor)


def held_storages(tensors: Sequence[Tensor]) -> set[torch.UntypedStorage]:
    """Those of their storages in which other tensors lie too."""
    own = collections.Counter(t.untyped_storage() for t in {id(t): t for t in tensors}.values())
    return {storage for storage, count in own.items() if holders_of(storage) > count}


def held_elsewhere(tensors: Sequence[Tensor]) -> list[int]:
    """The places of those whose memory may also be reached by other ways than these tensors."""
    held = held_storages(tensors)
    return [
        i
        for i, storage in enumerate(tensor.untyped_storage() for tensor in tensors)
        if not storage.resizable() or storage in held  # it may be NumPy's memory, or a file's
    ]


class Span(NamedTuple):
    """A run of memory, and the distinct tensors that overlap in it, by their starts."""

    low: int
    high: int
    tensors: list[Tensor]

    @property
    def nbytes(self) -> int:
        return self.high - self.low

    def offset(self, tensor: Tensor) -> int:
        """Where one of the tensors starts, in its elements."""
        return (locate(tensor)[1] - self.low) // tensor.element_size()


def view_of(tensor: Tensor) -> View:
    """Equal for tensors that are the same memory, read in the same way."""
    lazy = tensor.is_conj(), tensor.is_neg()
    return *locate(tensor), tensor.shape, tensor.stride(), tensor.dtype, lazy


def spans(tensors: Iterable[Tensor]) -> list[Span]:
    """Group tensors by the runs of memory that they cover."""
    found: dict[Hashable, list[Span]] = {}
    distinct = {view_of(tensor): tensor for tensor in tensors if tensor.numel()}
    for tensor in sorted(distinct.values(), key=lambda tensor: locate(tensor)[1]):
        memory, low = locate(tensor)
        runs, high = found.setdefault(memory, []), low + span(tensor)
        if not runs or low >= runs[-1].high:
            runs.append(Span(low, high, []))
        runs[-1] = runs[-1]._replace(high=max(runs[-1].high, high))
        runs[-1].tensors.append(tensor)
    return [run for runs in found.values() for run in runs]


def nbytes(tensors: Iterable[Tensor]) -> int:
    """Count the tensors' bytes, those that overlap only once."""
    # Strided views leave gaps in their span.
    return sum(min(s.nbytes, sum(t.nbytes for t in s.tensors)) for s in spans(tensors))


def shared_spans(tensors: Iterable[Tensor]) -> list[Span]:
    """The runs of memory that are smaller than the rows in them, as under token windows."""
    alike: dict[object, list[Tensor]] = {}
    for t in tensors:
        if is_ready(t, t.device):
            alike.setdefault((t.dtype, locate(t)[1] % t.element_size()), []).append(t)
    runs = (s for group in alike.values() for s in spans(group))
    return [s for s in runs if s.nbytes < sum(t.nbytes for t in s.tensors)]


def overlap(written: Iterable[Tensor], read: Iterable[Tensor]) -> bool:
    """Whether a tensor that is to be written shares a byte with any other."""
    each: dict[Hashable, list[tuple[int, int, bool]]] = {}
    for tensors, writes in ((written, True), (read, False)):
        for tensor in tensors:
            if tensor.numel():
                memory, start = locate(tensor)
                each.setdefault(memory, []).append((start, start + span(tensor), writes))
    for ranges in each.values():
        # In this order, a tensor that overlaps another starts before some earlier one's end.
        any_end = written_end = 0
        for start, end, writes in sorted(ranges):
            if start < (any_end if writes else written_end):
                return True
            any_end, written_end = max(any_end, end), max(written_end, end * writes)
    return False


def is_ready(data: Tensor, device: torch.device) -> bool:
    """Whether the kernels on `device` can read these dense rows where they lie."""
    lazy = data.is_conj() or data.is_neg()
    return data.device == device and not lazy and data[:1].is_contiguous()
