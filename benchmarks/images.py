"""Augmented epochs of images, and packing them. It needs torchvision; kornia is optional."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.transforms import v2

import fastbatch
from benchmarks.measure import drain, peak_extra_bytes, print_table, race, version_of

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)
BATCH = 128


class Cifar(datasets.CIFAR10):
    """Generated pixels, which are laid out and read as torchvision's are."""

    def __init__(self, images: Tensor, transform: Any) -> None:
        datasets.VisionDataset.__init__(self, transform=transform)
        self.data = images.numpy().transpose(0, 2, 3, 1)
        self.targets = (torch.arange(len(images)) % 10).tolist()


class _Tensors(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """v2 is fastest on uint8 tensors."""

    def __init__(self, images: Tensor, transform: Any) -> None:
        self.images, self.transform = images, transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        return self.transform(self.images[i]), i % 10


def normalized(*steps: Any) -> Any:
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


def _stock(dataset: Any, device: torch.device) -> Callable[[], None]:
    loader = DataLoader(dataset, BATCH, True)
    return lambda: drain([tensor.to(device) for tensor in batch] for batch in loader)


def _ours(images: Tensor, device: torch.device, **options: Any) -> Callable[[], None]:
    data = images, torch.arange(len(images)) % 10
    return functools.partial(drain, fastbatch.Loader(data, BATCH, True, device=device, **options))


def _batched(images: Tensor, make: Callable[[Tensor], Tensor]) -> Callable[[], None]:
    labels = torch.arange(len(images), device=images.device) % 10

    def epoch() -> None:
        for indices in torch.randperm(len(images), device=images.device).split(BATCH):
            make(indices), labels[indices]

    return epoch


def vectorized(images: Tensor) -> Callable[[Tensor], Tensor]:
    """The images are padded beforehand. One indexing gathers and crops, and all stays uint8."""
    windows = functional.pad(images, [4] * 4).unfold(2, 32, 1).unfold(3, 32, 1)
    mean, std = (255 * torch.tensor(v, device=images.device).view(3, 1, 1) for v in (MEAN, STD))

    def make(indices: Tensor) -> Tensor:
        top, left = torch.randint(9, (2, len(indices)), device=images.device)
        batch = windows[indices, :, top, left]
        flipped = torch.rand(len(indices), 1, 1, 1, device=images.device) < 0.5
        return torch.where(flipped, batch.flip(3), batch).float().sub_(mean).div_(std)

    return make


def _kornia(images: Tensor) -> Callable[[Tensor], Tensor]:
    kit = importlib.import_module("kornia.augmentation")
    steps = kit.RandomCrop((32, 32), 4), kit.RandomHorizontalFlip(), kit.Normalize(MEAN, STD)
    transform = torch.nn.Sequential(*steps)
    return lambda indices: transform(images[indices].float().div_(255))


def _crop_and_flip(images: Tensor, device: torch.device, rounds: int) -> None:
    transform = normalized(v2.RandomCrop(32, 4), v2.RandomHorizontalFlip())
    there = images.to(device)
    contenders = {
        "fastbatch": _ours(images, device, transform=transform),
        "fastbatch, channels last": _ours(
            images, device, transform=transform, memory_format=torch.channels_last
        ),
        "Hand-vectorized torch": _batched(there, vectorized(there)),
        "torchvision v2, on each sample": _stock(_Tensors(images, transform), device),
    }
    if version_of("kornia") != "absent":
        contenders["kornia"] = _batched(there, _kornia(there))
    times = race(contenders, device, rounds)
    print_table(
        f"An epoch of {len(images):,} images of 32x32 with crop, flip and normalize, in ms",
        ["Loader", "Time", "Over fastbatch"],
        [[name, own, f"{own.over(times['fastbatch']).median:.1f}x"] for name, own in times.items()],
    )


def _others(images: Tensor, device: torch.device, rounds: int) -> Iterator[list[object]]:
    steps = v2.RandomErasing(), v2.RandomResizedCrop(32), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
    for step in (*steps, v2.RandomGrayscale(), v2.RandomAffine(15, (0.1, 0.1))):
        contenders = {
            "v2": _stock(_Tensors(images, normalized(step)), device),
            "ours": _ours(images, device, transform=normalized(step)),
        }
        theirs, own = race(contenders, device, rounds).values()
        yield [f"`{type(step).__name__}`", theirs, own, f"{theirs.over(own).median:.0f}x"]


def _packing(images: Tensor, device: torch.device, rounds: int) -> list[object]:
    steps = transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    dataset = Cifar(images, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    pack = functools.partial(fastbatch.pack, dataset, device=device)
    stock, own = race({"stock": _stock(dataset, device), "pack": pack}, device, rounds).values()
    sizes = pack().nbytes, peak_extra_bytes(pack)
    shares = ["" if size is None else f"{size / images.nbytes:.3f}" for size in sizes]
    return [stock, own, f"1/{stock.over(own).median:,.0f}", *shares]


def _halves(images: Tensor, device: torch.device, rounds: int) -> list[object]:
    mean, std = (255 * torch.tensor(v).view(3, 1, 1) for v in (MEAN, STD))
    contenders = {
        str(dtype): functools.partial(
            drain,
            fastbatch.Loader(
                fastbatch.Convert(images, dtype, mean, std), BATCH, True, device=device
            ),
        )
        for dtype in (torch.float32, torch.float16)
    }
    single, half = race(contenders, device, rounds).values()
    return [single, half, f"{half.over(single).median:.2f}"]


def run(device: torch.device, rounds: int, quick: bool) -> None:
    images = torch.randint(256, (512 if quick else 50_000, 3, 32, 32), dtype=torch.uint8)
    few = images[:5_000]
    _crop_and_flip(images, device, rounds)
    print_table(
        f"An epoch of {len(few):,} images with one other transform and normalize, in ms",
        ["Transform", "torchvision v2", "fastbatch", "Gain"],
        _others(few, device, min(rounds, 5)),
    )
    print_table(
        "Packing a `CIFAR10` dataset with its transform: ms, and bytes over those of its pixels",
        ["Stock epoch", "Packing", "Share", "Store", "Peak extra memory"],
        [_packing(images, device, min(rounds, 3))],
    )
    print_table(
        "An epoch of `Convert` on those images, in ms",
        ["To float32", "To float16", "Ratio"],
        [_halves(images, device, rounds)],
    )
