"""Notices edits to samples, for much less than it costs to read them."""

from __future__ import annotations

import argparse
import copy
import types
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..base.addresses import is_backed
from ..base.arguments import as_indices, is_array, is_pandas
from ..base.libraries import is_of, is_sparse_matrix
from ..kernels.cpu import watch as native
from ..kernels.table import reach, span
from ..kernels.torch_internals import sparse_parts
from ..packing.tables_internals import arrays_in
from ..schema.containers import is_record
from ..schema.objects import ATOMS
from ..transforms.known import is_marked

KEPT_STORES = 4  # for one watched dataset: under different transforms or follow_batch
_PIECE_BYTES = 2**26
_OPENED = ("torch_geometric.transforms", "torchvision.transforms", "torch_sparse")
_NAMESPACES = Dataset, types.SimpleNamespace, argparse.Namespace


class Watch:
    """A record of some objects and all that they hold. It keeps them alive.

    It sees an item of a container replaced, a tensor's version or address change, and, since
    writes through `.data` and `.numpy()` change neither, the tensors' bytes. Those on a GPU are
    read back for that, a piece at a time.

    `cuts` has, by `id`, tensors that hold all samples of a dataset: the dimension that they are cut
    along, and the offsets. A loader over a few samples then checks only those samples' bytes.
    `views` are samples cut from tensors that another watch covers.
    """

    def __init__(
        self,
        roots: Iterable[object],
        cuts: Mapping[int, tuple[int, Tensor]] | None = None,
        views: Iterable[object] = (),
    ) -> None:
        self._containers: list[object] = []
        self._tensors: list[Tensor] = []
        self._views: list[Tensor] = []
        self._versioned: list[Tensor] = []
        self._rare: list[tuple[Any, object]] = []
        seen: set[int] = set()
        self._walk(roots, seen, deep=True)
        self._walk(views, seen, deep=False)
        # In the order of their addresses, they are read with fewer cache and TLB misses.
        for objects in (self._containers, self._tensors, self._views):
            objects.sort(key=id)
        self._contents = native.contents(self._containers)
        self._versioned += self._tensors
        self._states = native.states(self._versioned, self._views)
        self._versioned += self._views
        # Held, so that an unchanged address means that the memory behind it is still there.
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors)
        self.nbytes += sum(
            item.nbytes for item, _ in self._rare if type(item).__name__ == "ndarray"
        )
        whole, by_sample = [], []
        for tensor in self._tensors:
            if tensor.is_cpu and tensor.numel() and tensor.data_ptr():
                pieces = _pieces(tensor, *cuts[id(tensor)]) if cuts and id(tensor) in cuts else []
                by_sample += pieces
                whole += [] if pieces else [(tensor.data_ptr(), span(tensor))]
        self._whole = _digested(*_merged(whole))
        self._by_sample = [_digested(*piece) for piece in by_sample]
        on_gpus = _in_pieces(t for t in self._tensors if t.is_cuda and is_backed(t))
        self._on_gpus = [(piece, _read_back(piece)) for piece in on_gpus]

    def unchanged(self, rows: Tensor | None = None) -> bool:
        """Whether all is as it was; of the `cuts`, the bytes of these samples, or of all."""
        return (
            native.same_contents(self._containers, self._contents)
            and self.unwritten()
            and all(_state_of(item) == then for item, then in self._rare)
            and _intact(self._whole)
            and all(
                _intact(r if rows is None else r.index_select(1, rows)) for r in self._by_sample
            )
            and all(_read_back(piece) == digest for piece, digest in self._on_gpus)
        )

    def unwritten(self) -> bool:
        """Whether no in-place operation has touched a tensor, and none has moved."""
        return native.same_states(self._versioned, self._states)

    def _walk(self, roots: Iterable[Any], seen: set[int], *, deep: bool) -> None:
        pending = list(roots)[::-1]
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind in ATOMS or id(item) in seen:
                continue
            seen.add(id(item))
            if kind is Tensor and item.layout is torch.strided and not item.is_nested:
                (self._tensors if deep else self._views).append(item)
            elif isinstance(item, dict | list | tuple):
                self._containers.append(item)
                pending += reversed(item.values() if isinstance(item, dict) else item)
            elif (inner := self._opened(item)) is not None:
                pending += inner
            elif deep:
                self._walk_rare(item, pending)

    def _opened(self, item: Any) -> list[object] | None:
        """What to watch of an object, if it is of a kind whose attributes are watched."""
        if (
            isinstance(item, _NAMESPACES)
            or is_of(item, "datasets", "Dataset")
            or is_marked(item)
            or type(item).__module__.startswith(_OPENED)
        ):
            return [getattr(item, "__dict__", None)]
        if isinstance(item, Mapping):
            return [getattr(item, "__dict__", None), *item.values()]
        return (
            [getattr(item, "__dict__", None)] if is_record(item) or is_sparse_matrix(item) else None
        )

    def _walk_rare(self, item: Any, pending: list[Any]) -> None:
        if isinstance(item, Tensor) and not item.is_nested:
            # An in-place operation may give a sparse tensor new parts, and leave the old alone.
            self._versioned.append(item)
            pending += [vars(item), [part.as_subclass(Tensor) for part in self._parts(item)]]
        elif (
            is_array(item) or is_pandas(item) or isinstance(item, set | bytearray | MutableSequence)
        ):
            self._rare.append((item, _state_of(item)))
            if isinstance(item, MutableSequence) or (is_array(item) and item.dtype == object):
                pending.append(list(getattr(item, "flat", item)))

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        """The ordinary tensors that hold its data."""
        return [tensor] if tensor.layout == torch.strided else sparse_parts(tensor)


