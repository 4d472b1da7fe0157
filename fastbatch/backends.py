"""Which kernels serve a device, and what happens where Triton cannot run."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch

from .arguments import warn
from .kernels import cpu, reference

T = TypeVar("T")

_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}
_warned: set[str] = set()


def start(
    backend: str | None, device: torch.device, make: Callable[[ModuleType], T]
) -> tuple[str, T]:
    """Return the backend's name and `make(its kernels)`. With `None`, pick by device."""
    kind = "cpu" if device is cpu.HOST else device.type  # which is slow to read
    name = _DEFAULTS.get(kind, "torch") if backend is None else _checked(backend, device)
    if name != "triton":
        return name, make(cpu if name == "cpu" else reference)
    try:
        from .kernels import gpu

        gpu.probe(device)
        return name, make(gpu)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, an old GPU: each has its own type
        cause = f"Triton cannot run on {device} ({type(error).__name__}: {error})"
        if backend is not None:
            raise RuntimeError(f"{cause}. Pass backend=None to fall back to torch.") from error
    if cause not in _warned:
        _warned.add(cause)
        warn(f"{cause}. Using the torch backend, which gives the same batches more slowly.")
    return "torch", make(reference)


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
