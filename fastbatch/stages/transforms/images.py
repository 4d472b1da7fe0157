"""torchvision's transforms, one after another -> what the kernels do to an image.

The collate kernel does the first steps. From one that it cannot do, other kernels go on.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.adjust import Choices
from ...kernels.cpu import HOST
from ...kernels.draws import gate
from ...kernels.resize import Mode
from ...kernels.table import Column, Conversion
from ...kernels.words import converted
from . import choices, rectangles
from .chain import Adjusting, Chosen, Link, Resizing
from .forms import Form
from .fused import Fused, Gates, tried
from .known import (
    CONTAINERS,
    UnsupportedError,
    Words,
    is_for_graphs,
    is_known,
    is_v2,
    name_of,
    options_of,
    steps_of,
)
from .resizing import Originals, mode_of, resize_of

FROM_ARRAYS = "ToTensor", "ToImage", "ToPILImage"
_FLIPS = "RandomVerticalFlip", "RandomHorizontalFlip"  # by axis
_CROPS = "CenterCrop", "Pad", "RandomCrop"
_RESIZES = "Resize", "RandomResizedCrop"
_MAPS = "Normalize", "ToDtype", "ConvertImageDtype"
_CHANGING_FORM = *FROM_ARRAYS, "PILToTensor", "ToPureTensor"


class Images:
    """The images as they are after the steps so far."""

    def __init__(self, fused: Fused, form: Form, words: Words, device: torch.device) -> None:
        self.fused, self.form, self.words, self._device = fused, form, words, device
        self.rows: Tensor | None = None  # that stand for originals in a batch
        self._is_mask = form == "Mask"
        self._done: list[Link | None] = []  # None is the column as it was
        self._pixels: Tensor | None = None  # of PIL images, while each has the alpha that it had
        self._originals: Originals | None = None  # until they have one size

    def __copy__(self) -> Images:
        other = object.__new__(Images)
        vars(other).update(vars(self), fused=copy.copy(self.fused), _done=list(self._done))
        return other

    @classmethod
    def of(
        cls,
        column: Column,
        form: Form,
        originals: Originals | None,
        words: Words,
        device: torch.device,
    ) -> Images:
        shape, strides = tuple(column.data.shape[1:]), tuple[int, ...]()
        if form == "array" and len(shape) == 3 and originals is None:
            shape, strides = (shape[2], *shape[:2]), (1, shape[1] * shape[2], shape[2])
        images = cls(Fused(shape, column.data.dtype, strides), form, words, device)
        if form in ("array", "PIL"):
            images.fused.add_channel()
        images._pixels = column.data if form == "PIL" and originals is None else None
        images._originals = originals
        if column.convert is not None and not images._converts(column.convert):
            images._done, images.fused = [None], Fused(shape, column.dtype, strides)
        images.fused.given = tuple(column.data.shape[1:]), images.fused.given[1]  # not permuted
        return images

    def links(self) -> list[Link | None]:
        return [*self._done, self.fused]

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
        self._require_form(step, name)
        if name in _FLIPS:
            self.fused.flip(
                _FLIPS.index(name), gates + gate(self.words.take() + Words.GATE, step.p)
            )
        elif name == "RandomCrop":
            rectangles.random_crop(self.fused, step, self.form, self.words.take(), gates)
        elif name == "CenterCrop":
            rectangles.center_crop(self.fused, step, gates)
        elif name == "Pad":
            rectangles.pad(self.fused, step, self.form, gates)
        elif name == "RandomErasing":
            self._erase(step, gates)
        elif name in CONTAINERS:
            self._choose(step, gates)
        elif name in _MAPS:
            self._map(step)
        elif name in _CHANGING_FORM:
            self._change_form(step, name)
        elif name in _RESIZES:
            self._resize(step)
        elif name == "Grayscale":
            self._gray(step)
        else:
            self._adjust(step, gates)
        if self._originals is not None and not self.fused.does_nothing:
            raise UnsupportedError("the images differ in size")

    def _require_form(self, step: Any, name: str | None) -> None:
        if name == "Views":
            raise UnsupportedError("it is not the last step, or is inside another")
        if self._originals and name not in (*_CHANGING_FORM, "ToDtype", "RandomResizedCrop"):
            raise UnsupportedError("the images differ in size")
        if self.form == "Video":
            by_class = any(isinstance(getattr(step, k, None), Mapping) for k in ("fill", "dtype"))
            if by_class or name in _CHANGING_FORM:
                raise UnsupportedError("it is given a Video")
        is_plain = name in (*_FLIPS, *_CROPS, *CONTAINERS)  # which even v1 does right
        if self._is_mask and (self.form != "Mask" or not (is_v2(step) or is_plain)):
            raise UnsupportedError("it is given a Mask")

    def _erase(self, step: Any, gates: Gates) -> None:
        word = self.words.take()
        if not self._is_mask:
            self._require_tensor()
            rectangles.erase(self.fused, step, word, gates)

    def _choose(self, step: Any, gates: Gates) -> None:
        """`RandomApply` or `RandomChoice`. Steps that take no gates run on all samples."""
        word, options = self.words.take() + Words.GATE, options_of(step)
        each = [gates + own for own in _gates_of(step, word, len(options))]
        before, made = self.kind(), []
        if all(map(_takes_gates, options)):
            trial, used = copy.copy(self), self.words.used
            for own, steps in zip(each, options, strict=True):
                for inner in steps:
                    trial.add(inner, own)
                made.append(trial.kind())
            if {*made} == {before}:
                return vars(self).update(vars(trial))
            self.words.used = used
        branches = [self._branch() for _ in each]
        for branch, steps in zip(branches, options, strict=True):
            for inner in steps:
                branch.add(inner, ())
        after = {branch.kind() for branch in branches}
        if len(after | {before} if gates or name_of(step) == "RandomApply" else after) > 1:
            raise UnsupportedError("it changes the size or the type of only some images")
        shape, dtype, self.form = after.pop()
        links: Any = [(own, branch.links()) for own, branch in zip(each, branches, strict=True)]
        self._pixels = None
        return self._then(Chosen(links, (shape, dtype) == before[:2]), shape, dtype)

    def _branch(self) -> Images:
        """For the same images, with no steps yet."""
        other = Images(Fused(*self.kind()[:2]), self.form, self.words, self._device)
        if self.fused.does_nothing and not self._done:
            other._pixels = self._pixels
        return other

    def kind(self) -> tuple[tuple[int, ...], torch.dtype, Form]:
        return self.fused.shape, self.fused.dtype, self.form

    def _map(self, step: Any) -> None:
        if self._is_mask and not isinstance(getattr(step, "dtype", None), Mapping):
            return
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
        elif self.form in ("Image", "Mask"):  # a dict of dtypes goes by the class
            wrap = getattr(sys.modules["torchvision.tv_tensors"], self.form)
            function = lambda x: step(wrap(x)).as_subclass(Tensor)  # noqa: E731
        if self.fused.map(function, moments):
            return
        shape, dtype = self.fused.shape, self.fused.dtype
        if moments is None:
            result = tried(function, torch.zeros(*shape[:-2], 1, 1, dtype=dtype, device=HOST))
            self._then(function, shape, result.dtype)
        else:
            self._done.append(self.fused)
            self.fused = Fused(shape, dtype)
            self.fused.map(function, moments)

    def _change_form(self, step: Any, name: str) -> None:
        fused, is_tensor = self.fused, self.form in ("tensor", "Image")
        if self._is_mask:
            self.form = "tensor" if name == "ToPureTensor" else self.form
        elif name == "ToImage":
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

    def _given(self) -> choices.Given:
        shape, dtype = self.fused.shape, self.fused.dtype
        if self._is_mask:
            shape = math.prod(shape[:-2]), *shape[-2:]
        elif len(shape) != 3 or not (dtype.is_floating_point or dtype == torch.uint8):
            raise UnsupportedError("a sample is not [C, H, W] of uint8 or floats")
        if self.form == "array":
            raise UnsupportedError("it is given an image that is no tensor yet")
        fill = functools.partial(rectangles.fill_of, self.form)
        rest = dtype == torch.uint8, self._is_mask, fill, self.words
        return choices.Given((shape[0], shape[1], shape[2]), *rest)

    def _resize(self, step: Any) -> None:
        word, originals = 0 if name_of(step) == "Resize" else self.words.take(), self._originals
        made = resize_of(step, self._given().shape, self.form, word, self._device, originals)
        self._require_opaque(made.mode >= Mode.BILINEAR)
        shape, dtype = (*self.fused.shape[:-2], *made.size), self.fused.dtype
        self._then(Resizing(made, shape, dtype), shape, dtype)
        if originals is not None:
            self._done[0], self.rows, self._originals = None, originals.rows(step), None

    def _adjust(self, step: Any, gates: Gates) -> None:
        name, word, given = name_of(step), self.words.take(), self._given()
        if name in choices.POLICIES and self._is_mask:
            raise UnsupportedError("it is given a Mask")
        if self._is_mask and name not in choices.MOVING:
            return
        steps = choices.MAKERS[name](step, given, word)
        if name in choices.MOVING:
            self._require_opaque(mode_of(step, "nearest", "bilinear") == "bilinear")
        elif self.form == "PIL" and given.shape[0] in (2, 4):
            raise UnsupportedError("these PIL images have an alpha")
        self._pixels = None  # it may fill the corners
        self._add_choices([each._replace(gates=gates + each.gates) for each in steps], given)

    def _add_choices(self, steps: list[Choices], given: choices.Given) -> None:
        steps = [s for s in steps if any(c.change for group in s.groups for c in group)]
        last = self._done[-1] if self._done and self.fused.does_nothing else None
        if isinstance(last, Adjusting):
            self._done[-1] = last._replace(steps=(*last.steps, *steps))
        elif steps:
            shape, dtype, _ = self.kind()
            self._then(Adjusting(tuple(steps), given.shape, dtype), shape, dtype)

    def _gray(self, step: Any) -> None:
        if self._is_mask:
            return
        given, channels = self._given(), step.num_output_channels
        self._add_choices(choices.gray(given), given)
        if (
            given.shape[0] == 1 and self.form != "PIL" and not is_v2(step)
        ):  # it leaves such a tensor
            channels = 1
        if channels != given.shape[0]:
            self._done.append(self.fused)
            self.fused = Fused.of_first_channel(given.shape, self.fused.dtype, channels)

    def _require_opaque(self, blends: bool) -> None:
        """Pillow weights the colours by their alpha when it blends pixels, and rounds twice."""
        if self.form != "PIL" or self.fused.shape[0] not in (2, 4) or not blends:
            return
        filled = any(s.fills for f in self.links() if isinstance(f, Fused) for s in f.steps)
        if self._pixels is None or filled or not bool((self._pixels[:, -1] == 255).all()):
            raise UnsupportedError("Pillow weights the colours of these images by their alpha")

    def _require_tensor(self) -> None:
        if self.form not in ("tensor", "Image", "Video", "Mask"):
            raise UnsupportedError("it is given an image that is no tensor yet")

    def _then(self, link: Link, shape: Sequence[int], dtype: torch.dtype) -> None:
        self._done += [self.fused, link]
        self.fused = Fused(shape, dtype)


def _gates_of(step: Any, word: int, count: int) -> list[Gates]:
    """Of each option."""
    if name_of(step) == "RandomApply":
        return [gate(word, step.p)]
    weights = [1.0] * count if step.p is None else list(map(float, step.p))
    if len(weights) != count or not count or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise ValueError("it needs a chance of 0 or more for each transform, and one above 0")
    ends = [gate(word, total / sum(weights))[1] for total in itertools.accumulate(weights)]
    return [(word, ~start, word, end) for start, end in zip([0, *ends], ends, strict=False)]


def _takes_gates(steps: list[Any]) -> bool:
    """Whether a sample can skip them all. It cannot if it must have another size in between."""

    def names(steps: list[Any]) -> set[str | None]:
        inner = (names(steps_of(*s.transforms)) for s in steps if name_of(s) in CONTAINERS)
        return {name_of(step) for step in steps}.union(*inner)

    rest = names(steps) - {*_FLIPS, "RandomErasing", "RandomApply", "RandomChoice"}
    return rest <= {*_CROPS} or rest <= choices.MAKERS.keys()
