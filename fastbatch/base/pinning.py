"""Pins the columns that stay on the host, so that a GPU's kernels can read them where they lie."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from ..kernels import cuda, pins
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Table
from . import addresses, backends, memory
from .addresses import Span

_ALIGNMENT = 16  # that the kernels may rely on


def pinned(table: Table) -> Table:
    """Return the same table, pinned in place; or with copies of what cannot be."""
    if table.device.type != "cuda" or table.pins:
        return table
    tensors = [column.data for column in table.columns if column.data.is_cpu]
    if not tensors or not backends.has_triton():  # the torch backend gathers on the CPU
        return table
    cuda.refuse_set_up(table.device)
    dense = [c.data for c in table.columns if c.data.is_cpu and c.level == DENSE]
    held, made, copies = addresses.held_storages(dense), [], dict[addresses.View, Tensor]()
    for span in addresses.spans(tensors):
        shared = any(tensor.untyped_storage() in held for tensor in span.tensors)
        pin = pins.pin(span.tensors, table.device, held=shared)
        if not (pin := pin or _copied(span, table.device, copies)):
            raise torch.OutOfMemoryError(
                f'resident="host" needs {addresses.nbytes(tensors):,} bytes of pinned host memory, '
                f"and {span.nbytes:,} of them could not be pinned. Free some memory, or train on a "
                "part at a time by fastbatch.ShardLoader."
            )
        made.append(pin)
    columns = [
        c._replace(data=copies.get(addresses.view_of(c.data), c.data)) for c in table.columns
    ]
    return table._replace(columns=tuple(columns), pins=tuple(made))


def _copied(
    span: Span, device: torch.device, copies: dict[addresses.View, Tensor]
) -> pins.Pin | None:
    """Into new memory, with the same views laid over it."""
    skipped = span.low % _ALIGNMENT
    if (new := _allocated(skipped + span.nbytes, device)) is None:
        return None
    storage, pin = new
    ctypes.memmove(storage.data_ptr() + skipped, span.low, span.nbytes)
    for tensor in span.tensors:
        offset = (skipped + tensor.data_ptr() - span.low) // tensor.element_size()
        view = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
        copies[addresses.view_of(tensor)] = view
    return pin


def _allocated(size: int, device: torch.device) -> tuple[torch.UntypedStorage, pins.Pin] | None:
    """torch rounds what it pins up to a power of two and keeps it, so it is asked last."""
    for by_torch in (False, True) if memory.could_hold(HOST, size) else ():
        try:
            new = torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=by_torch)
        except RuntimeError:
            return None
        if pin := pins.pin([new], device, by_torch=by_torch):
            return new.untyped_storage(), pin
    return None
