"""A small graph network, a small MLP, and one loop that trains either."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import GINConv, global_add_pool


def mlp(inputs: int, outputs: int, hidden: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class GIN(nn.Module):
    def __init__(
        self,
        features: int,
        classes: int,
        hidden: int = 32,
        layers: int = 2,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        sizes = [features, *[hidden] * (layers - 1)]
        self.convs = nn.ModuleList(GINConv(mlp(size, hidden)) for size in sizes)
        norm = nn.BatchNorm1d if batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(hidden) for _ in sizes)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(hidden, classes))

    def forward(self, batch: Any) -> Tensor:
        x = batch.x
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, batch.edge_index)).relu()
        return self.head(global_add_pool(x, batch.batch, size=batch.num_graphs))


def train_steps(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]
) -> Iterator[Tensor]:
    """Train on graph batches or `[x, y]` pairs, and yield each one's loss."""
    device = next(model.parameters()).device
    for batch in batches:
        if isinstance(batch, list):
            inputs, labels = (tensor.to(device) for tensor in batch)
        else:
            inputs = batch.to(device)
            labels = batch.y
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Any]
) -> float:
    """Return the mean loss."""
    return float(torch.stack(list(train_steps(model, optimizer, batches))).mean())
