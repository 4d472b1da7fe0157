"""kernels/draws.py for the Triton kernels. A key is a uint64, and a word a uint32."""

from __future__ import annotations

import triton
import triton.language as tl

from ..draws import GOLDEN_32
from ..hashes import GOLDEN
from .launch import pointer
from .sample import mix32

_GOLDEN = tl.constexpr(GOLDEN)
_GOLDEN_32 = tl.constexpr(GOLDEN_32)


@triton.jit
def mix64(x: tl.tensor) -> tl.tensor:
    """`mix` of kernels/order.py."""
    x += tl.full([], _GOLDEN, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def key_of(draws: tl.tuple, slot: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The key of the batch's sample number `slot`."""
    position = draws[1] + slot * draws[2]
    if draws[3] != 0:
        position += tl.load(pointer(draws[3], tl.int64) + slot * draws[4], live, 0)
    key = tl.cast(draws[0], tl.int64).to(tl.uint64)
    return mix64(key + position.to(tl.uint64) * tl.full([], _GOLDEN, tl.uint64))


@triton.jit
def word(key: tl.tensor, number: tl.tensor) -> tl.tensor:
    spread = tl.cast(number, tl.uint32) * tl.full([], _GOLDEN_32, tl.uint32)
    return mix32(key.to(tl.uint32) + spread, (key >> 32).to(tl.uint32))


@triton.jit
def stream(key: tl.tensor, number: tl.tensor) -> tl.tensor:
    return word(key, number + 1).to(tl.uint64) << 32 | word(key, number).to(tl.uint64)


@triton.jit
def below(key: tl.tensor, number: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.umulhi(word(key, number), tl.cast(count, tl.uint32)).to(tl.int32)


@triton.jit
def uniform(key: tl.tensor, number: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    return (word(key, number) >> 8).to(FLOAT) * (1 / 16_777_216)


@triton.jit
def passes(key: tl.tensor, S: tl.constexpr) -> tl.tensor:
    passed = key == key
    for k in tl.static_range(0, len(S.gates), 2):
        drawn = word(key, S.gates[k]) >> 1
        if S.gates[k + 1] >= 0:
            passed &= drawn < tl.full([], S.gates[k + 1], tl.uint32)
        else:
            passed &= drawn >= tl.full([], -1 - S.gates[k + 1], tl.uint32)
    return passed


@triton.jit
def passes_gate(key: tl.tensor, number: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """One gate that is no constant."""
    drawn = (word(key, number) >> 1).to(tl.int64)
    return tl.where(threshold >= 0, drawn < threshold, drawn >= -1 - tl.cast(threshold, tl.int64))
