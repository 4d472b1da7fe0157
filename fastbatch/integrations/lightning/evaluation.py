"""Whether a `DataModule`'s other splits lack steps that prepare its training samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...kernels.draws import Draws
from ...schema.builder import Options
from ...schema.graph_support import is_graph
from ...stages.transforms import attaching, known
from ...stages.transforms.applying import steps_in
from ...store.building import Target, build
from ...store.store import Store

_SAMPLES, _TRIALS = 16, 4


def require_prepared(split: str, store: Store | None, training: attaching.Transform | None) -> None:
    """Raise if the split lacks a step of `training` that is no augmentation.

    `store` is None for shards with no transform.
    """
    steps = known.steps_of(*training.values() if isinstance(training, Mapping) else [training])
    own = [] if store is None else steps_in(store.__packed__().recipe)
    steps = [step for step in steps if known.describe(step) not in map(known.describe, own)]
    lacking = [step for step in steps if not known.is_random(step)]
    unknown = [step for step in steps if not known.is_known(step)]
    if not lacking and unknown and store and not own and not _augments(store, training):
        lacking = unknown
    if lacking:
        way = "Give its ShardLoader transform=" if store is None else "Pass eval_transform="
        raise ValueError(
            f"transform= is for training only, so the {split} data do not get its "
            f"{known.describe(lacking[-1])}. {way} with the steps that they need, or "
            "torch.nn.Sequential() if they need none."
        )


def _augments(store: Store, transform: attaching.Transform | None) -> bool:
    """Whether it gives a few samples other values under other draws, and keeps their dtypes."""
    rows = range(min(len(store), _SAMPLES))
    engine = build(store.subset(rows), Options(), Target(transform=transform))
    first, *others = (_tensors(engine.collate(rows, None, Draws.of(i, 0))) for i in range(_TRIALS))
    if {each.dtype for each in first} != {each.dtype for each in _tensors(store.collate(rows))}:
        return False
    return not all(all(map(_same, first, other)) for other in others)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)


def _tensors(value: Any) -> list[Tensor]:
    value = value.to_dict() if is_graph(value) else value
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided else []
