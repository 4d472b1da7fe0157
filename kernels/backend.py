"""What a backend provides. tests/kernels/test_backend_contract.py holds each one to it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from . import cuda
from .adjust import Adjust
from .draws import Draws
from .neighbors import NeighborSampler
from .order import Order, Run, shuffled
from .resize import Resize
from .table import Column, Plan, Table

Outputs: TypeAlias = tuple[list[Tensor], Plan | None]  # the plan is there if the table is `planned`
Counter: TypeAlias = int | Tensor  # an int64 of one element
# A `Column` has `Images`, and data of one row: those steps are done to each row of a batch.
ImageStep: TypeAlias = Column | Resize | Adjust
Operator: TypeAlias = Callable[[Tensor, Draws], Tensor]


class Backend(Protocol):
    """A module of kernels: `gpu`, `cpu` or `reference`."""

    @property
    def Collator(self) -> type[Collator]: ...

    @property
    def NeighborSampler(self) -> type[NeighborSampler]: ...

    def operator(self, step: ImageStep, dtype: torch.dtype, device: torch.device) -> Operator:
        """Return what does a step to a batch that is contiguous, new and not empty.

        Only a `Column` takes images of another dtype than uint8 or float32.
        """

    def sample(self, order: Order, start: int, count: int, device: torch.device) -> Tensor:
        """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""

    def permute(
        self, n: int, seed: int, epoch: Counter, start: Counter, count: int, device: torch.device
    ) -> Tensor:
        """The same for a seed's order. `count` is at most `n`, at which positions wrap round."""


class Collator(abc.ABC):
    """A table joined to one backend's collate kernel. Indices are contiguous int64 `[B]`."""

    reads_device_indices = False  # or else `gather` waits for them
    alignment = 1  # in bytes, of any `out`, besides that of its dtype

    @abc.abstractmethod
    def __init__(self, table: Table, parent: Collator | None = None) -> None:
        """`parent` is the collator of a table that this one has its data and offsets from."""

    @abc.abstractmethod
    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> tuple[list[Tensor], Plan]:
        """Return one tensor a column, for indices on the host.

        They are new, unless `out` has some of the right shapes. A table that `keeps_plan` has
        one more: its plan, as int64 of the table's `plan_shape`.
        """

    def gather(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> Outputs:
        """The same for indices on the device. There is no plan if the host has not seen them."""
        cuda.refuse_capture(indices.device)
        return self.collate(indices.cpu(), out, draws)

    def collate_list(self, indices: list[int]) -> Outputs | None:
        """The same with no tensor in between, or None unless that is quicker.

        The table is not padded, and does not augment.
        """
        return None

    @abc.abstractmethod
    def batches(self, run: Run) -> Iterator[Outputs]:
        """Collate each batch of a run over the table's samples, when it is asked for."""

    @abc.abstractmethod
    def sample(self, chunk: Run) -> tuple[Tensor, Tensor | None]:
        """Return a chunk's indices on the device, and a row for each plan that is made there."""

    def derived(self, table: Table) -> Collator:
        """Return the collator of other columns, such as padded ones, over this table's data."""
        return type(self)(table, self)

    @abc.abstractmethod
    def prepare(self) -> None:
        """Let other code read the data on the current stream, or raise if they are gone."""

    def check(self) -> None:  # noqa: B027 (a backend that raises at once has nothing to do)
        """Wait for the device, and raise `IndexError` if a kernel has flagged a bad index."""


class DeviceCollator(Collator):
    """One whose kernels read indices and plans where they are."""

    reads_device_indices = True

    @abc.abstractmethod
    def collate_at(
        self, host: int, count: int, indices: int, device_plan: int, draws: Draws | None = None
    ) -> Outputs:
        """Collate the int64 indices at the address `host`. The other addresses are on the device.

        `indices` should equal the host's, and the kernel flags any that does not. A plan starts
        with its indices. If `device_plan` is 0, one is uploaded.
        """


def permute_from_host(
    sample: Callable[[Order, int, int, torch.device], Tensor],
    n: int,
    seed: int,
    epoch: Counter,
    start: Counter,
    count: int,
    device: torch.device,
) -> Tensor:
    """`Backend.permute` by a backend's `sample`, with the counters read on the host."""
    cuda.refuse_capture(device)
    order, first = shuffled(n, seed, int(epoch) % 2**64), int(start) % (n or 1)
    if first + count <= n:
        return sample(order, first, count, device)
    parts = (first, n - first), (0, first + count - n)
    return torch.cat([sample(order, *part, device) for part in parts])
