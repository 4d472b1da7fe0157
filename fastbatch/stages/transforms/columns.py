"""Columns of images and their steps -> what the kernels do, and what is left to Python.

One column may become several views. Several columns may go together, as images and masks do.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...kernels.augment import Batched
from ...kernels.cpu import HOST
from ...kernels.table import Column
from ...schema.forms import PICTURES, is_tv_form
from .chain import Place, chain_of
from .forms import Form
from .fused import Fused
from .images import FROM_ARRAYS, Images
from .known import (
    UnsupportedError,
    Words,
    describe,
    ends_with_views,
    is_known,
    is_v2,
    name_of,
    options_of,
)
from .resizing import Originals

MAX_SIDE = 2**15 - 1  # in pixels


class Source(NamedTuple):
    """A dense column. With `originals`, its one row only says how many channels those have."""

    column: Column
    form: Form
    originals: Originals | None = None


class Result(NamedTuple):
    column: Column | None  # or None, if originals stay as they are stored
    form: Form  # of its rows
    rest: list[Any]  # the steps that are left to Python
    reason: str = ""  # why the first is, if it is known


def is_image(shape: Sequence[int], dtype: torch.dtype, form: Form) -> bool:
    fits = len(shape) >= 2 and 0 < torch.Size(shape).numel() < 2**30 and max(shape[-2:]) <= MAX_SIDE
    is_other = is_tv_form(form) and form not in (*PICTURES, "Mask")
    return fits and not (dtype.is_complex or is_other or (form == "array" and len(shape) > 3))


def transformed(
    source: Source, steps: list[Any], words: Words, place: Place, channels_last: bool
) -> Result | list[Result]:
    """Return one result; or a list with one for each view, if the kernels reach a last `Views`.

    Raise if a step does not fit the images.
    """
    (column, form, _), shared = source, steps[:-1] if ends_with_views(steps) else steps
    first = steps[:1] if shared is steps or shared else [o[0] for o in options_of(steps[0]) if o]
    converts = any(name_of(step) in FROM_ARRAYS for step in _opened(steps))
    if form == "array" and not converts and (known := next(filter(is_known, first), None)):
        raise TypeError(
            f"{describe(known)} takes tensors or PIL images, but {column.name} holds NumPy "
            "arrays. Put ToTensor() or v2.ToImage() first if they are [H, W, C], or pass "
            "torch.from_numpy(array) if they are [C, H, W]."
        )
    if not is_image(column.data.shape[1:], column.dtype, form):
        return Result(column, form, steps, f"a sample of {column.name} is no image")
    images, rest, reason = taken(_images(source, words, place), shared, column.name)
    if rest or shared is steps or (shared and images.form == "array"):
        rest = steps[len(shared) - len(rest) :]
        return _result(source, images, steps, rest, reason, place, channels_last)
    results = []
    for own in options_of(steps[-1]):
        view, rest, reason = taken(copy.copy(images), own, column.name)
        results.append(_result(source, view, [*shared, *own], rest, reason, place, channels_last))
    return results


def together(
    sources: Sequence[Source], steps: list[Any], words: Words, place: Place, channels_last: bool
) -> list[Result]:
    """The same steps with the same draws for each column, as torchvision's v2 does them."""
    first, count, reason = words.used, len(steps), ""
    if not all(is_image(s.column.data.shape[1:], s.column.dtype, s.form) for s in sources):
        count = 0
    count = next((at for at, step in enumerate(steps[:count]) if not is_v2(step)), count)
    while True:
        made = []
        for source in sources:
            words.used = first
            made.append(taken(_images(source, words, place), steps[:count], source.column.name))
        if not (left := max(made, key=lambda each: len(each[1])))[1]:
            break
        count, reason = count - len(left[1]), left[2]
    return [
        _result(source, images, steps, steps[count:], reason, place, channels_last)
        for source, (images, _, _) in zip(sources, made, strict=True)
    ]


def reads_originals(channels: Sequence[int], form: Form, steps: list[Any]) -> bool:
    """Whether the kernels can do these steps on uint8 images of any size, until they have one."""
    if ends_with_views(steps):
        return all(
            reads_originals(channels, form, [*steps[:-1], *o]) for o in options_of(steps[-1])
        )
    count = next((at for at, s in enumerate(steps, 1) if name_of(s) == "RandomResizedCrop"), 0)
    none = torch.empty(0, 2, dtype=torch.int64, device=HOST)
    row = Column("", torch.empty(1, *channels, 1, 1, dtype=torch.uint8, device=HOST))
    source = Source(row, form, Originals(none.flatten(), none[:, 0], none))
    return (
        count > 0 and not taken(_images(source, Words(), Place(HOST, None)), steps[:count], "")[1]
    )


def taken(images: Images, steps: list[Any], name: str) -> tuple[Images, list[Any], str]:
    """Add as many steps as can be. Also return the others, and why the first of those cannot."""
    for at, step in enumerate(steps):
        before, used = copy.copy(images), images.words.used
        try:
            images.add(step, ())
        except UnsupportedError as error:
            images.words.used = used
            return before, steps[at:], str(error)
        except ValueError as error:
            raise ValueError(f"{describe(step)} does not fit {name}: {error}.") from None
    return images, [], ""


def _opened(steps: list[Any]) -> list[Any]:
    views = [own for step in steps if name_of(step) == "Views" for own in options_of(step)]
    return [*steps, *(step for own in views for step in _opened(own))]


def _images(source: Source, words: Words, place: Place) -> Images:
    return Images.of(*source, words, place.device)


def _result(
    source: Source,
    images: Images,
    steps: list[Any],
    rest: list[Any],
    reason: str,
    place: Place,
    channels_last: bool,
) -> Result:
    column, (first, *later), fused = source.column, images.links(), images.fused
    if source.originals is not None and images.rows is None:  # no step has given them one size
        return Result(None, source.form, steps, reason)
    if rest and (images.form == "array" or len(rest) == len(steps)):  # Python gets them as they are
        return Result(column, source.form, steps, reason)
    channels_last = channels_last and not rest and len(fused.shape) == 3
    augment = None
    if images.rows is not None:
        column = Column(column.name, images.rows)
    elif isinstance(first, Fused):
        if not (later or channels_last) and first.does_nothing and fused.shape == column.shape[1:]:
            return Result(column, images.form, rest, reason)
        augment, convert = first.finish(place.device, channels_last and not later)
        column = column._replace(augment=augment, convert=convert)
    if later:
        chain = chain_of(later, place, channels_last)  # type: ignore[arg-type]
        batched = Batched(augment, chain, fused.shape, fused.dtype, channels_last)
        column = column._replace(augment=batched)
    return Result(column, images.form, rest, reason)
