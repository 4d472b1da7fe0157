"""Weights -> tickets, as kernels/order.py describes them."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..base.arguments import is_array, unlabelled
from ..kernels.cpu import HOST
from ..kernels.order import MAX_SAMPLES
from ..sources.tensors import from_array

Weights: TypeAlias = object  # real numbers: a tensor, an array, a Series or a list


def first_tickets(weights: Weights, n: int | None) -> Tensor:
    """Return each sample's first ticket, as int64 `[n]` on the host.

    A sample's chance is right to about 2**-52, and none of weight 0 is ever drawn. Every sum is of
    integers, so that all machines get the same draws. `n` is None if it is not known yet.
    """
    values = _checked(weights, n)
    values.div_(float(values.max()))
    # A rough total first, to give the true one nearly all of an int64.
    bits = 62 - len(values).bit_length()
    rough = int(values.mul(2.0**bits).ceil_().long().sum())
    counts = values.mul_(2.0 ** (bits + 62 - rough.bit_length())).ceil_().long()
    ends = counts.cumsum(0)
    total = float(ends[-1])
    return values.copy_(ends.sub_(counts)).div_(total).mul_(MAX_SAMPLES).long()


def _checked(weights: Any, n: int | None) -> Tensor:
    """Return a float64 copy on the host."""
    try:
        if is_array(weights := unlabelled(weights)):
            weights = from_array("weights", weights)
        elif not isinstance(weights, Tensor):
            weights = torch.tensor(weights, dtype=torch.float64, device=HOST)
        if weights.is_complex():
            raise TypeError("they are complex")
        values = weights.detach().to(HOST).to(torch.float64, copy=True)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"weights must be real numbers, one for each sample: {error}") from None
    n = values.numel() if n is None else n
    if values.shape != (n,):
        raise ValueError(f"weights has shape {list(values.shape)}, but there are {n} samples.")
    if (bad := ~((values >= 0) & (values < math.inf))).any():
        at = int(bad.nonzero()[0])
        raise ValueError(f"weights[{at}] is {float(values[at])}. It must be finite, and 0 or more.")
    if not values.any():
        raise ValueError("All weights are zero, so nothing can be drawn. Make one positive.")
    return values
