"""Notices edits to graphs, for much less than it costs to read them."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

from ..base.addresses import is_backed
from ..base.arguments import as_indices, is_array
from ..graphs import compare
from ..graphs.pyg_internals import fields_of_data, node_counts, storage_of
from ..kernels.cpu import watch as native
from ..kernels.reference import same_bits
from ..kernels.table import reach, span
from ..schema.objects import ATOMS

KEPT_STORES = 4  # for one watched dataset: under different transforms or follow_batch
_PIECE_BYTES = 2**26
_OPENED = ("torch_geometric.transforms", "torchvision.transforms", "torch_sparse")


class Watch:
    """A record of some objects and all that they hold. It keeps them alive, a root graph aside.

    It sees an item of a container replaced, a tensor's version or address change, and, since
    writes through `.data` and `.numpy()` change neither, the tensors' bytes. Those on a GPU are
    read back for that, a piece at a time.

    `cuts` has, by `id`, tensors that hold all samples of a dataset: the dimension that they are cut
    along, and the offsets. A loader over a few samples then checks only those samples' bytes.
    `views` are graphs cut from tensors that another watch covers.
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
        self._copies: list[tuple[object, object]] = []
        # For each way to reach a graph's state: the graphs, and what it gave.
        self._states_of: dict[Any, tuple[list[Any], list[Any]]] = {
            fields_of_data: ([], []),
            vars: ([], []),
        }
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
            and self._same_graphs()
            and self.unwritten()
            and all(compare.same(now, then, same_bits) for now, then in self._copies)
            and _intact(self._whole)
            and all(
                _intact(r if rows is None else r.index_select(1, rows)) for r in self._by_sample
            )
            and all(_read_back(piece) == digest for piece, digest in self._on_gpus)
        )

    def unwritten(self) -> bool:
        """Whether no in-place operation has touched a tensor, and none has moved."""
        return native.same_states(self._versioned, self._states)

    def _same_graphs(self) -> bool:
        """Whether no graph has been given another's state, as by `__dict__.update`."""
        try:
            return all(
                all(map(operator.is_, map(state_of, map(weakref.ref.__call__, graphs)), states))
                for state_of, (graphs, states) in self._states_of.items()
            )
        except (AttributeError, TypeError):  # one has been freed
            return False

    def _state(self, graph: object, state_of: Any) -> Any:
        graphs, states = self._states_of[state_of]
        graphs.append(weakref.ref(graph))
        states.append(state_of(graph))
        return states[-1]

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
            elif kind is Data:  # its other state is not collated
                pending.append(self._state(item, fields_of_data))
                if node_counts(storage := storage_of(item)) is not None:
                    pending.append(vars(storage))
            elif isinstance(item, dict | list | tuple):
                self._containers.append(item)
                pending += reversed(item.values() if isinstance(item, dict) else item)
            elif isinstance(item, BaseData):
                pending.append(self._state(item, vars))
            elif isinstance(item, BaseStorage) or kind.__module__.startswith(_OPENED):
                pending.append(getattr(item, "__dict__", None))
            elif isinstance(item, Mapping):
                pending += [getattr(item, "__dict__", None), *item.values()]
            elif deep:
                self._walk_rare(item, pending)

    def _walk_rare(self, item: Any, pending: list[Any]) -> None:
        if isinstance(item, Tensor) and not item.is_nested:
            # An in-place operation may give a sparse tensor new parts, and leave the old alone.
            self._versioned.append(item)
            pending += [
                vars(item),
                [part.as_subclass(Tensor) for part in compare.dense_parts(item)],
            ]
        elif is_array(item) or isinstance(item, set | bytearray):
            self._copies.append((item, copy.copy(item)))
        elif isinstance(item, MutableSequence):  # a deque, say
            self._copies.append((item, copy.copy(item)))
            pending += item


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
