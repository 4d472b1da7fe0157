"""Transforms that fastbatch does not know, against the stock loader with as many workers."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric import loader as pyg

import fastbatch
from benchmarks.batches import tensors_of
from benchmarks.measure import drain, print_table, race
from examples.data import InMemory, random_graphs


def _noisy(image: Tensor) -> Tensor:
    return image / 255 + 0.1 * torch.randn(image.shape)


def _turned(image: Any) -> Tensor:
    turned = image.rotate(random.uniform(-30, 30))
    return torch.from_numpy(np.array(turned)).permute(2, 0, 1) / 255


def _masked(graph: Any) -> Any:
    graph.x = graph.x * (torch.rand(len(graph.x), 1) < 0.9)
    return graph


def _cases(count: int) -> Iterator[tuple[str, Any, Callable[..., Any], int]]:
    if importlib.util.find_spec("torchvision") is not None:
        kit = importlib.import_module("benchmarks.recipes")
        v2, images = kit.v2, kit.small(count)
        cheap = kit.normalized(v2.Lambda(torch.bitwise_not), v2.RandomHorizontalFlip())
        yield "A cheap `Lambda`, flip and normalize", kit.Samples(images, cheap), DataLoader, 0
        for workers in 0, 2:
            yield "Noise on tensors", kit.Samples(images, _noisy), DataLoader, workers
        cifar = importlib.import_module("benchmarks.images").Cifar(images, _turned)
        for workers in 0, 2:
            yield "Pillow's rotation on `CIFAR10`", cifar, DataLoader, workers
    graphs = InMemory(random_graphs(count, features=37), _masked)
    for workers in 0, 2:
        yield "Masking the nodes of graphs", graphs, pyg.DataLoader, workers


def _rows(count: int, device: torch.device, rounds: int) -> Iterator[list[object]]:
    for name, dataset, stock, workers in _cases(count):
        options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*in Python")
            ours = fastbatch.Loader(dataset, 128, True, device=device, **options)
        contenders = {
            "stock": functools.partial(_copied, stock(dataset, 128, True, **options), device),
            "ours": functools.partial(_copied, ours, device),
        }
        theirs, own = race(contenders, device, rounds).values()
        yield [name, workers, theirs, own, f"{theirs.over(own).median:.2f}x"]


def _copied(loader: Any, device: torch.device) -> None:
    drain(tensor.to(device) for batch in loader for tensor in tensors_of(batch))


def run(device: torch.device, rounds: int, quick: bool) -> None:
    count = 256 if quick else 2_560
    print_table(
        f"An epoch of {count:,} samples with a step of one's own, in ms",
        ["Transform", "Workers", "Stock", "fastbatch", "Gain"],
        _rows(count, device, rounds),
    )
