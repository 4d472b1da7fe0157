"""A `Loader`'s attributes about workers."""

# ruff: noqa: SLF001
from __future__ import annotations

from typing import Any

from ..store.adapter import WORKER_OPTIONS
from .hooks import hooks


class Option:
    """An attribute of a `Loader` that is one of `DataLoader`'s about workers, and acts as that."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type) -> Any:
        """A `DataLoader` that is built on this loader must start no workers of its own."""
        if loader is not None and not loader._is_made:  # a subclass may pass it on
            return vars(loader).get(self._name, WORKER_OPTIONS[self._name])
        workers = None if loader is None or hooks.rebuilds() else loader._workers
        return (WORKER_OPTIONS | (workers.options if workers else {}))[self._name]

    def __set__(self, loader: Any, value: object) -> None:
        workers = loader._workers
        options = (workers.options if workers else {}) | {self._name: value}
        if not loader._is_made:
            vars(loader)[self._name] = value
        elif workers or self._name == "num_workers":
            loader._hire(options if options["num_workers"] else {})
