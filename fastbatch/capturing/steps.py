"""The passes of a captured step: for each batch, a replay if there is one that is right."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..base.arguments import warn
from ..epochs.states import SavedState, State
from ..kernels import cuda, cuda_graphs
from ..kernels.order import Run
from ..kernels.table import Kind
from ..pipeline.base import BaseLoader, pass_with
from ..pipeline.like_dataloader import SizedIterator
from ..stages.padding.budget import counts_of
from ..store.engine import Engine
from ..store.store import Store, engine_of
from .graph import Graph
from .leaves import Flat, flatten, rebuilt
from .pending import Columns, Pending
from .refusal import Refusal, summary
from .runs import Observed, Observer
from .shapes import LEAST_ROWS, Shape, Shapes, Sizes, is_plain
from .torch_internals import IS_RECENT
from .trial import Example

T = TypeVar("T")

MAX_GRAPHS = 48
_TRIES = 3  # in a row. The first steps of a run may set things up, as an optimizer does its state.
_CAPTURE_COST = 8  # in replays, which must make up for a graph that a change has outdated
_NO_GPU = "The batches are not on a GPU."


def capture(step: Callable[[Any], T], loader: BaseLoader) -> Steps[T]:
    """Return `map(step, loader)` for any number of epochs, with each step run as one CUDA graph.

    The outputs and the weights are those of the plain loop, to rounding. Where that cannot be
    assured, the step runs eagerly, and one warning names the line that prevents the capture.

    Args:
        step: Takes a batch. It may train or evaluate, and it need not know of padding.
        loader: A `Loader`, a `ShardLoader`, or a padded loader of neighbours.

    >>> steps = fastbatch.capture(torch.sum, fastbatch.Loader(torch.arange(4), 2))
    >>> list(steps), steps.captured, steps.reason
    ([tensor(1), tensor(5)], False, 'The batches are not on a GPU.')
    """
    if not callable(step):
        raise TypeError(f"step must be a function of one batch, not a {type(step).__name__}.")
    if not isinstance(loader, BaseLoader):
        raise TypeError(
            f"capture takes a fastbatch.Loader or ShardLoader, not a {type(loader).__name__}. "
            'Make one by fastbatch.Loader(dataset, batch_size, device="auto").'
        )
    return Steps(step, loader)


class Steps(Generic[T]):
    """What `capture` returns. Each pass over it is one epoch of its `loader`."""

    def __init__(self, step: Callable[[Any], T], loader: BaseLoader) -> None:
        self.loader, self._step = loader, step
        self._observer, self._shapes = Observer(step), Shapes()
        self._graphs: list[tuple[Shape, Graph]] = []
        self._columns: Columns | None = None
        self._reason = "The step has not run often enough yet."
        self._given_up = False
        self._refusals = self._debt = self._unlike = 0

    @property
    def captured(self) -> bool:
        """Whether the step has a CUDA graph. The first few steps always run eagerly."""
        return bool(self._graphs)

    @property
    def reason(self) -> str | None:
        """Why it has none."""
        return None if self._graphs else self._reason

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def state_dict(self) -> State:
        return self.loader.state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        self.loader.load_state_dict(state)

    def __repr__(self) -> str:
        return f"Steps(captured={self.captured}, reason={self.reason!r})"

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[T]:
        batches = iter(self.loader) if self._given_up else pass_with(self.loader, self._batches)
        return SizedIterator.of((self._run(batch) for batch in batches), self.__len__)

    def _batches(self, engine: Engine, run: Run) -> Iterator[object]:
        if self._columns is None or self._columns.engine is not engine:
            self._columns, self._shapes, self._graphs = Columns(engine), Shapes(), []
        return self._columns.batches(run)

    def _run(self, batch: Any) -> T:
        pending = batch if isinstance(batch, Pending) else None
        if not self._given_up:
            flat = None if pending else flatten(batch)
            sizes = batch.sizes() if flat is None else Sizes.of(flat)
            if (device := sizes.device) is None or device.type != "cuda":
                self._give_up(_NO_GPU)
            elif not IS_RECENT:
                self._give_up("A capture needs torch 2.8 or newer.")
        if self._given_up or device is None or cuda.is_capturing():
            return self._step(pending.batch() if pending else batch)
        (shape, rows), outdated = self._shapes.of(sizes), None
        can_pad = min(rows, default=LEAST_ROWS) >= LEAST_ROWS
        for own, graph in self._graphs if can_pad else ():
            if own == shape and graph.fits(rows):
                if (numbers := graph.numbers()) is not None:
                    self._refusals, self._debt, self._unlike = 0, max(self._debt - 1, 0), 0
                    with cuda.guard(device):
                        return graph.replay(flat.leaves if flat else batch, rows, numbers)
                outdated = graph
        batch = pending.batch() if pending else batch
        # Eager steps too, since a loss that is kept ties the next backward pass to its stream.
        with cuda_graphs.on_capture_stream(device):
            if can_pad and sys.getprofile() is None and self._is_worth_watching(outdated):
                return self._watched(batch, pending, shape, rows, device)
            return self._step(batch)

    def _is_worth_watching(self, outdated: Graph | None) -> bool:
        if outdated is None:
            self._unlike += 1
            if self._unlike > 2 * MAX_GRAPHS:
                self._give_up("The batches have too many different shapes.")
            return not self._given_up and len(self._graphs) < MAX_GRAPHS
        self._debt += _CAPTURE_COST
        if self._debt > _CAPTURE_COST**2:
            self._give_up(outdated.why_outdated().text(self._step))
        return not self._given_up

    def _watched(
        self,
        batch: Any,
        pending: Pending | None,
        shape: Shape,
        rows: list[int],
        device: torch.device,
    ) -> T:
        """Run the step eagerly, and then capture it for the batches to come."""
        leaves = flatten(batch).leaves
        before = rebuilt(batch, (leaf.clone() if is_plain(leaf) else leaf for leaf in leaves))
        maxima = functools.partial(_maxima, self._has_no_empty_graph())
        output, found = self._observer.run(batch, device, maxima)
        if isinstance(found, Observed):
            example = Example(self._step, before, shape, rows, device, maxima, found)
            try:
                self._add(example, pending)
            except Refusal as refusal:  # whose traceback would keep the trial's tensors
                found = Refusal(refusal.cause, refusal.line)
            except Exception as error:  # such as a lack of memory. The real step is done.
                found = Refusal(f"could not be captured ({summary(error)})")
        if isinstance(found, Refusal):
            self._reason, self._refusals = found.text(self._step), self._refusals + 1
            if self._refusals == _TRIES:
                self._give_up(self._reason)
        return output

    def _add(self, example: Example, pending: Pending | None) -> None:
        shape, means = example.shape, pending.mean_sizes() if pending else None
        capacities = self._shapes.capacities(shape, example.rows, means)
        graph = Graph(example, pending, capacities, [graph for _, graph in self._graphs])
        # Two states are kept for each shape, as for training and evaluation.
        outdated = [g for own, g in self._graphs if own == shape and not g.guards.hold()]
        kept = [each for each in self._graphs if each[1] not in outdated[:-2]]
        kept = [each for each in kept if len(kept) < MAX_GRAPHS or each[0] != shape]
        self._graphs = sorted([*kept, (shape, graph)], key=lambda each: each[1].capacities)
        self._refusals = 0

    def _give_up(self, reason: str) -> None:
        self._given_up, self._reason, self._graphs = True, reason, []
        if cuda.available():
            warn(f"fastbatch.capture runs this step eagerly, which is right but slower. {reason}")

    def _has_no_empty_graph(self) -> bool:
        """Whether the loader's batches are known to end with a graph that has a row in `batch`."""
        store = getattr(self.loader, "store", None)
        if not isinstance(store, Store) or self.loader.batch_transform is not None:
            return False
        table, in_python = (engine := engine_of(store)).table, engine.per_sample
        levels = {c.level for c in table.columns if c.kind == Kind.BATCH and not in_python}
        return bool(levels) and all(bool(counts_of(table, level).all()) for level in levels)


def _maxima(known: bool, batch: Flat) -> list[tuple[Tensor, int]]:
    """Each vector that says which graph a row is of, with the number of the last graph."""
    keys, leaves = batch.keys, batch.leaves
    return [
        (leaves[at], leaves[at + 1].numel() - 2)
        for at in range(len(keys) - 1 if known else 0)
        if str(keys[at]).endswith("batch") and keys[at + 1] == f"{str(keys[at])[:-5]}ptr"
    ]
