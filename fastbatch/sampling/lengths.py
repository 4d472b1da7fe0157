"""Batches of sequences: under a budget of tokens, and of similar lengths."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.arguments import as_indices, integer, running_sum
from ..base.host_indices import Chunk
from ..kernels import cpu, reference
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES, Order, Run, shuffled
from ..kernels.table import Kind
from ..padding.budget import counts_of
from ..schema.nodes import SequencesNode, walk
from ..store import Store, engine_of
from .batches import BatchSchedule
from .budgets import BudgetSlice, split
from .epochs import CountedProgress, SavedState, State, check_state
from .permutation import branch
from .ranks import Settings
from .sampler import Sampler
from .slices import RankSlice

_BITS = 5  # lengths that agree in so many leading bits count as equal: within 3% to 6%


class Lengths(NamedTuple):
    """What each sample takes of a batch: its longest sequence, rounded up as in a batch."""

    each: Tensor  # int64 [samples]
    padded: bool  # whether each sample of a batch takes as much as the longest
    max_tokens: int


def lengths_of(store: Store, max_tokens: int | None) -> Lengths:
    """Raise unless the store has sequences, each of which fits."""
    table, recipe = engine_of(store).packed
    flat = (n.items[0].column for n in walk(recipe.tree) if isinstance(n, SequencesNode) and n.flat)
    # Of dense graphs, these are the nodes.
    stacked = [c for c in table.columns if c.kind == Kind.STACK and c.side is None]
    if not (columns := [*stacked, *(table.columns[at] for at in flat)]):
        raise ValueError(
            f"{'group_by_length' if max_tokens is None else 'max_tokens'} is for sequences, and "
            "this dataset has none. Name their keys in pad_values=, or pass them as a Ragged."
        )
    most = MAX_SAMPLES if max_tokens is None else integer("max_tokens", max_tokens, 1, MAX_SAMPLES)
    each, which = torch.stack([c.padding.length(counts_of(table, c.level)) for c in columns]).max(0)
    if (longest := int(each.max())) > most:
        at = int(each.argmax())
        column = columns[int(which[at])]
        rounded = f" once it is padded to a multiple of {column.multiple}" * (column.multiple > 1)
        raise ValueError(
            f"{column.name} of sample {at} has {longest} tokens{rounded}, but max_tokens={most}. "
            f"Raise it to {longest} or more, or truncate the samples."
        )
    return Lengths(each, bool(stacked), most)


class Grouping(NamedTuple):
    """How an epoch is cut into batches from a position on. A state has one for each change."""

    start: int
    batch_size: int
    max_tokens: int
    ranks: int
    drop_last: int


class _GroupedSlice(BudgetSlice):
    """Its pass ends at the end of the epoch, even if `drop_last` leaves samples out."""

    def __init__(self, bounds: list[int], rank_slice: RankSlice, length: int) -> None:
        super().__init__(bounds, rank_slice)
        self._length = length

    def position(self, back: int = 0) -> int:
        at = super().position(back)
        return self._length if at == self.bounds[-1] else at


@dataclass(eq=False)
class GroupedSchedule(BatchSchedule):
    """Sorts the epoch's order by length, cuts that into batches, and shuffles their steps.

    Similar lengths count as the longest of them, and keep their shuffled order. So a batch has
    other samples in each epoch, while the number of batches is the same. The ranks get neighbouring
    batches in one step, and so need equally long for it.
    """

    lengths: Lengths  # as they count
    counts: dict[Grouping, int]  # of the batches of an epoch, as far as they are known

    def begin(self) -> tuple[CountedProgress, Iterable[Run]]:
        self.agree()
        epochs = self.epochs
        order, own, epochs.groupings = self._dealt(
            epochs.seed, epochs.next, epochs.start, epochs.groupings
        )
        epochs.begin(own)
        return own, own.runs(self._with_draws(order))

    def samples(self) -> int:
        self._require_one_rank()
        return self.length

    def __len__(self) -> int:
        if (grouping := self._grouping(0)) not in self.counts:
            samples = cpu.sample(self.order(0, 0), 0, self.length)
            self.counts[grouping] = len(self._grouped(samples, grouping, None)[1]) - 1
        return len(self._slice_of(self.counts[grouping], 0))

    def state(self, back: int = 0) -> State:
        return {**super().state(back), "groupings": list(map(list, self.epochs.groupings))}

    def load_state(self, state: SavedState) -> None:
        check_state(state, self.spec._asdict(), ("groupings",))
        groupings = self._groupings(state)
        super().load_state(state)
        self.epochs.groupings = groupings

    def steps_left(self, state: SavedState) -> int:
        place = state["seed"], state["epoch"], state["position"]
        return self._dealt(*place, self._groupings(state))[1].rank_slice.steps

    def settings(self) -> Settings:
        total, most = int(self.lengths.each.sum()), self.lengths.max_tokens
        return {**super().settings(), "max_tokens": most, "the samples' lengths": total}

    def _chunk(self, run: Run) -> Chunk:
        assert self.store is not None
        with torch.inference_mode(False):
            indices = cpu.sample(run.order, run.start, run.length, self.device)
        return Chunk(run, indices, None, engine_of(self.store).identity)

    def _grouping(self, start: int) -> Grouping:
        sizes = self.batch_size, self.lengths.max_tokens, self.ranks.place()[1]
        return Grouping(start, *sizes, int(self.drop_last))

    def _groupings(self, state: SavedState) -> tuple[tuple[int, ...], ...]:
        bounds = (0, self.length), *[(1, MAX_SAMPLES)] * 3, (0, 1)
        return tuple(
            tuple(integer("The state's grouping", n, *b) for n, b in zip(each, bounds, strict=True))
            for each in state["groupings"]
        )

    def _slice_of(self, batches: int, start: int) -> RankSlice:
        return RankSlice(batches, start, self.ranks.place(), 1, self.uneven, False)

    def _dealt(
        self, seed: int, epoch: int, start: int, earlier: tuple[tuple[int, ...], ...]
    ) -> tuple[Order, BudgetSlice, tuple[tuple[int, ...], ...]]:
        """The unbroken epoch's batches from `start` on, unless the rest must be grouped anew."""
        samples, now = cpu.sample(self.order(seed, epoch), 0, self.length), self._grouping(start)
        random = (branch(seed, 1), epoch) if self.shuffle or self.tickets else None
        groupings = [Grouping(*each) for each in earlier if each[0] < start]
        bounds: list[int] = []
        for grouping in groupings:
            samples, bounds = self._grouped(samples, grouping, random)
        if not (groupings and groupings[-1][1:] == now[1:] and start in bounds[:: now.ranks]):
            samples, bounds = self._grouped(samples, now, random)
            groupings.append(now)
        own = _GroupedSlice(
            bounds, self._slice_of(len(bounds) - 1, bounds.index(start)), self.length
        )
        order = Order(self.length, seed=seed, epoch=epoch, samples=samples)
        return order, own, tuple(map(tuple, groupings))

    def _grouped(
        self, samples: Tensor, grouping: Grouping, random: tuple[int, int] | None
    ) -> tuple[Tensor, list[int]]:
        """Reorder the samples from the grouping's start on. Return the batches' bounds too."""
        start, size, most, ranks, drops = grouping
        end = len(samples) - (len(samples) - start) % (size * ranks if drops else 1)
        lengths, order = self.lengths.each[samples[start:end]].sort(stable=True)
        bounds = cpu.fill(
            Order(len(order)), range(len(order)), size, lengths, [most], self.lengths.padded
        )
        bounds = split(bounds, min(-(-(len(bounds) - 1) // ranks) * ranks, len(order)))
        starts, counts = as_indices(bounds[:-1]), as_indices(bounds).diff()
        if random is not None:
            turns, steps = torch.arange(len(starts), device=HOST), len(starts) // ranks
            whole = turns[: steps * ranks].view(steps, ranks)  # a short step stays the last
            whole.copy_(whole[cpu.sample(shuffled(steps, *random), 0, steps)])
            starts, counts = starts[turns], counts[turns]
        moved = samples[start:end][order[reference.spans(starts, counts, len(order))]]
        return torch.cat([samples[:start], moved, samples[end:]]), (
            running_sum(counts) + start
        ).tolist()


class GroupedSampler(Sampler):
    """The `sampler` of a `Loader` with `group_by_length`."""

    def __init__(self, store: Store, lengths: Lengths, **options: Any) -> None:
        if lengths.max_tokens < MAX_SAMPLES and options["drop_last"]:
            raise ValueError("Under a budget every sample comes once, so drop_last does not apply.")
        if lengths.max_tokens < MAX_SAMPLES and options["weights"] is not None:
            raise ValueError(
                "With weights, max_tokens and group_by_length together, each epoch would have "
                "another number of batches. Leave one of them out."
            )
        self._lengths = lengths._replace(each=_as_similar(lengths.each))
        self._counts: dict[Grouping, int] = {}
        super().__init__(store, **options)

    def __schedule__(self) -> GroupedSchedule:
        plain = super().__schedule__()
        plain.name += ", grouped by length"
        return GroupedSchedule(**vars(plain), lengths=self._lengths, counts=self._counts)


def _as_similar(lengths: Tensor) -> Tensor:
    """Replace each length by the longest of those that are similar to it."""
    distinct, which = lengths.unique(return_inverse=True)
    bands = [(n.bit_length(), n >> max(n.bit_length() - _BITS, 0)) for n in distinct.tolist()]
    longest = dict(zip(bands, distinct.tolist(), strict=True))
    return as_indices([longest[band] for band in bands])[which]
