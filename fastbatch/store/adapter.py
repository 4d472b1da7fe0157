"""A function from indices to batches, behind torch's own `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..base.arguments import integer, warn
from ..kernels.order import MAX_SAMPLES

# DataLoader's arguments about workers, with the defaults that ask for none.
WORKER_OPTIONS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "worker_init_fn": None,
    "multiprocessing_context": None,
    "timeout": 0,
    "in_order": True,
    "pin_memory_device": "",
}


def worker_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take the options about workers out of `options`, and return those that ask for something."""
    start = options.get("worker_init_fn") if options.get("num_workers") else None
    code = getattr(getattr(start, "func", start), "__code__", None)
    if {"get_worker_info", "dataset"} <= set(getattr(code, "co_names", ())):
        raise ValueError(
            "worker_init_fn uses a worker's dataset, but fastbatch has no workers that read it. "
            "Do the same to the dataset before you pass it, and leave worker_init_fn out."
        )
    given = {name: options.pop(name, off) for name, off in WORKER_OPTIONS.items()}
    return {name: value for name, value in given.items() if value != WORKER_OPTIONS[name]}


def ignore_workers(asked: Iterable[str], who: str = "fastbatch needs") -> None:
    if names := ", ".join(asked):
        warn(f"{who} no workers here, and ignores {names}.")


class Positions(Dataset[int]):
    """A dataset whose samples are their own indices."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        return range(self._count)[index]

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def dataloader(
    length: int,
    collate: Callable[[list[int]], object],
    device: torch.device,
    batch_size: int,
    shuffle: bool | None,
    options: dict[str, Any],
) -> DataLoader[Any]:
    """See `Store.dataloader`."""
    if options.pop("collate_fn", None) is not None:
        raise TypeError("The store collates this DataLoader's batches, so it takes no collate_fn.")
    ignore_workers(worker_options(options), "A store's DataLoader has")
    if device.type != "cpu":
        options.pop("pin_memory", None)  # torch raises on what is on a GPU already
    size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
    return DataLoader(Positions(length), size, shuffle, collate_fn=collate, **options)
