"""Any slice of an epoch's order, without the rest of it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..base import backends
from ..base.arguments import Device, as_device, integer
from ..kernels.order import MAX_SAMPLES

MAX_SEED = 2**64 - 1  # and the last epoch


def permutation(
    n: int,
    *,
    seed: int,
    epoch: int | Tensor = 0,
    start: int | Tensor = 0,
    count: int | None = None,
    device: Device = "cpu",
    backend: str | None = None,
) -> Tensor:
    """Return positions `start` to `start + count` of the epoch's order, as int64 `[count]`.

    Takes O(count) time and memory, whatever `n` is, up to 2**62. The same `n`, `seed` and `epoch`
    give the same order on every backend and in every release.

    `start` and `epoch` may be 0-dim integer tensors. Those on `device` are read by the kernel, so a
    CUDA graph that captures this call follows them. Nothing can then check `start`: with a tensor
    and a `count`, positions wrap round at `n`.

    >>> sorted(fastbatch.permutation(4, seed=0).tolist())
    [0, 1, 2, 3]
    """
    if is_dynamo_compiling():
        if not isinstance(start, Tensor) or count is None or device == "auto":
            eager = torch.compiler.disable(permutation)
            return eager(
                n, seed=seed, epoch=epoch, start=start, count=count, device=device, backend=backend
            )
        epoch = (
            epoch if isinstance(epoch, Tensor) else torch.full_like(start, epoch, dtype=torch.int64)
        )
        halves = seed // 2**32, seed % 2**32  # it may not fit an int64
        return torch.ops.fastbatch.permutation(
            epoch, start, n, halves, count, torch.device(device), backend
        )
    n = integer("n", n, 0, MAX_SAMPLES)
    seed, where = integer("seed", seed, 0, MAX_SEED), as_device(device)
    if isinstance(start, Tensor) and count is not None:
        start, most = _counter("start", start), n
    else:
        start = integer("start", start, 0, n)
        most = n - start
    if isinstance(epoch, Tensor):
        epoch = _counter("epoch", epoch)
    else:
        epoch = integer("epoch", epoch, 0, MAX_SEED)
    count = most if count is None else integer("count", count, 0, most)
    _, kernels = backends.start(backend, where, lambda kernels: kernels)
    return kernels.permute(n, seed, epoch, start, count, where)


def _counter(name: str, value: Tensor) -> Tensor:
    if (
        value.numel() != 1
        or value.is_floating_point()
        or value.is_complex()
        or value.dtype == torch.bool
    ):
        raise TypeError(
            f"{name} must be an integer, not a tensor {value.dtype}{list(value.shape)}."
        )
    return value.long()


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one seed from `generator`, on whatever device, or from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def branch(seed: int, number: int) -> int:
    """Return another seed for each `number`, and `seed` itself for 0."""
    # Any large odd factor keeps a branch from being a neighbouring seed.
    return (seed + number * 0xD1B54A32D192ED03) & MAX_SEED


def _operator(
    epoch: Tensor, start: Tensor, n: int, seed: list[int], count: int, device: Device, backend: str
) -> Tensor:
    whole = seed[0] * 2**32 + seed[1]
    return permutation(
        n, seed=whole, epoch=epoch, start=start, count=count, device=device, backend=backend
    )


def _fake(
    epoch: Tensor, start: Tensor, n: int, seed: list[int], count: int, device: Device, backend: str
) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device=device)


_library = torch.library.Library("fastbatch", "FRAGMENT")
_library.define(
    "permutation(Tensor epoch, Tensor start, SymInt n, SymInt[] seed, "
    "SymInt count, Device device, str? backend) -> Tensor"
)
_library.impl("permutation", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("fastbatch::permutation", _fake, lib=_library)
