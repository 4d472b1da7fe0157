"""Takes a batch's indices to the datasets inside a `Subset` or a `ConcatDataset`."""

from __future__ import annotations

import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.arguments import Indices, as_indices
from ...kernels.cpu import HOST

Untouched = Callable[["array.array[int]"], bool]  # of some samples


class Part(NamedTuple):
    """As a `Leaf` of sources/reading.py."""

    untouched: Untouched | None
    rows: Tensor | None
    places: Tensor | None


def as_array(indices: Indices) -> array.array[int]:
    if type(indices) is list and indices and type(indices[0]) is int:
        return array.array("q", indices)
    values = as_indices(indices).cpu().view(-1)
    found = array.array("q", [0]) * len(values)
    if found:
        torch.frombuffer(found, dtype=torch.int64).copy_(values)
    return found


def joined(parts: Sequence[Part]) -> Untouched:
    """Return the check of the whole dataset. It takes time for the samples, and not the parts."""
    if len(parts) == 1 or not any(part.untouched for part in parts):
        untouched, given, _ = parts[0]
        if untouched is None:
            return lambda indices: True
        if given is None:
            return untouched
        row_of = as_array(given).__getitem__
        return lambda indices: untouched(array.array("q", map(row_of, indices)))
    checks, each, places = zip(*parts, strict=True)
    counts = as_indices(list(map(len, each)))
    numbers = torch.arange(len(parts), device=HOST).repeat_interleave(counts)
    order = torch.cat(places).argsort()
    owners, rows = as_array(numbers[order]), as_array(torch.cat(each)[order])

    def all_untouched(indices: array.array[int]) -> bool:
        chosen: dict[int, array.array[int]] = {}
        for index in indices:
            if (own := chosen.get(owner := owners[index])) is None:
                own = chosen[owner] = array.array("q")
            own.append(rows[index])
        return all([(check := checks[i]) is None or check(own) for i, own in chosen.items()])

    return all_untouched
