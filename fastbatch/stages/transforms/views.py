"""A transform that gives several results of one sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .samples import copied


class Views:
    """Gives a list with one result of each transform, under independent draws.

    A batch is then a list with one tensor for each view, as it is from a stock loader. In a store,
    the image is kept once. As the last step of a `Compose`, it follows steps that all views share.

    >>> views = fastbatch.Views(torch.neg, torch.square)
    >>> views(torch.tensor(3))
    [tensor(-3), tensor(9)]
    """

    __fastbatch_views__ = True  # for known.py, which a subclass does not pass

    def __init__(self, *transforms: Callable[..., Any]) -> None:
        if not transforms or not all(callable(t) and not isinstance(t, type) for t in transforms):
            raise TypeError(
                f"Pass one transform for each view, as in Views(t, t), not {transforms}."
            )
        self.transforms = transforms

    def __call__(self, *sample: Any) -> list[Any]:
        """Each transform gets its own copy, which it may edit."""
        return [transform(*map(copied, sample)) for transform in self.transforms]

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self.transforms))})"
