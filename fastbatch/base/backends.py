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

from ..kernels import cpu, reference
from ..kernels.backend import Backend
from .arguments import warn

T = TypeVar("T")

_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_OLDEST_TRITON = "3.6"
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
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return False
    headline = str(error).partition("\n")[0]
    return type(error).__name__ == "PTXASError" or bool(re.search(_LACKING, headline))


def _checked(backend: str, device: torch.device) -> str:
    if backend not in ("triton", "cpu", "torch"):
        raise ValueError(f'backend must be "triton", "cpu", "torch" or None, not {backend!r}.')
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
    return backend if backend == "torch" or old.type == new.type else None
