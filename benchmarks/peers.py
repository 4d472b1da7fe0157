"""What an expert would use in our place. Each gives new, independent batches."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch_geometric.loader
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from fastbatch.integrations.graphs.pyg_internals import flat_data


class ByHand:
    """Vectorized torch on flat tensors on the device. It gives bare tensors, and no strings."""

    def __init__(self, dataset: Any, device: torch.device) -> None:
        self.size, self.device = len(dataset), device
        self.rows = [tensor.to(device) for tensor in getattr(dataset, "tensors", ())]
        if self.rows:
            return
        flat = {key: flat_data(dataset)[key] for key in dataset.slices}
        self.fields = {k: v.contiguous().to(device) for k, v in flat.items() if torch.is_tensor(v)}
        sizes = [] if "x" in flat else [0] + [graph.num_nodes for graph in dataset]
        nodes = torch.tensor(sizes).cumsum(0) if sizes else dataset.slices["x"]
        self.nodes, self.edges = nodes.to(device), dataset.slices["edge_index"].to(device)
        # Kept on the host, so that a batch's sizes are known without waiting for a GPU.
        self.counts = torch.stack([nodes.diff(), dataset.slices["edge_index"].diff()], 1)

    def collate(self, indices: Tensor, totals: Sequence[int | None] | None = None) -> Any:
        """Graphs take host indices, or else their `totals` of nodes and edges."""
        if self.rows:
            return [tensor.index_select(0, indices) for tensor in self.rows]
        if self.device.type == "cpu":
            totals = None, None
        elif totals is None:
            totals = self.counts.index_select(0, indices).sum(0).tolist()
            indices = indices.pin_memory().to(self.device, non_blocking=True)
        nodes, batch, ptr = self._spans(self.nodes, indices, totals[0])
        edges, owner, _ = self._spans(self.edges, indices, totals[1])
        out = {"batch": batch, "ptr": ptr}
        for key, value in self.fields.items():
            if key == "edge_index":
                out[key] = value.gather(1, edges.expand(2, -1)).add_(ptr.index_select(0, owner))
            else:
                out[key] = value.index_select(0, {"edge_attr": edges, "y": indices}.get(key, nodes))
        return out

    def knowing(self, batches: Sequence[Tensor]) -> Callable[[Tensor], Any]:
        """`collate` for these very device indices, whose totals are worked out now."""
        totals = {id(each): self.counts[each.cpu()].sum(0).tolist() for each in batches}
        return lambda indices: self.collate(indices, totals[id(indices)])

    def _spans(
        self, offsets: Tensor, indices: Tensor, total: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        starts = offsets.index_select(0, indices)
        counts = offsets.index_select(0, indices + 1) - starts
        ptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        owner = torch.repeat_interleave(counts, output_size=total)
        moves = (starts - ptr[:-1]).index_select(0, owner)
        return moves.add_(torch.arange(len(owner), device=self.device)), owner, ptr

    def epoch(self, batch_size: int) -> Iterator[Any]:
        if self.rows or self.device.type == "cpu":
            return map(
                self.collate, torch.randperm(self.size, device=self.device).split(batch_size)
            )
        order = torch.randperm(self.size, pin_memory=True)
        totals = (part.sum(0).tolist() for part in self.counts[order].split(batch_size))
        return map(self.collate, order.to(self.device, non_blocking=True).split(batch_size), totals)


def stock_loader(dataset: Any, batch_size: int, workers: int = 0, pin: bool = False) -> Any:
    kind = DataLoader if isinstance(dataset, TensorDataset) else torch_geometric.loader.DataLoader
    return kind(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pin,
    )


def _optional(module: str) -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Warp prints a banner
            return importlib.import_module(module)
    except ImportError:
        return None


def tensordict(tensors: Sequence[Tensor]) -> Callable[[Tensor], Any] | None:
    """A function from indices to a batch, or None if the package is absent."""
    if (module := _optional("tensordict")) is None:
        return None
    return module.TensorDict(
        dict(zip(map(str, range(len(tensors))), tensors, strict=True)), len(tensors[0])
    ).__getitem__


def nvalchemi(molecules: Sequence[Any], device: torch.device) -> Callable[[Tensor], Any] | None:
    """The same for `Data` with `z`, `pos`, `edge_index` and `y`."""
    if (module := _optional("nvalchemi.data")) is None:
        return None
    atoms = [
        module.AtomicData(
            atomic_numbers=m.z, positions=m.pos, neighbor_list=m.edge_index.T, energy=m.y
        )
        for m in molecules
    ]
    return module.Batch.from_data_list(atoms, device=device).index_select
