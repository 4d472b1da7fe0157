"""Launchers of the C++ kernels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import backend, mapped, torch_internals
from ..adjust import Adjust
from ..augment import Images, Points
from ..backend import ImageStep, Operator, Outputs, permute_from_host
from ..draws import Draws
from ..extension import native
from ..hashes import ROUNDS
from ..order import Order, Run, draws_of
from ..python.memory import CONVERTED
from ..python.memory import NUMBERS as NUMBERS
from ..table import DENSE, FIXED, Column, Plan, Table, reach
from . import images
from .neighbors import NeighborSampler as NeighborSampler

HOST = torch.device("cpu")


def _empty(
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device = HOST,
) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


_empty_on_host = torch_internals.allocator(HOST) or _empty


def sample(order: Order, start: int, count: int, device: torch.device = HOST) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""
    out = _empty_on_host((count,), (1,), torch.int64)
    native.sample(_fields(order), start, count, out.data_ptr())
    out = out if order.samples is None else order.samples[out]
    return out if device is HOST else out.to(device)


permute = functools.partial(permute_from_host, sample)


def batches_of(run: Run) -> Iterator[Tensor]:
    """Yield the indices of each batch."""
    for order, start, count, size, _ in run.chunks():
        indices = sample(order, start, count)
        yield from (indices,) if size == count else indices.split(size)


def fill(
    order: Order,
    span: range,
    batch_size: int,
    costs: Tensor,
    budgets: list[int],
    padded: int = 0,
) -> list[int]:
    """Cut these positions into the longest batches within `budgets`. Return their bounds.

    `costs` is contiguous int64 `[samples, len(budgets)]`, and no row of it exceeds `budgets`.
    `padded` has a bit for each budget at which a batch's samples cost as much as its costliest.
    """
    return native.fill(
        _fields(order), span.start, span.stop, batch_size, costs.data_ptr(), budgets, padded
    )


def _fields(order: Order) -> tuple[object, ...]:
    n, low_bits, radix, keys, step, tickets, _, _, _, _ = order
    address, holders = (0, 0) if tickets is None else order.holders(HOST)
    return n, low_bits, radix, keys or (0,) * ROUNDS, step, address, holders


def prefer_huge_pages(buffer: Tensor) -> Tensor:
    """Ask for 2 MB pages under a new, unwritten tensor: random reads then miss the TLB less."""
    if buffer.is_cpu:
        native.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


def extremes(data: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's least and greatest value in the integers `[outer, total, width]`.

    Both are int64 `[samples]`. For a sample with no values, the least exceeds the greatest.
    """
    data, offsets, count = data.contiguous(), offsets.contiguous(), offsets.shape[0] - 1
    lows, highs = offsets.new_empty(count), offsets.new_empty(count)
    number, (outer, _, width) = NUMBERS.index(data.dtype), data.shape
    source, ends = data.data_ptr(), offsets.data_ptr()
    native.extremes(number, source, outer, width, ends, count, lows.data_ptr(), highs.data_ptr())
    return lows, highs


def narrow(values: Tensor, dtype: torch.dtype, one_hot: bool, out: Tensor | None) -> bool:
    """Whether `dtype` holds these contiguous values, or their one-hot rows. Write them to `out`."""
    numbers, count = (CONVERTED.index(values.dtype), CONVERTED.index(dtype)), values.numel()
    target, width = 0 if out is None else out.data_ptr(), values.shape[1] if one_hot else 0
    return native.narrow(*numbers, width, values.data_ptr(), count, target)


def release(values: Tensor) -> None:
    """Give the system the pages of contiguous values that we allocated, and will never read."""
    native.release(values.data_ptr(), values.nbytes)


def planner(table: Table) -> native.Planner:
    """Return what makes the `Plan` of kernels.h: `.at(address, count)` of int64 host indices."""
    return native.Planner(table.size, table.selection, table.offsets, table.levels, table.slots)


def storages(table: Table) -> native.Storages:
    """Return what raises, at `.check()`, if the owner of a shared tensor has taken its memory."""
    needs: dict[torch.UntypedStorage, tuple[int, str]] = {}
    for column in table.columns:
        if column.level == DENSE and column.data.numel():  # the others are never shared
            storage, need = column.data.untyped_storage(), (reach(column.data), column.name)
            needs[storage] = max(need, needs.get(storage, need))
    error = (
        "A packed tensor's storage was freed or shrunk: that of {}, which the store shares with "
        "your data. Pack with copy=True to give the store its own."
    )
    checks: list[tuple[Callable[[], int], int, str]] = [
        (s.nbytes, end, error.format(name)) for s, (end, name) in needs.items()
    ]
    # A GPU would go on reading the pinned memory, and so miss the owner's edits.
    moved = error.replace("freed or shrunk", "moved, as by share_memory_")
    for storage, (_, name) in needs.items() if table.pins else ():
        stays = functools.partial(_is_at, storage, storage.data_ptr())
        checks.append((stays, 1, moved.format(name)))
    checks += [(check, 1, "") for check in mapped.checks_of(c.data for c in table.columns)]
    return native.Storages(checks)


def _is_at(storage: torch.UntypedStorage, address: int) -> int:
    return int(storage.data_ptr() == address)


def allocator(table: Table) -> native.Outputs:
    """Return what makes a batch's uninitialized tensors, while the table's device is current."""
    empty = torch_internals.allocator(table.device)
    outputs = [(c.dtype, table.shape(c), c.channels_last, c.multiple) for c in table.columns]
    if table.keeps_plan:
        outputs.append((torch.int64, [(size, FIXED) for size in table.plan_shape], False, 1))
    return native.Outputs(empty or functools.partial(_empty, device=table.device), outputs)


