"""torch's datasets over `tv_tensors`, whose rows would lose their class when they are indexed."""

from __future__ import annotations

import copy
import sys
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from ..base.arguments import is_stock
from ..schema.forms import is_tv_tensor, restored
from ..stages.transforms.forms import of_column

_PARTS = {
    Subset: "dataset",
    TensorDataset: "tensors",
    StackDataset: "datasets",
    ConcatDataset: "datasets",
}


class _Rows:
    def __init__(self, column: Tensor) -> None:
        self._column, self._form = column, of_column(column)

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: int) -> Any:
        return restored(self._column[row], self._form)


def with_classes(data: Any) -> Any:
    """Return the same to be indexed, so that a row of masks comes as a mask."""
    if "torchvision.tv_tensors" not in sys.modules:
        return data
    if is_tv_tensor(data):
        return _Rows(data)
    key = next((key for base, key in _PARTS.items() if is_stock(data, base)), None)
    if key is None:
        return data
    clone, parts = copy.copy(data), getattr(data, key)
    if key == "dataset":
        clone.dataset = with_classes(parts)
    elif isinstance(parts, dict):
        clone.datasets = {name: with_classes(part) for name, part in parts.items()}
    else:
        setattr(clone, key, tuple([*map(with_classes, parts)]))
    return clone
