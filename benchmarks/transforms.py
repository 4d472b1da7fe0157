"""Augmented epochs against PyG's loader and, where torchvision is installed, against its own."""

from __future__ import annotations

import importlib
import importlib.util

import torch
import torch_geometric.transforms as T
from torch_geometric.loader import DataLoader

import fastbatch
from benchmarks.measure import drain, print_table, race
from examples.data import InMemory, random_clouds, random_meshes


def _graphs(device: torch.device, rounds: int, count: int) -> None:
    jitter = T.Compose([T.RandomRotate(180, 1), T.RandomJitter(0.01)])
    cases = {
        "Rotate, jitter; 1,024 points": (random_clouds(count), jitter),
        "Rotate, jitter; 128 points": (random_clouds(count, 128), jitter),
        "`FixedPoints(1024)` of 2,048": (random_clouds(count, 2_048), T.FixedPoints(1_024)),
        "`SamplePoints(1024)`; 2,048 faces": (random_meshes(count, 2_048), T.SamplePoints(1_024)),
    }

    def row(name: str) -> list[object]:
        dataset = InMemory(*cases[name])
        stock = DataLoader(dataset, 32, True)
        ours = fastbatch.Loader(dataset, 32, True, device=device)
        contenders = {
            "PyG": lambda: drain(batch.to(device) for batch in stock),
            "fastbatch": lambda: drain(ours),
        }
        theirs, own = race(contenders, device, rounds).values()
        return [name, theirs, own, f"{theirs.over(own).median:.0f}x"]

    title = f"An augmented epoch of {count:,} point clouds in batches of 32, in ms"
    print_table(title, ["Case", "PyG", "fastbatch", "Gain"], map(row, cases))


def run(device: torch.device, rounds: int, quick: bool) -> None:
    _graphs(device, rounds, 128 if quick else 2_048)
    if importlib.util.find_spec("torchvision") is None:
        print("\ntorchvision is not installed, so no images are timed: make bench-images")
    else:
        importlib.import_module("benchmarks.images").run(device, rounds, quick)


def recipes(device: torch.device, rounds: int, quick: bool) -> None:
    if importlib.util.find_spec("torchvision") is None:
        print_table("Recipes for images", ["Not timed"], [["torchvision is not installed"]])
    else:
        importlib.import_module("benchmarks.recipes").run(device, rounds, quick)
