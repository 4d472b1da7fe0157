"""Which shard comes when, and which of its samples."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from ..base.arguments import integer
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order, Run, shuffled
from . import spans
from .epochs import STATE_FORMAT, SavedState, State, check_state
from .permutation import MAX_SEED, branch
from .ranks import MAX_RANKS, Ranks, Settings
from .schedule import Schedule, Scheduled
from .slices import RankSlice, Uneven, as_uneven
from .spans import ShardPosition, ShardSequence, Spans

_SHARD_POSITIONS = 2**40


Shuffle: TypeAlias = tuple[int, int] | None  # the seed and the epoch of an order, if it has them


def order_within(shard: int, length: int, shuffle: Shuffle) -> Order:
    if shuffle is None:
        return Order(length)
    return shuffled(length, branch(shuffle[0], shard + 1), shuffle[1])


class ShardLoad(NamedTuple):
    """One load of a shard."""

    shard: int  # among those given
    turn: int  # among the epoch's
    rows: Spans | None  # positions in the shard's order; None is all from `skipped` on
    skipped: int = 0


class ShardProgress:
    """One rank's pass: the sizes of its batches, and how far it has come."""

    done = 0  # batches

    def __init__(
        self,
        rank_slice: RankSlice | None,
        start: ShardPosition,
        end: ShardPosition,
        batch_size: int,
    ) -> None:
        """`rank_slice` is None where lengths are unknown."""
        self.rank_slice, self.batch_size = rank_slice, batch_size
        self._start, self._end = start, end
        self._marks: tuple[ShardPosition, ...] = (start,) * 3  # after each of the last batches
        self.is_whole = start == ShardPosition()
        self.read_ahead = False  # whether the consumer holds a batch back
        self.seed, self.epoch = 0, 0
        self.shuffle: Shuffle = None

    def order(self, shard: int, length: int) -> Order:
        """The order within a shard. Its draws do not depend on the lengths of the others."""
        order = order_within(shard, length, self.shuffle)
        return order._replace(seed=self.seed, epoch=self.epoch, base=shard * _SHARD_POSITIONS)

    def next_size(self) -> int:
        return (
            self.batch_size
            if self.rank_slice is None
            else self.rank_slice.size(self.rank_slice.done)
        )

    def within(self, order: Order, rows: range) -> Run:
        """Those of the next batches that lie within these positions, and can be one run."""
        most, own = len(rows) // self.batch_size, self.rank_slice
        most = most if own is None else max(min(most, own.full - own.done), 0)
        return Run(order, rows.start, most * self.batch_size, self.batch_size)

    def delivered(self, turn: int, position: int) -> None:
        """Count a batch, after which the run goes on from there."""
        self.done += 1
        if self.rank_slice is None:
            self._marks = *self._marks[-2:], ShardPosition(turn, position)
        else:
            self.rank_slice.done += 1

    def finish(self) -> None:
        self._marks, self.read_ahead = (*self._marks[:-1], self._end), False
        if self.rank_slice is not None:
            self.rank_slice.done = self.rank_slice.steps

    def position(self, back: int = 0) -> ShardPosition:
        if self.rank_slice is None:
            return self._marks[-1 - back - self.read_ahead]
        steps = max(self.rank_slice.done - back, 0)
        if steps >= self.rank_slice.steps:
            return self._end
        return self._start.after(self.rank_slice.ranks, self.rank_slice.taken(steps))


