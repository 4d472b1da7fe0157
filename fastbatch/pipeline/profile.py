"""How long a training loop waits for its loader, whatever the loader is."""

from __future__ import annotations

import array
import statistics
import sys
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from ..epochs.ranks import group_size
from .hooks import hooks

T = TypeVar("T")
_UNSHARDED = (RandomSampler, SequentialSampler)


class Profile(Generic[T]):
    """A loader, timed. The figures are of the latest pass, and times are in seconds."""

    def __init__(self, loader: Iterable[T], quiet: bool) -> None:
        self.loader, self._quiet = loader, quiet
        self.waits = array.array("d")  # for each batch; the first has the loader's start in it
        self.waited = self.elapsed = 0.0

    @property
    def share(self) -> float:
        """The share of the loop that went to waiting, from 0 to 1."""
        return self.waited / self.elapsed if self.elapsed else 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.waits) if self.waits else 0.0

    @property
    def worst(self) -> float:
        return max(self.waits, default=0.0)

    def __iter__(self) -> Iterator[T]:
        self._check_ranks()
        asked = began = perf_counter()
        self.waits = waits = array.array("d")
        self.waited = waited = 0.0
        try:
            for batch in self.loader:
                now = perf_counter()
                waits.append(now - asked)
                waited += now - asked
                if self.waits is waits:  # or a later pass has begun
                    self.waited, self.elapsed = waited, now - began
                yield batch
                del batch
                asked = perf_counter()
            waited += perf_counter() - asked  # for the end, as when workers shut down
        finally:
            if self.waits is waits:
                self.waited, self.elapsed = waited, perf_counter() - began
                if not self._quiet:
                    print(self, file=sys.stderr)

    def _check_ranks(self) -> None:
        loader, ranks = self.loader, group_size() or 1
        if (
            ranks > 1
            and isinstance(loader, DataLoader)
            and type(loader.sampler) in _UNSHARDED
            and type(loader.batch_sampler) is BatchSampler
            and hooks.would_shard()
        ):
            raise RuntimeError(
                f"Each of {ranks} ranks would get all of this DataLoader. Lightning cannot shard "
                "it inside profile(), so give it a DistributedSampler, or profile on one rank."
            )

    def __bool__(self) -> bool:
        return True

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("loader", "_quiet", "waits", "waited", "elapsed"):
            super().__setattr__(name, value)
        else:
            setattr(self.loader, name, value)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "loader":  # as pickle asks, before there is one
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __repr__(self) -> str:
        if not self.waits:
            return "No batch has come yet."
        return (
            f"Waited for data {self.share:.1%} of {self.elapsed:.3g} s, over {len(self.waits):,} "
            f"batches: median {self.median * 1e3:.3g} ms, worst {self.worst * 1e3:.3g} ms (batch "
            f"{self.waits.index(self.worst)})."
        )


def profile(loader: Iterable[T], *, quiet: bool = False) -> Profile[T]:
    """Wrap any loader, to learn how much of the loop waits for it. No loader can save more.

    It yields the same batches, has the loader's length and attributes, and prints one line to
    stderr after each pass unless `quiet`. `share`, `median` and `worst` have the figures. This is
    the host's time: a GPU that is still busy with the last step hides some of the wait.

    >>> timed = fastbatch.profile(DataLoader(range(6), batch_size=2), quiet=True)
    >>> len(list(timed)), len(timed.waits), 0 < timed.share <= 1
    (3, 3, True)
    """
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"profile takes a loader or any iterable, not {type(loader).__name__}.")
    return Profile(loader, bool(quiet))
