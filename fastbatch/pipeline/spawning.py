"""Sends any number of tensors to workers that are not forked.

Torch gives each storage a file descriptor, and a fork server passes on only about 250 of those.
"""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from ..kernels.cpu import HOST

# So many storages move to shared memory by themselves, with no copy: of the data, and of the steps.
_APART, _STATE_APART = 32, 128
_ALIGNMENT = 64
Piece: TypeAlias = tuple[UntypedStorage, slice]


class Spawned:
    """Arrives as its value. All workers that are sent it share one copy of its tensors."""

    def __init__(self, value: object, state: Sequence[Tensor] = ()) -> None:
        """As with torch's own loader, the workers see a later write to a tensor of `state`."""
        self._value = value
        self._state = {t.untyped_storage() for t in state if t.layout == torch.strided}
        self._copies: dict[UntypedStorage, Piece] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        numbers: dict[UntypedStorage, int] = {}

        class Pickler(ForkingPickler):
            def persistent_id(self, obj: Any) -> int | None:
                is_storage = isinstance(obj, UntypedStorage) and obj.device == HOST
                return numbers.setdefault(obj, len(numbers)) if is_storage else None

        data = bytes(Pickler.dumps(self._value))
        if not self._copies:
            state = _surplus([each for each in numbers if each in self._state], _STATE_APART)
            rest = _surplus([each for each in numbers if each not in self._state], _APART)
            self._copies = _joined(state + rest)
        return _loaded, (data, [self._copies.get(each, (each, None)) for each in numbers])


def _surplus(storages: list[UntypedStorage], most: int) -> list[UntypedStorage]:
    """All but the largest. The shared ones count first, or else each pass would share more."""
    ranked = sorted(storages, key=lambda storage: (storage.is_shared(), storage.nbytes()))
    return [storage for storage in ranked[:-most] if not storage.is_shared()]


def _joined(storages: list[UntypedStorage]) -> dict[UntypedStorage, Piece]:
    sizes = (-(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT for storage in storages)
    *starts, total = itertools.accumulate(sizes, initial=0)
    whole = torch.empty(total, dtype=torch.uint8, device=HOST).share_memory_().untyped_storage()
    pieces = {}
    for storage, start in zip(storages, starts, strict=True):
        pieces[storage] = whole, slice(start, start + storage.nbytes())
        whole[start : start + storage.nbytes()].copy_(storage)
    return pieces


def _loaded(data: bytes, pieces: list[tuple[UntypedStorage, slice | None]]) -> Any:
    storages = [storage if part is None else storage[part] for storage, part in pieces]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> UntypedStorage:
            return storages[pid]

    return Unpickler(io.BytesIO(data)).load()
