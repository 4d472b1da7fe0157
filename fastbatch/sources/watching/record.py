"""What is compared of each kind of object."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Container, Iterable, Mapping, MutableSequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ...base.addresses import is_backed, is_dense
from ...base.arguments import BaseDataset, is_array, is_pandas
from ...base.libraries import is_of, is_sparse_matrix
from ...kernels.cpu import tensor_layout
from ...kernels.cpu.checks import Aspect, Checks, Chosen
from ...kernels.torch_internals import VERSION_ATTRIBUTE, sparse_parts
from ...schema.containers import is_record
from ...schema.graph_support import graph_support, is_graph
from ...schema.objects import ATOMS
from ...stages.transforms.known import is_marked
from ..reading import is_map_style, is_store
from . import frames

_GRAD = "requires_grad"
_OPENED = ("torch_geometric.transforms", "torchvision.transforms", "torch_sparse")
_LIBRARIES = "torch.", "torchvision.", "torch_geometric.", "builtins", "typing"
_NAMESPACES = Dataset, BaseDataset, types.SimpleNamespace, argparse.Namespace
Ignored: TypeAlias = Mapping[int, Container[str]]  # attributes, by their owner's id


class Record:
    """The state of some objects, in groups. It keeps alive what they hold.

    The values in tensors and arrays are not part of that: `open` hands those to `dense`.
    """

    def __init__(self, dense: Callable[[Any], None], ignored: Ignored | None = None) -> None:
        self._ignored = ignored or {}
        self.checks, self.held, self._dense = Checks(), list[object](), dense
        self.groups = 0
        # What C++ cannot compare, by group: a function, its argument, and what that gave.
        self._others: dict[int, list[tuple[Any, object, object]]] = collections.defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self.checks or self._others)

    def end_group(self) -> None:
        self.checks.end_group()
        self.groups += 1

    def finish(self) -> None:
        del self._dense  # which refers to the owner of this record
        self.checks.record()

    def unchanged(self, rows: Chosen = None) -> bool:
        if others := self._others:
            for group in others if rows is None else rows:
                for state_of, item, then in others.get(group % self.groups, ()):
                    if state_of(item) != then:
                        return False
        return self.checks.unchanged(rows)

    def attribute(self, owner: object, name: str, held_in: int = 0) -> Any:
        """Watch which object it is. `name` is a constant, and `owner` is not kept alive."""
        self.checks.add(Aspect.ATTRIBUTE, id(owner), id(name), held_in)
        self.held.append(value := object.__getattribute__(owner, name))
        return value

    def version(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self.attribute(tensor, VERSION_ATTRIBUTE)

    def state(self, state_of: Callable[[Any], object], item: object) -> None:
        self._others[self.groups].append((state_of, item, state_of(item)))

    def guard(self, group: int, is_readable: Callable[[], bool]) -> None:
        """Ask this before any of a group's memory is read."""
        self._others[group].insert(0, (_call, is_readable, True))

    def bound(self) -> Callable[[], bool]:
        """Return a cheap check that no object was replaced or moved. Keep this record alive."""
        return self.unchanged if self._others else self.checks.bound(without=id(_GRAD))

    def walk(
        self,
        roots: Iterable[object],
        takes: Callable[[Any], bool] | None = None,
        skipped: Container[int] = (),
    ) -> None:
        """Open these objects and all that they hold, as far as `takes` agrees."""
        pending, seen = list(roots), {}
        while pending:
            item = pending.pop()
            if id(item) not in seen and id(item) not in skipped and _can_be_opened(item):
                seen[id(item)] = item
                if takes is None or takes(item):
                    pending += self.open(item)

    def open(self, item: Any) -> Iterable[object]:
        """Watch an object itself, and return those that it holds."""
        kind = type(item)
        if issubclass(kind, dict | list):
            self.checks.add(Aspect.CONTENTS, id(item))
            mapping = issubclass(kind, dict)
            inner = list(dict.values(item) if mapping else list.__iter__(item))
            self.held += item, inner, list(dict.keys(item)) if mapping else None
            if kind is not dict and kind is not list:
                return [*inner, *self.attributes(item)]
            return () if ATOMS.issuperset(map(type, inner)) else inner
        if issubclass(kind, tuple):
            return tuple.__iter__(item)
        if is_graph(item):  # which is kept alive only by what holds it
            for name in graph_support().state_names(item):
                item = self.attribute(item, name, id(vars(item)))
            return (item,)
        self.held.append(item)
        if isinstance(item, Tensor):
            return self._tensor(item)
        if is_array(item):
            return self._array(item)
        if is_pandas(item):
            self.state(frames.identity, item)
            self.held.append(frames.parts(item))
            return frames.arrays(item)
        if is_of(item, "polars", "DataFrame", "Series"):
            self.state(functools.partial(frames.same_polars, item.clone()), item)
        elif isinstance(item, set | bytearray):
            self.state(copy.copy, item)
        elif isinstance(item, collections.deque | types.MappingProxyType):
            self.state(_ids, item)
            self.held.append(inner := _items(item))
            return inner
        elif isinstance(item, array.array):
            self.state(array.array.tobytes, item)
        elif is_of(item, "PIL.Image", "Image"):
            self.state(_pixels, item)
            return self.attributes(item)
        elif isinstance(item, nn.Module) and is_marked(item):
            return [held for module in item.modules() for held in self.attributes(module)]
        elif _has_data(item):
            return self.attributes(item)
        return ()

    def attributes(self, item: Any) -> list[object]:
        """Watch which attributes an object has, whatever its class. Return what holds them."""
        if ignored := self._ignored.get(id(item)):
            return [self.attribute(item, name) for name in list(vars(item)) if name not in ignored]
        found = [self.attribute(item, "__dict__")] if hasattr(item, "__dict__") else []
        for cls in type(item).__mro__ if hasattr(type(item), "__slots__") else ():
            slots = (n for n, v in vars(cls).items() if type(v) is types.MemberDescriptorType)
            found += (self.attribute(item, name) for name in slots if hasattr(item, name))
        return found

    def class_attributes(self, cls: type) -> list[object]:
        """Watch the data that a user's class and its bases hold, and return them."""
        self.state(lambda cls: _ids(_data_of(cls)), cls)
        self.held.append(found := _data_of(cls))
        return found

    def _tensor(self, tensor: Tensor) -> Iterable[object]:
        if tensor.is_floating_point() or tensor.is_complex():
            self.attribute(tensor, _GRAD)
        if not is_dense(tensor):
            self.version(tensor)  # an in-place operation may give it new parts
            if tensor.layout is not torch.strided and not tensor.is_nested:
                return sparse_parts(tensor)
        else:
            if tensor.dim() <= tensor_layout.MAX_DIMS and tensor_layout.is_known():
                self.checks.add(Aspect.TENSOR, id(tensor))
            else:
                self.state(_layout, tensor)
            if tensor.numel() and is_backed(tensor):
                self._dense(tensor)
        return () if type(tensor) is Tensor else self.attributes(tensor)

    def _array(self, values: Any) -> Iterable[object]:
        if values.dtype.kind in "mM":  # times have no buffer
            return [values.view("int64")]
        if is_compared_whole(values):
            self.state(type(values).tolist, values)
            return ()
        self.checks.add(Aspect.BUFFER, id(values))
        if values.size:
            self._dense(values)
        if values.dtype.hasobject:  # its bytes are their addresses
            self.held.append(inner := values.ravel().tolist())
            return inner
        return [values.mask] if is_of(values, "numpy.ma", "MaskedArray") else ()


