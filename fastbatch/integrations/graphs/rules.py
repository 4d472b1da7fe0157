"""What PyG's collation does with a key, found by asking PyG.

A subclass is asked about every graph. Plain `Data` goes by the keys alone, so one question about a
made-up graph answers for a whole dataset.
"""

from __future__ import annotations

import functools
import warnings
from typing import Literal

import torch
from torch_geometric.data import Data

_NODES = 1009  # nothing else in the made-up graph has this size


def is_plain(cls: type) -> bool:
    """Whether `cls` is `Data`, with PyG's own rules still in place."""
    methods = Data.__inc__, Data.__cat_dim__
    return cls is Data and all(method.__module__ == Data.__module__ for method in methods)


@functools.lru_cache(maxsize=1024)
def shift(key: str) -> Literal["none", "nodes", "value"]:
    """What plain `Data` shifts a tensor under `key` by."""
    increment = Data(num_nodes=_NODES).__inc__(key, torch.ones(1, device="cpu"))
    return "none" if increment == 0 else "nodes" if increment == _NODES else "value"


@functools.lru_cache(maxsize=1024)
def cat_dim(key: str) -> int:
    """Along which dimension plain `Data` joins a tensor under `key`."""
    return Data().__cat_dim__(key, torch.ones(1, device="cpu"))


@functools.lru_cache(maxsize=1024)
def node_source(tensors: tuple[str, ...], others: tuple[str, ...]) -> tuple[bool, str | None]:
    """Whether plain `Data` with these keys has a `batch`, and which tensor's length counts it."""
    graph = Data()
    for i, key in enumerate(tensors):
        graph[key] = torch.zeros(1, dtype=torch.int64, device="cpu").expand(_NODES + i)
    for key in others:
        graph[key] = ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has to guess from the edges
        try:
            position = (graph.num_nodes or 0) - _NODES
        except IndexError:  # it wants another dimension, as of `adj_t`
            position = -1
    return graph.stores[0].can_infer_num_nodes, tensors[position] if position >= 0 else None
