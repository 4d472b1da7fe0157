"""The definition of an epoch's order, which every backend and every release must reproduce.

A position is split into `high * 2**low_bits + low`, with `high < radix`. Each of the eight keys
drives one Feistel round: even rounds add a hash of `high` to `low`, odd rounds a hash of `low` to
`high`. The result is a bijection of a near-square domain that is slightly larger than `n`; a value
that lands past `n` goes through the network again.

Weighted draws are a shuffle too, of 2**62 *tickets*. Each sample holds a run of tickets as long as
its weight. An epoch draws so few of them that this is drawing with replacement.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .draws import Draws
from .extension import native

MAX_SAMPLES = 2**62  # both halves then fit 31 bits, so their sums fit 32
MIN_DOMAIN = 256  # smaller domains fail chi-square tests at any number of rounds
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

    def draws(self, start: int) -> Draws:
        """Of the batch that begins at this position."""
        return Draws.of(self.seed, self.epoch, self.base + start, self.step)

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

    @property
    def batches(self) -> int:
        return len(self.spans) or -(-self.length // self.batch_size)

    def sizes(self) -> Iterator[int]:
        """Yield the samples of each batch."""
        if self.spans:
            return map(len, self.spans)
        whole, rest = divmod(self.length, self.batch_size)
        return itertools.chain(itertools.repeat(self.batch_size, whole), [rest] * (rest > 0))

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


def draws_of(run: Run) -> Iterator[Draws]:
    """Yield the draws of each batch."""
    key, base, step, _ = run.order.draws(0)
    for _, start, count, size, _ in run.chunks():
        for made in range(0, count, size):
            yield Draws(key, base + start + made * step, step)


def shuffled(n: int, seed: int, epoch: int) -> Order:
    """Return the order of `n` samples for one seed and epoch. hashes.py defines its keys."""
    last = max(n, MIN_DOMAIN) - 1
    low_bits, keys = last.bit_length() // 2, tuple(native.keys(n, seed, epoch))
    return Order(n, low_bits, (last >> low_bits) + 1, keys, 1, None, seed, epoch)
