"""Which shard comes when, and which of its samples."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..base.arguments import integer, warn_of_len
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order, shuffled
from . import spans
from .epochs import STATE_FORMAT, Epochs, State, check_state
from .permutation import MAX_SEED, branch
from .ranks import MAX_RANKS, Ranks
from .slices import Share, Uneven, as_uneven
from .spans import Place, Run, Spans


class Visit(NamedTuple):
    """One load of a shard."""

    shard: int  # among those given
    turn: int  # among the epoch's
    rows: Spans | None  # positions in the shard's order; None is all from `skipped` on
    skipped: int = 0


class Tour:
    """One rank's pass: its visits, the sizes of its batches, and how far it has come."""

    def __init__(
        self, visits: list[Visit], share: Share | None, start: Place, end: Place, batch_size: int
    ) -> None:
        """`share` is None where lengths are unknown."""
        self.visits, self.share, self.batch_size = visits, share, batch_size
        self._start, self._end = start, end
        self._marks = start, start  # after the last batch but one, and the last
        self.is_whole = start == Place()
        self.read_ahead = False  # whether the consumer holds a batch back
        self.seed: int | None = None  # if it shuffles
        self.epoch = 0

    def order(self, shard: int, length: int) -> Order:
        """The order within a shard."""
        if self.seed is None:
            return Order(length)
        return shuffled(length, branch(self.seed, shard + 1), self.epoch)

    def next_size(self) -> int:
        return self.batch_size if self.share is None else self.share.size(self.share.done)

    def full_batches(self, rows: int) -> int:
        """How many of the next batches have `batch_size` samples, and lie within `rows` rows."""
        most = rows // self.batch_size
        return most if self.share is None else min(most, self.share.full - self.share.done)

    def delivered(self, turn: int, position: int) -> None:
        """Count a batch, after which the run goes on from there."""
        if self.share is None:
            self._marks = self._marks[1], Place(turn, position)
        else:
            self.share.done += 1

    def finish(self) -> None:
        self._marks = self._end, self._end
        if self.share is not None:
            self.share.done = self.share.steps

    def position(self, back: int = 0) -> Place:
        if self.share is None:
            return self._marks[0 if back or self.read_ahead else 1]
        steps = max(self.share.done - back, 0)
        if steps >= self.share.steps:
            return self._end
        return self._start.after(self.share.ranks, self.share.taken(steps))


