"""Where the collate kernel does only the first transforms of a column, a step does the rest."""

from __future__ import annotations

import functools
from typing import Any

import torch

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
    return [_step(at, augment) for at, augment in each if isinstance(augment, Batched)]


def _step(at: int, batched: Batched) -> Step:
    def step(outputs: list[Any], plan: Plan | None, request: Request) -> None:
        given, draws, count, out = outputs[at], *request[:3]
        device, shape = given.device, (len(given), *batched.shape)
        with torch.autocast(device.type, enabled=False):
            result = (
                batched.function(given if count == len(given) else given[:count].clone(), draws)
                if count
                else None
            )
        if out is None and 0 < count == len(given):
            outputs[at] = result
            return
        steps = strides(shape, batched.channels_last)
        new = functools.partial(given.new_empty_strided, shape, steps, dtype=batched.dtype)
        outputs[at] = new() if out is None else out[at]
        made = outputs[at].view(shape)
        if result is None:
            made.zero_()
        elif count == len(made):
            made.copy_(result)
        else:  # padding repeats the batch's rows
            made.copy_(result[torch.arange(len(made), device=device) % count])

    return step
