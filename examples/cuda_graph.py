"""Shuffle, collate, forward, backward and optimizer in one CUDA graph. On the CPU it runs eagerly.

python -m examples.cuda_graph
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastbatch
from examples.data import random_graphs
from examples.models import GIN

WARM_UP = 3  # real steps, before the capture


def new_model(device: torch.device) -> tuple[GIN, torch.optim.Optimizer]:
    model = GIN(features=16, classes=2).to(device).eval()  # no dropout, so that runs compare
    return model, torch.optim.Adam(model.parameters(), 0.01, capturable=device.type == "cuda")


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Warm up on a side stream, as torch asks, and capture. The capture itself runs nothing."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def train(graphs: list[Any], batch_size: int, epochs: int) -> list[float]:
    """Return the loss of each step."""
    # With no budget, the batch has room for any `batch_size` graphs.
    loader = fastbatch.Loader(graphs, batch_size, pad=True, device="auto", seed=0)
    store, batch, n = loader.store, next(iter(loader)), len(graphs)
    torch.manual_seed(0)
    model, optimizer = new_model(store.device)
    each = n // batch_size  # steps in an epoch; the few samples left over change with the shuffle
    number = torch.zeros((), dtype=torch.int64, device=store.device)
    losses = torch.zeros(epochs * each, device=store.device)

    def step() -> None:
        epoch, start = number // each, number % each * batch_size
        indices = fastbatch.permutation(
            n, seed=0, epoch=epoch, start=start, count=batch_size, device=store.device
        )
        store.collate(indices, out=batch)
        optimizer.zero_grad()
        loss = masked_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        losses.index_copy_(0, number[None], loss.detach()[None])
        number.add_(1)

    replay, done = (captured(step), WARM_UP) if store.backend == "triton" else (step, 0)
    for _ in range(len(losses) - done):
        replay()
    store.check()  # a replay cannot raise, so ask whether a kernel has flagged anything
    return losses.tolist()


def masked_loss(logits: Tensor, batch: Any) -> Tensor:
    """Weighted by the mask: indexing by it would give a shape that the host must wait for."""
    each = torch.nn.functional.cross_entropy(logits, batch.y, reduction="none")
    return (each * batch.graph_mask).sum() / batch.graph_mask.sum().clamp(min=1)


if __name__ == "__main__":
    history = train(random_graphs(2_000), batch_size=128, epochs=5)
    how = "replayed" if torch.cuda.is_available() else "eager"
    print(f"{len(history)} {how} steps: loss {history[0]:.2f} -> {history[-1]:.2f}")
