"""Padding's waste, a compiled epoch, and `Ragged` and `Convert` against torch."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import lookup_backend
from torch.nn.utils.rnn import pad_sequence

import fastbatch
from benchmarks.measure import print_table, race
from examples.models import GIN


def masked_loss(logits: torch.Tensor, batch: Any) -> torch.Tensor:
    """Weighted by the mask: indexing by it would give a shape that the host must wait for."""
    each = torch.nn.functional.cross_entropy(logits, batch.y, reduction="none")
    return (each * batch.graph_mask).sum() / batch.graph_mask.sum().clamp(min=1)


def _waste(name: str, dataset: Any) -> list[object]:
    budget = fastbatch.suggest_budget(dataset, 128)
    loader = fastbatch.Loader(dataset, shuffle=True, pad=True, seed=1, **budget)
    batches = [(b.node_mask, b.edge_mask) for _ in range(20) for b in loader]
    shares = [
        [1 - float(mask.float().mean()) for mask in masks] for masks in zip(*batches, strict=True)
    ]
    figures = [
        f"{average(each):.1%}"
        for average in (statistics.median, statistics.mean)
        for each in shares
    ]
    return [name, f"{len(dataset) / len(loader):.1f}", budget["batch_size"] + 1, *figures]


def _compiled(dataset: Any, device: torch.device, rounds: int) -> None:
    store, compilations = fastbatch.pack(dataset, device=device), []
    padded = fastbatch.Loader(store, shuffle=True, pad=True, **fastbatch.suggest_budget(store, 128))

    def counting(graph: Any, inputs: Any) -> Any:
        compilations.append(graph)
        return lookup_backend("inductor")(graph, inputs)

    def epoch(loader: fastbatch.Loader, compiled: bool) -> Callable[[], None]:
        model = GIN(dataset.num_features, 2).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, fullgraph=True, backend=counting) if compiled else model

        def run() -> None:
            for batch in loader:
                logits = forward(batch)
                loss = (
                    masked_loss(logits, batch)
                    if loader is padded
                    else torch.nn.functional.cross_entropy(logits, batch.y)
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        return run

    contenders = {
        "Eager": epoch(fastbatch.Loader(store, 128, True), False),
        "Eager, padded": epoch(padded, False),
        "Compiled, padded": epoch(padded, True),
    }
    times = race(contenders, device, rounds)
    print_table(
        "A GIN's epoch on NCI1, in ms",
        [*times, "Compilations"],
        [[*times.values(), len(compilations)]],
    )


def _against_torch(
    name: str,
    column: Any,
    stock: Callable[[Any], Any],
    size: int,
    device: torch.device,
    rounds: int,
) -> list[object]:
    store = fastbatch.pack(column, device=device)
    batches = list(fastbatch.Sampler(store, size, True, drop_last=True))
    torch.testing.assert_close(store.collate(batches[0]), stock(batches[0]), rtol=0, atol=0)

    def each(collate: Callable[[Any], Any]) -> Callable[[], None]:
        def run() -> None:
            for indices in batches:
                collate(indices)

        return run

    times = race({"torch": each(stock), "ours": each(store.collate)}, device, rounds)
    theirs, ours = (times[key].median / len(batches) * 1e6 for key in ("torch", "ours"))
    return [
        name,
        f"{theirs:,.0f}",
        f"{ours:,.0f}",
        f"{times['torch'].over(times['ours']).median:.1f}x",
    ]


def run(datasets: dict[str, Any], device: torch.device, rounds: int, quick: bool) -> None:
    header = [
        "Dataset",
        "Graphs a batch",
        "Slots",
        "Median: nodes",
        "Median: edges",
        "Epoch: nodes",
        "Epoch: edges",
    ]
    names = [name for name in ("NCI1", "PROTEINS") if name in datasets]
    print_table(
        "Padding under `suggest_budget(store, 128)`, over 20 epochs",
        header,
        [_waste(n, datasets[n]) for n in names],
    )
    if "NCI1" in datasets and not quick:
        _compiled(datasets["NCI1"], device, rounds)
    rows = [
        torch.randint(50_000, (int(n),), device=device) for n in torch.randint(1, 129, (8_192,))
    ]
    images = torch.randint(256, (8_192, 3, 32, 32), dtype=torch.uint8, device=device)
    mean, std = (
        torch.tensor(v, device=device).view(3, 1, 1) for v in ([125.0, 123, 114], [63.0, 62, 67])
    )
    lengths = torch.tensor(list(map(len, rows)), device=device)

    def padded(indices: Any) -> Any:
        return pad_sequence([rows[i] for i in indices.tolist()], batch_first=True), lengths[indices]

    def normalized(indices: Any) -> Any:
        return images.index_select(0, indices).float().sub_(mean).div_(std)

    cases: list[tuple[str, Any, Callable[[Any], Any], int]] = [
        ("`Ragged`, 256 of up to 128 tokens; `pad_sequence`", fastbatch.Ragged(rows), padded, 256),
        (
            "`Convert`, 512 images of 3x32x32; index, cast, normalize in place",
            fastbatch.Convert(images, torch.float32, mean, std),
            normalized,
            512,
        ),
    ]
    print_table(
        "A batch against torch, in us",
        ["Case", "torch", "fastbatch", "Gain"],
        [_against_torch(*case, device, rounds) for case in cases],
    )
