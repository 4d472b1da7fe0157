"""An epoch's run of shards, cut into one contiguous span for each rank."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Spans = list[range]  # of positions, in the order in which they come


class ShardPosition(NamedTuple):
    """How far an epoch has come. What is left starts at `position` of its shard number `shard`.

    Then, for each of `cuts`, that was cut among so many ranks, and each took so many samples.
    """

    shard: int = 0
    position: int = 0
    cuts: tuple[tuple[int, int], ...] = ()

    def state(self) -> dict[str, object]:
        return {"shard": self.shard, "position": self.position, "cuts": list(map(list, self.cuts))}

    def after(self, ranks: int, taken: int) -> ShardPosition:
        cuts = self.cuts
        if cuts and cuts[-1][0] == ranks:  # the same ranks are given the rest of their own spans
            cuts, taken = cuts[:-1], taken + cuts[-1][1]
        return self._replace(cuts=(*cuts, (ranks, taken))) if taken else self


class ShardSequence:
    """Shards of these lengths, end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = [0, *itertools.accumulate(lengths)]

    def left(self, place: ShardPosition) -> Spans:
        spans = [range(self._starts[place.shard] + place.position, self._starts[-1])]
        for ranks, taken in place.cuts:
            owns = [own(size(spans), rank, ranks)[taken:] for rank in range(ranks)]
            spans = [piece for each in parts(spans, owns) for piece in each]
        return spans

    def by_shard(self, spans: Spans) -> list[tuple[int, Spans]]:
        """Return the shards that `spans` lie in, each with its own positions."""
        pieces = []
        for span in spans:
            while span:
                shard = bisect.bisect_right(self._starts, span.start) - 1
                start, end = self._starts[shard : shard + 2]
                pieces.append((shard, range(span.start - start, min(span.stop, end) - start)))
                span = range(end, span.stop)
        grouped = itertools.groupby(pieces, lambda piece: piece[0])
        return [(shard, [rows for _, rows in group]) for shard, group in grouped]


def size(spans: Spans) -> int:
    return sum(map(len, spans))


def own(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` positions. The first ranks have one more, if any do."""
    fewest, extra = divmod(total, ranks)
    return range(rank * fewest + min(rank, extra), (rank + 1) * fewest + min(rank + 1, extra))


def part(spans: Spans, wanted: range) -> Spans:
    """Return `spans`, joined, at the places `wanted`."""
    return next(parts(spans, [wanted]))


def parts(spans: Spans, wanted: Iterable[range]) -> Iterator[Spans]:
    """The same for many, each of which costs only as much as the spans that it touches."""
    starts = [0, *itertools.accumulate(map(len, spans))]
    for each in wanted:
        first = bisect.bisect_right(starts, each.start) - 1
        touched = range(first, min(bisect.bisect_left(starts, each.stop), len(spans)))
        pieces = (spans[i][max(each.start - starts[i], 0) : each.stop - starts[i]] for i in touched)
        yield [piece for piece in pieces if piece]
