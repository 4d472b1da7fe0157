"""Compares a subgraph's copied fields with the graph's own.

A write through NumPy or `.data` changes no version counter. It shows at once in a shared field, and
in PyG's batches, so it must also show in a field that the store had to copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....kernels.cpu import HOST
from ....kernels.neighbors import Subgraph
from ....sources.watching.memory import range_of
from ....sources.watching.parts import Untouched, as_array
from ....sources.watching.watch import Watch
from ....store.changes import Changes

WHOLE_BYTES = 2**23  # that are compared whole, so as not to wait for a GPU's ids


class Guard:
    def __init__(
        self, changes: Sequence[Changes | None], others: Sequence[Tensor], device: torch.device
    ) -> None:
        """`changes` are of each type of node, and then of edge. `others` have no rows of either."""
        whole = [tensor for tensor in others if tensor.is_cpu]
        self._checks: list[tuple[int, Untouched]] = []
        for at, each in enumerate(changes):
            if each is None or not (copied := list(filter(_is_on_host, each.copied))):
                continue
            if device != HOST and sum(map(_span, copied)) <= WHOLE_BYTES:
                whole += copied
            elif (check := each.check_of_copies()) is not None:
                self._checks.append((at, check))
        self._whole = Watch(None, beside=whole) if whole else None

    def untouched(self, subgraph: Subgraph) -> bool:
        every = *subgraph.nodes, *subgraph.edges
        same = self._whole is None or self._whole.unchanged(None)
        return same and all(check(as_array(every[at].ids)) for at, check in self._checks)


def _is_on_host(field: Any) -> bool:
    return not isinstance(field, Tensor) or field.is_cpu


def _span(field: Any) -> int:
    return range_of(field)[1]
