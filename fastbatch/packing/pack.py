"""The entry point of packing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..base.arguments import Device, as_device, is_array
from ..schema.builder import Builder, Options
from ..schema.objects import spread
from ..store import Store
from . import stock
from .datasets import add_dataset
from .reading import is_map_style, is_stock


def pack(
    data: object,
    *,
    device: Device | None = None,
    backend: str | None = None,
    copy: bool = False,
    follow_batch: Iterable[str] | None = None,
    exclude_keys: Iterable[str] | None = None,
    freeze: bool = False,
) -> Store:
    """Pack a dataset into a few flat tensors on one device, in time linear in its bytes.

    Args:
        data: A tensor or NumPy array `[N, ...]`; a list of samples, such as graphs; any map-style
            dataset, which is read once; a tuple, namedtuple or dict of such columns; or a `Store`.
        device: `None` is where the data are; "auto" is the current GPU, or else the CPU.
        backend: "triton", "cpu" or "torch"; `None` picks by device.
        copy: Snapshot dense tensors that are on the device already, rather than share them.
        follow_batch, exclude_keys: As for PyG's `DataLoader`.
        freeze: Keep one result of a transform, or one draw of a random dataset, for all epochs.
            Without it these are refused, except transforms known to be deterministic.

    >>> fastbatch.pack((torch.zeros(100, 8), torch.arange(100))).collate([3, 5])[1]
    tensor([3, 5])
    """
    target = None if device is None else as_device(device)
    follow, exclude = _keys("follow_batch", follow_batch), _keys("exclude_keys", exclude_keys)
    if isinstance(data, Store):
        if follow or exclude:
            raise ValueError(
                "follow_batch and exclude_keys act when a dataset is packed. Pass them with the "
                "dataset, not with its store."
            )
        return data._repacked(target or data.device, backend, copy=copy)
    return build(data, Options(follow, exclude, freeze), target, backend, copy=copy)


def build(
    data: object,
    options: Options,
    device: torch.device | None,
    backend: str | None = None,
    *,
    copy: bool = False,
) -> Store:
    """`pack`, once its arguments are checked."""
    # With grad on, so that a sample that would carry a gradient is seen to.
    with torch.inference_mode(False), torch.enable_grad():
        builder = Builder(options)
        table, recipe = builder.finish(add_dataset(builder, data), device, copy=copy)
    store = Store(table, recipe, backend)
    if stock.own_rules() and is_map_style(data) and not isinstance(data, tuple | Mapping):
        _compare_rows(data, store)
    return store


def _compare_rows(data: Any, store: Store) -> None:
    """Rows of tensors are packed unread, so nothing else would show a rule of the user's."""
    parent = data
    while is_stock(parent, Subset):
        parent = parent.dataset
    if isinstance(parent, Tensor) or is_array(parent) or is_stock(parent, TensorDataset):
        at = spread(len(store), 3)
        samples = [data[i] for i in at]
        stock.compare("data", samples, lambda rows: store.collate([at[i] for i in rows]), False)


def _keys(name: str, keys: Iterable[str] | None) -> frozenset[str]:
    if isinstance(keys, str):  # PyG would take its letters for keys
        raise TypeError(f"{name} must be a list of keys. Pass [{keys!r}].")
    return frozenset(keys or ())
