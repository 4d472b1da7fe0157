"""Small datasets that need every kind of recipe node between them. The fixtures hold them."""

import collections

import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

import fastbatch


def ring(n, dtype=torch.int64):
    return torch.stack([torch.arange(n), torch.arange(n).roll(1)]).to(dtype)


def hetero(n):
    graph = HeteroData(y=torch.tensor([n]))
    graph["a"].x, graph["b"].num_nodes = torch.full((n, 2), float(n)), n + 1
    graph["a", "to", "b"].edge_index = ring(n)
    return graph


def adjacency(n):
    return torch.sparse_coo_tensor(ring(n), torch.ones(n), (n, n), check_invariants=True).coalesce()


def datasets():
    """Each has three samples, and comes with its options for `pack`."""
    sizes, rows = (2, 3, 4), torch.arange(6, dtype=torch.uint8).view(3, 2)
    sequences = [torch.arange(n) for n in sizes]
    narrow = [
        Data(x=torch.ones(n), edge_index=ring(n, torch.int16), name="g" * n, tags=[n])
        for n in sizes
    ]
    indexed = [
        Data(x=torch.ones(n), edge_index=EdgeIndex(ring(n), sort_order="row")) for n in sizes
    ]
    return {
        "containers": (
            [collections.OrderedDict(a=(n, "s" * n), b={"c": n / 2}) for n in sizes],
            {},
        ),
        "wrappers": (
            {
                "padded": fastbatch.Ragged(sequences),
                "flat": fastbatch.Ragged(sequences, flat=True),
                "converted": fastbatch.Convert(rows, torch.float32, 1, 2),
            },
            {},
        ),
        "narrow edges": (narrow, {"follow_batch": ["x"]}),
        "hetero": ([hetero(n) for n in sizes], {}),
        "EdgeIndex": (indexed, {}),
        "sparse": ([Data(x=torch.ones(n), adj_t=adjacency(n)) for n in sizes], {}),
    }
