"""Keeps what a shard's `load` draws apart from what the training draws.

The global generators belong to the process, so a load may use them only while the training waits.
It then finds them seeded for its shard and epoch, and they are put back afterwards. A load that
runs beside the training is stopped just before it touches one, and is run again in that way.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ..base.arguments import is_array, warn
from ..base.generators import Generators, forked, global_generators, states_of
from ..base.reachable import reachable
from ..kernels import cuda
from ..kernels.hashes import mix
from ..store.store import Store

T = TypeVar("T")

_DRAWING = re.compile(
    "rand|normal_?$|uniform|bernoulli|multinomial|poisson$|binomial|exponential|geometric|cauchy"
    "|dropout|standard_gamma|dirichlet|gumbel|rrelu|fractional"
)
_SEEDING = "torch.random", "torch.cuda.random"
# NumPy's functions that use its global generator, but are no methods of it.
_UNBOUND = "seed", "sample", "ranf", "get_bit_generator", "set_bit_generator"
_PYTHONS = random.random.__self__  # type: ignore[attr-defined]
_local = threading.local()  # `watch` ends that of this thread


class _Stopped(BaseException):
    """No `except Exception` of a load holds it up."""


class ShardDraws:
    """Of one loader. Once a load has drawn, no more run beside the training."""

    def __init__(self, load: object = None) -> None:
        parts = reachable([load], (object,))  # the watch does not see into a `partial`
        self._drew, self._warned = any(_is_numpys(part, module=False) for part in parts), False

    def ahead(self, work: Callable[[], T], alone: bool) -> T | None:
        """Return the result, or None if it needs the generators. `alone`: they are `seeded`."""
        if alone:
            generators = _generators()
            before, result = states_of(generators), work()
            self._drew |= states_of(generators) != before
            return result
        if self._drew:
            return None
        with contextlib.suppress(_Stopped), contextlib.ExitStack() as _local.watch:
            _local.watch.enter_context(_Watch(self._stop))
            result = work()
        return None if self._drew else result

    def now(self, work: Callable[[], T], seed: int) -> T:
        """Do what `ahead` could not."""
        if not self._warned:
            self._warned = True
            warn(
                "Loading a shard uses a global random generator, so the training waits for each "
                "load. To load beside it, draw from your own, as from "
                "torch.Generator().manual_seed(key) or numpy.random.default_rng(key)."
            )
        with seeded(seed):
            return work()

    def _stop(self) -> NoReturn:
        self._drew = True
        raise _Stopped


def loaded(load: Callable[[Any], object], key: object, transforms: bool) -> object:
    """Call the user's `load`. The watch slows Python, so it ends with the last of their code."""
    watch, data = getattr(_local, "watch", None), load(key)
    if watch is not None and not transforms and _is_plain(data):
        watch.close()
    return data


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the block."""
    with forked(generators := _generators()):
        for number, generator in enumerate(generators.values()):
            own = mix(seed + number & 2**64 - 1)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own >> 32)
        yield


def seed_of(seed: int, epoch: int, shard: int) -> int:
    return mix(mix(mix(seed) ^ epoch) ^ shard)


def _generators() -> Generators:
    return {**global_generators(), **{str(i): each for i, each in enumerate(cuda.generators())}}


class _Watch(TorchFunctionMode):
    """Calls `stop` before this thread uses a global generator.

    As a mode it sees torch's functions, and as the thread's profiler Python's, and any seeding.
    NumPy's are compiled so that neither sees them: it goes by the code that names or gets them.
    """

    def __init__(self, stop: Callable[[], NoReturn]) -> None:
        self.stop = stop
        self._seen: dict[int, types.CodeType] = {}

    def __enter__(self) -> _Watch:
        super().__enter__()
        self._profiler = sys.getprofile()
        sys.setprofile(self)
        return self

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(self._profiler if callable(self._profiler) else None)
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _DRAWING.search(getattr(func, "__name__", "")):
            given = kwargs.get("generator")
            is_global = given is None or any(given is each for each in _generators().values())
            if is_global and kwargs.get("training", True):
                self.stop()
        return func(*args, **kwargs)

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> None:
        if event == "c_call":
            owner = getattr(value, "__self__", None)
            uses = owner is _PYTHONS or owner is torch.default_generator
        elif event == "call":
            uses = frame.f_globals.get("__name__") in _SEEDING or self._needs_numpys(frame)
        else:  # as pandas, SciPy and scikit-learn come by the generator
            uses = event == "return" and _is_numpys(value)
        if uses:
            self.stop()

    def _needs_numpys(self, frame: types.FrameType) -> bool:
        """Whether the code names one of NumPy's global functions. Each is looked at once."""
        code, module = frame.f_code, sys.modules.get("numpy.random")
        if module is None or id(code) in self._seen:
            return False
        self._seen[id(code)] = code
        if str(frame.f_globals.get("__name__")).startswith(("fastbatch.", "torch.", "importlib")):
            return False
        own = {} if code.co_name == "<module>" else frame.f_locals
        scope = collections.ChainMap(own, frame.f_globals)
        named = map(scope.get, (*code.co_names, *own))
        if any(_is_numpys(each, module=False) for each in named):
            return True
        names = {
            name for name in code.co_names if _is_numpys(getattr(module, name, None), module=False)
        }
        if not names or "numpy.random" in code.co_names:  # which it imports
            return bool(names)
        words = [each.argval for each in dis.get_instructions(code) if type(each.argval) is str]
        imports, numpy = "numpy" in code.co_names, sys.modules["numpy"]
        return any(
            scope.get(of) is module or (of == "random" and (imports or scope.get(top) is numpy))
            for top, of, name in zip(["", *words], words, words[1:], strict=False)
            if name in names
        )


def _is_numpys(value: object, module: bool = True) -> bool:
    """Whether it is NumPy's global generator, a function of it, or the `module` that has those."""
    if (numpy := sys.modules.get("numpy.random")) is None or not hasattr(numpy, "rand"):
        return False
    if type(value) is type(numpy.seed) and any(value is getattr(numpy, n, None) for n in _UNBOUND):
        return True
    owner: Any = value.__self__ if type(value) is type(numpy.rand) else value  # type: ignore[attr-defined]
    return owner is numpy.rand.__self__ or (module and value is numpy)


def _is_plain(data: Any) -> bool:
    """Whether packing it only reads."""
    if type(data) in (tuple, dict):
        return all(map(_is_plain, data.values() if isinstance(data, dict) else data))
    return type(data) in (list, torch.Tensor, Store) or is_array(data)
