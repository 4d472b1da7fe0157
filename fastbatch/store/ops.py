"""`torch.library` operators, through which `torch.compile` sees our kernels. Eager calls skip them.

An engine cannot be an argument of an operator, so it goes by a name.
"""

from __future__ import annotations

import itertools
import weakref
import zlib

import torch
from torch import Tensor

from ..kernels.table import strides
from ..kernels.torch_internals import COMPILES_SIDE_EFFECTS
from . import refill
from .engine import Engine

_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("fastbatch", "FRAGMENT")
_library.define("collate(Tensor indices, str store, Tensor? call=None) -> Tensor[]")
_library.define("collate_into(Tensor indices, str store, Tensor(a!)[] out) -> ()")


def register(engine: Engine) -> str:
    """Return a new name. Compiled code is cached on disk under it, so it tells the shapes."""
    shapes = [(c.dtype, c.shape[1:], c.channels_last) for c in engine.table.columns], engine.device
    name = f"{next(_numbers)}-{zlib.crc32(repr(shapes).encode()):08x}"
    _engines[name] = engine
    return name


def can_trace(engine: Engine, indices: object, out: object) -> bool:
    """Whether the batch is tensors of fixed shapes. Any other takes a graph break."""
    if not COMPILES_SIDE_EFFECTS and (out is not None or engine.random):
        return False
    fixed = out is not None or not engine.table.planned
    in_python = engine.recipe.object_names or engine.per_sample or engine.stores
    return isinstance(indices, Tensor) and fixed and not in_python


def collate(engine: Engine, name: str, indices: object, out: object) -> object:
    """`Store.collate` as `torch.compile` sees it."""
    if out is None:
        # The compiler merges calls with equal arguments, but no two empty tensors are equal to it.
        call = torch.empty(0, device=engine.device) if engine.random else None
        return engine.assemble(torch.ops.fastbatch.collate(indices, name, call), None)
    contents = refill.contents_of(engine, out)
    torch.ops.fastbatch.collate_into(indices, name, contents.tensors(len(engine.table.columns)))
    contents.belong_to(engine.origin)
    return out


def _find(name: str) -> Engine:
    if (engine := _engines.get(name)) is None:
        raise RuntimeError(
            "This code was compiled for a store that is gone, or of another process."
        )
    return engine


def _collate(indices: Tensor, store: str, call: Tensor | None = None) -> list[Tensor]:
    engine = _find(store)
    engine.read()
    return engine.outputs(indices, engine.draws_for(indices))[0]


def _collate_fake(indices: Tensor, store: str, call: Tensor | None = None) -> list[Tensor]:
    table = _find(store).table
    shapes = [table.fixed_shape(c, indices.shape) for c in table.columns]
    return [
        torch.empty_strided(
            shape, strides(shape, c.channels_last), dtype=c.dtype, device=table.device
        )
        for c, shape in zip(table.columns, shapes, strict=True)
    ]


def _collate_into(indices: Tensor, store: str, out: list[Tensor]) -> None:
    engine = _find(store)
    engine.read()
    refill.fill(engine, indices, out)


_library.impl("collate", _collate, "CompositeExplicitAutograd")
_library.impl("collate_into", _collate_into, "CompositeExplicitAutograd")
torch.library.register_fake("fastbatch::collate", _collate_fake, lib=_library)
torch.library.register_fake(
    "fastbatch::collate_into", lambda indices, store, out: None, lib=_library
)
