"""What the collate kernels read: columns of rows, and levels that say whose rows they are."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from .augment import Augment, Batched, Images, Points
from .pins import Pin

T = TypeVar("T")

DENSE = -1  # the level "one row a sample", which needs no offsets
FIXED = -2  # in `Table.shape`
NO_SAMPLE = -(2**62) - 1  # in the padding of a plan: out of any table's range
SPREAD_BITS = 32  # after the point, in the step from one row of spread padding to the next
SPREAD_ROWS = 2**30  # the most that padding is spread over, so that 64 bits hold its steps


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * step for size, step in steps)) * tensor.element_size()


def reach(tensor: Tensor) -> int:
    """The bytes that a tensor's storage must have."""
    return (
        int(tensor.storage_offset()) * tensor.element_size() + span(tensor) if tensor.numel() else 0
    )


def strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """Of a dense tensor. With `channels_last`, its third dimension from the end is innermost."""
    dims, steps, step = list(range(len(shape))), [0] * len(shape), 1
    if channels_last:
        dims.append(dims.pop(-3))
    for dim in reversed(dims):
        steps[dim], step = step, step * max(shape[dim], 1)
    return tuple(steps)


def plan_words(levels: int, slots: int) -> int:
    """The size of a plan, which kernels/cpu/kernels.h lays out."""
    return (2 + 3 * levels) * (slots + 1)


class Kind(enum.IntEnum):
    """Where a column's values come from. The C++ and Triton kernels use the same numbers."""

    COPY = 0  # the samples' rows of `data`
    BATCH = 1  # for each row, the position of its sample in the batch
    PTR = 2  # where each sample's rows start, and the total
    STACK = 3  # the samples' rows of `data`, each padded to the longest: `[B, longest, ...]`
    COUNTS = 4  # each sample's rows
    MASK = 5  # for each row, whether it is a sample's and not padding
    SCATTER = 6  # a dense row for each sample, of which `data` has the values that are not zero


