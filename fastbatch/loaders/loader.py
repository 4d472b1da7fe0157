"""A Sampler and a Store in one, with the face of a DataLoader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..kernels import cuda
from ..packing.pack import pack
from ..sampling.sampler import Sampler
from .dataloader import drop_worker_options

_REFUSED = {
    "sampler": "Use fastbatch.pack(data).dataloader(batch_size, sampler=...).",
    "batch_sampler": "Use fastbatch.pack(data).dataloader(batch_sampler=...).",
    "collate_fn": "Batches are those of the stock collation: pass batch_transform= to change them.",
}


class Loader:
    """Packs the data once, then yields the batches of torch's or PyG's `DataLoader`.

    It is not a `DataLoader` subclass, since frameworks rebuild or replace those.

    Args:
        data_or_store: Whatever `pack` takes. It stays in `.dataset`, and its store in `.store`.
        batch_size, shuffle, seed, drop_last, generator: As for `Sampler`, which is `.sampler`.
        pin_memory: Pin the batches of a store on the CPU, where there is CUDA.
        batch_transform: Runs on each batch, on the device; what it returns is yielded.
        **pack_options: Those of `pack`. `num_workers` and its like are accepted and ignored.

    >>> list(fastbatch.Loader({"x": torch.arange(3)}, batch_size=2))
    [{'x': tensor([0, 1])}, {'x': tensor([2])}]
    """

    batch_sampler = None
    collate_fn = None
    num_workers = 0
    prefetch_factor = None
    persistent_workers = False
    worker_init_fn = None
    multiprocessing_context = None
    timeout = 0
    in_order = True
    pin_memory_device = ""

    def __init__(
        self,
        data_or_store: Any = None,
        batch_size: int = 1,
        shuffle: bool | None = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        pin_memory: bool = False,
        batch_transform: Callable[[Any], Any] | None = None,
        **pack_options: Any,
    ) -> None:
        if data_or_store is None:
            data_or_store = pack_options.pop("dataset", None)  # DataLoader's name for it
        for name, way_out in _REFUSED.items():
            if pack_options.pop(name, None) is not None:
                raise TypeError(f"Loader does not take {name}=. {way_out}")
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(f"batch_transform must be callable, not {batch_transform!r}.")
        drop_worker_options(pack_options)
        if unknown := sorted(pack_options.keys() - set(pack.__kwdefaults__ or ())):
            raise TypeError(f"Loader got unexpected arguments: {', '.join(unknown)}.")
        self.batch_transform = batch_transform
        self.dataset, self.generator, self.pin_memory = data_or_store, generator, bool(pin_memory)
        self.store = pack(data_or_store, **pack_options)
        self.sampler = Sampler(
            self.store,
            batch_size,
            bool(shuffle),
            seed=seed,
            drop_last=drop_last,
            # Only Triton reads indices on the device; torch would have to fetch them back.
            device=None if self.store.backend == "triton" else "cpu",
            generator=generator,
        )

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self.sampler.drop_last

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. See `Sampler.set_epoch`."""
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        batches, transform = self._batches(), self.batch_transform
        return batches if transform is None else (transform(batch) for batch in batches)

    def _batches(self) -> Iterator[Any]:
        store = self.store
        collate: Any = store.collate
        if self.pin_memory and store.device.type == "cpu" and cuda.available():
            collate = functools.partial(store._collate, finish=cuda.pin)
        if store.backend == "triton":
            yield from map(collate, self.sampler)
        else:  # host indices need no twins
            for _, batches in self.sampler._chunks():
                yield from map(collate, batches)
