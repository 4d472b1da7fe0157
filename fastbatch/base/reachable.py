"""Two looks into a user's code: what it refers to, and what it calls."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_SEARCH_LIMIT = 2000  # objects for each root; what matters is close to it
_SMALL = 32  # items; a longer container holds samples


def reachable(roots: Sequence[object], kinds: tuple[type, ...]) -> Iterator[object]:
    """Search breadth first through attributes, small containers, closures and used globals."""
    seen: dict[int, object] = {}
    for root in roots:
        queue = [] if id(root) in seen else [seen.setdefault(id(root), root)]
        for item in queue:
            if issubclass(type(item), kinds):
                yield item
            if len(queue) < _SEARCH_LIMIT:
                queue += (seen.setdefault(id(o), o) for o in _neighbours(item) if id(o) not in seen)


def _neighbours(item: Any) -> list[Any]:
    kind = type(item)
    if issubclass(kind, list | tuple | dict) and not getattr(item, "__dict__", None):
        plain = dict.values(item) if issubclass(kind, dict) else item
        if kind.__getitem__ in (list.__getitem__, tuple.__getitem__, dict.__getitem__):
            return [] if len(item) > _SMALL else list(plain)
    if kind is functools.partial:
        return [item.func, item.args, item.keywords]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [item.__self__, getattr(item, "__func__", None)]
    if kind is types.FunctionType:
        cells = []
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # not filled yet
                cells.append(cell.cell_contents)
        return [*cells, item.__defaults__, *map(item.__globals__.get, _names(item.__code__))]
    if issubclass(kind, type | types.ModuleType | torch.Tensor):
        return []
    own = [c for c in kind.__mro__ if not c.__module__.startswith(("torch", "builtins", "typing"))]
    members = [value for cls in own for value in vars(cls).values()]
    try:
        return [*getattr(item, "__dict__", {}).values(), *members]
    except ReferenceError:  # a proxy whose object is gone
        return []


def _names(code: types.CodeType) -> list[str]:
    """Also those in its comprehensions and inner functions."""
    inner = (name for c in code.co_consts if isinstance(c, types.CodeType) for name in _names(c))
    return [*code.co_names, *inner]


@contextlib.contextmanager
def profiled(notice: Callable[[types.FrameType, str, object], None]) -> Iterator[None]:
    """Show `notice` each call of the block, unless a profiler has that place."""
    free = sys.getprofile() is None
    if free:
        sys.setprofile(notice)
    try:
        yield
    finally:
        if free:
            sys.setprofile(None)
