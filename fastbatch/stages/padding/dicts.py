"""Padded graphs that are dicts. These functions are those of `GraphSupport`, with no PyG."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...base.arguments import Device
from ...kernels.table import Plan
from ...schema.graph_support import Fields
from ...schema.nodes import Assemble
from ...schema.origin import Origin


class PaddedDict(dict[str, Any]):
    """It keeps its plan, as a padded `Batch` does. See graphs/padded.py. It pickles as a dict."""

    plan: Tensor | None = None  # where a framework has made another of this class
    origin: Origin
    number: int  # among the graphs of the origin's recipe
    shapes: list[tuple[int, ...]]  # of the padded table's outputs

    def __reduce__(self) -> tuple[type, tuple[Fields]]:
        return dict, (dict(self),)

    def __copy__(self) -> PaddedDict:
        clone = PaddedDict(self)
        vars(clone).update(vars(self))
        return clone

    copy = __copy__

    def to(self, device: Device, non_blocking: bool = False) -> PaddedDict:
        """Return the same on another device. Lightning calls this."""

        def moved(value: Any) -> Any:
            return (
                value.to(device, non_blocking=non_blocking) if isinstance(value, Tensor) else value
            )

        clone = (padded(self) or self).copy()
        clone.update({key: moved(value) for key, value in self.items()})
        clone.plan = moved(clone.plan)
        return _noted(clone)

    def __deepcopy__(self, memo: dict[int, object]) -> PaddedDict:
        clone = self.copy()
        clone.update(copy.deepcopy(dict(self), memo))
        clone.plan = copy.deepcopy(self.plan, memo)
        return _noted(clone)


# Scripts and frameworks put a batch's tensors into new dicts, so it is also known by its mask.
_attributes = WeakTensorKeyDictionary()


def _noted(batch: PaddedDict) -> PaddedDict:
    _attributes[batch["graph_mask"]] = vars(batch)
    return batch


def padded(batch: object) -> PaddedDict | None:
    """Return the padded batch that `batch` is, or has the items of."""
    if isinstance(batch, PaddedDict) and batch.plan is not None:
        return batch
    mask = batch.get("graph_mask") if isinstance(batch, dict) else None
    if not isinstance(batch, dict) or not isinstance(mask, Tensor) or mask not in _attributes:
        return None
    found = PaddedDict(batch)
    vars(found).update(_attributes[mask])
    return found


def padded_assembler(
    parts: dict[Hashable, dict[str, Assemble]],
    origin: Origin,
    number: int,
    shapes: list[tuple[int, ...]],
) -> Assemble:
    items = parts[None]

    def assemble(outputs: list[Tensor], plan: Plan | None) -> PaddedDict:
        batch = PaddedDict({name: item(outputs, plan) for name, item in items.items()})
        batch.plan, batch.origin, batch.number, batch.shapes = outputs[-1], origin, number, shapes
        return _noted(batch)

    return assemble


def fields_by_type(graph: PaddedDict) -> dict[Hashable, Fields]:
    return {None: graph}


def plan_of(graph: PaddedDict) -> Tensor | None:
    return graph.plan


def set_origin(graph: PaddedDict, origin: Origin) -> None:
    if graph.origin is not origin:
        graph.origin = origin
