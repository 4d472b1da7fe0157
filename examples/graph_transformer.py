"""A small graph transformer on dense batches: the same losses as through PyG's conversions.

    python -m examples.graph_transformer

Attention is biased by the hops between two atoms and by the type of their bond, as in Graphormer.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_adj, to_dense_batch

import fastbatch
from examples.data import has_real, random_graphs, real

FAR, HEADS, WIDTH = 6, 4, 32


def with_hops(graph: Any) -> Any:
    """Add the length of the shortest path between each two nodes, up to `FAR`, as `[n, n]`."""
    n = graph.num_nodes
    reached, adj = torch.eye(n), to_dense_adj(graph.edge_index, max_num_nodes=n)[0]
    hops = torch.zeros(n, n, dtype=torch.long)
    for _ in range(FAR):
        hops += reached == 0
        reached = reached + reached @ adj
    bonds = torch.ones(graph.num_edges, 1) if graph.edge_attr is None else graph.edge_attr
    return Data(x=graph.x, edge_index=graph.edge_index, edge_attr=bonds, hops=hops, y=graph.y)


class GraphTransformer(nn.Module):
    def __init__(self, features: int, bonds: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(features + 1, WIDTH), nn.Linear(WIDTH, 2)
        self.hops, self.bonds = nn.Embedding(FAR + 1, HEADS), nn.Linear(bonds, HEADS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, batch_first=True) for _ in range(2)
        )

    def forward(self, batch: Any) -> Tensor:
        bias = (self.hops(batch.hops) + self.bonds(batch.edge_attr)).permute(0, 3, 1, 2)
        bias = bias.masked_fill(~batch.mask[:, None, None], -torch.inf).flatten(0, 1)
        x = self.embed(torch.cat([batch.x, batch.adj.sum(2, keepdim=True)], 2))
        for layer in self.layers:
            x = layer(x, bias)
        return self.head((x * batch.mask[..., None]).sum(1) / WIDTH)


def train(epochs: Iterable[Iterable[Any]], like: Any) -> Tensor:
    """Return the loss of every step, as `[epochs, steps]`."""
    torch.manual_seed(0)
    model = GraphTransformer(like.num_node_features, like.num_edge_features)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    start = time.perf_counter()
    for batches in epochs:
        own: list[float] = []
        losses.append(own)
        for batch in batches:
            loss = nn.functional.cross_entropy(model(batch), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            own.append(loss.item())
    found, seconds = torch.tensor(losses), time.perf_counter() - start
    print(f"  loss {found[0].mean():.3f} -> {found[-1].mean():.3f}, in {seconds:.2f} s")
    return found


def through_pyg(graphs: list[Any], order: Tensor) -> Iterator[Any]:
    """PyG cannot join `[n, n]`, so the hops go as the attributes of all pairs."""
    flat = [graphs[i].clone() for i in order.tolist()]
    for graph in flat:
        graph.pair_index, graph.hops = torch.ones_like(graph.hops).nonzero().T, graph.hops.flatten()
    # With a generator of its own, the loader leaves dropout's random numbers alone.
    for batch in DataLoader(flat, 32, generator=torch.Generator()):
        x, mask = to_dense_batch(batch.x, batch.batch)
        adj = to_dense_adj(batch.edge_index, batch.batch)
        bonds = to_dense_adj(batch.edge_index, batch.batch, batch.edge_attr)
        hops = to_dense_adj(batch.pair_index, batch.batch, batch.hops)
        yield Data(x=x, mask=mask, adj=adj, edge_attr=bonds, hops=hops, y=batch.y)


def main(epochs: int = 10) -> None:
    graphs = list(map(with_hops, real("MUTAG") if has_real("MUTAG") else random_graphs(200, 15)))
    print("Through fastbatch:")
    loader = fastbatch.Loader(graphs, 32, shuffle=True, seed=0, dense=True, pairwise=["hops"])
    ours = train([loader] * epochs, graphs[0])
    print("Through PyG, in the same order:")
    orders = (fastbatch.permutation(len(graphs), seed=0, epoch=epoch) for epoch in range(epochs))
    if not torch.equal(ours, train((through_pyg(graphs, order) for order in orders), graphs[0])):
        sys.exit("The losses differ.")
    print(f"All {ours.numel()} losses are identical.")


if __name__ == "__main__":
    main()
