"""The fields of a mapping under `pad_values`, as transformers' collators give them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from ..kernels.table import Column, Conversion, Kind, Padding
from ..kernels.words import as_words
from ..schema.builder import Builder
from ..schema.columns import check_padding
from ..schema.narrowing import narrowed
from ..schema.nodes import ChoicesNode, ColumnNode, Node
from .pending import Pending
from .sequences import Lists, add_lists, as_lists, as_tensor, holds_sequences
from .tensors import require_same

_NARROW = torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32
_COLLATED = {torch.float64: torch.float32, **dict.fromkeys(_NARROW, torch.int64)}
# What transformers pads its tokenizers' other outputs with.
_TOKENIZER = {"attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1}


class _Field(NamedTuple):
    lists: Lists
    choices: int = 0  # if each sample has so many of the lists, and not one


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
) -> tuple[dict[Hashable, Node], bool]:
    """Add a mapping's columns, and say whether any is padded. `add` is for those that are not.

    If it has a key of `pad_values`, its lists are read as transformers' collators read them.
    """
    paddings = paddings_in(builder, list(columns))
    if not paddings:
        return {key: add(key, column) for key, column in columns.items()}, False
    padded = _padded(builder, name, {k: c for k, c in columns.items() if k in paddings})
    mask = "attention_mask"
    if padded and mask not in columns and mask in dict(builder.options.paddings):
        order = "input_ids", *dict(builder.options.paddings), *padded
        padded[mask] = _mask_of(name, padded, next(key for key in order if key in padded))
    fields: dict[Hashable, Node] = {}
    for key, column in (dict(columns) | padded).items():
        own = f"{name}[{key!r}]"
        if key in padded:
            fields[key] = node = _add_padded(builder, own, padded[key], paddings[key])
            chosen = padded[key].lists.dtype is not None
        else:
            fields[key] = node = add(key, as_tensor(builder, own, column))
            chosen = hasattr(column, "column") or bool(isinstance(column, Lists) and column.dtype)
        if isinstance(node, ColumnNode) and not chosen:  # by `Convert`
            builder.edit(node, _as_collators_give)
        if isinstance(node, ColumnNode) and key not in padded and padded:
            builder.met.numbers.add(key)
    builder.met.padded.update(padded)
    return fields, bool(padded)


def _padded(builder: Builder, name: str, columns: dict[Hashable, Any]) -> dict[Hashable, _Field]:
    """Those of the columns that hold sequences."""
    found: dict[Hashable, _Field] = {}
    for key, column in columns.items():
        own = f"{name}[{key!r}]"
        if holds_sequences(column := _transformed(own, column)):
            builder.expect(own, len(column))
            found[key] = _field_of(builder, own, column)
    # Lists of one length show no choices by themselves, but a token is one number.
    tokens = [found[key] for key in ("input_ids", *_TOKENIZER) if key in found]
    if any(_as_choices(field).choices for field in tokens):
        return {key: _as_choices(field) for key, field in found.items()}
    return found


def _transformed(name: str, column: Any) -> Any:
    """Sequences are padded in the kernel, so their transforms must have run by now."""
    if not isinstance(column, list) or not isinstance(column[0], Pending):
        return column
    values = [each.value if isinstance(each, Pending) else each for each in column]
    if holds_sequences(values) and any(isinstance(each, Pending) and each.steps for each in column):
        raise TypeError(
            f"{name} is padded, and takes no transform that runs for each batch. Use "
            "batch_transform=; or if it is not random, mark it by fastbatch.deterministic."
        )
    return values


def _field_of(builder: Builder, name: str, column: Any) -> _Field:
    if not isinstance(column, list) or len(_inner_lengths(column)) < 2:
        return _Field(as_lists(builder, name, column))
    way_out = "Nested lists are padded within each choice, so all samples need as many choices."
    require_same(name, column, len, lambda count: f"{count} lists of uneven lengths", way_out)
    choices = [choice for sample in column for choice in sample]
    return _Field(as_lists(builder, f"A choice in {name}", choices), len(column[0]))


def _inner_lengths(rows: list[Any]) -> set[int]:
    lengths: set[int] = set()
    for row in rows:
        if isinstance(row, list | tuple):
            if holds_sequences(list(row[:1])):
                lengths.update(len(item) for item in row if holds_sequences([item]))
        elif getattr(row, "ndim", 0) > 1 and len(row):
            lengths.add(row.shape[1])
    return lengths


def _as_choices(field: _Field) -> _Field:
    """The same with a list for each row, if all samples are `[choices, length]`."""
    values, counts = field.lists.values, field.lists.offsets.diff()
    if field.choices or values.dim() != 2 or not len(values) or (counts != counts[0]).any():
        return field
    offsets = torch.arange(len(values) + 1, device=HOST) * values.shape[1]
    return _Field(Lists(values.flatten(), offsets, field.lists.dtype), int(counts[0]))


def _mask_of(name: str, padded: dict[Hashable, _Field], key: Hashable) -> _Field:
    lists, choices = padded[key]
    if key == "input_ids" and lists.values.dim() > 1:
        raise ValueError(
            f"{name}['input_ids'] has nested lists, which may be choices or tokens of several "
            "numbers, so the shape of their attention_mask is unknown. Put one in the data."
        )
    ones = torch.ones(len(lists.values), dtype=torch.int8, device=HOST)
    return _Field(Lists(ones, lists.offsets, torch.int64), choices)


def _add_padded(builder: Builder, name: str, field: _Field, padding: Padding) -> Node:
    lists, choices = field
    if not choices:
        return add_lists(builder, name, lists, padding)
    # A sample is stored as `[its longest, choices]`, which the kernel pads as any sequence.
    dtype = lists.dtype or _COLLATED.get(lists.values.dtype, lists.values.dtype)
    values, counts = narrowed(name, lists.values, dtype), lists.offsets.diff()
    check_padding(Column(name, values, padding=padding))
    offsets = running_sum(counts.view(-1, choices).amax(1))
    starts = offsets[1:, None] - counts.view(-1, choices) if padding.left else offsets[:-1, None]
    shifts = starts.expand(-1, choices).flatten() - lists.offsets[:-1]
    owners = torch.repeat_interleave(counts)
    rows = torch.arange(len(values), device=HOST) + shifts[owners]
    out = values.new_full((int(offsets[-1]), choices, *values.shape[1:]), padding.value)
    as_words(out)[rows, owners % choices] = as_words(values)
    return ChoicesNode(add_lists(builder, name, Lists(builder.allocated(out), offsets), padding))


def _as_collators_give(column: Column) -> Column:
    """They go through Python's numbers, which makes int64 and float32. Images are left alone."""
    dtype = _COLLATED.get(column.data.dtype)
    if column.convert or column.row or (column.kind != Kind.STACK and column.data.dim() > 2):
        return column
    return column if dtype is None else column._replace(convert=Conversion(dtype))
