"""Seeds the global generators for a step in Python, finds its own, and puts them back."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...base.reachable import reachable
from .known import is_known

_LOCK = threading.RLock()


def generators_of(steps: Iterable[object]) -> dict[str, Any]:
    """Those that the steps or their code refer to, by name, except for the global ones."""
    kinds: tuple[type, ...] = random.Random, torch.Generator
    shared = [torch.default_generator, getattr(random.random, "__self__", None)]
    if numpy := sys.modules.get("numpy"):
        kinds += numpy.random.Generator, numpy.random.RandomState
        shared.append(getattr(numpy.random.rand, "__self__", None))
    found = reachable([step for step in steps if not is_known(step)], kinds)
    own = (g for g in found if type(g) is not random.SystemRandom and g not in shared)
    return {f"{number} {type(g).__name__}": g for number, g in enumerate(own)}


def seed(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU, each in its own way."""
    low, high = key & 2**32 - 1, key >> 32 & 2**32 - 1
    random.seed(key % 2**64)
    torch.default_generator.manual_seed(low)  # it uses 32 bits
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(high)


@contextlib.contextmanager
def generators_kept(own: Iterable[Any] = ()) -> Iterator[None]:
    """Put back what `seed` changes, so that the training loop's own draws go on as they would."""
    with _LOCK:
        numpy = sys.modules.get("numpy")
        every = [random, torch.default_generator, *([numpy.random] if numpy else []), *own]
        states = [(put, get()) for get, put in map(accessors, every)]
        try:
            yield
        finally:
            for put, state in states:
                put(state)


def accessors(generator: Any) -> tuple[Callable[[], object], Callable[[object], object]]:
    """What gets its state, and what sets that."""
    if not hasattr(generator, "get_state") and hasattr(generator, "bit_generator"):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state
