"""Samples that refer to other samples: each anchor graph with 10 random neighbours.

    python -m examples.neighbours

A dataset that drew the neighbours in `__getitem__` could not be packed. Draw their indices anew in
each epoch instead, and make subsets of the store the columns: no graph is copied for that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fastbatch
from examples.data import random_graphs
from examples.models import GIN

NEIGHBOURS = 10


def nearest(graphs: list[Any], count: int = 50) -> Tensor:
    """For each graph, the `count` others whose mean feature is closest: `[N, count]`."""
    means = torch.stack([graph.x.mean(0) for graph in graphs])
    return torch.cdist(means, means).topk(count + 1, largest=False).indices[:, 1:]


def epoch_of(store: fastbatch.Store, candidates: Tensor, batch_size: int) -> fastbatch.Loader:
    """A batch is `B` anchors, and a list of `NEIGHBOURS` batches with one neighbour of each."""
    picks = candidates.gather(1, torch.randint(candidates.shape[1], (len(store), NEIGHBOURS)))
    neighbours = tuple(store.subset(column) for column in picks.T)
    return fastbatch.Loader((store, neighbours), batch_size, shuffle=True)


def main() -> None:
    torch.manual_seed(0)
    graphs = random_graphs(1_000, nodes=10, features=4)
    store, candidates = fastbatch.pack(graphs, device="auto"), nearest(graphs)
    model = GIN(4, 8).to(store.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(5):
        losses = []
        for anchors, neighbours in epoch_of(store, candidates, 64):
            # Each anchor should be closer to its own neighbours than to the other anchors'.
            centres = torch.stack([model(each) for each in neighbours]).mean(0)
            own = torch.arange(anchors.num_graphs, device=store.device)
            loss = torch.nn.functional.cross_entropy(-torch.cdist(model(anchors), centres), own)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.3f}")


if __name__ == "__main__":
    main()