def is_compared_whole(item: Any) -> bool:
    """Whether it is a container that Python compares, in time that grows with its length."""
    return (
        isinstance(item, set | bytearray | array.array)
        or is_of(item, "polars", "DataFrame", "Series")
        or (is_array(item) and item.ndim > 0 and item.dtype.kind == "T")  # NumPy's own strings
    )


def _can_be_opened(item: Any) -> bool:
    """Numbers and strings hold nothing. A dead proxy raises if it is asked, as some wrappers do."""
    try:
        return type(item) not in ATOMS and bool(item.__class__) and not nn.parameter.is_lazy(item)
    except Exception:
        return False


def _call(function: Callable[[], object]) -> object:
    return function()


def _pixels(image: Any) -> object:
    with contextlib.suppress(ValueError):  # it is closed
        return None if getattr(image, "tile", None) else hash(image.tobytes())  # or not yet read
    return None


def _has_data(item: object) -> bool:
    """Whether its attributes are watched. Those of a model or a logger, say, are not."""
    return (
        isinstance(item, (*_NAMESPACES, Mapping, MutableSequence))
        or (is_map_style(item) and not isinstance(item, nn.Module))
        or is_marked(item)
        or type(item) is nn.Sequential
        or type(item).__module__.startswith(_OPENED)
        or is_record(item)
        or is_sparse_matrix(item)
    ) and not (isinstance(item, type) or is_store(item))


def _data_of(cls: type) -> list[object]:
    return [
        value
        for base in cls.__mro__
        if not base.__module__.startswith(_LIBRARIES)
        for name, value in vars(base).items()
        if not name.startswith("__") and not hasattr(type(value), "__get__")
    ]


def _items(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, Mapping) else container)


def _ids(container: Iterable[object]) -> list[object]:
    return [(item,) if type(item) in (int, str) else id(item) for item in _items(container)]


def _layout(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, is_backed(tensor)
