"""The definition of a sample's random draws, which every backend and release must reproduce.

A sample's *key* is `mix(key + position * GOLDEN)`, where `key` is that of the seed and the epoch.
A key has 2**32 *words* of 32 bits, each a hash of the key and the word's number. Every step of a
transform has words of its own. One that draws for each pixel or point joins two of them into the
key of a *stream*. No draw depends on another, so threads and tiles make them in any order.

Keys and words are int64 tensors here, whose products wrap round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .hashes import GOLDEN, LOW_32, mix, mix32

GOLDEN_32 = GOLDEN >> 32
_INVERSE = pow(GOLDEN, -1, 2**64)
_SALT = 0x6175676D656E74  # keeps these keys apart from the shuffle's


class Draws(NamedTuple):
    """A batch's keys. Sample `i` has the position `start + i * step + offsets[i]`."""

    key: int = 0  # as a signed number
    start: int = 0
    step: int = 1
    offsets: Tensor | None = None  # int64 [samples], or [1] for all alike, on the batch's device

    @classmethod
    def of(cls, seed: int, epoch: int, start: int = 0, step: int = 1) -> Draws:
        return cls(_signed(mix(mix(mix(seed) + epoch) ^ _SALT)), start, step)

    def branch(self, number: int) -> Draws:
        """Other draws for the same positions."""
        return self._replace(key=_signed(mix(self.key + number * _SALT & 2**64 - 1)))

    def of_batch(self) -> Draws:
        """Draws of the whole batch's own, with positions from 0. Its first sample keys them."""
        first = self.start + (0 if self.offsets is None else int(self.offsets[0]))
        return Draws(_signed(mix(self.key + first * GOLDEN)))

    def offset(self) -> int:
        """What gives these draws as the one offset of a key and a start of zero."""
        return _signed((self.key * _INVERSE + self.start) % 2**64)

    def fields(self) -> tuple[int, int, int, int, int]:
        """As the kernels take them: the offsets are an address, or 0, and a stride."""
        key, start, step, offsets = self
        if offsets is None:
            return key, start, step, 0, 0
        return key, start, step, offsets.data_ptr(), int(len(offsets) > 1)

    def keys(self, count: int, device: torch.device) -> Tensor:
        """The keys of the first `count` samples."""
        positions = torch.arange(count, device=device) * self.step + self.start
        if self.offsets is not None:
            positions += self.offsets[:count].to(device)
        x = (positions + 1) * _signed(GOLDEN) + self.key
        x = (x ^ _shifted(x, 30)) * _signed(0xBF58476D1CE4E5B9)
        x = (x ^ _shifted(x, 27)) * _signed(0x94D049BB133111EB)
        return x ^ _shifted(x, 31)


def word(keys: Tensor, number: Tensor | int) -> Tensor:
    return mix32((keys + number * GOLDEN_32) & LOW_32, keys >> 32)


def stream(keys: Tensor, number: int) -> Tensor:
    """The keys that the words `number` and `number + 1` make."""
    return word(keys, number + 1) << 32 | word(keys, number)


def streams_of(key: int, start: int, step: int, offsets: list[int], number: int) -> list[int]:
    """Each sample's `stream`, as a number with no sign."""
    draws = Draws(key, start, step, torch.tensor(offsets, dtype=torch.int64, device="cpu"))
    keys = draws.keys(len(offsets), torch.device("cpu"))
    return [each % 2**64 for each in stream(keys, number).tolist()]


def below(words: Tensor, count: Tensor | int) -> Tensor:
    """Integers of `range(count)`, which has at most 2**31."""
    return words * count >> 32


def uniform(words: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Multiples of 2**-24 in [0, 1)."""
    return (words >> 8).to(dtype) * 2**-24


def between(words: Tensor, bounds: Sequence[float]) -> Tensor:
    """Float32 from the first bound to the second."""
    return uniform(words) * float(bounds[1] - bounds[0]) + float(bounds[0])


def gate(number: int, probability: float) -> tuple[int, int]:
    return number, round(min(max(float(probability), 0), 1) * 2**31)


def passes(keys: Tensor, gates: tuple[int, ...]) -> Tensor:
    """Which samples pass all `gates`, each of which is a word's number and then its threshold.

    `~threshold` passes the samples that `threshold` does not.
    """
    passed = torch.ones_like(keys, dtype=torch.bool)
    for number, threshold in zip(gates[::2], gates[1::2], strict=True):
        drawn = word(keys, number) >> 1
        passed &= drawn < threshold if threshold >= 0 else drawn >= ~threshold
    return passed


def _signed(x: int) -> int:
    return x - 2**64 * (x >> 63)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """`x >> bits`, were `x` unsigned."""
    return x >> bits & 2 ** (64 - bits) - 1
