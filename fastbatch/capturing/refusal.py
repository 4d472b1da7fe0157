"""Why a step cannot be captured, and which of the user's lines is the cause."""

from __future__ import annotations

import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import TypeAlias

Line: TypeAlias = tuple[CodeType, int] | None

_TRUSTED = "torch", "torch_geometric", "torchvision", "fastbatch.capturing"


class Refusal(BaseException):
    """It is no `Exception`, so that neither the step nor PyG catches it."""

    def __init__(self, cause: str, line: Line = None) -> None:
        """`cause` goes on from "The step"."""
        self.cause, self.line = cause, line or users_line()

    def text(self, step: object = None) -> str:
        """If it is no single line's fault, it names the step's first."""
        code = getattr(inspect.unwrap(step), "__code__", None) if callable(step) else None
        if (line := self.line or (code and (code, code.co_firstlineno))) is None:
            return f"The step {self.cause}."
        file, number = line[0].co_filename, line[1]
        source = linecache.getline(file, number).strip()
        return f"The step {self.cause}. See {file}, line {number}{': ' * bool(source)}{source}"

    __str__ = text


def summary(error: Exception) -> str:
    first, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first.rstrip('.')}"


def is_trusted(module: str | None) -> bool:
    """Whether that module's code does nothing but run operators and set attributes."""
    return f"{module}.".startswith(tuple([f"{name}." for name in _TRUSTED]))


def is_standard(module: str | None) -> bool:
    name = str(module).partition(".")[0]
    return name in sys.stdlib_module_names or name == "typing_extensions"


def module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")


def is_users(frame: FrameType) -> bool:
    """The standard library's code counts as its caller's."""
    while is_standard(module_of(frame)) and frame.f_back is not None:
        frame = frame.f_back
    return not is_trusted(module_of(frame))


def last_users(frames: Iterable[tuple[FrameType, int]]) -> Line:
    """Of frames from the outermost on. Those outside the step are passed over."""
    line = None
    for frame, number in frames:
        module = str(module_of(frame))
        if module == f"{__package__}.steps":
            line = None
        elif not (is_trusted(module) or is_standard(module) or module.endswith("_propagate")):
            installed = "site-packages" in frame.f_code.co_filename
            line = line if installed and line else (frame.f_code, number)
    return line


def users_line() -> Line:
    """The innermost line of the user's that is running."""
    return last_users(reversed([*traceback.walk_stack(inspect.currentframe())]))


def in_pyg() -> str:
    """Words that name the innermost function of PyG's that is running, if there is one."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (module := str(module_of(frame))).startswith("torch_geometric."):
            return f", in {module}.{frame.f_code.co_name}"
    return ""
