"""Keeps masks, boxes and keypoints with their image, when a transform moves its pixels."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...kernels.cpu import HOST
from ...schema.forms import PICTURES, form_of, is_tv_form
from . import known
from .forms import WHOLE
from .generators import generators_kept, generators_of
from .samples import OwnTransforms, Pending, leaves, steps_for, transformed

_MOVING = """
    AugMix AutoAugment ElasticTransform RandAugment RandomAffine RandomCrop RandomHorizontalFlip
    RandomIoUCrop RandomPerspective RandomResize RandomResizedCrop RandomRotation RandomShortestSize
    RandomVerticalFlip RandomZoomOut ScaleJitter TrivialAugmentWide CenterCrop Pad
""".split()  # noqa: SIM905
# These leave every pixel in its place, and v2's leave all but images as they are.
_IN_PLACE = """
    ColorJitter ConvertImageDtype GaussianBlur GaussianNoise Grayscale JPEG Normalize PILToTensor
    RGB RandomAdjustSharpness RandomApply RandomAutocontrast RandomChannelPermutation RandomChoice
    RandomEqualize RandomErasing RandomGrayscale RandomInvert RandomOrder RandomPhotometricDistort
    RandomPosterize RandomSolarize ToDtype ToImage ToPILImage ToPureTensor ToTensor
""".split()  # noqa: SIM905
_PIXELS = "pixels"  # beside the form of a plain tensor or an array that may be an image
_TOGETHER = (
    "Wrap each mask in tv_tensors.Mask, and pass one transform of torchvision's v2, as in "
    "transform=t. It then gets the whole sample."
)


def forms_in(sample: Any) -> list[str]:
    """Of all values that it holds, once it has been through its own transforms."""
    return [form for leaf in leaves(sample) for form in _forms_of(leaf)]


def with_pixels(form: str, dims: int) -> list[str]:
    """The forms to count for a value with so many dimensions. A label has fewer than an image."""
    return [form, _PIXELS] if form in ("", "tensor", "array") and dims >= 2 else [form]


def _forms_of(leaf: Any) -> list[str]:
    if not isinstance(leaf, Pending):
        return with_pixels(form_of(leaf), _dims(leaf))
    if not may_make_targets(leaf.steps):
        own = with_pixels(leaf.form, _dims(leaf.value))
        return forms_in(leaf.value) if leaf.form == WHOLE else own
    steps = [OwnTransforms([])]
    with generators_kept(generators_of(steps_for(leaf, steps)).values()), HOST:
        try:
            return forms_in(transformed("", leaf, steps, whole=False))
        except ValueError:  # which a batch will raise, with the sample's name
            return [leaf.form]


def _dims(value: Any) -> int:
    return value.ndim if form_of(value) in ("tensor", "array") else 0


def may_make_targets(steps: list[Any]) -> bool:
    return "torchvision.tv_tensors" in sys.modules and not all(map(known.is_known, steps))


def has_targets(forms: Sequence[str]) -> bool:
    """Whether there is a mask, or another `tv_tensor` that describes an image."""
    return any(is_tv_form(form) and form not in PICTURES for form in forms)


def takes_whole(transform: Any, forms: Sequence[Sequence[str]], is_mapping: bool) -> bool:
    """Whether it gets all values of a container. `forms` are those that each value holds."""
    if transform is None or isinstance(transform, Mapping) or not forms:
        return False
    first, rest = forms[0], [form for each in forms[1:] for form in each]
    if is_mapping:
        return has_targets([*first, *rest])
    if has_targets(first) and any(form in (*PICTURES, _PIXELS) for form in rest):
        return True
    return has_targets(rest) and (has_targets(first) or not is_in_place(transform))


def is_in_place(transform: Any) -> bool:
    """Whether it is known to change nothing of a sample but the values of its image."""
    return all(
        known.name_of(step) in _IN_PLACE and not isinstance(getattr(step, "dtype", None), Mapping)
        for step in _inside(transform)
    )


def require_one_draw(transform: Mapping[Any, Any]) -> None:
    """Raise if it has random crops or flips under two keys, which may be an image and its mask."""
    keys = [key for key, each in transform.items() if _moves(each, at_random=True)]
    if len(keys) > 1:
        a, b = keys[:2]
        raise ValueError(
            f"transform moves the pixels of {a!r} and of {b!r} with different draws, which would "
            f"part an image from its mask. {_TOGETHER} If the two are to differ, give one of them "
            f"to pack(data, transform={{{a!r}: t}}), and the other with that store."
        )


def require_targets_moved(name: str, transform: Any, forms: Mapping[Any, Sequence[str]]) -> None:
    """Raise if transforms by key would part an image from a value that describes it."""
    if not isinstance(transform, Mapping):
        return
    for target in (key for key, each in forms.items() if has_targets(each)):
        own = transform.get(target)
        for key, each in transform.items():
            if key == target or isinstance(each, Mapping):  # which holds its own targets
                continue
            drawing = set(map(id, filter(_may_move, _inside(each))))
            if (
                _moves(each, at_random=own is not None)
                or _moves(own, at_random=True)
                or not drawing.isdisjoint(map(id, _inside(own)))
            ) and (key not in forms or not has_targets(forms[key])):
                raise ValueError(
                    f"transform would not move {name}[{target!r}] as it moves {name}[{key!r}], "
                    "though the former is a mask, boxes or keypoints. Pass one transform of "
                    "torchvision's v2, as in transform=t, which gets the whole sample. If the two "
                    "do not belong together, make the former a plain tensor."
                )


def _may_move(step: Any) -> bool:
    return known.is_random(step) and known.name_of(step) is None


def _moves(transform: Any, at_random: bool) -> bool:
    def counts(step: Any) -> bool:
        names = [cls.__name__ for cls in type(step).__mro__ if "torchvision" in cls.__module__]
        if not any(name in _MOVING for name in names):
            return False
        flip = names[0].endswith("Flip")
        is_fixed = names[0] in ("CenterCrop", "Pad") or (flip and step.p in (0, 1))
        return not (at_random and is_fixed and step in known.steps_of(transform))

    return any(map(counts, _inside(transform)))


def _inside(transform: Any) -> Iterator[Any]:
    """Its steps, and those that these choose from."""
    if isinstance(transform, Mapping):
        for each in transform.values():
            yield from _inside(each)
        return
    for step in known.steps_of(transform):
        yield step
        for each in getattr(step, "transforms", ()) if known.name_of(step) else ():
            yield from _inside(each)


def picture_and_masks(forms: Sequence[str]) -> list[int]:
    """Their places among a sample's leaves, if all steps of v2 take the same one for the image.

    With no picture, v2 takes the first plain tensor, which an earlier step may have made of one.
    """
    tensors = [at for at, form in enumerate(forms) if form == "tensor"]
    pictures = [at for at, form in enumerate(forms) if form in PICTURES] or tensors[:1]
    if len(pictures) != 1 or pictures[0] > min(tensors, default=len(forms)):
        return []
    return [*pictures, *(at for at, form in enumerate(forms) if form == "Mask")]
