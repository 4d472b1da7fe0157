"""All that a step can read or write in Python, as it is now.

A step that changes any of it has an effect that a replay would lose. A change between two steps,
such as `model.eval()`, may change what the step does.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import itertools
import numbers
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .calls import Calls, is_pure
from .optimizers import SCHEDULED
from .refusal import Line, Refusal, is_standard, is_trusted
from .torch_internals import HOOKS, global_hooks

MAX_OBJECTS = 100_000
_VALUES = (type(None), numbers.Number, str, bytes, range, enum.Enum, torch.dtype, torch.device)
_CONSTANTS = (slice, type(...), type(NotImplemented), CodeType, types.GenericAlias, types.UnionType)
_BY_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__", "format", "attrgetter"}
_PARTS = {
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}
_TENSOR = Tensor.data_ptr, operator.attrgetter("requires_grad"), Tensor.numel
_MISSING = object()
_IMMUTABLE = 1 << 8  # among the flags of a class that is written in C


class Guards:
    """It follows only the attributes and the globals that the code which has run can name."""

    def __init__(self, step: object, calls: Calls, groups: list[dict[str, Any]]) -> None:
        """`groups` are the parameter groups whose options are read anew for each replay."""
        self._calls, own = calls, _names(calls.users)
        self._names = own | _names(calls.library) | {"state", "param_groups", "__call__"}
        self._all_names = bool(_BY_ANY_NAME & _names(calls.users.keys() - calls.standard))
        self._groups = set() if "param_groups" in own else set(map(id, groups))
        strings = {c for code in calls.users for c in code.co_consts if isinstance(c, str)}
        self._unguarded = SCHEDULED - strings
        self.tensors: list[Tensor] = []
        self.functions: set[CodeType] = set()
        self._items: list[tuple[Mapping[Any, Any], Any]] = []
        self._attributes: list[tuple[object, str, str]] = []
        self._containers: list[tuple[Any, str]] = []
        self._sized: list[tuple[Any, str]] = []
        self._labels: list[str] = []  # of the tensors
        self._seen: dict[int, object] = {}
        self._pending: list[tuple[object, str]] = [(step, "step")]
        for code, scope in calls.users.items():
            self._add_items(scope, code.co_names)
            imports = (
                each.argval for each, _ in _instructions(code) if each.opname == "IMPORT_NAME"
            )
            self._pending += [(sys.modules.get(name), name) for name in imports]
        self._pending += [(hooks, "hooks") for hooks in global_hooks()]
        while self._pending:
            self._visit(*self._pending.pop())
        self._readers = [list(each) for each in _columns(self._items, 2)]
        self._readers += [list(each) for each in _columns(self._attributes, 2)]
        values = [(c.values(), label) for c, label in self._containers if isinstance(c, dict)]
        self._labelled = self._containers + values
        self._views = [each for each, _ in self._labelled if each]  # the others' lengths tell
        self._owners = [each for each, _ in self._sized]
        self._then, self._numbers = list(self._objects()), self._measures()
        self._copies = [each.copy() for each, _ in self._containers]

    def hold(self) -> bool:
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # one has been deleted
            return self._measures() == self._numbers and (
                all(map(operator.is_, self._objects(), self._then))
                or all(map(_is_same, self._objects(), self._then))
            )
        return False

    def changed(self) -> tuple[str, Line]:
        """The name of something that has changed, and a line that uses it."""
        labels = [label for _, label in self._sized] + self._labels * len(_TENSOR) + ["a mode"] * 9
        pairs = zip(labels, self._measures(), self._numbers, strict=False)
        name = next((label for label, now, then in pairs if now != then), None)
        labels = [str(key) for _, key in self._items] + [each[2] for each in self._attributes]
        labels += [label for each, label in self._labelled for _ in each]
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            pairs = zip(labels, self._objects(), self._then, strict=False)
            name = name or next((label for label, *both in pairs if not _is_same(*both)), None)
        return name or "a variable", self._line(name)

    def restore(self) -> None:
        """After a run that was stopped half way."""
        then = iter(self._then)
        for (mapping, key), old in zip(self._items, then, strict=False):
            if isinstance(mapping, dict) and mapping.get(key, _MISSING) is not old:
                mapping[key] = old
        for (owner, name, _), old in zip(self._attributes, then, strict=False):
            if name == "cell_contents" or getattr(owner, name, _MISSING) is not old:
                setattr(owner, name, old)
        for (container, _), old in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(old)
        for tensor, old in zip(
            self.tensors, self._numbers[len(self._owners) + len(self.tensors) :], strict=False
        ):
            if tensor.requires_grad != old:
                tensor.requires_grad_(bool(old))

    def _objects(self) -> Iterator[object]:
        mappings, keys, owners, names = self._readers
        return itertools.chain(
            map(operator.getitem, mappings, keys), map(getattr, owners, names), *self._views
        )

    def _measures(self) -> list[object]:
        of_tensors = itertools.chain(*(map(read, self.tensors) for read in _TENSOR))
        return [*map(len, self._owners), *of_tensors, *_modes()]

    def _visit(self, value: Any, label: str) -> None:
        if isinstance(value, _VALUES + _CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) + len(self._pending) > MAX_OBJECTS:
            raise Refusal(f"can reach over {MAX_OBJECTS:,} objects by {label}", self._line(label))
        if isinstance(value, Tensor):
            self._add_tensor(value, label)
        elif isinstance(value, types.FunctionType):
            self._add_function(value, label)
        elif isinstance(value, types.ModuleType | type):
            self._add_namespace(value)
        elif isinstance(value, types.BuiltinFunctionType):
            if not is_pure(value):
                raise Refusal(f"calls {label}, which a replay would not", self._line(label))
            if not is_trusted(value.__module__):
                self._pending.append((value.__self__, label))
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), label))
        elif type(value) in _PARTS:
            self._pending += [(getattr(value, name), label) for name in _PARTS[type(value)]]
        else:
            self._add_object(value, label)

    def _add_tensor(self, tensor: Tensor, label: str) -> None:
        if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            self.tensors.append(tensor)
            self._labels.append(label)
        self._add_items(vars(tensor), list(vars(tensor)) if self._all_names else self._names)
        self._sized.append((vars(tensor), label))
        if tensor.requires_grad:
            self._add_attributes(tensor, HOOKS, label)

    def _add_function(self, function: types.FunctionType, label: str) -> None:
        code = function.__code__
        if code in self._calls.users or code in self._calls.library:
            self.functions.add(code)
            for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
                self._add_attributes(cell, ["cell_contents"], name)
            self._pending += [(function.__defaults__, label), (function.__kwdefaults__, label)]
        self._add_items(vars(function), self._names)

    def _add_namespace(self, space: types.ModuleType | type) -> None:
        if isinstance(space, types.ModuleType):
            if not is_trusted(space.__name__):
                self._add_items(vars(space), _names(self._calls.users))
                self._sized.append((vars(space), space.__name__))
        elif not (is_trusted(space.__module__) or space.__flags__ & _IMMUTABLE):
            special = [name for name in vars(space) if name.startswith("__")]
            methods = [n for n in special if isinstance(vars(space)[n], types.FunctionType)]
            every = self._all_names and not is_standard(space.__module__)
            names = set(vars(space)) if every else self._names
            self._add_items(vars(space), {*names.difference(special, ["_abc_impl"]), *methods})
            self._pending += [(base, base.__name__) for base in space.__bases__]

    def _add_object(self, value: Any, label: str) -> None:
        kind = type(value)
        known = isinstance(value, dict | list | set | collections.deque | tuple | frozenset)
        if id(value) in self._groups:
            self._add_items(value, value.keys() - self._unguarded)
        elif known:
            if not isinstance(value, tuple | frozenset):
                self._containers.append((value, label))
                self._sized.append((value, label))
            items = value.values() if isinstance(value, dict) else value
            self._pending += [(item, label) for item in itertools.islice(items, MAX_OBJECTS)]
        if isinstance(own := getattr(value, "__dict__", None), dict):
            every = self._all_names and not is_trusted(kind.__module__)
            self._add_items(own, list(own) if every else self._names)
            self._sized.append((own, label))
        elif hasattr(kind, "__slots__"):
            slots = [
                n for n in dir(kind) if isinstance(getattr(kind, n, 0), _SLOT) and n[:2] != "__"
            ]
            self._add_attributes(value, slots)
        elif not (known or is_trusted(kind.__module__) or kind.__name__ in _STATELESS):
            cause = f"uses {label}, and changes of that {kind.__name__} cannot be seen"
            raise Refusal(cause, self._line(label))
        self._pending.append((kind, kind.__name__))

    def _add_items(self, mapping: Mapping[str, Any], keys: Iterable[str]) -> None:
        for key in mapping.keys() & keys:
            self._items.append((mapping, key))
            self._pending.append((mapping[key], key))

    def _add_attributes(self, owner: object, names: Iterable[str], label: str = "") -> None:
        for name in names:
            with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                self._pending.append((getattr(owner, name), label or name))
                self._attributes.append((owner, name, label or name))

    def _line(self, name: str | None) -> Line:
        """One that assigns to this name, or else the first that uses it."""
        found = [
            (not each.opname.startswith("STORE"), number, id(code), code)
            for code in self._calls.users.keys() - self._calls.standard
            for each, number in _instructions(code)
            if each.argval == name and each.opname not in ("MAKE_CELL", "COPY_FREE_VARS")
        ]
        if found:
            return min(found)[3], min(found)[1]
        lines = (line for code, line in self._calls.library.items() if _stores(code, name))
        return next(lines, None)


_SLOT = types.MemberDescriptorType
_STATELESS = {
    *("object", "ufunc", "member_descriptor", "getset_descriptor", "_tuplegetter", "Pattern"),
    *("method_descriptor", "wrapper_descriptor", "itemgetter", "ContextVar"),
}


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in dis.get_instructions(code):
        yield each, (number := starts.get(each.offset) or number)


def _stores(code: CodeType, name: str | None) -> bool:
    each = dis.get_instructions(code) if name in code.co_names else ()
    return any(one.opname.startswith("STORE") and one.argval == name for one in each)


def _names(codes: Iterable[CodeType]) -> set[str]:
    """A string may name an attribute too."""
    each = ((*code.co_names, *code.co_consts) for code in codes)
    return {name for names in each for name in names if isinstance(name, str)}


def _columns(rows: list[Any], count: int) -> list[Iterable[Any]]:
    return [map(operator.itemgetter(at), rows) for at in range(count)]


def _is_same(now: object, then: object) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _VALUES) and now == then)


def _modes() -> list[object]:
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        torch.get_default_dtype(),
    ]
