"""GraphSAGE on Cora, with neighbours that are sampled on the device.

    python -m examples.graphsage

Only the import of `NeighborLoader` differs from a script for PyG. Pass it `device="auto"` too, and
the batches are made on the GPU. Where Cora is absent, a generated graph stands in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

from examples import data
from fastbatch.pyg import NeighborLoader

EPOCHS = 15


def accuracy(graph: Any, seed: int, loader_class: Callable[..., Any]) -> float:
    """Train with a loader of this class, and return the share of test nodes that are right."""
    torch.manual_seed(seed)
    train = loader_class(graph, [10, 5], graph.train_mask, batch_size=32, shuffle=True)
    test = loader_class(graph, [-1, -1], graph.test_mask, batch_size=512)
    model = GraphSAGE(graph.num_features, 64, 2, int(graph.y.max()) + 1, dropout=0.5)
    model.to(getattr(train, "device", "cpu"))
    optimizer = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-4)
    for _ in range(EPOCHS):
        for batch in train:
            optimizer.zero_grad()
            logits = model(batch.x, batch.edge_index)[: batch.batch_size]  # the seeds come first
            F.cross_entropy(logits, batch.y[: batch.batch_size]).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        right = [(model(b.x, b.edge_index).argmax(1) == b.y)[: b.batch_size] for b in test]
    return torch.cat(right).float().mean().item()


def main() -> None:
    name = "Cora" if data.has_real("Cora") else "a generated graph"
    graph = data.real("Cora")[0] if name == "Cora" else data.skewed_graph(2_000, features=8)
    result = accuracy(graph, 0, functools.partial(NeighborLoader, device="auto"))
    print(f"Test accuracy on {name}: {result:.1%}")


if __name__ == "__main__":
    main()
