"""Seeds the generators that a step in Python may draw from, and puts them back."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..base.reachable import reachable
from ..kernels.hashes import mix
from .known import is_known

_LOCK = threading.RLock()


class Generators:
    """Finds those that steps or their code refer to, once for each step."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[object, list[Any]]] = {}  # with the step, for its id

    def of(self, steps: Iterable[object]) -> list[Any]:
        return [generator for step in steps for generator in self._of(step)]

    def _of(self, step: object) -> list[Any]:
        if id(step) not in self._found:
            kinds: tuple[type, ...] = random.Random, torch.Generator
            if numpy := sys.modules.get("numpy"):
                kinds += numpy.random.Generator, numpy.random.RandomState
            found = () if is_known(step) else reachable([step], kinds)
            self._found[id(step)] = step, [g for g in found if type(g) is not random.SystemRandom]
        return self._found[id(step)][1]


def seed(key: int, own: Sequence[Any] = ()) -> None:
    """Seed these generators, and the global ones of Python, NumPy and torch's CPU."""
    for number, generator in enumerate(own, 1):  # first, since a global one may be among them
        value = mix((key + number) % 2**64)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(value)
        elif bits := getattr(generator, "bit_generator", None):
            bits.state = type(bits)(value).state
        else:
            generator.seed(value % 2**32)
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
