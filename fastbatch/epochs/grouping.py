"""The cut that puts sequences of similar lengths into a batch."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..base.arguments import as_indices, integer, running_sum
from ..kernels import cpu, reference
from ..kernels.order import MAX_SAMPLES, shuffled
from .cuts import ByBudget, for_ranks, halved
from .orders import Part, Samples, listed
from .permutation import branch
from .spans import Spans
from .split import Batches, Split
from .states import SavedState, State


class _Grouping(NamedTuple):
    """How an epoch is grouped from a position on. A state has one for each change of settings."""

    start: int
    batch_size: int
    ranks: int  # that get neighbouring batches in one step
    drop_last: int
    limits: list[int]  # of which max_tokens is the first

    def state(self) -> list[int]:
        most, *others = self.limits
        return [self.start, self.batch_size, most, self.ranks, self.drop_last, *others]

    @classmethod
    def of(cls, state: list[int]) -> _Grouping:
        start, batch_size, most, ranks, drop_last, *others = state
        return cls(start, batch_size, ranks, drop_last, [most, *others])


class ByLength(ByBudget):
    """Sorts each part of the order by length, cuts that into batches, and shuffles their steps.

    Similar lengths count as the longest of them, and keep their shuffled order. So a batch has
    other samples in each epoch, while the number of batches stays the same.
    """

    suffix = ", grouped by length"

    def notes_in(self, state: SavedState | None) -> State:
        groupings, others = (state or {}).get("groupings", ()), len(self.budget.limits) - 1
        ranges = [(0, MAX_SAMPLES), *[(1, MAX_SAMPLES)] * 3, (0, 1), *[(0, MAX_SAMPLES)] * others]
        if any(len(each) != len(ranges) for each in groupings):
            raise ValueError(
                "This state was saved under other kinds of budget. Their values may change, but "
                "pass the same ones of max_nodes and max_edges as then."
            )
        checked = [
            [
                integer("The state's grouping", n, *ends)
                for n, ends in zip(each, ranges, strict=True)
            ]
            for each in groupings
        ]
        draw = super().notes_in(state)
        return {"groupings": checked, **(draw if draw["draw"] else {})}

    def _varies(self, samples: Samples) -> bool:
        limits = self.budget.limits
        by_more_than_length = len(limits) > 1 or samples.tickets is not None
        return samples.is_random and min(limits) < MAX_SAMPLES and by_more_than_length

    def _whole(self, split: Split, key: tuple[int, int], state: SavedState | None) -> Batches:
        """It has no bounds if the settings have changed since it was last grouped."""
        now, whole = self._grouping(split, 0), [range(split.order.length)]
        groupings = [now] if state is None else list(map(_Grouping.of, state["groupings"]))
        if state is not None and split.takes_turns:
            groupings = [each for each in groupings if each.start < state["position"]]
        batches = Batches(split.order.parts(*key), whole, [], {"groupings": []})
        for grouping in groupings:
            batches = self._grouped(split, key, batches, grouping)
        return (
            batches if groupings and groupings[-1][1:] == now[1:] else batches._replace(bounds=[])
        )

    def _rest(self, split: Split, key: tuple[int, int], whole: Batches, left: Spans) -> Batches:
        """What is left of shards lies all over the epoch, and is cut in the order that it has."""
        if split.takes_turns:
            return self._grouped(split, key, whole, self._grouping(split, left[0].start))
        rest = super()._rest(split, key, whole, left)
        drops = self.drop_last and rest.bounds[-1] % self.batch_size > 0
        return rest._replace(bounds=rest.bounds[:-1]) if drops else rest

    def _grouping(self, split: Split, start: int) -> _Grouping:
        ranks = split.ranks.place()[1] if split.takes_turns else 1
        return _Grouping(start, self.batch_size, ranks, int(self.drop_last), self.budget.limits)

    def _grouped(
        self, split: Split, key: tuple[int, int], batches: Batches, grouping: _Grouping
    ) -> Batches:
        random = split.order.samples.is_random
        # With no budget, the samples that a shard has left over fill a batch with the next one's.
        spanning = not split.takes_turns and min(grouping.limits) == MAX_SAMPLES
        parts, bounds, first, size = [], [grouping.start], 0, grouping.batch_size
        for part in batches.parts:
            own = grouping
            if spanning:
                own = grouping._replace(start=min(-first % size, part.length), drop_last=1)
            shuffle = (branch(key[0], 1 + part.shard), key[1]) if random else None
            part, ends = self._sorted(part, own, shuffle)
            parts.append(part)
            bounds += [first + end for end in ends]
            first += part.length
        if spanning:
            short = first % size > 0 and not grouping.drop_last
            bounds = [*range(0, first + 1, size), *[first] * short]
        notes = {"groupings": [*batches.notes["groupings"], grouping.state()]}
        return Batches(parts, batches.spans, bounds, notes)

    def _sorted(
        self, part: Part, grouping: _Grouping, shuffle: tuple[int, int] | None
    ) -> tuple[Part, list[int]]:
        """Reorder the samples from the grouping's start on. Return where the batches end, too."""
        start, size, ranks, drop_last, limits = grouping
        samples = cpu.sample(part.order, 0, part.length)
        end = part.length - (part.length - start) % (size * ranks if drop_last else 1)
        costs = self.budget.costs[part.first :][samples[start:end]]
        order = costs[:, 0].sort(stable=True).indices
        bounds = self.budget._replace(limits=limits).fill(costs[order], size)
        bounds = halved(bounds, for_ranks(len(bounds) - 1, len(order), ranks))
        starts, counts = as_indices(bounds[:-1]), as_indices(bounds).diff()
        if shuffle is not None:
            turns, steps = torch.arange(len(starts), device=cpu.HOST), len(starts) // ranks
            whole = turns[: steps * ranks].view(steps, ranks)  # a short step stays the last
            whole.copy_(whole[cpu.sample(shuffled(steps, *shuffle), 0, steps)])
            starts, counts = starts[turns], counts[turns]
        moved = samples[start:end][order[reference.spans(starts, counts, len(order))]]
        samples = torch.cat([samples[:start], moved, samples[end:]])
        return part._replace(order=listed(samples)), (running_sum(counts)[1:] + start).tolist()
