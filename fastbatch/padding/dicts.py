"""Padded graphs that are dicts. These functions are those of `GraphSupport`, with no PyG."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..kernels.table import Plan
from ..schema.graph_support import Fields
from ..schema.nodes import Assemble
from ..schema.origin import Origin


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

    def __deepcopy__(self, memo: dict[int, object]) -> PaddedDict:
        clone = copy.copy(self)
        clone.update(copy.deepcopy(dict(self), memo))
        clone.plan = copy.deepcopy(self.plan, memo)
        return clone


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
        return batch

    return assemble


def fields_by_type(graph: PaddedDict) -> dict[Hashable, Fields]:
    return {None: graph}


def plan_of(graph: PaddedDict) -> Tensor | None:
    return graph.plan


def set_origin(graph: PaddedDict, origin: Origin) -> None:
    if graph.origin is not origin:
        graph.origin = origin
