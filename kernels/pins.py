"""The one owner of the host memory that kernels read in place.

A *region* is a run of pinned bytes. It owns their memory, and all stores in it share one `Pin`.
Once that is gone, the region waits for the streams that have read it, is unregistered, and only
then lets the memory go. So no registration outlives its memory, and no kernel its registration.
"""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from . import cuda, runtime, torch_internals

# Held for all of a region's start and all of its end, so that no thread sees one half done.
_lock = threading.Lock()
_regions: list[_Region] = []


class Pin:
    """Keeps a region pinned for as long as it lives. Add to `readers` each stream that reads it."""

    def __init__(self, readers: cuda.Streams) -> None:
        self.readers = readers


class _Region:
    def __init__(self, start: int, end: int, device: torch.device, registered: bool) -> None:
        """If it is not `registered` by us, then torch or the user has pinned all of it."""
        self.start, self.end, self.device, self.registered = start, end, device, registered
        self.readers: cuda.Streams = set()
        self.owners: dict[UntypedStorage, UntypedStorage] = {}  # of each storage's memory
        # By an address and a size: what goes to other processes in the place of that memory.
        self.sent: dict[tuple[int, int], UntypedStorage] = {}
        self.tensors: set[Tensor] = set()
        self.current: Callable[[], Pin | None] = lambda: None

    def pin(self, tensors: Sequence[Tensor]) -> Pin:
        self.tensors.update(tensors)
        for storage in map(Tensor.untyped_storage, tensors):
            if storage not in self.owners:
                self.owners[storage] = torch_internals.take_memory(storage)
        if (pin := self.current()) is None:
            self.current = weakref.ref(pin := Pin(self.readers))
            _end_with(pin, self)
        return pin

    def settle(self) -> bool:
        """With the lock: end it if it has no `Pin`. False if a capture puts that off."""
        if self.current() is not None or self not in _regions:
            return True
        with cuda.guard(self.device), runtime.beside_captures():
            if not cuda.waited_for(self.readers, self.device):
                return False
            if self.registered:
                runtime.unregister(self.start)
        _regions.remove(self)
        known = collections.Counter(map(Tensor.untyped_storage, self.tensors))
        while self.owners:
            storage, owner = self.owners.popitem()
            torch_internals.return_memory(storage, owner, known[storage])
        self.tensors.clear()
        return True


def pin(
    tensors: Sequence[Tensor], device: torch.device, *, held: bool = False, by_torch: bool = False
) -> Pin | None:
    """Pin these overlapping host tensors where they lie, or return None if that cannot be.

    They are `held` if others can reach their storages, and `by_torch` if we had torch pin them.
    """
    # Whole storages, since CUDA cannot copy a tensor that is only partly pinned.
    storages = [tensor.untyped_storage() for tensor in tensors]
    start = min(storage.data_ptr() for storage in storages)
    end = max(storage.data_ptr() + storage.nbytes() for storage in storages)
    with _lock, cuda.guard(device), runtime.beside_captures():
        for each in list(_regions):
            each.settle()
        region = next((r for r in _regions if r.start <= start and end <= r.end), None)
        new = (s for s in storages if region is None or s not in region.owners)
        if held and not torch_internals.TAKES_MEMORY and not all(s.is_shared() for s in new):
            return None  # `share_memory_` or `resize_` would free it, unseen and still registered
        if region is None:
            registered = not by_torch and runtime.register(start, end)
            if not (registered or by_torch or runtime.is_pinned(start, end)):
                return None
            _regions.append(region := _Region(start, end, device, registered))
        return region.pin(tensors)


def sendable(tensor: Tensor) -> Tensor:
    """Return the same values for another process. Sending moves a storage, and ours must stay."""
    storage = tensor.untyped_storage()
    region = next((r for r in list(_regions) if storage in r.owners), None)
    if region is None or storage.is_shared():
        return tensor
    # It is kept, since a process that is being spawned has no hold on it yet.
    sent = region.sent.setdefault((storage.data_ptr(), storage.nbytes()), storage[:])
    if sent.is_shared():  # by now, and so it has missed any later edits
        sent.copy_(storage)
    return tensor.new_empty(0).set_(sent, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Garbage:
    """Lives until the collector next runs."""

    def __init__(self) -> None:
        self.cycle = self


def _end_with(holder: object, region: _Region) -> None:
    weakref.finalize(holder, _end, region, os.getpid()).atexit = False


def _end(region: _Region, process: int) -> None:
    """This may interrupt any code on any thread, even our own, and so never waits for the lock."""
    if process != os.getpid():  # a forked child cannot use CUDA
        return
    if _lock.acquire(blocking=False):
        try:
            if region.settle():
                return
        finally:
            _lock.release()
    _end_with(_Garbage(), region)
