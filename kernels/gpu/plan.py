"""Device indices -> the plan of a padded batch, with no help from the host."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from .flags import NO_FAULT, OUT_OF_RANGE, OVERFLOW, fault, flag
from .launch import Variant, launcher, pointer
from .rows import ABSENT
from .sample import BLOCK, plan_level


@triton.jit
def _resolve(
    indices_ptr: tl.tensor,
    size: tl.tensor,
    selection: tl.tensor,
    real: tl.tensor,
    plan_ptr: tl.tensor,
    slots: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write the plan's first `real` indices and their samples, then padding. Return any fault."""
    worst, done = tl.cast(NO_FAULT, tl.int64), tl.cast(0, tl.int64)
    while done < slots:
        i = done + tl.arange(0, BLOCK)
        index = tl.load(indices_ptr + i, i < real, 0)
        valid = (i < real) & (index >= -size) & (index < size)
        sample = tl.where(index < 0, index + size, index)
        if selection != 0:
            sample = tl.load(pointer(selection, tl.int64) + sample, valid, 0)
        tl.store(plan_ptr + i, index, i < slots)
        tl.store(plan_ptr + slots + 1 + i, tl.where(valid, sample, ABSENT), i < slots)
        worst = tl.maximum(worst, fault(index, (i < real) & ~valid, OUT_OF_RANGE))
        done += BLOCK
    tl.store(plan_ptr + slots, real)
    return worst


@triton.jit
def plan_kernel(
    indices: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    selection: tl.tensor,
    offsets: tl.tensor,
    levels: tl.tensor,
    most: tl.tensor,
    plan: tl.tensor,
    slots: tl.tensor,
    flag_address: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write one `Plan` of kernels/cpu/kernels.h. After a fault, write it again with no samples."""
    plan_ptr, slots = pointer(plan, tl.int64), tl.cast(slots, tl.int64)
    indices_ptr, size = pointer(indices, tl.int64), tl.cast(size, tl.int64)
    real = tl.cast(count, tl.int64)
    while real >= 0:
        worst = _resolve(indices_ptr, size, selection, real, plan_ptr, slots, BLOCK)
        tl.debug_barrier()  # other threads read these samples back
        level = tl.cast(0, tl.int64)
        while level < levels:
            total = plan_level(plan_ptr, pointer(offsets, tl.int64), level, levels, slots, BLOCK)
            overflows = (worst == NO_FAULT) & (total > tl.load(pointer(most, tl.int64) + level))
            worst = tl.where(overflows, tl.minimum(total, 2**60) * 4 + OVERFLOW, worst)
            level += 1
        flag(flag_address, worst, worst != NO_FAULT)
        real = tl.where((worst != NO_FAULT) & (real > 0), 0, -1).to(tl.int64)
        tl.debug_barrier()


VARIANT = Variant(plan_kernel, ("i64",) * 10, (BLOCK,))


@functools.cache
def plan_launcher(device: torch.device) -> Callable[..., None]:
    return launcher(VARIANT, device)
