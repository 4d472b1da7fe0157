"""The user's word that one transform or one dataset is safe to read once."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from ..base.arguments import is_array, is_stock
from ..stages.transforms import known
from .reading import is_map_style

T = TypeVar("T")


def deterministic(x: T) -> T:
    """Mark a dataset or a transform as giving the same result each time, and return it.

    `register` then serves the dataset, and packs it again when its attributes change. The
    transform runs once, when packing, unless a random one comes before it. If either draws random
    numbers after all, that is noticed, and no draw is frozen.

    It also decorates a function or a class. A builtin or a method cannot be marked, and comes back
    wrapped.

    >>> halve = fastbatch.deterministic(lambda x: x / 2)
    >>> fastbatch.pack(torch.tensor([[2.0], [4.0]]), transform=halve).collate([1])
    tensor([[2.]])
    """
    return _marked(x)


def _marked(x: Any) -> Any:
    if is_stock(x, Subset) or is_stock(x, ConcatDataset):
        for part in [x.dataset] if isinstance(x, Subset) else x.datasets:
            _marked(part)
        return x
    if type(x) in (list, tuple) or isinstance(x, Tensor) or is_array(x):
        return x  # it is served as it is
    if not callable(x) and not is_map_style(x):
        raise TypeError(
            "deterministic takes a transform, or a dataset with __len__ and __getitem__, not a "
            f"{type(x).__name__}."
        )
    if (steps := known.steps_of(x)) != [x]:  # a Compose
        for step in steps:
            if _marked(step) is not step:
                raise TypeError(
                    f"Put fastbatch.deterministic({known.describe(step)}) in the Compose instead."
                )
        return x
    if known.is_known(x):
        if known.is_random(x):
            raise ValueError(f"{known.describe(x)} is random. Mark only the steps that are not.")
        return x
    try:
        setattr(x, known.MARK, True)
    except (AttributeError, TypeError):
        if is_map_style(x):
            raise TypeError(
                f"A {type(x).__name__} takes no attribute, so mark its class."
            ) from None
        return _marked(functools.update_wrapper(functools.partial(x), x))
    return x
