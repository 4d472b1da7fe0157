"""What torchvision and PyG make of one sample, given fastbatch's draws.

The draws are worked out here from their definition in docs/architecture.md, in Python's integers.
"""

import copy
import itertools
import math
from unittest import mock

import torch

from fastbatch.stages.transforms.boxes import boxes

GOLDEN = 0x9E3779B97F4A7C15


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


def image(transform, sample, key, originals=False):
    """torchvision's result. A step that is skipped keeps its words."""
    from torchvision.transforms.v2 import functional

    name = type(transform).__name__
    if name in ("Compose", "RandomApply"):
        applies, result = name == "Compose" or key.of_next_step().passes(transform.p), sample
        for step in transform.transforms:
            result = image(step, result, key, originals)
            originals &= type(step).__name__ != "RandomResizedCrop"
        return result if applies else sample
    if name == "Views":
        return [image(each, sample, key, originals) for each in transform.transforms]
    if name == "RandomChoice":
        weights, drawn = transform.p or [1] * len(transform.transforms), key.of_next_step()
        results = [image(each, sample, key) for each in transform.transforms]
        ends = (total / sum(weights) for total in itertools.accumulate(weights))
        return next(result for result, end in zip(results, ends, strict=True) if drawn.passes(end))
    if name.endswith(("Augment", "AugmentWide")):
        for operation, magnitude in operations(transform, functional.get_size(sample), key):
            sample = operated(transform, sample, operation, magnitude)
        return sample
    if not name.startswith(("Random", "ColorJitter", "GaussianBlur")):
        return transform(sample)
    own, shape = key.of_next_step(), [None, *functional.get_size(sample)]
    if name == "GaussianBlur":
        (low, high), share = transform.sigma, (own.below(0, 1_024) + 0.5) / 1_024
        return functional.gaussian_blur(sample, transform.kernel_size, low + (high - low) * share)
    if hasattr(transform, "p") and name != "RandomErasing":
        (certain := copy.copy(transform)).p = 1
        return certain(sample) if own.passes(transform.p) else sample
    if name == "RandomCrop":
        return _cropped(copy.copy(transform), sample, own, functional.get_size)
    if name == "RandomErasing":
        return _erased(transform, sample, own, functional.erase)
    if name == "RandomResizedCrop":
        top, left, height, width = box(transform, shape[1:], own, originals)
        options = transform.size, transform.interpolation, transform.antialias
        return functional.resized_crop(sample, top, left, height, width, *options)
    if name == "ColorJitter":
        for change in list(itertools.permutations(range(4)))[own.below(0, 24)]:
            which = ("brightness", "contrast", "saturation", "hue")[change]
            if (bounds := getattr(transform, which)) is not None:
                adjust = getattr(functional, f"adjust_{which}")
                sample = adjust(sample, own.between(1 + change, *bounds))
        return sample
    options = {name: getattr(transform, name) for name in ("interpolation", "fill", "center")}
    if isinstance(fill := options["fill"], dict):
        options["fill"] = fill[type(sample)]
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


def box(step, size, key, is_original):
    """`RandomResizedCrop`'s top, left, height and width."""
    (height, width), found = size, None
    if not is_original:
        sizes, chance = boxes(height * width, step.scale, step.ratio, 1, (width, height))
        found = sizes[key.below(0, len(sizes))].tolist()[::-1] if key.passes(chance) else None
    for k in range(10 * is_original):
        shares = [(each + 0.5) / 256 for each in divmod(key.below(3 + k, 2**16), 256)]
        area = height * width * (step.scale[0] + (step.scale[1] - step.scale[0]) * shares[0])
        ratio = step.ratio[0] * (step.ratio[1] / step.ratio[0]) ** shares[1]
        tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        found = found or (0 < tall <= height and 0 < wide <= width and (tall, wide))
    if found:
        return key.below(1, height - found[0] + 1), key.below(2, width - found[1] + 1), *found
    tall, wide = (
        min(height, round(width / min(step.ratio))),
        min(width, round(height * max(step.ratio))),
    )
    return (height - tall) // 2, (width - wide) // 2, tall, wide


def operations(policy, size, key):
    """Yield the name and the magnitude of each that a policy applies."""
    from torchvision.transforms import v2

    name, bins = type(policy).__name__, getattr(policy, "num_magnitude_bins", 10)
    space, own = getattr(v2, name)._AUGMENTATION_SPACE, key.of_next_step()

    def signed(operation, number, negative):
        magnitudes, has_sign = space[operation][0](bins, *size), space[operation][1]
        magnitude = 0.0 if magnitudes is None else float(magnitudes[number])
        return operation, -magnitude if has_sign and negative else magnitude

    if name == "TrivialAugmentWide":
        yield signed(list(space)[own.below(0, len(space))], *divmod(own.below(1, 2 * bins), 2))
    elif name == "RandAugment":
        for each in [own, *(key.of_next_step() for _ in range(policy.num_ops - 1))][
            : policy.num_ops
        ]:
            yield signed(list(space)[each.below(0, len(space))], policy.magnitude, each.below(1, 2))
    else:
        chosen = v2.AutoAugment(policy.policy)._policies[own.below(0, 25)]
        for k, (operation, chance, number) in enumerate(chosen):
            if own.word(2 + 2 * k) >> 1 < round(chance * 2**31):
                yield signed(operation, number, own.below(1 + 2 * k, 2))


def operated(policy, sample, operation, magnitude):
    """By v2's own code."""
    from torchvision.transforms import v2

    own = v2.RandAugment(interpolation=policy.interpolation, fill=policy.fill)
    arguments = sample, operation, magnitude, own.interpolation, own._fill
    return own._apply_image_or_video_transform(*arguments)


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
