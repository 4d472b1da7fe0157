"""Whether the wrappers around a dataset still lead a batch's indices to the same samples."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch.utils.data import ConcatDataset, Subset

from ...base.arguments import is_stock
from ...schema.graph_support import graph_support, is_in_memory

Check: TypeAlias = Callable[[Sequence[int]], bool]


def unmoved(data: Any) -> Check | None:
    """Return a check that takes time for the indices alone, or None if there is no wrapper."""
    if is_stock(data, Subset):
        inner = data.dataset
        picks = _same_picks(lambda: data.indices, unmoved(inner))
        return lambda rows: data.dataset is inner and picks(rows)
    if is_stock(data, ConcatDataset):
        return _same_parts(data)
    if is_in_memory(data):
        parts_of = graph_support().dataset_parts
        if not isinstance(parts_of(data)[-1], range | tuple | None):
            return _same_picks(lambda: parts_of(data)[-1], None)
    return None


def _same_picks(indices_of: Callable[[], Any], inner: Check | None) -> Check:
    indices = indices_of()
    if not isinstance(indices, range | tuple):
        then = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    else:
        then = indices

    def check(rows: Sequence[int]) -> bool:
        if indices_of() is not indices:
            return False
        picked = list(map(then.__getitem__, rows))
        if hasattr(indices, "shape"):
            same = indices[list(rows)].tolist() == picked
        else:
            same = then is indices or list(map(indices.__getitem__, rows)) == picked
        return same and (inner is None or inner(picked))

    return check


def _same_parts(data: Any) -> Check:
    parts, ends = list(data.datasets), list(data.cumulative_sizes)
    ids, inner = list(map(id, parts)), list(map(unmoved, parts))

    def check(rows: Sequence[int]) -> bool:
        if len(parts) <= len(rows) and not any(inner):
            return list(map(id, data.datasets)) == ids and data.cumulative_sizes == ends
        chosen = collections.defaultdict(list)
        for row in rows:
            at = bisect.bisect_right(ends, row := row % ends[-1])
            chosen[at].append(row - ends[at - 1] if at else row)
        return all(
            data.datasets[at] is parts[at] and ((own := inner[at]) is None or own(picked))
            for at, picked in chosen.items()
        )

    return check
