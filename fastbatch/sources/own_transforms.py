"""A dataset's own `transform`: whether it may run once, and how it is taken out of the dataset."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from ..schema.builder import Options
from ..schema.containers import is_sequence
from ..schema.objects import MAX_DEPTH
from ..stages.transforms import known
from ..stages.transforms.applying import steps_in as steps_of_store
from ..stages.transforms.generators import generators_kept
from .joint import DeferredOwn, Joint
from .pending import Deferred, Pending

_ATTRIBUTES = "transform", "target_transform", "transforms"
_LIBRARIES = "torchvision.datasets.", "torch_geometric.data.dataset"


def _is_pair(transform: object) -> bool:
    """Whether it is how a torchvision dataset holds its two transforms together."""
    cls = type(transform)
    return (cls.__module__, cls.__name__) == ("torchvision.datasets.vision", "StandardTransform")


def _own(dataset: object) -> dict[str, Any]:
    # Not getattr: InMemoryDataset would answer with a field of that name.
    found = getattr(dataset, "__dict__", {})
    return {name: found[name] for name in _ATTRIBUTES if callable(found.get(name))}


def steps_in(dataset: object) -> Iterator[Any]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        yield from steps_in(part)
    for transform in _own(dataset).values():
        yield from steps_in(transform) if _is_pair(transform) else known.steps_of(transform)


def unknown_of(dataset: object) -> object | None:
    """Return the first of the dataset's transforms that is not known to be deterministic."""
    return next((step for step in _in_doubt(dataset) if not known.is_deterministic(step)), None)


def neither_known_nor_marked(dataset: object) -> object | None:
    return next((step for step in _in_doubt(dataset) if not known.is_known(step)), None)


def _in_doubt(dataset: object) -> Iterator[Any]:
    """A marked dataset answers for its transforms, unless they are known to be random."""
    steps, marked = (
        (s for s in steps_in(dataset) if not isinstance(s, Deferred)),
        known.is_marked(dataset),
    )
    for step in steps:
        if not known.is_marked(step) and (
            not marked or (known.is_known(step) and known.is_random(step))
        ):
            yield step


def advice(options: Options) -> str:
    """What to do with a dataset that draws random numbers."""
    remedy = (
        "pass Loader(..., transform=t), which applies it to each sample anew in every epoch"
        if options.takes_transform
        else "do the same to each batch in Loader(..., batch_transform=...)"
    )
    masks = " If t also moves a mask, the dataset must return that as a tv_tensors.Mask."
    return (
        f"Take the random part t out of the dataset, or out of one that it wraps, and {remedy}; or "
        "keep the stock DataLoader. To keep one draw for all epochs, pass freeze=True."
    ) + masks * (options.takes_transform and "torchvision" in sys.modules)


def _random_step(store: Any) -> object | None:
    """The first that each of its batches may draw for, if it is a store."""
    if not hasattr(type(store), "__packed__"):
        return None
    return next(filter(known.is_random, steps_of_store(store.__packed__().recipe)), None)


def is_frozen(store: Any, options: Options) -> bool:
    """Whether the user has asked for one result of its random transforms."""
    asked = options.freeze and options.augment == "none" and not options.freezes_all
    return asked and _random_step(store) is not None


def require_no_random_store(name: str, sources: Iterable[object], way_out: str) -> None:
    for step in map(_random_step, sources):
        if step is not None:
            raise ValueError(
                f"{name} reads samples from a store that applies {known.describe(step)}, and "
                f"packing would run that only once. {way_out}"
            )


def require_deterministic(name: str, dataset: object, options: Options) -> None:
    held = getattr(dataset, "__dict__", {}).values()
    require_no_random_store(name, [dataset, *held], advice(options))
    if (odd := unknown_of(dataset)) is not None:
        raise ValueError(
            f"{name} has the transform {known.describe(odd)}, which may give another result each "
            "time, and does more with it than pass it values and return the result. Packing "
            "would run it only once. If it is not random, say so by fastbatch.deterministic(t). "
            f"{advice(options)}"
        )


def is_a_librarys(dataset: object) -> bool:
    reader = type(dataset).__getitem__  # type: ignore[index]
    return reader.__module__.startswith(_LIBRARIES) and not hasattr(type(dataset), "__getitems__")


