"""A record of what a sample holds, to notice that it changes later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.addresses import is_dense
from ..base.libraries import is_of
from ..kernels.cpu.digest import digest
from ..kernels.torch_internals import sparse_parts
from ..schema.containers import is_record, is_sequence, items_of
from ..schema.graph_support import is_graph
from ..schema.objects import ATOMS
from ..stages.transforms.known import summary
from .pending import Pending

_CONTAINERS = 64  # at most are opened; this also ends a cycle, which packing then reports


def fingerprint(sample: object, whole: bool = False) -> object:
    """Return a value that differs if the sample's numbers, strings or host tensors do.

    With `whole`, it covers keys, any number of containers, and tensors that are sparse or on a GPU.
    """
    opened: set[int] = set()

    def visit(value: Any) -> Any:
        if type(value) in ATOMS:
            return repr(value)  # NaN would differ from itself
        if hasattr(value, "tobytes") and hasattr(value, "dtype"):  # NumPy's arrays and numbers
            return (
                visit(value.tolist())
                if value.dtype == object
                else (value.shape, hash(value.tobytes()))
            )
        if isinstance(value, Pending):
            return visit(value.value), summary(value.steps)
        if isinstance(value, Tensor):
            if whole and value.layout != torch.strided and not value.is_nested:
                return value.shape, list(map(visit, sparse_parts(value)))
            return _digest(value.cpu() if whole and value.is_cuda else value)
        if is_of(value, "PIL.Image", "Image"):
            return value.mode, value.size, hash(value.tobytes())
        is_container = (
            isinstance(value, Mapping) or is_sequence(value) or is_graph(value) or is_record(value)
        )
        if not is_container or (len(opened) > _CONTAINERS and not whole) or id(value) in opened:
            return None
        opened.add(id(value))
        items = value.stores if is_graph(value) else items_of(value) if is_record(value) else value
        if isinstance(items, Mapping):
            return [(visit(key) if whole else None, visit(item)) for key, item in items.items()]
        return list(map(visit, items))

    return visit(sample)


def _digest(tensor: Tensor) -> object:
    if not (is_dense(tensor) and tensor.is_cpu):
        return None
    return tensor.dtype, tensor.shape, digest(tensor.detach().resolve_conj().resolve_neg())
