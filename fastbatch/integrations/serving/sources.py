"""Version stamps for what any library's loader may hold: transforms, and datasets of other types.

A stamp is an object that stays the same for as long as the contents do. Nothing here keeps a
dataset object alive.
"""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ...kernels.cpu.checks import Chosen
from ...sources import own_transforms
from ...sources.watching.watch import Watch
from ...stages.transforms import known
from .rules import KEPT_STORES, Look, NotServedError, Source, attached, forget_attached


class _Record:
    """What lives as long as a dataset or a transform."""

    def __init__(self) -> None:
        self.version: object = object()
        self.stores: collections.deque[object] = collections.deque(maxlen=KEPT_STORES)


class _Held:
    """The version stamp of a frozen object that cannot be weakly referenced."""

    def __init__(self, item: object) -> None:
        self.item = item


_watches: weakref.WeakValueDictionary[object, Watch] = weakref.WeakValueDictionary()
_held: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()


def forget() -> None:
    """Drop every record, and the stores that they keep."""
    forget_attached()
    _watches.clear()
    _held.clear()


def autocast() -> object:
    """What a transform's result may depend on besides its input."""
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def watch_of(
    root: object, look: Look, size: int | None = None, rows: Chosen = None, opened: bool = False
) -> Watch:
    """Return a watch that is the same for as long as `root` is, by a look at these rows or all."""
    watch = _watches.get(key := (id(root), size))
    if watch is None or not watch.unchanged(root, rows):
        if size is not None:
            look.before_packing()
        watch = _watches[key] = Watch(root, size, opened=opened)
    return watch


def frozen(item: object) -> tuple[object, collections.deque[object] | None]:
    """Return the stamp of what the user has declared unchanging, and where to keep its stores."""
    try:
        record = attached(item, _Record)
    except TypeError:  # a list has no weak references: hold it, for as long as a loader does
        return _held.setdefault(id(item), _Held(item)), None
    return record.version, record.stores


def stores_of(dataset: object, version: object) -> collections.deque[object] | None:
    """Where to keep the dataset's stores. Those of another version are freed."""
    try:
        record = attached(dataset, _Record)
    except TypeError:
        return None
    if record.version != version:
        record.version = version
        record.stores.clear()
    return record.stores


def by_attributes(dataset: Any, rows: Tensor | None, look: Look, library: str) -> Source:
    """A dataset whose samples follow from its attributes, in whatever way. So all are looked at."""
    freezes, size = freezes_transform(dataset, look, library), len(dataset)
    watch = watch_of(dataset, look, size, opened=True)
    versions, untouched = (watch, autocast()), functools.partial(watch.untouched, dataset)
    stores = stores_of(dataset, versions)
    return Source(versions, lambda: dataset, size, rows, freezes, watch.nbytes, stores, untouched)


def unknown(dataset: Any, rows: Tensor | None, look: Look, library: str, reason: str) -> Source:
    """A dataset that is served only at the user's word. `reason` says why."""
    if known.is_marked(dataset):
        return by_attributes(dataset, rows, look, library)
    if not look.freeze:
        _refuse_own_augmentation(dataset)
        marks = hasattr(dataset, "__dict__")
        way_out = (
            "pass fastbatch.deterministic(dataset) to the loader"
            if marks
            else "use fastbatch.Loader"
        )
        raise NotServedError(
            f"{reason} If each sample is the same every time that it is read, {way_out}."
        )
    version, stores = frozen(dataset)
    return Source((version, len(dataset)), lambda: dataset, len(dataset), rows, True, 0, stores)


def _refuse_own_augmentation(dataset: object) -> None:
    """Neither a mark nor `augment` would get this dataset served, so advise neither."""
    steps = filter(known.is_known, own_transforms.steps_in(dataset))
    step = next(filter(known.is_random, steps), None)
    if step is not None and not own_transforms.is_a_librarys(dataset):
        raise NotServedError(
            f"{type(dataset).__name__} has a __getitem__ of its own and the random transform "
            f"{known.describe(step)}. Use fastbatch.Loader, which draws it anew in every epoch."
        )


def freezes_transform(dataset: object, look: Look, library: str) -> bool:
    """Whether only `freeze` lets the dataset's transforms be served. Raise if nothing does."""
    if (odd := own_transforms.unknown_of(dataset)) is None:
        return False
    name, other = type(dataset).__name__, own_transforms.neither_known_nor_marked(dataset)
    if not look.freeze:
        _refuse_own_augmentation(dataset)
    if other is None and look.augment:
        return False
    if look.freeze:
        return True
    if other is None:
        raise NotServedError(
            f"{name} has the random transform {known.describe(odd)}. fastbatch would draw other "
            f"numbers for it than {library} does. If that will do, pass augment=True to register()."
        )
    raise NotServedError(
        f"{name} has the transform {known.describe(other)}, which may give another result each "
        "time. If it is random, this is the right path. If it is not, give the dataset "
        "fastbatch.deterministic(transform) in its place."
    )
