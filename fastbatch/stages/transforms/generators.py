"""Seeds the global generators for a step in Python, finds its own, and puts them back."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ...base.reachable import reachable
from .known import is_known

T = TypeVar("T")
_lock = threading.RLock()


def _unlock() -> None:
    """A worker may be forked while another thread holds it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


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


def seed(key: int, python: bool = True, numpy: bool = True) -> None:
    """Seed the global generators of torch's CPU, Python and NumPy, each in its own way."""
    _seed_torch(key)
    if python:
        random.seed(key % 2**64)
    if numpy and (library := sys.modules.get("numpy")):
        library.random.seed(key >> 32 & 2**32 - 1)


class Seeding:
    """Seeds Python's and NumPy's generators only once the steps are seen to draw from them.

    That takes longer than a cheap step does. The batch that shows it is made again, so the results
    are always those of seeding all.
    """

    def __init__(self, always: bool) -> None:
        """A step that has a generator of its own must not run twice, and is seeded `always`."""
        self._used = [always, always]

    def run(self, work: Callable[[Callable[[int], None]], T]) -> T:
        """`work` is given what seeds them for a sample."""
        library = sys.modules.get("numpy")
        every = [random, *([library.random] if library else []), torch.default_generator]
        with _lock:
            pairs = list(map(accessors, every))
            states = [get() for get, _ in pairs]
            while True:
                used = list(self._used)
                own = functools.partial(seed, python=used[0], numpy=used[1])
                try:
                    result = work(own if any(used) else _seed_torch)
                finally:
                    for at, ((get, put), state) in enumerate(zip(pairs[:-1], states, strict=False)):
                        if used[at] or _plain(get()) != _plain(state):
                            self._used[at] = True
                            put(state)
                    pairs[-1][1](states[-1])
                if self._used == used:
                    return result


def _seed_torch(key: int) -> None:
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)  # it uses 32 bits


def _plain(state: Any) -> object:
    """A generator's state, as `==` can compare it."""
    if isinstance(state, dict):
        return list(map(_plain, state.values()))
    if isinstance(state, tuple) and isinstance(state[0], str):  # NumPy's usual one
        return list(map(_plain, state))
    return state.tobytes() if hasattr(state, "tobytes") else state


@contextlib.contextmanager
def generators_kept(own: Iterable[Any] = ()) -> Iterator[None]:
    """Put back what `seed` changes, so that the training loop's own draws go on as they would."""
    with _lock:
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