class Collator(backend.Collator):
    """Allocates and collates all columns in one call into C++."""

    def __init__(self, table: Table, parent: backend.Collator | None = None) -> None:
        self._table, self._keeps_plan, self._augments = table, table.keeps_plan, table.augments
        self._needs_room = table.keeps_plan or table.guard is not None
        self._planner, self._storages = planner(table), storages(table)
        fields, sources = list(map(_describe, table.columns)), [c.data for c in table.columns]
        columns = native.Columns(
            fields, sources, self._storages, allocator(table), self._planner, torch.get_num_threads
        )
        self._run, self._collate_at = columns.collate, columns.collate_at
        if checks := mapped.checks_of(sources):
            self._run = mapped.then_checked(self._run, checks)
            self._collate_at = mapped.then_checked(self._collate_at, checks)

    def prepare(self) -> None:
        self._storages.check()

    def sample(self, chunk: Run) -> tuple[Tensor, None]:
        return sample(chunk.order, chunk.start, chunk.length), None

    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> tuple[list[Tensor], Plan]:
        if out is None and draws is None and not self._needs_room:
            return self._collate_at(indices.data_ptr(), indices.numel(), True)
        plan = self._planner.at(indices.data_ptr(), indices.numel())
        if self._needs_room:
            self._table.require_room(plan)
        outputs = self._run(plan, out, None if draws is None else draws.fields())
        if self._keeps_plan:
            plan.write(outputs[-1].data_ptr())
        return outputs, plan

    def collate_list(self, indices: list[int]) -> Outputs | None:
        plan = None if self._needs_room else self._planner.of_list(indices)
        return None if plan is None else (self._run(plan, None, None), plan)

    def batches(self, run: Run) -> Iterator[Outputs]:
        if self._augments:
            return map(self.collate, batches_of(run), itertools.repeat(None), draws_of(run))
        if self._needs_room:
            return map(self.collate, batches_of(run))
        return itertools.chain.from_iterable(self._chunks(run))

    def _chunks(self, run: Run) -> Iterator[Iterator[Outputs]]:
        """Each batch's indices are read where they were made: they need no tensor, and no frame."""
        planned = itertools.repeat(self._table.planned)
        for order, start, count, size, _ in run.chunks():
            indices = sample(order, start, count)  # alive until the next chunk is asked for
            addresses = itertools.count(indices.data_ptr(), 8 * size)
            whole, rest = divmod(count, size)
            yield map(self._collate_at, addresses, [size] * whole + [rest] * (rest > 0), planned)


def operator(step: ImageStep, dtype: torch.dtype, device: torch.device) -> Operator:
    """See `Backend`."""
    if isinstance(step, Adjust):
        return functools.partial(images.adjust, step)
    if not isinstance(step, Column):
        return functools.partial(images.resize, step)
    table = Table((step,), torch.empty(1, 0, device=HOST), HOST)
    fields, outputs = [_describe(step)], allocator(table)

    def collate(batch: Tensor, draws: Draws) -> Tensor:
        count, every = len(batch), torch.arange(len(batch), device=HOST)
        plans = native.Planner(count, None, table.offsets, 0, 0)  # `table` keeps the step's tables
        rest = native.Storages([]), outputs, plans, torch.get_num_threads
        plan = plans.at(every.data_ptr(), count)
        return native.Columns(fields, [batch], *rest).collate(plan, None, draws.fields())[0]

    return collate


def _describe(column: Column) -> tuple[object, ...]:
    data, convert = column.data, column.conversion
    size, number, conversion = data.element_size(), 0, (-1, 0, 0)
    if column.shifts or convert is not None:
        number = CONVERTED.index(torch.uint8 if data.dtype == torch.bool else data.dtype)
    if convert is not None:
        moments = (
            (0, 0)
            if convert.moments is None
            else (convert.moments.data_ptr(), convert.moments.nbytes)
        )
        conversion = CONVERTED.index(convert.dtype), *moments
    width = math.prod(column.shape[column.dim + 1 :])
    sizes = column.width * size, column.stride * size, width * column.dtype.itemsize
    capacity = -1 if column.capacity is None else column.capacity
    return (
        int(column.kind),
        column.level,
        column.outer,
        *sizes,
        number,
        width,
        column.shifts,
        column.spread,
        capacity,
        conversion,
        (0, 0) if column.filler is None else (column.filler.data_ptr(), column.filler.nbytes),
        _describe_augment(column),
        (column.pad_bits, column.padding.left, column.multiple),
        -1 if column.side is None else column.side,
        column.closed,
        bool(column.one_hot),
        column.repeats,
    )


def _describe_augment(column: Column) -> tuple[object, ...] | None:
    augment, sizes = column.augment, (column.data.element_size(), column.dtype.itemsize)
    if isinstance(augment, Images):
        steps, shape = augment.steps, (augment.channels, *augment.shape[-2:])
        entries = augment.values.shape[1], augment.lookups
        rest = -1, shape, augment.strides, *sizes, *entries, augment.channels_last, augment.formulas
    elif isinstance(augment, Points):
        pick = augment.pick
        steps = augment.steps if pick is None else (pick, *augment.steps)
        source = -1 if pick is None else augment.source
        rest = source, (0, 0, 0), (0, 0, 0), *sizes, 0, 0, False, ()
    else:
        return None
    return list(map(dataclasses.astuple, steps)), *(t.data_ptr() for t in column.tables), *rest
