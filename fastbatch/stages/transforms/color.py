"""`ColorJitter` and `Grayscale` on a batch `[B, C, H, W]`, with draws for each image."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from ...kernels import cuda
from ...kernels.cpu import HOST
from ...kernels.draws import below, between, word

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE, _NOTHING = range(5)
ORDERS = list(itertools.permutations(range(4)))


def grayscale(channels: int, batch: Tensor, keys: Tensor) -> Tensor:
    return _gray(batch).to(batch.dtype).expand(-1, channels, -1, -1)


def _gray(batch: Tensor) -> Tensor:
    if batch.shape[1] == 1:
        return batch
    red, green, blue = batch.split(1, 1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


class Jitter:
    """Each image has its own order of the four changes.

    Three of them blend it with black, its mean or its gray, so one pass can do whichever is next
    for each image. Such passes come before and after the one that turns the hue.
    """

    def __init__(self, step: Any, first: int, device: torch.device) -> None:
        self._word, self._bounds = (
            first,
            [step.brightness, step.contrast, step.saturation, step.hue],
        )
        blends = [change for change in range(_HUE) if self._bounds[change] is not None]
        turns = []
        for order in ORDERS:
            at = 4 if step.hue is None else order.index(_HUE)
            sides = [order] if step.hue is None else [order[:at], order[at:]]
            own = ([change for change in side if change in blends] for side in sides)
            turns.append([side + [_NOTHING] * (len(blends) - len(side)) for side in own])
        self._turns = cuda.uploaded(torch.tensor(turns, dtype=torch.int64, device=HOST), device)

    def draw(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's place in `ORDERS`, and its factors `[B, 5]`, of which the last is 1."""
        factors = [
            between(word(keys, self._word + 1 + change), bounds or (1, 1))
            for change, bounds in enumerate([*self._bounds, None])
        ]
        return below(word(keys, self._word), len(ORDERS)), torch.stack(factors, 1)

    def __call__(self, batch: Tensor, keys: Tensor) -> Tensor:
        (order, factors), whole = self.draw(keys), not batch.is_floating_point()
        images = batch.to(torch.promote_types(batch.dtype, torch.float32))
        for side, turns in enumerate(self._turns[order].unbind(1)):
            if side and batch.shape[1] == 3:
                images = _turned(
                    images / 255 if whole else images, factors[:, _HUE, None, None, None]
                )
                images = images.mul_(256 - 1e-3).floor_() if whole else images
            for changes in turns.unbind(1):
                factor = factors.gather(1, changes[:, None])[..., None, None]
                images = _blended(images, changes.view(-1, 1, 1, 1), factor, whole)
        return images.to(batch.dtype)


def _blended(images: Tensor, change: Tensor, factor: Tensor, whole: bool) -> Tensor:
    if images.shape[1] == 1:  # it is its own gray
        change = torch.where(change == _SATURATION, _NOTHING, change)
        factor = torch.where(change == _NOTHING, 1, factor)
    gray = _gray(images).floor() if whole else _gray(images)
    mean = gray.mean((1, 2, 3), keepdim=True) * (change == _CONTRAST)
    other = torch.addcmul(mean, gray, (change == _SATURATION).to(gray.dtype)).mul_(1 - factor)
    blended = torch.addcmul(other, images, factor)
    if whole:
        return blended.clamp_(0, 255).floor_()
    return torch.where(change == _NOTHING, images, blended.clamp_(0, 1))


def _turned(images: Tensor, turn: Tensor) -> Tensor:
    """Turn the hue of RGB images by a share of the circle. Their greatest and least values stay."""
    red, green, blue = images.split(1, 1)
    high = torch.maximum(torch.maximum(red, green), blue)
    spread = high - torch.minimum(torch.minimum(red, green), blue)
    others = torch.where(green == high, blue - red + 2 * spread, red - green + 4 * spread)
    hue = torch.where(red == high, green - blue, others) / spread.clamp(min=1e-30) + 6 * turn
    # In sixths of the circle, a channel is highest within 1 of its own hue, and lowest from 2 on.
    own = torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    distance = (hue + (3 - own)).remainder_(6).sub_(3).abs_()
    turned = torch.addcmul(high, distance.sub_(1).clamp_(0, 1), spread, value=-1)
    return torch.where(distance == 0, high, turned.clamp_(0, 1))  # as torchvision, past 0 and 1
