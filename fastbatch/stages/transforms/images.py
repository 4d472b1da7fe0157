"""torchvision's transforms -> what is done to a column of images.

The kernel does the first steps. From one that it cannot do, torch's operators go on with the whole
batch. From one that is not known, Python goes on with each sample.
"""

from __future__ import annotations

import copy
import functools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.augment import Batched
from ...kernels.cpu import HOST
from ...kernels.draws import gate
from ...kernels.table import Column, Conversion
from ...kernels.words import converted
from ...schema.forms import PICTURES, is_tv_form
from . import color, resampling
from .boxes import boxes
from .chain import Chain, Gated, Pass, Stage
from .forms import Form
from .fused import Fused, Gates, tried
from .known import (
    UnsupportedError,
    Words,
    describe,
    is_for_graphs,
    is_known,
    is_v2,
    name_of,
    steps_of,
)

_GEOMETRY = "CenterCrop", "Pad", "RandomCrop", "RandomErasing"
_FLIPS = "RandomVerticalFlip", "RandomHorizontalFlip"  # by axis
_FROM_ARRAYS = "ToTensor", "ToImage", "ToPILImage"
_CHANGING_FORM = *_FROM_ARRAYS, "PILToTensor", "ToPureTensor"
_MOST = 2**15  # pixels of a side


class Result(NamedTuple):
    column: Column
    form: Form  # of its rows
    rest: list[Any]  # the steps that are left to Python
    reason: str = ""  # why the first is, if it is known


def transformed(
    column: Column,
    form: Form,
    steps: list[Any],
    words: Words,
    device: torch.device,
    channels_last: bool,
) -> Result:
    """Raise if a step does not fit the images."""
    shape = column.data.shape[1:]
    if (
        form == "array"
        and steps
        and is_known(steps[0])
        and not any(name_of(s) in _FROM_ARRAYS for s in steps)
    ):
        raise TypeError(
            f"{describe(steps[0])} takes tensors or PIL images, but {column.name} holds NumPy "
            "arrays. Put ToTensor() or v2.ToImage() first if they are [H, W, C], or pass "
            "torch.from_numpy(array) if they are [C, H, W]."
        )
    fits = len(shape) >= 2 and 0 < shape.numel() < 2**30 and max(shape[-2:]) < _MOST
    if not fits or column.dtype.is_complex or (form == "array" and len(shape) > 3):
        return Result(column, form, steps, f"a sample of {column.name} is no image")
    if is_tv_form(form) and form not in (*PICTURES, "Mask"):
        return Result(column, form, steps, f"a sample of {column.name} is no image")
    if steps and not is_known(steps[0]):
        return Result(column, form, steps)
    images, rest, reason = _Images.of(column, form, words, device), list(steps), ""
    while rest:
        before, used = copy.copy(images), words.used
        try:
            images.add(rest[0], ())
        except UnsupportedError as error:
            images, words.used, reason = before, used, str(error)
            break
        except ValueError as error:
            raise ValueError(f"{describe(rest[0])} does not fit {column.name}: {error}.") from None
        del rest[0]
    if rest and images.form == "array":  # Python must get the arrays as they are
        return Result(column, form, steps, reason)
    return Result(images.finish(column, channels_last and not rest), images.form, rest, reason)


