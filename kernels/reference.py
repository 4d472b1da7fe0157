"""Both kernels in plain torch: what the others are tested against, and the path for any device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import backend, cpu, cuda, images, points
from .adjust import Adjust, adjusted
from .augment import Images, Points
from .backend import ImageStep, Operator, permute_from_host
from .draws import Draws
from .hashes import permuted
from .order import Order, Run, draws_of
from .python.plan import Plan, Planner
from .reference_neighbors import NeighborSampler as NeighborSampler
from .resize import Resize, resized
from .table import DENSE, SPREAD_BITS, SPREAD_ROWS, Column, Kind, Spread, Table, strides
from .words import as_words, select, values_of


def sample(order: Order, start: int, count: int, device: torch.device) -> Tensor:
    """Return `count` positions of `order`, from `start` on, as int64 `[count]`."""
    # On the host: a device would be waited for at each step of the walk.
    values = permuted(order.n, order.low_bits, order.radix, order.keys, order.step, start, count)
    if order.tickets is not None:
        values = torch.searchsorted(order.tickets[values.device], values, right=True) - 1
    return values.to(device)


permute = functools.partial(permute_from_host, sample)


def operator(step: ImageStep, dtype: torch.dtype, device: torch.device) -> Operator:
    """See `Backend`. It takes float64 too."""
    if isinstance(step, Adjust):
        function = functools.partial(adjusted, step)
    elif isinstance(step, Resize):
        function = functools.partial(resized, step)
    else:
        if (convert := step.convert) is not None and convert.moments is not None:
            convert = convert._replace(moments=cuda.uploaded(convert.moments, device))
        assert isinstance(step.augment, Images)
        function = functools.partial(images.augmented, step.augment, convert)
    return lambda batch, draws: function(batch, draws.keys(len(batch), batch.device))


def same_bits(a: Tensor, b: Tensor) -> bool:
    a, b = (t.detach().resolve_conj().resolve_neg().cpu() for t in (a, b))
    return torch.equal(*[as_words(torch.view_as_real(t) if t.is_complex() else t) for t in (a, b)])


def first_rows(data: Tensor, dim: int, count: int) -> Tensor:
    """Return a contiguous copy of the first `count` rows along `dim`, of any dtype."""
    rows = data.narrow(dim, 0, count)
    if rows.requires_grad:
        return rows.clone(memory_format=torch.contiguous_format)
    out = rows.new_empty(rows.shape)
    as_words(out).copy_(as_words(rows))
    return out


def spans(sources: Tensor, counts: Tensor, total: int) -> Tensor:
    """Join `range(source, source + count)` of every pair, as int64 `[total]`."""
    moves = sources - (counts.cumsum(0) - counts)
    rows = moves.repeat_interleave(counts, output_size=total)
    return rows.add_(torch.arange(total, device=rows.device))


class Collator(backend.Collator):
    """Collates with a few vectorized torch calls a column."""

    def __init__(self, table: Table, parent: backend.Collator | None = None) -> None:
        if parent is not None:
            parent.prepare()
        if table.on_host and any(isinstance(column.augment, Points) for column in table.columns):
            raise TypeError("Only the Triton backend moves points that stay on the host.")
        self._table, self._storages = table, cpu.storages(table)
        self._planner = Planner(
            table.size, table.selection, table.offsets, table.levels, table.slots
        )
        data = [tensor for column in table.columns for tensor in (column.data, *column.tables)]
        self._fence = cuda.Fence(table.device, (), data)

    def prepare(self) -> None:
        self._storages.check()
        self._fence.join()

    def sample(self, chunk: Run) -> tuple[Tensor, None]:
        return sample(chunk.order, chunk.start, chunk.length, self._table.device), None

    def batches(self, run: Run) -> Iterator[tuple[list[Tensor], Plan]]:
        return map(self.collate, cpu.batches_of(run), itertools.repeat(None), draws_of(run))

    def collate(
        self, indices: Tensor, out: list[Tensor] | None = None, draws: Draws | None = None
    ) -> tuple[list[Tensor], Plan]:
        table = self._table
        plan, device, levels = self._planner(indices), table.device, table.levels
        table.require_room(plan)
        self.prepare()
        upload = torch.cat([plan.rows[None], plan.sources, plan.sizes]).to(device)
        rows, sources, counts = upload[0], upload[1 : 1 + levels], upload[1 + levels :]
        keys = (draws or Draws()).keys(len(rows), device) if table.augments else rows
        outputs = [
            _dense(column, rows, keys)
            if column.level == DENSE
            else _ragged(column, sources, counts, plan, keys)
            for column in table.columns
        ]
        if table.slots:
            pairs = zip(table.columns, outputs, strict=True)
            outputs = [_padded(table, column, output, plan) for column, output in pairs]
            outputs += [plan.lines().to(device)] if table.keeps_plan else []
        for target, output in zip(out or (), outputs, strict=False):
            as_words(target).copy_(as_words(output).view(target.shape))
        return outputs if out is None else out, plan


def _gathered(column: Column, rows: Tensor) -> Tensor:
    """Data that stay on the host are gathered there."""
    return select(column.data, column.dim, rows.to(column.data.device)).to(rows.device)


def _dense(column: Column, rows: Tensor, keys: Tensor) -> Tensor:
    if column.kind == Kind.MASK:
        return column.data.new_ones(len(rows))
    values = _gathered(column, rows)
    if isinstance(column.augment, Images):
        return images.augmented(column.augment, column.convert, values, keys)
    return values_of(column, values)


def _ragged(column: Column, sources: Tensor, counts: Tensor, plan: Plan, keys: Tensor) -> Tensor:
    own, total = counts[column.level], plan.totals[column.level]
    if column.kind == Kind.PTR:
        return torch.cat([own.new_zeros(1), own.cumsum(0)]).to(column.dtype)
    if column.kind == Kind.COUNTS:
        return own.clone()
    if column.kind == Kind.MASK:
        return column.data.new_ones(total)
    if column.kind == Kind.BATCH:
        return torch.repeat_interleave(own, output_size=total)
    if isinstance(augment := column.augment, Points):
        level = column.level if augment.pick is None else augment.source
        sample = torch.repeat_interleave(own, output_size=total)
        rows, picks = spans(torch.zeros_like(own), own, total), (sources[level], counts[level])
        out = points.augmented(
            augment, column.data, keys[sample], rows, *(t[sample] for t in picks)
        )
    else:
        out = _gathered(column, spans(sources[column.level], own, total))
        out = values_of(column, out)
    at = column.stacked_level
    length = 1 if at is None else column.padding.length(max(plan.counts(at), default=0))
    length = length if column.capacity is None else column.capacity
    sides = None if column.side is None else counts[column.side]
    if column.kind == Kind.STACK:
        return _stacked(column, out, own, sides, length)
    if column.kind == Kind.SCATTER:
        return _scattered(column, out, own, sides, length)
    if column.shifts and out.numel():
        steps = counts[list(column.shifts)]
        starts = steps.cumsum(1) - steps
        shifts = starts.repeat_interleave(own, dim=1, output_size=total).to(out.dtype)
        if out.is_floating_point():
            # PyG adds nothing where all shifts are 0, which keeps -0.0; adding -0.0 does too.
            shifts = torch.where(starts[:, -1:] != 0, shifts, -0.0)
        out.view(column.outer, total, column.width).add_(_by_lane(column, shifts))
    if column.closed:
        return torch.cat([out, counts[column.shifts[0]].sum(0, keepdim=True).to(out.dtype)])
    return out


def _blank(column: Column, like: Tensor, shape: Sequence[int]) -> Tensor:
    """An output that is all padding."""
    out = like.new_empty_strided(shape, strides(shape, column.channels_last), dtype=column.dtype)
    as_words(out).zero_()
    return out.fill_(column.padding.value) if column.padding.value != 0 else out


def _stacked(
    column: Column, rows: Tensor, counts: Tensor, sides: Tensor | None, length: int
) -> Tensor:
    lengths = (length,) if sides is None else (length, length)
    out = _blank(column, rows, (len(counts), *lengths, *rows.shape[1:]))
    samples = torch.repeat_interleave(counts, output_size=len(rows))
    own = spans(length - counts if column.padding.left else counts * 0, counts, len(rows))
    places = (own,) if sides is None else (own // sides[samples], own % sides[samples])
    as_words(out)[(samples, *places)] = as_words(rows)
    return out


def _scattered(
    column: Column, pairs: Tensor, counts: Tensor, sides: Tensor | None, length: int
) -> Tensor:
    places, values, row = pairs[:, 0].long(), pairs[:, 1], column.shape[1:]
    width, samples = math.prod(row), torch.repeat_interleave(counts, output_size=len(pairs))
    side = torch.ones_like(places) if sides is None else sides[samples]
    inside, each = (places >= 0) & (places < side * side * width), length * length * width
    places = places + places // (side * width).clamp(min=1) * (length - side) * width
    # One more place takes those that are outside the row.
    wide = as_words(_blank(column, pairs, (len(counts), each + 1)))
    wide[samples, torch.where(inside, places, each)] = values.to(wide.dtype)
    out = pairs.new_empty(
        (len(counts), *(() if sides is None else (length, length)), *row), dtype=column.dtype
    )
    as_words(out).view(len(counts), each).copy_(wide[:, :each])
    return out


def _by_lane(column: Column, shifts: Tensor) -> Tensor:
    """`[len(column.shifts), rows]`, to broadcast over `[outer, rows, width]`."""
    if len(column.shifts) > 1:
        return shifts.view(column.outer, column.width, -1).transpose(1, 2)
    return shifts.view(1, -1, 1)


def _spread(spread: Spread, total: int, count: int, device: torch.device) -> Tensor:
    rows = range(total + spread.skip, spread.stop, spread.step)
    ratio = (min(max(len(rows), 1), SPREAD_ROWS) << SPREAD_BITS) // count
    return rows.start + rows.step * (torch.arange(count, device=device) * ratio >> SPREAD_BITS)


def _padded(table: Table, column: Column, real: Tensor, plan: Plan) -> Tensor:
    out = _blank(column, real, table.fixed_shape(column))
    if column.filler is not None:
        out.copy_(column.filler)
    elif column.kind == Kind.BATCH:
        out.fill_(table.slots - 1)
    elif column.kind == Kind.PTR:
        out.fill_(plan.totals[column.level])
    elif column.shifts and out.numel() > real.numel():
        padding = out.view(column.outer, -1, column.width)[:, plan.totals[column.level] :]
        pairs = zip(column.spread or itertools.repeat(Spread()), column.shifts, strict=False)
        lanes = [_spread(s, plan.totals[at], padding.shape[1], out.device) for s, at in pairs]
        padding.copy_(_by_lane(column, torch.stack(lanes)))
    as_words(out)[tuple(map(slice, real.shape))] = as_words(real)
    if column.kind == Kind.PTR and column.capacity is not None:
        out[-1] = column.capacity
    if column.repeats and (count := real.shape[column.dim]):
        rows = torch.arange(out.shape[column.dim], device=out.device) % count
        as_words(out).copy_(as_words(select(out, column.dim, rows)))
    return out
