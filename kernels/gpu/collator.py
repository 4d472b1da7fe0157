"""The launcher of the collate kernel."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import cpu, cuda
from ..backend import DeviceCollator, Outputs
from ..draws import Draws
from ..extension import native
from ..order import Run, draws_of
from ..table import Plan, Table, plan_words
from . import flags
from .collate import CHECK_TILE
from .groups import Extents, extra_of, grouped, stride_of
from .launch import load
from .plan import plan_launcher
from .sample import sample

# A column takes 28 bytes of a launch's 4 KB of arguments; an extent or another source takes 8.
MAX_COLUMNS = 128
# The host's plans are uploaded so many at a time, but in no more words than this.
_UPLOAD_BATCHES = 1_024
_UPLOAD_WORDS = 2**24


class Collator(DeviceCollator):
    """Collates all columns in one launch, on any stream, and never waits for the device.

    A table that is `planned` needs each batch's indices on the host too, to size its outputs or to
    pick Python objects. Any other is served from device indices alone, by `gather`.
    """

    alignment = 16

    def __init__(
        self, table: Table, parent: Collator | None = None, flag: Tensor | None = None
    ) -> None:
        device, extents, planned = table.device, Extents(table), table.planned
        if parent is not None:
            parent.prepare()
        self._planned, self.table, self._index = planned, table, device.index
        planner, self._keeps_plan = cpu.planner(table), table.keeps_plan
        self._needs_room = table.keeps_plan or table.guard is not None
        self._plan, self._plan_of_list = planner.at, planner.of_list
        self._storages, self._augments = cpu.storages(table), table.augments
        self._flag: Tensor = cuda.new_flag(device) if flag is None else flag
        self._report = ctypes.c_int64.from_address(self._flag.data_ptr())
        self._flag_address = cuda.address_on(device, self._flag)
        self.offsets: Tensor = (
            cuda.uploaded(table.offsets, device) if parent is None else parent.offsets
        )
        if parent is not None and parent.table.selection is table.selection:
            self.selection: Tensor | None = parent.selection
        else:
            self.selection = _sent(table.selection, device)
        self._most = _sent(torch.tensor(table.most, dtype=torch.int64, device=cpu.HOST), device)
        extras = [_sent(extra_of(column), device) for column in table.columns]
        tables = self.offsets, self.selection, self._most, *extras
        data = [tensor for column in table.columns for tensor in (column.data, *column.tables)]
        self._fence = cuda.Fence(device, tables, data, [pin.readers for pin in table.pins])
        self._launches = native.Launches(
            [_launch(table, places, extras, extents, planned) for places in _parts(table)],
            cpu.allocator(table),
            self._storages,
            extents.fixed,
            extents.stacks,
            # A plan's samples are past the selection already.
            None if planned else self.selection,
            len(table.offsets) - 1 if planned else table.size,
            self._flag_address,
        )
        if self._keeps_plan:
            plan_launcher(device)  # compiles now, and not in the loop

    def derived(self, table: Table) -> Collator:
        """The two share one flag."""
        return Collator(table, self, self._flag)

    def prepare(self) -> None:
        self._storages.check()
        self._fence.join()

    def sample(self, chunk: Run) -> tuple[Tensor, Tensor | None]:
        (order, start, count, size, _), table = chunk, self.table
        if not self._planned:
            return sample(order, start, count, table.device), None
        self._fence.join()
        shape = -(-count // size), plan_words(table.levels, size)
        plans = torch.empty(shape, dtype=torch.int64, device=table.device)
        tables = _address(self.selection), self.offsets.data_ptr(), table.levels
        return sample(order, start, count, table.device, size, (plans.data_ptr(), *tables)), plans

    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> tuple[list[Tensor], Plan]:
        """Collate host indices, at the cost of one upload."""
        plan = self._plan(indices.data_ptr(), indices.numel())
        return self._send(plan, out, 0, indices.numel(), draws), plan

    def collate_list(self, indices: list[int]) -> Outputs | None:
        plan = self._plan_of_list(indices)
        return None if plan is None else (self._send(plan, None, 0, len(indices), None), plan)

    def collate_at(
        self, host: int, count: int, indices: int, device_plan: int, draws: Draws | None = None
    ) -> Outputs:
        plan = self._plan(host, count)
        if not device_plan:
            return self._send(plan, None, indices, count, draws), plan
        if self._needs_room:
            self.table.require_room(plan)
        return self._run(plan, None, indices, count, device_plan, draws), plan

    def gather(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> Outputs:
        """A planned table waits for the indices, unless `out` is a padded batch."""
        address, count = indices.data_ptr(), indices.numel()
        if not self._planned:
            return self._run(None, out, address, count, 0, draws), None
        if out is None or not self._keeps_plan:
            return self.collate(indices.cpu(), out, draws)
        self._poll()
        self.prepare()
        table, plan = self.table, out[-1].data_ptr()
        tables = _address(self.selection), self.offsets.data_ptr(), table.levels
        room = _address(self._most), plan, table.slots, self._flag_address
        plan_launcher(table.device)(1, address, count, table.size, *tables, *room)
        return self._run(None, out, plan, count, plan, draws, polls=False), None

    def batches(self, run: Run) -> Iterator[Outputs]:
        # The sample kernel knows no padding, no budget, and no order that the host has worked out.
        draws = draws_of(run) if self._augments else itertools.repeat(None)
        by_host = self.table.slots or run.spans or run.order.samples is not None
        return (self._uploaded if by_host else self._sampled)(run, draws)

    def check(self) -> None:
        cuda.synchronize(self.table.device)
        self._poll()

    def _poll(self) -> None:
        """Raise what a finished launch has flagged, once."""
        if word := self._report.value:
            self._report.value = 0
            raise flags.error(word, self.table.size)

    def _sampled(self, run: Run, draws: Iterator[Draws | None]) -> Iterator[Outputs]:
        """One more launch for each chunk makes its indices and its plans."""
        for chunk in run.chunks():
            (indices, plans), (order, start, count, size, _) = self.sample(chunk), chunk
            join, first = cuda.Fence(indices.device, [indices, plans]).join, indices.data_ptr()
            if plans is None:
                for at in range(0, count, size):
                    join()
                    given = min(size, count - at)
                    yield self._run(None, None, first + 8 * at, given, 0, next(draws)), None
                continue
            on_host = cpu.sample(order, start, count)
            host, each = on_host.data_ptr(), itertools.count(plans.data_ptr(), 8 * plans.stride(0))
            for at, plan in zip(range(0, count, size), each, strict=False):
                join()
                yield self.collate_at(host + 8 * at, min(size, count - at), plan, plan, next(draws))

    def _uploaded(self, run: Run, draws: Iterator[Draws | None]) -> Iterator[Outputs]:
        """The host plans many batches ahead, for one upload."""
        table, each = self.table, cpu.batches_of(run)
        most = plan_words(table.levels, table.slots or run.batch_size)
        ahead = max(min(_UPLOAD_WORDS // most, _UPLOAD_BATCHES), 1)
        while chunk := list(itertools.islice(each, ahead)):
            counts = [indices.numel() for indices in chunk]
            sizes = (8 * plan_words(table.levels, table.slots or count) for count in counts)
            *starts, end = itertools.accumulate(sizes, initial=0)
            staged = cuda.staging(end // 8, table.device)
            host = staged.data_ptr()
            for indices, count, at in zip(chunk, counts, starts, strict=True):
                self._plan(indices.data_ptr(), count).write(host + at)
            plans = staged.to(table.device, non_blocking=True)
            join, first = cuda.Fence(table.device, [plans]).join, plans.data_ptr()
            for count, at in zip(counts, starts, strict=True):
                join()
                yield self.collate_at(host + at, count, first + at, first + at, next(draws))

    def _send(
        self,
        plan: native.Plan,
        out: list[Tensor] | None,
        indices: int,
        count: int,
        draws: Draws | None,
    ) -> list[Tensor]:
        """Upload one plan, and run it."""
        self.table.require_room(plan)
        staged = cuda.staging(plan.words, self.table.device)
        plan.write(staged.data_ptr())
        sent = staged.to(self.table.device, non_blocking=True)
        return self._run(plan, out, indices or sent.data_ptr(), count, sent.data_ptr(), draws)

    def _run(
        self,
        plan: Plan | None,
        out: list[Tensor] | None,
        indices: int,
        count: int,
        device_plan: int,
        draws: Draws | None,
        polls: bool = True,
    ) -> list[Tensor]:
        if is_dynamo_compiling():  # compiled code has called next() on a pass
            run = torch.compiler.disable(self._run)
            return run(plan, out, indices, count, device_plan, draws, polls)
        if self._report.value and polls:
            self._poll()
        self._fence.join()
        fields = (draws or Draws()).fields() if self._augments else ()
        if cuda.is_current(self._index):
            return self._launches.collate(plan, out, indices, count, device_plan, fields)
        with cuda.guard(self.table.device):
            return self._launches.collate(plan, out, indices, count, device_plan, fields)


def _launch(
    table: Table, part: range, extras: Sequence[Tensor | None], extents: Extents, planned: bool
) -> native.Launch:
    """Compile the kernel for some columns of a table, and describe it to the C++ that starts it."""
    given = [i for i in part if table.columns[i].outer * table.columns[i].width]
    kept = plan_words(table.levels, table.slots) if table.keeps_plan and not part.start else 0
    lines = table.plan_shape[0] if kept else 0
    variant, order, tilings = grouped([table.columns[i] for i in given], extents, planned, lines)
    places = [given[i] for i in order]
    columns = [table.columns[i] for i in places]
    others = [t for i in given for t in (extras[i], *table.columns[i].tables) if t is not None]
    # Pinned memory stays where it is, whatever becomes of its storage.
    data = [cuda.address_on(table.device, c.data) if table.pins else c.data for c in columns]
    return native.Launch(
        load(variant, table.device),
        [*data, *others],
        list(map(stride_of, columns)),
        places,
        tilings,
        CHECK_TILE.value if planned or (table.checked and not columns) else 0,
        kept,
        any(column.tables for column in columns),
    )


def _parts(table: Table) -> list[range]:
    """The columns of each launch."""
    columns = range(len(table.columns))
    others = max(((extra_of(c) is not None) + len(c.tables) for c in table.columns), default=0)
    size = MAX_COLUMNS * 3 // (3 + others)
    return [columns[first : first + size] for first in range(0, max(len(columns), 1), size)]


def _sent(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else cuda.uploaded(tensor, device)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
