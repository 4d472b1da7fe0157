"""Serves a table with `Batched` columns: a backend's launch, and then torch's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from . import cuda
from .augment import Batched
from .backend import Collator, DeviceCollator, Outputs
from .draws import Draws, draws_of
from .order import Run
from .table import Plan, Table, strides


def collator_of(
    kind: Callable[[Table, Collator | None], Collator], table: Table, parent: Collator | None = None
) -> Collator:
    """Return a backend's collator for any table."""
    parent = parent.inner if isinstance(parent, _Collator) else parent
    if any(isinstance(column.augment, Batched) for column in table.columns):
        return _Collator(table, kind(_fused(table), parent))
    return kind(table, parent)


def _fused(table: Table) -> Table:
    columns = (
        c._replace(augment=c.augment.first) if isinstance(c.augment, Batched) else c
        for c in table.columns
    )
    return table._replace(columns=tuple(columns))


class _Collator(DeviceCollator):
    def __init__(self, table: Table, inner: Collator) -> None:
        self.inner, self._table, self._fused = inner, table, _fused(table)
        self.reads_device_indices, self.alignment = inner.reads_device_indices, inner.alignment
        each = enumerate(column.augment for column in table.columns)
        self._batched = {place: augment for place, augment in each if isinstance(augment, Batched)}
        constants = [tensor for batched in self._batched.values() for tensor in batched.constants]
        self._fence = cuda.Fence(table.device, constants)

    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> tuple[list[Tensor], Plan]:
        tensors, plan = self.inner.collate(indices, self._staged(out, indices), draws)
        return self._finish(tensors, indices.numel(), out, draws), plan

    def gather(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> Outputs:
        tensors, plan = self.inner.gather(indices, self._staged(out, indices), draws)
        return self._finish(tensors, indices.numel(), out, draws), plan

    def collate_at(
        self, host: int, count: int, indices: int, device_plan: int, draws: Draws | None = None
    ) -> Outputs:
        assert isinstance(self.inner, DeviceCollator)
        tensors, plan = self.inner.collate_at(host, count, indices, device_plan, draws)
        return self._finish(tensors, count, None, draws), plan

    def batches(self, run: Run) -> Iterator[Outputs]:
        counts = (
            min(size, count - made)
            for _, _, count, size, _ in run.chunks()
            for made in range(0, count, size)
        )
        each = zip(self.inner.batches(run), counts, draws_of(run), strict=True)
        for (tensors, plan), count, draws in each:
            yield self._finish(tensors, count, None, draws), plan

    def sample(self, chunk: Run) -> tuple[Tensor, Tensor | None]:
        return self.inner.sample(chunk)

    def derived(self, table: Table) -> Collator:
        return _Collator(table, self.inner.derived(_fused(table)))

    def prepare(self) -> None:
        self.inner.prepare()

    def check(self) -> None:
        self.inner.check()

    def _staged(self, out: list[Tensor] | None, indices: Tensor) -> list[Tensor] | None:
        """`out`, with new tensors where the kernel's result is not the last."""
        if out is None:
            return None
        staged = list(out)
        for place in self._batched:
            column = self._fused.columns[place]
            shape = self._fused.fixed_shape(column, (indices.numel(),))
            staged[place] = out[place].new_empty(shape, dtype=column.dtype)
        return staged

    def _finish(
        self, tensors: list[Tensor], count: int, out: list[Tensor] | None, draws: Draws | None
    ) -> list[Tensor]:
        if torch.compiler.is_dynamo_compiling():  # compiled code has called next() on a pass
            return torch.compiler.disable(self._finish)(tensors, count, out, draws)
        device = self._table.device
        self._fence.join()
        for place, batched in self._batched.items():
            given = tensors[place]
            shape = len(given), *batched.shape
            if out is None:
                steps = strides(shape, batched.channels_last)
                tensors[place] = given.new_empty_strided(shape, steps, dtype=batched.dtype)
            else:
                tensors[place] = out[place]
            made = tensors[place].view(shape)
            if not count:
                made.zero_()
                continue
            with torch.autocast(device.type, enabled=False):
                made[:count] = batched.function(given[:count], draws or Draws())
            if count < len(made):  # padding repeats the batch's rows
                made[count:] = made[torch.arange(count, len(made), device=device) % count]
        return tensors
