"""Columns of sequences: laid end to end, and then padded, joined or stacked in each batch."""

from __future__ import annotations

import array
import itertools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from ..schema.nodes import ColumnNode, Node, SequencesNode
from .tensors import PAD_THEM, concatenate, from_array, plain

_NARROW = torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32
# What transformers pads its tokenizers' other outputs with.
_TOKENIZER = {"attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1}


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

    def stacked(self, name: str) -> Tensor:
        """As `[samples, length, ...]`, which needs them all of one length."""
        counts = self.offsets.diff()
        if len(counts) and int(counts.max()) * len(counts) != len(self.values):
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


def as_lists(builder: Builder, name: str, rows: Any) -> Lists:
    """Of tensors, arrays or lists of numbers."""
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
    if kinds <= {list, tuple} and (integers := _integers(rows)) is not None:
        return Lists(builder.allocated(integers), running_sum(list(map(len, rows))))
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


def _as_sequence(name: str, row: object) -> Tensor:
    row = unlabelled(row)
    if isinstance(row, Tensor) or is_array(row):
        return row if isinstance(row, Tensor) else from_array(name, row)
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


def paddings_in(builder: Builder, keys: Sequence[Hashable]) -> dict[Hashable, Padding]:
    """Of a mapping with these keys: none, unless `pad_values` names one of them."""
    given = dict(builder.options.paddings)
    if not (own := [given[key] for key in keys if key in given]):
        return {}
    return {key: own[0]._replace(value=value) for key, value in _TOKENIZER.items()} | given


def add_fields(
    builder: Builder,
    name: str,
    columns: Mapping[Hashable, Any],
    add: Callable[[Hashable, Any], Node],
) -> dict[Hashable, Node]:
    """Add a mapping's columns. `add` is for those that need no padding.

    If it has a key of `pad_values`, its lists are read as transformers' collators read them.
    """
    paddings = paddings_in(builder, list(columns))
    fields: dict[Hashable, Node] = {}
    padded: dict[Hashable, Lists] = {}
    for key, column in columns.items():
        own = f"{name}[{key!r}]"
        if key in paddings and holds_sequences(column):
            builder.expect(own, len(column))
            padded[key] = as_lists(builder, own, column)
            fields[key] = add_lists(builder, own, padded[key], paddings[key])
        else:
            fields[key] = add(key, _as_tensor(builder, own, column) if paddings else column)
        chosen = hasattr(column, "column") or (
            isinstance(column, Lists) and column.dtype
        )  # by Convert
        if paddings and not chosen and isinstance(node := fields[key], ColumnNode):
            builder.edit(node, _as_collators_give)
    given, mask = dict(builder.options.paddings), "attention_mask"
    if padded and mask not in columns and mask in given:
        inputs = padded[next(key for key in ("input_ids", *given, *padded) if key in padded)]
        lists = Lists(
            torch.ones(len(inputs.values), dtype=torch.int8, device=HOST),
            inputs.offsets,
            torch.int64,
        )
        fields[mask] = add_lists(builder, f"{name}[{mask!r}]", lists, paddings[mask])
    return fields


def _as_collators_give(column: Column) -> Column:
    """They go through Python's numbers, which makes int64 and float32. Images are left alone."""
    dtype = column.data.dtype
    if column.convert or column.row or (column.kind != Kind.STACK and column.data.dim() > 2):
        return column
    if dtype == torch.float64:
        return column._replace(convert=Conversion(torch.float32))
    return column._replace(convert=Conversion(torch.int64)) if dtype in _NARROW else column


def holds_sequences(column: object) -> bool:
    if isinstance(column, list) and column:
        return isinstance(column[0], list | tuple) or getattr(column[0], "ndim", 0) > 0
    return isinstance(column, Lists) or (isinstance(column, Tensor) and column.dim() > 1)


def _as_tensor(builder: Builder, name: str, column: Any) -> Any:
    """Python's numbers, and lists of them, become what `torch.tensor` makes of them."""
    if not isinstance(column, list):
        return column
    first: Any = column
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) not in (bool, int, float):
        return column
    if holds_sequences(column):
        return as_lists(builder, name, column).stacked(name)
    try:
        return torch.tensor(column, device=HOST)
    except (TypeError, ValueError, RuntimeError):  # `add` will name the sample
        return column
