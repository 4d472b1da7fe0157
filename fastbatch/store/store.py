"""A packed dataset, which turns indices into batches."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from ..base import addresses, backends
from ..base.arguments import BaseDataset, Device, Indices, Requested, as_device, as_indices, integer
from ..formats import pickling, splitting, writing
from ..kernels.cpu import HOST
from ..kernels.python.plan import resolve
from ..kernels.table import Column, Table, dtype_name
from ..kernels.torch_internals import is_tracing
from ..schema import cutting, nesting
from ..schema.recipe import Packed
from ..stages.transforms.applying import transforms_in
from ..stages.transforms.saving import without_transforms
from . import adapter, ops, refill
from .engine import Engine

NO_TRACING = "torch.jit.trace cannot record collate. Trace the model alone."


class _OnDemand:
    """The engine of a store whose file is yet to be read. Any other has it as an attribute."""

    def __get__(self, store: Store | None, owner: type) -> Any:
        if store is None:
            return self
        state = vars(store)
        state["_schema"].read()
        return state.setdefault("_engine", state["_schema"])


class Store(BaseDataset):
    """A dataset packed into a few flat tensors on one device. `pack` and `use` make one.

    A store never changes, and several threads may collate from it at once.

    >>> store = fastbatch.pack(torch.tensor([10, 20, 30]))
    >>> store.collate([2, 0]), len(store), store.backend
    (tensor([30, 10]), 3, 'cpu')
    """

    _engine = cast(Engine, _OnDemand())

    def __init__(self, engine: Engine) -> None:
        self._name, self._schema = ops.register(engine), engine  # for what needs no data
        if engine.unread is None:
            self._engine = engine

    @property
    def device(self) -> torch.device:
        """Where batches are made. The data are there too, unless they are resident on the host."""
        return self._schema.device

    @property
    def backend(self) -> str:
        """The kernels in use: "triton", "cpu" or "torch"."""
        return self._schema.backend

    @property
    def nbytes(self) -> int:
        """The bytes of the packed tensors, shared ones once. A subset has all of its parent's."""
        tables = list(nesting.tables_of(self._schema.source))
        rows = [t.selection for t in tables[1:] if t.selection is not None]
        data = [column.data for table in tables for column in table.columns]
        return addresses.nbytes([*data, *rows, *(table.offsets for table in tables)])

    def __len__(self) -> int:
        return self._schema.table.size

    def __getitem__(self, index: Any) -> Any:
        """Return one sample, in new tensors on the device. A slice or indices give a `subset`.

        A number comes as a tensor of no dimension, and a sequence without its padding.

        >>> fastbatch.pack((torch.eye(2), ["a", "b"]))[-1]
        (tensor([0., 1.]), 'b')
        """
        if isinstance(index, slice):
            return self.subset(range(len(self))[index])
        if isinstance(index, Sequence) or getattr(index, "ndim", 0) > 0:
            return self.subset(index)
        return self._engine.sample(int(resolve(as_indices([index]), len(self))))

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self, indices)

    def collate(self, indices: Indices, *, out: Any = None) -> Any:
        """Return the batch that torch's or PyG's loader would make of these samples.

        `indices` are `[B]`, or of any shape for dense data: `[B, K]` gives `[B, K, ...]`. On a
        GPU this is one launch. It waits for the GPU only for graphs or strings whose indices are
        on the device and not from a `Sampler`.

        `out` is a batch to refill in place and return: a dense one of as many rows, or one from a
        `Loader` with `pad=True`, which takes up to its `batch_size`. Nothing is allocated, and only
        strings wait for the GPU. Device indices for graphs or sequences cost one more launch.
        """
        if is_dynamo_compiling():
            if ops.can_trace(self._schema, indices, out):
                return ops.collate(self._schema, self._name, indices, out)
            return torch.compiler.disable(self.collate)(indices, out=out)
        engine = self._engine
        if is_tracing():
            raise RuntimeError(NO_TRACING)
        if out is not None:
            return refill.refill(engine, indices, out)
        if (
            type(indices) is Tensor
            and engine.direct
            and indices.dtype is torch.int64
            and indices.dim() == 1
            and indices.is_contiguous()
            and (address := indices.data_ptr())  # or else they are empty, or freed
            and not address % 8
            and (indices.device == engine.device if engine.reads_device_indices else indices.is_cpu)
        ):
            return engine.finish(*engine.outputs_of(indices))
        return engine.collate(indices)

    def subset(self, indices: Indices) -> Store:
        """Return a store of these samples, in this order, that shares this one's memory.

        >>> fastbatch.pack(torch.tensor([10, 20, 30])).subset([2, 1]).collate([0])
        tensor([30])
        """
        chosen = as_indices(indices).cpu()
        if chosen.dim() != 1:
            raise ValueError(f"A subset takes indices of shape [N], not {list(chosen.shape)}.")
        return Store(self._engine.subset(resolve(chosen, len(self))))

    def to(self, device: Device) -> Store:
        """Return this store on `device`: itself if it is there, else a copy.

        A subset takes along all the memory that it shares.
        """
        return store_of(self._engine.moved(as_device(device), None), self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file with no pickle in it, which `fastbatch.load` opens.

        An old file is replaced in one step, or not at all. A subset saves its own samples.
        """
        writing.Layout(cutting.smallest(self._to_save(), range(len(self)))).write(path)

    def save_shards(
        self, folder: str | os.PathLike[str], max_bytes: int = 2**30, *, overwrite: bool = False
    ) -> list[Path]:
        """Save runs of consecutive samples as files of at most `max_bytes`, for `ShardLoader`.

        Returns their paths, in order. Shards that are in `folder` already are an error, unless
        `overwrite` says to replace them all. After an error or a kill, one of the sets is whole.
        """
        return splitting.save_shards(
            self._to_save(),
            folder,
            integer("max_bytes", max_bytes, 1, 2**63),
            overwrite,
        )

    def _to_save(self) -> Packed:
        packed = self._engine.readable()
        packed = nesting.placed(packed, HOST) if packed.table.on_host else packed
        return without_transforms(nesting.flattened(packed))

    def dataloader(
        self, batch_size: int = 1, shuffle: bool | None = False, **options: Any
    ) -> DataLoader[Any]:
        """Return a true `DataLoader` over this store, for code that insists on one.

        It takes `DataLoader`'s options and uses torch's samplers, so Fabric and Accelerate can
        shard it. That costs Python for each index, which `Loader` does not.

        >>> list(fastbatch.pack(torch.tensor([10, 20, 30])).dataloader(2))
        [tensor([10, 20]), tensor([30])]
        """
        return adapter.dataloader(
            len(self), self.collate, self.device, batch_size, shuffle, options
        )

    def check(self) -> None:
        """Wait for the device, then raise `IndexError` if a kernel has flagged a bad index."""
        self._engine.collator.check()

    def __repr__(self) -> str:
        tables = nesting.tables_of(self._schema.source)
        saved = {addresses.view_of(c.data): _saved(c) for table in tables for c in table.columns}
        sizes = _sizes(self.nbytes, sum(saved.values()))
        head = f"{len(self):,} samples, {sizes}, {self.device}, {self.backend!r}"
        head += ", resident on the host" * self._schema.table.on_host
        lines = [
            f"  {c.name}: {_stored_as(c, table)}, {_sizes(addresses.nbytes([c.data]), _saved(c))}"
            for table in nesting.tables_of(self._schema.source)
            for c in table.columns
            if c.has_data
        ]
        lines += [
            f"  {name}: Python objects, on the host" for name in self._schema.recipe.object_names
        ]
        lines += [
            f"  {n.name}: transformed by {n.summary}"
            for n in transforms_in(self._schema.source.recipe.tree)
            if n.summary
        ]
        return "\n".join([f"Store({head})", *lines])

    def __copy__(self) -> Store:
        return Store(self._engine)

    def __getstate__(self, sent: bool = False) -> dict[str, object]:
        """Plain containers and tensors: no address, and no class of ours that might move."""
        return {
            **pickling.state_of(self._engine.readable(), sent),
            "anchor": torch.empty(0, device=self.device),  # follows torch.load's map_location
            "device": str(self.device),
            "backend": self._engine.asked,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = state["anchor"].device
        backend = backends.carried(state["backend"], torch.device(state["device"]), device)
        Store.__init__(self, Engine(pickling.from_state(state, device), backend))

    def __packed__(self) -> Packed:
        """For the lower layers, where it is a column. So named, it is not public."""
        return self._engine.readable()


ForkingPickler.register(Store, lambda s: (object.__new__, (Store,), s.__getstate__(sent=True)))

# The inside of a store, for the other parts of fastbatch.
engine_of: Callable[[Store], Engine] = operator.attrgetter("_engine")


def store_of(engine: Engine, data: object) -> Store:
    """`data` itself if it is the store of this engine, and else a new one."""
    return data if isinstance(data, Store) and engine_of(data) is engine else Store(engine)


def _stored_as(column: Column, table: Table) -> str:
    if column.row is not None:
        sizes = len(table.offsets) - 1, *"nn" * (column.side is not None), *column.row.shape
        return f"sparse {dtype_name(column.dtype)}[{', '.join(map(str, sizes))}]"
    if column.compact is not None:
        narrow = "one-hot " * bool(column.one_hot) + dtype_name(column.data.dtype)
        return f"{dtype_name(column.dtype)}{list(column.shape)} as {narrow}"
    return f"{dtype_name(column.data.dtype)}{list(column.data.shape)}"


def _saved(column: Column) -> int:
    """The bytes that a compact column delivers, less those that it stores."""
    if column.compact is None:
        return 0
    return math.prod(column.shape) * column.dtype.itemsize - column.data.nbytes


def _sizes(stored: int, saved: int) -> str:
    return f"{stored:,} bytes" + f" stored, {stored + saved:,} delivered" * bool(saved)
