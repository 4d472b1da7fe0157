"""Compiles a kernel once, for every value of its arguments, and launches it cheaply.

Triton's own `kernel[grid]` inspects the arguments at each launch, and compiles again when an
integer becomes 1, a multiple of 16, or wider, and when a pointer's alignment changes. Ours are all
declared int64, addresses included, so only the constants select a kernel. The kernels state the
alignment that they rely on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .. import cuda

NUM_WARPS = 4
MAX_REGISTERS = 96  # so that five programs fit a multiprocessor


class Variant(NamedTuple):
    """A kernel with the types of its arguments, and the values of the constants that follow."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[Any, ...] = ()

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
        options.update(num_warps=NUM_WARPS, enable_fp_fusion=False)
        return triton.compile(source, target=target, options=options)


def launcher(variant: Variant, device: torch.device) -> Callable[..., None]:
    """Return `launch(programs, *arguments)`, which runs on `device`'s current stream."""
    constants = variant.constants
    if isinstance(variant.kernel, triton.JITFunction):
        with cuda.guard(device):
            index = triton.runtime.driver.active.get_current_device()
            kernel = _load(variant, index)
    elif device.type == "cpu":
        kernel = variant.kernel
    else:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot read GPU memory.")

    def launch(programs: int, *arguments: Any) -> None:
        with cuda.guard(device):
            kernel[programs, 1, 1](*arguments, *constants)

    if kernel is variant.kernel:
        return launch
    try:
        direct = _direct(kernel, constants, device, index, launch)
        direct(0, *_zeros(variant.types))  # no programs: this only tries the call
    except Exception:  # these are Triton's private parts, which a release may change
        return launch
    return direct


def _direct(
    kernel: Any,
    constants: tuple[Any, ...],
    device: torch.device,
    index: int,
    usual: Callable[..., None],
) -> Callable[..., None]:
    """Call a compiled kernel's C launcher, without the lookups that Triton would repeat."""
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    stream, runtime = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def launch(programs: int, *arguments: Any) -> None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # a profiler's
        if (
            getattr(enter, "calls", enter)
            or getattr(leave, "calls", leave)
            or not cuda.is_current(device)
        ):
            return usual(programs, *arguments)
        run(
            programs,
            1,
            1,
            stream(index),
            function,
            metadata,
            None,
            None,
            None,
            *arguments,
            *constants,
        )

    return launch


def _zeros(types: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_zeros(kind) if isinstance(kind, tuple) else 0 for kind in types)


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