@dataclass(eq=False)
class ShardSchedule(Schedule[ShardPosition]):
    """Each rank takes one contiguous span of the epoch's shards, laid end to end."""

    names: Sequence[str | None]
    lengths: list[int] | None
    checksums: list[int]  # of those two
    batch_size: int
    shuffle: bool
    drop_last: bool
    uneven: Uneven

    @property
    def end(self) -> ShardPosition:
        return ShardPosition(len(self.names))

    def __len__(self) -> int:
        if (own := self.rank_slice()) is None:
            raise TypeError("These shards' lengths are unknown. Pass lengths= to get a len().")
        return len(own)

    def samples(self) -> int:
        if self.lengths is None:
            raise TypeError("These shards' lengths are unknown. Pass lengths= to get a len().")
        return RankSlice(sum(self.lengths), 0, self.ranks.place(), 1, self.uneven, False).count

    def load_state(self, state: SavedState) -> None:
        same = self._identity()
        if self.lengths is None or (isinstance(state, Mapping) and state.get("n") is None):
            del same["n"], same["lengths"]
        check_state(state, same, ("seed", "epoch", *ShardPosition().state()))
        place = self._place(state)
        self.epochs.restore(state, place, finished=place == self.end)

    def begin(self) -> tuple[ShardProgress, list[ShardLoad]]:
        self.agree()
        seed, start = self.epochs.seed, self.epochs.start
        turns = self._turns(seed, self.epochs.next)
        if self.lengths is None:
            own = self.rank_slice()
            loads = [ShardLoad(shard, turn, None) for turn, shard in enumerate(turns)][
                start.shard :
            ]
            loads[:1] = [load._replace(skipped=start.position) for load in loads[:1]]
        else:
            run = ShardSequence([self.lengths[shard] for shard in turns])
            left = run.left(start)
            own = self.rank_slice(spans.size(left))
            assert own is not None
            # Ranks that go on with their own spans pad as they would have.
            same_ranks = start.cuts and start.cuts[-1][0] == own.ranks
            whole = run.left(start._replace(cuts=start.cuts[:-1])) if same_ranks else left
            mine = span_of_rank(left, whole, own)
            loads = [ShardLoad(turns[t], t, rows) for t, rows in run.by_shard(mine)]
        progress = ShardProgress(own, start, self.end, self.batch_size)
        return self._begun(progress, (seed, self.epochs.next)), loads

    def _begun(self, progress: ShardProgress, shuffle: Shuffle) -> ShardProgress:
        progress.seed = self.epochs.seed_of_draws
        progress.shuffle = shuffle if self.shuffle else None
        progress.epoch = self.epochs.begin(progress)
        return progress

    def _turns(self, seed: int, epoch: int) -> list[int]:
        count = len(self.names)
        return cpu.sample(
            shuffled(count, seed, epoch) if self.shuffle else Order(count), 0, count
        ).tolist()

    def rank_slice(self, left: int | None = None) -> RankSlice | None:
        """This rank's slice of so many samples, by default all. None if lengths are unknown."""
        place = self.ranks.place()
        if self.lengths is not None:
            length = sum(self.lengths)
            start = 0 if left is None else length - left
            return RankSlice(length, start, place, self.batch_size, self.uneven, self.drop_last)
        if place[1] > 1:
            raise ValueError(
                f"To give {place[1]} ranks equal slices, the shards' lengths must be known. Call "
                "len(loader) on every rank first, which counts them."
            )
        return None

    def _identity(self) -> State:
        return {
            "order": "shuffled shards" if self.shuffle else "sequential shards",
            "shards": len(self.names),
            "names": self.checksums[0],
            "n": None if self.lengths is None else sum(self.lengths),
            "lengths": None if self.lengths is None else self.checksums[1],
        }

    def state(self, back: int = 0) -> State:
        epoch, place = self.epochs.latest(back)
        return {
            "format": STATE_FORMAT,
            **self._identity(),
            **self.epochs.seeds(),
            "epoch": epoch,
            **place.state(),
        }

    def boundary(self, state: SavedState, end: bool) -> State:
        return {**state, **(self.end if end else ShardPosition()).state()}

    def steps_left(self, state: SavedState) -> int:
        own = self.rank_slice(spans.size(self._run(state).left(self._place(state))))
        return 0 if own is None else own.steps

    def _run(self, state: SavedState) -> ShardSequence:
        assert self.lengths is not None
        seed, epoch = (
            integer(f"The state's {k}", state[k], 0, MAX_SEED) for k in ("seed", "epoch")
        )
        return ShardSequence([self.lengths[shard] for shard in self._turns(seed, epoch)])

    def _place(self, state: SavedState) -> ShardPosition:
        shard = integer("The state's shard", state["shard"], 0, len(self.names))
        most = MAX_SAMPLES if shard < len(self.names) else 0
        if self.lengths is not None:
            most = spans.size(self._run(state).left(ShardPosition(shard)))
        position = integer("The state's position", state["position"], 0, most)
        if state["cuts"] and self.lengths is None:
            raise ValueError("This state was saved with known lengths. Pass lengths= here too.")
        place, left = ShardPosition(shard, position), most - position
        for ranks, taken in state["cuts"]:
            ranks = integer("The state's world size", ranks, 1, MAX_RANKS)
            place = place.after(
                ranks, integer("The state's samples taken", taken, 1, left // ranks)
            )
            left -= ranks * taken
        return place

    def settings(self) -> Settings:
        return {
            "the shards' names, order and lengths": self._identity(),
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "uneven": self.uneven,
            "seed": self.asked_seed,
        }


class ShardSampler(Scheduled[ShardPosition]):
    """The `sampler` of a `ShardLoader`."""

    _device = cpu.HOST  # which a pickle may lack

    def __init__(
        self,
        names: Sequence[str | None],
        lengths: list[int] | None,
        batch_size: int,
        shuffle: bool,
        *,
        seed: int | None,
        drop_last: bool,
        generator: torch.Generator | None,
        ranks: Ranks,
        uneven: Uneven,
        device: torch.device,
        augments: bool | None = None,
    ) -> None:
        """`names` are the shards', where all processes have the same. They go to `device`."""
        self._names, self._ranks, self._device = names, ranks, device
        self.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self._uneven = as_uneven(uneven)
        self.set_lengths(lengths)
        self._start(ShardPosition(), seed, generator, self.shuffle, augments)
        if ranks.known:
            self.__schedule__().rank_slice()  # raises now what the first batch would

    def set_lengths(self, lengths: list[int] | None) -> None:
        self.lengths = lengths
        self._checksums = [zlib.crc32(ascii(each).encode()) for each in (self._names, lengths)]

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self.__schedule__().samples()

    def __schedule__(self) -> ShardSchedule:
        base = self._epochs, self._ranks, self._device, self._asked_seed
        sizes = self.batch_size, self.shuffle, self.drop_last, self._uneven
        return ShardSchedule(*base, self._names, self.lengths, self._checksums, *sizes)


def span_of_rank(left: Spans, whole: Spans, own: RankSlice) -> Spans:
    """A rank's span of what is `left` of `whole`.

    If it can, it pads with its own last sample, which needs no other shard.
    """
    mine = spans.part(left, spans.own(spans.size(left), own.rank, own.ranks)[: own.count])
    if spans.size(mine) == own.count:
        return mine
    total = spans.size(whole)
    spare = (spans.own(total, own.rank, own.ranks) or [own.rank % total])[-1]
    return mine + spans.part(whole, range(spare, spare + 1))
