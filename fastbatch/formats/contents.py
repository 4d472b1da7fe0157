"""The tensors of an open file, each of which is compared with its checksum before it is used.

They are read into the process's own memory, where nothing that happens to the file reaches them.
Only a file that is too large for that is mapped, and is then looked at for each batch.
"""

from __future__ import annotations

import math
import mmap
import os
import threading
import warnings
import weakref
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import memory
from ..kernels import cpu, mapped
from . import folders, header, values
from .header import Header, Path

# Other dtypes are saved as integers: safetensors lacks them, or not all its versions read them.
DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
}
SMALL = 2**22  # bytes; a file that has no more is read at once, and so is not held open
# All loaded stores together copy no more of the free memory, since eight ranks may each do so.
_SHARE, _USUALLY_FREE = 0.1, 2**34
_CHUNK = 2**20  # is still in the cache for its checksum
_TORCH_SAVE = b"PK\x03\x04"
_copies: dict[object, int] = {}  # the bytes of each, by a weak reference to it


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


class Contents:
    """It keeps none of its tensors alive."""

    def __init__(self, path: Path) -> None:
        self.path = name = os.fspath(folders.resolved(path))
        if os.path.isdir(name):
            raise IsADirectoryError(f"{name} is a folder, not a saved store.")
        self._file = open(name, "rb", buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._lock, self._taken = threading.Lock(), set[str]()
        self._unread: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        self._map: mmap.mmap | None = None
        self._in_map: list[str] = []
        self._checked: object = None  # the file's stamp when those were last found whole
        self.nbytes = os.fstat(self._file.fileno()).st_size
        with header.naming(name):
            self.header, self._entries = self._parsed()

    def _parsed(self) -> tuple[Header, dict[str, _Entry]]:
        if (start := self._file.read(8)).startswith(_TORCH_SAVE):
            raise ValueError("it is a zip archive, as torch.save writes. Open that with torch.load")
        if (at := 8 + int.from_bytes(start, "little")) > self.nbytes:
            raise ValueError("its header is cut short, or it is no saved store")
        header.require_limits(at - 8)
        own, given = header.parsed(self._file.read(at - 8).decode())
        entries, base = {}, at
        for name, entry in sorted(given.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
            sized = len(shape) <= 64 and all(type(n) is int and 0 <= n < 2**63 for n in shape)
            end = at + math.prod(shape if sized else ()) * dtype.itemsize
            if not sized or entry["data_offsets"] != [at - base, end - base]:
                raise ValueError(f"its header is corrupt: {name} is not where it says")
            entries[name], at = _Entry(dtype, shape, at, end), end
        if at != self.nbytes:
            raise ValueError(f"it has {self.nbytes:,} bytes, but its header says {at:,}")
        return own, entries

    def map_if_large(self) -> None:
        if self.nbytes > SMALL:
            room = _SHARE * (memory.free_bytes(cpu.HOST) or _USUALLY_FREE)
            if self.nbytes + sum(list(_copies.values())) > room:
                self._map = mmap.mmap(self._file.fileno(), self.nbytes, access=mmap.ACCESS_READ)

    @property
    def is_mapped(self) -> bool:
        return self._map is not None

    def checked(self, name: str) -> Tensor:
        """Return a copy, which stays as it was checked."""
        tensor = self._empty(name)
        self._compare(name, tensor.untyped_storage())
        return tensor

    def unread(self, name: str, alignment: int = 1) -> Tensor:
        """Return a tensor whose values must not be used before `read` has been called."""
        dtype, shape, start, end = self._entries[name]
        if self._map is None or start == end or start % max(alignment, dtype.itemsize):
            tensor = self._empty(name)
            self._unread[name] = reference = weakref.ref(tensor.untyped_storage(), _copies.pop)
            _copies[reference] = tensor.nbytes
            return tensor
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            tensor = torch.frombuffer(self._map, dtype=dtype, count=math.prod(shape), offset=start)
        self._in_map.append(name)
        mapped.set_check(tensor, self.check)
        return tensor.view(shape)

    def read(self) -> None:
        """Read and check all data. It raises as often as it is called, if they are damaged."""
        with self._lock, header.naming(self.path):
            for name, reference in list(self._unread.items()):
                if (storage := reference()) is not None:
                    self._compare(name, storage)
                del self._unread[name]
            if self._map is None:
                self.close()
        self.check()

    def check(self) -> bool:
        """Compare what is mapped with its checksums, unless the file is untouched since then."""
        if self._map is not None and (stamp := self._stamp()) != self._checked:
            with self._lock, header.naming(self.path):
                for name in self._in_map if stamp != self._checked else ():
                    self._compare(name, None)
                self._checked = stamp
        return True

    def _stamp(self) -> object:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _empty(self, name: str) -> Tensor:
        if name in self._taken:  # or a small header could have it copied over and over
            raise ValueError(f"it is corrupt: {name} has two uses")
        self._taken.add(name)
        dtype, shape, _, _ = self._entries[name]
        return cpu.prefer_huge_pages(torch.empty(shape, dtype=dtype, device=cpu.HOST))

    def _compare(self, name: str, out: torch.UntypedStorage | None) -> None:
        """It never reads through the mapping, where a short file would give a signal."""
        (_, _, start, end), checksum = self._entries[name], 0
        target = (
            memoryview(bytearray(min(_CHUNK, end - start)))
            if out is None
            else values.raw(out.data_ptr(), end - start)
        )
        at = start
        while at < end:
            part = target[0 if out is None else at - start :][: min(_CHUNK, end - at)]
            if not (count := self._read_at(at, part)):
                raise ValueError("it was cut short after it was opened. Load it again")
            checksum, at = zlib.crc32(part[:count], checksum), at + count
        if checksum != self.header["checksums"][name]:
            raise ValueError(
                f"it is corrupt, or was overwritten after it was opened: the checksum of {name} "
                "differs. Restore the file, and load it again"
            )

    def _read_at(self, at: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):  # forked processes share the file's position
            return os.preadv(self._file.fileno(), [out], at)
        self._file.seek(at)
        return self._file.readinto(out)
