"""What the server needs to know of torch's own loader, and of the datasets that it is given."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from ...base import addresses
from ...base.arguments import is_array, is_stock
from ...kernels.cpu.checks import Chosen
from ...kernels.torch_internals import AnyLoader, address_of, collate_rules
from ...schema.builder import Options
from ...sources import stock
from ...sources.graph_dicts import Graphs
from ...sources.own_transforms import leaves_of
from ...sources.reading import is_map_style
from .. import vision
from . import sources
from .costs import BYTES, Costs, concatenated
from .rules import Look, NotServedError, Source

_PACK = 60  # to pack anything at all, in the unit of costs.py


class TorchRules:
    """The `Rules` of rules.py."""

    library = "torch"
    shares_tensors = True
    forget = staticmethod(sources.forget)

    def require_stock_collation(self, loader: AnyLoader) -> None:
        if loader.collate_fn is not default_collate and loader.batch_sampler is not None:
            raise NotServedError(
                "The loader has a collate_fn of its own. If that pads sequences, use "
                "fastbatch.Loader(..., pad_values=...)."
            )

    def options(self, loader: AnyLoader, freeze: bool) -> Options:
        return Options(freeze=freeze, repair=False, share_objects=True, freezes_all=freeze)

    def source_of(self, dataset: Any, rows: Tensor | None, look: Look) -> Source:
        source = _source_of(dataset, rows, look)
        return source._replace(versions=(*source.versions, *collate_rules.items()))

    def costs_of(self, dataset: Any, freeze: bool) -> Costs:
        size = len(dataset)
        if isinstance(dataset, Subset):
            inner = self.costs_of(dataset.dataset, freeze)
            return inner._replace(look=inner.look + size / 100, sample=inner.sample + 1 / 200)
        if isinstance(dataset, ConcatDataset):
            return concatenated(dataset, lambda part: self.costs_of(part, freeze))
        if (tensors := _tensors_of(dataset)) is not None:
            copied = sum(t.nbytes for t in tensors if not _is_shareable(t, None)) / BYTES
            key = tuple(map(id, tensors))
            return Costs(copied / 2, _PACK + 4 * copied, copied / size, key, len(tensors) / 18)
        if isinstance(dataset, list | tuple):
            sizes = list(map(_nbytes, leaves_of(dataset[0])))
            work, each = sum(1 if nbytes else 1 / 5 for nbytes in sizes), sum(sizes) / BYTES
            look, pack = size * (work / 128 + each / 2), _PACK + size * (work / 4 + 4 * each)
            return Costs(look, pack, each, (id(dataset), size), work / 50)
        held = [dataset] if is_array(dataset) else list(getattr(dataset, "__dict__", {}).values())
        copied = sum(map(_nbytes, held)) / BYTES
        look = copied / 2 + sum(len(value) for value in held if isinstance(value, list)) / 100
        # Reading a sample may take any time, but then packing takes it too.
        pack = _PACK + 4 * copied + (0 if is_array(dataset) else size / 4)
        return Costs(0 if freeze else look, pack, copied / size, (id(dataset), size), 1 / 10)

    def same_batch(self, ours: object, theirs: object) -> bool:
        return stock.are_same(ours, theirs)

    def samples_in(self, batch: object) -> int:
        sized = (v for v in leaves_of(batch) if isinstance(v, Tensor) and v.dim())
        return len(next(sized, batch if isinstance(batch, Sized) else [batch]))


def _nbytes(value: object) -> int:
    dense = is_array(value) or (isinstance(value, Tensor) and value.layout is torch.strided)
    return value.nbytes if dense else 0  # type: ignore[attr-defined]


def _tensors_of(dataset: Any) -> tuple[Tensor, ...] | None:
    """Those whose rows are the samples, if that is all that the dataset is."""
    tensors = dataset.tensors if is_stock(dataset, TensorDataset) else (dataset,)
    return tuple(tensors) if all(isinstance(tensor, Tensor) for tensor in tensors) else None


def _is_shareable(tensor: Tensor, device: torch.device | None) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return plain and tensor.dim() > 0 and addresses.is_ready(tensor, device or tensor.device)


def _source_of(dataset: Any, rows: Tensor | None, look: Look) -> Source:
    kind = type(dataset).__name__
    if (tensors := _tensors_of(dataset)) is not None:
        return _of_tensors(dataset, tensors, rows, look)
    if is_stock(dataset, list) or type(dataset) is tuple or is_array(dataset):
        watch = sources.watch_of(dataset, look, size := len(dataset), look.probes(size, rows))
        # To `pack`, a tuple is columns.
        whole = (lambda: list(dataset)) if type(dataset) is tuple else lambda: dataset
        untouched = functools.partial(watch.untouched, dataset)
        return Source((watch,), whole, size, rows, False, watch.nbytes, None, untouched)
    if isinstance(dataset, Graphs):
        raise NotServedError("torch's loader cannot join Graphs. Use fastbatch.Loader for them.")
    if vision.is_in_memory(dataset):
        return sources.by_attributes(dataset, rows, look, "torch")
    if not is_map_style(dataset):
        raise NotServedError(f"{kind} is not a map-style dataset, so it cannot be read ahead.")
    reason = f"{kind} reads its samples in a way of its own."
    return sources.unknown(dataset, rows, look, "torch", reason)


def _of_tensors(
    dataset: Any, tensors: tuple[Tensor, ...], rows: Tensor | None, look: Look
) -> Source:
    """Where the store will share the tensors, it has every edit, and their bytes need no look."""
    size, own = len(dataset), dataset is not tensors[0]
    probes = functools.cache(lambda: look.probes(size, rows))
    watches = [
        None
        if look.shares and _is_shareable(t, look.device)
        else sources.watch_of(t, look, size, probes())
        for t in tensors
    ]
    stamps = [watch or _stamp(t) for watch, t in zip(watches, tensors, strict=True)]
    copied = [(watch, t) for watch, t in zip(watches, tensors, strict=True) if watch]
    shared = [t for watch, t in zip(watches, tensors, strict=True) if not watch]
    then = list(map(Tensor.data_ptr, shared))

    def untouched(chosen: Chosen) -> bool:
        now = dataset.tensors if own else tensors
        if len(now) != len(tensors) or not all(map(operator.is_, now, tensors)):
            return False
        for watch, tensor in copied:
            if not watch.untouched(tensor, chosen):
                return False
        return list(map(Tensor.data_ptr, shared)) == then

    versions = own, *stamps
    stores: collections.deque[object] | None = sources.stores_of(dataset, versions) if own else None
    nbytes = sum(watch.nbytes for watch, _ in copied)
    return Source(versions, lambda: dataset, size, rows, False, nbytes, stores, untouched)


def _stamp(tensor: Tensor) -> object:
    """The store keeps the storage alive, so no other tensor can get the same stamp."""
    return addresses.view_of(tensor), address_of(tensor.untyped_storage()), tensor.requires_grad
