"""Which Python code a step runs, and whether it calls anything with an effect that is not seen."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from .recorder import WAITS, Recorder
from .refusal import Line, Refusal, is_standard, is_trusted, is_users, module_of, users_line

_PURE_MODULES = {"builtins", "math", "_operator", "itertools", "_functools", "_abc", "_collections"}
_IMPURE = {"print", "open", "input", "exec", "eval", "breakpoint", "globals"}
# Their state is all in view of guards.py.
_PURE_OWNERS = (
    *(dict, list, set, frozenset, tuple, collections.deque, str, bytes, int, float, slice, range),
    *(torch.Tensor, type(vars(object))),
)
# torch's own code may call these for the user, and they run no operator.
_TO_HOST = {"tolist", "numpy", "_cuda_synchronize", "synchronize"}
_OF_STREAMS = {"_cuda_setStream", "record", "query", "manual_seed", "seed", "set_state"}
_DISTRIBUTED = "torch.nn.parallel.", "torch.distributed.fsdp"


def is_pure(function: Any) -> bool:
    """Of a function that is not written in Python."""
    owner = getattr(function, "__self__", None)
    if is_trusted(getattr(function, "__module__", None)):
        return True
    if owner is None or isinstance(owner, ModuleType):
        module = (
            getattr(owner, "__name__", None) or getattr(function, "__module__", None) or "torch"
        )
        return is_trusted(module) or (module in _PURE_MODULES and function.__name__ not in _IMPURE)
    kind = owner if isinstance(owner, type) else type(owner)
    torchs = is_trusted(kind.__module__) or issubclass(kind, torch.autograd.Function)
    return kind is object or torchs or issubclass(kind, _PURE_OWNERS)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """The garbage collector runs others' code. A graph that dies in a capture crashes torch."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Calls:
    """Of one run."""

    def __init__(self) -> None:
        self.refusal: Refusal | None = None
        self.library: dict[CodeType, Line] = {}  # with the user's line that first led there
        self.users: dict[CodeType, dict[str, Any]] = {}  # with their globals
        self.standard: set[CodeType] = set()  # those of `users` that are the standard library's

    def covers(self, other: Calls) -> bool:
        return (
            other.library.keys() <= self.library.keys() and other.users.keys() == self.users.keys()
        )

    @contextlib.contextmanager
    def noted(self, recorder: Recorder) -> Iterator[None]:
        def profile(frame: FrameType, event: str, function: Any) -> None:
            if recorder.paused or recorder.dispatching:
                return
            if event == "call":
                self._note(frame)
            elif event == "c_call" and (name := function.__name__) != "setprofile":
                owner = type(getattr(function, "__self__", None))
                torchs = owner is ModuleType or is_trusted(owner.__module__)
                if name in _TO_HOST and torchs:
                    self._refuse(WAITS)
                elif (name in _OF_STREAMS and torchs) or (
                    is_users(frame) and not is_pure(function)
                ):
                    self._refuse(f"calls {name}, which a replay would not")

        # Autograd's own threads would have no profile function.
        with no_collection(), torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(profile)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _note(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(module_of(frame))
        if module.startswith(_DISTRIBUTED):
            self._refuse("runs a model that other ranks take part in")
        if is_users(frame):
            self.users[code] = frame.f_globals
            self.standard.update([code] * is_standard(module))
        elif code not in self.library and not module.startswith(str(__package__)):
            self.library[code] = users_line()

    def _refuse(self, cause: str) -> None:
        self.refusal = self.refusal or Refusal(cause)