class Padding(NamedTuple):
    """What makes the samples of a `STACK` column equally long."""

    value: float = 0  # which the output's dtype holds
    left: bool = False
    multiple: int = 1  # of which that length is one

    def length(self, longest: Any) -> Any:
        """Of an integer, or of a tensor of them."""
        return -(-longest // self.multiple) * self.multiple


class DenseRow(NamedTuple):
    """A sample of a `SCATTER` column; or if that is square, one of a sample's `[n, n]` entries.

    The data are integers `[total, 2]`: a place in the row, and the bits of its value. A sample's
    places rise, and the kernels pass over any that is outside the row.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Conversion(NamedTuple):
    """`(data.to(exact) - mean) / std`, rounded to `dtype`. `exact` is at least float32."""

    dtype: torch.dtype
    moments: Tensor | None = None  # mean and std as `[2, width]` of `exact`, on the host


class Compact(NamedTuple):
    """What a column's values are, where its data hold them in fewer bits. No value is changed.

    With `one_hot`, a row has so many values, of which at most one is 1 and the others are 0. The
    data are then `[total, 1]`: the place of that 1, or any other number for none.
    """

    dtype: torch.dtype
    one_hot: int = 0


class Spread(NamedTuple):
    """The rows `range(total + skip, stop, step)` of a level whose samples have `total` rows.

    Padding points to each about as often, in ascending order; or to the first, if there is none.
    """

    skip: int = 0
    stop: int = 0
    step: int = 1


class Column(NamedTuple):
    """One tensor of a batch: the rows of all samples, laid end to end along `dim` of `data`.

    Seen flat, `data` is `[outer, total, width]`. It is contiguous, except that a `DENSE` column
    may have any stride between rows. A `DENSE` column has `dim` 0 and no shifts.

    `shifts` names the levels whose running sums are added to the values: none, one for all
    values, or one for each of the `outer * width` values of a row.

    In a padded table, a column on a level has `capacity` rows, or for `STACK` so many a sample.
    Those past the samples' are the last slot's, and hold zeros before they are shifted; or for
    `COPY` those rows of `filler`, as they are; or for `STACK` its padding. `PTR` ends with its
    capacity, if it has one. `SCATTER` needs none, unless it is square.

    If it `repeats`, that padding is the batch's own rows instead, over and over: whole samples if
    it has an entry for each slot, and otherwise single rows. A batch with none is padded as above.

    With a `spread`, the values of those rows point all over the padding of the level that shifts
    them, and not to its first row alone.

    A column with a `side` is *square*: a sample with `n` rows on that level is `[n, n, ...]`, and a
    batch `[B, longest, longest, ...]`. If it is a `STACK`, that sample has `n * n` rows of its own.

    A `closed` column has one more row after the samples', which is made as padding is. It so holds
    the total of the level that shifts it, as the row pointers of a CSR matrix end.
    """

    name: str
    data: Tensor  # empty unless `has_data`, but always on the output's device
    level: int = DENSE
    dim: int = 0
    shifts: tuple[int, ...] = ()
    kind: Kind = Kind.COPY
    convert: Conversion | None = None  # never with shifts
    capacity: int | None = None
    filler: Tensor | None = None  # on the host, and contiguous in the output's shape and dtype
    augment: Augment | None = None  # only for `COPY` and `STACK`, and never with shifts
    padding: Padding = Padding()  # only for `STACK`
    row: DenseRow | None = None  # only for `SCATTER`
    side: int | None = None  # only for `STACK` and `SCATTER`, and never converted
    closed: bool = False  # only for a `COPY` of integers `[total]` with one shift
    # Only for `COPY` and `STACK`, and never converted or augmented. If it is shifted, it has
    # integers, and one shift for each outer part.
    compact: Compact | None = None
    spread: tuple[Spread, ...] = ()  # only for padded integers; one for each shift
    repeats: bool = False  # only in a padded table, and never with shifts or a filler

    @property
    def conversion(self) -> Conversion | None:
        """All that is done to each value as it is read."""
        return self.convert if self.compact is None else Conversion(self.compact.dtype)

    @property
    def one_hot(self) -> int:
        return 0 if self.compact is None else self.compact.one_hot

    @property
    def stacked_level(self) -> int | None:
        """The level whose longest sample in a batch sizes the output, if there is one."""
        return self.level if self.side is None and self.kind == Kind.STACK else self.side

    @property
    def has_data(self) -> bool:
        return self.kind in (Kind.COPY, Kind.STACK, Kind.SCATTER)

    @property
    def multiple(self) -> int:
        """What the longest sample of a batch is rounded up to."""
        return self.padding.multiple if self.capacity is None else 1

    @property
    def pad_bits(self) -> int:
        """Eight bytes of padding."""
        if self.padding.value == 0:
            return 0
        values = torch.tensor([self.padding.value] * 8, dtype=self.dtype, device="cpu")
        return int(values.view(torch.int64)[0])

    @property
    def dtype(self) -> torch.dtype:
        """Of the output."""
        if isinstance(self.augment, Images | Batched):
            return self.augment.dtype
        if self.row is not None:
            return self.row.dtype
        return self.data.dtype if self.conversion is None else self.conversion.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output, were it to have all rows."""
        if isinstance(self.augment, Images | Batched):
            return len(self.data), *self.augment.shape
        if self.one_hot:
            return len(self.data), self.one_hot
        return self.data.shape if self.row is None else (len(self.data), *self.row.shape)

    @property
    def channels_last(self) -> bool:
        """Whether the output's third dimension from the end is the innermost in memory."""
        return isinstance(self.augment, Images | Batched) and self.augment.channels_last

    @property
    def tables(self) -> tuple[Tensor, ...]:
        """What the kernel reads to augment it."""
        augment = self.augment
        return (augment.values, augment.choices) if isinstance(augment, Images | Points) else ()

    @property
    def outer(self) -> int:
        return math.prod(self.data.shape[: self.dim])

    @property
    def width(self) -> int:
        return math.prod(self.data.shape[self.dim + 1 :])

    @property
    def stride(self) -> int:
        """Elements from one row to the next if the column is dense, else from one outer part."""
        if self.level == DENSE:
            return self.data.stride(0)
        return self.data.shape[self.dim] * self.width


class Table(NamedTuple):
    """A packed dataset. The kernels trust it: its offsets must lie inside its columns."""

    columns: tuple[Column, ...]
    offsets: Tensor  # int64 [samples + 1, levels], on the host: one sample is one cache line
    device: torch.device
    selection: Tensor | None = None  # int64, on the host: a subset's index -> sample
    slots: int = 0  # if it is padded: the samples in every batch, padding included
    # If it keeps its plan: the rows of each level, then the samples, that fit.
    most: tuple[int, ...] = ()
    # Whether the host needs each batch's plan: to size its tensors, or to pick its Python objects.
    planned: bool = True
    # If a batch may be too large for the device: what then raises, before anything is allocated.
    guard: Callable[[Plan], None] | None = None
    on_host: bool = False  # whether the data stay there, for a GPU to read
    pins: tuple[Pin, ...] = ()  # keep those pinned
    # If not, and it has no plan: on a device, an index out of range is no error, and gives zeros.
    checked: bool = True

    @property
    def data_device(self) -> torch.device:
        """Where the columns' data are. Batches are made on `device`."""
        return next((c.data.device for c in self.columns if c.has_data), self.device)

    @property
    def augments(self) -> bool:
        return any(column.augment is not None for column in self.columns)

    @property
    def levels(self) -> int:
        return self.offsets.shape[1]

    @property
    def size(self) -> int:
        """How many indices are valid."""
        return self.offsets.shape[0] - 1 if self.selection is None else self.selection.shape[0]

    @property
    def keeps_plan(self) -> bool:
        """Whether each batch's plan is one of its outputs."""
        return bool(self.most)

    @property
    def plan_shape(self) -> tuple[int, int]:
        """Of a padded table's plan."""
        return plan_words(self.levels, 0), self.slots + 1

    def shape(self, column: Column) -> list[tuple[int, int]]:
        """An output's sizes, each as a constant and an *extent* to add to it, or `FIXED`.

        Extents are those of a batch: each level's rows, each level's longest sample, its samples.
        The longest is still to be rounded up to the column's `multiple`.
        """
        sizes = [(size, FIXED) for size in column.shape]
        count = (self.slots, FIXED) if self.slots else (0, DENSE)
        if column.kind in (Kind.PTR, Kind.COUNTS):
            return [(count[0] + (column.kind == Kind.PTR), count[1])]
        stacked = column.stacked_level
        extent = column.level if stacked is None else self.levels + stacked
        rows = (int(column.closed), extent) if column.capacity is None else (column.capacity, FIXED)
        if stacked is not None:
            return [count, *[rows] * (1 + (column.side is not None)), *sizes[1:]]
        sizes[column.dim] = count if column.level == DENSE or column.kind == Kind.SCATTER else rows
        return sizes

    def fixed_shape(self, column: Column, indices: Sequence[int] = ()) -> tuple[int, ...]:
        """`shape` where no sample decides it: if padded, or if dense, for indices of this shape."""
        parts = (indices if extent == DENSE else (size,) for size, extent in self.shape(column))
        return tuple([size for part in parts for size in part])

    def require_room(self, plan: Plan) -> None:
        """Raise unless the device, or a padded batch, holds the plan's samples."""
        if self.guard is not None:
            self.guard(plan)
        if not self.most or all(map(operator.le, plan.totals, self.most[:-1])):
            return
        for level, (total, most) in enumerate(zip(plan.totals, self.most[:-1], strict=False)):
            if total > most:
                name = next(column.name for column in self.columns if column.level == level)
                raise ValueError(
                    f"These samples have {total:,} rows of {name}, but the padded batch has room "
                    f"for {most:,}. Pass fewer, or pad to a larger budget."
                )


class Plan(Protocol):
    """What the host knows of one batch. It keeps no column alive."""

    @property
    def totals(self) -> Sequence[int]:
        """The batch's rows on each level; then, so that `DENSE` indexes it, its slots."""

    @property
    def slots(self) -> int:
        """The batch's samples, padding included."""

    def samples(self) -> list[int]:
        """The table's samples that the indices stand for, without padding."""

    def take(self, values: Sequence[T]) -> list[T]:
        """The items of `values` at `samples()`."""

    def counts(self, level: int) -> list[int]:
        """Each sample's rows on `level`."""
