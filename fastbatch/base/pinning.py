"""Pins the columns that stay on the host, so that a GPU's kernels can read them where they lie."""

from __future__ import annotations

import ctypes
import threading
import weakref

import torch
from torch import Tensor

from ..kernels import cuda
from ..kernels.table import Table
from . import addresses
from .addresses import Span

_ALIGNMENT = 16  # that the kernels may rely on
_lock = threading.RLock()
# Memory can be pinned only once, so stores that share it share its pin.
_pins: weakref.WeakSet[cuda.Pinned] = weakref.WeakSet()


def pinned(table: Table) -> Table:
    """Return the same table, pinned in place; or with copies of what cannot be."""
    tensors = [column.data for column in table.columns if column.data.is_cpu]
    if table.device.type != "cuda" or table.pins:
        return table
    pins, copies = [], dict[addresses.View, Tensor]()
    with _lock, cuda.guard(table.device):
        for stale in [pin for pin in _pins if pin.is_stale]:
            _pins.discard(stale)
            stale.undo()
        for span in addresses.spans(tensors):
            pins.append(pin := _in_place(span) or _copied(span, copies, tensors))
            pin.readers.add(table.device)
            _pins.add(pin)
    columns = [
        c._replace(data=copies.get(addresses.view_of(c.data), c.data)) for c in table.columns
    ]
    return table._replace(columns=tuple(columns), pins=tuple(pins))


def _in_place(span: Span) -> cuda.Pinned | None:
    # Whole storages, since CUDA cannot copy a tensor that is only partly pinned.
    storages = [tensor.untyped_storage() for tensor in span.tensors]
    start, end = (
        min(s.data_ptr() for s in storages),
        max(s.data_ptr() + s.nbytes() for s in storages),
    )
    for pin in list(_pins):
        if pin.start <= span.low and span.high <= pin.end:
            return pin
    if any(pin.start < end and start < pin.end for pin in list(_pins)):
        return None
    if all(tensor.is_pinned() for tensor in span.tensors):
        return cuda.Pinned(storages, start, end, registered=False)
    return cuda.Pinned.in_place(storages, start, end)


def _copied(span: Span, copies: dict[addresses.View, Tensor], every: list[Tensor]) -> cuda.Pinned:
    """Into memory that torch pins, with the same views laid over it."""
    skipped = span.low % _ALIGNMENT
    try:
        memory = torch.empty(
            skipped + span.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True
        )
    except RuntimeError as error:
        raise torch.OutOfMemoryError(
            f'resident="host" needs {addresses.nbytes(every):,} bytes of pinned host memory, and '
            f"{span.nbytes:,} of them could not be pinned. Free some memory, or train on a part at "
            "a time by fastbatch.ShardLoader."
        ) from error
    start = memory.data_ptr()
    ctypes.memmove(start + skipped, span.low, span.nbytes)
    for tensor in span.tensors:
        offset = (skipped + tensor.data_ptr() - span.low) // tensor.element_size()
        view = tensor.new_empty(0).set_(
            memory.untyped_storage(), offset, tensor.shape, tensor.stride()
        )
        copies[addresses.view_of(tensor)] = view
    return cuda.Pinned([memory.untyped_storage()], start, start + memory.nbytes, registered=False)
