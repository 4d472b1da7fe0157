"""The definition of an epoch's order, which every backend and every release must reproduce.

A position is split into `high * 2**low_bits + low`, with `high < radix`. Each of the eight keys
drives one Feistel round: even rounds add a hash of `high` to `low`, odd rounds a hash of `low` to
`high`. The result is a bijection of a near-square domain that is slightly larger than `n`; a value
that lands past `n` goes through the network again.

Weighted draws are a shuffle too, of 2**62 *tickets*. Each sample holds a run of tickets as long as
its weight. An epoch draws so few of them that this is drawing with replacement.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import _fastbatch_cpu as native
import torch
from torch import Tensor

ROUNDS = 8
MAX_SAMPLES = 2**62  # both halves then fit 31 bits, so their sums fit 32
MIN_DOMAIN = 256  # smaller domains fail chi-square tests at any number of rounds
GOLDEN = 0x9E3779B97F4A7C15
LOW_32 = 2**32 - 1
_MASK = 2**64 - 1
# Indices are made ahead, in chunks: large enough to hide a launch, too small to stall a step.
CHUNK_INDICES = 16_384
_CHUNK_BATCHES = 128


class Order(NamedTuple):
    """A permutation of `range(n)`. With no keys, it is the identity."""

    n: int
    low_bits: int = 0
    radix: int = 0
    keys: tuple[int, ...] = ()
    step: int = 1  # from one position that is read to the next: the number of ranks
    # Each sample's first ticket, as int64 [samples], on the host and on the device that samples.
    tickets: Mapping[torch.device, Tensor] | None = None
    # What kernels/draws.py makes a sample's draws of: these two, and `base` plus its position.
    seed: int = 0
    epoch: int = 0
    base: int = 0
    # If the host has worked the order out: the sample at each position. Only `cpu.sample` reads it.
    samples: Tensor | None = None

    def last(self, start: int, count: int) -> int:
        """The last of `count` positions. It alone may pass `n`, as padding, and then wraps."""
        return (start + (count - 1) * self.step) % max(self.n, 1)

    def holders(self, device: torch.device) -> tuple[int, int]:
        """The address and the length of the tickets on `device`, or zeros."""
        if self.tickets is None:
            return 0, 0
        return self.tickets[device].data_ptr(), len(self.tickets[device])


class Run(NamedTuple):
    """`length` positions of an order, from `start` on, in batches. Only the last may be short."""

    order: Order
    start: int
    length: int
    batch_size: int
    spans: Sequence[range] = ()  # if there are any, they are the batches' positions instead

    @classmethod
    def of_spans(cls, order: Order, spans: Sequence[range]) -> Run:
        sizes = list(map(len, spans))
        return cls(order, 0, sum(sizes), max(sizes, default=1), spans)

    def chunks(self) -> Iterable[Run]:
        """Cut it into runs of whole batches that have no spans."""
        order, start, length, size, spans = self
        if spans:
            return (Run(order, span.start, len(span), len(span)) for span in spans)
        if size <= length <= size * _CHUNK_BATCHES and length <= CHUNK_INDICES:
            return (self,)
        step = size * max(1, min(_CHUNK_BATCHES, CHUNK_INDICES // size))
        counts = ((made, min(step, length - made)) for made in range(0, length, step))
        return (Run(order, start + made * order.step, n, min(size, n)) for made, n in counts)


def shuffled(n: int, seed: int, epoch: int) -> Order:
    """Return the order of `n` samples for one seed and epoch.

    Key `i` is the upper half of `mix(mix(mix(mix(seed) + epoch) + n) + i * GOLDEN)`. They are
    hashed in turn: under a sum, seed 1 at epoch 0 would repeat seed 0 at epoch 1.
    """
    last = max(n, MIN_DOMAIN) - 1
    low_bits, keys = last.bit_length() // 2, tuple(native.keys(n, seed, epoch))
    return Order(n, low_bits, (last >> low_bits) + 1, keys, 1, None, seed, epoch)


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
