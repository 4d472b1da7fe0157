"""What a replay needs of each parameter's `.grad`, and what it leaves there."""

from __future__ import annotations

import functools
import sys
from collections.abc import Container, Iterable

import torch
from torch import Tensor

from ..kernels.torch_internals import holders_of
from .runs import Grads
from .torch_internals import foreach, storage_of


class _Buffer:
    """Where replays leave one gradient. The eager step would make a new tensor each time."""

    def __init__(self, leaf: Tensor) -> None:
        self.leaf, self.tensor, self.is_lost = leaf, torch.zeros_like(leaf), False
        self._storage, self._address = self.tensor.untyped_storage(), self.tensor.data_ptr()

    def is_free(self) -> bool:
        """Whether nobody has kept the last gradient, or a view of it."""
        shown = _address(self.leaf) == self._address
        named = shown and _references(self.leaf) > _own_references()
        self.is_lost |= named or holders_of(self._storage) > 1 + shown
        return not self.is_lost

    def show(self) -> None:
        if _address(self.leaf) != self._address:
            self.leaf.grad = self.tensor.detach()

    def suits(self, leaf: Tensor) -> bool:
        return not self.is_lost and (self.tensor.shape, self.tensor.dtype) == (
            leaf.shape,
            leaf.dtype,
        )


class Gradients:
    """Those of one CUDA graph. It shares its buffers with the `others`."""

    def __init__(self, after: Grads, others: Iterable[Gradients]) -> None:
        """`after` has the leaves whose `.grad` the step replaces."""
        shared = {
            id(each.leaf): each
            for other in others
            for each in other.buffers
            if each.suits(each.leaf)
        }
        self.buffers: list[_Buffer] = [
            shared.get(id(leaf)) or _Buffer(leaf) for leaf, grad in after if grad is not None
        ]
        self._cleared = [leaf for leaf, grad in after if grad is None]
        self._leaves, self._addresses = list[Tensor](), list[int | None]()

    def capture(self, before: Grads, after: Grads, used: Container[int]) -> None:
        """At the end of the capture. `used` are the storages that the step has read."""
        if made := [grad.detach() for _, grad in after if grad is not None]:
            foreach("copy_", [each.tensor for each in self.buffers], made)
        for leaf, grad in before:
            if grad is None or storage_of(grad) in used:
                self._leaves.append(leaf)
                self._addresses.append(None if grad is None else grad.data_ptr())

    def are_as_before(self) -> bool:
        return list(map(_address, self._leaves)) == self._addresses

    def are_kept(self) -> bool:
        return not all(map(_Buffer.is_free, self.buffers))

    def assign(self) -> None:
        for buffer in self.buffers:
            buffer.show()
        for leaf in self._cleared:
            leaf.grad = None


def _address(leaf: Tensor) -> int | None:
    return None if (grad := leaf.grad) is None else grad.data_ptr()


def _references(leaf: Tensor) -> int:
    return sys.getrefcount(leaf.grad)


@functools.cache
def _own_references() -> int:
    """To a gradient that only its leaf holds. It depends on the releases of Python and torch."""
    leaf = torch.zeros(1, device="cpu")
    leaf.grad = torch.zeros(1, device="cpu")
    return _references(leaf)
