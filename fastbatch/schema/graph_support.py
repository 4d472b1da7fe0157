"""All that the layers below `integrations` know of PyG. None of them imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from .nodes import Assemble, Node

# These classes use this module.
Builder: TypeAlias = Any
Context: TypeAlias = Any
Origin: TypeAlias = Any
Fields = dict[str, Any]  # of one storage of a graph
# By `id`, tensors with several rows for each sample: the dimension of those, and the offsets.
Cuts = dict[int, tuple[int, Tensor]]


class GraphSupport(Protocol):
    """What integrations/graphs provides. Its functions there say more."""

    @property
    def graph_classes(self) -> tuple[type, ...]: ...
    def batch_class(self, cls: type) -> type: ...
    def graph_class(self, cls: type) -> type: ...

    def graph_of(self, cls: type, fields: Fields) -> object: ...

    def add_graphs(self, builder: Builder, name: str, graphs: Sequence[object]) -> Node: ...
    def add_flat(
        self, builder: Builder, name: str, dataset: object, rows: Tensor | None
    ) -> Node | None: ...
    def reads_as_stock(self, dataset: object) -> bool: ...
    def detached(self, name: str, dataset: object) -> object: ...
    @property
    def dataset_names(self) -> tuple[str, ...]: ...  # of `dataset_parts`, and of the cache
    def dataset_parts(self, dataset: object) -> tuple[Any, ...]: ...
    def rows_of(self, dataset: object, rows: Tensor | None) -> Tensor | None: ...
    def cuts_of(self, dataset: object, least_bytes: int = 0) -> Cuts: ...
    def graphs_of(self, dataset: object) -> Sequence[object] | None: ...
    def agrees(self, dataset: object, rows: Tensor | None) -> bool: ...
    def stock_collate(
        self,
        samples: list[object],
        follow_batch: Sequence[str] = (),
        exclude_keys: Sequence[str] = (),
    ) -> object: ...

    def assembler(self, node: Node, context: Context) -> Assemble: ...
    def fields_by_type(self, graph: object) -> dict[Hashable, Fields]: ...
    def state_names(self, graph: object) -> tuple[str, ...]: ...

    def padded_assembler(
        self,
        parts: dict[Hashable, dict[str, Assemble]],
        origin: Origin,
        number: int,
        shapes: list[tuple[int, ...]],
    ) -> Assemble: ...
    def unpad(self, graph: object) -> object: ...
    def plan_of(self, graph: object) -> Tensor | None: ...
    def set_origin(self, graph: object, origin: Origin) -> None: ...


_load: Callable[[], GraphSupport]
_support: GraphSupport | None = None


def register(load: Callable[[], GraphSupport]) -> None:
    """`load` is called on first use, since it imports PyG."""
    global _load
    _load = load


def graph_support() -> GraphSupport:
    global _support
    if _support is None:
        _support = _load()
    return _support


def is_graph(value: object) -> bool:
    """Whether `value` is a PyG data object, without importing PyG."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def is_in_memory(data: object) -> bool:
    """Whether `data` is a PyG `InMemoryDataset`, without importing PyG."""
    module = sys.modules.get("torch_geometric.data")
    return module is not None and isinstance(data, module.InMemoryDataset)
