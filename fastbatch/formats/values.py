"""Python values as JSON, with their types. What JSON lacks is `{tag: payload}`."""

from __future__ import annotations

import base64
import collections
import ctypes
import math
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ..base import memory
from ..kernels.cpu import HOST
from ..kernels.table import dtype_name
from ..kernels.torch_internals import sparse_parts
from ..schema.containers import TensorDictPattern
from ..schema.objects import copy_mapping
from . import classes

DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


def raw(address: int, size: int) -> memoryview:
    """Host memory as bytes, with no NumPy. The caller keeps it alive."""
    return memoryview((ctypes.c_char * size).from_address(address) if size else b"").cast("B")


def encode(value: Any) -> Any:
    """Return what `json.dumps` takes, or raise a `TypeError` that says what cannot be saved."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return list(map(encode, value))
    if kind in _COLLECTIONS.values():
        return {kind.__name__: list(map(encode, value))}
    if kind is dict:
        return {"dict": _pairs(value)}
    if kind in (bytes, bytearray):
        return {kind.__name__: _text(value)}
    if kind is complex:
        return {"complex": encode([value.real, value.imag])}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is collections.deque and not value:
        return {"deque": value.maxlen}
    if kind is Tensor:
        return _tensor(value)
    if kind is TensorDictPattern and value.cls is None:
        return {"TensorDict": [list(value.dims), value.has_device]}
    if isinstance(value, type):
        return {"class": classes.name_of(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"namedtuple": [classes.name_of(kind), list(map(encode, value))]}
    if isinstance(value, MutableMapping):
        return _mapping(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and (kind is numpy.ndarray or isinstance(value, numpy.generic)):
        array = numpy.asarray(value)
        if array.dtype.kind in "biufcSUmM":
            tag = "array" if kind is numpy.ndarray else "scalar"
            return {tag: [array.dtype.str, list(array.shape), _text(array.tobytes())]}
    raise TypeError(f"a {kind.__qualname__}")


def decode(value: object) -> Any:
    if type(value) is list:
        return list(map(decode, value))
    if type(value) is not dict:
        return value
    ((tag, payload),) = value.items()
    return _COLLECTIONS[tag](_items(payload)) if tag in _COLLECTIONS else _DECODERS[tag](payload)


def _items(payload: object) -> list[Any]:
    """Only a list is iterated over: a range or an empty tensor may be of any length."""
    if type(payload) is not list:
        raise ValueError("a value is corrupt: its items are no list")
    return list(map(decode, payload))


def _pairs(mapping: Any) -> list[object]:
    return [[encode(key), encode(value)] for key, value in mapping.items()]


def _text(data: bytes | bytearray | memoryview) -> str:
    return base64.b64encode(data).decode()


def _tensor(tensor: Tensor) -> dict[str, object]:
    layout, shape = tensor.layout, list(tensor.shape)
    if layout == torch.sparse_coo:
        return {"coo": encode([*sparse_parts(tensor), shape, tensor.is_coalesced()])}
    if layout != torch.strided:
        return {"compressed": encode([str(layout), *sparse_parts(tensor), shape])}
    data = memory.copy_to(tensor.detach(), None, HOST)
    return {"tensor": [dtype_name(data.dtype), shape, _text(raw(data.data_ptr(), data.nbytes))]}


def _mapping(mapping: MutableMapping[object, object]) -> dict[str, object]:
    kind = type(mapping)
    if kind is collections.defaultdict:
        factory = mapping.default_factory  # type: ignore[attr-defined]
        if factory is None or factory in _FACTORIES.values():
            return {"defaultdict": [factory and factory.__name__, _pairs(mapping)]}
    else:
        emptied = copy_mapping(mapping)
        emptied.clear()
        try:
            if getattr(kind(), "__dict__", None) == getattr(emptied, "__dict__", None):
                return {"mapping": [classes.name_of(kind), _pairs(mapping)]}
        except TypeError:
            pass
    raise TypeError(f"a {kind.__qualname__} that has more to it than its items")


def _as_tensor(dtype: str, shape: list[int], text: str) -> Tensor:
    data, kind = base64.b64decode(text), DTYPES[dtype]
    if (
        len(shape) > 64
        or set(map(type, shape)) - {int}
        or math.prod(shape) * kind.itemsize != len(data)
    ):
        raise ValueError(f"{len(data)} bytes are no {dtype}{shape}")
    tensor = torch.empty(shape, dtype=kind, device=HOST)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _as_array(dtype: str, shape: list[int], text: str) -> Any:
    import numpy  # noqa: PLC0415

    # frombuffer refuses dtypes that hold objects.
    return numpy.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()


def _require_parts(*parts: object) -> None:
    """Of a sparse tensor, the shape last. torch would make a tensor of any range."""
    if [*map(type, parts)] != [*[Tensor] * (len(parts) - 1), list]:
        raise ValueError("a sparse tensor is corrupt: its parts are no tensors")


def _as_coo(indices: Tensor, values: Tensor, shape: list[int], coalesced: bool) -> Tensor:
    _require_parts(indices, values, shape)
    options = {"is_coalesced": coalesced, "check_invariants": True}
    return torch.sparse_coo_tensor(indices, values, shape, device=HOST, **options)  # type: ignore[arg-type]


def _as_compressed(layout: str, *parts: Any) -> Tensor:
    _require_parts(*parts)
    return torch.sparse_compressed_tensor(
        *parts, layout=_LAYOUTS[layout], device=HOST, check_invariants=True
    )


def _filled(mapping: Any, pairs: list[Any]) -> object:
    mapping.update(dict(map(_items, pairs)))
    return mapping


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda p: complex(*_items(p)),
    "range": lambda p: range(*p),
    "deque": lambda p: collections.deque(maxlen=p),
    "bytes": base64.b64decode,
    "bytearray": lambda p: bytearray(base64.b64decode(p)),
    "dict": lambda p: _filled({}, p),
    "defaultdict": lambda p: _filled(collections.defaultdict(p[0] and _FACTORIES[p[0]]), p[1]),
    "mapping": lambda p: _filled(classes.find("mapping", *p[0][1:])(), p[1]),
    "namedtuple": lambda p: classes.find("namedtuple", *p[0][1:])(*_items(p[1])),
    "class": lambda p: classes.find(*p),
    "TensorDict": lambda p: TensorDictPattern(tuple(map(int, p[0])), bool(p[1])),
    "tensor": lambda p: _as_tensor(*p),
    "coo": lambda p: _as_coo(*_items(p)),
    "compressed": lambda p: _as_compressed(*_items(p)),
    "array": lambda p: _as_array(*p),
    "scalar": lambda p: _as_array(*p)[()],
}
