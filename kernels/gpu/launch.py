"""Compiles a kernel once, for every value of its arguments, and launches it cheaply.

Triton's own `kernel[grid]` inspects the arguments at each launch, and compiles again when an
integer becomes 1, a multiple of 16, or wider, and when a pointer's alignment changes. Ours are all
declared int64, addresses included, so only the constants select a kernel. The kernels state the
alignment that they rely on.

On NVIDIA's GPUs, C++ then hands the arguments to the driver, as Inductor's static launcher does.
That takes a tenth of the time of Triton's launcher, which serves wherever it cannot.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import _fastbatch_cpu as native
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .. import cuda

MAX_REGISTERS = 96  # so that five programs of 4 warps fit a multiprocessor
# A kernel with any of these needs more of a launch than its grid, its threads and its arguments.
_SPECIAL = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)


class Variant(NamedTuple):
    """A kernel with the types of its arguments, and the values of the constants that follow."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[Any, ...] = ()
    warps: int = 4

    @property
    def wrapped_constants(self) -> list[Any]:
        """Triton 3.6 passes a tuple's item on to another function only if it is wrapped."""
        return [tuple(map(tl.constexpr, c)) if isinstance(c, tuple) else c for c in self.constants]

    def compile(self, target: Any = None, **options: Any) -> Any:
        """Compile for `target`, by default the current device."""
        names = self.kernel.arg_names
        types = (*self.types, *["constexpr"] * len(self.constants))
        signature = dict(zip(names, types, strict=True))
        constants = dict(zip(names[len(self.types) :], self.wrapped_constants, strict=True))
        source = ASTSource(self.kernel, signature, constants)
        # Fused multiply-adds round differently from torch.
        options.update(num_warps=self.warps, enable_fp_fusion=False)
        return triton.compile(source, target=target, options=options)


def launcher(variant: Variant, device: torch.device) -> Callable[..., None]:
    """Return `launch(programs, *integers)`, which runs on `device`'s current stream."""
    kernel = load(variant, device)

    def launch(programs: int, *arguments: int) -> None:
        with cuda.guard(device):
            kernel(programs, arguments)

    return launch


def load(variant: Variant, device: torch.device) -> Any:
    """Return `launch(programs, integers)`, to call while `device` is current. Tuples are flat."""
    kernel, direct = variant.kernel, None
    if isinstance(kernel, triton.JITFunction):
        with cuda.guard(device):
            index = triton.runtime.driver.active.get_current_device()
            kernel = _load(variant, index)
        direct = _direct(kernel, index, variant.types)
    elif device.type != "cpu":
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot read GPU memory.")

    def usual(programs: int, arguments: Sequence[int]) -> None:
        kernel[programs, 1, 1](*_nested(variant.types, iter(arguments)), *variant.constants)

    return native.Kernel(usual, *(direct or (usual, 0, 0, 0, 0, 0)))


def _direct(kernel: Any, index: int, types: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """What `Kernel` of kernels/cpu/bindings_launch.cpp needs, if this one is as it expects."""
    try:
        metadata, runtime = kernel.metadata, triton.knobs.runtime
        entry = re.findall(r"\.entry [^(]*\(([^)]*)\)", kernel.asm["ptx"])[0]
        special = metadata.num_ctas != 1 or any(getattr(metadata, n, None) for n in _SPECIAL)
        shape = kernel.function, 32 * metadata.num_warps, metadata.shared
        current = triton.runtime.driver.active.get_current_stream
        driver = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, ctypes.c_void_p).value
    except (AttributeError, LookupError, OSError):  # another maker's GPU, or a changed Triton
        return None
    parameters = re.findall(r"\.param \.(\w+)", entry)
    # Triton adds up to two pointers to scratch memory, which are null.
    added = len(parameters) - sum(len(kind) if isinstance(kind, tuple) else 1 for kind in types)
    if special or set(parameters) != {"u64"} or not 0 <= added <= 2:
        return None

    def stream() -> int | None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # a profiler's
        hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        return None if hooked else current(index)

    return stream, driver, *shape, len(parameters)


def _nested(types: tuple[Any, ...], flat: Iterator[int]) -> tuple[Any, ...]:
    return tuple([_nested(kind, flat) if isinstance(kind, tuple) else next(flat) for kind in types])


@functools.cache
def _load(variant: Variant, device_index: int) -> Any:
    """A compiled kernel belongs to the device that is current when it is first indexed."""
    compiled = variant.compile()
    compiled[1, 1, 1]  # loads it and builds its C launcher, so that a failure shows now
    if compiled.n_spills:  # left to itself, ptxas may spill a few words to save a few registers
        compiled = variant.compile(maxnreg=255)
        compiled[1, 1, 1]
    if compiled.n_regs > MAX_REGISTERS and not torch.version.hip:
        leaner = variant.compile(maxnreg=MAX_REGISTERS)
        leaner[1, 1, 1]
        return compiled if leaner.n_spills else leaner
    return compiled


@triton.jit
def pointer(address: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    # Widened first, because the interpreter types an integer by its value.
    return tl.cast(address, tl.int64).to(tl.pointer_type(WORD))
