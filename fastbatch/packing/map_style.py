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
from ..schema.builder import Builder, Options
from ..schema.recipe import Packed
from ..transforms.applying import transforms_in
from . import windows
from .own_transforms import leaves_of
from .pending import split
from .reading import Block, blocks, collected, read
from .samples import add_samples

_WORTH_A_LOOK = 2**20  # bytes of all samples
_WORTH_A_WORD = 2**26
_PROBED = 16  # samples
_PART_BYTES = 2**22  # are packed at a time


def read_or_packed(
    name: str, data: Any, rows: Tensor | None, options: Options, steps: list[Any]
) -> list[object] | Packed:
    """Return these samples, or all. `steps` are those of the transforms that they will get."""
    count = len(data if rows is None else rows)
    with contextlib.closing(blocks(name, data, rows, options)) as stream:
        first = next(stream)
        every, few = itertools.chain([first], stream), first.samples[:_PROBED]
        tensors = [v for v in leaves_of(few[0]) if isinstance(v, Tensor) or is_array(v)]
        each = sum(
            t.nbytes for t in tensors if getattr(t, "layout", torch.strided) is torch.strided
        )
        if (
            count * each < _WORTH_A_LOOK
            or len(few) < 3
            or (probe := _dense(name, few, options)) is None
        ):
            return collected(every, count)
        places, columns = as_indices(first.rows[:_PROBED]), [c.data for c in probe.table.columns]
        if (shifts := windows.shifts_of(columns, places)) is None:
            if windows.shifts_of([t.movedim(-1, 1) if t.dim() > 2 else t for t in columns], places):
                _object(name, count * each)
            return collected(every, count)
        if steps and (split(steps)[0] or any(map(is_array, tensors))):  # they need the samples
            _object(name, count * each)
            return collected(every, count)
        order: list[Tensor] = []
        with contextlib.suppress(windows.UnlikeError):
            packed, own = windows.joined(_parts(name, every, options, each, order), shifts)
            own = torch.empty_like(own).index_copy_(0, torch.cat(order), own)
            whole = len(own) == packed.table.size and bool((own.diff() == 1).all())
            return packed if whole else cutting.selected(packed, own)
    _object(name, count * each)
    return read(name, data, rows, options)


def _dense(name: str, samples: list[object], options: Options) -> Packed | None:
    """Pack a few samples, unless they have more than numbers of fixed shapes."""
    builder = Builder(options)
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
    name: str, every: Iterator[Block], options: Options, each: int, order: list[Tensor]
) -> Iterator[tuple[Packed, Tensor]]:
    """Yield some blocks at a time, packed, with their rows. Their places go to `order`."""
    while some := list(itertools.islice(every, min(_PART_BYTES // (64 * each) + 1, 64))):
        samples, places, rows = ([*itertools.chain(*field)] for field in zip(*some, strict=True))
        if (packed := _dense(name, samples, options)) is None:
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
