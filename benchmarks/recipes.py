"""Today's recipes for images, against the stock loader with torchvision's v2, and kornia."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import fastbatch
from benchmarks.batches import tensors_of
from benchmarks.images import BATCH, MEAN, STD, normalized
from benchmarks.measure import drain, print_table, race, version_of


class Recipe(NamedTuple):
    name: str
    transform: Any
    kornia: Callable[[Any], Sequence[Any]] | None  # its steps, from `kornia.augmentation`
    samples: Callable[[int], Any]
    views: int = 1
    share: float = 1  # of the usual number of samples


class Samples(torch.utils.data.Dataset[Any]):
    """v2 is fastest on uint8 tensors."""

    def __init__(self, samples: Any, transform: Any) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, i: int) -> Any:
        sample = self.samples[i]
        return (
            self.transform(*sample) if type(sample) is tuple else (self.transform(sample), i % 10)
        )


def small(count: int) -> Tensor:
    return torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)


def originals(count: int) -> list[Tensor]:
    """About the size of ImageNet's: 500 pixels one way, and 300 to 500 the other."""
    sizes = ((500, 300 + 37 * i % 201)[:: -1 if i % 4 else 1] for i in range(count))
    return [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]


def with_masks(count: int) -> list[tuple[Tensor, Tensor]]:
    return [(tv_tensors.Image(image), tv_tensors.Mask(image[0] // 32)) for image in small(count)]


def _crop(kit: Any) -> list[Any]:
    return [kit.RandomCrop((32, 32), 4), kit.RandomHorizontalFlip()]


def _policy(name: str, theirs: Callable[[Any], Any]) -> Recipe:
    ours = normalized(*_crop(v2), getattr(v2, name)())
    return Recipe(f"Crop, flip and `{name}`", ours, lambda K: [*_crop(K), theirs(K.auto)], small)


def _resized(kit: Any, side: int) -> list[Any]:
    return [kit.RandomResizedCrop((side, side)), kit.RandomHorizontalFlip()]


def _simclr() -> Recipe:
    jitter, blur = (0.4, 0.4, 0.4, 0.1), ((3, 3), (0.1, 2.0))
    view = normalized(
        *_resized(v2, 32),
        v2.RandomApply([v2.ColorJitter(*jitter)], 0.8),
        v2.RandomGrayscale(0.2),
        v2.RandomApply([v2.GaussianBlur(*blur)]),
    )

    def theirs(K: Any) -> list[Any]:
        colours = K.ColorJitter(*jitter, p=0.8), K.RandomGrayscale(p=0.2)
        return [*_resized(K, 32), *colours, K.RandomGaussianBlur(*blur)]

    return Recipe("SimCLR's two views, with blur", fastbatch.Views(view, view), theirs, small, 2)


def _from_originals(side: int) -> Recipe:
    name = f"The same to {side} pixels, from originals"
    return Recipe(name, normalized(*_resized(v2, side)), None, originals, share=0.2)


RECIPES = (
    _policy("RandAugment", lambda auto: auto.RandAugment(2, 9)),
    _policy("TrivialAugmentWide", lambda auto: auto.TrivialAugment()),
    _policy("AutoAugment", lambda auto: auto.AutoAugment()),
    _simclr(),
    Recipe(
        "`RandomResizedCrop` and flip",
        normalized(*_resized(v2, 32)),
        lambda K: _resized(K, 32),
        small,
    ),
    _from_originals(224),
    _from_originals(64),
    Recipe("Crop and flip, with masks", normalized(*_crop(v2)), _crop, with_masks),
)


def _kornia(recipe: Recipe, samples: Any, device: torch.device) -> Callable[[], None]:
    assert recipe.kornia is not None
    kit = importlib.import_module("kornia.augmentation")
    steps = *recipe.kornia(kit), kit.Normalize(MEAN, STD)
    rows = (sample if type(sample) is tuple else (sample,) for sample in samples)
    images, *masks = (torch.stack(column).to(device) for column in zip(*rows, strict=True))
    transform = torch.nn.Sequential(*steps)
    if masks:
        transform = kit.AugmentationSequential(*steps, data_keys=["input", "mask"])

    def epoch() -> None:
        for indices in torch.randperm(len(images), device=device).split(BATCH):
            batch = images[indices].float().div_(255), *(m[indices, None].float() for m in masks)
            for _ in range(recipe.views):
                transform(*batch)

    return epoch


def _row(recipe: Recipe, count: int, device: torch.device, rounds: int) -> list[object]:
    dataset = Samples(recipe.samples(int(count * recipe.share)), recipe.transform)
    stock, ours = (
        DataLoader(dataset, BATCH, True),
        fastbatch.Loader(dataset, BATCH, True, device=device),
    )
    kinds = ([(t.shape, t.dtype) for t in tensors_of(next(iter(each)))] for each in (stock, ours))
    assert next(kinds) == next(kinds), recipe.name
    contenders: dict[str, Callable[[], None]] = {
        "stock": lambda: drain(t.to(device) for batch in stock for t in tensors_of(batch)),
        "ours": functools.partial(drain, ours),
    }
    if recipe.kornia is not None and version_of("kornia") != "absent":
        contenders["kornia"] = _kornia(recipe, dataset.samples, device)
    theirs, own, *kornia = race(contenders, device, rounds).values()
    gains = [f"{each.over(own).median:.1f}x" for each in (theirs, *kornia)]
    return [recipe.name, f"{len(dataset):,}", theirs, own, *[*gains, ""][:2]]


def _rows(count: int, device: torch.device, rounds: int) -> Iterator[list[object]]:
    return (_row(recipe, count, device, rounds) for recipe in RECIPES)


def run(device: torch.device, rounds: int, quick: bool) -> None:
    print_table(
        "An epoch of each recipe, normalized, in ms",
        ["Recipe", "Samples", "torchvision v2", "fastbatch", "Gain", "Gain on kornia"],
        _rows(256 if quick else 2_560, device, rounds),
    )
