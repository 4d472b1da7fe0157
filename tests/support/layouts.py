"""A `Loader`'s arguments for 20 small graphs in each layout."""

import torch
from schemas import SHIFT, molecules
from torch_geometric import EdgeIndex

import fastbatch
from examples.data import random_graphs


def _graphs(**fields):
    graphs = random_graphs(20, nodes=3, features=4)
    for graph in graphs:
        graph.update({key: make(graph) for key, make in fields.items()})
    return graphs


def _dense(**options):
    graphs = _graphs(edge_attr=lambda g: g.edge_index.T / 2, hops=lambda g: g.x @ g.x.T)
    return {"dataset": graphs, "dense": True, "pairwise": ["hops"], **options}


def _sparse(layout):
    return {"dataset": _graphs(adj_t=lambda g: (g.x @ g.x.T).relu().to_sparse(layout=layout))}


def _dicts(**options):
    return {"dataset": fastbatch.Graphs(molecules(20), "z", SHIFT), **options}


LAYOUTS = {
    "dense": _dense,
    "dense, padded": lambda: _dense(pad=True),
    "csr": lambda: _sparse(torch.sparse_csr),
    "csc": lambda: _sparse(torch.sparse_csc),
    "coo": lambda: _sparse(torch.sparse_coo),
    "EdgeIndex": lambda: {
        "dataset": _graphs(edge_index=lambda g: EdgeIndex(g.edge_index).sort_by("row")[0])
    },
    "dicts": _dicts,
    "dicts, padded": lambda: _dicts(pad=True, max_nodes=30),
}
