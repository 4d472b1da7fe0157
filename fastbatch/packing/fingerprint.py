"""A record of what a sample holds, to notice that it changes later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..kernels.cpu.watch import digest
from ..schema.containers import is_record, items_of
from ..schema.graph_support import is_graph
from ..schema.objects import ATOMS
from ..transforms.known import summary
from .pending import Pending

_CONTAINERS = 64  # at most are opened; this also ends a cycle, which packing then reports


def fingerprint(sample: object) -> object:
    """Return a value that differs if the sample's numbers, strings or host tensors do."""
    opened: set[int] = set()

    def visit(value: Any) -> Any:
        if type(value) in ATOMS:
            return repr(value)  # NaN would differ from itself
        if hasattr(value, "tobytes") and hasattr(value, "dtype"):  # NumPy's arrays and numbers
            return value.shape, hash(value.tobytes())
        if isinstance(value, Pending):
            return visit(value.value), summary(value.steps)
        if type(value) is Tensor:
            return _digest(value)
        is_container = (
            isinstance(value, Mapping | list | tuple) or is_graph(value) or is_record(value)
        )
        if not is_container or len(opened) > _CONTAINERS or id(value) in opened:
            return None
        opened.add(id(value))
        items = value.stores if is_graph(value) else items_of(value) if is_record(value) else value
        return [visit(item) for item in (items.values() if isinstance(items, Mapping) else items)]

    return visit(sample)


def _digest(tensor: Tensor) -> object:
    if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_nested:
        return None
    return tensor.dtype, tensor.shape, digest(tensor.detach().resolve_conj().resolve_neg())
