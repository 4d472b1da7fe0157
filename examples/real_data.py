"""Trains a GIN on NCI1 and an MLP on letter, and shows that fastbatch changes no weight.

FASTBATCH_DATA=path/to/data python -m examples.real_data
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch_geometric.data import Batch

import fastbatch
from examples.data import real
from examples.models import GIN, mlp, train_epoch

JOBS: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[list[Any]], Any], int]] = {
    "NCI1": (lambda: GIN(37, 2), Batch.from_data_list, 128),
    "letter": (lambda: mlp(16, 26), default_collate, 256),
}


def same_weights(name: str, epochs: int = 3) -> bool:
    """Train on the CPU, where training is repeatable, once with each collation."""
    dataset = real(name)
    make_model, stock_collate, batch_size = JOBS[name]
    store = fastbatch.use(dataset)

    def train(collate: Callable[[Tensor], Any], label: str) -> list[Tensor]:
        torch.manual_seed(0)
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        sampler = fastbatch.Sampler(store, batch_size, shuffle=True)
        losses = [train_epoch(model, optimizer, map(collate, sampler)) for _ in range(epochs)]
        print(f"{name}, {label}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
        return list(model.parameters())

    ours = train(fastbatch.collate, "fastbatch")
    stock = train(lambda indices: stock_collate([dataset[i] for i in indices.tolist()]), "stock")
    return all(map(torch.equal, ours, stock))


if __name__ == "__main__":
    differing = [name for name in JOBS if not same_weights(name)]
    if differing:
        sys.exit(f"The weights differ on {differing}.")
    print("The weights are identical.")
