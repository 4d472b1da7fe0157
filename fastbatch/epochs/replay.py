"""Resumes a sampler that has no state: reads it again, from what its generators were at the start.

A checksum of the indices shows whether it has given the same ones.
"""

from __future__ import annotations

import array
import collections
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from ..base.arguments import as_indices
from ..base.generators import forked, global_generators, own_generators, set_states, states_of
from .states import SavedState, State

KEYS = "checksum", "rank", "first generators", "order seed"  # that a state has in mid-epoch
MOST_AHEAD = 4_096  # batches that workers may have begun


class Record:
    """Of one pass: the generators that it began with, and the checksums of its last steps."""

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}
        self._checksums = collections.deque(
            [(0, 0)], maxlen=MOST_AHEAD + 3
        )  # each after so many batches

    def state(self, done: int) -> State | None:
        """None if the pass has not come so far."""
        checksum = dict(self._checksums).get(done)
        return None if checksum is None else {"checksum": checksum, "first generators": self._first}

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches. Nothing is read before the first `next`."""
        listed = type(getattr(batches, "sampler", batches)) in (list, tuple)
        plain = listed and type(batches) in (list, tuple, BatchSampler)
        shared, checksum, note = {} if plain else global_generators(), 0, self._checksums.append
        before, self._first = states_of(shared), states_of(own_generators(batches))
        for done, indices in enumerate(batches, 1):
            if done == 1:
                now = states_of(shared)
                self._first |= {name: each for name, each in before.items() if each != now[name]}
            try:
                checksum = zlib.crc32(array.array("q", indices), checksum + 1 & 0xFFFFFFFF)
            except (TypeError, OverflowError):
                checksum = zlib.crc32(_text_of(indices), checksum)
            note((done, checksum))
            yield indices

    def resumed(
        self, batches: Iterable[Any], whole: Iterator[Any], state: SavedState, rank: int
    ) -> bool:
        """Take `whole`, which draws on `read(batches)`, to `state`. Say if it came the same way."""
        done = state["batches"]
        source: Any = getattr(batches, "sampler", batches)
        first, checksum = state.get("first generators", {}), state.get("checksum")
        own, shared = own_generators(batches), global_generators()
        if state.get("rank", rank) != rank:
            # The ranks of a sampler that shards have one order, so any rank's generators serve.
            if first and not hasattr(source, "num_replicas"):
                return False
            checksum = None
        elif "checksum" not in state and not isinstance(batches, Iterator):  # so try it twice
            one, other, epoch = Record(), Record(), getattr(source, "epoch", None)
            with forked({**own, **shared}):
                for each in (one, other):
                    collections.deque(itertools.islice(each.read(batches), done), maxlen=0)
                    if type(epoch) is int and source.epoch != epoch:  # it counts its passes
                        source.epoch = epoch
            if one._checksums != other._checksums:
                return False
        # The training's own numbers go on from where the script has put them.
        with forked(shared):
            set_states({**own, **shared}, first)
            collections.deque(itertools.islice(whole, done), maxlen=0)
        return checksum is None or self._checksums[-1] == (done, checksum)


def _text_of(indices: Any) -> bytes:
    try:
        return repr(as_indices(indices).tolist()).encode()
    except (TypeError, ValueError, IndexError):  # which collating them will explain
        return b""
