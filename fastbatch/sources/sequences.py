"""Columns of sequences: laid end to end, and then padded, joined or stacked in each batch."""

from __future__ import annotations

import array
import itertools
import numbers
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import integer, is_array, running_sum, unlabelled
from ..kernels import reference
from ..kernels.cpu import HOST
from ..kernels.table import Column, Conversion, Kind, Padding
from ..kernels.words import select
from ..schema.builder import Builder
from ..schema.columns import MAX_MULTIPLE
from ..schema.containers import is_sequence
from ..schema.narrowing import narrowed
from ..schema.nodes import ColumnNode, Node, SequencesNode
from .tensors import PAD_THEM, concatenate, from_array, plain


@dataclass(frozen=True)
class Lists:
    """Sequences end to end on the host, in memory that nobody writes."""

    values: Tensor
    offsets: Tensor  # int64 [samples + 1], from 0
    dtype: torch.dtype | None = None  # of a batch, if it is another

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Tensor) -> Lists:
        counts = self.offsets.diff()[rows]
        chosen = reference.spans(self.offsets[rows], counts, int(counts.sum()))
        return Lists(select(self.values, 0, chosen), running_sum(counts), self.dtype)

    @property
    def is_even(self) -> bool:
        return not len(self) or int(self.offsets.diff().max()) * len(self) == len(self.values)

    def stacked(self, name: str) -> Tensor:
        """As `[samples, length, ...]`, which needs them all of one length."""
        counts = self.offsets.diff()
        if not self.is_even:
            odd = (counts != counts[0]).nonzero()
            raise ValueError(
                f"{name} is of length {int(counts[0])} in sample 0, but of length "
                f"{int(counts[odd[0]])} in sample {int(odd[0])}. {PAD_THEM}"
            )
        return self.values.view(len(self), int(counts[:1].sum()), *self.values.shape[1:])


def padding_of(value: object, side: object, multiple: object, name: str = "pad_value") -> Padding:
    value = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
    if not isinstance(value, numbers.Real):
        hint = " A tokenizer with no pad token often pads with its eos_token_id." * (value is None)
        raise TypeError(f"{name} must be a number, not {value!r}.{hint}")
    if side not in ("left", "right"):
        raise ValueError(f'padding_side must be "left" or "right", not {side!r}.')
    count = 1 if multiple is None else integer("pad_to_multiple_of", multiple, 1, MAX_MULTIPLE)
    return Padding(int(value) if isinstance(value, int) else float(value), side == "left", count)


def paddings_of(
    values: object, side: object, multiple: object
) -> tuple[tuple[Hashable, Padding], ...]:
    """Check `pack`'s arguments."""
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f'pad_values must be a dict, such as {{"input_ids": 0}}, not {values!r}.')
    if not values and (side, multiple) != ("right", None):
        raise ValueError(
            "padding_side and pad_to_multiple_of are for the keys in pad_values. A Ragged takes "
            "its own."
        )
    pairs = (values or {}).items()
    return tuple([(k, padding_of(v, side, multiple, f"pad_values[{k!r}]")) for k, v in pairs])


def at(column: Any, rows: Tensor | None) -> Any:
    """These rows, or all, of `Lists`, a tensor or a list."""
    if rows is None or isinstance(column, Lists):
        return column if rows is None else column[rows]
    if isinstance(column, Tensor):
        return select(column, 0, rows.to(column.device))
    return [column[i] for i in rows.tolist()]


def each_of(column: Any) -> list[Any]:
    """The samples of `Lists`, a tensor or a list."""
    if not isinstance(column, Lists):
        return list(column)
    values = column.values.to(column.dtype or column.values.dtype)
    return list(values.split(column.offsets.diff().tolist()))


