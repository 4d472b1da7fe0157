"""A batch for each path through the collate kernel. ptxsim counts them, and a GPU times them."""

from __future__ import annotations

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch_geometric.transforms as T
from torch import Tensor
from torch_geometric.data import Data

import fastbatch
from examples import data


class Case(NamedTuple):
    name: str
    size: int  # of a usual batch
    arguments: Callable[[], dict[str, Any]]  # of `pack`
    pad: bool = False
    needs: str | None = None  # a package

    @property
    def is_available(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None

    def store(self, samples: int, **options: Any) -> fastbatch.Store:
        """A subset that is drawn with replacement, and so may be larger than the dataset."""
        torch.manual_seed(0)
        arguments = self.arguments()
        store = fastbatch.pack(arguments.pop("dataset"), **arguments, **options)
        return store.subset(torch.randint(len(store), (samples,)))

    def loader(self, store: fastbatch.Store, size: int) -> fastbatch.Loader:
        if not self.pad:
            return fastbatch.Loader(store, size, shuffle=True, seed=0)
        budget: dict[str, Any] = dict(fastbatch.suggest_budget(store, size))
        return fastbatch.Loader(store, shuffle=True, seed=0, pad=True, **budget)

    def checked_batch(self, store: fastbatch.Store, size: int) -> Any:
        """The first batch. One that differs from plain torch's is an error."""
        plain = fastbatch.pack(store, backend="torch")
        expected, batch = (next(iter(self.loader(each, size))) for each in (plain, store))
        if not all(
            itertools.starmap(torch.equal, zip(*map(tensors_of, (batch, expected)), strict=True))
        ):
            raise AssertionError(f"{self.name}: a batch of {size} is wrong.")
        return batch

    def size_for(self, nbytes: int) -> int:
        """How many samples make a batch of about so many bytes."""
        batch = next(iter(self.loader(self.store(4 * self.size), self.size)))
        return max(nbytes * self.size // bytes_of(batch), 1)


def bytes_of(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(batch))


def tensors_of(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor) and batch.layout == torch.sparse_csr:
        yield from (batch.crow_indices(), batch.col_indices(), batch.values())
    elif isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | Data):
        yield from tensors_of([value for _, value in batch.items()])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from tensors_of(item)


def rows(width: int) -> Case:
    return Case(f"Rows of {width} floats", 4_096, lambda: {"dataset": torch.randn(8_192, width)})


def graphs(width: int) -> Case:
    def arguments() -> dict[str, Any]:
        return {"dataset": data.random_graphs(512, features=width)}

    return Case(f"Graphs with {width} floats a node", 128, arguments)


def real(name: str) -> Case:
    return Case(name, 128, lambda: {"dataset": data.real(name)})


def molecules(suffix: str = "", pad: bool = False, **options: Any) -> Case:
    """NCI1, or where that is absent, graphs of its size and kind."""

    def generated() -> list[Data]:
        graphs = data.random_graphs(512, features=37)
        return [g.update({"x": torch.eye(37)[g.x.argmax(1)]}) for g in graphs]

    def arguments() -> dict[str, Any]:
        return {"dataset": data.real(name) if name == "NCI1" else generated(), **options}

    name = "NCI1" if data.has_real("NCI1") else "One-hot graphs"
    return Case(name + suffix, 128, arguments, pad)


def images(stored: int, side: int, size: int) -> Case:
    def arguments() -> dict[str, Any]:
        v2 = importlib.import_module("torchvision.transforms.v2")
        steps = [v2.RandomCrop(side, 4 if stored == side else None), v2.RandomHorizontalFlip()]
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
        pixels = torch.randint(256, (size, 3, stored, stored), dtype=torch.uint8)
        return {"dataset": pixels, "transform": v2.Compose(steps)}

    return Case(f"Crop, flip and normalize to {side} pixels", size, arguments, needs="torchvision")


def _points() -> dict[str, Any]:
    transform = T.Compose([T.RandomRotate(180, 1), T.RandomJitter(0.01)])
    return {"dataset": data.random_clouds(256), "transform": transform}


def _text() -> dict[str, Any]:
    lengths = torch.randn(1_024).mul(0.8).add(4).exp().clamp(1, 512).long().tolist()
    return {"dataset": fastbatch.Ragged([torch.randint(50_000, (n,)) for n in lengths])}


def _csr() -> dict[str, Any]:
    def graph(nodes: int) -> Data:
        adjacency = torch.rand(nodes, nodes) * (torch.rand(nodes, nodes) < 2 / nodes)
        return Data(x=torch.randn(nodes, 16), adj_t=adjacency.to_sparse_csr())

    return {"dataset": list(map(graph, torch.randint(15, 46, (512,)).tolist()))}


CASES = (
    molecules(),
    graphs(37),
    graphs(3),
    rows(37),
    molecules(" with `dense=True`", dense=True),
    images(32, 32, 128),
    images(256, 224, 16),
    Case("Rotated and jittered points", 32, _points),
    rows(16),
    rows(256),
    graphs(128),
    Case("Text", 128, _text),
    molecules(" with `pad=True`", pad=True),
    Case("Graphs with a CSR adjacency", 128, _csr),
)
