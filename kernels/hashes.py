"""The hashes behind orders and draws, in Python and plain torch. See order.py and draws.py."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

ROUNDS = 8
GOLDEN = 0x9E3779B97F4A7C15
LOW_32 = 2**32 - 1
_MASK = 2**64 - 1


def keys_of(n: int, seed: int, epoch: int) -> list[int]:
    """They are hashed in turn: under a sum, seed 1 at epoch 0 would repeat seed 0 at epoch 1."""
    state = mix(mix(mix(seed) + epoch) + n)
    return [mix(state + i * GOLDEN) >> 32 for i in range(ROUNDS)]


def permuted(
    n: int, low_bits: int, radix: int, keys: Sequence[int], step: int, start: int, count: int
) -> Tensor:
    """Return `count` positions of the `Order` that has these fields, as int64 on the host."""
    values = (start + torch.arange(count, device="cpu") * step) % max(n, 1)
    if 0 < 2 * n < radix << low_bits:  # the walks are long, and the domain is the smallest
        domain = torch.arange(radix << low_bits, device="cpu")
        following = feistel(domain, low_bits, radix, keys)
        for _ in range(len(domain).bit_length()):  # each round doubles the steps taken
            following = following.where(following < n, following[following])
        return following[values]
    walking = torch.arange(count if radix else 0, device="cpu")
    while len(walking):
        values[walking] = moved = feistel(values[walking], low_bits, radix, keys)
        walking = walking[moved >= n]
    return values


def feistel(
    values: Tensor, low_bits: Tensor | int, radix: Tensor | int, keys: Sequence[Tensor | int]
) -> Tensor:
    """One pass through the network, in plain torch. Each value may have a network of its own."""
    mask = (1 << low_bits) - 1
    low, high = values & mask, values >> low_bits
    for even, odd in zip(keys[::2], keys[1::2], strict=True):
        low = (low + mix32(high ^ even)) & mask
        high = (high + (mix32(low ^ odd) * radix >> 32)) % radix
    return high << low_bits | low


def mix32(x: Tensor, salt: Tensor | int = 0) -> Tensor:
    """MurmurHash3's finalizer, of 32 bits in an int64, with a `salt` between its two products."""
    x = ((x ^ x >> 16) * 0x85EBCA6B ^ salt) & LOW_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & LOW_32
    return x ^ x >> 16


def mix(x: int) -> int:
    """One step of SplitMix64."""
    x = (x + GOLDEN) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31
