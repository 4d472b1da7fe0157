"""Reads a dataset's samples one by one, and refuses to freeze what is random."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch


def read(name: str, dataset: Any, rows: Iterable[int]) -> list[Any]:
    """Return these samples of `dataset`, unless reading them draws from a global generator."""
    before = _generator_states()
    samples = [dataset[i] for i in rows]
    if _generator_states() != before:
        raise ValueError(
            f"Reading a sample of {name} draws random numbers, and packing would keep one draw "
            "for all epochs. If you mean that, pack list(dataset)."
        )
    return samples


def _generator_states() -> list[Any]:
    states: list[Any] = [random.getstate(), torch.get_rng_state().tolist()]
    if numpy := sys.modules.get("numpy"):
        _, key, *position = numpy.random.get_state()
        states += [key.tobytes(), position]
    return states
