"""A state says how far an epoch has come, in plain values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..base.arguments import integer

STATE_FORMAT = 1
State: TypeAlias = dict[str, Any]
SavedState: TypeAlias = Mapping[str, Any]  # which may hold anything

_MEANINGS = {
    "order": "the order",
    "order seed": "the seed of the DistributedSampler",
    "n": "the length of the dataset",
    "length": "the length of an epoch",
    "shards": "the number of shards",
    "names": "the checksum of the shards' names, in their order,",
    "lengths": "the checksum of the shards' lengths",
}


def check_state(state: SavedState, same: SavedState, others: Iterable[str]) -> None:
    """Raise unless `state` is of a known format, has the values `same`, and has the `others`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict from state_dict(), not {type(state).__name__}.")
    if (
        "format" in state
        and integer("The state's format", state["format"], 1, 2**63) > STATE_FORMAT
    ):
        raise ValueError(
            f"This state has format {state['format']}, and this fastbatch reads up to "
            f"{STATE_FORMAT}. Upgrade fastbatch."
        )
    for key, value in same.items():
        if key in state and state[key] != value:
            raise ValueError(
                f"In this state {_MEANINGS.get(key, key)} is {state[key]!r}, but here it is "
                f"{value!r}. Load it into a loader like the one that saved it."
            )
    if missing := [key for key in ("format", *same, *others) if key not in state]:
        raise ValueError(f"This is not a whole fastbatch state: it lacks {', '.join(missing)}.")


def number(state: SavedState, key: str, most: int) -> int:
    """Return one of its values, which is 0 where it is left out, or raise."""
    return integer(f"The state's {key}", state.get(key, 0), 0, most)
