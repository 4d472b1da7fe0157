"""`torch.library` operators, through which `torch.compile` sees our kernels. Eager calls skip them.

A store cannot be an argument of an operator, so it goes by a name.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .store import Store

_stores: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("fastbatch", "DEF")
_library.define("collate(Tensor indices, str store) -> Tensor[]")
_library.define("collate_into(Tensor indices, str store, Tensor(a!)[] out) -> ()")
_library.define(
    "permutation(Tensor epoch, Tensor start, SymInt n, SymInt[] seed, "
    "SymInt count, Device device, str? backend) -> Tensor"
)


def name(store: Store) -> str:
    """Return a new name. Compiled code is cached on disk under it, so it tells the shapes."""
    shapes = [(c.dtype, c.data.shape[1:]) for c in store._table.columns], store.device
    made = f"{next(_numbers)}-{zlib.crc32(repr(shapes).encode()):08x}"
    _stores[made] = store
    return made


def _find(name: str) -> Store:
    if (store := _stores.get(name)) is None:
        raise RuntimeError(
            "This code was compiled for a store that is gone, or of another process."
        )
    return store


def _collate(indices: Tensor, store: str) -> list[Tensor]:
    return _find(store)._outputs(indices)[0]


def _collate_fake(indices: Tensor, store: str) -> list[Tensor]:
    table = _find(store)._table
    return [
        torch.empty(*indices.shape, *c.data.shape[1:], dtype=c.dtype, device=table.device)
        for c in table.columns
    ]


def _collate_into(indices: Tensor, store: str, out: list[Tensor]) -> None:
    _find(store)._padders.fill(indices, out)


def _permutation(
    epoch: Tensor,
    start: Tensor,
    n: int,
    seed: list[int],
    count: int,
    device: torch.device,
    backend: str | None,
) -> Tensor:
    from .sampling.permutation import permutation

    return permutation(
        n,
        seed=seed[0] * 2**32 + seed[1],
        epoch=epoch,
        start=start,
        count=count,
        device=device,
        backend=backend,
    )


def _permutation_fake(
    epoch: Tensor,
    start: Tensor,
    n: int,
    seed: list[int],
    count: int,
    device: torch.device,
    backend: str | None,
) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device=device)


_library.impl("permutation", _permutation, "CompositeExplicitAutograd")
torch.library.register_fake("fastbatch::permutation", _permutation_fake, lib=_library)
_library.impl("collate", _collate, "CompositeExplicitAutograd")
_library.impl("collate_into", _collate_into, "CompositeExplicitAutograd")
torch.library.register_fake("fastbatch::collate", _collate_fake, lib=_library)
torch.library.register_fake(
    "fastbatch::collate_into", lambda indices, store, out: None, lib=_library
)
