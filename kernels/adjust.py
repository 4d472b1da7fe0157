"""Steps that keep an image's size: their definition, and the same in plain torch.

Each step picks one *choice* for each image, so that a policy is as much one step as a blur is. The
kernels read steps and choices from tables, and know nothing of the transforms behind them.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import colors
from .draws import below, passes, uniform, word
from .resize import rounded

ALWAYS = 2**31  # the threshold that every draw passes


class Change(enum.IntEnum):
    """What a choice does, and its values. The kernels use the same numbers.

    A *drawn* value is a least one and a span, between which a word of the choice picks.
    """

    NOTHING = 0
    # These have one drawn value, as torchvision's functions take it.
    BRIGHTNESS = 1
    SATURATION = 2
    GRAY = 3  # in each of three channels
    HUE = 4
    POSTERIZE = 5  # to so many levels
    SOLARIZE = 6
    CONTRAST = 7
    AUTOCONTRAST = 8
    EQUALIZE = 9
    SHARPNESS = 10
    # Its radius across and down, and then the weights from the middle outwards, likewise.
    BLUR = 11
    # Drawn: the angle, the translations, the scale and the shears. Then the centre of rotation,
    # whether it is bilinear, whether it blends with the fill, and the fill of each channel.
    AFFINE = 12


class Choice(NamedTuple):
    change: Change
    values: Sequence[float] = (0, 0)
    word: int = 0  # of its first drawn value
    threshold: int = ALWAYS


class Choices(NamedTuple):
    """One step. Its `word` picks a group, and its `own` word one of that group's choices.

    An image gets that one if it passes the gates, and the word after `own` the choice's threshold.
    """

    groups: Sequence[Sequence[Choice]]  # of one length
    word: int = 0
    own: int = 0
    gates: tuple[int, ...] = ()


class Adjust(NamedTuple):
    """Of a batch `[B, *shape]`, which it overwrites. The tables are on the batch's device."""

    shape: tuple[int, ...]
    given: tuple[Choices, ...]
    steps: Tensor  # int64 [steps, 5 + gates]: first choice, groups, their length, the two words
    choices: Tensor  # int64 [choices, 4]: change, first value, word, threshold
    values: Tensor  # float64

    @classmethod
    def of(
        cls, shape: Sequence[int], given: Sequence[Choices], upload: Callable[[Tensor], Tensor]
    ) -> Adjust:
        steps, choices, values = [], list[tuple[int, ...]](), list[float]()
        most = max(len(step.gates) for step in given)
        for groups, first, own, gates in given:
            unused = (0, ALWAYS) * ((most - len(gates)) // 2)
            steps.append((len(choices), len(groups), len(groups[0]), first, own, *gates, *unused))
            for choice in (choice for group in groups for choice in group):
                choices.append((choice.change, len(values), choice.word, choice.threshold))
                values += choice.values
        each = (steps, torch.int64), (choices, torch.int64), (values, torch.float64)
        tables = (upload(torch.tensor(rows, dtype=dtype, device="cpu")) for rows, dtype in each)
        return cls(tuple(shape), tuple(given), *tables)

    @property
    def changes(self) -> set[Change]:
        return {each.change for step in self.given for group in step.groups for each in group}


def adjusted(adjust: Adjust, batch: Tensor, keys: Tensor) -> Tensor:
    """On a device, every image gets each of a step's changes, so that nothing waits."""
    first = 0
    for groups, number, own, gates in adjust.given:
        at = below(word(keys, number), len(groups)) * len(groups[0]) + first
        rows = adjust.choices[at + below(word(keys, own), len(groups[0]))]
        applies = passes(keys, gates) & (word(keys, own + 1) >> 1 < rows[:, 3])
        choices = [choice for group in groups for choice in group]
        for change in sorted({choice.change for choice in choices} - {Change.NOTHING}):
            alike = [choice.values for choice in choices if choice.change == change]
            has = applies & (rows[:, 0] == change)
            if not batch.is_cpu:
                index = next(i for i, choice in enumerate(choices) if choice.change == change)
                safe = torch.where(has[:, None], rows, adjust.choices[first + index])
                made = _changed(change, batch, _Values(adjust, safe, keys, alike))
                batch.copy_(torch.where(has.view(-1, 1, 1, 1), made, batch))
            elif len(some := has.nonzero().view(-1)):
                values = _Values(adjust, rows[some], keys[some], alike)
                batch[some] = _changed(change, batch[some], values)
        first += len(choices)
    return batch


class _Values(NamedTuple):
    """Of each image's choice, as `[B, 1, 1, 1]`."""

    adjust: Adjust
    rows: Tensor
    keys: Tensor
    alike: list[Sequence[float]]  # those of all choices that the images may have

    def at(self, place: Tensor | int) -> Tensor:
        places = (self.rows[:, 1] + place).clamp(max=len(self.adjust.values) - 1)
        return self.adjust.values[places].view(-1, 1, 1, 1)

    def drawn(self, number: int = 0) -> Tensor:
        share = uniform(word(self.keys, self.rows[:, 2] + number), torch.float64)
        return self.at(2 * number) + self.at(2 * number + 1) * share.view(-1, 1, 1, 1)


def _changed(change: Change, batch: Tensor, values: _Values) -> Tensor:
    images, whole = batch.to(torch.promote_types(batch.dtype, torch.float32)), batch.itemsize == 1
    if change < Change.BLUR:
        function = getattr(colors, change.name.lower())
        return function(images, values.drawn(), whole).to(batch.dtype)
    made = (_blurred if change == Change.BLUR else _moved)(images, values)
    return rounded(batch, made).to(batch.dtype)


def _blurred(images: Tensor, values: _Values) -> Tensor:
    radii, first = [values.at(axis).long() for axis in (0, 1)], 2
    for axis, dim in enumerate((3, 2)):
        most, size = int(max(each[axis] for each in values.alike)), images.shape[dim]
        sides = [most * (dim == 3)] * 2 + [most * (dim == 2)] * 2
        part = functools.partial(functional.pad(images, sides, "reflect").narrow, dim, length=size)
        made = images * values.at(first).to(images.dtype)
        for k in range(1, most + 1):
            weight = (values.at(first + k) * (radii[axis] >= k)).to(images.dtype)
            made += (part(most - k) + part(most + k)) * weight
        images, first = made, first + radii[axis].view(-1) + 1  # type: ignore[assignment]
    return images


def _moved(images: Tensor, values: _Values) -> Tensor:
    (count, channels, height, width), dtype = images.shape, images.dtype
    x, y = (torch.arange(size, dtype=dtype, device=images.device) for size in (width, height))
    rows = ([each.to(dtype) for each in row] for row in _matrix(values))
    x, y = (a * x + (b * y[:, None] + c) for a, b, c in rows)
    fill = torch.cat([values.at(16 + channel) for channel in range(channels)], 1).to(dtype)

    def read(row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        at = torch.where(inside, row.long() * width + column.long(), 0).view(count, 1, -1)
        return images.flatten(2).gather(2, at.expand(-1, channels, -1)).view_as(images), inside

    if not values.alike[0][14]:  # a transform has one interpolation, and one kind of fill
        found, inside = read(y.round(), x.round())
        return torch.where(inside, found, fill)
    made, covered, top, left = torch.zeros_like(images), torch.zeros_like(x), y.floor(), x.floor()
    for down, across in (0, 0), (0, 1), (1, 0), (1, 1):
        found, inside = read(top + down, left + across)
        weight = (y - top if down else 1 - (y - top)) * (x - left if across else 1 - (x - left))
        made, covered = made + torch.where(inside, found * weight, 0), covered + weight * inside
    return (made - fill) * covered + fill if values.alike[0][15] else made


def _matrix(values: _Values) -> list[tuple[Tensor, ...]]:
    """From a pixel of the result to its source: it undoes the rotation, then the shears."""
    angle, across, down, scale, *shears = map(values.drawn, range(6))
    cos, sin = angle.deg2rad().cos() / scale, angle.deg2rad().sin() / scale
    wide, tall = (shear.deg2rad().tan() for shear in shears)
    c, d = tall * cos - sin, tall * sin + cos
    centers = values.at(12), values.at(13)
    x, y = centers[0] + (across + 0.5).floor(), centers[1] + (down + 0.5).floor()
    each = zip([(cos + wide * c, sin + wide * d), (c, d)], centers, strict=True)
    return [(a, b, center - a * x - b * y) for (a, b), center in each]
