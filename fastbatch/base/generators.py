"""The states of torch's, NumPy's and Python's generators, as plain values."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ..kernels.cpu import HOST

Generators: TypeAlias = Mapping[str, Any]  # by name


def global_generators() -> Generators:
    numpy = sys.modules.get("numpy")
    found = {"torch": torch.default_generator, "random": random}
    return found if numpy is None else {**found, "numpy": numpy.random}


def own_generators(sampler: object) -> Generators:
    """Those among the attributes of a sampler, and of the samplers that it wraps."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    found, holders = {}, [("", sampler)]
    for path, holder in holders:
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, torch.utils.data.Sampler):
                holders += [(f"{path}.{name}", value)] * all(value is not h for _, h in holders)
            elif isinstance(value, kinds) and value is not torch.default_generator:
                found[f"{path}.{name}"] = value
    return {name: each for name, each in found.items() if not isinstance(each, random.SystemRandom)}


def states_of(generators: Generators) -> dict[str, Any]:
    """They compare with `==`, and pass through JSON and `torch.load(weights_only=True)`."""
    return {name: _state_of(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif hasattr(generator, "set_state"):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


@contextlib.contextmanager
def forked(generators: Generators) -> Iterator[None]:
    """Put the generators back after the block."""
    before = states_of(generators)
    try:
        yield
    finally:
        set_states(generators, before)


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        copy = bytearray(len(state))
        torch.frombuffer(copy, dtype=torch.uint8).copy_(state.to(HOST))
        return copy.hex()
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]
    legacy = hasattr(generator, "get_state")
    return _plain(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def _plain(state: Any) -> object:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
