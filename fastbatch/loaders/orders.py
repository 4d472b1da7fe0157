"""A `Loader`'s order when it comes from one of torch's samplers, or from the user's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from ..arguments import integer, warn
from ..kernels.order import MAX_SAMPLES
from ..sampling.epochs import STATE_FORMAT, State, check_state
from ..sampling.ranks import group_size
from ..sampling.sampler import Sampler

_REPEATABLE = (SequentialSampler, DistributedSampler, Sequence)


@dataclass
class Progress:
    epoch: int | None  # the sampler's, if it has one
    done: int = 0  # batches
    finished: bool = False


class ForeignOrder:
    """Batches of indices from a batch sampler.

    A sampler with a state of its own resumes by it. Any other is read again up to where it was.
    """

    def __init__(self, n: int, batches: Iterable[Any], distributed: bool | None) -> None:
        self.batches, self._n, self._distributed = batches, n, distributed
        # What the indices come from. It is the one that has an epoch.
        self.source: Any = getattr(batches, "sampler", batches)
        self._stateful: Any = next((s for s in (batches, self.source) if _has_state(s)), None)
        self._latest: Progress | None = None
        self._resumes = False
        self._check_ranks()

    @classmethod
    def of(
        cls,
        n: int,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Any] | None,
        batch_size: int,
        drop_last: bool,
        distributed: bool | None,
    ) -> ForeignOrder:
        """From `DataLoader`'s arguments, of which one sampler is given."""
        name, given = (
            ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
        )
        if not isinstance(given, Iterable):
            raise TypeError(f"{name} must be iterable, not {type(given).__name__}.")
        if isinstance(sampler, Sampler | BatchSampler):
            raise TypeError("This sampler yields whole batches. Pass it as batch_sampler=.")
        if batch_sampler is None:
            size = integer("batch_size", batch_size, 1, MAX_SAMPLES)
            return cls(n, BatchSampler(given, size, bool(drop_last)), distributed)
        if sampler is not None or batch_size != 1 or drop_last:
            raise ValueError("batch_sampler= excludes sampler=, batch_size= and drop_last=.")
        return cls(n, given, distributed)

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def one_pass(self) -> Iterator[tuple[Progress, Any]]:
        """The caller adds each batch to `done`, just before it hands that batch out."""
        self._check_ranks()
        loaded, progress = self._latest if self._resumes else None, Progress(self._epoch)
        self._latest, self._resumes = progress, False
        batches = iter(self.batches)
        if loaded is not None and loaded.epoch == progress.epoch:
            if not loaded.finished:
                progress.done = loaded.done
                batches = itertools.islice(batches, loaded.done, None)
            elif loaded.epoch is not None:
                batches = iter(())
        for indices in batches:
            yield progress, indices
        progress.finished = True

    def state_dict(self) -> State:
        head = {"format": STATE_FORMAT, **self._identity()}
        if self._stateful is not None:
            return {**head, "sampler": self._stateful.state_dict()}
        at = self._latest or Progress(self._epoch)
        finished = at.finished or at.done == self._count()
        return {**head, "epoch": at.epoch, "batches": at.done, "finished": finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._stateful is not None:
            check_state(state, self._identity(), ("sampler",))
            self._stateful.load_state_dict(state["sampler"])
            return
        check_state(state, self._identity(), ("epoch", "batches", "finished"))
        done = integer("The state's batches", state["batches"], 0, MAX_SAMPLES)
        loaded = Progress(state["epoch"], done, bool(state["finished"]))
        if not loaded.finished:
            if done and not isinstance(self.source, _REPEATABLE):
                warn(
                    f"{type(self.source).__name__} has no state_dict, so its first {done} batches "
                    "are skipped. Unless it gives the same order again, this epoch repeats some "
                    "samples and misses others. shuffle=True and weights= resume exactly."
                )
            if loaded.epoch is not None:
                self.set_epoch(loaded.epoch)
        self._latest, self._resumes = loaded, True

    @property
    def _epoch(self) -> int | None:
        epoch = getattr(self.source, "epoch", None)
        return epoch if type(epoch) is int else None

    def _count(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None

    def _identity(self) -> State:
        identity: State = {"order": type(self.source).__name__, "n": self._n}
        if self._stateful is None:  # a count of batches means nothing at other sizes
            identity["batch_size"] = getattr(self.batches, "batch_size", None)
            identity["num_replicas"] = getattr(self.source, "num_replicas", 1)
        return identity

    def _check_ranks(self) -> None:
        size = group_size() or 1
        shards = isinstance(self.source, Sampler) or hasattr(self.source, "num_replicas")
        if size > 1 and not shards and self._distributed is not False:
            raise RuntimeError(
                f"This process is one of {size} ranks, and {type(self.source).__name__} is not "
                "known to give each its own share. Use a DistributedSampler, or shuffle= or "
                "weights= with distributed=True; or pass distributed=False to use it as it is."
            )


def _has_state(sampler: object) -> bool:
    return hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")
