"""The default store, for scripts with one dataset."""

from __future__ import annotations

from typing import Any, overload

from torch.compiler import is_dynamo_compiling

from .base import host_indices
from .base.arguments import Indices
from .packing.pack import pack
from .store import Store

_default: Store | None = None


@overload
def use(data_or_store: None) -> None: ...
@overload
def use(data_or_store: object, **pack_options: Any) -> Store: ...
def use(data_or_store: object, **pack_options: Any) -> Store | None:
    """Pack the data, make that the store that `collate` reads by default, and return it.

    `use(None)` clears the default. Nothing else changes it, not even a `use` that raises.

    >>> store = fastbatch.use(torch.tensor([10, 20, 30]))
    >>> fastbatch.collate([-1, 0])
    tensor([30, 10])
    """
    global _default
    if data_or_store is None and pack_options:
        raise TypeError("use(None) clears the default store, and takes no options.")
    _default = None if data_or_store is None else pack(data_or_store, **pack_options)
    return _default


def collate(indices: Indices, store: Store | None = None, *, out: Any = None) -> Any:
    """Return the batch of these samples of `store`, by default the one given to `use`.

    `indices` are a list, a range, a NumPy array or an integer tensor on any device. They may
    repeat, and negative ones count from the end. `Store.collate` gives the shapes and the cost,
    and says what `out` does.

    >>> fastbatch.collate([[0, 1], [1, 1]], fastbatch.pack(torch.eye(2))).shape
    torch.Size([2, 2, 2])
    """
    if store is None:
        store = _default
        if store is None:
            raise RuntimeError(
                "There is no default store. Call fastbatch.use(dataset) first, or pass store=."
            )
        twin = None if is_dynamo_compiling() else host_indices.find(id(indices))
        if twin is not None and twin.chunk.owner not in (None, store._token):
            raise ValueError(
                "These indices come from a Sampler over another store than the default one. "
                "Call collate(indices, store) with the store that you mean."
            )
    elif not isinstance(store, Store):
        raise TypeError(f"store must be a Store, not {type(store).__name__}. Call pack() on it.")
    return store.collate(indices, out=out)
