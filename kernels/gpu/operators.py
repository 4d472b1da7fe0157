"""The launchers of what follows the collate kernel on a batch of images: one launch each."""

from __future__ import annotations

import functools

import torch
import triton.language as tl
from torch import Tensor

from .. import cpu, cuda
from ..adjust import Adjust, Change
from ..backend import ImageStep, Operator
from ..draws import Draws
from ..extension import native
from ..resize import Resize
from ..table import Column, Table
from .adjust import adjust_kernel
from .groups import Extents, extra_of, grouped, stride_of
from .launch import Variant, launcher, load
from .resize import BLOCK, resize_kernel

_WORDS = {torch.uint8: tl.uint8, torch.float32: tl.float32}
_DRAWS = ("i64",) * 5


def operator(step: ImageStep, dtype: torch.dtype, device: torch.device) -> Operator:
    """See `Backend`."""
    if isinstance(step, Column):
        return _Collate(step, device).run
    if isinstance(step, Adjust):
        launch, spares = launcher(adjust_variant(step, dtype), device), max(step.changes)
        return functools.partial(_adjust, step, launch, spares >= Change.SHARPNESS)
    pixels = 0 if step.pixels is None else cuda.address_on(device, step.pixels)
    return functools.partial(_resize, step, launcher(resize_variant(step, dtype), device), pixels)


def adjust_variant(step: Adjust, dtype: torch.dtype) -> Variant:
    constants = _WORDS[dtype], step.shape, sum(1 << change for change in step.changes)
    return Variant(adjust_kernel, (*["i64"] * 7, _DRAWS), constants, warps=8)


def resize_variant(step: Resize, dtype: torch.dtype) -> Variant:
    shape, pair = (step.channels, *step.size), ("i64",) * 2
    constants = _WORDS[dtype], shape, _planes(step), step.mode, step.antialias
    types = *["i64"] * 6, pair, pair, _DRAWS
    return Variant(resize_kernel, types, (*constants, step.pixels is not None), warps=8)


def _planes(step: Resize) -> int:
    return step.channels if step.channels < 3 else 4


def _adjust(
    step: Adjust, launch: native.Kernel, spares: bool, batch: Tensor, draws: Draws
) -> Tensor:
    spare = torch.empty_like(batch, dtype=torch.float32) if spares else batch
    tables = step.steps.data_ptr(), *step.steps.shape, step.choices.data_ptr()
    images = batch.data_ptr(), spare.data_ptr()
    launch(len(batch), *images, *tables, step.values.data_ptr(), *draws.fields())
    return batch


def _resize(
    step: Resize, launch: native.Kernel, pixels: int, batch: Tensor, draws: Draws
) -> Tensor:
    dtype = batch.dtype if step.pixels is None else step.pixels.dtype
    out = batch.new_empty((len(batch), step.channels, *step.size), dtype=dtype)
    tiles = -(-step.size[0] * step.size[1] // BLOCK.value) * -(-step.channels // _planes(step))
    tables = pixels, step.sizes.data_ptr(), len(step.sizes), step.word, *step.found, *step.given
    launch(len(batch) * tiles, batch.data_ptr(), out.data_ptr(), *tables, *draws.fields())
    return out


class _Collate:
    """The collate kernel on all rows of a batch, in their order."""

    def __init__(self, column: Column, device: torch.device) -> None:
        table = Table((column,), torch.empty(1, 0, device=cpu.HOST), device, checked=False)
        variant, _, self._tilings = grouped([column], Extents(table), False, in_order=True)
        extras = [] if (extra := extra_of(column)) is None else [cuda.uploaded(extra, device)]
        self._others, self._stride = [*extras, *column.tables], stride_of(column)
        self._kernel, self._outputs = load(variant, device), cpu.allocator(table)
        self._device, self._fence = device, cuda.Fence(device, self._others)

    def run(self, batch: Tensor, draws: Draws) -> Tensor:
        self._fence.join()
        sources, count = [batch, *self._others], len(batch)
        launch = native.Launch(
            self._kernel, sources, [self._stride], [0], self._tilings, 0, 0, True
        )
        rest = native.Storages([]), (), False, None, count, 0
        with cuda.guard(self._device):
            launches = native.Launches([launch], self._outputs, *rest)
            return launches.collate(None, None, 0, count, 0, draws.fields())[0]
