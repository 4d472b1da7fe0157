"""What every split of an epoch among the ranks provides."""

from __future__ import annotations

import abc
from typing import NamedTuple

from .cursor import Cursor
from .orders import Ordering, Part
from .ranks import Ranks
from .slices import RankSlice, Uneven
from .spans import Spans
from .states import SavedState, State


class Batches(NamedTuple):
    """Some spans of an epoch's positions, joined and cut at `bounds`."""

    parts: list[Part]
    spans: Spans
    bounds: list[int]
    notes: State  # what a state needs in order to cut them again


class Split(abc.ABC):
    """It deals out single samples; or whole batches, if those differ in size.

    Each split has positions of its own, as keys of a state. They are the same on every rank.
    """

    takes_turns: bool  # whether neighbouring batches go to different ranks in one step

    def __init__(self, order: Ordering, ranks: Ranks, uneven: Uneven, of_batches: bool) -> None:
        self.order, self.ranks, self.uneven, self.of_batches = order, ranks, uneven, of_batches

    def rank_slice(self, length: int, start: int, batch_size: int, drop_last: bool) -> RankSlice:
        """Of so many samples."""
        return RankSlice(length, start, self.ranks.place(), batch_size, self.uneven, drop_last)

    def batch_slice(self, count: int, done: int, drop_last: bool) -> RankSlice:
        """Of so many batches, one a step. Too few to go round may be left, and are dropped."""
        place, uneven = self.ranks.place(), "drop" if drop_last else self.uneven
        too_few = uneven == "drop" and count < place[1]
        return RankSlice(0 if too_few else count, 0 if too_few else done, place, 1, uneven, False)

    def require_lengths(self) -> None:  # noqa: B027 (only shards may lack them)
        """Raise unless the epoch's length is known."""

    @abc.abstractmethod
    def boundary(self, end: bool) -> State:
        """The position at the start or the end of an epoch."""

    @abc.abstractmethod
    def position_in(self, state: SavedState) -> State:
        """Return it, or raise if there is no such position."""

    @abc.abstractmethod
    def samples(self, state: SavedState, batch_size: int, drop_last: bool) -> Cursor:
        """Deal the samples that are left at `state`."""

    @abc.abstractmethod
    def left(self, state: SavedState) -> Spans:
        """The positions that are left at `state`, where it deals batches."""

    @abc.abstractmethod
    def first_batch(self, batches: Batches, state: SavedState) -> int | None:
        """How many of these are done at `state`; or None if it is at none of their steps."""

    @abc.abstractmethod
    def batches(self, batches: Batches, own: RankSlice, state: SavedState) -> Cursor:
        """Deal these. `own` is their `batch_slice`."""
