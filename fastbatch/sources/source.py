"""How a kind of dataset becomes columns, and the list of all kinds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..schema.builder import Builder
from ..schema.nodes import Node
from ..schema.objects import deeper
from ..stages.transforms.attaching import Transform
from .tensors import plain


class Input(NamedTuple):
    """A dataset, or one of its columns, on its way into a store."""

    data: Any
    name: str = "data"  # by which errors call it
    rows: Tensor | None = None  # the samples that are wanted; None is all
    transform: Transform | None = None
    depth: int = 0  # of the containers around it
    in_tuple: bool = False  # whether its samples are items of tuples

    def inner(self, data: Any, **changes: Any) -> Input:
        """Something that it holds."""
        return self._replace(data=data, depth=deeper(self.depth, self.name), **changes)

    def expect(self, builder: Builder) -> None:
        """Tell the builder how many samples it has."""
        builder.expect(self.name, len(self.data if self.rows is None else self.rows))


class Source(NamedTuple):
    """One kind of dataset."""

    accepts: Callable[[Any], bool]
    # Adds its columns to the builder, and returns their node; or None to leave it to the next one.
    add: Callable[[Builder, Input], Node | None]
    # Of a library's column, for padding and `Convert`: its values, and the rows wanted of those.
    values: Callable[[str, Any, Tensor | None], tuple[Any, Tensor | None]] | None = None


_sources: list[Source] = []


def register(*sources: Source) -> None:
    """Have these asked in turn, before all that were registered earlier."""
    _sources[:0] = sources


def add(builder: Builder, given: Input) -> Node:
    """Add `given` by the first source that takes it."""
    data, name, rows, transform, _, _ = given
    if type(data) is Tensor and data.dim() and transform is None:  # a table has many of these
        return builder.borrowed(name, plain(name, data), rows)
    for source in _sources:
        if source.accepts(data) and (node := source.add(builder, given)) is not None:
            return node
    raise AssertionError("The last source takes everything, or raises.")


def values_of(name: str, data: Any, rows: Tensor | None) -> tuple[Any, Tensor | None]:
    """See `Source.values`. Anything but a library's column comes back as it is."""
    for source in _sources:
        if source.values is not None and source.accepts(data):
            return source.values(name, data, rows)
    return data, rows
