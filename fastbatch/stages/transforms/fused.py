"""Gathers as many steps on images as one pass of the kernel can do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels import cuda
from ...kernels.augment import Images, Op, Padding, Step
from ...kernels.cpu import HOST
from ...kernels.reference import same_bits
from ...kernels.table import Conversion
from ...kernels.words import WORDS, as_words
from .boxes import Boxes, midpoints
from .known import UnsupportedError

_NOISE = 4096  # quantiles of the normal distribution
# A division by 255 rounds as the sum of two products does, of which the first is exact.
_SCALES = (1.0, 0.0), (1 / 255, 0.0), (257 / 2**16, 1 / 255 - 257 / 2**16)
Gates = tuple[int, ...]


class Fused:
    """Geometry becomes steps. What changes values is done now, to a table of all that there are.

    That table is an image of one row. Each channel has every value of the data's dtype, if that
    has at most 16 bits, and then the values that the steps so far fill with.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()
    ) -> None:
        self.shape, self.steps = tuple(shape), list[Step]()
        self.given = self.shape, dtype  # of the images that it reads
        self._strides = tuple(strides) or (shape[-2] * shape[-1], shape[-1], 1)
        self._lookups = 256**dtype.itemsize if dtype.itemsize <= 2 else 0
        bits = torch.arange(self._lookups, device=HOST).to(WORDS[dtype.itemsize])
        every = bits.bool() if dtype == torch.bool else bits.view(dtype)
        self._values = every.expand(*self.shape[:-2], 1, -1)
        self._choices = torch.empty(0, dtype=torch.int32, device=HOST)
        self._mapped = False
        self._moments = torch.tensor([0.0, 1.0], device=HOST)  # the latest that were applied
        self._convert: Conversion | None = None  # with one mean and std a channel

    def __copy__(self) -> Fused:
        other = object.__new__(Fused)
        vars(other).update(vars(self), steps=list(self.steps))
        return other

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[-2], self.shape[-1]

    @property
    def does_nothing(self) -> bool:
        plain = self._strides[1:] == (self.shape[-1], 1) or math.prod(self.shape[:-2]) == 1
        same = math.prod(self.shape) == math.prod(self.given[0])
        return plain and same and not self.steps and not self._mapped

    @classmethod
    def of_first_channel(cls, shape: Sequence[int], dtype: torch.dtype, channels: int) -> Fused:
        """Each of so many channels is the first of the images that it reads."""
        made = cls((channels, *shape[1:]), dtype, (0, shape[2], 1))
        made.given = tuple(shape), dtype
        return made

    def add_channel(self) -> None:
        """Make `[H, W]` into `[1, H, W]`."""
        if len(self.shape) == 2:
            self.shape, self._values = (1, *self.shape), self._values[None]

    def flip(self, axis: int, gates: Gates) -> None:
        self.steps.append(Step(int(Op.FLIP), gates=gates, axis=axis, size=self.size))

    def crop(
        self, size: Sequence[int], corner: Sequence[int] | None, word: int, gates: Gates
    ) -> None:
        """With no `corner`, one is drawn."""
        (height, width), (top, left) = size, corner or (0, 0)
        corners = (1, 1) if corner else (self.size[0] - height + 1, self.size[1] - width + 1)
        self._resize(
            Step(int(Op.CROP), word, gates, corner=(top, left), corners=corners), height, width
        )

    def pad(self, sides: Sequence[int], mode: str, fill: Sequence[float], gates: Gates) -> None:
        """`sides` are left, top, right and bottom."""
        (left, top, right, bottom), (height, width) = sides, self.size
        padding = Padding[mode.upper()]
        if not any(sides):
            return
        if padding >= Padding.REFLECT:
            spare = min(height - max(top, bottom), width - max(left, right))
            if min(sides) < 0 or spare < (padding == Padding.REFLECT):
                raise UnsupportedError("its padding is negative, or larger than the image")
        values = self._fill(fill) if padding == Padding.CONSTANT else (0, 0)
        step = Step(
            int(Op.CROP), 0, gates, corner=(-top, -left), padding=int(padding), values=values
        )
        self._resize(step, height + top + bottom, width + left + right)

    def erase(self, boxes: Boxes, fill: Sequence[float] | None, word: int, gates: Gates) -> None:
        """With no `fill`, each pixel gets standard normal noise."""
        if not len(boxes.sizes):
            return
        if fill is None:
            noise = torch.special.ndtri(midpoints(0, 1, _NOISE)).float()
            values = self._extend(noise if self.dtype.is_floating_point else noise.long())
        else:
            values = self._fill(fill)
        choices = len(self._choices), len(boxes.sizes)
        sizes = boxes.sizes[:, 0] << 16 | boxes.sizes[:, 1]
        self._choices = torch.cat([self._choices, sizes.int()])
        self.steps.append(
            Step(int(Op.ERASE), word, gates, size=self.size, values=values, choices=choices)
        )

    def map(self, function: Callable[[Tensor], Tensor], moments: Tensor | None = None) -> bool:
        """Apply a function of each value and its channel, and return whether the kernel can.

        It is a change of dtype; or with `moments`, which are `[2, channels]`, it normalizes.
        """
        values = tried(function, self._values)
        if moments is None and values.dtype == self.dtype and same_bits(values, self._values):
            return True
        if not self._lookups and (moments is not None or values.dtype != self.dtype):
            exact = torch.promote_types(values.dtype, torch.float32)
            if not (self.dtype.is_floating_point and values.dtype.is_floating_point):
                return False
            if self._convert is not None:  # it is rounded once, and normalized once
                twice = moments is not None and self._convert.moments is not None
                if twice or self.dtype != exact:
                    return False
                moments = self._convert.moments if moments is None else moments
            self._convert = Conversion(values.dtype, None if moments is None else moments.to(exact))
        self._values, self._mapped = values, True
        self._moments = self._moments if moments is None else moments
        return True

    def finish(
        self, device: torch.device, channels_last: bool = False
    ) -> tuple[Images, Conversion | None]:
        lookups = self._lookups if self._mapped else 0
        unused, channels = self._lookups - lookups, math.prod(self.shape[:-2])
        values = as_words(self._values)[..., unused:].flatten(0, -2).contiguous()
        steps = (
            dataclasses.replace(step, values=(step.values[0] - unused, step.values[1]))
            if step.fills
            else step
            for step in self.steps
        )
        tables = (
            cuda.uploaded(values, device).view(self.dtype),
            cuda.uploaded(self._choices, device),
        )
        first, second, third = self._strides
        strides, formulas = (first, second, third), self._formulas()
        images = Images(
            tuple(steps), self.shape, strides, *tables, lookups, channels_last, formulas
        )
        convert = self._convert
        if convert is not None and convert.moments is not None:
            each = convert.moments.view(2, *[1] * (len(self.shape) - 3), -1, 1, 1).expand(
                2, *self.shape
            )
            each = each.reshape(2, channels, -1)
            convert = convert._replace(
                moments=(each.mT if channels_last else each).flatten(1).contiguous()
            )
        return images, convert

    def _formulas(self) -> tuple[tuple[float, ...], ...]:
        """See `Images.formulas`. Those of the usual transforms are tried on the whole table."""
        if (self._lookups, self.dtype) != (256, torch.float32):
            return ()
        table, x = self._values[..., :256], torch.arange(256, dtype=torch.float32, device=HOST)
        mean, std = self._moments.float()[..., None, None]
        for high, low in _SCALES:
            computed = (x * high + x * low - mean) / std
            if (as_words(computed) == as_words(table)).all():
                each = (m.expand_as(table)[..., 0].flatten().tolist() for m in (mean, std))
                return tuple([(high, low, *moments) for moments in zip(*each, strict=True)])
        return ()

    def _resize(self, step: Step, height: int, width: int) -> None:
        if min(height, width) < 1:
            raise UnsupportedError("it leaves no pixel")
        self.steps.append(dataclasses.replace(step, size=self.size))
        self.shape = (*self.shape[:-2], height, width)

    def _fill(self, fill: Sequence[float]) -> tuple[int, int]:
        channels = self.shape[-3] if len(self.shape) > 2 else 1
        if len(fill) not in (1, channels):
            raise ValueError(
                f"it fills with {len(fill)} values, but an image has {channels} channels"
            )
        values = torch.tensor(fill, dtype=torch.float64, device=HOST)
        if not self.dtype.is_floating_point and (values.to(self.dtype) != values.trunc()).any():
            raise ValueError(f"it fills with {list(fill)}, which {self.dtype} cannot hold")
        return self._extend(values.view(-1, 1, 1) if len(fill) > 1 else values)

    def _extend(self, values: Tensor) -> tuple[int, int]:
        old = self._values
        new = values.to(self.dtype).expand(*old.shape[:-1], values.shape[-1])
        self._values = torch.cat([as_words(old), as_words(new)], -1).view(self.dtype)
        return old.shape[-1], new.shape[-1]


def tried(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """The function's result, if it has the same shape."""
    padded = torch.cat([as_words(values), as_words(values.new_zeros(*values.shape[:-1], 1))], -1)
    try:
        result = function(padded.view(values.dtype)).as_subclass(Tensor)  # it may refuse no pixels
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(str(error)) from None
    if result.shape != padded.shape:
        raise UnsupportedError("it changes the number of channels")
    return result[..., :-1]