def is_wanted(dataset: object, options: Options) -> bool:
    """Whether the dataset has random transforms that the options would take out of it."""
    if options.augment == "none" or unknown_of(dataset) is None:
        return False
    return options.augment == "all" or (
        is_a_librarys(dataset) and neither_known_nor_marked(dataset) is None
    )


def replaced(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """Return a shallow copy of the dataset, with each of its transforms changed."""
    clone = copy.copy(dataset)
    if isinstance(dataset, Subset):
        clone.dataset = replaced(dataset.dataset, change)
    elif isinstance(dataset, ConcatDataset):
        clone.datasets = [replaced(part, change) for part in dataset.datasets]
    elif not _own(dataset):
        return dataset
    elif not _is_pair(dataset) and not is_a_librarys(dataset):  # these may be its caches
        vars(clone).update(
            {k: copy.copy(v) for k, v in vars(clone).items() if type(v) in (list, dict)}
        )
    for name, transform in _own(dataset).items():
        vars(clone)[name] = (
            replaced(transform, change) if _is_pair(transform) else change(transform)
        )
    return clone


def deferred(dataset: Any) -> Any:
    """Return a copy whose samples have a `Pending` wherever a random transform would have run."""

    def change(transform: Any) -> Any:
        return (
            transform
            if all(map(known.is_deterministic, known.steps_of(transform)))
            else DeferredOwn(transform)
        )

    return replaced(dataset, change)


def taken_out(dataset: Any, options: Options, read: Callable[[Any], object]) -> Any:
    """`deferred`, if that is wanted and gives the same samples. `read` returns one of them."""
    if not is_wanted(dataset, options):
        return dataset
    if type(dataset).__getitem__.__module__.startswith(_LIBRARIES[1]) and is_a_librarys(dataset):
        return deferred(dataset)
    if options.augment != "all":  # a shard is read beside training, whose generators are not ours
        return dataset
    calls: list[tuple[object, object, object]] = []  # the generators before and after; the result
    joint: list[tuple[int, Any]] = []  # of calls with several values: how many, and the result

    def record(transform: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            before, result = _generators(), transform(*arguments, **keywords)
            calls.append((before, _generators(), result))
            joint[:] = [(len(arguments), result)] if len(arguments) > 1 else joint
            return result

        return transform if all(map(known.is_deterministic, known.steps_of(transform))) else call

    with generators_kept():
        recording = replaced(dataset, record)
        read(recording)
        count, earlier = len(calls), [before for before, after, _ in calls if before != after]
        calls.clear()
        sample = read(recording)  # again, since it may keep the first
        made = Joint(deferred(dataset)) if joint else deferred(dataset)
        try:
            pending = sum(isinstance(leaf, Pending) for leaf in leaves_of(read(made)))
        except Exception:  # it passes keywords, or works on the result
            return dataset
    returned = list(map(id, leaves_of(sample)))
    for given, result in joint:  # which it may have unpacked
        if is_sequence(result) and len(result) == given and {*map(id, result)} <= {*returned}:
            returned.append(id(result))
    starts = [before for before, after, _ in calls if before != after]
    # It sets the generators: for an image and its mask, or to give a sample the same draws always.
    paired = any(start in (*earlier, *starts[:i]) for i, start in enumerate(starts))
    same = 0 < count == len(calls) == pending and all(
        id(result) in returned for *_, result in calls
    )
    if not same or paired:
        return dataset
    return Joint(deferred(dataset)) if joint else deferred(dataset)  # with none of its caches


def _generators() -> object:
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state() if numpy else (None, b"", 0)
    return random.getstate(), torch.get_rng_state().tolist(), bytes(state[1]), state[2]


def leaves_of(sample: Any, above: tuple[int, ...] = ()) -> Iterator[object]:
    """Yield it and all that it holds. A container that holds itself is not opened again."""
    yield sample
    if (
        (isinstance(sample, Mapping) or is_sequence(sample))
        and id(sample) not in above
        and len(above) < MAX_DEPTH
    ):
        for item in sample.values() if isinstance(sample, Mapping) else sample:
            yield from leaves_of(item, (*above, id(sample)))
