"""torchvision's transforms that keep an image's size -> the steps of kernels/adjust.py.

To add one, give it a function here, and name it in known.py. No kernel changes, unless it needs a
new `Change`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ...kernels.adjust import Change, Choice, Choices
from ...kernels.cpu import HOST
from ...kernels.draws import gate
from .boxes import midpoints
from .known import UnsupportedError, Words, is_v2, name_of
from .resizing import mode_of
from .torchvision_internals import operations_of, policy_of

ORDERS = list(itertools.permutations(range(4)))  # of `ColorJitter`'s changes
SIGMAS = 1_024  # of `GaussianBlur`
MAX_CHOICES = 2**16  # of one transform
_NEGLIGIBLE = 1e-9  # a weight of a blur
_NOTHING = Choice(Change.NOTHING)
Span: TypeAlias = Sequence[float]  # from the least to the greatest


class Given(NamedTuple):
    """What a transform is applied to."""

    shape: tuple[int, int, int]
    is_whole: bool  # whether its values are levels up to 255
    is_mask: bool
    fill: Callable[[Any], list[float] | None]  # that a transform has for this kind of image
    words: Words


def _drawn(*spans: Span) -> list[float]:
    return [float(value) for low, high in spans for value in (low, high - low)]


def _color(change: Change, span: Span, given: Given, word: int = 0) -> Choice:
    channels, height, width = given.shape
    if channels not in (1, 3) and change not in (Change.SOLARIZE, Change.POSTERIZE):
        raise UnsupportedError("an image has neither 1 nor 3 channels")
    if change in (Change.BRIGHTNESS, Change.SATURATION, Change.CONTRAST, Change.SHARPNESS):  # noqa: SIM102
        if min(span) < 0:
            raise UnsupportedError("it has a negative factor")
    is_gray = channels == 1 and Change.SATURATION <= change <= Change.HUE
    if is_gray or (change == Change.SHARPNESS and min(height, width) < 3):
        return _NOTHING
    return Choice(change, _drawn(span), word)


def _fixed(change: Change, value: float, given: Given) -> Choice:
    return _color(change, (value, value), given)


def _moving(
    step: Any, given: Given, spans: Sequence[Span], center: Span | None = None, word: int = 0
) -> Choice:
    """`spans` are those of torchvision's `affine`: angle, translations, scale and shears."""
    (channels, height, width), fill = given.shape, given.fill(step)
    if fill is not None and len(fill) not in (1, channels):
        raise ValueError(f"it fills with {len(fill)} values, but an image has {channels} channels")
    is_smooth = not given.is_mask and mode_of(step, "nearest", "bilinear") == "bilinear"
    x, y = (width / 2, height / 2) if center is None else center
    fills = [0.0] * channels if fill is None else fill * (channels // len(fill))
    rest = float(x) - 0.5, float(y) - 0.5, float(is_smooth), float(fill is not None), *fills
    return Choice(Change.AFFINE, [*_drawn(*spans), *rest], word)


def _affine(step: Any, given: Given, word: int) -> list[Choices]:
    if getattr(step, "expand", False):
        raise UnsupportedError("with expand=True each image gets a size of its own")
    shares, shear = getattr(step, "translate", None) or (0, 0), getattr(step, "shear", None) or ()
    shear = [*shear, 0, 0, 0, 0]
    spans = [
        [-each if name_of(step) == "RandomRotation" else each for each in step.degrees],
        *((-s * size, s * size) for s, size in zip(shares, given.shape[:0:-1], strict=True)),
        getattr(step, "scale", None) or (1, 1),
        shear[:2],
        shear[2:4],
    ]
    return [Choices([[_moving(step, given, spans, step.center, word)]])]


def _jitter(step: Any, given: Given, word: int) -> list[Choices]:
    """A step for each place in the order. One word picks that order in all of them."""
    changes = Change.BRIGHTNESS, Change.CONTRAST, Change.SATURATION, Change.HUE
    own = {
        k: _color(change, span, given, word + 1 + k)
        for k, change in enumerate(changes)
        if (span := getattr(step, change.name.lower())) is not None
    }
    orders = [[own[k] for k in order if k in own] for order in ORDERS]
    return [Choices([[each] for each in place], word) for place in zip(*orders, strict=True)]


def _blur(step: Any, given: Given, word: int) -> list[Choices]:
    radii = [int(size) // 2 for size in step.kernel_size]
    if any(radius >= size for radius, size in zip(radii, given.shape[:0:-1], strict=True)):
        raise ValueError(f"its kernel of {step.kernel_size} reaches past the reflected image")
    low, high = step.sigma
    sigmas, each = midpoints(low, high, SIGMAS if low < high else 1)[:, None], []
    for radius in radii:
        weights = (-0.5 * (torch.arange(radius + 1, device=HOST) / sigmas) ** 2).exp()
        weights /= 2 * weights.sum(1, keepdim=True) - 1
        each.append([[w for w in row if w > _NEGLIGIBLE] for row in weights.tolist()])
    values = ([len(x) - 1, len(y) - 1, *x, *y] for x, y in zip(*each, strict=True))
    return [Choices([[Choice(Change.BLUR, own)] for own in values], word)]


def _operation(step: Any, given: Given, name: str, magnitude: float) -> Choice:
    """One of a policy's, by its name there."""
    if name in ("Posterize", "Equalize") and not (given.is_whole or is_v2(step)):
        raise UnsupportedError("it takes only uint8")
    if name in ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"):
        place = ["Rotate", "TranslateX", "TranslateY", "", "ShearX", "ShearY"].index(name)
        values = [0.0, 0.0, 0.0, 1.0, 0.0, 0.0]
        shear = math.degrees(math.atan(magnitude))
        values[place] = shear if place > 3 else int(magnitude) if place else -magnitude
        return _moving(step, given, [(v, v) for v in values], (0, 0) if place > 3 else None)
    if name in ("Brightness", "Color", "Contrast", "Sharpness"):
        return _fixed(Change[name.replace("Color", "Saturation").upper()], 1 + magnitude, given)
    if name == "Posterize" and 0 <= magnitude <= 8:
        return _fixed(Change.POSTERIZE, 2 ** int(magnitude), given)
    if name == "Solarize" and magnitude <= (255 if given.is_whole else 1):
        return _fixed(Change.SOLARIZE, magnitude, given)
    if name == "Invert":
        return _fixed(Change.SOLARIZE, -3e38, given)
    if name in ("AutoContrast", "Equalize", "Gray"):
        return _fixed(Change[name.upper()], 0, given)
    if name == "Identity":
        return _NOTHING
    raise UnsupportedError(f"it has the operation {name} of magnitude {magnitude}")


def _alone(name: str, magnitude: Callable[[Any], float] = lambda step: 0) -> Make:
    def make(step: Any, given: Given, word: int) -> list[Choices]:
        choice = _operation(step, given, name, magnitude(step))
        return [Choices([[choice]], gates=gate(word + Words.GATE, step.p))]

    return make


def _policy(step: Any, given: Given, word: int) -> list[Choices]:
    """Each operation is a group, whose choices are its magnitudes with both signs."""
    name, bins = name_of(step), getattr(step, "num_magnitude_bins", 10)
    if not 0 < bins * 28 <= MAX_CHOICES or getattr(step, "num_ops", 1) * 28 > MAX_CHOICES:
        raise UnsupportedError("it has too many magnitudes or operations")
    space = operations_of(step, bins, given.shape[1:])

    def signed(operation: str, number: int | None) -> list[Choice]:
        magnitudes, has_sign = space[operation]
        if magnitudes and number is not None and not -bins <= number < bins:
            raise ValueError(f"its magnitude is {number}, but it has only {bins} bins")
        magnitude = magnitudes[number] if magnitudes and number is not None else 0.0
        if operation == "Solarize" and is_v2(step) and given.is_whole:
            magnitude *= 255
        each = magnitude, -magnitude if has_sign else magnitude
        return [_operation(step, given, operation, own) for own in each]

    if name == "TrivialAugmentWide":
        groups = [[c for number in range(bins) for c in signed(op, number)] for op in space]
        return [Choices(groups, word, word + 1)]
    if name == "RandAugment":
        groups = [signed(operation, step.magnitude) for operation in space]
        words = [word, *(given.words.take() for _ in range(step.num_ops - 1))][: step.num_ops]
        return [Choices(groups, own, own + 1) for own in words]
    if {*map(len, policy := policy_of(step))} != {2}:
        raise UnsupportedError("its sub-policies do not have two operations")
    steps = []
    for k, place in enumerate(zip(*policy, strict=True)):
        each = ((signed(operation, number), gate(0, p)[1]) for operation, p, number in place)
        groups = [[choice._replace(threshold=least) for choice in own] for own, least in each]
        steps.append(Choices(groups, word, word + 1 + 2 * k))
    return steps


Make: TypeAlias = Callable[[Any, Given, int], list[Choices]]  # the integer is its first word

POLICIES = "AutoAugment", "RandAugment", "TrivialAugmentWide"
MOVING = "RandomAffine", "RandomRotation"
MAKERS: dict[str | None, Make] = {
    **dict.fromkeys(POLICIES, _policy),
    **dict.fromkeys(MOVING, _affine),
    "ColorJitter": _jitter,
    "GaussianBlur": _blur,
    "RandomAdjustSharpness": _alone("Sharpness", lambda step: step.sharpness_factor - 1),
    "RandomAutocontrast": _alone("AutoContrast"),
    "RandomEqualize": _alone("Equalize"),
    "RandomGrayscale": _alone("Gray"),
    "RandomInvert": _alone("Invert"),
    "RandomPosterize": _alone("Posterize", lambda step: step.bits),
    "RandomSolarize": _alone("Solarize", lambda step: step.threshold),
}


def gray(given: Given) -> list[Choices]:
    return [Choices([[_fixed(Change.GRAY, 0, given)]])]
