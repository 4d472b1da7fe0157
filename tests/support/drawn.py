"""What torchvision and PyG make of one sample, given fastbatch's draws.

The draws are worked out here from their definition in docs/architecture.md, in Python's integers.
"""

import copy
import math
from unittest import mock

import torch

from fastbatch.stages.transforms import color, resampling
from fastbatch.stages.transforms.boxes import boxes

GOLDEN = 0x9E3779B97F4A7C15
CPU = torch.device("cpu")


def mix(x):
    x = (x + GOLDEN) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


class Key:
    """A sample's key, with its words numbered from `first` on."""

    def __init__(self, key, first=0):
        self.key, self.first, self._used = key, first, 0

    @classmethod
    def at(cls, seed, epoch, position):
        return cls(mix(mix(mix(mix(seed) + epoch) ^ 0x6175676D656E74) + position * GOLDEN))

    def of_next_step(self):
        self._used += 16
        return Key(self.key, self._used - 16)

    def word(self, number):
        x = (self.key + (self.first + number) * (GOLDEN >> 32)) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32 ^ self.key >> 32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    def stream(self, number=0):
        return Key(self.word(number + 1) << 32 | self.word(number))

    def below(self, number, count):
        return self.word(number) * count >> 32

    def between(self, number, low, high):
        return low + (high - low) * (self.word(number) >> 8) / 2**24

    def passes(self, probability):
        return self.word(15) >> 1 < round(probability * 2**31)

    @property
    def tensor(self):
        return torch.tensor([self.key - 2**64 * (self.key >> 63)])


def image(transform, sample, key):
    """torchvision's result. A step that is skipped keeps its words."""
    from torchvision.transforms.v2 import functional

    name = type(transform).__name__
    if name in ("Compose", "RandomApply"):
        applies, result = name == "Compose" or key.of_next_step().passes(transform.p), sample
        for step in transform.transforms:
            result = image(step, result, key)
        return result if applies else sample
    if not name.startswith(("Random", "ColorJitter")):
        return transform(sample)
    own, shape = key.of_next_step(), functional.get_dimensions(sample)
    if name.endswith(("Flip", "Grayscale")):
        certain = type(transform)(1)
        return certain(sample) if own.passes(transform.p) else sample
    if name == "RandomCrop":
        return _cropped(copy.copy(transform), sample, own, functional.get_size)
    if name == "RandomErasing":
        return _erased(transform, sample, own, functional.erase)
    if name == "RandomResizedCrop":
        drawn = resampling.Resize(transform, shape, False, own.first, CPU).draw(own.tensor)
        (top, height), (left, width) = (map(int, span) for span in drawn)
        options = transform.size, transform.interpolation, transform.antialias
        return functional.resized_crop(sample, top, left, height, width, *options)
    if name == "ColorJitter":
        for change in color.ORDERS[own.below(0, 24)]:
            which = ("brightness", "contrast", "saturation", "hue")[change]
            if (bounds := getattr(transform, which)) is not None:
                adjust = getattr(functional, f"adjust_{which}")
                sample = adjust(sample, own.between(1 + change, *bounds))
        return sample
    options = {name: getattr(transform, name) for name in ("interpolation", "fill", "center")}
    if name == "RandomRotation":
        return functional.rotate(sample, own.between(0, *transform.degrees), **options)
    shares, shear = transform.translate or (0, 0), [*(transform.shear or ()), 0, 0, 0, 0]
    return functional.affine(
        sample,
        own.between(0, *transform.degrees),
        [round(own.between(1 + k, -1, 1) * shares[k] * shape[2 - k]) for k in (0, 1)],
        own.between(3, *transform.scale or (1, 1)),
        [own.between(4, *shear[:2]), own.between(5, *shear[2:4])],
        **options,
    )


def _cropped(step, sample, key, size_of):
    """The class pads as it does. Only the corner is ours."""

    def corner(padded):
        return [key.below(k, padded[k] - step.size[k] + 1) for k in (0, 1)]

    make = getattr(step, "make_params", getattr(step, "_get_params", None))
    if make is None:
        step.get_params = lambda padded, size: (*corner(size_of(padded)), *size)
        return step(sample)
    params, (height, width) = make([sample]), size_of(sample)
    left, top, right, bottom = params["padding"]
    params["top"], params["left"] = corner((height + top + bottom, width + left + right))
    return getattr(step, "transform", getattr(step, "_transform", None))(sample, params)


def _erased(step, sample, key, erase):
    channels, height, width = sample.shape
    sizes, found = boxes(height * width, step.scale, step.ratio, 0, (height - 1, width - 1))
    if not key.passes(step.p * found):
        return sample
    tall, wide = sizes[key.below(0, len(sizes))].tolist()
    top, left = key.below(1, height - tall + 1), key.below(2, width - wide + 1)
    if step.value is None or isinstance(step.value, str):
        noise = key.stream(3)
        quantiles = torch.tensor([noise.below(i, 4096) for i in range(sample.numel())]).double()
        value = torch.special.ndtri((quantiles + 0.5) / 4096).float().view(channels, height, width)
        value = value[:, top : top + tall, left : left + wide]
    else:
        value = torch.tensor(step.value).view(-1, 1, 1)
    return erase(sample, top, left, tall, wide, value)


def graph(transform, sample, key):
    """PyG's result, with our draws in place of those of its generators."""
    name = type(transform).__name__
    if name == "Compose":
        for step in transform.transforms:
            sample = graph(step, sample, key)
        return sample
    if not name.startswith(("Random", "Fixed")):
        return transform(sample)
    own, (rows, dims) = key.of_next_step(), sample.pos.shape
    noise, calls = own.stream(), iter(range(dims))

    def uniform(low, high):
        if name == "RandomRotate":
            return low + (high - low) * (own.below(0, 2**16) + 0.5) / 2**16
        return own.between(0, low, high)

    def uniform_(tensor, low, high):
        if name == "RandomShear":
            values = [own.between(3 * i + j, low, high) for i in range(dims) for j in range(dims)]
        else:
            axis = next(calls)
            values = [noise.between(row * dims + axis, low, high) for row in range(rows)]
        return tensor.copy_(torch.tensor(values, dtype=torch.float64).view(tensor.shape))

    def choice(count, size, replace):
        return torch.tensor([noise.below(row, count) for row in range(size)]).numpy()

    with (
        mock.patch("random.uniform", uniform),
        mock.patch("random.random", lambda: -math.inf if own.passes(transform.p) else math.inf),
        mock.patch.object(torch.Tensor, "uniform_", uniform_),
        mock.patch("numpy.random.choice", choice),
    ):
        return transform(sample.clone())
