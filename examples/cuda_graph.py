"""An ordinary training step, run as one CUDA graph. With no GPU it is the plain loop.

python -m examples.cuda_graph
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import fastbatch
from examples.data import random_graphs
from examples.models import GIN

loader = fastbatch.Loader(random_graphs(2_000), 128, shuffle=True, device="auto")
model = GIN(features=16, classes=2, batch_norm=True).to(loader.store.device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def step(batch: Any) -> Tensor:
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
    loss.backward()
    optimizer.step()
    return loss.detach()


steps = fastbatch.capture(step, loader)
for epoch in range(5):
    losses = list(steps)
    scheduler.step()
    print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.2f}")
print("The step was captured." if steps.captured else f"The step ran eagerly. {steps.reason}")
