"""What `iter(loader)` returns under `register`."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...base.arguments import as_indices
from ...kernels import cuda
from ...kernels.draws import Draws
from ...kernels.torch_internals import AnyLoader, MappedIterator, SamplerIterator
from ...schema.containers import with_items
from ...sources.watching.parts import as_array
from ...sources.watching.wrappers import unmoved
from ...store.store import Store, engine_of
from .costs import TooCostlyError, Usage
from .rules import NotServedError
from .server import Request, Server

LEFT_ALONE = "fastbatch leaves a DataLoader on {}'s own path. {}"


def iterator_for(loader: AnyLoader, server: Server, stock: Callable[[AnyLoader], Any]) -> object:
    """Begin a pass: from a store if that is safe and pays. `stock` makes torch's own iterator."""
    try:
        usage, looks = server.begin(loader)
        if loader.persistent_workers:  # one iterator is for all passes
            return StoreIterator(loader, server, usage, server.serve(loader))
        with contextlib.suppress(TooCostlyError):
            if looks:
                served = server.serve(loader, usage.before_packing)
                return StoreIterator(loader, server, usage, served)
    except NotServedError as refusal:
        server.warn(LEFT_ALONE.format(server.rules.library, refusal))
        if server.device is None:
            return stock(loader)
        return MappedIterator(stock(loader), functools.partial(moved, device=server.device))
    if not loader.num_workers:
        return StoreIterator(loader, server, usage, None)

    def counted(batch: object) -> object:
        usage.collated(server.rules.samples_in(batch))
        return moved(batch, server.device)

    return MappedIterator(stock(loader), counted)


class StoreIterator(SamplerIterator):
    """Takes its batches from a store.

    Given none, it lets the loader collate until the pass has gone on long enough to pay for one.
    """

    def __init__(
        self, loader: AnyLoader, server: Server, usage: Usage, served: tuple[Store, Request] | None
    ) -> None:
        super().__init__(loader)
        self._server, self._usage, self._waiting = server, usage, None if served else loader
        self.store: Store | None = None
        self._position = 0  # for random transforms; it goes on through persistent workers' passes
        if served is not None:
            self._adopt(*served)

    def _adopt(self, store: Store, request: Request) -> None:
        self.store, self._rows = store, request.rows
        # A worker would have its own copy of the dataset, which no later edit reaches.
        leaves = [] if self.has_workers else request.leaves
        self._untouched = request.untouched() if leaves else None
        self._unmoved = unmoved(request.dataset) if leaves else None
        self._notes = [(s.note_served, start, s.size) for s, start in leaves if s.note_served]
        self._copies = self.has_workers and engine_of(store).recipe.shares_objects
        self._each = cuda.pin if self.pins and store.device.type == "cpu" else None

    def __next__(self) -> object:
        indices = self.next_indices()
        if self.store is None and self._usage.is_due():
            self._look()
        if (store := self.store) is None:
            self._usage.collated(operator.length_hint(indices))
            return self._from_stock(indices)
        if type(indices) is list and indices and isinstance(indices[0], tuple | list):
            return self._from_stock(indices)  # they are the dataset's own keys
        if self._untouched is not None and not self._is_untouched(indices):
            self._usage.collated(operator.length_hint(indices))
            return self._from_stock(indices)
        engine, draws = engine_of(store), None
        if engine.random:
            draws = Draws.of(self.seed, 0, self._position)
            self._position += operator.length_hint(indices, 1)
        try:
            batch = engine.collate(indices, self._each, draws)
        except (IndexError, TypeError, ValueError) as error:
            reason = (
                f"{self._server.rules.library} collates a batch that fastbatch refuses: {error}"
            )
            return self._from_stock(indices, reason)
        self._usage.served(operator.length_hint(indices))
        if self._notes:
            self._note_served(indices, len(store))
        return copy.deepcopy(batch) if self._copies else batch

    def _is_untouched(self, indices: list[int]) -> bool:
        assert self._untouched is not None
        try:
            rows = as_array(indices)
            return self._untouched(rows) and (self._unmoved is None or self._unmoved(rows))
        except (IndexError, TypeError, ValueError, OverflowError):  # the stock loader will say
            return False

    def _look(self) -> None:
        assert self._waiting is not None
        try:
            self._adopt(*self._server.serve(self._waiting, self._usage.before_packing))
        except TooCostlyError:
            return
        except NotServedError as refusal:
            self._server.warn(LEFT_ALONE.format(self._server.rules.library, refusal))
            self._usage.next_look = math.inf

    def _from_stock(self, indices: list[int], reason: str | None = None) -> object:
        if reason is not None:
            self._server.warn(reason)
        return moved(self.stock_batch(indices), self._server.device)

    def _note_served(self, indices: list[int], length: int) -> None:
        rows = self._rows
        with torch.inference_mode(False):
            chosen = as_indices(indices).cpu()
            chosen = chosen % length if rows is None else rows[chosen]
            for note, start, size in self._notes:
                if len(own := chosen[(chosen >= start) & (chosen < start + size)]):
                    note(own - start)


def moved(batch: object, device: torch.device | None) -> object:
    if device is None:
        return batch
    if isinstance(batch, Mapping) and not hasattr(batch, "to"):
        return with_items(batch, {key: moved(value, device) for key, value in batch.items()})
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        make: Callable[..., object] = type(batch)
        return make(*items) if hasattr(batch, "_fields") else make(items)
    return batch.to(device) if hasattr(batch, "to") else batch
