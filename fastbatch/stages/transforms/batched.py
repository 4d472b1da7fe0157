"""Where the kernel does only the first transforms of a column, torch's operators do the rest."""

from __future__ import annotations

from typing import Any

import torch

from ...kernels import cuda
from ...kernels.augment import Batched
from ...kernels.table import Plan, Table, strides
from ..stage import Request, Step


def for_kernel(table: Table) -> Table:
    """Return the same with each `Batched` column as the kernel delivers it."""
    if not any(isinstance(column.augment, Batched) for column in table.columns):
        return table
    columns = (
        c._replace(augment=c.augment.first) if isinstance(c.augment, Batched) else c
        for c in table.columns
    )
    return table._replace(columns=tuple(columns))


def steps_of(table: Table) -> list[Step]:
    each = enumerate(column.augment for column in table.columns)
    return [
        _step(at, augment, table.device) for at, augment in each if isinstance(augment, Batched)
    ]


def _step(at: int, batched: Batched, device: torch.device) -> Step:
    fence = cuda.Fence(device, batched.constants)

    def step(outputs: list[Any], plan: Plan | None, request: Request) -> None:
        fence.join()
        given, (draws, count, out, _) = outputs[at], request
        shape = len(given), *batched.shape
        if out is None:
            steps = strides(shape, batched.channels_last)
            outputs[at] = given.new_empty_strided(shape, steps, dtype=batched.dtype)
        else:
            outputs[at] = out[at]
        made = outputs[at].view(shape)
        if not count:
            made.zero_()
            return
        with torch.autocast(device.type, enabled=False):
            made[:count] = batched.function(given[:count], draws)
        if count < len(made):  # padding repeats the batch's rows
            made[count:] = made[torch.arange(count, len(made), device=device) % count]

    return step
