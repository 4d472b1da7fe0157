"""The containers of a batch: their items, and how each is made again around other items."""

from __future__ import annotations

import collections
import copy
import dataclasses
import importlib
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from ..base.libraries import is_tensordict
from .objects import copy_mapping


@dataclasses.dataclass(frozen=True)
class TensorDictPattern:
    """Makes a `TensorDict`, or a tensorclass `cls`. `dims` follow the samples in its batch size."""

    dims: tuple[int, ...]
    has_device: bool
    cls: Any = None

    def __call__(self, values: dict[Hashable, Any]) -> Any:
        library, first = importlib.import_module("tensordict"), next(iter(values.values()))
        devices = (getattr(value, "device", None) for value in values.values())
        device = next(filter(None, devices), None) if self.has_device else None
        items = {
            key: library.NonTensorStack.from_list(value) if isinstance(value, list) else value
            for key, value in values.items()
        }
        made = library.TensorDict(items, (len(first), *self.dims), device)
        return made if self.cls is None else self.cls.from_tensordict(made)


def is_record(value: object) -> bool:
    """Whether it has named items, though it is no ordinary mapping."""
    if is_tensordict(value):
        return True
    plain = not isinstance(value, type | Mapping | list | tuple)
    return plain and dataclasses.is_dataclass(value) and not hasattr(type(value), "__getitem__")


def is_sequence(value: object) -> bool:
    """Whether the stock collation takes it apart by position."""
    return isinstance(value, list | tuple) or (
        isinstance(value, Sequence) and not isinstance(value, str | bytes)
    )


def items_of(value: Any) -> Mapping[Any, Any]:
    """Of a mapping, a dataclass or a `TensorDict`."""
    if is_tensordict(value):
        return {
            key: item.tolist()
            if importlib.import_module("tensordict").is_non_tensor(item)
            else item
            for key, item in value.items()
        }
    if isinstance(value, Mapping):
        return value
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def pattern_of(like: Any, keys: Iterable[Hashable], batched: bool = False) -> object:
    """What `mapping_like` needs to rebuild `like`, or None where torch would give a plain dict.

    `batched` says that `like` holds columns, and is no sample.
    """
    if type(like) is dict:
        return None
    if is_tensordict(like):
        cls = None if isinstance(like, Mapping) else type(like)
        return TensorDictPattern(tuple(like.batch_size[batched:]), like.device is not None, cls)
    if is_record(like):
        return type(like)
    try:
        if isinstance(like, MutableMapping):
            pattern = copy_mapping(like)
            pattern.clear()
            if isinstance(pattern, collections.ChainMap):  # which clears only its first mapping
                del pattern.maps[1:]
            return pattern
        type(like)(dict.fromkeys(keys))
        return type(like)
    except TypeError:
        return None


def mapping_like(like: Any, values: dict[Hashable, Any]) -> Any:
    """Put `values` in a copy of the mutable mapping `like`, or in what else `pattern_of` gave."""
    if isinstance(like, MutableMapping):
        mapping = copy_mapping(like)
        mapping.update(values)
        if attributes := getattr(mapping, "__dict__", None):  # those that mirror its items
            attributes.update({k: v for k, v in values.items() if attributes.get(k, 0) is None})
        return mapping
    if (
        not isinstance(like, type)
        or not dataclasses.is_dataclass(like)
        or issubclass(like, Mapping)
    ):
        return like(values)
    record = object.__new__(like)  # its `__post_init__` is for one sample, and has run
    for key, value in values.items():
        object.__setattr__(record, str(key), value)
    return record


def with_items(container: Any, values: dict[Hashable, Any]) -> Any:
    """Return a container of the same kind with other values, such as fewer rows."""
    pattern = pattern_of(container, values, batched=True)
    return values if pattern is None else mapping_like(pattern, values)


def list_like(like: Any, items: list[object]) -> Any:
    """Put `items` in a copy of the sequence `like`, or in one of that class. No namedtuple."""
    if isinstance(like, list) or (isinstance(like, type) and issubclass(like, list)):
        made = list.__new__(like) if isinstance(like, type) else copy.copy(like)
        list.__setitem__(made, slice(None), items)
        return made
    if not isinstance(like, MutableSequence):
        return (like if isinstance(like, type) else type(like))(items)
    clone = copy_mapping(like)
    clone.clear()
    clone.extend(items)
    return clone


def sequence_pattern(like: Any) -> object:
    """What `list_like` needs to rebuild `like`, or None where torch would give a plain list."""
    if type(like) is list or isinstance(like, tuple) or not is_sequence(like):
        return None
    try:
        list_like(like, [object()])  # which a range or a bytearray does not take
    except (TypeError, AttributeError):
        return None
    bare = isinstance(like, list) and not getattr(like, "__dict__", None)
    return list_like(like, []) if isinstance(like, MutableSequence) and not bare else type(like)
