"""PyG's loader classes: the rules of those that are served, and why each other one is not."""

from __future__ import annotations

import torch
from torch_geometric import loader as loaders

from ..serving.rules import Rules
from .rules import DenseRules, PygRules

_SAMPLES = "samples subgraphs of one large graph, but fastbatch serves datasets of whole graphs."
_REASONS = {
    "DataListLoader": "gives lists of graphs, so there is no collation to speed up.",
    "TemporalDataLoader": "cuts one stream of events, which costs no collation.",
    "ClusterLoader": "joins parts of one graph, with the edges between them, which no store has.",
    "ZipLoader": "combines loaders that sample subgraphs, which fastbatch does not serve.",
    **dict.fromkeys(
        ("CachedLoader", "PrefetchLoader"),
        "wraps another loader, which is served if it can be. Ask for the status of its .loader.",
    ),
    **dict.fromkeys(
        (
            *("NodeLoader", "LinkLoader", "NeighborSampler", "RandomNodeLoader"),
            *("GraphSAINTSampler", "ShaDowKHopSampler"),
        ),
        _SAMPLES,
    ),
}
_OTHER = "makes its batches in a way of its own. Only DataLoader and DenseDataLoader are served."
# The others derive from these.
CLASSES = [
    cls
    for cls in vars(loaders).values()
    if isinstance(cls, type) and torch.utils.data.DataLoader in cls.__bases__
]


def rules_of(loader: object) -> type[Rules] | str:
    """Of a loader of PyG's. A string says why it is not served."""
    if isinstance(loader, loaders.DataLoader):
        return PygRules
    if isinstance(loader, loaders.DenseDataLoader):
        return DenseRules
    names = (cls.__name__ for cls in type(loader).__mro__)
    return f"{type(loader).__name__} {next(filter(None, map(_REASONS.get, names)), _OTHER)}"
