"""What a look at a PyG dataset costs, and packing it, in the unit of serving/costs.py."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData

from ...schema.graph_support import is_graph
from ..graphs import rules
from ..graphs.pyg_internals import cache_of, fields_by_type, flat_data
from ..serving.costs import BYTES, Costs, concatenated

_PACK = 170  # to pack any graphs at all


def costs_of(dataset: Any, freeze: bool, count: int | None = None) -> Costs:
    """The costs for `count` of its samples, or all. They take no longer to find than one batch."""
    count = len(dataset) if count is None else count
    if isinstance(dataset, Subset):
        return costs_of(dataset.dataset, freeze, count)
    if isinstance(dataset, ConcatDataset):
        return concatenated(dataset, lambda part: costs_of(part, freeze))
    size = len(dataset)
    key: object = id(dataset), size
    if isinstance(dataset, list | tuple) and size and is_graph(dataset[0]):
        copy, key = _copy_of(dataset[0]), (id(dataset[0]), id(dataset[-1]), size)
        return Costs(size * (1 / 16 + copy / 2), _PACK + size * (2 + 4 * copy), copy, key)
    if isinstance(dataset, InMemoryDataset) and not (freeze and dataset.transform is not None):
        size, cached = dataset.len(), len(cache_of(dataset) or ())
        copy = _copy_of(flat_data(dataset)) / size
        flat = dataset.transform is None and rules.is_plain(type(flat_data(dataset)))
        pack = _PACK + size * ((1 / 16 if flat else 3) + 4 * copy) + cached / 3
        return Costs(cached / 32 + count * copy / 2, pack, copy, id(flat_data(dataset)))
    return Costs(0, _PACK + 2 * size, 0, key)


def _copy_of(graph: BaseData) -> float:
    values = (value for fields in fields_by_type(graph).values() for value in fields.values())
    return sum(v.nbytes for v in values if type(v) is Tensor and v.layout is torch.strided) / BYTES
