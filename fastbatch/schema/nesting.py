"""Stores that are columns of a dataset.

A table has one selection. So a store that has its own stays apart, in the recipe's `stores`, and
makes its part of a batch with a launch of its own. Any other becomes a part of the table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from ..base import memory
from ..kernels.cpu import HOST
from ..kernels.table import Column, Table
from . import cutting, nodes
from .nodes import Node, StoreNode
from .numbering import renumbered
from .recipe import Packed
from .trimming import trimmed


def tables_of(packed: Packed) -> Iterator[Table]:
    """Its own, and those of its stores."""
    yield packed.table
    for store in packed.recipe.stores:
        yield from tables_of(store)


def placed(
    packed: Packed, device: torch.device, copy: bool = False, on_host: bool | None = None
) -> Packed:
    """Return the same on `device`. Data that several stores share are moved once.

    For a GPU they may stay `on_host`, as by default they do if any are there for one now.
    """
    tables = list(tables_of(packed))
    on_host = any(table.on_host for table in tables) if on_host is None else on_host
    on_host &= device.type == "cuda"
    columns = [column for table in tables for column in table.columns]
    home, copied = HOST if on_host else device, range(len(columns)) if copy else ()
    moved = (
        c if c.has_data else c._replace(data=c.data.to(device))
        for c in memory.place(columns, home, copied=copied)
    )
    return _rebuilt(packed, moved, device, on_host)


def _rebuilt(
    packed: Packed, moved: Iterator[Column], device: torch.device, on_host: bool
) -> Packed:
    # A closure that called itself would keep the data until the garbage collector ran.
    table, recipe = packed
    columns = tuple([next(moved) for _ in table.columns])
    stores = tuple([_rebuilt(store, moved, device, on_host) for store in recipe.stores])
    table = table._replace(columns=columns, device=device, on_host=on_host)
    return Packed(table, recipe._replace(stores=stores))


def renamed(packed: Packed, name: str) -> Packed:
    """Return the same as the column `name` of a dataset, for messages and for its limits."""
    table, recipe = packed

    def new(old: str) -> str:
        return name + old.removeprefix("data") if old.startswith("data") else old

    return Packed(
        table._replace(columns=tuple([c._replace(name=new(c.name)) for c in table.columns])),
        recipe._replace(
            object_names=list(map(new, recipe.object_names)),
            limits=[limit._replace(name=new(limit.name)) for limit in recipe.limits],
            stores=tuple([renamed(store, name) for store in recipe.stores]),
        ),
    )


def with_stores(packed: Packed, stores: Sequence[Packed], copy: bool) -> Packed:
    """Give a new dataset the stores of its `StoreNode`s. With `copy`, they share nothing."""
    table, recipe = packed
    if isinstance(recipe.tree, StoreNode):
        return placed(trimmed(stores[0]) if copy else stores[0], table.device, copy)
    if copy:
        stores = [cutting.copied(each, _all(each)) for each in map(flattened, stores)]
    whole = placed(Packed(table, recipe._replace(stores=tuple(stores))), table.device)
    return _joined(whole, lambda store: store)


def flattened(packed: Packed) -> Packed:
    """Return the same in one table, for which the samples that its stores select are copied."""
    if not packed.recipe.stores:
        return packed

    def gathered(store: Packed) -> Packed:
        return flattened(
            store if store.table.selection is None else cutting.copied(store, _all(store))
        )

    return _joined(cutting.smallest(packed, range(packed.table.size)), gathered)


def _all(packed: Packed) -> torch.Tensor:
    return torch.arange(packed.table.size, device=HOST)


def _joined(packed: Packed, prepare: Callable[[Packed], Packed]) -> Packed:
    """Take into the table each store that has no selection once it is prepared."""
    table, recipe = packed[0], packed[1]._replace(stores=())
    trees: list[Node] = []
    for store in map(prepare, packed.recipe.stores):
        if store.table.selection is not None or store.recipe.stores:
            trees.append(StoreNode(len(recipe.stores)))
            recipe = recipe._replace(stores=(*recipe.stores, store))
        else:
            (table, recipe), tree = _beside(Packed(table, recipe), store)
            trees.append(tree)
    tree = nodes.mapped(recipe.tree, lambda n: trees[n.store] if isinstance(n, StoreNode) else n)
    return Packed(table, recipe._replace(tree=tree))


def _beside(packed: Packed, store: Packed) -> tuple[Packed, Node]:
    """Add the columns, levels and objects of `store`. Return its tree too, renumbered for that."""
    table, recipe = packed
    added, own = renumbered(
        store, len(table.columns).__add__, table.levels.__add__, len(recipe.objects).__add__
    )
    return Packed(
        table._replace(
            columns=(*table.columns, *added.columns),
            offsets=torch.cat([table.offsets, added.offsets], 1),
        ),
        recipe._replace(
            objects=[*recipe.objects, *own.objects],
            object_names=[*recipe.object_names, *own.object_names],
            per_sample=recipe.per_sample or own.per_sample,
            shares_objects=recipe.shares_objects or own.shares_objects,
            limits=[*recipe.limits, *own.limits],
        ),
    ), own.tree
