"""Which sample comes at each position of an epoch."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ..base.arguments import as_indices
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES, Order, shuffled
from .permutation import branch
from .states import SavedState, State

Tickets: TypeAlias = dict[torch.device, Tensor]  # see kernels/order.py
_SHARD_POSITIONS = 2**40  # so that the draws in one shard do not depend on the others' lengths


class Part(NamedTuple):
    """Consecutive positions of an epoch, whose samples lie in one store or shard."""

    order: Order  # of its own samples
    length: int
    shard: int = 0
    first: int = 0  # the number of its sample 0 among those of all shards

    def drawn(self, state: SavedState) -> Order:
        """Its order, with the draws that transforms have in the state's epoch."""
        order, draws = self.order, state.get("draws")
        seed = branch(state["seed"], draws) if draws else state["seed"]
        wanted = seed, state["epoch"], self.shard * _SHARD_POSITIONS
        if (order.seed, order.epoch, order.base) == wanted:
            return order
        return order._replace(seed=seed, epoch=wanted[1], base=wanted[2])


class Ordering(Protocol):
    @property
    def samples(self) -> Samples:
        """All samples together."""

    @property
    def length(self) -> int:
        """Of an epoch."""

    def identity(self) -> State:
        """What a state must agree in, or else its position would mean other samples."""

    def parts(self, seed: int, epoch: int) -> list[Part]:
        """The epoch's positions, in their order."""


class Samples(NamedTuple):
    """The samples of one store: in order, shuffled, or drawn by weight."""

    n: int
    length: int  # of an epoch
    name: str = "sequential"  # or "shuffled", or "weighted" if it has tickets
    tickets: Tickets | None = None

    @property
    def samples(self) -> Samples:
        return self

    @property
    def is_random(self) -> bool:
        return self.name != "sequential"

    def identity(self) -> State:
        return {"order": self.name, "n": self.n, "length": self.length}

    def parts(self, seed: int, epoch: int) -> list[Part]:
        if self.tickets is not None:
            order = shuffled(MAX_SAMPLES, seed, epoch)._replace(tickets=self.tickets)
        elif self.name != "sequential":
            order = shuffled(self.n, seed, epoch)
        else:
            order = Order(self.n, seed=seed, epoch=epoch)
        return [Part(order, self.length)]


class Shards(NamedTuple):
    """What tells a list of shards from another."""

    names: Sequence[str | None]
    lengths: list[int] | None
    checksums: list[int]  # of those two

    @classmethod
    def of(cls, names: Sequence[str | None], lengths: list[int] | None) -> Shards:
        return cls(names, lengths, [zlib.crc32(ascii(each).encode()) for each in (names, lengths)])


class ByShard(NamedTuple):
    """The same samples, a shard at a time. If they are random, so is the order of the shards.

    While the shards' lengths are unknown, every part has the length 0. See `resized`.
    """

    samples: Samples
    shards: Shards

    @property
    def length(self) -> int:
        return self.samples.length

    def identity(self) -> State:
        (names, lengths, checksums), samples = self.shards, self.samples
        known = {"n": samples.n, "lengths": checksums[1]}
        return {
            "order": f"{samples.name} shards",
            "shards": len(names),
            "names": checksums[0],
            **(dict.fromkeys(known) if lengths is None else known),
            **({} if samples.tickets is None else {"length": samples.length}),
        }

    def parts(self, seed: int, epoch: int) -> list[Part]:
        count, random = len(self.shards.names), self.samples.is_random
        lengths = self.shards.lengths or [0] * count
        firsts = list(itertools.accumulate(lengths, initial=0))
        if self.samples.tickets is not None:
            orders = self._draws(seed, epoch, as_indices(firsts))
        elif random:
            orders = [shuffled(n, branch(seed, 1 + at), epoch) for at, n in enumerate(lengths)]
        else:
            orders = list(map(Order, lengths))
        turns = cpu.sample(shuffled(count, seed, epoch) if random else Order(count), 0, count)
        return [Part(orders[at], orders[at].n, at, firsts[at]) for at in turns.tolist()]

    def _draws(self, seed: int, epoch: int, firsts: Tensor) -> list[Order]:
        """The weighted draws that one store would give, sorted into their shards."""
        (part,) = self.samples.parts(seed, epoch)
        drawn = cpu.sample(part.order, 0, part.length)
        shards, order = (torch.searchsorted(firsts, drawn, right=True) - 1).sort(stable=True)
        counts = shards.bincount(minlength=len(firsts) - 1).tolist()
        return list(map(listed, (drawn[order] - firsts[shards]).split(counts)))


def listed(samples: Tensor) -> Order:
    """The order of exactly these."""
    return Order(len(samples), samples=samples)


def resized(part: Part, length: int) -> Part:
    """The part of a shard whose length was unknown."""
    order = part.order
    order = shuffled(length, order.seed, order.epoch) if order.keys else Order(length)
    return part._replace(order=order, length=length)
