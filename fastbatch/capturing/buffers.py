"""The padded batch that a CUDA graph reads, and its outputs."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from .axes import AS_NUMBER, Axes, Size
from .leaves import flatten, rebuilt
from .refusal import Refusal
from .shapes import FIXED, LEAST_ROWS, Shape, is_plain
from .torch_internals import foreach, storage_of

_Cut = list[tuple[int, int, int]]  # padded dimensions, each with its axis and its rows for one


class _Absent:
    """Stands for a value of the batch that only the host has, such as a list of strings."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal("reads a part of the batch that is no plain tensor")

    __bool__ = __eq__ = __ne__ = __len__ = __iter__ = __getitem__ = __str__ = __format__ = _refuse
    __hash__ = __float__ = __mul__ = __rmul__ = __add__ = __radd__ = __rsub__ = _refuse


class Inputs:
    def __init__(self, like: object, shape: Shape, sizes: list[int] | None) -> None:
        """`sizes` has each axis' capacity. With None it has no padding."""
        self._like, self.leaves, axes = like, list[Any](), iter(shape.axes)
        self._tensors: list[tuple[int, Tensor, _Cut]] = []
        for at, leaf in enumerate(flatten(like).leaves):
            if is_plain(leaf):
                cut = [(d, axis, 1) for d in range(leaf.dim()) if (axis := next(axes)) != FIXED]
                padded = {dim: sizes[axis] for dim, axis, _ in cut} if sizes else {}
                wanted = [padded.get(dim, size) for dim, size in enumerate(leaf.shape)]
                leaf = leaf.new_zeros(wanted) if padded else torch.zeros_like(leaf)
                self._tensors.append((at, leaf, cut))
            elif type(leaf) is int:
                if (axis := next(axes)) != FIXED and sizes:
                    leaf = Size(sizes[axis], LEAST_ROWS)
            elif leaf is not None:
                leaf = _Absent()
            self.leaves.append(leaf)

    def batch(self) -> object:
        """In new containers and views, which the step may edit."""
        views = (leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self.leaves)
        return rebuilt(self._like, views)

    def holds(self, tensor: Tensor) -> bool:
        return any(storage_of(own) == storage_of(tensor) for _, own, _ in self._tensors)

    def keep(self, storages: Container[int]) -> None:
        """From now on, fill only these."""
        self._tensors = [each for each in self._tensors if storage_of(each[1]) in storages]

    def fill(self, leaves: list[Any], rows: list[int]) -> None:
        if self._tensors:
            targets = [_real(tensor, cut, rows) for _, tensor, cut in self._tensors]
            foreach("copy_", targets, [leaves[at] for at, _, _ in self._tensors])


class Outputs:
    def __init__(
        self, output: object, axes: Axes | None, sizes: list[int], lasting: Container[int] = ()
    ) -> None:
        """A tensor in a `lasting` storage, such as a running total, is returned as it is."""
        flat = flatten(output)
        if any(hasattr(kind, "stores") for _, kind, _ in flat.containers):
            raise Refusal("returns a graph. Return its tensors")
        self._leaves, self._cuts, self._lasting = list[Any](), list[_Cut](), set[int]()
        for leaf in flat.leaves:
            if isinstance(leaf, Tensor):
                if lasts := storage_of(leaf) in lasting:
                    self._lasting.add(len(self._leaves))
                leaf, own = leaf if lasts and leaf.is_leaf else leaf.detach(), list(leaf.shape)
            elif isinstance(leaf, _Absent):
                raise Refusal("returns a part of the batch that is no plain tensor")
            elif isinstance(leaf, int | float | str | list | None):
                own = [int.__int__(leaf)] if isinstance(leaf, Size) else []
            else:
                raise Refusal(f"returns a {type(leaf).__name__}. Return tensors, or a dict of them")
            self._leaves.append(leaf)
            self._cuts.append(list(_cut(own, axes, sizes)))
        self._like = rebuilt(output, iter(self._leaves))
        # What the same step must return with any padding.
        self.constants = [v for v in self._leaves if not isinstance(v, Tensor | Size)]

    def tensors(self, rows: list[int]) -> list[Tensor]:
        """Views of their real rows."""
        pairs = zip(self._leaves, self._cuts, strict=True)
        return [_real(leaf, cut, rows) for leaf, cut in pairs if isinstance(leaf, Tensor)]

    def copied(self, rows: list[int]) -> Any:
        """The step's output, in new tensors."""
        leaves, sources, copies = [], [], []
        for at, (leaf, cut) in enumerate(zip(self._leaves, self._cuts, strict=True)):
            if not isinstance(leaf, Tensor):
                leaf = _number(leaf, cut, rows)
            elif at not in self._lasting:
                sources.append(_real(leaf, cut, rows))
                copies.append(leaf := torch.empty_like(sources[-1]))
            leaves.append(leaf)
        if copies:
            foreach("copy_", copies, sources)
        return rebuilt(self._like, iter(leaves))

    def require_same(self, other: Outputs) -> None:
        if self.constants != other.constants:
            raise Refusal(AS_NUMBER)


def _cut(own: list[int], axes: Axes | None, sizes: list[int]) -> Iterator[tuple[int, int, int]]:
    for dim, size in enumerate(own):
        if axes is not None and (axis := axes.of(size)) is not None:
            if axis.size not in sizes:
                raise Refusal("returns rows whose number only the GPU knows")
            yield dim, sizes.index(axis.size), size // axis.size


def _number(leaf: object, cut: _Cut, rows: list[int]) -> object:
    return rows[cut[0][1]] * cut[0][2] if cut else copy.copy(leaf)


def _real(tensor: Tensor, cut: _Cut, rows: list[int]) -> Tensor:
    for dim, axis, each in cut:
        tensor = tensor.narrow(dim, 0, rows[axis] * each)
    return tensor
