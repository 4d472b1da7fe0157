"""Dense batches, sparse adjacency, `EdgeIndex` and `Graphs`, each against the way without it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import to_dense_adj, to_dense_batch

import fastbatch
from benchmarks.measure import Timing, drain, print_table, race

BATCH = 128


def _converted(batches: Iterable[Any], device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    for batch in batches:
        moved = batch.to(device)
        yield *to_dense_batch(moved.x, moved.batch), to_dense_adj(moved.edge_index, moved.batch)


def _race(device: torch.device, rounds: int, **loaders: Any) -> dict[str, Timing]:
    """Each contender is a function that begins an epoch."""
    each = {name: lambda begin=begin: drain(begin()) for name, begin in loaders.items()}
    return race(each, device, rounds)


def _dense(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    """All leave edge attributes out, which would be a third conversion."""
    options: dict[str, Any] = {"shuffle": True, "exclude_keys": ["edge_attr"]}
    stock = DataLoader(dataset, BATCH, **options)
    sparse = fastbatch.Loader(dataset, BATCH, device=device, **options)
    dense = fastbatch.Loader(dataset, BATCH, device=device, dense=True, **options)
    ours = dense.store.collate(range(BATCH))
    wanted = next(_converted(DataLoader(dataset, BATCH), device))
    torch.testing.assert_close((ours.x, ours.mask, ours.adj), wanted, rtol=0, atol=0)
    times = _race(
        device,
        rounds,
        stock=lambda: _converted(stock, device),
        sparse=lambda: _converted(sparse, device),
        dense=dense.__iter__,
    )
    gains = (f"{times[other].over(times['dense']).median:.1f}x" for other in ("stock", "sparse"))
    return [name, *times.values(), *gains]


def _against_pyg(name: str, graphs: list[Any], device: torch.device, rounds: int) -> list[object]:
    stock = DataLoader(graphs, BATCH, shuffle=True)
    ours = fastbatch.Loader(fastbatch.pack(graphs, device=device), BATCH, shuffle=True)
    batches = ours.store.collate(range(BATCH)).cpu(), next(iter(DataLoader(graphs, BATCH)))
    tensors = ([b[key] for key in graphs[0].to_dict() if torch.is_tensor(b[key])] for b in batches)
    torch.testing.assert_close(*tensors, rtol=0, atol=0, equal_nan=True)
    times = _race(device, rounds, stock=lambda: (b.to(device) for b in stock), ours=ours.__iter__)
    return [name, *times.values(), f"{times['stock'].over(times['ours']).median:.0f}x"]


def _adjacency(
    name: str, dataset: Any, device: torch.device, rounds: int
) -> Iterator[list[object]]:
    for label, layout in (("CSR", torch.sparse_csr), ("COO", torch.sparse_coo)):
        graphs = list(map(ToSparseTensor(layout=layout), dataset))
        yield _against_pyg(f"{name}, {label}", graphs, device, rounds)
    graphs = [graph.clone() for graph in dataset]
    for graph in graphs:
        edges = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)
        graph.edge_index = edges.sort_by("row")[0]
    yield _against_pyg(f"{name}, sorted `EdgeIndex`", graphs, device, rounds)


def _dicts(name: str, dataset: Any, device: torch.device, rounds: int) -> list[object]:
    samples = [graph.to_dict() for graph in dataset]
    classes, dicts = (
        fastbatch.Loader(fastbatch.pack(data, device=device), BATCH, shuffle=True)
        for data in ([Data(**s) for s in samples], fastbatch.Graphs(samples, "x", ["edge_index"]))
    )
    times = _race(device, 3 * rounds, classes=classes.__iter__, dicts=dicts.__iter__)
    return [name, *times.values(), f"{times['dicts'].over(times['classes']).median:.2f}"]


def run(datasets: dict[str, Any], device: torch.device, rounds: int) -> None:
    warnings.filterwarnings("ignore", "Sparse")
    graphs = {n: d for n, d in datasets.items() if isinstance(d[0], Data) and d[0].x is not None}
    print_table(
        f"A shuffled epoch of dense batches of {BATCH}, in ms",
        [
            "Dataset",
            "PyG, converted",
            "Our sparse batch, converted",
            "`dense=True`",
            "On PyG",
            "On ours",
        ],
        (_dense(name, dataset, device, rounds) for name, dataset in graphs.items()),
    )
    print_table(
        f"A shuffled epoch with sparse adjacency, in batches of {BATCH}, in ms",
        ["Graphs, in a list", "PyG", "fastbatch", "Gain"],
        (row for name, each in graphs.items() for row in _adjacency(name, each, device, rounds)),
    )
    print_table(
        f"A shuffled epoch of `Graphs` and of the same as `Data`, in batches of {BATCH}, in ms",
        ["Dataset", "`Data`", "`Graphs`", "Ratio"],
        (_dicts(name, dataset, device, rounds) for name, dataset in graphs.items()),
    )
