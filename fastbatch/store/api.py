"""The ways to a store, and the default store for scripts with one dataset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, overload

import torch
from torch.compiler import is_dynamo_compiling

from ..base import host_indices
from ..base.arguments import Device, Indices, as_device
from ..formats import reading, upgrades
from ..formats.contents import SMALL, Contents
from ..formats.header import Path, naming
from ..kernels import cpu
from ..kernels.draws import Draws
from ..schema.builder import Options
from ..sources.sequences import paddings_of
from ..stages.dense import units_of
from ..stages.transforms.attaching import Transform
from .building import Target, build, one_of_each_shape, warn_of_python
from .engine import Engine
from .store import Store, engine_of, store_of

Resident: TypeAlias = Literal["host", "device"] | None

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
    transform: Transform | None = None,
    memory_format: torch.memory_format | None = None,
    pad_values: Mapping[Any, float] | None = None,
    padding_side: Literal["left", "right"] = "right",
    pad_to_multiple_of: int | None = None,
    dense: bool | Mapping[str, str] = False,
    pairwise: Iterable[str] | None = None,
    compact: bool = True,
    resident: Resident = None,
) -> Store:
    """Pack a dataset into a few flat tensors on one device, in time linear in its bytes.

    Args:
        data: A tensor or NumPy array `[N, ...]`; a list of samples, such as graphs; any map-style
            dataset, which is read once; a frame or a series of pandas, polars or Arrow; a Hugging
            Face `Dataset`; a `TensorDict`; a SciPy sparse matrix; `Graphs`; a `Store`; or a tuple,
            namedtuple or dict of such columns.
        device: `None` is where the data are; "auto" is the current GPU, or else the CPU.
        backend: "triton", "cpu" or "torch"; `None` picks by device.
        copy: Snapshot dense tensors and stores that are on the device already, not share them.
            Of a subset, only its own samples are copied.
        follow_batch: As for PyG's `DataLoader`.
        exclude_keys: Keys to leave out of graphs, dicts, dataclasses and tables.
        freeze: Keep one result of the dataset's own transform, or one draw of a random dataset,
            for all epochs. Without it that transform is applied as `transform` is, and before it.
        transform: torchvision's, PyG's or any other, for each sample of each batch, with new draws.
            Of a tuple it gets the first item. For dicts, it is a dict of transforms by key.
        memory_format: `torch.channels_last` lays out every `[B, C, H, W]` of a batch that way.
        pad_values: The keys that hold sequences, and what pads each to the longest of its batch.
        padding_side, pad_to_multiple_of: For those keys, as for `Ragged`.
        dense: Lay graphs out as `to_dense_batch` and `to_dense_adj` do: fields of nodes as
            `[B, longest, ...]`, with a `mask`, and `adj` and fields of edges as
            `[B, longest, longest, ...]`. A dict also says whether a field has rows for "nodes",
            "edges" or "graphs".
        pairwise: With `dense`, the keys of fields `[n, n, ...]`, which are padded on both axes.
        compact: Store all that is copied in the narrowest form that gives back the same bits.
        resident: "host" keeps the data in pinned host memory, from which the kernel gathers each
            batch onto the GPU `device`. "device" is the default, except for a store that is there.

    >>> fastbatch.pack((torch.zeros(100, 8), torch.arange(100))).collate([3, 5])[1]
    tensor([3, 5])
    """
    target = None if device is None else as_device(device)
    padding = pad_values, padding_side, pad_to_multiple_of
    options = options_of(follow_batch, exclude_keys, *padding, dense, pairwise, compact, resident)
    options = options._replace(freeze=freeze, augment="none" if freeze else "all")
    engine = build(data, options, Target(target, backend, copy, transform, memory_format))
    if engine.per_sample and (transform is not None or not isinstance(data, Store)):
        for row in one_of_each_shape(engine):
            engine.collate([row], None, Draws())  # so that it fails now, if it does
        warn_of_python(engine)
    return store_of(engine, data)


def options_of(
    follow_batch: Iterable[str] | None = None,
    exclude_keys: Iterable[str] | None = None,
    pad_values: Mapping[Any, float] | None = None,
    padding_side: str = "right",
    pad_to_multiple_of: int | None = None,
    dense: bool | Mapping[str, str] = False,
    pairwise: Iterable[str] | None = None,
    compact: bool = True,
    resident: Resident = None,
    **others: object,
) -> Options:
    """Check those of `pack`'s arguments that say how fields are collated."""
    keys = _keys_of("follow_batch", follow_batch), _keys_of("exclude_keys", exclude_keys)
    units, squares = units_of(dense), _keys_of("pairwise", pairwise)
    dense = isinstance(dense, Mapping) or bool(dense)
    if squares and not dense:
        raise ValueError("pairwise is for dense batches. Pass dense=True too.")
    paddings = paddings_of(pad_values, padding_side, pad_to_multiple_of)
    return Options(
        *keys,
        paddings=paddings,
        dense=dense,
        units=units,
        pairwise=squares,
        compact=bool(compact),
        on_host=_on_host(resident),
    )


def _on_host(resident: Resident) -> bool | None:
    if resident not in (None, "host", "device"):
        raise ValueError(f'resident must be "host" or "device", not {resident!r}.')
    return None if resident is None else resident == "host"


def _keys_of(name: str, keys: Iterable[str] | None) -> frozenset[str]:
    if isinstance(keys, str):  # PyG would take its letters for keys
        raise TypeError(f"{name} must be a list of keys. Pass [{keys!r}].")
    return frozenset(keys or ())


def load(
    path: Path,
    device: Device | None = None,
    verify: bool = False,
    *,
    backend: str | None = None,
    resident: Resident = None,
) -> Store:
    """Open a file that `Store.save` wrote. It holds no pickle, and nothing in it is run.

    On the CPU, which is the default, only the header and the offsets are read now. The data are
    read and compared with their checksums when the store is first used, or now with `verify`. A
    damaged file raises a `ValueError` that names it, as does one that changes under the store
    before it has its own copy. `resident` is as for `pack`.

    >>> fastbatch.pack({"x": torch.arange(3), "name": ["a", "b", "c"]}).save(path)
    >>> fastbatch.load(path, verify=True).collate([2, 0])
    {'x': tensor([2, 0]), 'name': ['c', 'a']}
    """
    target = cpu.HOST if device is None else as_device(device)
    on_host = _on_host(resident)
    engine = opened(path, now=verify or target != cpu.HOST or backend is not None)
    return Store(engine if engine.unread else engine.moved(target, backend, on_host=on_host))


def opened(path: Path, now: bool) -> Engine:
    """A file's engine, on the host. Unless the file is small, its data are read only if `now`."""
    file = Contents(path)
    packed = upgrades.packed(reading.packed_in(file), file.read)
    with naming(file.path), cpu.HOST:
        engine = Engine(packed, None)
    if not now and file.nbytes > SMALL:
        engine.unread = file.read
        return engine
    file.read()
    with naming(file.path), torch.inference_mode(False), cpu.HOST:
        if packed.table.size and reading.first_batch_bytes(packed.table) <= SMALL:
            engine.collate([0])  # shows at once whether the recipe's parts fit together
    return engine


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
