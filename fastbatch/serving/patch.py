"""What `register` switches on and off for one class of loaders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..adapter import Positions
from ..base.arguments import Device, as_device
from ..kernels.torch_internals import AnyLoader, IteratorPatch, persistent_iterator
from ..store import Store
from .iterators import LEFT_ALONE, StoreIterator, iterator_for
from .rules import NotServedError, Rules
from .server import Server

_Options = tuple[torch.device | None, bool, bool]
_TOO_SHORT = (
    "Looking for edits in its dataset would take longer than {} takes for the few batches of a "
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

    def __init__(self, patch: Patch) -> None:
        self._patch, self._before = patch, patch.options

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *error: object) -> None:
        if self._before is None:
            self._patch.unregister()
        else:
            self._patch.register(*self._before)


class Patch:
    """Serves a class of loaders, by the rules that `rules_of` names for each one."""

    _all: ClassVar[list[Patch]] = []

    def __init__(
        self, cls: type[AnyLoader], name: str, rules_of: Callable[[AnyLoader], type[Rules]]
    ) -> None:
        """`name` is the call that switches it on."""
        self.options: _Options | None = None
        self._name, self._rules_of = name, rules_of
        self._servers: dict[type[Rules], Server] = {}
        self._iterators = IteratorPatch(cls, self._iterator)
        self._all.append(self)

    def register(self, device: Device | None, freeze: bool, augment: bool) -> Registration:
        registration = Registration(self)
        options = None if device is None else as_device(device), bool(freeze), bool(augment)
        if options != self.options:
            self._forget()
            self.options = options
        self._iterators.apply()
        return registration

    def unregister(self) -> None:
        self._iterators.undo()
        self.options = None
        self._forget()

    def reaches(self, loader: AnyLoader) -> bool:
        return self.options is not None and self._iterators.reaches(loader)

    def status(self, loader: AnyLoader) -> Status:
        running = persistent_iterator(loader)
        if isinstance(running, StoreIterator) and running.store is not None:
            return _served(running.store)
        if not self.reaches(loader):
            if other := next((patch for patch in self._all if patch.reaches(loader)), None):
                return other.status(loader)
            if self.options is None:
                return Status(False, f"{self._name} has not been called.")
            return Status(False, _own_iterators(loader))
        if isinstance(loader.dataset, Positions):
            return Status(True, "It is a store's own dataloader.")
        server = self._server(loader)
        if not loader.persistent_workers and not server.pays(loader):
            return Status(False, _TOO_SHORT.format(server.rules.library))
        try:
            store, _ = server.serve(loader)
        except NotServedError as refusal:
            return Status(False, str(refusal))
        if running is not None:
            return Status(False, "Its persistent workers are running already. Make a new loader.")
        return _served(store)

    def _server(self, loader: AnyLoader) -> Server:
        assert self.options is not None
        if (rules := self._rules_of(loader)) not in self._servers:
            self._servers[rules] = Server(rules(), *self.options)
        return self._servers[rules]

    def _forget(self) -> None:
        while self._servers:
            self._servers.popitem()[1].rules.forget()

    def _iterator(self, loader: AnyLoader) -> object:
        # With no options, another library has wrapped this function.
        if self.options is None or isinstance(loader.dataset, Positions):
            return self._iterators.stock(loader)
        server = self._server(loader)
        if self._iterators.is_overridden(loader):
            server.warn(LEFT_ALONE.format(server.rules.library, _own_iterators(loader)))
            return self._iterators.stock(loader)
        return iterator_for(loader, server, self._iterators.stock)


def _own_iterators(loader: AnyLoader) -> str:
    return f"{type(loader).__name__} makes its own iterators."


def _served(store: Store) -> Status:
    where = f"{len(store):,} samples are in a store on {store.device}"
    return Status(True, f"Its {where}, with the {store.backend} backend.", store)
