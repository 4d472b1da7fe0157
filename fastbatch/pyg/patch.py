"""Makes PyG's own `DataLoader` serve its batches from stores."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch_geometric.loader import DataLoader

from ..base.arguments import Device, as_device
from ..kernels.torch_internals import IteratorPatch, persistent_iterator
from ..serving.iterators import StoreIterator, iterator_for
from ..serving.rules import NotServedError
from ..serving.server import Server
from ..store import Store
from . import sources
from .rules import PygRules

_server: Server | None = None
_TOO_SHORT = (
    "Looking for edits in its dataset would take longer than PyG takes for the few batches of a "
    "pass. A pass that turns out long is served from then on. fastbatch.Loader needs no such look."
)


@dataclass(frozen=True)
class Status:
    """Which path a loader takes, and why. It is true if a store serves the loader."""

    served: bool
    reason: str
    store: Store | None = None

    def __bool__(self) -> bool:
        return self.served

    def __str__(self) -> str:
        return f"{'Served by fastbatch' if self.served else 'On the stock path'}. {self.reason}"


class Registration:
    """Undoes one `register` at the end of a `with` block."""

    def __init__(self, before: Server | None) -> None:
        self._before = None if before is None else _options_of(before)

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *error: object) -> None:
        if self._before is None:
            unregister()
        else:
            device, freeze, augment = self._before
            register(device, freeze, augment=augment)


def _options_of(server: Server) -> tuple[torch.device | None, bool, bool]:
    return server.device, server.freeze, server.augment


def register(
    device: Device | None = None, freeze: bool = False, *, augment: bool = False
) -> Registration:
    """Serve PyG's `DataLoader`s from stores, from their next `iter()` on, wherever that is safe.

    Batches and random numbers stay the same. Any other loader takes the stock path, with a warning.
    So does, without one, a pass that a store would not speed up. A second call replaces the
    options. As a context manager, it lasts for the block.

    Args:
        device: Keep the stores, and deliver all batches, on this device. "auto" is the current
            GPU, or else the CPU.
        freeze: Serve any map-style dataset and any transform too, by reading each sample once.
        augment: Serve an `InMemoryDataset` whose random transforms fastbatch fuses. Their draws
            have the same distribution as PyG's, but are other numbers.

    >>> loader = DataLoader([Data(x=torch.ones(2, 1))] * 3, batch_size=2)
    >>> with fastbatch.pyg.register():
    ...     fastbatch.pyg.status(loader).served, [batch.num_graphs for batch in loader]
    (True, [2, 1])
    """
    global _server
    registration = Registration(_server)
    options = None if device is None else as_device(device), bool(freeze), bool(augment)
    if _server is None or options != _options_of(_server):
        sources.forget()
        _server = Server(PygRules(), *options)
    _patch.apply()
    return registration


def unregister() -> None:
    """Give PyG's `DataLoader` its own path back, and free the stores.

    A loader with persistent workers keeps the iterator that it has, as it does in torch.

    >>> fastbatch.pyg.unregister()
    """
    global _server
    _patch.undo()
    _server = None
    sources.forget()


def status(loader: object) -> Status:
    """Say which path the loader's next pass takes, and why. It packs the dataset to find out.

    >>> print(fastbatch.pyg.status(DataLoader([Data()])))
    On the stock path. fastbatch.pyg.register() has not been called.
    """
    if not isinstance(loader, DataLoader):
        return Status(False, f"{type(loader).__name__} is not PyG's DataLoader.")
    running = persistent_iterator(loader)
    if isinstance(running, StoreIterator) and running.store is not None:
        return _served(running.store)
    if _server is None:
        return Status(False, "fastbatch.pyg.register() has not been called.")
    if not _patch.reaches(loader):
        return Status(False, f"{type(loader).__name__} makes its own iterators.")
    if not loader.persistent_workers and not _server.pays(loader):
        return Status(False, _TOO_SHORT)
    try:
        store, _ = _server.serve(loader)
    except NotServedError as refusal:
        return Status(False, str(refusal))
    if running is not None:
        return Status(False, "Its persistent workers are running already. Make a new loader.")
    return _served(store)


def _served(store: Store) -> Status:
    where = f"{len(store):,} samples are in a store on {store.device}"
    return Status(True, f"Its {where}, with the {store.backend} backend.", store)


def _iterator(loader: DataLoader) -> object:
    if _server is None:  # another library has wrapped this function
        return _patch.stock(loader)
    return iterator_for(loader, _server, _patch.stock)


_patch = IteratorPatch(DataLoader, _iterator)
