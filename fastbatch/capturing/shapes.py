"""Which sizes of a loader's batches vary. It is learnt from the batches, as they come."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .leaves import Flat

FIXED = -1
LEAST_ROWS = 2  # so that a padded dimension never stands for one that is empty, or broadcasts
_OFFSETS = "ptr", "cu_seqlens"
_SPREAD = 1.15  # 2.5 standard deviations of one sample's size, in its mean, if that varies by 46%


class Sizes(NamedTuple):
    """The sizes of a batch are those of its tensors' dimensions, and its integers."""

    structure: Hashable  # all else that a step can tell of it on the host
    samples: int
    sizes: list[int]
    device: torch.device | None  # of its first tensor on a GPU

    @classmethod
    def of(cls, batch: Flat) -> Sizes:
        kinds: list[object] = []
        sizes: list[int] = []
        for leaf in batch.leaves:
            if is_plain(leaf):
                kinds.append((leaf.dtype, leaf.device, leaf.dim()))
                sizes += leaf.shape
            else:
                kinds.append(type(leaf))
                sizes += [leaf] * (type(leaf) is int)
        devices = (leaf.device for leaf in batch.leaves if is_plain(leaf) and leaf.is_cuda)
        structure = *batch.containers, *batch.keys, *kinds
        return cls(structure, _samples(batch), sizes, next(devices, None))


class Shape(NamedTuple):
    structure: Hashable
    samples: int  # never padded, so that code and draws for each sample work as they are
    axes: tuple[int, ...]  # for each size: FIXED, or the number of the sizes that vary together


class Shapes:
    def __init__(self) -> None:
        self._seen: dict[Hashable, _Seen] = {}

    def of(self, batch: Sizes) -> tuple[Shape, list[int]]:
        """Return a batch's shape, and its rows on each axis."""
        structure, samples, sizes, _ = batch
        if (seen := self._seen.get(structure)) is None:
            seen = self._seen[structure] = _Seen(len(sizes))
        rows = seen.rows(samples, sizes)
        return Shape(structure, samples, seen.axes), rows

    def capacities(self, shape: Shape, rows: list[int], means: list[float] | None) -> list[int]:
        """Rows that hold this batch, and about 99 in 100 of its like.

        `means` are those of each size in the whole dataset, if that is known.
        """
        seen, spread = self._seen[shape.structure], _SPREAD / math.sqrt(shape.samples or 1)
        like = [sizes for samples, sizes in seen.batches if samples == shape.samples]
        means = means or [sum(sizes) / len(like) for sizes in zip(*like, strict=True)]
        usual = (
            min(means[at], own * (1 + spread))
            for at, own in zip(seen.first_sizes, rows, strict=True)
        )
        return [
            math.ceil(max(mean * (1 + spread), own * (1 + spread / 4))) + 1
            for mean, own in zip(usual, rows, strict=True)
        ]


class _Seen:
    """The batches of one structure that were the first of their size, or unlike those before."""

    def __init__(self, sizes: int) -> None:
        self.batches: list[tuple[int, list[int]]] = []
        self.axes: tuple[int, ...] = (FIXED,) * sizes
        self.first_sizes: list[int] = []  # for each axis, the place of one of its sizes
        self._first: dict[int, list[int]] = {}  # by samples

    def rows(self, samples: int, sizes: list[int]) -> list[int]:
        first, rows = self._first.setdefault(samples, sizes), [sizes[i] for i in self.first_sizes]
        expected = [f if a == FIXED else rows[a] for f, a in zip(first, self.axes, strict=True)]
        if first is sizes or expected != sizes:
            self.batches.append((samples, sizes))
            self._learn()
            return [sizes[i] for i in self.first_sizes]
        return rows

    def _learn(self) -> None:
        found: dict[tuple[int, ...], int] = {}
        axes = []
        for i in range(len(self.axes)):
            varies = any(sizes[i] != self._first[samples][i] for samples, sizes in self.batches)
            history = tuple([sizes[i] for _, sizes in self.batches])
            axes.append(found.setdefault(history, len(found)) if varies else FIXED)
        self.axes, self.first_sizes = tuple(axes), [axes.index(n) for n in range(len(found))]


def is_plain(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.requires_grad


def _samples(batch: Flat) -> int:
    if "batch_size" in batch.keys and "input_id" in batch.keys:  # of sampled neighbours
        return seeds if type(seeds := batch.leaves[batch.keys.index("batch_size")]) is int else 0
    for key in _OFFSETS:
        if key in batch.keys and is_plain(offsets := batch.leaves[batch.keys.index(key)]):
            return offsets.numel() - 1
    return next((leaf.shape[0] for leaf in batch.leaves if is_plain(leaf) and leaf.dim()), 0)
