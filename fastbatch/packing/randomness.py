"""Notices that reading a dataset draws random numbers, which packing would freeze."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..kernels import cuda

_SEARCH_LIMIT = 2000  # objects; a dataset's generators are close to it
_SMALL = 32  # items; a longer container holds samples


class RandomnessWatch:
    """Watches the global generators, and private ones that the dataset or its code refers to."""

    def __init__(self, name: str, dataset: Any) -> None:
        self._name, self._fresh_entropy = name, False
        generators = [random, torch.default_generator, *_reachable(dataset)]
        if numpy := sys.modules.get("numpy"):
            generators.append(numpy.random)
        self._accessors = list(map(_accessors, generators))
        self._states = [get() for get, _ in self._accessors]
        self._on_gpus: list[tuple[torch.Generator, torch.Generator]] = []  # each, and a copy
        self._watch_gpus()

    def check(self) -> None:
        """If a generator has moved, put it back and raise."""
        moved = self._fresh_entropy
        for (get, put), state in zip(self._accessors, self._states, strict=True):
            if _comparable(get()) != _comparable(state):
                put(state)
                moved = True
        for generator, before in self._on_gpus:
            # torch.manual_seed reaches every GPU, and fork_rng(devices=[]) leaves them so. That is
            # no draw, and what is drawn after it is the dataset's own.
            same_seed = generator.initial_seed() == before.initial_seed()
            moved |= same_seed and generator.get_offset() > before.get_offset()
            if not same_seed or generator.get_offset() != before.get_offset():
                generator.set_state(before.get_state())
        if moved:
            raise ValueError(
                f"Reading a sample of {self._name} draws random numbers, and packing would keep "
                "one draw for all epochs. Pass freeze=True if you mean that. Otherwise move the "
                "random part into Loader(batch_transform=...), which runs on each batch."
            )

    @contextlib.contextmanager
    def closely(self) -> Iterator[None]:
        """Also see a generator that the block seeds from the system, as `default_rng()` does."""

        def notice(frame: Any, event: str, function: Any) -> None:
            if event == "c_call":
                reseeds = getattr(function, "__qualname__", "") == "Generator.seed"  # torch's
                self._fresh_entropy |= reseeds or function is os.urandom
            if event == "call" and frame.f_code is random.Random.seed.__code__:
                self._fresh_entropy |= frame.f_locals["a"] is None

        self._watch_gpus()  # reading may have started CUDA
        free = sys.getprofile() is None  # a profiler keeps its place
        if free:
            sys.setprofile(notice)
        try:
            yield
        finally:
            if free:
                sys.setprofile(None)
        self.check()

    def _watch_gpus(self) -> None:
        self._on_gpus = self._on_gpus or [(g, g.clone_state()) for g in cuda.generators()]


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if not hasattr(generator, "get_state") and hasattr(generator, "bit_generator"):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [part.tolist() if hasattr(part, "tolist") else part for part in state]
    return state.tolist() if hasattr(state, "tolist") else state


def _reachable(root: Any) -> Iterator[Any]:
    """Search breadth first through attributes, small containers, closures and used globals."""
    kinds: tuple[type, ...] = (random.Random, torch.Generator)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    queue, seen = [root], {id(root)}
    for item in queue:
        if issubclass(type(item), kinds):
            if type(item) is not random.SystemRandom:  # it has no state, but calls urandom
                yield item
        elif len(queue) < _SEARCH_LIMIT:
            for other in _neighbours(item):
                if id(other) not in seen:
                    seen.add(id(other))
                    queue.append(other)


def _neighbours(item: Any) -> list[Any]:
    kind = type(item)
    if kind in (list, tuple, dict):
        return [] if len(item) > _SMALL else list(item.values() if kind is dict else item)
    if kind is functools.partial:
        return [item.func, item.args, item.keywords]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [item.__self__, getattr(item, "__func__", None)]
    if kind is types.FunctionType:
        cells = []
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # not filled yet
                cells.append(cell.cell_contents)
        return [*cells, item.__defaults__, *map(item.__globals__.get, item.__code__.co_names)]
    if issubclass(kind, type | types.ModuleType | torch.Tensor):
        return []
    own = [c for c in kind.__mro__ if not c.__module__.startswith(("torch", "builtins", "typing"))]
    members = [value for cls in own for value in vars(cls).values()]
    return [*getattr(item, "__dict__", {}).values(), *members]
