"""Makes real PyG `Batch` objects without their constructor, which costs more than a batch.

A `graph` node of the recipe has the graphs' class as `type`; the `values` of the batch, and the
`slices` and `increments` that take it apart again, as `dict` nodes; and `counted`, which says that
`values` has a list of each graph's `num_nodes` where the batch needs their sum.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.data.storage import GlobalStorage

from ..packing.recipe import Assemble, Node, compile_node

_verified: set[tuple[Any, ...]] = set()


class LazyStorage(GlobalStorage):
    """Works out how to take a batch apart only if somebody does. It pickles as PyG's own."""

    @functools.cached_property
    def _slice_dict(self) -> Any:
        slices, _, plan = self._recipe
        return slices([], plan)

    @functools.cached_property
    def _inc_dict(self) -> Any:
        _, increments, plan = self._recipe
        return increments([], plan)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {
            **GlobalStorage.__getstate__(self),
            "_slice_dict": self._slice_dict,
            "_inc_dict": self._inc_dict,
        }
        del state["_recipe"]
        return GlobalStorage, (), state


def batch_assembler(node: Node, objects: list[Any]) -> Assemble:
    values, slices, increments = (
        compile_node(node[part], objects) for part in ("values", "slices", "increments")
    )
    make, counted = _maker(objects[node["type"]]), node["counted"]

    def assemble(outputs: list[Tensor], plan: Any) -> Any:
        mapping = values(outputs, plan)
        state = {"_num_graphs": plan.totals[-1], "_recipe": (slices, increments, plan)}
        if counted:
            state["_num_nodes"] = counts = mapping["num_nodes"]
            mapping["num_nodes"] = sum(counts)
        return make(mapping, state)

    return assemble


@functools.lru_cache(maxsize=128)
def _maker(cls: type) -> Callable[[dict[str, Any], dict[str, Any]], Any]:
    """Return a function from a batch's values and its storage's private state to the batch."""
    blank, plain = Batch(_base_cls=cls), Data()
    batch_cls, new = type(blank), object.__new__
    shared = {name: value for name, value in vars(blank).items() if name != "_store"}

    def from_template(mapping: dict[str, Any], state: dict[str, Any]) -> Any:
        batch, storage = new(batch_cls), new(LazyStorage)
        storage.__dict__.update(state, _mapping=mapping, _parent=weakref.ref(batch))
        batch.__dict__.update(shared, _store=storage)
        return batch

    def from_constructor(mapping: dict[str, Any], state: dict[str, Any]) -> Any:
        batch = Batch(_base_cls=cls)
        slices, increments, plan = state.pop("_recipe")
        batch._store._mapping.update(mapping)
        vars(batch._store).update(
            state, _slice_dict=slices([], plan), _inc_dict=increments([], plan)
        )
        return batch

    # A subclass whose __init__ sets anything must run it for each batch.
    usual = type(blank._store) is GlobalStorage and not blank._store._mapping
    return from_template if usual and _names(blank) == _names(plain) else from_constructor


def _names(graph: Any) -> tuple[set[str], set[str]]:
    return set(vars(graph)), set(vars(graph._store))


def verify(
    cls: type,
    keys: tuple[str, ...],
    counted: bool,
    options: tuple[frozenset[str], frozenset[str]],
    first: Callable[[], Any],
) -> None:
    """Compare our idea of a batch's keys and private state with one that PyG makes, once."""
    signature = cls, keys, counted, options
    if signature in _verified:
        return
    with torch.device("cpu"):  # whatever the default device is
        real = Batch.from_data_list([first()], *options)
    private = {"_num_graphs", "_slice_dict", "_inc_dict", *(["_num_nodes"] if counted else [])}
    blank = Batch(_base_cls=cls)
    outer, inner = _names(blank)
    expected = [*dict.fromkeys([*blank._store._mapping, *keys])], (outer, inner | private)
    if (list(real._store._mapping), _names(real)) != expected:
        raise RuntimeError(
            f"PyG {torch_geometric.__version__} lays out a batch of {cls.__name__} as "
            f"{list(real._store._mapping)} with {_names(real)}, where fastbatch expects {expected}."
            " Use PyG's DataLoader for these graphs."
        )
    _verified.add(signature)
