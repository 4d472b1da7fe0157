"""Datasets for the examples, the benchmarks and the tests: generated ones, and real ones."""

from __future__ import annotations

import csv
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.datasets import MoleculeNet, Planetoid, TUDataset

# Laid out as NAME/raw/..., as PyG reads them offline. docs/development.md lists them.
ROOT = Path(os.environ.get("FASTBATCH_DATA", Path(__file__).parents[2] / "shared" / "data"))
GRAPH_SETS = ("MUTAG", "PROTEINS", "NCI1", "IMDB-BINARY", "esol", "lipo")


class InMemory(InMemoryDataset):
    """An `InMemoryDataset` of the given graphs."""

    def __init__(self, graphs: Sequence[Any], transform: Any = None) -> None:
        super().__init__(None, transform)
        self.data, self.slices = self.collate(graphs)


def random_graphs(count: int, nodes: int = 30, features: int = 16, seed: int = 0) -> list[Any]:
    """Graphs of about `nodes` nodes, with a label that can be learnt from their features."""
    generator = torch.Generator().manual_seed(seed)
    graphs = []
    for size in torch.randint(
        max(nodes // 2, 1), nodes * 3 // 2 + 1, (count,), generator=generator
    ):
        x = torch.randn(int(size), features, generator=generator)
        edge_index = torch.randint(len(x), (2, 2 * len(x)), generator=generator)
        graphs.append(Data(x=x, edge_index=edge_index, y=(x[:, 0].mean() > 0).long().view(1)))
    return graphs


def random_hetero_graphs(count: int, seed: int = 0) -> list[Any]:
    """Graphs with 3 node types, of about 10 nodes each, and 5 edge types."""
    generator = torch.Generator().manual_seed(seed)
    graphs = []
    for sizes in torch.randint(5, 16, (count, 3), generator=generator).tolist():
        graph, nodes = HeteroData(y=torch.zeros(1)), dict(zip("abc", sizes, strict=True))
        for kind, size in nodes.items():
            graph[kind].x = torch.randn(size, 16, generator=generator)
        for start, end in ("aa", "ab", "ba", "bc", "ca"):
            ends = [torch.randint(nodes[kind], (20,), generator=generator) for kind in (start, end)]
            graph[start, "to", end].edge_index = torch.stack(ends)
        graphs.append(graph)
    return graphs


def skewed_graph(nodes: int, degree: int = 15, features: int = 100, seed: int = 0) -> Any:
    """One graph in no order, whose degrees follow a power law with the exponent 3."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.rand(2, nodes * degree, generator=generator).square_().mul_(nodes - 1).long()
    x = torch.randn(nodes, features, generator=generator)
    edge_index, is_test = torch.randperm(nodes, generator=generator)[ranks], x[:, -1] > 0
    y = x[:, :4].argmax(1)
    return Data(x=x, edge_index=edge_index, y=y, train_mask=~is_test, test_mask=is_test)


def random_clouds(count: int, points: int = 1_024, dims: int = 3, seed: int = 0) -> list[Any]:
    """Point clouds of about `points` points."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(points // 2, points * 3 // 2 + 1, (count,), generator=generator).tolist()
    return [
        Data(pos=torch.rand(size, dims, generator=generator), y=torch.tensor([size % 2]))
        for size in sizes
    ]


def random_meshes(count: int, nodes: int = 1_024, seed: int = 0) -> list[Any]:
    """Strips of triangles, with about `nodes` corners."""
    meshes = random_clouds(count, nodes, 3, seed)
    for mesh in meshes:
        mesh.face = torch.arange(len(mesh.pos) - 2) + torch.arange(3)[:, None]
    return meshes


def random_rows(count: int, features: int = 16, seed: int = 0) -> TensorDataset:
    x = torch.randn(count, features, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :4].argmax(1))


def has_real(name: str) -> bool:
    return (ROOT / name / "raw").is_dir()


def real(name: str, **options: Any) -> Any:
    """Load one of `GRAPH_SETS`, "Cora" or "letter"."""
    if not has_real(name):
        raise FileNotFoundError(f"{ROOT / name / 'raw'} is missing. Set FASTBATCH_DATA.")
    if name == "letter":
        with (ROOT / "letter" / "raw" / "letter-recognition.csv").open() as file:
            rows = list(csv.reader(file))[1:]
        x = torch.tensor([[float(value) for value in row[1:]] for row in rows]) / 15
        return TensorDataset(x, torch.tensor([ord(row[0]) - ord("A") for row in rows]))
    root = Path(_scratch().name)  # PyG writes beside the raw files
    if not (root / name).exists():
        (root / name / "raw").mkdir(parents=True)
        for file_path in (ROOT / name / "raw").iterdir():
            shutil.copyfile(file_path, root / name / "raw" / file_path.name)
    kind = {"esol": MoleculeNet, "lipo": MoleculeNet, "Cora": Planetoid}.get(name, TUDataset)
    return kind(str(root), name, **options)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fastbatch-")
