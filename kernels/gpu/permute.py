"""The shuffle with its epoch and start read on the device, so that a CUDA graph replays it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Counter, permute_from_host
from ..hashes import GOLDEN, ROUNDS, mix
from ..order import shuffled
from .draws import mix64
from .launch import Variant, launcher, pointer
from .sample import BLOCK, sample, shuffle

_GOLDEN = tl.constexpr(GOLDEN)
_ROUNDS = tl.constexpr(ROUNDS)


@triton.jit
def _value(number: tl.tensor, address: tl.tensor) -> tl.tensor:
    """The int64 at `address`, or `number` if that is 0."""
    value = tl.cast(number, tl.int64)
    if address != 0:
        value = tl.load(pointer(address, tl.int64))
    return value


@triton.jit
def permute_kernel(
    out: tl.tensor,
    count: tl.tensor,
    n: tl.tensor,
    low_bits: tl.tensor,
    radix: tl.tensor,
    mixed_seed: tl.tensor,
    epoch: tl.tensor,
    epoch_address: tl.tensor,
    start: tl.tensor,
    start_address: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Derive the keys as `shuffled` does, and write one block. Positions wrap round at `n`."""
    n = tl.cast(n, tl.int64)
    state = tl.cast(mixed_seed, tl.int64).to(tl.uint64) + _value(epoch, epoch_address).to(tl.uint64)
    state = mix64(mix64(state) + n.to(tl.uint64))
    keys = ()
    for _ in tl.static_range(_ROUNDS):
        keys = keys + (mix64(state) >> 32,)  # type: ignore[assignment]  # noqa: RUF005
        state += tl.full([], _GOLDEN, tl.uint64)
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first = (_value(start, start_address) % n + n) % n
    values = first + tl.where(i < count, i, 0)
    values = shuffle(tl.where(values < n, values, values - n), n, low_bits, radix, keys)
    tl.store(pointer(out, tl.int64) + i, values, i < count)


VARIANT = Variant(permute_kernel, ("i64",) * 10, (BLOCK,))


def permute(
    n: int, seed: int, epoch: Counter, start: Counter, count: int, device: torch.device
) -> Tensor:
    """See `Backend.permute`. A counter on `device` is read by the kernel."""
    if not any(isinstance(v, Tensor) and v.device == device for v in (epoch, start)):
        return permute_from_host(sample, n, seed, epoch, start, count, device)
    epoch, start = (v.to(device) if isinstance(v, Tensor) else v for v in (epoch, start))
    out, order = torch.empty(count, dtype=torch.int64, device=device), shuffled(n, 0, 0)
    if count:
        numbers = *_counter(epoch), *_counter(start)
        network = n, order.low_bits, order.radix, _signed(mix(seed))
        _launcher(device)(-(-count // BLOCK), out.data_ptr(), count, *network, *numbers)
    return out


def _counter(value: Counter) -> tuple[int, int]:
    """As `_value` takes it."""
    return (0, value.data_ptr()) if isinstance(value, Tensor) else (_signed(value), 0)


def _signed(number: int) -> int:
    return number - 2**64 * (number >= 2**63)


@functools.cache
def _launcher(device: torch.device) -> Callable[..., None]:
    return launcher(VARIANT, device)
