"""Reads a map-style dataset into a list of samples; or, if they overlap, straight into a table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..base import memory
from ..base.arguments import as_indices, is_array, warn
from ..kernels.cpu import HOST
from ..schema import cutting
from ..schema.builder import Builder
from ..schema.recipe import Packed
from ..stages.transforms.applying import transforms_in
from . import windows
from .own_transforms import leaves_of
from .pending import split
from .reading import Block, blocks, collected, read
from .samples import add_samples
from .tensors import from_array, stack

WORTH_A_LOOK = 2**20  # bytes of all samples
_WORTH_A_WORD = 2**26
_PROBED = 16  # samples
_PART_BYTES = 2**22  # are packed at a time


def read_or_packed(
    name: str, data: Any, rows: Tensor | None, parent: Builder, steps: list[Any]
) -> list[object] | Packed:
    """Return these samples, or all. `steps` are those of the transforms that they will get."""
    count, options = len(data if rows is None else rows), parent.options
    with contextlib.closing(blocks(name, data, rows, options)) as stream:
        first = next(stream)
        every, few = itertools.chain([first], stream), first.samples[:_PROBED]
        places, each = as_indices(first.rows[:_PROBED]), nbytes_of(few[0])
        if count * each < WORTH_A_LOOK or len(few) < 3 or not (shared := _overlapping(few, places)):
            return collected(every, count)
        # Steps that run once, or that take arrays, need the samples.
        needed = steps and (split(steps)[0] or any(map(is_array, leaves_of(few[0]))))
        probe = None if needed else _dense(name, few, parent)
        shifts = probe and windows.shifts_of([c.data for c in probe.table.columns], places)
        if not shifts:
            _object(name, count * shared)
            return collected(every, count)
        order = windows.Growing()
        with contextlib.suppress(windows.UnlikeError):
            packed, own = windows.joined(_parts(name, every, parent, each, order), shifts)
            own = torch.empty_like(own).index_copy_(0, order.values, own)
            whole = len(own) == packed.table.size and bool((own.diff() == 1).all())
            return packed if whole else cutting.selected(packed, own)
    _object(name, count * shared)
    return read(name, data, rows, options)


def nbytes_of(sample: object) -> int:
    """Of its dense tensors and arrays."""
    return sum(value.nbytes for value in _arrays_in(sample))


def _arrays_in(sample: object) -> list[Any]:
    return [
        value
        for value in leaves_of(sample)
        if is_array(value)
        or (type(value) is Tensor and value.layout is torch.strided and not value.is_nested)
    ]


def _overlapping(samples: list[object], places: Tensor) -> int:
    """The bytes of a sample that are windows, by what a few samples show."""
    found = 0
    for values in zip(*map(_arrays_in, samples), strict=False):
        with contextlib.suppress(TypeError, ValueError):  # which packing will raise, if they matter
            rows = stack(None, "", [from_array("", v) if is_array(v) else v for v in values])
            found += values[0].nbytes * windows.overlaps(rows, places)
    return found


def _dense(name: str, samples: list[object], parent: Builder) -> Packed | None:
    """Pack a few samples, unless they have more than numbers of fixed shapes."""
    builder = Builder(parent.options._replace(compact=False), parent)
    builder.expect(name, len(samples))
    try:
        packed = builder.finish(add_samples(builder, name, samples), None, copy=False)
    except (
        TypeError,
        ValueError,
    ):  # which packing all of them will raise, with the sample's number
        return None
    return None if packed.planned or transforms_in(packed.recipe.tree) else packed


def _parts(
    name: str, every: Iterator[Block], parent: Builder, each: int, order: windows.Growing
) -> Iterator[tuple[Packed, Tensor]]:
    """Yield some blocks at a time, packed, with their rows. Their places go to `order`."""
    while some := list(itertools.islice(every, min(_PART_BYTES // (64 * each) + 1, 64))):
        samples, places, rows = ([*itertools.chain(*field)] for field in zip(*some, strict=True))
        if (packed := _dense(name, samples, parent)) is None:
            raise windows.UnlikeError
        order.append(as_indices(places))
        yield packed, as_indices(rows)


def _object(name: str, needed: int) -> None:
    """Say what to pass instead, before the memory is spent."""
    message = (
        f"The samples of {name} overlap, but not so that fastbatch can store them once. One by one "
        f"they take {needed:,} bytes. {windows.ADVICE}"
    )
    if not memory.could_hold(HOST, needed):
        raise torch.OutOfMemoryError(message)
    if needed >= _WORTH_A_WORD:
        warn(message)
