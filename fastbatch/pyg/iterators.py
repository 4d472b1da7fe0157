"""What `iter(loader)` returns under `register`."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
import operator
from typing import Any

import torch
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..base.arguments import as_indices
from ..kernels import cuda
from ..store import Store, engine_of
from .costs import TooCostlyError, Usage
from .serving import Request, Server
from .sources import NotServedError

LEFT_ALONE = "fastbatch leaves a DataLoader on PyG's own path. {}"
_EDITED_IN_EPOCH = (
    "The dataset was edited during an epoch, so PyG collates the rest of that epoch. "
    "Edit it between epochs to keep the speed."
)


class StoreIterator(_BaseDataLoaderIter):
    """Takes indices from the loader's sampler exactly when torch would, and batches from a store.

    The base class draws the workers' seed as for any loader. With workers, torch reads the sampler
    ahead, which decides where its random numbers fall among the model's.

    Given no store, it lets PyG collate until the pass has gone on long enough to pay for one.
    """

    def __init__(
        self, loader: Any, server: Server, usage: Usage, served: tuple[Store, Request] | None
    ) -> None:
        super().__init__(loader)
        self._server, self._usage, self._waiting = server, usage, None if served else loader
        self._store: Store | None = None
        self._depth = loader.num_workers and loader.num_workers * loader.prefetch_factor
        self._ahead: collections.deque[Any] = collections.deque()
        if served is not None:
            self._adopt(*served)
        if self._depth:
            self._reset(loader, first_iter=True)

    def _adopt(self, store: Store, request: Request) -> None:
        self._store, self._packed_as = store, (request.key, request.rows)
        # A worker would have its own copy of the dataset, which no later edit reaches.
        leaves = [] if self._depth else request.leaves
        self._checks = [source.untouched for source, _ in leaves if source.untouched]
        self._notes = [(s.note_served, start, s.size) for s, start in leaves if s.note_served]
        self._copies = bool(self._depth) and engine_of(store).recipe.shares_objects
        self._finish = cuda.pin if self._pin_memory and store.device.type == "cpu" else None

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start a pass. torch calls this for each later one if the workers are persistent."""
        super()._reset(loader, first_iter)
        if not first_iter and self._is_outdated(loader):
            self._server.warn(
                "The dataset was edited, but persistent workers would not see that, so fastbatch "
                "serves it as it was. Pass persistent_workers=False to train on the edits."
            )
        self._ahead.clear()
        for _ in range(self._depth):
            self._read_ahead()

    def __next__(self) -> Any:
        if not self._depth:
            indices = self._next_index()
        elif self._ahead:
            indices = self._ahead.popleft()
            self._read_ahead()
        else:
            raise StopIteration
        self._num_yielded += 1
        if self._store is None and self._usage.is_due():
            self._look()
        if (store := self._store) is None:
            self._usage.collated(operator.length_hint(indices))
            return self._from_pyg(indices)
        for untouched in self._checks:
            if not untouched():
                return self._from_pyg(indices, _EDITED_IN_EPOCH)
        try:
            batch = engine_of(store).collate(indices, self._finish)
        except (IndexError, TypeError, ValueError) as error:
            return self._from_pyg(indices, f"PyG collates a batch that fastbatch refuses: {error}")
        self._usage.served(operator.length_hint(indices))
        if self._notes:
            self._note_served(indices, len(store))
        return copy.deepcopy(batch) if self._copies else batch

    def _look(self) -> None:
        try:
            self._adopt(*self._server.serve(self._waiting, self._usage.before_packing))
        except TooCostlyError:
            return
        except NotServedError as refusal:
            self._server.warn(LEFT_ALONE.format(refusal))
            self._usage.next_look = math.inf

    def _from_pyg(self, indices: Any, reason: str | None = None) -> Any:
        if reason is not None:
            self._server.warn(reason)
        batch = _MapDatasetFetcher(self._dataset, True, self._collate_fn, False).fetch(indices)
        return moved(pin_memory(batch) if self._pin_memory else batch, self._server.device)

    def _note_served(self, indices: Any, length: int) -> None:
        rows = self._packed_as[1]
        with torch.inference_mode(False):
            chosen = as_indices(indices).cpu()
            chosen = chosen % length if rows is None else rows[chosen]
            for note, start, size in self._notes:
                if len(own := chosen[(chosen >= start) & (chosen < start + size)]):
                    note(own - start)

    def _read_ahead(self) -> None:
        with contextlib.suppress(StopIteration):
            self._ahead.append(self._next_index())

    def _is_outdated(self, loader: Any) -> bool:
        """False if the passes are too short to pay for a look."""
        try:
            self._usage, looks = self._server.begin(loader)
            return looks and not self._server.request(loader, _refuse).same_as(*self._packed_as)
        except (NotServedError, TooCostlyError):
            return True


def _refuse() -> None:
    raise TooCostlyError


class StockIterator:
    """The stock iterator, with its batches moved to a device, and counted."""

    def __init__(self, stock: Any, device: torch.device | None, usage: Usage | None = None) -> None:
        self._stock, self._device, self._usage = stock, device, usage

    def __iter__(self) -> StockIterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._stock)
        if self._usage is not None:
            self._usage.collated(getattr(batch, "num_graphs", 1))
        return moved(batch, self._device)

    def __len__(self) -> int:
        return len(self._stock)

    def _reset(self, loader: Any) -> None:
        self._stock._reset(loader)


def moved(batch: Any, device: torch.device | None) -> Any:
    if device is None:
        return batch
    if isinstance(batch, dict):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch.to(device) if hasattr(batch, "to") else batch
