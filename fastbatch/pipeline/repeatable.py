"""Has a resumed run get the transforms' results of the run that was stopped, or raise."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..epochs.progress import Progress
from ..kernels.draws import Draws
from ..sources.fingerprint import fingerprint
from ..stages.transforms.applying import steps_in
from ..stages.transforms.generators import generators_kept, generators_of
from ..store.engine import Engine

_TRIES = 4
_SAMPLES = 5


def carry_generators(progress: Progress, steps: Sequence[object]) -> None:
    """Put the generators that these steps hold into every state."""
    find = functools.partial(generators_of, steps)
    progress.carried = find if steps and find() else None


def require_repeatable(engine: Engine) -> None:
    """Raise if steps in Python give other results for the same samples and the same draws."""
    if not engine.per_sample or not engine.table.size:
        return
    own = generators_of(steps_in(engine.source.recipe)).values()

    def result() -> object:  # one sample at a time, since any few may not go into one batch
        rows = range(min(engine.table.size, _SAMPLES))
        with generators_kept(own):
            return [fingerprint(engine.collate([r], lambda t: t.cpu(), Draws(r))) for r in rows]

    first = result()
    if any(result() != first for _ in range(_TRIES)):
        raise ValueError(
            f"{engine.per_sample[0][0]}, or a transform after it, gives other results for the same "
            "sample and the same seed. It has a state of its own, such as a count of its calls or "
            "a generator that it makes anew, so the run cannot resume exactly. Have it draw from "
            "Python's, NumPy's or torch's generator, or from one that it holds. To begin an epoch "
            "afresh instead, call set_epoch and load no state."
        )
