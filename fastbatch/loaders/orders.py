"""A `Loader`'s order when it comes from one of torch's samplers, or from the user's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, TensorDataset

from ..base.arguments import integer, is_array, warn
from ..kernels.order import MAX_SAMPLES
from ..packing.reading import is_map_style
from ..sampling.epochs import STATE_FORMAT, Epochs, State, check_state
from ..sampling.permutation import MAX_SEED
from ..sampling.ranks import group_size
from ..sampling.sampler import Sampler

_REPEATABLE = (SequentialSampler, DistributedSampler, Sequence)


@dataclass
class Progress:
    done: int  # batches
    total: int | None

    def position(self, back: int = 0) -> int | None:
        """The batches so far, or None for all."""
        return None if self.done == self.total else self.done


class ForeignOrder:
    """Batches of indices from a batch sampler.

    A sampler with a state of its own resumes by it. Any other is read again up to where it was.
    """

    def __init__(self, batches: Iterable[Any], distributed: bool | None) -> None:
        self.batches, self._n, self._distributed = batches, 0, distributed
        # What the indices come from. It is the one that has an epoch.
        self.source: Any = getattr(batches, "sampler", batches)
        # Another batch sampler may read ahead, so its sampler's state would skip samples.
        inner = self.source if type(batches) is BatchSampler else batches
        self._stateful: Any = inner if _has_state(inner) else None
        self._epochs: Epochs[int | None] = Epochs(0, 0)
        self._check_ranks()

    @classmethod
    def of(
        cls,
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
            return cls(BatchSampler(given, size, bool(drop_last)), distributed)
        if sampler is not None or batch_size != 1 or drop_last:
            raise ValueError("batch_sampler= excludes sampler=, batch_size= and drop_last=.")
        return cls(given, distributed)

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
                return

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def one_pass(self) -> Iterator[tuple[Progress, Any]]:
        """The caller adds each batch to `done`, just before it hands that batch out."""
        self._check_ranks()
        if type(epoch := getattr(self.source, "epoch", None)) is int:  # it may have been told
            self._epochs.set_epoch(epoch)
        start = self._epochs.start
        progress = Progress(start or 0, self._count())
        self._epochs.begin(progress)
        if start is not None:
            for indices in itertools.islice(self.batches, start, None):
                yield progress, indices
        progress.total = progress.done

    def resize(self, n: int) -> None:
        """Serve a dataset of `n` samples from now on."""
        if n != self._n:
            self._n = n
            self._epochs.forget_position()

    def guarded(self, collate: Callable[[Any], Any], data: Any) -> Callable[[Any], Any]:
        """Return `collate`, refusing what the stock loader would not take for positions."""
        # A dataset may take a tuple for a key. A list in the place of an index means more rows.
        keyed = is_map_style(data) and not isinstance(data, tuple | Mapping)
        nests = not keyed or isinstance(data, Tensor | TensorDataset) or is_array(data)

        def checked(indices: Any) -> Any:
            first = indices[0] if isinstance(indices, list | tuple) and indices else 0
            rows = isinstance(first, list | range) or getattr(first, "ndim", 0) > 0
            try:
                if (rows and not nests) or (isinstance(first, tuple) and keyed):
                    raise TypeError(f"It gave {first!r}.")
                return collate(indices)
            except (IndexError, TypeError) as error:
                if "earlier" in str(error):  # a kernel's flag
                    raise
                raise type(error)(
                    f"The sampler must yield positions, from 0 to {self._n - 1}. {error} If the "
                    "dataset goes by other keys, pass Subset(dataset, keys), and sample from that."
                ) from None

        return checked

    def state_dict(self) -> State:
        epoch, done = self._epochs.latest()
        state = {"format": STATE_FORMAT, **self._identity(), "epoch": epoch}
        if self._stateful is None:
            return {**state, "batches": done}
        own = self._stateful.state_dict()
        return {**state, "epoch": own.get("epoch", epoch), "sampler": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(
            state, self._identity(), ("epoch", "batches" if self._stateful is None else "sampler")
        )
        if self._stateful is not None:
            epoch = integer("The state's epoch", state["epoch"], 0, MAX_SEED)
            self._stateful.load_state_dict(state["sampler"])
            self._epochs.restore({"seed": 0, "epoch": epoch}, 0, finished=False)
            return
        done = state["batches"]
        done = None if done is None else integer("The state's batches", done, 0, MAX_SAMPLES)
        plain = self.batches is self.source or type(self.batches) is BatchSampler
        if done and not (plain and isinstance(self.source, _REPEATABLE)):
            warn(
                f"{type(self.source if plain else self.batches).__name__} has no state_dict, so "
                f"its first {done} batches are skipped. Unless it gives the same order again, this "
                "epoch repeats some samples and misses others. shuffle=True and weights= resume "
                "exactly."
            )
        self._epochs.restore({"seed": 0, "epoch": state["epoch"]}, done, finished=done is None)
        # Both, unlike set_epoch: the epoch that was saved may have been set on either.
        for sampler in (self.batches, self.source):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epochs.next)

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
