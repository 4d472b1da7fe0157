"""Cuts the steps that follow an unknown one into runs: in Python, or on the batch again.

What an unknown step returns shows only when it runs. So the steps are tried a few times, and known
ones are set up for the kind of image that came each time. A sample that later comes in another kind
takes those steps in Python. Which way it goes thus depends on nothing but itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Operator
from ...kernels.cpu import HOST
from ...kernels.table import Column
from ...schema.forms import form_of, pixels_of, restored
from .chain import Place, chain_of
from .columns import is_image, taken
from .forms import Form
from .generators import generators_kept, generators_of, seed
from .images import Images
from .known import Words, is_known
from .samples import transformed

TRIES = 3
_APART = 2**20  # words, from those of one run to the next's


class Kind(NamedTuple):
    """Of an image."""

    form: Form
    shape: tuple[int, ...]  # as it would be stored
    dtype: torch.dtype

    def noise(self, number: int) -> Any:
        generator = torch.Generator().manual_seed(number)
        values = torch.rand(self.shape, generator=generator, device=HOST)
        return restored(
            (values if self.dtype.is_floating_point else values * 128).to(self.dtype), self.form
        )


class Segment(NamedTuple):
    steps: list[Any]
    word: int
    given: Kind | None = None  # if it runs on the batch
    made: Kind | None = None

    def operator(self, place: Place, channels_last: bool = False) -> Operator:
        assert self.given is not None
        images, _ = _taken(self.given, self.steps, self.word, place.device)
        links: Any = images.links()
        return chain_of(links, place, channels_last and len(images.fused.shape) == 3)


def pixels_in(sample: Any) -> tuple[Form, Tensor] | None:
    """Its form and its values, if it is an image on the host that the kernels know."""
    if (form := form_of(sample)) == "PIL":
        return form, pixels_of(sample)
    if form == "array":
        with contextlib.suppress(TypeError, ValueError):
            return form, torch.from_numpy(sample.copy())
    if form in ("tensor", "Image") and sample.is_cpu and sample.layout == torch.strided:
        return None if sample.requires_grad else (form, sample.as_subclass(Tensor))
    return None


def segments_of(steps: list[Any], word: int, samples: Callable[[], Sequence[Any]]) -> list[Segment]:
    """The first step runs in Python. `samples` gives some to try."""
    if not any(map(is_known, steps[1:])):
        return [Segment(steps, word)]
    with generators_kept(generators_of(steps).values()), HOST:
        each = [_kinds(steps, sample, number) for number, sample in enumerate(samples())]
    kinds = [own[0] if len({*own}) == 1 else None for own in zip(*each, strict=True)]
    found, at = [Segment(steps[:1], word)], 1
    while at < len(steps):
        own, given = word + len(found) * _APART, kinds[at - 1] if kinds else None
        if given is not None and is_known(steps[at]):
            images, count = _taken(given, steps[at:], own, HOST)
            if count and images.form != "array":
                made = Kind(images.form, images.fused.shape, images.fused.dtype)
                found.append(Segment(steps[at : at + count], own, given, made))
                at += count
                continue
        if found[-1].given is not None:
            found.append(Segment([], own))
        found[-1].steps.append(steps[at])
        at += 1
    return found


def _kinds(steps: list[Any], sample: Any, number: int) -> list[Kind | None]:
    """What a sample is after each step."""
    seed(number)
    kinds: list[Kind | None] = [None] * len(steps)
    with contextlib.suppress(ValueError):  # which a real sample will raise, if it fails too
        for at, step in enumerate(steps):
            if (found := pixels_in(sample := transformed("", sample, [step], False))) is not None:
                kind = Kind(found[0], tuple(found[1].shape), found[1].dtype)
                kinds[at] = kind if is_image(kind.shape, kind.dtype, kind.form) else None
    return kinds


def _taken(given: Kind, steps: list[Any], word: int, device: torch.device) -> tuple[Images, int]:
    """With as many steps as the kernels can do. None of them knows whether an image is opaque."""
    row = Column("", torch.zeros(1, *given.shape, dtype=given.dtype, device=HOST))
    (words := Words()).used = word
    words.take()  # the first seed the samples that go through Python
    images = Images.of(row, given.form, None, words, device)
    try:
        images, rest, _ = taken(images, steps, "")
    except ValueError:  # which Python will raise too
        rest = steps
    return images, len(steps) - len(rest)
