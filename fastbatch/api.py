"""The ways to a store, and the default store for scripts with one dataset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from .base import host_indices
from .base.arguments import Device, Indices, as_device
from .engine import Engine
from .files import reading
from .files.header import Path
from .kernels import cpu
from .packing import stock
from .packing.datasets import add_dataset
from .packing.reading import is_map_style
from .schema.builder import Builder, Options
from .store import Store, engine_of, repacked

_default: Store | None = None


def pack(
    data: object,
    *,
    device: Device | None = None,
    backend: str | None = None,
    copy: bool = False,
    follow_batch: Iterable[str] | None = None,
    exclude_keys: Iterable[str] | None = None,
    freeze: bool = False,
) -> Store:
    """Pack a dataset into a few flat tensors on one device, in time linear in its bytes.

    Args:
        data: A tensor or NumPy array `[N, ...]`; a list of samples, such as graphs; any map-style
            dataset, which is read once; a tuple, namedtuple or dict of such columns; or a `Store`.
        device: `None` is where the data are; "auto" is the current GPU, or else the CPU.
        backend: "triton", "cpu" or "torch"; `None` picks by device.
        copy: Snapshot dense tensors that are on the device already, rather than share them.
        follow_batch, exclude_keys: As for PyG's `DataLoader`.
        freeze: Keep one result of a transform, or one draw of a random dataset, for all epochs.
            Without it these are refused, except transforms known to be deterministic.

    >>> fastbatch.pack((torch.zeros(100, 8), torch.arange(100))).collate([3, 5])[1]
    tensor([3, 5])
    """
    target = None if device is None else as_device(device)
    follow, exclude = _keys("follow_batch", follow_batch), _keys("exclude_keys", exclude_keys)
    if isinstance(data, Store):
        if follow or exclude:
            raise ValueError(
                "follow_batch and exclude_keys act when a dataset is packed. Pass them with the "
                "dataset, not with its store."
            )
        return repacked(data, target or data.device, backend, copy)
    return build(data, Options(follow, exclude, freeze), target, backend, copy=copy)


def build(
    data: object,
    options: Options,
    device: torch.device | None,
    backend: str | None = None,
    *,
    copy: bool = False,
) -> Store:
    """`pack`, once its arguments are checked."""
    # With grad on, so that a sample that would carry a gradient is seen to.
    with torch.inference_mode(False), torch.enable_grad():
        builder = Builder(options)
        packed = builder.finish(add_dataset(builder, data), device, copy=copy)
    store = Store(Engine(packed, backend))
    if stock.own_rules() and is_map_style(data) and not isinstance(data, tuple | Mapping):
        stock.compare_rows(data, len(store), store.collate)
    return store


def _keys(name: str, keys: Iterable[str] | None) -> frozenset[str]:
    if isinstance(keys, str):  # PyG would take its letters for keys
        raise TypeError(f"{name} must be a list of keys. Pass [{keys!r}].")
    return frozenset(keys or ())


def load(
    path: Path, device: Device | None = None, verify: bool = False, *, backend: str | None = None
) -> Store:
    """Open a file that `Store.save` wrote. It holds no pickle, and nothing in it is run.

    On the CPU, which is the default, the file is mapped: only the offsets are read now. Replace or
    delete it freely while the store lives, but do not edit it in place.

    The header and the offsets are always checked. `verify` reads all the data to check them too.
    A damaged file raises a `ValueError` that names it.

    >>> fastbatch.pack({"x": torch.arange(3), "name": ["a", "b", "c"]}).save(path)
    >>> fastbatch.load(path, verify=True).collate([2, 0])
    {'x': tensor([2, 0]), 'name': ['c', 'a']}
    """
    target = cpu.HOST if device is None else as_device(device)
    with reading.packed_in(path, bool(verify)) as packed:
        engine = Engine(packed, None)
        if packed.table.size:  # shows at once whether the recipe's parts fit together
            engine.collate([0])
    return Store(engine.moved(target, backend))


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
        known = None if is_dynamo_compiling() else host_indices.find(id(indices))
        if known is not None and known.chunk.owner not in (None, engine_of(store).identity):
            raise ValueError(
                "These indices come from a Sampler over another store than the default one. "
                "Call collate(indices, store) with the store that you mean."
            )
    elif not isinstance(store, Store):
        raise TypeError(f"store must be a Store, not {type(store).__name__}. Call pack() on it.")
    return store.collate(indices, out=out)
