"""Cuts the steps that follow an unknown one into runs: in Python, or on the batch again.

What an unknown step returns shows only when it runs. So each batch goes back to the kernels where
its images are all of one kind. Which way it goes depends on nothing but itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Operator
from ...kernels.cpu import HOST
from ...kernels.hashes import mix
from ...kernels.table import Column
from ...schema.forms import form_of, pixels_of
from .chain import Place, chain_of
from .columns import is_image, taken
from .forms import Form
from .images import FROM_ARRAYS, Images
from .known import Words, ends_with_views, is_for_graphs, is_known, name_of, options_of

_APART = 2**20  # words, from the one that seeds a run in Python to that of a run a step later
_KEPT = 64  # segments that are set up
# After these, images that differed may be of one kind.
_EVENING = "CenterCrop", "RandomCrop", "RandomResizedCrop", "Resize", "Grayscale", "ToImage"


class Kind(NamedTuple):
    """Of an image."""

    form: Form
    shape: tuple[int, ...]  # as it would be stored
    dtype: torch.dtype


class Segment(NamedTuple):
    """Known steps that run on a batch."""

    given: Kind
    start: int
    stop: int
    form: Form  # of the results


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """Those that all views share, and then each view's, numbered in one row."""

    every: list[Any]
    shared: range
    views: list[range]
    word: int
    cuts: frozenset[int]  # where a batch may go from Python to the kernels
    stops: frozenset[int]  # of the runs in Python, which are each seeded anew

    @classmethod
    def of(cls, steps: list[Any], word: int, is_whole: bool) -> Steps:
        has_views = ends_with_views(steps) and not is_whole
        parts = [steps[:-1], *options_of(steps[-1])] if has_views else [steps]
        bounds = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        every, (shared, *views) = [*itertools.chain(*parts)], itertools.starmap(range, bounds)
        after = {at for at, s in enumerate(every, 1) if not is_known(s) or name_of(s) in _EVENING}
        known = {at for at, s in enumerate(every) if is_known(s) and not is_for_graphs(s)}
        cuts = set() if is_whole else known & {*after, *(view.start for view in views)}
        # So that an unknown step draws the same, wherever the known ones before it have run.
        resumed = {at + 1 for at in known if at >= min(cuts, default=len(every))} - known
        return cls(every, shared, views, word, frozenset(cuts), frozenset(cuts | resumed))

    def word_at(self, start: int) -> int:
        """The one that seeds a run in Python."""
        return (self.word + start * _APART) % 2**32

    def words_at(self, start: int) -> Words:
        """Those of a run in the kernels. Other transforms have the words that follow `word`."""
        return Words(2**30 + mix(self.word << 32 | start) % 2**29)


class Segments:
    """Sets them up for each kind of image that comes."""

    def __init__(self, steps: Steps) -> None:
        self.longest = functools.lru_cache(_KEPT)(functools.partial(_longest, steps))
        self.operator = functools.lru_cache(_KEPT)(functools.partial(_operator, steps))
        self.steps = steps

    def __reduce__(self) -> tuple[type, tuple[Steps]]:
        return Segments, (self.steps,)


def of_one_kind(samples: Sequence[Any]) -> tuple[Kind, list[Tensor]] | None:
    """With their values, if they are images on the host that the kernels know."""
    kind, rows = None, []
    for sample in samples:
        is_plain = type(sample) is Tensor and sample.is_cpu and not sample.requires_grad
        if (found := ("tensor", sample) if is_plain else _pixels_in(sample)) is None:
            return None
        form, row = found
        kind = kind or Kind(form, tuple(row.shape), row.dtype)
        if (form, row.shape, row.dtype) != kind or row.layout != torch.strided:
            return None
        rows.append(row)
    return (kind, rows) if kind and is_image(kind.shape, kind.dtype, kind.form) else None


def _pixels_in(sample: Any) -> tuple[Form, Tensor] | None:
    if (form := form_of(sample)) == "PIL":
        return form, pixels_of(sample)
    if form == "array":
        with contextlib.suppress(TypeError, ValueError):
            return form, torch.from_numpy(sample.copy())
    if form == "Image" and sample.is_cpu and not sample.requires_grad:
        return form, sample.as_subclass(Tensor)
    return None


def _longest(steps: Steps, given: Kind, start: int, stop: int) -> Segment | None:
    if given.form == "array" and name_of(steps.every[start]) not in FROM_ARRAYS:
        return None  # torchvision passes over an array that a step has made, or refuses it
    images, count = _taken(steps, given, start, stop, HOST)
    is_useful = count and images.form != "array"
    return Segment(given, start, start + count, images.form) if is_useful else None


def _operator(steps: Steps, segment: Segment, place: Place, channels_last: bool) -> Operator:
    images, _ = _taken(steps, *segment[:3], place.device)
    links: Any = images.links()
    with torch.inference_mode(False), HOST:
        return chain_of(links, place, channels_last and len(images.fused.shape) == 3)


def _taken(
    steps: Steps, given: Kind, start: int, stop: int, device: torch.device
) -> tuple[Images, int]:
    """With as many steps as the kernels can do. None of them knows whether an image is opaque."""
    own, words = steps.every[start:stop], steps.words_at(start)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), HOST:
        row = Column("", torch.zeros(1, *given.shape, dtype=given.dtype))
        images = Images.of(row, given.form, None, words, device)
        try:
            images, rest, _ = taken(images, own, "")
        except ValueError:  # which Python will raise too
            rest = own
    return images, len(own) - len(rest)
