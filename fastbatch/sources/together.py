"""Columns whose rows a transform has to get together, as those of images and of their masks."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ..base.arguments import is_array, is_stock
from ..schema.containers import with_items
from ..schema.forms import is_tv_tensor, restored
from ..schema.graph_support import is_graph
from ..stages.transforms import forms, geometry
from ..stages.transforms.attaching import forms_below
from ..stages.transforms.generators import generators_kept
from ..stages.transforms.samples import sequence_like
from .own_transforms import require_no_random_store
from .reading import is_map_style, is_store
from .wrappers import Convert


def are_tensors_for(transform: Any, data: Any) -> bool:
    """Whether `data` are such columns, and a store can hold them as they are."""
    data = tuple(data.tensors) if is_stock(data, TensorDataset) else data
    kinds = Tensor | Convert
    dense = all(isinstance(each, kinds) or is_array(each) for each in _columns_of(data).values())
    return transform is not None and dense and _go_together(transform, "data", data)


def samples_for(transform: Any, name: str, data: Any, rows: Tensor | None) -> list[Any] | None:
    """Return these samples, or all, if `data` are such columns."""
    data = tuple(data.tensors) if is_stock(data, TensorDataset) else data
    if not _go_together(transform, name, data):
        return None
    count, *others = set(_lengths(name, data))
    if others:
        return None  # for packing to say which differ
    return [_sample(data, row) for row in (range(count) if rows is None else rows.tolist())]


def _go_together(transform: Any, name: str, data: Any) -> bool:
    if "torchvision.tv_tensors" not in sys.modules or not (columns := _columns_of(data)):
        return False
    inside = {key: _forms_in(column) for key, column in columns.items()}
    if isinstance(data, Mapping):
        geometry.require_targets_moved(name, transform, inside)
    return geometry.takes_whole(transform, list(inside.values()), isinstance(data, Mapping))


def _columns_of(data: Any) -> dict[Any, Any]:
    if isinstance(data, tuple) and data and not is_graph(data[0]):
        return dict(enumerate(data))
    return dict(data) if isinstance(data, dict) else {}


def _forms_in(column: Any) -> list[str]:
    """Of its first sample."""
    if isinstance(column, Tensor) or is_array(column):
        return geometry.with_pixels(forms.of_column(column), column.ndim - 1)
    if isinstance(column, Convert):
        return _forms_in(column.column)
    if is_store(column):
        packed = column.__packed__()
        return forms_below(packed.recipe.tree, packed)
    if isinstance(column, list) and column:
        return geometry.forms_in(column[0])
    if isinstance(column, Dataset) and is_map_style(column) and len(column):  # type: ignore[arg-type]
        with generators_kept():
            return geometry.forms_in(column[0])
    return [form for each in _columns_of(column).values() for form in _forms_in(each)]


def _lengths(name: str, data: Any) -> list[int]:
    if columns := _columns_of(data):
        return [n for key, each in columns.items() for n in _lengths(f"{name}[{key!r}]", each)]
    if is_store(data):
        require_no_random_store(name, [data], "Pass it without that transform.")
    elif not (isinstance(data, Tensor | range) or is_array(data) or is_stock(data, list)):
        raise TypeError(
            f"transform must get each image together with its mask, boxes or keypoints, but {name} "
            f"is a {type(data).__name__}. Pass tensors or lists, or join datasets by "
            "torch.utils.data.StackDataset."
        )
    return [len(data)]


def _sample(data: Any, row: int) -> Any:
    if not (columns := _columns_of(data)):
        return restored(data[row], forms.of_column(data)) if is_tv_tensor(data) else data[row]
    items = {key: _sample(column, row) for key, column in columns.items()}
    if isinstance(data, Mapping):
        return with_items(data, items)
    return sequence_like(data, list(items.values()))
