"""Resizing and affine maps of a batch `[B, C, H, W]`, with draws for each image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels import cuda
from ...kernels.cpu import HOST
from ...kernels.draws import below, between, gate, passes, word
from .boxes import boxes
from .known import UnsupportedError, Words, name_of

_PILLOW_MODES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def _mode(step: Any, *allowed: str) -> str:
    mode = getattr(step.interpolation, "value", step.interpolation)
    if (mode := _PILLOW_MODES.get(mode, mode)) not in allowed:
        raise UnsupportedError(f"its interpolation is {mode}")
    return mode


def _like(batch: Tensor, values: Tensor) -> Tensor:
    """Round the values as the batch's dtype would. A half goes up, as in Pillow."""
    return values if batch.is_floating_point() else values.add_(0.5).floor_().clamp_(0, 255)


def _exact(batch: Tensor) -> torch.dtype:
    return torch.promote_types(batch.dtype, torch.float32)


class Resize:
    """`RandomResizedCrop`; or `Resize`, whose box is the whole image."""

    def __init__(
        self, step: Any, shape: Sequence[int], pillow: bool, first: int, device: torch.device
    ) -> None:
        (_, height, width), self._word = shape, first
        mode = _mode(step, "nearest", "nearest-exact", "bilinear", "bicubic")
        self.mode = "nearest-exact" if pillow and mode == "nearest" else mode
        self._antialias, self._given = pillow or bool(step.antialias), (height, width)
        sizes, found, last = torch.empty(0, 2, dtype=torch.int64, device=HOST), 0.0, [height, width]
        if name_of(step) == "Resize":
            self.size = tuple(step(torch.zeros(1, height, width, device=HOST)).shape[1:])
        else:
            self.size = tuple(map(int, step.size))
            sizes, found = boxes(height * width, step.scale, step.ratio, 1, (width, height))
            # If no try fits: the middle, at the nearest ratio that is allowed.
            low, high = min(step.ratio), max(step.ratio)
            last = [min(height, round(width / low)), min(width, round(height * high))]
        self._sizes = cuda.uploaded(torch.cat([sizes.flip(1), sizes.new_tensor([last])]), device)
        self._gate = gate(first + Words.GATE, found)

    def draw(self, keys: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Where each image's box starts and how long it is: down, and then across."""
        found, last = passes(keys, self._gate), len(self._sizes) - 1
        sizes = self._sizes[torch.where(found, below(word(keys, self._word), last), last)]
        spans = []
        for axis, size in enumerate(sizes.unbind(1)):
            spare = self._given[axis] - size
            drawn = below(word(keys, self._word + 1 + axis), spare + 1)
            spans.append((torch.where(found, drawn, spare // 2), size))
        return spans

    def __call__(self, batch: Tensor, keys: Tensor) -> Tensor:
        down, across = self.draw(keys)
        columns = batch.permute(0, 3, 1, 2).to(_exact(batch), memory_format=torch.contiguous_format)
        columns = _like(batch, self._resampled(columns, 1, *across))
        rows = _like(batch, self._resampled(columns.permute(0, 3, 2, 1), 0, *down))
        return rows.permute(0, 2, 1, 3).to(batch.dtype, memory_format=torch.contiguous_format)

    def _resampled(self, lines: Tensor, axis: int, start: Tensor, size: Tensor) -> Tensor:
        """Resample dimension 1: each line of the result is a weighted sum of a few."""
        count, given, *rest = lines.shape
        taps, weights = self._taps(axis, size.view(-1, 1, 1).to(lines.dtype))
        first = start + torch.arange(count, device=lines.device) * given
        taps = (taps.long() + first.view(-1, 1, 1)).flatten(0, 1)
        table = lines.reshape(count * given, -1).contiguous()
        summed = functional.embedding_bag(
            taps, table, mode="sum", per_sample_weights=weights.flatten(0, 1)
        )
        return summed.view(count, -1, *rest)

    def _taps(self, axis: int, size: Tensor) -> tuple[Tensor, Tensor]:
        """The lines of its box that each line of the result is made of, and their weights."""
        wanted, mode = self.size[axis], self.mode
        scale = size / wanted
        at = torch.arange(wanted, dtype=size.dtype, device=size.device)[:, None]
        centers = scale * (at if mode == "nearest" else at + 0.5)
        if mode.startswith("nearest"):
            return torch.minimum(centers.floor(), size - 1), torch.ones_like(centers)
        reach = 1 if mode == "bilinear" else 2
        stretch = scale.clamp(min=1) if self._antialias else torch.ones_like(scale)
        most = math.ceil(2 * reach * (max(self._given[axis] / wanted, 1) if self._antialias else 1))
        taps = (centers - reach * stretch + 0.5).floor() + torch.arange(most, device=size.device)
        x = ((taps + 0.5 - centers) / stretch).abs().clamp(max=reach)
        weights = 1 - x if reach == 1 else _cubic(x, -0.5 if self._antialias else -0.75)
        if self._antialias:  # it leaves out what lies beyond the box; the other repeats the edge
            weights = weights * ((taps >= 0) & (taps < size))
        return torch.minimum(taps.clamp(min=0), size - 1), weights / weights.sum(2, keepdim=True)


def _cubic(x: Tensor, a: float) -> Tensor:
    """Keys' kernel, from 0 to 2."""
    return torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))


class Drawn(NamedTuple):
    """The arguments of torchvision's `affine`, for each image."""

    angle: Tensor
    translate: list[Tensor]
    scale: Tensor
    shear: list[Tensor]


class Affine:
    """`RandomAffine`; or `RandomRotation`, whose angles go the other way."""

    def __init__(
        self,
        step: Any,
        shape: Sequence[int],
        fill: list[float] | None,
        first: int,
        device: torch.device,
    ) -> None:
        (channels, height, width), self._word = shape, first
        if getattr(step, "expand", False):
            raise UnsupportedError("with expand=True each image gets a size of its own")
        if fill is not None and len(fill) not in (1, channels):
            raise ValueError(
                f"it fills with {len(fill)} values, but an image has {channels} channels"
            )
        self.mode, self._size = _mode(step, "nearest", "bilinear"), (width, height)
        shifts = getattr(step, "translate", None) or (0, 0)
        shear = [*(getattr(step, "shear", None) or ()), 0, 0, 0, 0]
        self._bounds = [
            [-each if name_of(step) == "RandomRotation" else each for each in step.degrees],
            *(
                (-share * size, share * size)
                for share, size in zip(shifts, self._size, strict=True)
            ),
            getattr(step, "scale", None) or (1, 1),
            shear[:2],
            shear[2:4],
        ]
        center = (width / 2, height / 2) if step.center is None else step.center
        self._center = [float(at - size / 2) for at, size in zip(center, self._size, strict=True)]
        self._fill = None
        if fill is not None and (any(fill) or self.mode != "nearest"):
            self._fill = cuda.uploaded(
                torch.tensor(fill, dtype=torch.float32, device=HOST).view(-1, 1, 1), device
            )

    def draw(self, keys: Tensor) -> Drawn:
        each = enumerate(self._bounds)
        angle, x, y, scale, *shear = (between(word(keys, self._word + k), b) for k, b in each)
        return Drawn(angle, [x.round(), y.round()], scale, shear)

    def __call__(self, batch: Tensor, keys: Tensor) -> Tensor:
        images = batch.to(_exact(batch))
        grid = self._grid(self.draw(keys.view(-1, 1, 1))).to(images.dtype)

        def sampled(values: Tensor) -> Tensor:
            return functional.grid_sample(values, grid, self.mode, align_corners=False)

        moved = sampled(images)
        if self._fill is not None:
            inside = sampled(torch.ones_like(images[:, :1]))
            moved = torch.lerp(self._fill.to(images.dtype), moved, inside)
        return _like(batch, moved).to(batch.dtype)

    def _grid(self, drawn: Drawn) -> Tensor:
        """Where each pixel of the result comes from, between -1 and 1."""
        angle, across, down = (each.deg2rad() for each in (drawn.angle, *drawn.shear))
        x, y = (
            torch.arange(size, device=angle.device) - ((size - 1) / 2 + center)
            for size, center in zip(self._size, self._center, strict=True)
        )
        x = (x - drawn.translate[0]) / drawn.scale
        y = (y[:, None] - drawn.translate[1]) / drawn.scale
        # Undo the rotation, and then the two shears.
        cos, sin = angle.cos(), angle.sin()
        x, y = cos * x + sin * y, cos * y - sin * x
        y = y + down.tan() * x
        x = x + across.tan() * y
        each = zip((x, y), self._center, self._size, strict=True)
        return torch.stack([(at + center) * (2 / size) for at, center, size in each], 3)
