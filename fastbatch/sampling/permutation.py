"""Any slice of an epoch's order, without the rest of it."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import backends
from ..arguments import Device, as_device, integer
from ..kernels.order import MAX_SAMPLES, shuffled

MAX_SEED = 2**64 - 1  # and the last epoch


def permutation(
    n: int,
    *,
    seed: int,
    epoch: int = 0,
    start: int = 0,
    count: int | None = None,
    device: Device = "cpu",
    backend: str | None = None,
) -> Tensor:
    """Return positions `start` to `start + count` of the epoch's order, as int64 `[count]`.

    Takes O(count) time and memory, whatever `n` is, up to 2**62. The same `n`, `seed` and `epoch`
    give the same order on every backend and in every release.

    >>> sorted(fastbatch.permutation(4, seed=0).tolist())
    [0, 1, 2, 3]
    """
    n = integer("n", n, 0, MAX_SAMPLES)
    order = shuffled(n, integer("seed", seed, 0, MAX_SEED), integer("epoch", epoch, 0, MAX_SEED))
    start = integer("start", start, 0, n)
    count = n - start if count is None else integer("count", count, 0, n - start)
    where = as_device(device)
    _, sample = backends.start(backend, where, lambda kernels: kernels.sample)
    return sample(order, start, count, where)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one seed from `generator`, on whatever device, or from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def branch(seed: int, number: int) -> int:
    """Return another seed for each `number`, and `seed` itself for 0."""
    # Any large odd factor keeps a branch from being a neighbouring seed.
    return (seed + number * 0xD1B54A32D192ED03) & MAX_SEED
