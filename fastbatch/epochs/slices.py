"""One rank's part of one pass, in batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

from ..kernels.order import Order, Run

Uneven: TypeAlias = Literal["pad", "drop", "keep"]


def as_uneven(uneven: Uneven) -> Uneven:
    if not isinstance(uneven, str) or uneven not in get_args(Uneven):
        raise ValueError(f'uneven must be "pad", "drop" or "keep", not {uneven!r}.')
    return uneven


class RankSlice:
    """Positions `start` to `length` of an epoch, dealt to the ranks in turn.

    After any number of steps the ranks together have had a prefix of the epoch, so one integer
    says how far they are, whatever their number and their batch size.
    """

    def __init__(
        self,
        length: int,
        start: int,
        place: tuple[int, int],
        batch_size: int,
        uneven: Uneven,
        drop_last: bool,
    ) -> None:
        self.rank, self.ranks = place
        if uneven == "drop" and 0 < length < self.ranks:
            raise ValueError(
                f"With {length} samples for {self.ranks} ranks, equal slices with no repeats would "
                "drop them all. Let the slices be padded, or use fewer ranks."
            )
        fewest, extra = divmod(length - start, self.ranks)
        keeps = uneven == "keep" and not drop_last
        most = fewest + (extra > 0 and (keeps or uneven == "pad"))
        if drop_last:
            most -= most % batch_size
        self.length, self.start, self.batch_size = length, start, batch_size
        self.count = fewest + (self.rank < extra) if keeps else most  # of this rank's samples
        self.steps = -(-most // batch_size)  # of the busiest rank
        # A last step that left some ranks idle would hang a collective, so the step before it
        # passes one sample on.
        self._lends = keeps and most > fewest >= batch_size > 1 and fewest % batch_size == 0

    def __len__(self) -> int:
        """This rank's batches."""
        return self.steps if self._lends else -(-self.count // self.batch_size)

    def runs(self, order: Order) -> Iterator[Run]:
        """This rank's positions in `order`."""
        order = order if self.ranks == 1 else order._replace(step=self.ranks)
        first, cut = self.start + self.rank, self.taken(self.steps - 1) if self._lends else 0
        if cut:
            yield Run(order, first, cut, self.batch_size)
        if self.count > cut:
            yield Run(order, first + cut * self.ranks, self.count - cut, self.batch_size)

    def taken(self, steps: int) -> int:
        """How many samples each rank has had after some steps, short of all."""
        return steps * self.batch_size - (self._lends and steps == self.steps - 1)

    def size(self, step: int) -> int:
        """The samples in this rank's batch number `step`."""
        end = self.count if step + 1 >= self.steps else min(self.taken(step + 1), self.count)
        return end - self.taken(step)

    @property
    def full(self) -> int:
        """How many batches come before the first short one."""
        return self.steps - 2 if self._lends else self.count // self.batch_size

    def position(self, steps: int) -> int:
        """How far the ranks have come in the epoch after some steps, short of all."""
        return self.start + self.ranks * self.taken(steps)
