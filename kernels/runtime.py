"""The functions of CUDA's runtime and driver that torch does not wrap. ROCm has the same."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

from . import torch_internals

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_PORTABLE_AND_MAPPED = 3  # the flags of cudaHostRegister: for all GPUs, and for their kernels
_READ_ONLY = 8  # another, which a read-only mapping needs and some GPUs refuse
_RANGE_START = 11  # CU_POINTER_ATTRIBUTE_RANGE_START_ADDR


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Keep this thread's allocations and waits from breaking a capture that they are no part of."""
    mode = c_int(_RELAXED)
    _call("cuda", "ThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuda", "ThreadExchangeStreamCaptureMode", byref(mode))


def register(start: int, end: int) -> bool:
    """Pin these bytes where they are. The driver refuses if any of them is pinned already."""
    place = c_void_p(start), c_size_t(end - start)
    return any(
        _call("cuda", "HostRegister", *place, _PORTABLE_AND_MAPPED | more)
        for more in (0, _READ_ONLY)
    )


def unregister(start: int) -> None:
    _call("cuda", "HostUnregister", c_void_p(start))


def device_address(address: int) -> int:
    """Where the kernels of all GPUs find a pinned byte of the host. 0 if it is not pinned."""
    found = c_void_p()
    known = _call("cuda", "HostGetDevicePointer", byref(found), c_void_p(address), 0)
    return (found.value or 0) if known else 0


def is_pinned(start: int, end: int) -> bool:
    """Whether one allocation or registration holds all these bytes. torch asks about the first."""
    starts = [c_void_p(), c_void_p()]
    for found, address in zip(starts, map(device_address, (start, end - 1)), strict=True):
        if address:
            _call("cu", "PointerGetAttribute", byref(found), _RANGE_START, c_void_p(address))
    return starts[0].value == starts[1].value is not None


def _call(prefix: str, name: str, *arguments: object) -> bool:
    """Whether it went well. `prefix` is "cuda" for the runtime, and "cu" for the driver."""
    library = _library(_file_of(prefix))
    prefix = "hip" if torch.version.hip else prefix
    if (function := getattr(library, prefix + name, None)) is None:
        return False
    if (error := function(*arguments)) and prefix != "cu":
        getattr(library, f"{prefix}GetLastError")()  # or torch would raise it after its next launch
    return not error


def _file_of(prefix: str) -> str:
    """The library that torch has loaded: another copy of the runtime would have its own state."""
    hip, windows = torch.version.hip, sys.platform == "win32"
    if prefix == "cu" and not hip:
        return "nvcuda.dll" if windows else "libcuda.so.1"
    if not windows:  # there, a library's handle also finds what its dependencies export
        return torch_internals.LIBRARY
    major = (hip or torch.version.cuda or "").partition(".")[0]
    return f"amdhip64_{major}.dll" if hip else f"cudart64_{'110' if major == '11' else major}.dll"


@functools.cache
def _library(file: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(file)
    except OSError:
        return None
