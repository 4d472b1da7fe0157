"""What a stage takes and returns. An engine applies its stages once, when it is made."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from ..kernels.draws import Draws
from ..kernels.table import Plan
from ..schema.nodes import CallNode, Node
from ..schema.origin import Origin
from ..schema.recipe import Packed

Each: TypeAlias = Callable[[Tensor], Tensor] | None  # to pass every tensor of a batch through


class Request(NamedTuple):
    """What a step is told of its batch."""

    draws: Draws
    samples: int  # of which a padded batch has fewer than rows
    out: Sequence[Tensor] | None = None  # the tensors that the caller wants the batch in
    each: Each = None  # which the engine applies to the table's columns, and to nothing else
    ahead: bool = False  # whether a value that takes Python may be a `Later`


class Later(NamedTuple):
    """A value that is only begun, since other processes may do its slow part."""

    jobs: list[tuple[Callable[[Any], Any], Any]]  # functions with their arguments, all on the host
    finish: Callable[[Iterator[Any]], object]  # it takes their results from the iterator


# What the kernel cannot do. It edits the list of a batch's outputs, which has one for each column.
Step: TypeAlias = Callable[[list[Any], Plan | None, Request], None]


class Staged(NamedTuple):
    """A store's contents, as its stages have rewritten them so far."""

    packed: Packed
    steps: tuple[Step, ...] = ()
    random: bool = False  # whether a batch needs draws
    # For each value that a transform makes in Python: that transform, and why, if that is known.
    per_sample: tuple[tuple[str, str], ...] = ()
    origin: Origin | None = None  # what the store's own stages have made of it

    def require_fixed_shapes(self) -> None:
        """Raise unless the table alone says what shapes a batch has."""
        if self.per_sample:
            raise TypeError(
                f"{self.per_sample[0][0]} runs on each sample in Python, so a batch's shapes are "
                "not known ahead, as pad=, out=, max_nodes= and max_edges= need. Leave those out."
            )
        if self.packed.recipe.stores:
            raise TypeError(
                "A subset of a store is a column here, and makes its own batches. pad=, out= and "
                "budgets need all columns in one store: pack with copy=True."
            )


class Stage(Protocol):
    """One that rewrites the table and adds no step keeps a batch at one launch."""

    def apply(self, staged: Staged) -> Staged: ...


@dataclasses.dataclass
class _Append:
    make: Callable[[list[Any], Any, Request], object]

    def __call__(self, outputs: list[Any], plan: Plan | None, request: Request) -> None:
        outputs.append(self.make(outputs, plan, request))


def in_python(
    steps: list[Step], columns: int, make: Callable[[list[Any], Any, Request], object]
) -> Node:
    """Add a step that makes one more value of a batch, after so many columns. Return its node."""
    at = columns + sum(isinstance(step, _Append) for step in steps)
    steps.append(_Append(make))
    return CallNode(lambda outputs, plan: outputs[at])
