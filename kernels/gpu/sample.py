"""The shuffle kernel: positions in an epoch -> sample indices, and their batches' plans."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import cpu, cuda
from ..hashes import ROUNDS
from ..order import Order, shuffled
from .launch import Variant, launcher, pointer

BLOCK = 256


@triton.jit
def mix32(x: tl.tensor, salt: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B ^ salt
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _feistel(values: tl.tensor, low_bits: tl.tensor, radix: tl.tensor, keys: tl.tuple) -> tl.tensor:
    """One pass through the network of kernels/order.py."""
    bits, modulus = tl.cast(low_bits, tl.int64), tl.cast(radix, tl.uint32)
    mask = ((1 << bits) - 1).to(tl.uint32)
    low, high = values.to(tl.uint32) & mask, (values >> bits).to(tl.uint32)
    for i in tl.static_range(0, len(keys), 2):
        low = (low + mix32(high ^ tl.cast(keys[i], tl.uint32), 0)) & mask
        hashed = mix32(low ^ tl.cast(keys[i + 1], tl.uint32), 0)
        high += tl.umulhi(hashed, modulus)
        high = tl.where(high >= modulus, high - modulus, high)
    return (high.to(tl.int64) << bits) | low.to(tl.int64)


@triton.jit
def shuffle(
    values: tl.tensor, n: tl.tensor, low_bits: tl.tensor, radix: tl.tensor, keys: tl.tuple
) -> tl.tensor:
    """Positions below `n` -> samples."""
    values = _feistel(values, low_bits, radix, keys)
    while tl.max(values - n, 0) >= 0:
        values = tl.where(values >= n, _feistel(values, low_bits, radix, keys), values)
    return values


@triton.jit
def holders_of(values: tl.tensor, starts_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Tickets or rows -> those of `count` samples that hold them, by binary search."""
    found, span = tl.zeros_like(values), tl.cast(count, tl.int64)
    while span > 1:
        half = span >> 1
        found = tl.where(tl.load(starts_ptr + found + half) <= values, found + half, found)
        span -= half
    return found


@triton.jit
def owner_bits(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A plan of `count` samples and `total` rows names the owner of every `2**bits`-th row."""
    # Floats' bits are about their logarithms. The estimate is right, or 1 too low.
    rows, samples = tl.maximum(total, 0).to(tl.float32), tl.maximum(count, 1).to(tl.float32)
    ratio = rows.to(tl.int32, bitcast=True) - samples.to(tl.int32, bitcast=True)
    bits = tl.maximum(ratio >> 23, 0)
    return bits + (total >> bits >= count).to(tl.int32)


@triton.jit
def plan_level(
    plan_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    level: tl.tensor,
    levels: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write where a batch's samples start on one level, in the batch and in the table, and owners.

    Returns their rows. Padding has none.
    """
    starts_ptr = plan_ptr + (2 + 3 * level) * (size + 1)
    total, done = tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    while done < size:
        i = done + tl.arange(0, BLOCK)
        live = i < size
        sample = tl.load(plan_ptr + size + 1 + i, live, -1)
        offset_ptr = offsets_ptr + sample * levels + level
        source = tl.load(offset_ptr, sample >= 0, 0)
        rows = tl.load(offset_ptr + levels, sample >= 0, 0) - source
        tl.store(starts_ptr + i, total + tl.cumsum(rows, 0) - rows, live)
        tl.store(starts_ptr + size + 1 + i, source, live)
        total += tl.sum(rows, 0)
        done += BLOCK
    tl.store(starts_ptr + size, total)
    tl.debug_barrier()  # other threads read these starts back
    bits, done = owner_bits(total, size), tl.cast(0, tl.int64)
    while done <= size:
        i = done + tl.arange(0, BLOCK)
        owners = holders_of(tl.minimum(i << bits, total - 1), starts_ptr, size)
        tl.store(starts_ptr + 2 * (size + 1) + i, owners, i <= size)
        done += BLOCK
    return total


@triton.jit
def sample_kernel(
    out: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    last: tl.tensor,
    count: tl.tensor,
    batch_size: tl.tensor,
    n: tl.tensor,
    low_bits: tl.tensor,
    radix: tl.tensor,
    keys: tl.tuple,
    tickets: tl.tensor,
    holders: tl.tensor,
    plans: tl.tensor,
    selection: tl.tensor,
    offsets: tl.tensor,
    levels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write one batch of indices and, unless `plans` is 0, its `Plan` of kernels/cpu/kernels.h."""
    batch = tl.program_id(0).to(tl.int64)
    first = batch * batch_size
    size = tl.minimum(count - first, batch_size)
    plan_ptr = pointer(plans, tl.int64) + batch * (2 + 3 * levels) * (batch_size + 1)
    done = tl.cast(0, tl.int64)
    while done < size:
        i = done + tl.arange(0, BLOCK)
        live = i < size
        # A lane past the end starts inside the range too, or its cycle might never come back.
        values = start + (first + tl.where(live, i, 0)) * step
        values = tl.where(values < n, values, last)
        if radix != 0:
            values = shuffle(values, n, low_bits, radix, keys)
        if tickets != 0:
            values = holders_of(values, pointer(tickets, tl.int64), holders)
        tl.store(pointer(out, tl.int64) + first + i, values, live)
        if plans != 0:
            tl.store(plan_ptr + i, values, live)
            if selection != 0:
                values = tl.load(pointer(selection, tl.int64) + values)
            tl.store(plan_ptr + size + 1 + i, values, live)
        done += BLOCK
    tl.debug_barrier()  # other threads read these samples back
    level = tl.cast(0, tl.int64)
    while level < levels:
        plan_level(plan_ptr, pointer(offsets, tl.int64), level, levels, size, BLOCK)
        level += 1


VARIANT = Variant(sample_kernel, (*["i64"] * 9, ("i64",) * ROUNDS, *["i64"] * 6), (BLOCK,))


def sample(
    order: Order,
    start: int,
    count: int,
    device: torch.device,
    batch_size: int = BLOCK,
    planning: tuple[int, int, int, int] = (0, 0, 0, 0),
) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`.

    `planning` is the addresses of the plans, the selection and the offsets, and the levels.
    """
    out = torch.empty(count, dtype=torch.int64, device=device)
    if count:
        place = out.data_ptr(), start, order.step, order.last(start, count), count, batch_size
        network = order.n, order.low_bits, order.radix, *(order.keys or (0,) * ROUNDS)
        programs = -(-count // batch_size)
        if order.tickets is not None:
            cuda.keep_for_stream(order.tickets[device])
        _launcher(device)(programs, *place, *network, *order.holders(device), *planning)
    return out


@functools.cache
def _launcher(device: torch.device) -> Callable[..., None]:
    return launcher(VARIANT, device)


@functools.cache
def probe(device: torch.device) -> None:
    """Raise unless Triton compiles, launches and gives the right answer on `device`."""
    order = shuffled(65_537, 0, 0)
    if not torch.equal(sample(order, 0, 8, device).cpu(), cpu.sample(order, 0, 8)):
        raise RuntimeError("The shuffle kernel ran, but gave a wrong order.")
