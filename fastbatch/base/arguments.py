"""Checks of what callers pass: integers, devices and indices."""

from __future__ import annotations

import array
import inspect
import operator
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeGuard

import torch
from torch import Tensor

from ..kernels import cuda
from ..kernels.cpu import HOST
from .addresses import is_backed

if TYPE_CHECKING:
    import numpy as np

Device: TypeAlias = "str | int | torch.device"
Array: TypeAlias = "np.ndarray[Any, Any]"
Indices: TypeAlias = "Tensor | Sequence[int] | Sequence[Sequence[int]] | Array"

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)
_UNSIGNED = (torch.uint64, torch.uint32, torch.uint16, torch.uint8)
_LIBRARIES = f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"


def warn(message: str) -> None:
    """Warn at the line of the caller's code that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class BaseDataset:
    """Of our classes that stand for all samples at once, and so cannot be a value inside one."""

    def refuse_in(self, sample: str) -> NoReturn:
        raise TypeError(
            f"{sample} is a {type(self).__name__}, which stands for all samples of a dataset and "
            "cannot be inside one. Give each sample its plain tensor, which is stored compactly, "
            "and convert the batch in batch_transform. Or pass it beside the samples, as in "
            "Loader((graphs, column))."
        )


class Requested:
    """What `__getitems__` gives where there are no samples to read: which ones were asked for."""

    def __init__(self, data: object, indices: list[int]) -> None:
        self.data, self.indices = data, indices

    def __getitem__(self, index: int) -> NoReturn:
        raise TypeError(
            f"A DataLoader cannot read samples from a {type(self.data).__name__}. Use "
            "fastbatch.Loader, or fastbatch.pack(data).dataloader(...)."
        )


def integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int from `low` to `high`, both included."""
    if type(value) is int and low <= value <= high:
        return value
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}.")
    return number


def as_device(device: Device) -> torch.device:
    """Resolve "auto", and name the index, so that equal devices compare equal."""
    if device in ("cpu", HOST):
        return HOST
    if device == "auto":
        return cuda.current_device() if cuda.available() else HOST
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cpu":
        return HOST
    if resolved.type == "cuda" and not cuda.available():
        raise RuntimeError(
            f"device={device!r} needs CUDA, which is not available. "
            'Pass device="auto" to use a GPU only where there is one.'
        )
    return torch.empty(0, device=resolved).device


def is_array(value: object) -> TypeGuard[Array]:
    """Whether `value` is a NumPy array, without importing NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_pandas(value: object) -> bool:
    """Whether `value` is a `Series` or a `DataFrame`, whose `[i]` is no position."""
    return hasattr(type(value), "iloc") and hasattr(type(value), "to_numpy")


def unlabelled(value: Any) -> Any:
    """Return what NumPy can read, such as a pandas `Series`, as an array in its own order."""
    convertible = hasattr(type(value), "__array__") and not isinstance(value, Tensor)
    return value.__array__() if convertible and not is_array(value) else value


def as_indices(indices: Indices) -> Tensor:
    """Return contiguous int64 indices of the same shape: on the host, unless they are a tensor."""
    if isinstance(indices, Tensor):
        if indices.layout == torch.strided and not is_backed(indices):
            raise ValueError("The storage of the indices was freed or shrunk.")
        tensor = indices
    elif isinstance(indices, range):
        tensor = _from_list(list(indices))
    elif hasattr(type(indices), "__array__") and hasattr(type(indices), "__len__"):
        tensor = _from_array(unlabelled(indices))
    elif isinstance(indices, Sequence) and not isinstance(indices, str | bytes):
        tensor = _from_list(indices)
    else:
        raise TypeError(
            "Indices must be a list, a range, a NumPy array or an integer tensor, not "
            f"{type(indices).__name__}. For one sample, pass [index]."
        )
    if tensor.dtype not in _INTEGERS and tensor.dtype not in _UNSIGNED:
        raise _not_integers(tensor.dtype)
    if tensor.dim() == 0:
        raise ValueError("Indices need at least one dimension. For one sample, pass [index].")
    wide = tensor.to(torch.int64).contiguous()
    if tensor.dtype == torch.uint64:  # the upper half would pass for negative indices
        wide = torch.where(wide < 0, torch.iinfo(torch.int64).max, wide)
    return wide.clone() if wide.data_ptr() % 8 else wide  # as torch.frombuffer can make


def lie_on_device(indices: Indices, device: torch.device) -> bool:
    """Whether the kernels on `device` read these indices themselves, and the host does not."""
    # Under a simulator the device is the CPU, and any tensor counts as being on it.
    return isinstance(indices, Tensor) and (not indices.is_cpu or device.type == "cpu")


def _from_array(indices: Array) -> Tensor:
    if indices.dtype.kind not in "iu":
        raise _not_integers(indices.dtype)
    return torch.from_numpy(indices.astype(indices.dtype.kind + "8", order="C"))


def _from_list(indices: Sequence[Any]) -> Tensor:
    if not indices:
        return torch.empty(0, dtype=torch.int64, device=HOST)
    if set(map(type, indices)) != {int}:
        if _is_nested(indices[0]):
            return _from_rows(indices)
        indices = [_from_item(item) for item in indices]
    try:
        return torch.frombuffer(array.array("q", indices), dtype=torch.int64)
    except OverflowError:
        raise IndexError(f"Index {max(indices, key=abs)} is out of range of any dataset.") from None


def _is_nested(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _from_rows(rows: Sequence[Any]) -> Tensor:
    try:
        tensors = [as_indices(row).cpu() for row in rows]
    except RecursionError:
        raise ValueError("The indices are a list that contains itself.") from None
    if any(row.shape != tensors[0].shape for row in tensors):
        raise ValueError("Nested indices must have rows of one length.")
    return torch.stack(tensors)


def _from_item(item: Any) -> int:
    value = item.item() if getattr(item, "ndim", None) == 0 else item
    if isinstance(value, bool) or not isinstance(value, int):
        raise _not_integers(type(value).__name__)
    return value


def _not_integers(kind: object) -> TypeError:
    return TypeError(
        f"Indices must be integers, not {kind}. For a mask, pass mask.nonzero().flatten()."
    )


def running_sum(counts: Tensor | Sequence[int]) -> Tensor:
    """Return the offsets `[N + 1]` of `[N]` counts."""
    counts = as_indices(counts)
    offsets = counts.new_zeros(len(counts) + 1)
    torch.cumsum(counts, 0, out=offsets[1:])
    return offsets


def is_stock(data: object, base: type) -> bool:
    """Whether `data` is a `base` that reads its samples as `base` does."""
    methods = "__getitem__", "__getitems__", "__len__"
    return isinstance(data, base) and all(
        getattr(type(data), method, None) is getattr(base, method, None) for method in methods
    )
