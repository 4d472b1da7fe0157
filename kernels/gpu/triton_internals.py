"""Every use of a private part of Triton. tests/test_internals.py says what each relies on."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.compiler import CompiledKernel as CompiledKernel

HAS_ATOMIC_STORE = tl.constexpr(hasattr(tl, "atomic_store"))  # it came with Triton 3.9
# A kernel with any of these needs more of a launch than its grid, its threads and its arguments.
_SPECIAL = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)


def direct_launch(
    kernel: CompiledKernel, index: int, types: list[object]
) -> tuple[object, ...] | None:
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
    added, ours = parameters[len(types) :], [{"i32": "u32"}.get(str(t), "u64") for t in types]
    if special or parameters[: len(types)] != ours or added not in ([], ["u64"], ["u64"] * 2):
        return None

    def stream() -> int | None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # a profiler's
        hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        return None if hooked else current(index)

    return stream, driver, *shape, len(parameters)


@triton.jit
def _store_relaxed(pointers: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    # Not an alias, because the interpreter replaces only what is reached through `tl`.
    tl.atomic_store(pointers, words, mask, "relaxed", "sys")


# Triton 3.4 looks up every name in a kernel, even in a branch not taken.
store_relaxed = _store_relaxed if HAS_ATOMIC_STORE else tl.store


@tl.core.builtin
def takes_ptx(_semantic: Any = None) -> tl.constexpr:
    """`tl.target_info` would tell of this machine's GPU, and not of the one compiled for."""
    return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


def compile_kernel(
    kernel: triton.JITFunction,
    types: tuple[object, ...],
    constants: list[object],
    target: object,
    options: dict[str, object],
) -> CompiledKernel:
    """Compile for arguments of these types, which the constants follow."""
    names = kernel.arg_names
    signature = dict(zip(names, (*types, *["constexpr"] * len(constants)), strict=True))
    source = ASTSource(kernel, signature, dict(zip(names[len(types) :], constants, strict=True)))
    return triton.compile(source, target=target, options=options)


def load(kernel: CompiledKernel) -> tuple[int, int]:
    """Load it onto the current device, and build its launcher. Return its registers and spills."""
    kernel[1, 1, 1]
    return kernel.n_regs, kernel.n_spills


def current_device_index() -> int:
    return triton.runtime.driver.active.get_current_device()
