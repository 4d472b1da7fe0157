"""Which kernels serve a device, and what happens where Triton cannot run."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch
from torch.torch_version import TorchVersion

from ..kernels import cpu, reference, torch_internals
from ..kernels.backend import Backend, Collator
from ..kernels.extension import WHY_ABSENT
from ..kernels.table import Table
from .arguments import warn

T = TypeVar("T")

_DEFAULTS = {"cuda": "triton", "cpu": "torch" if WHY_ABSENT else "cpu"}
_OLDEST_TRITON = "3.4"
_BUILD_IT = (
    "To build it, install a C++17 compiler and Python's headers, and run your pip install of "
    "fastbatch again with --force-reinstall --no-deps --no-cache-dir. With "
    "FASTBATCH_REQUIRE_EXTENSION=1 in the environment, pip shows why a build fails."
)
# Triton raises plain RuntimeErrors and AssertionErrors for these. The last two are our own.
_LACKING = (
    "C compiler|libcuda|libamdhip|active drivers|Cannot find ptxas|kernel image"
    "|unsupported toolchain|TRITON_INTERPRET is set|gave a wrong order"
)
_warned: set[str] = set()


def start(backend: str | None, device: torch.device, make: Callable[[Backend], T]) -> tuple[str, T]:
    """Return the backend's name and `make(its kernels)`. With `None`, pick by device."""
    kind = "cpu" if device is cpu.HOST else device.type  # which is slow to read
    name = _DEFAULTS.get(kind, "torch") if backend is None else _checked(backend, device)
    if name != "triton":
        return name, make(cpu if name == "cpu" else reference)
    try:
        gpu = _triton_kernels()
        gpu.probe(device)
        return name, make(gpu)
    except Exception as error:
        if not _cannot_run(error):
            raise
        cause = f"Triton cannot run on {device} ({type(error).__name__}: {error})"
        if backend is not None:
            raise RuntimeError(f"{cause}. Pass backend=None to fall back to torch.") from error
    if cause not in _warned:
        _warned.add(cause)
        warn(f"{cause}. Using the torch backend, which gives the same batches more slowly.")
    return "torch", make(reference)


def has_triton() -> bool:
    try:
        return bool(_triton_kernels())
    except ImportError:
        return False


def host_collator(table: Table, parent: Collator | None = None) -> Collator:
    """Return the fastest for a table on the host."""
    return (reference if WHY_ABSENT else cpu).Collator(table, parent)


def warn_of_no_extension() -> None:
    if WHY_ABSENT:
        warn(
            f"fastbatch has no C++ extension ({WHY_ABSENT}). Batches and their order are the same, "
            "but collating on the CPU, budgets, register() and the host's part of each GPU launch "
            f"are many times slower. {_BUILD_IT}"
        )


@functools.cache
def _triton_kernels() -> ModuleType:
    try:
        import triton  # noqa: PLC0415
    except Exception as error:  # a broken install can raise anything
        raise ImportError(f"importing it raised {error!r}") from error
    if TorchVersion(triton.__version__) < _OLDEST_TRITON:
        raise ImportError(f"it is {triton.__version__}, and {_OLDEST_TRITON} or newer is needed")
    from ..kernels import gpu  # noqa: PLC0415

    return gpu


def _cannot_run(error: Exception) -> bool:
    """Whether the machine lacks what Triton needs. A CUDA error, or a bug of ours, is not that."""
    if isinstance(error, ImportError | OSError | subprocess.SubprocessError):
        return True  # no Triton, no cache folder, no headers for the C compiler
    if torch_internals.is_device_error(error):
        return False
    headline = str(error).partition("\n")[0]
    return type(error).__name__ == "PTXASError" or bool(re.search(_LACKING, headline))


def _checked(backend: str, device: torch.device) -> str:
    if backend not in ("triton", "cpu", "torch"):
        raise ValueError(f'backend must be "triton", "cpu", "torch" or None, not {backend!r}.')
    if backend == "cpu" and WHY_ABSENT:
        raise RuntimeError(
            f'backend="cpu" is the C++ extension, which is missing ({WHY_ABSENT}). Pass '
            f"backend=None for the same batches through torch. {_BUILD_IT}"
        )
    simulated = "1" in (os.environ.get("TRITON_INTERPRET"), os.environ.get("PTXSIM"))
    serves = {"triton": ["cuda", "cpu"] if simulated else ["cuda"], "cpu": ["cpu"]}
    if device.type not in serves.get(backend, [device.type]):
        raise ValueError(
            f"backend={backend!r} cannot serve device {device}. Pass device={serves[backend][0]!r},"
            " or backend=None to pick one for the device."
        )
    return backend


def carried(backend: str | None, old: torch.device, new: torch.device) -> str | None:
    """A chosen backend follows its store to any device that it can serve."""
    if backend == "cpu" and WHY_ABSENT:  # it was pickled where there was one
        return None
    return backend if backend == "torch" or old.type == new.type else None
