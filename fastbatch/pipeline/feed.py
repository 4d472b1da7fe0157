"""A `Loader`'s store, and all that is fitted to it, kept up to date with the dataset."""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import torch

from ..base.arguments import warn
from ..epochs.sampler import Sampler, resample
from ..epochs.sampling import Sampling
from ..epochs.user import UserEpoch
from ..epochs.weights import Weights
from ..kernels.cpu import HOST
from ..sources.watching.watch import Watch
from ..stages.padding.budget import Sizes
from ..stages.stage import Stage
from ..stages.transforms.applying import steps_in
from ..store.engine import Engine
from ..store.store import engine_of
from ..store.watched import Watched
from .fitting import Fit, fitted, require_known_sizes
from .repeatable import carry_generators

Order: TypeAlias = Sampler | UserEpoch  # whichever the loader has at the time
_OFTEN = 3


@dataclasses.dataclass(eq=False)
class Feed:
    watched: Watched
    sizes: Sizes
    seed: int | None
    generator: torch.Generator | None
    weights: Weights | None
    last_stages: tuple[Stage, ...] = ()  # the loader's own, which draw, and follow all others
    fitting: int | None = None  # the batch size, if a budget alone has given it
    stages: tuple[Stage, ...] | None = None  # None until they have been fitted to the store
    _weights_watch: Watch | None = None
    _repacked: int = 0  # before so many passes in a row

    def follow_edits(self, order: Order, of_data: bool) -> None:
        """Of the weights; and `of_data`, unless a `DataModule` follows those."""
        if not of_data or (watched := self.watched.current()) is self.watched:
            self._repacked = 0
        else:
            self._repacked += self.watched.changes is not None
            self.serve(order, watched, self.weights)
            if self._repacked == _OFTEN and watched.changes and watched.changes.reads_again:
                warn(
                    f"The dataset has changed before each of the last {_OFTEN} epochs, so each has "
                    "read and packed it again. If its samples stay the same, pass freeze=True."
                )
        if self._weights_watch is not None and not self._weights_watch.unchanged(None):
            self.serve(order, self.watched, self.weights)

    def start(
        self, sampling: Sampling, size: int | None, num_samples: int | None
    ) -> tuple[int, torch.device]:
        """Fit a new loader's own sampler. Return its batch size and its device."""
        engine = engine_of(self.watched.store)
        fit, device = self._fit_sampling(
            sampling, self.watched, engine, size, self.weights, num_samples
        )
        self.fitting = fit.batch_size if size is None else None
        self._take(sampling, self.watched, engine, fit, self.weights)
        return fit.batch_size, device

    def serve(
        self, order: Order, watched: Watched, weights: Weights | None, agree: bool = False
    ) -> None:
        """Go on with this store, or raise and change nothing.

        Unless the ranks are to `agree`, the others may see no edit, or see it at another time.
        """
        engine, n = engine_of(watched.store), len(watched.store)
        if isinstance(order, UserEpoch):
            random = engine.random or bool(self.last_stages)
            refuse_beside_a_sampler(weights=weights, seed=None if random or not n else self.seed)
            size = getattr(order.batches, "batch_size", None)
            if size is None and self.sizes.pad and n:
                raise ValueError("pad=True needs a batch sampler that has a batch_size.")
            fit = Fit(1) if size is None else self._fit(engine, size, None, repeats=True)
            if random:
                order.augment(self.seed, self.generator)
            order.resize(n)
            return self._take(order, watched, engine, fit, weights)
        if (old := order.__sampling__).role == "made":
            size = None if order.batch_size == self.fitting else order.batch_size
            new = dataclasses.replace(old, ranks=old.ranks.anew() if agree else old.ranks)
            fit, device = self._fit_sampling(new, watched, engine, size, weights, old.num_samples)
            resample(order, new, fit.batch_size, device, agree)
            self.fitting = fit.batch_size if size is None else None
        elif old.n == n:
            refuse_beside_a_sampler(weights=None if weights is self.weights else weights)
            fit = self._fit(engine, order.batch_size, old.draws)
        else:
            raise ValueError(
                f"The dataset has {n} samples now, but the Sampler that you have set is for "
                f"{old.n}. Set one for {n} first."
            )
        return self._take(old, watched, engine, fit, weights)

    def _fit_sampling(
        self,
        sampling: Sampling,
        watched: Watched,
        engine: Engine,
        size: int | None,
        weights: Weights | None,
        num_samples: int | None,
    ) -> tuple[Fit, torch.device]:
        """Make `sampling` one of this store. Also return where its indices are best made."""
        sampling.n, sampling.store = engine.table.size, watched.store
        sampling.weigh(weights, num_samples, HOST)
        fit = self._fit(engine, size, sampling.draws)
        sampling.budget = fit.budget
        # Only Triton reads indices on the device, and only where the host does not plan ahead.
        on_device = engine.reads_device_indices and not fit.stages and fit.budget is None
        return fit, engine.device if on_device else HOST

    def _fit(
        self, engine: Engine, size: int | None, draws: int | None, repeats: bool = False
    ) -> Fit:
        if not engine.table.size:
            return Fit(size or 1)
        require_known_sizes(engine, self.sizes)
        fit = fitted(engine.packed, lambda: engine.layout, self.sizes, size, draws, repeats)
        engine.then(*fit.stages)  # compiles now, and raises now
        return fit

    def _take(
        self,
        order: Sampling | UserEpoch,
        watched: Watched,
        engine: Engine,
        fit: Fit,
        weights: Weights | None,
    ) -> None:
        self.watched, self.stages, self.weights = watched, fit.stages + self.last_stages, weights
        self._weights_watch = None if weights is None else Watch(None, beside=[weights])
        carry_generators(order.progress, steps_in(engine.source.recipe))


def refuse_beside_a_sampler(**options: object) -> None:
    if clashes := [f"{name}=" for name, value in options.items() if value is not None]:
        raise ValueError(f"A sampler decides the order, so it excludes {', '.join(clashes)}.")