def as_lists(builder: Builder, name: str, rows: Any, wide: bool = False) -> Lists:
    """Of tensors, arrays or lists of numbers. If `wide`, Python's floats stay float64."""
    if isinstance(rows, Lists):
        return rows
    if isinstance(rows, Tensor) and rows.dim() > 1:
        builder.found_on(name, rows.device)
        values = (
            plain(name, rows)
            .flatten(0, 1)
            .to(HOST, memory_format=torch.contiguous_format, copy=True)
        )
        return Lists(
            builder.allocated(values), torch.arange(len(rows) + 1, device=HOST) * rows.shape[1]
        )
    kinds = set(map(type, rows))
    if kinds <= {list, tuple}:
        if (flat := _integers(rows)) is None:
            flat = _numbers(name, list(itertools.chain.from_iterable(rows)), wide)
        if flat is not None:
            return Lists(builder.allocated(flat), running_sum(list(map(len, rows))))
    if kinds != {Tensor}:
        rows = [_as_sequence(f"{name} of sample {i}", row) for i, row in enumerate(rows)]
    if scalars := [i for i, row in enumerate(rows) if row.dim() == 0]:
        raise ValueError(f"{name} of sample {scalars[0]} is one number, not a sequence.")
    values, _, offsets = concatenate(builder, name, rows, 0)
    return Lists(values, offsets)


def _integers(rows: Any) -> Tensor | None:
    """Tokens, several times faster than by a tensor for each row."""
    if type(next(itertools.chain.from_iterable(rows), None)) is not int:
        return None
    try:
        return torch.frombuffer(
            array.array("q", itertools.chain.from_iterable(rows)), dtype=torch.int64
        )
    except (TypeError, OverflowError):
        return None


def _numbers(name: str, values: list[Any], wide: bool) -> Tensor | None:
    """What `torch.tensor` makes of them, if anything."""
    for masked in (value for value in values if hasattr(value, "mask")):
        from_array(name, masked)  # torch would read what lies under a mask
    try:
        found = torch.tensor(values, device=HOST)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    if found.dtype != torch.get_default_dtype() or not (wide or found.isinf().any()):
        return found
    exact = torch.tensor(values, dtype=torch.float64, device=HOST)
    return exact if wide else narrowed(name, exact, found.dtype)


def _as_sequence(name: str, row: object) -> Tensor:
    row = unlabelled(row)
    if isinstance(row, Tensor) or is_array(row):
        return row if isinstance(row, Tensor) else from_array(name, row)
    if isinstance(row, list | tuple) and (found := _numbers(name, list(row), False)) is not None:
        return found
    try:
        return torch.tensor(row, device=HOST)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is no sequence of numbers: {error}") from None


def add_lists(builder: Builder, name: str, lists: Lists, padding: Padding | None) -> ColumnNode:
    """With no `padding`, a batch has its samples' rows end to end."""
    builder.expect(name, len(lists))
    column = Column(name, lists.values, builder.level(lists.offsets))
    if lists.dtype not in (None, lists.values.dtype):
        column = column._replace(convert=Conversion(lists.dtype))
    return builder.column(
        column if padding is None else column._replace(kind=Kind.STACK, padding=padding)
    )


def add_sequences(builder: Builder, name: str, lists: Lists, padding: Padding | None) -> Node:
    """The same with the lengths, or the bounds, beside the values."""
    values = add_lists(builder, name, lists, padding)
    level = builder.column_at(values).level
    if padding is None:
        return SequencesNode((values, builder.generated(Kind.PTR, level, torch.int32)), True)
    return SequencesNode((values, builder.generated(Kind.COUNTS, level)), False, padding.left)


def holds_sequences(column: object) -> bool:
    if isinstance(column, list) and column:
        return is_sequence(column[0]) or getattr(column[0], "ndim", 0) > 0
    return isinstance(column, Lists) or (isinstance(column, Tensor) and column.dim() > 1)


def as_tensor(builder: Builder, name: str, column: Any, wide: bool = False) -> Any:
    """Python's numbers, and lists of them, become what `torch.tensor` makes of them."""
    if not isinstance(column, list):
        return column
    first: Any = column
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) not in (bool, int, float):
        return column
    if holds_sequences(column):
        return as_lists(builder, name, column, wide).stacked(name)
    numbers = _numbers(name, column, wide)
    return column if numbers is None else numbers  # which will raise, with the sample's number
