"""Reads a map-style dataset once, through any `Subset` and `ConcatDataset`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ..arguments import as_indices
from ..kernels import reference
from . import transforms
from .fingerprint import fingerprint
from .objects import deeper
from .progress import Progress
from .randomness import RandomnessWatch
from .samples import is_graph

_BLOCK = 64  # samples; between two, progress is shown


class Leaf(NamedTuple):
    """A dataset inside wrappers, and the samples that it provides."""

    dataset: Any
    rows: Tensor | None  # which of its own; None is all
    places: Tensor | None  # where they go among the samples asked for; None is everywhere


def is_stock(data: Any, base: type) -> bool:
    """Whether `data` is a `base` that reads its samples as `base` does."""
    methods = "__getitem__", "__getitems__", "__len__"
    return isinstance(data, base) and all(
        getattr(type(data), method, None) is getattr(base, method, None) for method in methods
    )


def is_map_style(data: Any) -> bool:
    sized = hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")
    return sized and not isinstance(data, str | bytes | IterableDataset) and not is_graph(data)


def is_in_memory(data: Any) -> bool:
    """Whether `data` is a PyG `InMemoryDataset`, without importing PyG."""
    module = sys.modules.get("torch_geometric.data")
    return module is not None and isinstance(data, module.InMemoryDataset)


def subset_rows(name: str, subset: Subset[Any]) -> Tensor:
    """Return a `Subset`'s indices, checked."""
    parent: Any = subset.dataset
    if isinstance(parent, Mapping) or (isinstance(parent, tuple) and not is_graph(parent[0])):
        raise TypeError(f"{name} is a Subset of columns, not of samples. Use a TensorDataset.")
    try:
        rows = reference.resolve(as_indices(subset.indices).cpu(), len(parent))
    except (IndexError, TypeError) as error:
        raise type(error)(f"{name} is a Subset with bad indices. {error}") from None
    if rows.dim() != 1:
        raise ValueError(f"{name} is a Subset with indices of shape {list(rows.shape)}, not [N].")
    return rows


def leaves(name: str, leaf: Leaf, depth: int = 0) -> Iterator[Leaf]:
    """Unwrap every `Subset` and `ConcatDataset` around the datasets that hold the samples."""
    data, rows, places = leaf
    if is_stock(data, Subset):
        chosen = subset_rows(name, data)
        inner = Leaf(data.dataset, chosen if rows is None else chosen[rows], places)
        yield from leaves(name, inner, deeper(depth, name))
    elif is_stock(data, ConcatDataset):
        rows = torch.arange(len(data), device="cpu") if rows is None else rows
        ends = data.cumulative_sizes  # as it was made, whatever its datasets' lengths are now
        for part, start, end in zip(data.datasets, [0, *ends], ends, strict=False):
            inside = ((rows >= start) & (rows < end)).nonzero().flatten()
            if len(inside):
                own = reference.resolve(rows[inside] - start, len(part))
                inner = Leaf(part, own, inside if places is None else places[inside])
                yield from leaves(name, inner, deeper(depth, name))
    else:
        yield leaf


def read(name: str, dataset: Any, rows: Tensor | None, freeze: bool) -> list[Any]:
    """Return these samples, or all. Unless `freeze`, refuse what may differ at the next read."""
    found = list(leaves(name, Leaf(dataset, rows, None)))
    for leaf in () if freeze else found:
        transforms.require_deterministic(name, leaf.dataset)
    samples: list[Any] = [None] * len(dataset if rows is None else rows)
    with Progress(len(samples)) as progress:
        for data, own, places in found:
            wanted = list(range(len(data))) if own is None else own.tolist()
            values = _read_leaf(name, data, wanted, freeze, progress)
            where = range(len(values)) if places is None else places.tolist()
            for place, value in zip(where, values, strict=True):
                samples[place] = value
    return samples


def _read_leaf(
    name: str, data: Any, rows: list[int], freeze: bool, progress: Progress
) -> list[Any]:
    if is_in_memory(data):
        from ..pyg import datasets

        data = datasets.detached(data) if datasets.reads_as_stock(data) else data
    watch = None if freeze or type(data) in (list, tuple) else RandomnessWatch(name, data)
    # The first sample may set things up. The next are looked at closely, and end a hopeless read.
    samples = _fetch(name, data, rows[:1])
    first = fingerprint(samples)
    with watch.closely() if watch else contextlib.nullcontext():
        samples += _fetch(name, data, rows[1:_BLOCK])
    if fingerprint(samples[:1]) != first:
        raise ValueError(
            f"Reading more of {name} changed sample {rows[0]}: it reuses a buffer, so all samples "
            "would be the last one. Return a copy from __getitem__."
        )
    progress.advance(len(samples))
    for start in range(_BLOCK, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        samples += _fetch(name, data, block)
        progress.advance(len(block))
    if watch:
        watch.check()
    return samples


def _fetch(name: str, data: Any, rows: list[int]) -> list[Any]:
    """Read as a `DataLoader` does."""
    if rows and (several := getattr(type(data), "__getitems__", None)):
        samples = several(data, rows)
        if not isinstance(samples, list) or len(samples) != len(rows):
            raise TypeError(f"__getitems__ of {name} must return a list with a sample an index.")
        return samples
    samples = []
    try:
        for row in rows:
            samples.append(data[row])
    except Exception as error:
        if hasattr(error, "add_note"):  # Python 3.11
            error.add_note(f"fastbatch was reading sample {row} of {type(data).__name__}.")
        raise
    return samples
