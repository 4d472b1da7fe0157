"""`HeteroData` whose graphs lack some node or edge types."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import BaseStorage

from ...schema.builder import Builder
from ...schema.graph_support import Fields
from ...schema.objects import deeper
from .pyg_internals import storages_of, types_of, unwrapped


def completed(
    builder: Builder, name: str, graphs: Sequence[HeteroData]
) -> tuple[list[HeteroData], list[tuple[Hashable, ...]] | None]:
    """Give each graph every type, with no rows where it had none. The user's graphs are left alone.

    PyG skips such a graph instead, and so shifts the edges of the later ones too little. Returns
    the graphs, and each one's order of types if these differ.
    """
    complete = list(graphs)
    every = dict.fromkeys(key for keys in dict.fromkeys(map(types_of, graphs)) for key in keys[1:])
    for key in every:
        found = storages_of(graphs, key)
        at = next((i for i, store in enumerate(found) if store), None)  # one with a field
        lacking = [i for i, s in enumerate(found) if s is None or (at is not None and not s)]
        if lacking:
            builder.repairs(
                f"Sample {lacking[0]} of {name} lacks the type {key!r}",
                "Give it that type with no rows, or use fastbatch.Loader, which does.",
            )
            where = f"{name}[{key!r}] is missing from sample {lacking[0]}"
            blank = {} if at is None else _blank(where, graphs[at], found[at])
            for i in lacking:
                complete[i] = copy.copy(graphs[i]) if complete[i] is graphs[i] else complete[i]
                complete[i][key].update(blank)
    orders = list(map(types_of, complete))
    shared = {keys: keys for keys in orders}
    return complete, [shared[keys] for keys in orders] if len(shared) > 1 else None


def _blank(where: str, graph: HeteroData, store: BaseStorage) -> Fields:
    def emptied(key: str, value: Any, depth: int) -> object:
        if isinstance(value, Mapping):
            return {k: emptied(str(k), v, deeper(depth, where)) for k, v in value.items()}
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return [emptied(key, item, deeper(depth, where)) for item in value]
        if isinstance(value, EdgeIndex):
            return EdgeIndex(unwrapped(value)[:, :0].contiguous(), sparse_size=(0, 0))
        if isinstance(value, Index):
            return Index(unwrapped(value)[:0], dim_size=0)
        dim = graph.__cat_dim__(key, value, store) if isinstance(value, Tensor) else None
        if not isinstance(dim, int) or value.dim() == 0:
            raise ValueError(
                f"{where}, and its field {key!r} has no rows that could be left out. Give that "
                "sample the type, with a value for this field."
            )
        return value.narrow(dim, 0, 0)

    return {key: 0 if key == "num_nodes" else emptied(key, v, 0) for key, v in store.items()}
