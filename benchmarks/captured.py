"""A training epoch with `fastbatch.capture`, against the eager loop and the stock loader."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fastbatch
from benchmarks.epochs import PINNED, best_stock, moved
from benchmarks.measure import drain, print_table, race
from examples.models import GIN, mlp

WARM_UP = 2  # epochs, in which the graphs are captured


def step_of(model: nn.Module, **options: Any) -> Callable[[Any], Tensor]:
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), **options)

    def step(batch: Any) -> Tensor:
        inputs, labels = batch if isinstance(batch, list) else (batch, batch.y)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def row(
    name: str, model: nn.Module, dataset: Any, size: int, device: torch.device, rounds: int
) -> list[object]:
    """The eager loops have torch's fused Adam, which is their fastest."""
    model, store = model.to(device), fastbatch.pack(dataset, device=device)
    loader = functools.partial(fastbatch.Loader, store, size, shuffle=True, seed=0)
    steps, ours = fastbatch.capture(step_of(model), loader()), loader()
    _, stock = best_stock(dataset, size, device)
    eager, beside_stock = step_of(model, fused=True), step_of(model, fused=True)
    losses = []
    for epoch in steps, map(eager, ours):
        torch.manual_seed(0)
        losses.append(torch.stack(list(epoch))[:8])  # later ones drift apart, by rounding
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)
    for _ in range(WARM_UP - 1):
        drain(steps)
    if not steps.captured:
        raise RuntimeError(f"{name} was not captured. {steps.reason}")
    contenders = {
        "stock": lambda: drain(beside_stock(moved(batch, device)) for batch in stock),
        "eager": lambda: drain(map(eager, ours)),
        "captured": lambda: drain(steps),
    }
    times = race(contenders, device, rounds)
    gains = (f"{times[key].over(times['captured']).median:.2f}x" for key in ("stock", "eager"))
    return [name, size, *times.values(), *gains]


def run(graphs: Any, rows: TensorDataset, device: torch.device, rounds: int) -> None:
    gin = functools.partial(GIN, graphs.num_features, 2, batch_norm=True)
    cases = [(f"GIN of {n} layers, with BatchNorm", gin(layers=n), graphs, 128) for n in (2, 5)]
    times = [PINNED, "fastbatch, eager", "fastbatch.capture"]
    print_table(
        "A captured training epoch, in ms",
        ["Model", "Batch", *times, "Gain on stock", "Gain on eager"],
        (row(*each, device, rounds) for each in [*cases, ("MLP", mlp(16, 26, 128), rows, 256)]),
    )
