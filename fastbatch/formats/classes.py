"""Classes by name. A file can name only graphs and containers, and imports nothing."""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Iterator, Mapping

from ..schema.graph_support import graph_support

_SCRIPTS = {"__main__", "__mp_main__"}


def name_of(cls: type) -> list[str]:
    """Return `[family, module, qualified name]`."""
    if "torch_geometric.data" in sys.modules and issubclass(cls, _roots("graph")):
        if (base := graph_support().graph_class(cls)) is not cls:
            return ["batch", base.__module__, base.__qualname__]
        family = "graph"
    else:
        family = "list" if issubclass(cls, list) else "mapping"
        family = "namedtuple" if issubclass(cls, tuple) else family
        family = "dataclass" if not _belongs(cls, family) else family
    if not _belongs(cls, family):
        raise TypeError(f"the class {cls.__qualname__}")
    return [family, cls.__module__, cls.__qualname__]


def find(family: str, module: str, name: str) -> type:
    """Return the class of that name among those that exist already."""
    if family == "batch":
        return graph_support().batch_class(find("graph", module, name))
    roots = _roots(family)
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # a module's __getattr__ might import
    if isinstance(found, type) and _belongs(found, family):
        return found
    # A class made inside a function; or one of a script, which is now imported, or the reverse.
    named = [c for c in dict.fromkeys(_descendants(roots)) if c.__qualname__ == name]
    named = [cls for cls in named if _belongs(cls, family)]
    if exact := [cls for cls in named if cls.__module__ == module]:
        return exact[-1]
    moved = [cls for cls in named if _SCRIPTS & {module, cls.__module__}]
    if len(moved) != 1:
        raise ValueError(
            f"it needs the {family} class {module}.{name}, which is not among the imported ones. "
            "Import or define that class first: loading imports nothing on a file's word"
        )
    return moved[0]


def _roots(family: str) -> tuple[type, ...]:
    if family == "graph":
        return graph_support().graph_classes
    mappings = Mapping, dict, types.MappingProxyType
    return {"namedtuple": (tuple,), "list": (list,), "mapping": mappings, "dataclass": (object,)}[
        family
    ]


def _belongs(cls: type, family: str) -> bool:
    if family == "dataclass":
        return dataclasses.is_dataclass(cls)
    return issubclass(cls, _roots(family)) and (family != "namedtuple" or hasattr(cls, "_fields"))


def _descendants(classes: tuple[type, ...] | list[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _descendants(type.__subclasses__(cls))
