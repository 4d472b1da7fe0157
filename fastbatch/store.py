"""A packed dataset, which turns indices into batches."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _is_tracing as is_tracing
from torch.compiler import is_dynamo_compiling

from . import ops
from .base import addresses, backends, host_indices, memory
from .base.arguments import (
    Device,
    Indices,
    Requested,
    as_device,
    as_indices,
    integer,
    lie_on_device,
)
from .kernels import cpu, cuda, reference
from .kernels.order import Run
from .kernels.table import DENSE, Collator, Column, Plan, Table, dtype_name
from .padding.batches import padded_objects
from .padding.padder import Padders
from .padding.refill import Contents
from .schema import columns as encoding
from .schema import cutting, overflow
from .schema.nodes import Assemble
from .schema.origin import Origin
from .schema.recipe import Context, Packed, Recipe, assembler

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from .kernels import gpu

_PICKLE_FORMAT = 2  # 1 has no conversions or sequences
_PICKLABLE = {
    *(*cpu.NUMBERS, torch.bool, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
}


class Store:
    """A dataset packed into a few flat tensors on one device. `pack` and `use` make one.

    A store never changes, and several threads may collate from it at once.

    >>> store = fastbatch.pack(torch.tensor([10, 20, 30]))
    >>> store.collate([2, 0]), len(store), store.backend
    (tensor([30, 10]), 3, 'cpu')
    """

    def __init__(
        self, table: Table, recipe: Recipe, backend: str | None, parent: Store | None = None
    ) -> None:
        self._table, self._recipe, self._asked = table, recipe, backend
        self._token = object()  # stands for this store where it must not be kept alive
        self._assemble = assembler(recipe, table.device)
        self._planned = self._packed.planned
        arguments = table, self._planned, None if parent is None else parent._collator
        with torch.inference_mode(False):
            chosen = backend if parent is None else parent.backend
            self._backend, made = backends.start(
                chosen, table.device, lambda kernels: kernels.Collator(*arguments)
            )
        self._collator: Collator = made
        self._gpu: gpu.Collator | None = made if self._backend == "triton" else None
        self._origin: Origin = Origin(self._packed) if parent is None else parent._origin
        self._padders = Padders(self._packed, self._collator, self._gpu, self._origin)
        # What makes a batch of the kernel's outputs and its plan.
        self._finish = _checked(self._assemble, recipe) if recipe.limits else self._assemble
        self._name = ops.name(self)

    @property
    def device(self) -> torch.device:
        """Where the data are, and where batches are made."""
        return self._table.device

    @property
    def backend(self) -> str:
        """The kernels in use: "triton", "cpu" or "torch"."""
        return self._backend

    @property
    def nbytes(self) -> int:
        """The bytes of the packed tensors, shared ones once. A subset has all of its parent's."""
        return addresses.nbytes(c.data for c in self._table.columns) + self._table.offsets.nbytes

    def __len__(self) -> int:
        return self._table.size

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
            return self._traced(indices, out)
        if is_tracing():
            raise RuntimeError("torch.jit.trace cannot record collate. Trace the model alone.")
        if out is not None:
            return self._refill(indices, out)
        if (
            type(indices) is Tensor
            and indices.dtype is torch.int64
            and indices.dim() == 1
            and indices.is_contiguous()
            and (address := indices.data_ptr())  # or else they are empty, or freed
        ):
            if self._gpu is None:
                if indices.is_cpu:
                    return self._finish(*self._collator.collate(indices))
            elif self._planned:
                return self._finish(*self._sampled(self._gpu, indices))
            elif indices.device == self._table.device and not address % 8:
                return self._assemble(self._gpu.gather(indices), None)
        return self._collate(indices)

    def subset(self, indices: Indices) -> Store:
        """Return a store of these samples, in this order, that shares this one's memory.

        >>> fastbatch.pack(torch.tensor([10, 20, 30])).subset([2, 1]).collate([0])
        tensor([30])
        """
        chosen = as_indices(indices).cpu()
        if chosen.dim() != 1:
            raise ValueError(f"A subset takes indices of shape [N], not {list(chosen.shape)}.")
        chosen, outer = reference.resolve(chosen, len(self)), self._table.selection
        table = self._table._replace(selection=chosen if outer is None else outer[chosen])
        return Store(table, self._recipe, self._asked, parent=self)

    def to(self, device: Device) -> Store:
        """Return this store on `device`: itself if it is there, else a copy.

        A subset takes along all the memory that it shares.
        """
        return self._repacked(as_device(device), None, copy=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file with no pickle in it, which `fastbatch.load` opens.

        An old file is replaced in one step, or not at all. A subset saves its own samples.
        """
        from .files.writing import Layout

        Layout(cutting.smallest(self._readable(), range(len(self)))).write(path)

    def save_shards(
        self, folder: str | os.PathLike[str], max_bytes: int = 2**30, *, overwrite: bool = False
    ) -> list[Path]:
        """Save runs of consecutive samples as files of at most `max_bytes`, for `ShardLoader`.

        Returns their paths, in order. Shards that are in `folder` already are an error, unless
        `overwrite` says to replace them all. After an error or a kill, one of the sets is whole.
        """
        from .files.splitting import save_shards

        return save_shards(
            self._readable(), folder, integer("max_bytes", max_bytes, 1, 2**63), overwrite
        )

    def dataloader(
        self, batch_size: int = 1, shuffle: bool | None = False, **options: Any
    ) -> DataLoader[Any]:
        """Return a true `DataLoader` over this store, for code that insists on one.

        It takes `DataLoader`'s options and uses torch's samplers, so Fabric and Accelerate can
        shard it. That costs Python for each index, which `Loader` does not.

        >>> list(fastbatch.pack(torch.tensor([10, 20, 30])).dataloader(2))
        [tensor([10, 20]), tensor([30])]
        """
        from .adapter import dataloader

        return dataloader(self, batch_size, shuffle, options)

    def check(self) -> None:
        """Wait for the device, then raise `IndexError` if a kernel has flagged a bad index."""
        if self._gpu is not None:
            cuda.synchronize(self.device)
            self._gpu.poll()

    def __repr__(self) -> str:
        head = f"{len(self):,} samples, {self.nbytes:,} bytes, {self.device}, {self.backend!r}"
        lines = [
            f"  {c.name}: {dtype_name(c.data.dtype)}{list(c.data.shape)}, {c.data.nbytes:,} bytes"
            for c in self._table.columns
            if c.has_data
        ]
        lines += [f"  {name}: Python objects, on the host" for name in self._recipe.object_names]
        return "\n".join([f"Store({head})", *lines])

    def __getstate__(self) -> dict[str, Any]:
        """Plain containers and tensors: no address, and no class of ours that might move."""
        return {
            "format": _PICKLE_FORMAT,
            "columns": list(map(_column_state, _picklable(self._readable().table))),
            "offsets": self._table.offsets,
            "selection": self._table.selection,
            "anchor": torch.empty(0, device=self.device),  # follows torch.load's map_location
            "device": str(self.device),
            "recipe": self._recipe.state(),
            "backend": self._asked,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"This store was pickled in format {state['format']}, and this fastbatch reads up "
                f"to {_PICKLE_FORMAT}. Upgrade fastbatch."
            )
        device, selection = state["anchor"].device, state["selection"]
        columns = [encoding.decode(column, column["data"]) for column in state["columns"]]
        table = Table(
            memory.place(columns, device),
            state["offsets"].cpu(),
            device,
            None if selection is None else selection.cpu(),
        )
        backend = _carried(state["backend"], torch.device(state["device"]), device)
        Store.__init__(self, table, Recipe.from_state(state["recipe"]), backend)

    @property
    def _packed(self) -> Packed:
        return Packed(self._table, self._recipe)

    def _readable(self) -> Packed:
        """The contents, for code that reads the data on the current stream."""
        self._collator.prepare()
        return self._packed

    def _repacked(self, device: torch.device, backend: str | None, *, copy: bool) -> Store:
        if device == self.device and backend in (None, self.backend) and not copy:
            return self
        columns = self._readable().table.columns
        columns = memory.place(columns, device, copied=range(len(columns)) if copy else ())
        backend = backend or _carried(self._asked, self.device, device)
        return Store(self._table._replace(columns=columns, device=device), self._recipe, backend)

    def _unshared(self) -> Store:
        """This store, or one with copies of the tensors that somebody else could still write."""
        columns = self._table.columns
        held = addresses.held_elsewhere([column.data for column in columns])
        if not (shared := [i for i in held if columns[i].level == DENSE]):  # as no others are
            return self
        columns = memory.place(self._readable().table.columns, self.device, copied=shared)
        return Store(self._table._replace(columns=columns), self._recipe, self._asked)

    def _batches(self, run: Run) -> Iterator[Any]:
        """Yield the batches of a run over this store's samples, with no tensor of indices."""
        return itertools.starmap(self._finish, self._collator.batches(run))

    def _collate(self, indices: Indices, finish: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Collate indices of any kind, and pass each output through `finish`."""
        if type(indices) is list and finish is None:
            made = self._collator.collate_list(indices)
            if made is not None:
                return self._finish(*made)
        outputs, plan = self._outputs(indices)
        return self._finish(outputs if finish is None else list(map(finish, outputs)), plan)

    def _outputs(self, indices: Indices) -> tuple[list[Tensor], Plan | None]:
        tensor = as_indices(indices)
        shape = tensor.shape
        if len(shape) != 1 and self._planned:
            raise ValueError(
                f"Graphs and Python objects take indices of shape [B], not {list(shape)}. "
                "Pass indices.flatten(), or call collate once for each row."
            )
        plan: Plan | None = None
        if self._gpu is None or not lie_on_device(indices, self.device):
            outputs, plan = self._collator.collate(tensor.cpu().view(-1))
        elif self._planned:
            outputs, plan = self._sampled(self._gpu, tensor)
        else:
            outputs = self._gpu.gather(tensor.to(self.device))
        if len(shape) != 1:  # in place: a view would not own its storage
            outputs = [out.resize_(*shape, *out.shape[1:]) for out in outputs]
        return outputs, plan

    def _refill(self, indices: Indices, out: Any) -> Any:
        objects = self._recipe.objects
        contents = Contents(objects).read(self._recipe.tree, out)
        plan = self._padders.fill(indices, contents.tensors(len(self._table.columns)))
        contents.belong_to(self._origin)
        for node, parent, key in contents.lists:
            items = padded_objects(node, Context(objects, self.device))([], plan)
            if isinstance(parent[key], list):
                parent[key][:] = items
            else:
                parent[key] = items
        return out

    def _traced(self, indices: Any, out: Any) -> Any:
        """What `torch.compile` sees: an operator if shapes are fixed, and else a graph break."""
        if (
            not isinstance(indices, Tensor)
            or self._recipe.object_names
            or (out is None and self._planned)
        ):
            return torch.compiler.disable(self.collate)(indices, out=out)
        if out is None:
            return self._assemble(torch.ops.fastbatch.collate(indices, self._name), None)
        contents = Contents(self._recipe.objects).read(self._recipe.tree, out)
        torch.ops.fastbatch.collate_into(
            indices, self._name, contents.tensors(len(self._table.columns))
        )
        contents.belong_to(self._origin)
        return out

    def _sampled(self, kernel: gpu.Collator, indices: Tensor) -> tuple[list[Tensor], Plan]:
        """Collate contiguous int64 `[B]` indices: with no wait, if a Sampler made them."""
        twin = host_indices.find(id(indices))
        if twin is not None and not indices._version:
            chunk, (offset, count, address, plan) = twin.chunk, twin.place
            # `indices.data = ...` leaves the version alone.
            if indices.data_ptr() == address and indices.numel() == count:
                ours = chunk.planned_for is self._token
                if ours or chunk.device == self._table.device:
                    chunk.fence.join()
                    host = chunk.on_host.data_ptr() + offset
                    return kernel.collate_at(host, count, address, plan if ours else 0)
        return kernel.collate(as_indices(indices.cpu()))


def _checked(assemble: Assemble, recipe: Recipe) -> Assemble:
    """Refuse a batch in which a narrow index type has wrapped round."""
    limits, safe = recipe.limits, overflow.safe_batch_size(recipe.limits)

    def finish(outputs: list[Tensor], plan: Any) -> Any:
        if plan.slots > safe:
            overflow.check(limits, plan)
        return assemble(outputs, plan)

    return finish


def _picklable(table: Table) -> list[Column]:
    """torch.save refuses two dtypes over one storage, and the user's tensor may be saved too."""
    viewed = [i for i, c in enumerate(table.columns) if c.data.dtype not in _PICKLABLE]
    return list(memory.place(table.columns, table.device, copied=viewed))


def _column_state(column: Column) -> dict[str, Any]:
    """torch cannot unpickle uint16, float8 and their like, so those go as integers."""
    dtype = column.data.dtype
    data = column.data if dtype in _PICKLABLE else reference.as_words(column.data)
    return {**encoding.encode(column), "data": data}


def _carried(backend: str | None, old: torch.device, new: torch.device) -> str | None:
    """A chosen backend follows its store to any device that it can serve."""
    return backend if backend == "torch" or old.type == new.type else None
