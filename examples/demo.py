"""Trains two small models on generated data, with the stock loader and with fastbatch.

Run it with `make demo`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_geometric.loader

import fastbatch
from examples.data import random_graphs, random_rows
from examples.models import GIN, mlp, train_epoch

EPOCHS = 3


def timed(
    make_model: Callable[[], torch.nn.Module], loader: Iterable[Any], device: torch.device
) -> str:
    torch.manual_seed(0)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    train_epoch(model, optimizer, loader)  # warms up
    start = time.perf_counter()
    losses = [train_epoch(model, optimizer, loader) for _ in range(EPOCHS)]
    return f"{(time.perf_counter() - start) / EPOCHS:6.3f} s an epoch, last loss {losses[-1]:.3f}"


def main() -> None:
    jobs: list[tuple[str, Any, Any, Callable[[], torch.nn.Module]]] = [
        ("GIN", random_graphs(4_000), torch_geometric.loader.DataLoader, lambda: GIN(16, 2)),
        ("MLP", random_rows(50_000), torch.utils.data.DataLoader, lambda: mlp(16, 4)),
    ]
    for name, dataset, stock_loader, make_model in jobs:
        stock = stock_loader(dataset, batch_size=128, shuffle=True)
        ours = fastbatch.Loader(dataset, batch_size=128, shuffle=True, device="auto")
        device = ours.store.device
        print(f"{name} on {len(dataset):,} samples: device {device}, backend {ours.store.backend}")
        print("  stock loader", timed(make_model, stock, device))
        print("  fastbatch   ", timed(make_model, ours, device))


if __name__ == "__main__":
    main()
