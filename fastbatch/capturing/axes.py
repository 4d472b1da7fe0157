"""The padded dimensions of a step's tensors.

A padded tensor is the real one, followed by rows that may hold anything. Each axis has a prime for
its size, and one that divides no other size of the step. So a tensor's shape alone tells which of
its dimensions are padded, in the backward pass too, and even once `view` has merged some.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .refusal import Refusal

AS_NUMBER = "uses a size that varies from batch to batch as a number"


class Axis(NamedTuple):
    size: int
    rows: Tensor  # int64 [], on the device: how many are real, which is always less than `size`
    least: int  # of those, in any batch


class Axes:
    """Those of one run of the step."""

    def __init__(self, device: torch.device, sizes: Iterable[int]) -> None:
        """`sizes` are all that the step's tensors have without padding."""
        self.device, self._taken = device, {size for size in sizes if size}
        self._axes: list[Axis] = []
        self._found: dict[int, Axis | None] = {}
        self._masks: dict[int, Tensor] = {}
        self.unchecked: set[int] = set()  # the storages of our own indices, which reach the padding

    def free_size(self, least: int) -> int:
        """Return a prime of at least this size, which no other call returns."""
        size = next(
            size
            for size in itertools.count(max(least, 5))
            if all(size % n for n in range(2, math.isqrt(size) + 1))
            and all(taken % size for taken in self._taken)
        )
        self._taken.add(size)
        return size

    def add(self, size: int, rows: Tensor, least: int) -> None:
        """`size` is from `free_size`."""
        self._axes.append(Axis(size, rows, least))
        self._found.clear()

    def of(self, size: int) -> Axis | None:
        if size not in self._found:
            axis = next((axis for axis in self._axes if size > 0 and not size % axis.size), None)
            if axis is not None and self.of(size // axis.size) is not None:
                raise Refusal("merges two dimensions that vary from batch to batch")
            self._found[size] = axis
        return self._found[size]

    def dims(self, tensor: Tensor) -> list[int]:
        """Those that are padded."""
        return [dim for dim, size in enumerate(tensor.shape) if self.of(size)]

    def rows(self, size: int) -> Any:
        """The real ones of a dimension of this size: a tensor if it is padded, or else `size`."""
        if (axis := self.of(size)) is None:
            return size
        return axis.rows if size == axis.size else axis.rows * (size // axis.size)

    def least(self, size: int) -> int:
        return size if (axis := self.of(size)) is None else axis.least * (size // axis.size)

    def mask(self, tensor: Tensor, dims: Iterable[int] | None = None) -> Tensor | None:
        """Which values are real along these dimensions, or along all. It broadcasts to `tensor`."""
        whole = None
        for dim in self.dims(tensor) if dims is None else dims:
            if self.of(size := tensor.shape[dim]):
                if size not in self._masks:
                    self._masks[size] = torch.arange(size, device=self.device) < self.rows(size)
                mask = along(self._masks[size], dim, tensor.dim())
                whole = mask if whole is None else whole & mask
        return whole

    def filled(self, tensor: Tensor, value: float, dims: Iterable[int] | None = None) -> Tensor:
        """The same with `value` in its padding."""
        mask = self.mask(tensor, dims)
        return tensor if mask is None else torch.where(mask, tensor, tensor.new_full((), value))

    def size(self, size: int) -> int:
        """As the step may see it."""
        return Size(size, self.least(size)) if self.of(size) else size


def along(vector: Tensor, dim: int, dims: int) -> Tensor:
    """A view that broadcasts along this dimension of so many."""
    return vector.view([-1 if each == dim % dims else 1 for each in range(dims)])


def _refuse(*_: object) -> NoReturn:
    raise Refusal(AS_NUMBER)


def _comparison(compare: Callable[[int, int], bool]) -> Callable[[Any, Any], Any]:
    def method(self: Size, other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if isinstance(other, int) and (value := int.__int__(other)) == int.__int__(self):
            return compare(value, value)
        if isinstance(other, Size) or other >= self.least:
            _refuse()
        return compare(1, 0)

    return method


class Size(int):
    """A padded size. It can size a tensor, and be compared where every batch gives one answer."""

    least: int

    def __new__(cls, size: int, least: int) -> Size:
        made = super().__new__(cls, size)
        made.least = least
        return made

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int or other < 1:
            _refuse()
        return Size(int.__mul__(self, other), self.least * other)

    def __add__(self, other: Any) -> Any:
        return self if type(other) is int and not other else _refuse()

    def __bool__(self) -> bool:
        return self > 0

    def __int__(self) -> int:
        _refuse()

    __rmul__, __radd__ = __mul__, __add__


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in "sub", "truediv", "floordiv", "mod", "divmod", "pow", "lshift", "rshift", "and", "or":
    setattr(Size, f"__{_name}__", _refuse)
    setattr(Size, f"__r{_name}__", _refuse)
for _name in "float", "neg", "pos", "abs", "round", "format", "str", "repr", "hash":
    setattr(Size, f"__{_name}__", _refuse)


class PaddedShape(tuple[int, ...]):
    """Stands for a `torch.Size`, whose `numel` and text would let a padded size out."""

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, at: Any) -> Any:
        return PaddedShape(found) if isinstance(found := super().__getitem__(at), tuple) else found
