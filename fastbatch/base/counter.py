"""The draws for indices that bring no positions."""

from __future__ import annotations

import itertools
import os

import torch

from ..kernels import cuda
from ..kernels.cpu import HOST
from ..kernels.draws import Draws

_BATCH = 2**32  # positions for each replay


class Counter:
    """Each call counts as an epoch of its own, under a seed from torch's global generator.

    A CUDA graph replays a call with the same arguments, so there the device counts too.
    """

    def __init__(self, device: torch.device) -> None:
        self._calls = itertools.count()
        self._seeds: dict[int, int] = {}  # by process, or forked workers would repeat their parent
        self._replays = torch.zeros(1, dtype=torch.int64, device=device)

    def draws(self) -> Draws:
        if (process := os.getpid()) not in self._seeds:
            self._seeds[process] = int(torch.empty((), dtype=torch.int64, device=HOST).random_())
        draws = Draws.of(self._seeds[process], next(self._calls))
        if self._replays.is_cuda and cuda.is_capturing():
            return draws._replace(offsets=self._replays.add_(_BATCH))
        return draws
