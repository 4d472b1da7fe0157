"""Notices that reading a dataset draws random numbers, which packing would freeze."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import types
from collections.abc import Iterator, Sequence

import torch

from ..base.reachable import profiled, reachable
from ..kernels import cuda
from ..stages.transforms.generators import accessors
from ..stages.transforms.known import describe, is_marked

_FAR = 2**48  # an offset of a GPU's generator that no seeding leaves it at


class RandomnessWatch:
    """Watches the global generators, and private ones that datasets or their code refer to."""

    def __init__(self, datasets: Sequence[object]) -> None:
        kinds: tuple[type, ...] = (random.Random, torch.Generator)
        generators: list[object] = [random, torch.default_generator]
        if numpy := sys.modules.get("numpy"):
            kinds += (numpy.random.Generator, numpy.random.RandomState)
            generators.append(numpy.random)
        # SystemRandom has no state, but calls urandom.
        generators += (g for g in reachable(datasets, kinds) if type(g) is not random.SystemRandom)
        self._accessors = list(map(accessors, generators))
        self._states = [get() for get, _ in self._accessors]
        self._on_gpus: list[tuple[torch.Generator, torch.Tensor, int]] = []
        self._fresh_entropy = False

    def __enter__(self) -> RandomnessWatch:
        self._watch_gpus()
        return self

    def __exit__(self, *error: object) -> None:
        for generator, state, _ in self._on_gpus:
            generator.set_state(state)

    def drew(self) -> bool:
        """Whether a generator has moved."""
        states = zip(self._accessors, self._states, strict=True)
        return (
            self._fresh_entropy
            or any(generator.get_offset() > offset for generator, _, offset in self._on_gpus)
            or any(_comparable(get()) != _comparable(state) for (get, _), state in states)
        )

    def undo(self) -> None:
        for (_, put), state in zip(self._accessors, self._states, strict=True):
            put(state)

    @contextlib.contextmanager
    def closely(self) -> Iterator[None]:
        """Also see a generator that the block seeds from the system, as `default_rng()` does."""

        def notice(frame: types.FrameType, event: str, function: object) -> None:
            if event == "c_call":
                reseeds = getattr(function, "__qualname__", "") == "Generator.seed"  # torch's
                self._fresh_entropy |= reseeds or function is os.urandom
            if event == "call" and frame.f_code is random.Random.seed.__code__:
                self._fresh_entropy |= frame.f_locals["a"] is None

        self._watch_gpus()  # reading may have started CUDA
        with profiled(notice):
            yield

    def _watch_gpus(self) -> None:
        """`torch.manual_seed` reaches every GPU, and `fork_rng(devices=[])` leaves them seeded.

        That is no draw, nor is what follows it. Skipping far ahead tells the two apart.
        """
        for generator in () if self._on_gpus else cuda.generators():
            self._on_gpus.append((generator, generator.get_state(), generator.get_offset() + _FAR))
            generator.set_offset(self._on_gpus[-1][2])


def drew_though_marked(marked: Sequence[object]) -> ValueError:
    names = " or ".join(dict.fromkeys(map(describe, marked)))
    return ValueError(
        f"{names} is marked as deterministic, but random numbers were drawn as it ran, and packing "
        "would keep one draw for all epochs. Take fastbatch.deterministic off it."
    )


@contextlib.contextmanager
def requiring_no_draws(steps: Sequence[object]) -> Iterator[None]:
    """Raise if a block draws in which marked transforms run."""
    if not (marked := list(filter(is_marked, steps))):
        yield
        return
    with RandomnessWatch(marked) as watch:
        yield
        if watch.drew():
            watch.undo()
            raise drew_though_marked(marked)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    if isinstance(state, tuple):
        return [part.tolist() if hasattr(part, "tolist") else part for part in state]
    return state.tolist() if hasattr(state, "tolist") else state