class ShardSampler:
    """The order of a `ShardLoader`, and its state."""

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
    ) -> None:
        """`names` are the shards', where all processes have the same. They go to `device`."""
        self._names, self.lengths, self._ranks = names, lengths, ranks
        self.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
        self.shuffle, self.drop_last, self._uneven = (
            bool(shuffle),
            bool(drop_last),
            as_uneven(uneven),
        )
        self._end = Place(len(names))
        self._checksums = [zlib.crc32(ascii(each).encode()) for each in (names, lengths)]
        if ranks.known:
            self._share()  # raises now what the first batch would
        self._epochs = Epochs(ranks.first_seed(seed, generator, self.shuffle), Place())
        self._asked_seed = seed if self.shuffle else None
        self._agree(device)

    @property
    def seed(self) -> int:
        return self._epochs.seed

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._epochs.next

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)

    def __len__(self) -> int:
        warn_of_len()
        return self._count()

    def _count(self) -> int:
        if (share := self._share()) is None:
            raise TypeError("These shards' lengths are unknown. Pass lengths= to get a len().")
        return len(share)

    def state_dict(self) -> State:
        return self._state(0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        same = self._identity()
        if self.lengths is None or (isinstance(state, Mapping) and state.get("n") is None):
            del same["n"], same["lengths"]
        check_state(state, same, ("seed", "epoch", *Place._fields))
        place = self._place(state)
        self._epochs.restore(state, place, finished=place == self._end)

    def begin(self, device: torch.device) -> Tour:
        """Use up an epoch."""
        self._agree(device)
        start, turns = self._epochs.start, self._turns(self.seed, self.epoch)
        if self.lengths is None:
            share = self._share()
            visits = [Visit(shard, turn, None) for turn, shard in enumerate(turns)][start.shard :]
            visits[:1] = [visit._replace(skipped=start.position) for visit in visits[:1]]
        else:
            run = Run([self.lengths[shard] for shard in turns])
            left = run.left(start)
            share = self._share(spans.size(left))
            assert share is not None
            # Ranks that go on with their own spans pad as they would have.
            same_ranks = start.cuts and start.cuts[-1][0] == share.ranks
            whole = run.left(start._replace(cuts=start.cuts[:-1])) if same_ranks else left
            mine = _mine(left, whole, share)
            visits = [Visit(turns[t], t, rows) for t, rows in run.by_shard(mine)]
        tour = Tour(visits, share, start, self._end, self.batch_size)
        tour.seed, tour.epoch = self.seed if self.shuffle else None, self._epochs.begin(tour)
        return tour

    def _turns(self, seed: int, epoch: int) -> list[int]:
        count = len(self._names)
        return cpu.sample(
            shuffled(count, seed, epoch) if self.shuffle else Order(count), 0, count
        ).tolist()

    def _share(self, left: int | None = None) -> Share | None:
        """This rank's share of so many samples, by default all. None if lengths are unknown."""
        place = self._ranks.place()
        if self.lengths is not None:
            length = sum(self.lengths)
            start = 0 if left is None else length - left
            return Share(length, start, place, self.batch_size, self._uneven, self.drop_last)
        if place[1] > 1:
            raise ValueError(
                f"To give {place[1]} ranks equal shares, the shards' lengths must be known. Pass "
                "lengths=: one integer, or one for each shard."
            )
        return None

    def _identity(self) -> State:
        return {
            "order": "shuffled shards" if self.shuffle else "sequential shards",
            "shards": len(self._names),
            "names": self._checksums[0],
            "n": None if self.lengths is None else sum(self.lengths),
            "lengths": None if self.lengths is None else self._checksums[1],
        }

    def _state(self, back: int) -> State:
        epoch, place = self._epochs.latest(back)
        where = {**place._asdict(), "cuts": list(map(list, place.cuts))}
        return {
            "format": STATE_FORMAT,
            **self._identity(),
            **self._epochs.seeds(),
            "epoch": epoch,
            **where,
        }

    def _bound(self, state: Mapping[str, Any], end: bool) -> State:
        return {**state, **(self._end if end else Place())._asdict()}

    def _steps_left(self, state: Mapping[str, Any]) -> int:
        share = self._share(spans.size(self._run(state).left(self._place(state))))
        return 0 if share is None else share.steps

    def _run(self, state: Mapping[str, Any]) -> Run:
        assert self.lengths is not None
        seed, epoch = (
            integer(f"The state's {k}", state[k], 0, MAX_SEED) for k in ("seed", "epoch")
        )
        return Run([self.lengths[shard] for shard in self._turns(seed, epoch)])

    def _place(self, state: Mapping[str, Any]) -> Place:
        shard = integer("The state's shard", state["shard"], 0, len(self._names))
        most = MAX_SAMPLES if shard < len(self._names) else 0
        if self.lengths is not None:
            most = spans.size(self._run(state).left(Place(shard)))
        position = integer("The state's position", state["position"], 0, most)
        if state["cuts"] and self.lengths is None:
            raise ValueError("This state was saved with known lengths. Pass lengths= here too.")
        place, left = Place(shard, position), most - position
        for ranks, taken in state["cuts"]:
            ranks = integer("The state's world size", ranks, 1, MAX_RANKS)
            place = place.after(
                ranks, integer("The state's samples taken", taken, 1, left // ranks)
            )
            left -= ranks * taken
        return place

    def _settings(self) -> dict[str, object]:
        return {
            "the shards' names, order and lengths": self._identity(),
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "uneven": self._uneven,
            "seed": self._asked_seed,
        }

    def _agree(self, device: torch.device) -> None:
        self._epochs.seed = self._ranks.agreed(self.seed, self._settings, device)


def _mine(left: Spans, whole: Spans, share: Share) -> Spans:
    """A rank's span of what is `left` of `whole`.

    If it can, it pads with its own last sample, which needs no other shard.
    """
    mine = spans.part(left, spans.own(spans.size(left), share.rank, share.ranks)[: share.count])
    if spans.size(mine) == share.count:
        return mine
    total = spans.size(whole)
    spare = (spans.own(total, share.rank, share.ranks) or [share.rank % total])[-1]
    return mine + spans.part(whole, range(spare, spare + 1))
