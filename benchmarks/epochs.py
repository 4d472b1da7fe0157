"""A shuffled epoch: fastbatch, the stock loader, and what an expert would write by hand."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.loader
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import fastbatch
from benchmarks.measure import drain, print_table, race

TARGETS = {"MUTAG": 50, "PROTEINS": 50, "IMDB-BINARY": 50, "NCI1": 40, "letter": 50}


class ByHand:
    """Vectorized torch on flat tensors on the device. It gives bare tensors, and no strings."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        self.size, self.device = len(dataset), device
        self.rows = [tensor.to(device) for tensor in getattr(dataset, "tensors", ())]
        if self.rows:
            return
        flat = {key: dataset._data[key] for key in dataset.slices}
        self.fields = {k: v.contiguous().to(device) for k, v in flat.items() if torch.is_tensor(v)}
        self.nodes = torch.tensor([0] + [g.num_nodes for g in dataset]).cumsum(0).to(device)
        self.edges = dataset.slices["edge_index"].to(device)

    def collate(self, indices: Tensor) -> Any:
        if self.rows:
            return [tensor.index_select(0, indices) for tensor in self.rows]
        nodes, batch, ptr = self._spans(self.nodes, indices)
        edges, owner, _ = self._spans(self.edges, indices)
        out = {"batch": batch, "ptr": ptr}
        for key, value in self.fields.items():
            if key == "edge_index":
                out[key] = value.gather(1, edges.expand(2, -1)).add_(ptr.index_select(0, owner))
            else:
                out[key] = value.index_select(
                    0, {"x": nodes, "edge_attr": edges, "y": indices}[key]
                )
        return out

    def _spans(self, offsets: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        starts = offsets.index_select(0, indices)
        counts = offsets.index_select(0, indices + 1) - starts
        ptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        owner = torch.repeat_interleave(counts)
        moves = (starts - ptr[:-1]).index_select(0, owner)
        return moves.add_(torch.arange(len(owner), device=self.device)), owner, ptr

    def epoch(self, batch_size: int) -> Iterator[Any]:
        return map(self.collate, torch.randperm(self.size, device=self.device).split(batch_size))


def stock_loader(dataset: Any, batch_size: int) -> Any:
    kind = DataLoader if isinstance(dataset, TensorDataset) else torch_geometric.loader.DataLoader
    return kind(dataset, batch_size=batch_size, shuffle=True)


def _moved(batch: Any, device: torch.device) -> Any:
    return [t.to(device) for t in batch] if isinstance(batch, list) else batch.to(device)


def _check(dataset: Any, stock: Any, ours: fastbatch.Loader, by_hand: ByHand) -> None:
    indices = next(iter(ours.sampler)).to(by_hand.device)
    expected = _moved(stock.collate_fn([dataset[i] for i in indices.tolist()]), by_hand.device)
    tensors = by_hand.collate(indices)
    for batch in (ours.store.collate(indices), tensors):
        for key in tensors if isinstance(tensors, dict) else range(len(tensors)):
            torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0, equal_nan=True)


def _row(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    batch_size = 256 if isinstance(dataset, TensorDataset) else 128
    stock, by_hand = stock_loader(dataset, batch_size), ByHand(dataset, device)
    ours = fastbatch.Loader(dataset, batch_size, shuffle=True, device=device)
    _check(dataset, stock, ours, by_hand)
    moves = device.type != "cpu"
    contenders = {
        "stock": lambda: drain((_moved(b, device) for b in stock) if moves else stock),
        "by hand": lambda: drain(by_hand.epoch(batch_size)),
        "Loader": lambda: drain(ours),
        "collate": lambda: drain(map(fastbatch.collate, ours.sampler)),
    }
    fastbatch.use(ours.store)
    times = race(contenders, device, rounds)
    fastbatch.use(None)
    gains = [times[other].median / times["Loader"].median for other in ("stock", "by hand")]
    target = TARGETS.get(name) if device.type == "cpu" else None
    verdict = "" if target is None else f"{target}x {'met' if gains[0] >= target else 'MISSED'}"
    return [name, batch_size, *times.values(), f"{gains[0]:.0f}x", f"{gains[1]:.1f}x", verdict]


def run(datasets: dict[str, Any], device: torch.device, rounds: int) -> None:
    header = ["Dataset", "Batch", "Stock", "By hand", "`Loader`", "`Sampler`, `collate`"]
    rows = (_row(name, dataset, device, rounds) for name, dataset in datasets.items())
    print_table("A shuffled epoch, in ms", [*header, "On stock", "On by hand", "Target"], rows)
