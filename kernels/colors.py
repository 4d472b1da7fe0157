"""The changes of colour of kernels/adjust.py in plain torch, each by its name there.

They take floats `[B, 1 or 3, H, W]`, a float64 for each image, and whether those are `whole` levels
up to 255, or else shares of 1. They follow torchvision's v2.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LEVELS = 256 - 1e-3  # torchvision's factor from a share to a level, which it then rounds down


def _finished(images: Tensor, whole: bool) -> Tensor:
    return images.clamp_(0, 255).floor_() if whole else images.clamp_(0, 1)


def _blended(images: Tensor, other: Tensor, factor: Tensor, whole: bool) -> Tensor:
    return _finished(
        images * factor.to(images.dtype) + other * (1 - factor).to(images.dtype), whole
    )


def _gray(images: Tensor, whole: bool) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    made = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return made.floor_() if whole else made


def brightness(images: Tensor, factor: Tensor, whole: bool) -> Tensor:
    return _finished(images * factor.to(images.dtype), whole)


def saturation(images: Tensor, factor: Tensor, whole: bool) -> Tensor:
    return _blended(images, _gray(images, whole), factor, whole)


def gray(images: Tensor, unused: Tensor, whole: bool) -> Tensor:
    return _gray(images, whole).expand_as(images)


def contrast(images: Tensor, factor: Tensor, whole: bool) -> Tensor:
    mean = _gray(images, whole).mean((1, 2, 3), keepdim=True, dtype=torch.float64)
    return _blended(images, mean.to(images.dtype), factor, whole)


def hue(images: Tensor, turn: Tensor, whole: bool) -> Tensor:
    """Turn it by a share of the circle. Each pixel's greatest and least values stay."""
    red, green, blue = (images * (1 / 255) if whole else images).split(1, 1)
    high = torch.maximum(torch.maximum(red, green), blue)
    spread = high - torch.minimum(torch.minimum(red, green), blue)
    others = torch.where(green == high, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(red == high, green - blue, others) / spread.clamp(min=1e-30)
    sixths += (6 * turn).to(images.dtype)
    # A channel is highest within a sixth of its own hue, and lowest from two sixths on.
    away = (sixths - torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)).abs_()
    share = torch.minimum(away, (6 - away).abs_()).sub_(1).clamp_(0, 1)
    turned = torch.where(share == 0, high, (high - share * spread).clamp_(0, 1))
    return turned.mul_(_LEVELS).floor_() if whole else turned


def posterize(images: Tensor, levels: Tensor, whole: bool) -> Tensor:
    levels = levels.to(images.dtype)
    scale = levels / 256 if whole else levels
    return torch.minimum((images * scale).floor_().clamp_(min=0), levels - 1) / scale


def solarize(images: Tensor, threshold: Tensor, whole: bool) -> Tensor:
    return torch.where(images >= threshold.to(images.dtype), (255 if whole else 1) - images, images)


def autocontrast(images: Tensor, unused: Tensor, whole: bool) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    step = (high - low) * (1 / 255 if whole else 1)
    return _finished(torch.where(high > low, (images - low) / step, images), whole)


def equalize(images: Tensor, unused: Tensor, whole: bool) -> Tensor:
    levels = (images if whole else images * _LEVELS).long().clamp_(0, 255).flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp_(max=255)
    made = torch.where(step > 0, table.gather(2, levels), levels).view_as(images).to(images.dtype)
    return made if whole else made.mul_(1 / 255)


def sharpness(images: Tensor, factor: Tensor, whole: bool) -> Tensor:
    """The images have at least 3x3 pixels. Their borders stay."""
    made, middle = images.clone(), images[..., 1:-1, 1:-1]
    lines = images[..., :-2, :] + images[..., 1:-1, :] + images[..., 2:, :]
    smooth = (lines[..., :-2] + lines[..., 1:-1] + lines[..., 2:] + 4 * middle) * (1 / 13)
    smooth = smooth.add_(0.5).floor_() if whole else smooth
    made[..., 1:-1, 1:-1] += (smooth - middle) * (1 - factor).to(images.dtype)
    return _finished(made, whole)