class _Images:
    """The images as they are after the steps so far."""

    def __init__(self, fused: Fused, form: Form, words: Words, device: torch.device) -> None:
        self.fused, self.form, self._words, self._device = fused, form, words, device
        self._done: list[Fused | Stage | None] = []  # None is the column as it was
        self._pixels: Tensor | None = None  # of PIL images, while each has the alpha that it had

    def __copy__(self) -> _Images:
        other = _Images(copy.copy(self.fused), self.form, self._words, self._device)
        other._done, other._pixels = list(self._done), self._pixels
        return other

    @classmethod
    def of(cls, column: Column, form: Form, words: Words, device: torch.device) -> _Images:
        shape, strides = tuple(column.data.shape[1:]), tuple[int, ...]()
        if form == "array" and len(shape) == 3:
            shape, strides = (shape[2], *shape[:2]), (1, shape[1] * shape[2], shape[2])
        images = cls(Fused(shape, column.data.dtype, strides), form, words, device)
        if form in ("array", "PIL"):
            images.fused.add_channel()
        images._pixels = column.data if form == "PIL" else None
        if column.convert is not None and not images._converts(column.convert):
            images._done, images.fused = [None], Fused(shape, column.dtype, strides)
        return images

    def _converts(self, convert: Conversion) -> bool:
        """Fuse a `Convert` whose moments are the same throughout a channel."""
        if convert.moments is None:
            return self.fused.map(functools.partial(converted, convert))
        shape = self.fused.shape
        each = convert.moments.view(2, -1, shape[-2] * shape[-1])
        if len(shape) != 3 or self.form == "array" or (each != each[..., :1]).any():
            return False
        mean, std = each[..., :1, None]
        return self.fused.map(
            lambda x: ((x.to(mean.dtype) - mean) / std).to(convert.dtype), each[..., 0]
        )

    def add(self, step: Any, gates: Gates) -> None:
        name = name_of(step)
        if not is_known(step) or is_for_graphs(step):
            raise UnsupportedError
        if self.form in ("Mask", "Video"):
            by_class = any(isinstance(getattr(step, k, None), Mapping) for k in ("fill", "dtype"))
            moves = _is_geometry(step) and name != "RandomErasing"
            if by_class or name in _CHANGING_FORM or (self.form == "Mask" and not moves):
                raise UnsupportedError(f"it is given a {self.form}")
        if name in _FLIPS:
            self.fused.flip(
                _FLIPS.index(name), gates + gate(self._words.take() + Words.GATE, step.p)
            )
        elif name == "RandomCrop":
            self._random_crop(step, gates)
        elif name == "CenterCrop":
            self._center_crop(step.size, gates)
        elif name == "Pad":
            self.fused.pad(_sides(step.padding), step.padding_mode, self._fill(step) or [0], gates)
        elif name == "RandomErasing":
            self._erase(step, gates)
        elif name == "RandomApply":
            self._apply(step, gates)
        elif name in ("Normalize", "ToDtype", "ConvertImageDtype"):
            self._map(step)
        elif name in _CHANGING_FORM:
            self._change_form(step, name)
        else:
            self._operate(step, str(name))

    def _random_crop(self, step: Any, gates: Gates) -> None:
        fused, fill, (height, width) = self.fused, self._fill(step) or [0], step.size
        sides = _sides(step.padding or 0)
        if is_v2(step):  # it keeps left, right, top and bottom
            sides = [sides[0], sides[2], sides[1], sides[3]]
        size = fused.size[0] + sides[1] + sides[3], fused.size[1] + sides[0] + sides[2]
        lacking = [max(width - size[1], 0), max(height - size[0], 0)] * 2
        if any(lacking) and not step.pad_if_needed:
            raise ValueError(
                f"it crops {height}x{width} pixels, but the padded image has {size[0]}x{size[1]}. "
                "Crop less, or pass pad_if_needed=True"
            )
        together = [a + b for a, b in zip(sides, lacking, strict=True)]
        for each in [together] if is_v2(step) else [sides, lacking]:
            fused.pad(each, step.padding_mode, fill, gates)
        fused.crop((int(height), int(width)), None, self._words.take(), gates)

    def _center_crop(self, size: Sequence[int], gates: Gates) -> None:
        fused, size = self.fused, [int(side) for side in size]
        tall, wide = (max(side - own, 0) for side, own in zip(size, fused.size, strict=True))
        fused.pad([wide // 2, tall // 2, (wide + 1) // 2, (tall + 1) // 2], "constant", [0], gates)
        corner = [round((own - side) / 2) for side, own in zip(size, fused.size, strict=True)]
        fused.crop(size, corner, 0, gates)

    def _erase(self, step: Any, gates: Gates) -> None:
        self._require_tensor()
        fused, word, (height, width) = self.fused, self._words.take(), self.fused.size
        fill = None if step.value is None or isinstance(step.value, str) else _numbers(step.value)
        if len(fused.shape) != 3:
            raise UnsupportedError("a sample is not [C, H, W]")
        found = boxes(height * width, step.scale, step.ratio, 0, (height - 1, width - 1))
        fused.erase(found, fill, word, gates + gate(word + Words.GATE, step.p * found.found))

    def _apply(self, step: Any, gates: Gates) -> None:
        """Steps that leave the kernel run on all samples, and their result is kept for some."""
        gates += gate(self._words.take() + Words.GATE, step.p)
        before = self.fused.shape, self.fused.dtype, self.form
        inner = self
        if not _is_geometry(step):
            inner = _Images(Fused(*before[:2]), self.form, self._words, self._device)
            inner._pixels = self._pixels if self.fused.does_nothing and not self._done else None
        for each in steps_of(*step.transforms):
            inner.add(each, gates if inner is self else ())
        if (inner.fused.shape, inner.fused.dtype, inner.form) != before:
            raise UnsupportedError("it changes the size or the type of only some images")
        if inner is not self:
            self._pixels = None
            self._then(Gated(inner._chain(inner._stages()), gates), *before[:2])

    def _map(self, step: Any) -> None:
        self._require_tensor()
        function: Callable[[Tensor], Tensor] = step
        moments = None
        if name_of(step) == "Normalize":
            dtype = torch.promote_types(self.fused.dtype, torch.float32)
            mean = torch.as_tensor(step.mean, dtype=dtype, device=HOST)
            std = torch.as_tensor(step.std, dtype=dtype, device=HOST)
            if max(mean.dim(), std.dim()) > 1:
                raise UnsupportedError("its mean or std is not one number for each channel")
            channels = self.fused.shape[-3] if len(self.fused.shape) > 2 else 1
            if not {mean.numel(), std.numel()} <= {1, channels} and channels > 1:
                raise ValueError(
                    f"it has {mean.numel()} means and {std.numel()} deviations, but an "
                    f"image has {channels} channels"
                )
            moments = torch.stack(torch.broadcast_tensors(mean.view(-1), std.view(-1)))
        elif self.form == "Image":  # a dict of dtypes goes by the class
            wrap = sys.modules["torchvision.tv_tensors"].Image
            function = lambda x: step(wrap(x)).as_subclass(Tensor)  # noqa: E731
        if self.fused.map(function, moments):
            return
        shape, dtype = self.fused.shape, self.fused.dtype
        if moments is None:
            result = tried(function, torch.zeros(*shape[:-2], 1, 1, dtype=dtype, device=HOST))
            self._then(lambda batch, keys: function(batch), shape, result.dtype)
        else:
            self._done.append(self.fused)
            self.fused = Fused(shape, dtype)
            self.fused.map(function, moments)

    def _change_form(self, step: Any, name: str) -> None:
        fused, is_tensor = self.fused, self.form in ("tensor", "Image")
        if name == "ToImage":
            fused.add_channel()
            self.form = "Image"
        elif name == "ToPureTensor":
            self.form = "tensor" if is_tensor else self.form
        elif name == "ToPILImage":
            fused.add_channel()
            if (
                self.form == "PIL"
                or step.mode
                or fused.dtype != torch.uint8
                or len(fused.shape) > 3
                or fused.shape[0] > 4
            ):
                raise UnsupportedError("it is given a mode, or something other than uint8 pixels")
            self.form = "PIL"
        elif is_tensor or (name, self.form) == ("PILToTensor", "array"):
            if not is_v2(step):  # which passes them on
                raise UnsupportedError("it takes no tensor")
        else:
            if name == "ToTensor" and fused.dtype == torch.uint8:
                fused.map(lambda x: x.to(torch.get_default_dtype()).div(255))
            self.form = "tensor"

    def _operate(self, step: Any, name: str) -> None:
        shape, dtype = self.fused.shape, self.fused.dtype
        if len(shape) != 3 or not (dtype.is_floating_point or dtype == torch.uint8):
            raise UnsupportedError("a sample is not [C, H, W] of uint8 or floats")
        word = 0 if name in ("Resize", "Grayscale") else self._words.take()
        if name in ("Resize", "RandomResizedCrop"):
            resize = resampling.Resize(step, shape, self.form == "PIL", word, self._device)
            self._require_opaque(resize.mode)
            return self._then(resize, (shape[0], *resize.size), dtype)
        if name in ("RandomRotation", "RandomAffine"):
            affine = resampling.Affine(step, shape, self._fill(step), word, self._device)
            self._require_opaque(affine.mode)
            self._pixels = None  # it fills the corners
            return self._then(affine, shape, dtype)
        if shape[0] not in (1, 3):
            raise UnsupportedError("an image has neither 1 nor 3 channels")
        if name == "ColorJitter":
            return self._then(color.Jitter(step, word, self._device), shape, dtype)
        channels = getattr(step, "num_output_channels", shape[0])
        if shape[0] == 1 and self.form != "PIL" and not is_v2(step):  # it leaves such a tensor
            channels = 1
        gray: Stage = functools.partial(color.grayscale, channels)
        if name == "RandomGrayscale":
            gray = Gated(Chain([gray]), gate(word + Words.GATE, step.p))
        return self._then(gray, (channels, *shape[1:]), dtype)

    def _require_opaque(self, mode: str) -> None:
        """Pillow weights the colours by their alpha when it blends pixels, and rounds twice."""
        if self.form != "PIL" or self.fused.shape[0] not in (2, 4) or mode.startswith("nearest"):
            return
        filled = any(s.fills for f in self._stages() if isinstance(f, Fused) for s in f.steps)
        if self._pixels is None or filled or not bool((self._pixels[:, -1] == 255).all()):
            raise UnsupportedError("Pillow weights the colours of these images by their alpha")

    def _require_tensor(self) -> None:
        if self.form not in ("tensor", "Image", "Video"):
            raise UnsupportedError("it is given an image that is no tensor yet")

    def _fill(self, step: Any) -> list[float] | None:
        fill = step.fill
        if isinstance(fill, Mapping):
            names = {"tensor": "torch.Tensor", "PIL": "PIL.Image.Image"}
            wanted = names.get(self.form, "torchvision.tv_tensors._image.Image")
            own = (
                v
                for k, v in fill.items()
                if isinstance(k, type) and f"{k.__module__}.{k.__name__}" == wanted
            )
            fill = next(own, fill.get("others", "none"))
        return None if fill is None else _numbers(fill)

    def _then(self, stage: Stage, shape: Sequence[int], dtype: torch.dtype) -> None:
        self._done += [self.fused, stage]
        self.fused = Fused(shape, dtype)

    def _stages(self) -> list[Fused | Stage | None]:
        return [*self._done, self.fused]

    def _chain(self, stages: Sequence[Fused | Stage | None]) -> Chain:
        each = (
            s for s in stages if s is not None and not (isinstance(s, Fused) and s.does_nothing)
        )
        return Chain(
            [Pass.of(*s.finish(self._device)) if isinstance(s, Fused) else s for s in each]
        )

    def finish(self, column: Column, channels_last: bool) -> Column:
        (first, *later), fused = self._stages(), self.fused
        channels_last = channels_last and len(fused.shape) == 3
        images = None
        if isinstance(first, Fused):
            if (
                not later
                and first.does_nothing
                and not channels_last
                and fused.shape == column.shape[1:]
            ):
                return column
            images, convert = first.finish(self._device, channels_last and not later)
            column = column._replace(augment=images, convert=convert)
        if not later:
            return column
        chain, result = self._chain(later), (fused.shape, fused.dtype, channels_last)
        return column._replace(augment=Batched(images, chain.apply, (*chain.constants(),), *result))


def _is_geometry(step: Any) -> bool:
    if name_of(step) == "RandomApply":
        return all(map(_is_geometry, steps_of(*step.transforms)))
    return name_of(step) in _GEOMETRY + _FLIPS


def _sides(padding: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = [int(side) for side in _numbers(padding)]
    return sides * (4 // len(sides))


def _numbers(value: Any) -> list[float]:
    if isinstance(value, str):
        raise UnsupportedError("it has no number to fill this kind of image with")
    return [float(each) for each in ([value] if isinstance(value, numbers.Real) else value)]
