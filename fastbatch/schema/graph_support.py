"""All that the layers below `graphs` know of PyG. None of them imports it."""

from __future__ import annotations

import sys
from typing import Any


def is_graph(value: Any) -> bool:
    """Whether `value` is a PyG data object, without importing PyG."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_in_memory(data: Any) -> bool:
    """Whether `data` is a PyG `InMemoryDataset`, without importing PyG."""
    module = sys.modules.get("torch_geometric.data")
    return module is not None and isinstance(data, module.InMemoryDataset)
