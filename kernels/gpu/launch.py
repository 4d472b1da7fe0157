"""Compiles a kernel once, for every value of its arguments, and launches it cheaply.

Triton's own `kernel[grid]` inspects the arguments at each launch, and compiles again when an
integer becomes 1, a multiple of 16, or wider, and when a pointer's alignment changes. Ours are all
integers of a declared width, addresses included, so only the constants select a kernel. The kernels
state the alignment that they rely on.

On NVIDIA's GPUs, C++ then hands the arguments to the driver, as Inductor's static launcher does.
That takes a tenth of the time of Triton's launcher, which serves wherever it cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .. import cuda
from ..extension import native
from . import triton_internals
from .triton_internals import CompiledKernel

# So that 20 warps fit a multiprocessor. It is no default, since ptxas takes all that it is given.
MAX_REGISTERS = 96


class Variant(NamedTuple):
    """A kernel with the types of its arguments, and the values of the constants that follow."""

    kernel: triton.JITFunction
    types: tuple[object, ...]  # names, and tuples of names
    constants: tuple[Any, ...] = ()
    warps: int = 4

    def compile(self, target: object = None, **options: object) -> CompiledKernel:
        """Compile for `target`, by default the current device."""
        # Triton 3.6 passes a tuple's item on to another function only if it is wrapped.
        wrapped = [
            tuple([*map(tl.constexpr, c)]) if isinstance(c, tuple) else c for c in self.constants
        ]
        # Fused multiply-adds round differently from torch.
        options.update(num_warps=self.warps, enable_fp_fusion=False)
        return triton_internals.compile_kernel(self.kernel, self.types, wrapped, target, options)

    def fitted(
        self, resources: Callable[[CompiledKernel], tuple[int, int]], target: object = None
    ) -> CompiledKernel:
        """Compile it, and again if `resources` tells of too many registers, or of spills."""
        registers, spills = resources(compiled := self.compile(target))
        if spills:  # left to itself, ptxas may spill a few words to save a few registers
            registers, _ = resources(compiled := self.compile(target, maxnreg=255))
        if registers > MAX_REGISTERS and not torch.version.hip:
            _, spills = resources(leaner := self.compile(target, maxnreg=MAX_REGISTERS))
            return compiled if spills else leaner
        return compiled


def launcher(variant: Variant, device: torch.device) -> Callable[..., None]:
    """Return `launch(programs, *integers)`, which runs on `device`'s current stream."""
    kernel = load(variant, device)

    def launch(programs: int, *arguments: int) -> None:
        with cuda.guard(device):
            kernel(programs, arguments)

    return launch


def load(variant: Variant, device: torch.device) -> native.Kernel:
    """Return `launch(programs, integers)`, to call while `device` is current. Tuples are flat."""
    kernel, direct = variant.kernel, None
    if isinstance(kernel, triton.JITFunction):
        with cuda.guard(device):
            index = triton_internals.current_device_index()
            kernel = _load(variant, index)
        flat = [t for kind in variant.types for t in (kind if isinstance(kind, tuple) else (kind,))]
        direct = triton_internals.direct_launch(kernel, index, flat)
    elif device.type != "cpu":
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot read GPU memory.")

    def usual(programs: int, arguments: Sequence[int]) -> None:
        kernel[programs, 1, 1](*_nested(variant.types, iter(arguments)), *variant.constants)

    return native.Kernel(usual, *(direct or (usual, 0, 0, 0, 0, 0)))


def _nested(types: tuple[object, ...], flat: Iterator[int]) -> tuple[object, ...]:
    return tuple([_nested(kind, flat) if isinstance(kind, tuple) else next(flat) for kind in types])


@functools.cache
def _load(variant: Variant, device_index: int) -> CompiledKernel:
    """Load it now, so that a failure shows now. It then belongs to the current device."""
    return variant.fitted(triton_internals.load)


@triton.jit
def pointer(address: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    # Widened first, because the interpreter types an integer by its value.
    return tl.cast(address, tl.int64).to(tl.pointer_type(WORD))
