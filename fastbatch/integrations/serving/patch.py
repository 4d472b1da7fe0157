"""What `register` switches on and off for some classes of loaders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ...base.arguments import Device, as_device, warn
from ...kernels.torch_internals import AnyLoader, IteratorPatch, persistent_iterator
from ...store.adapter import Positions
from ...store.store import Store
from .iterators import LEFT_ALONE, StoreIterator, iterator_for
from .rules import NotServedError, Rules
from .server import Server

_Options = tuple[torch.device | None, bool, bool]
_TOO_SHORT = (
    "Looking for edits in its dataset would take longer than {} takes for the few batches of a "
    "pass. A pass that turns out long is served from then on. A fastbatch.Loader of "
    "fastbatch.pack(dataset) needs no such look."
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
    """Serves classes of loaders by the rules that `rules_of` names, unless that says why not."""

    _all: ClassVar[list[Patch]] = []
    _explained: ClassVar[set[str]] = set()  # one loader may pass through two patches

    def __init__(
        self,
        classes: Sequence[type[AnyLoader]],
        name: str,
        rules_of: Callable[[Any], type[Rules] | str],
    ) -> None:
        """`name` is the call that switches it on."""
        self.options: _Options | None = None
        self._name, self._rules_of = name, rules_of
        self._servers: dict[type[Rules], Server] = {}
        self._iterators = [IteratorPatch(cls, self._iterator) for cls in classes]
        self._all.append(self)

    def register(self, device: Device | None, freeze: bool, augment: bool) -> Registration:
        registration = Registration(self)
        options = None if device is None else as_device(device), bool(freeze), bool(augment)
        if options != self.options:
            self._forget()
            self.options = options
        for iterators in self._iterators:
            iterators.apply()
        return registration

    def unregister(self) -> None:
        for iterators in self._iterators:
            iterators.undo()
        self.options = None
        self._forget()

    def reaches(self, loader: AnyLoader) -> bool:
        return self.options is not None and any(each.reaches(loader) for each in self._iterators)

    def status(self, loader: Any) -> Status:
        if isinstance(rules := self._rules_of(loader), str):
            return Status(False, rules)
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
        server = self._server(rules)
        if not loader.persistent_workers and not server.pays(loader):
            return Status(False, _TOO_SHORT.format(server.rules.library))
        try:
            store, _ = server.serve(loader, thorough=True)
        except NotServedError as refusal:
            return Status(False, str(refusal))
        if running is not None:
            return Status(False, "Its persistent workers are running already. Make a new loader.")
        return _served(store)

    def _server(self, rules: type[Rules]) -> Server:
        assert self.options is not None
        if rules not in self._servers:
            self._servers[rules] = Server(rules(), *self.options)
        return self._servers[rules]

    def _forget(self) -> None:
        self._explained.clear()
        while self._servers:
            self._servers.popitem()[1].rules.forget()

    def _iterator(self, iterators: IteratorPatch, loader: AnyLoader) -> object:
        # With no options, another library has wrapped this function.
        if self.options is None or isinstance(loader.dataset, Positions):
            return iterators.stock(loader)
        if isinstance(rules := self._rules_of(loader), str):
            if rules not in self._explained:
                self._explained.add(rules)
                warn(LEFT_ALONE.format("PyG", rules))
            return iterators.stock(loader)
        server = self._server(rules)
        if iterators.is_overridden(loader):
            server.warn(LEFT_ALONE.format(server.rules.library, _own_iterators(loader)))
            return iterators.stock(loader)
        return iterator_for(loader, server, iterators.stock)


def _own_iterators(loader: AnyLoader) -> str:
    return f"{type(loader).__name__} makes its own iterators."


def _served(store: Store) -> Status:
    where = f"{len(store):,} samples are in a store on {store.device}"
    return Status(True, f"Its {where}, with the {store.backend} backend.", store)
