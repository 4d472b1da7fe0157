"""Tensors that lie in a mapped file, which may be closed or cut short under them.

Reading one would then end the process with a signal. So each has a *check*, which raises instead,
and which is called before and after each batch. Other memory has none, and costs a batch nothing.
"""

from __future__ import annotations

import bisect
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, UntypedStorage

from .extension import native

Check: TypeAlias = Callable[[], bool]  # it returns True, or raises

_WAY_OUT = (
    "Map the file again and pack that, or pack with copy=True to give the store its own data."
)
_checks: weakref.WeakKeyDictionary[UntypedStorage, Check | None] = weakref.WeakKeyDictionary()
_buffers: weakref.WeakKeyDictionary[UntypedStorage, mmap.mmap] = weakref.WeakKeyDictionary()


def set_check(tensor: Tensor, check: Check) -> None:
    """For a mapping of our own. `check` must not keep the tensor alive."""
    _checks[tensor.untyped_storage()] = check


def set_buffer(tensor: Tensor, buffer: mmap.mmap) -> None:
    """Say whose memory it is. Only Linux can tell without that, and at a higher cost."""
    _buffers[tensor.untyped_storage()] = buffer


def checks_of(tensors: Iterable[Tensor]) -> list[Check]:
    """One for each mapping that these tensors lie in."""
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and t.numel())
    foreign = [storage for storage in storages if not storage.resizable()]
    if new := {storage for storage in foreign if storage not in _checks}:
        regions = _regions()
        for storage in new:
            _checks[storage] = _check_of(storage, regions)
    checks = dict.fromkeys(filter(None, map(_checks.get, foreign)))
    if checks:
        native.catch_bus_errors()  # for a file that is cut short in the middle of a batch
    return list(checks)


def check(tensors: Iterable[Tensor]) -> None:
    """Raise unless these tensors can be read."""
    for each in checks_of(tensors):
        each()


def then_checked(function: Callable[..., Any], checks: Sequence[Check]) -> Callable[..., Any]:
    """Return the same, but with an error in place of what it has read from a changing file."""

    def call(*arguments: object) -> Any:
        result = function(*arguments)
        for each in checks:
            each()
        return result

    return call


class _Region(NamedTuple):
    """A line of Linux's list of mappings."""

    start: int
    end: int
    origin: int  # the address that the file's first byte would have
    inode: int
    path: bytes


def _regions() -> list[bytes]:
    try:
        with open("/proc/self/maps", "rb") as file:
            return file.read().splitlines()
    except OSError:
        return []


def _region_at(address: int, regions: list[bytes]) -> _Region | None:
    """Of a file, and not of ordinary memory."""
    at = bisect.bisect(regions, address, key=lambda line: int(line[: line.index(b"-")], 16))
    if not at:
        return None
    bounds, _, offset, _, inode, *path = regions[at - 1].split(None, 5)
    start, end = (int(bound, 16) for bound in bounds.split(b"-"))
    if address >= end or not int(inode) or not path:
        return None
    return _Region(start, end, start - int(offset, 16), int(inode), path[0])


def _check_of(storage: UntypedStorage, regions: list[bytes]) -> Check | None:
    region = _region_at(storage.data_ptr(), regions)
    if (buffer := _buffers.get(storage)) is not None:
        return _Buffer(buffer, storage, region).check
    if region is None or region.path.startswith((b"/dev/shm/torch_", b"/dev/nvidia")):
        return None
    return _Mapping(storage, region).check


def _refuse(subject: str, fate: str) -> bool:
    raise RuntimeError(f"{subject} was {fate}, but the store shares its memory. {_WAY_OUT}")


class _Buffer:
    """The user's `mmap` under one storage. It takes no hold that would hinder a `close`."""

    def __init__(self, buffer: mmap.mmap, storage: UntypedStorage, region: _Region | None) -> None:
        self._buffer, self._length = buffer, 0 if buffer.closed else len(buffer)
        self._name = "A file" if region is None else os.fsdecode(region.path)
        end = storage.data_ptr() + storage.nbytes()
        self._needed = self._length if region is None else end - region.origin
        try:
            buffer.size()
        except (OSError, ValueError):  # it has no file, or is closed
            self._needed = 0

    def check(self) -> bool:
        buffer = self._buffer
        if buffer.closed or len(buffer) != self._length:
            _refuse(self._name, "closed or mapped anew")
        whole = not self._needed or buffer.size() >= self._needed
        return whole or _refuse(self._name, "cut short")


class _Mapping:
    """The same for any other mapping, which is known only by its address."""

    def __init__(self, storage: UntypedStorage, region: _Region) -> None:
        self._storage, self._address = weakref.ref(storage), storage.data_ptr()
        self._needed = self._address + storage.nbytes() - region.origin  # the file's least size
        self._take(region)
        self._is_listed = _target(self._link) is not None  # some sandboxes have no such links

    def _take(self, region: _Region) -> None:
        self._region, self._link = region, b"/proc/self/map_files/%x-%x" % region[:2]

    def check(self) -> bool:
        if (storage := self._storage()) is None or storage.data_ptr() != self._address:
            return True  # it has moved out, as by `share_memory_`
        old = self._region
        if self._is_listed and _target(self._link) != old.path:  # or it was just split or renamed
            new = _region_at(self._address, _regions())
            if new is None or (new.origin, new.inode) != (old.origin, old.inode):
                _refuse(os.fsdecode(old.path), "closed")
            self._take(new or old)
        try:
            status = os.stat(self._region.path)
        except OSError:  # it is deleted, and so cannot be opened and cut
            return True
        cut = status.st_size < self._needed and stat.S_ISREG(status.st_mode)
        return not cut or _refuse(os.fsdecode(self._region.path), "cut short")


def _target(link: bytes) -> bytes | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
