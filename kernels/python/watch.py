"""Looks for edits in containers, tensors and memory. cpu/checks.py describes the tables."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_PIECE_BYTES = 2**20


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def _object(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def digests(addresses: int, sizes: int, count: int, out: int) -> None:
    """Unlike the extension's, they are valid only within this process."""
    _words(out, count)[:] = list(map(_digest, _words(addresses, count), _words(sizes, count)))


def _digest(address: int, size: int) -> int:
    state = 0
    for done in range(0, size, _PIECE_BYTES):
        state = hash((state, ctypes.string_at(address + done, min(_PIECE_BYTES, size - done))))
    return state


def _contents(address: int, _: int) -> object:
    if isinstance(container := _object(address), dict):
        return *map(id, dict.keys(container)), *map(id, dict.values(container))
    return (*map(id, list.__iter__(container)),)


def _attribute(address: int, name: int) -> object:
    try:
        value = object.__getattribute__(owner := _object(address), _object(name))
    except AttributeError:
        return None
    return id(type(owner)), str(value) if type(value) is int else id(value)


def _tensor(address: int, _: int) -> object:
    tensor: Tensor = _object(address)
    held = tensor.untyped_storage().nbytes()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, held


def _buffer(address: int, _: int) -> object:
    array = _object(address)
    return array.ctypes.data, array.shape, array.strides, array.dtype.str


_ASPECTS = _contents, _attribute, _tensor, _buffer, _digest


def _chosen(rows: int, count: int, size: int) -> Sequence[int]:
    return list(map(range(size).__getitem__, _words(rows, count))) if rows else range(count)


def _settle(words: Any, at: int, state: object, record: bool) -> bool:
    if record:
        words[at] = hash(state)
    return bool(words[at] == hash(state))


def same_checks(table: int, offsets: int, rows: int, count: int, size: int, record: bool) -> bool:
    bounds = _words(offsets, size + 1)
    words = _words(table, 6 * bounds[size])
    return all(
        _settle(words, at + 3, _ASPECTS[words[at]](words[at + 1], words[at + 2]), record)
        for row in _chosen(rows, count, size)
        for at in range(6 * bounds[row], 6 * bounds[row + 1], 6)
    )


def bound_checks(table: bytes) -> Callable[[], bool]:
    rows = list(struct.iter_unpack("6q", table))
    return lambda: all(hash(_ASPECTS[row[0]](*row[1:3])) == row[3] for row in rows)


def same_rows(fields: int, rows: int, count: int, size: int, record: bool) -> bool:
    address, step, width, pieces, stride, offsets, values = _words(fields, 7)
    bounds, then = _words(offsets, size + 1) if offsets else range(size + 1), _words(values, size)

    def state(row: int) -> object:
        start, steps = address + bounds[row] * step, bounds[row + 1] - bounds[row]
        nbytes = steps and (steps - 1) * step + width
        return (*(_digest(start + piece * stride, nbytes) for piece in range(pieces)),)

    return all(_settle(then, row, state(row), record) for row in _chosen(rows, count, size))


def same_items(items: list[object], ids: int, rows: int, count: int, size: int) -> bool:
    then, length = _words(ids, size), list.__len__(items)
    return all(
        row < length and id(list.__getitem__(items, row)) == then[row]
        for row in _chosen(rows, count, size)
    )


def set_tensor_layout(*places: int) -> None:
    """Python asks the tensor instead."""
