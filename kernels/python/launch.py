"""The host's part of a Triton launch. cpu/bindings_launch.cpp describes the fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..table import FIXED, strides
from .plan import Plan


class Storages(NamedTuple):
    each: list[tuple[Callable[[], int], int, str]]

    def check(self) -> None:
        for nbytes, least, error in self.each:
            if nbytes() < least:
                raise RuntimeError(error)


class Outputs(NamedTuple):
    empty: Callable[..., Tensor]
    each: list[tuple[torch.dtype, list[tuple[int, int]], bool, int]]

    def allocate(self, extents: Sequence[int]) -> list[Tensor]:
        tensors = []
        for dtype, shape, channels_last, multiple in self.each:
            sizes = [size + (0 if extent == FIXED else extents[extent]) for size, extent in shape]
            sizes[1:2] = [_round_up(size, multiple) for size in sizes[1:2]]
            tensors.append(self.empty(tuple(sizes), strides(sizes, channels_last), dtype))
        return tensors


class Kernel:
    """It always goes through Triton's own launcher."""

    def __init__(self, usual: Callable[[int, Sequence[int]], None], *direct: object) -> None:
        self._usual = usual

    def __call__(self, programs: int, arguments: Sequence[int]) -> None:
        self._usual(programs, arguments)


class Launch(NamedTuple):
    kernel: Kernel
    sources: list[Tensor | int]
    strides: list[int]
    places: list[int]
    tilings: list[tuple[int, int, int, int, int, int, bool]]
    check_tile: int
    kept_words: int
    draws: bool

    def bounds(self, extents: Sequence[int]) -> list[int]:
        slots = extents[-1]
        bounds = [-(-max(slots, self.kept_words) // self.check_tile) if self.check_tile else 0]
        for extent, width, extra, multiple, tile, outer, square in self.tilings:
            rows = _round_up(extents[extent], multiple)
            items = rows ** (1 + square) * width * (slots if multiple else 1) + extra
            bounds.append(bounds[-1] + -(-items // tile) * outer)
        return bounds


class Launches(NamedTuple):
    launches: list[Launch]
    outputs: Outputs
    storages: Storages
    fixed: list[int]
    stacks: bool
    selection: Tensor | None
    size: int
    flag: int

    def collate(
        self,
        plan: Plan | None,
        out: list[Tensor] | None,
        indices: int,
        count: int,
        device_plan: int,
        draws: Sequence[int],
    ) -> list[Tensor]:
        self.storages.check()
        sizes = self.fixed or self._extents(plan, count)
        tensors = self.outputs.allocate(sizes) if out is None else out
        selection = 0 if self.selection is None else self.selection.data_ptr()
        for launch in self.launches:
            if (bounds := launch.bounds(sizes))[-1]:
                kept = tensors[-1].data_ptr() if launch.kept_words else 0
                arguments = [s if isinstance(s, int) else s.data_ptr() for s in launch.sources]
                arguments += launch.strides
                arguments += [tensors[place].data_ptr() for place in launch.places]
                arguments += *sizes, indices, count, device_plan, kept, selection, self.size
                arguments += self.flag, *(draws if launch.draws else ()), *bounds
                launch.kernel(bounds[-1], arguments)
        return tensors

    def _extents(self, plan: Plan | None, count: int) -> list[int]:
        if plan is None:
            return [count]
        return [*plan.totals[:-1], *(plan.longest() if self.stacks else ()), count]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple if multiple > 1 else size