def _state_of(item: Any) -> object:
    """Equal for as long as an array, a frame or an unusual container is."""
    if isinstance(item, set | bytearray):
        return copy.copy(item)
    if isinstance(item, MutableSequence):  # a deque, say
        return [each if type(each) in ATOMS else id(each) for each in item]
    if is_pandas(item):
        parts = (*arrays_in(item), *item.axes)
        return [_state_of(part if is_array(part) else part.__array__()) for part in parts]
    if item.dtype == object:
        return item.shape, _state_of(item.ravel().tolist())
    if getattr(item, "mode", None) == "r":  # a file that is mapped, and may be far larger
        return item.shape, item.dtype
    values = item.T if item.T.flags.c_contiguous else item
    values = values if values.flags.c_contiguous else values.copy()
    return item.shape, item.dtype, item.strides, native.digest_at(values.ctypes.data, values.nbytes)


def _pieces(tensor: Tensor, dim: int, offsets: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each sample's addresses and sizes, for each outer part; none if samples interleave."""
    dim, counts = dim % tensor.dim(), offsets.diff()
    inside = offsets[0] >= 0 and offsets[-1] <= tensor.shape[dim] and counts.min() >= 0
    if not inside or dim > 1 or (dim == 1 and len(tensor) > 4):
        return []
    parts = tensor.unbind() if dim else [tensor]
    step, row = parts[0].stride(0) * tensor.element_size(), span(parts[0][:1])
    if step < row:
        return []
    sizes = ((counts - 1) * step + row) * (counts > 0)
    return [(offsets[:-1] * step + part.data_ptr(), sizes) for part in parts]


def _merged(ranges: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Join ranges that overlap or touch, as the views of one tensor do."""
    starts: list[int] = []
    ends: list[int] = []
    for start, size in sorted(ranges):
        if ends and start <= ends[-1]:
            ends[-1] = max(ends[-1], start + size)
        else:
            starts.append(start)
            ends.append(start + size)
    return as_indices(starts), as_indices(ends) - as_indices(starts)


def _digested(addresses: Tensor, sizes: Tensor) -> Tensor:
    return torch.stack([addresses, sizes, native.digests(addresses, sizes)])


def _intact(record: Tensor) -> bool:
    return torch.equal(native.digests(record[0], record[1]), record[2])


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


def _read_back(piece: list[Tensor]) -> int:
    return native.digest(torch.cat(piece).cpu())
