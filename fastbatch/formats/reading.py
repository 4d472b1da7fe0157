"""A file -> a table and its recipe. All that the kernels rely on is checked here."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES
from ..kernels.table import DENSE, Column, Compact, Conversion, DenseRow, Kind, Padding, Table
from ..schema import nodes
from ..schema.columns import MAX_MULTIPLE, check_conversion, check_padding, pair_dtype
from ..schema.compacting import forms_of
from ..schema.nodes import Node, Objects, Role, referred, walk
from ..schema.overflow import Limit
from ..schema.recipe import Packed, Recipe
from . import lists, values
from .contents import Contents
from .header import Header, Path, naming

# Where no bytes bound a sample's rows, this does, so that no batch's total can wrap round.
_MAX_ROWS = 2**31
_MAX_LANES = 2**20  # of one shift, which no bytes bound either
_KINDS = {kind.name.lower(): kind for kind in Kind if kind != Kind.MASK}
_SHIFTED = ("uint8", "int8", "int16", "int32", "int64")


def packed_in(file: Contents) -> Packed:
    """Return what a file holds, on the host. Its data are there once `file.read` has returned."""
    file.map_if_large()
    with naming(file.path), torch.inference_mode(False), cpu.HOST:
        return _Reader(file).packed()


def length_of(path: Path) -> int:
    """The number of samples in a file, by its header alone."""
    file = Contents(path)
    with naming(file.path):
        return _count("the length", file.header["length"], 0, MAX_SAMPLES)


def first_batch_bytes(table: Table) -> int:
    """Of a batch of sample 0 alone. Padding and zeros can make it far larger than the file."""
    row = 0 if table.selection is None else int(table.selection[0])
    counts = (table.offsets[row + 1] - table.offsets[row]).tolist()
    extents = [*counts, *counts, 0, 1]  # the last two are those of `FIXED` and `DENSE`
    return sum(
        math.prod(size + extents[extent] for size, extent in table.shape(column))
        * (column.multiple * column.dtype.itemsize)
        for column in table.columns
    )


class _Reader:
    def __init__(self, file: Contents) -> None:
        self._file, self._header = file, (header := file.header)
        self._buffers: dict[str, Tensor] = {}
        self._offsets = self._integers(header["offsets"], None)
        _require(self._offsets.dim() == 2 and len(self._offsets) > 0, "the offsets' shape is wrong")
        self._size, self._levels = self._offsets.shape[0] - 1, self._offsets.shape[1]
        self._totals: dict[int, int] = {}

    def packed(self) -> Packed:
        header, selection = self._header, None
        if header["selection"] is not None:
            selection = self._integers(header["selection"], (header["length"],))
            inside = (selection >= 0) & (selection < self._size)
            _require(bool(inside.all()), "the selection points outside the samples")
        table = Table(
            tuple([*map(self._column, header["columns"])]), self._offsets, cpu.HOST, selection
        )
        _require(table.size == header["length"], "the offsets are not of the stated length")
        return Packed(table, self._recipe(table))

    def _integers(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        tensor = self._file.checked(name)
        fits = tensor.dtype == torch.int64 and shape in (None, tensor.shape)
        _require(fits, f"{name} has the wrong dtype or shape")
        return tensor

    def _level(self, level: object, lowest: int = 0) -> int:
        return _count("a level", level, lowest, self._levels - 1)

    def _total(self, level: int) -> int:
        """Check the offsets of a level that has rows. One that only shifts may hold anything."""
        if level not in self._totals:
            self._totals[level] = _total(self._offsets[:, level], f"level {level}")
        return self._totals[level]

    def _column(self, entry: Header) -> Column:
        name, level, kind = str(entry["name"]), entry["level"], _KINDS[entry["kind"]]
        if self._level(level, DENSE if kind == Kind.COPY else 0) == DENSE:
            column = Column(name, self._data(entry, _count("a stride", entry["stride"])))
            _require(len(column.data) == self._size, f"{name} has not one row a sample")
            return self._converted(column, entry)
        total, narrow = self._total(level), kind == Kind.PTR and entry.get("dtype") == "int32"
        column = Column(
            name, torch.empty(0, dtype=torch.int32 if narrow else torch.int64), level, kind=kind
        )
        if column.has_data:
            data, shifts = self._data(entry, None), tuple([*map(self._level, entry["shifts"])])
            dim = _count("a dimension", entry["dim"], 0, (data.dim() - 1) * (kind == Kind.COPY))
            column = self._converted(Column(name, data, level, dim, shifts, kind), entry)
            _require(data.shape[dim] == total, f"the offsets of {name} point outside its data")
            lanes = len(shifts) in (1, column.outer * column.width) and column.dtype in cpu.NUMBERS
            _require(
                not shifts or (lanes and kind == Kind.COPY), f"the shifts of {name} do not fit"
            )
        if kind == Kind.STACK and "padding" in entry:
            value, left, multiple = values.decode(entry["padding"])
            _require(type(value) in (bool, int, float), f"the pad value of {name} is no number")
            padding = Padding(value, bool(left), _count("a multiple", multiple, 1, MAX_MULTIPLE))
            check_padding(column := column._replace(padding=padding))
        if kind == Kind.SCATTER:
            dtype, *shape = entry["row"]
            _count("a row's dimensions", len(shape), 0, 64)
            row = DenseRow(values.DTYPES[dtype], tuple([_count("a size", size) for size in shape]))
            _count("a width", math.prod(max(size, 1) for size in shape), 0, 2**31 - 1)
            words = pair_dtype(row.dtype), torch.int64
            pairs = column.data.dtype in words and column.data.shape[1:] == (2,)
            fits = pairs and column.convert is None and row.dtype.itemsize <= 8
            _require(fits, f"{name} is no sparse matrix")
            column = column._replace(row=row)
        if "side" in entry:
            column = self._square(column, self._level(entry["side"]))
        if entry.get("closed"):
            fits = len(column.shifts) == column.data.dim() == 1
            _require(fits and not column.dtype.is_floating_point, f"{name} cannot be closed")
            column = column._replace(closed=True)
        if total > _MAX_ROWS and not column.data.numel():
            longest = int(self._offsets[:, level].diff().max())
            _count(f"a sample's rows in {name}", longest, 0, _MAX_ROWS)
        return column

    def _square(self, column: Column, side: int) -> Column:
        self._total(side)
        sides, rows = (self._offsets[:, level].diff() for level in (side, column.level))
        plain = column.convert is None and column.padding == Padding()
        fits = column.kind == Kind.STACK and torch.equal(rows, sides * sides)
        small = not bool((sides > _MAX_ROWS).any())
        _require(
            plain and small and (fits or column.row is not None), f"{column.name} is not square"
        )
        return column._replace(side=side)

    def _converted(self, column: Column, entry: Header) -> Column:
        if "compact" in entry:
            dtype, one_hot = entry["compact"]
            column = column._replace(
                compact=Compact(values.DTYPES[dtype], _count("a width", one_hot))
            )
            known = (column.data.dtype, column.compact) in forms_of(column)
            fits = not one_hot or column.data.shape[1:] == (1,)
            _require(known and fits and "convert" not in entry, f"{column.name} cannot be widened")
        if "convert" not in entry:
            return column
        dtype, moments = values.DTYPES[entry["convert"]], None
        check_conversion(column.name, column.data.dtype, dtype)
        _require(not column.shifts and not column.dim, f"{column.name} cannot be converted")
        if entry["moments"] is not None:
            moments = self._file.checked(entry["moments"])
            wanted = torch.promote_types(dtype, torch.float32), (2, column.width)
            fits = dtype.is_floating_point and (moments.dtype, moments.shape) == wanted
            _require(fits, f"the moments of {column.name} do not fit it")
        return column._replace(convert=Conversion(dtype, moments))

    def _data(self, entry: Header, stride: int | None) -> Tensor:
        """A view of a buffer. Its rows are contiguous, and by default follow one another."""
        dtype, offset = values.DTYPES[entry["dtype"]], _count("an offset", entry["offset"])
        _count("a tensor's dimensions", len(entry["shape"]), 1, 64)
        rows, *row = shape = [_count("a size", size) for size in entry["shape"]]
        _count("a tensor's size", math.prod(max(size, 1) for size in shape[stride is not None :]))
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        if (name := entry["buffer"]) not in self._buffers:  # safetensors aligns to 8 bytes at most
            self._buffers[name] = self._file.unread(name, dtype.itemsize).view(-1)
        width, buffer = math.prod(row), self._buffers[name]
        stride = width if stride is None else stride
        end = (offset + (rows - 1) * stride + width) * dtype.itemsize
        _require(end <= buffer.nbytes, f"{entry['name']} points outside its data")
        _require(not buffer.data_ptr() % dtype.itemsize, f"{name} has two dtypes")
        flat = buffer.view(torch.uint8).view(dtype)[offset:]
        return flat.as_strided((rows, width), (stride if rows > 1 else width, 1)).view(shape)

    def _recipe(self, table: Table) -> Recipe:
        header, tree = self._header, nodes.from_json(self._header["tree"])
        each, notes = set(referred(tree, Role.VALUES, Role.NOTES)), set(referred(tree, Role.NOTES))
        objects = [
            self._list(entry, i in notes) if i in each else values.decode(entry.get("value"))
            for i, entry in enumerate(header["objects"])
        ]
        widest = max([1, *(column.outer * column.width for column in table.columns)])
        for node in walk(tree):
            self._check(node, table, objects, min(widest, _MAX_LANES))
        limits = list(map(self._limit, header["limits"]))
        per_sample = bool(each or nodes.graphs_in(tree))
        return Recipe(
            tree, objects, list(map(str, header["object_names"])), per_sample, False, limits
        )

    def _check(self, node: Node, table: Table, objects: Objects, widest: int) -> None:
        _require(not isinstance(node, nodes.TransformNode), "its recipe has a transform")
        _require(not isinstance(node, nodes.StoreNode), "its recipe has another store")
        for _, role, value in nodes.fields_of(node):
            if role is Role.COLUMN:
                _count("a column", value, 0, len(table.columns) - 1)
            elif role is Role.LEVEL:
                self._level(value, DENSE)
            elif role is Role.LEVELS:
                for level in value:
                    self._level(DENSE if level is None else level, DENSE)
            elif role in (Role.CONSTANT, Role.VALUES, Role.NOTES) and value is not None:
                _count("an object", value, 0, len(objects) - 1)
        _require(type(getattr(node, "form", "")) is str, "a form is no text")
        _require(set(map(type, getattr(node, "labels", ()))) <= {str}, "a label is no text")
        if isinstance(node, nodes.DictNode):
            _require(type(objects[node.keys]) is list, "a dict's keys are no list")
            _require(len(objects[node.keys]) == len(node.items), "a dict lacks keys")
        if isinstance(node, nodes.ShiftsNode):
            _count("a shift's dimensions", len(node.shape), 0, 64)
            lanes = math.prod(_count("a size", size) for size in node.shape)
            _require(len(node.levels) in (0, lanes) and lanes <= widest, "a shift's shape is wrong")
            _require(node.dtype in values.DTYPES, "a shift's dtype is unknown")

    def _list(self, entry: Header, checked: bool) -> lists.Encoded:
        data = (self._file.checked if checked else self._file.unread)(entry["data"])
        offsets = self._integers(entry["offsets"], (self._size + 1,))
        inside = _total(offsets, entry["data"]) == data.nbytes
        _require(inside, f"the offsets of {entry['data']} point outside its data")
        _require(entry["encoding"] in ("utf-8", "json"), "an encoding is unknown")
        check = self._file.check if self._file.is_mapped and not checked else None
        return lists.Encoded(entry["encoding"], data, offsets, self._file.path, check)

    def _limit(self, entry: Header) -> Limit:
        _require(entry["dtype"] in _SHIFTED, "a limit's dtype is wrong")
        lows, highs = (self._integers(entry[end], (self._size,)) for end in ("lows", "highs"))
        level, safe = self._level(entry["level"]), _count("a batch size", entry["safe"], 0, 2**63)
        return Limit(str(entry["name"]), values.DTYPES[entry["dtype"]], level, lows, highs, safe)


def _total(offsets: Tensor, name: str) -> int:
    rising = int(offsets[0]) == 0 and not bool((offsets[1:] < offsets[:-1]).any())
    _require(rising, f"the offsets of {name} do not rise from 0")
    return int(offsets[-1])


def _count(name: str, value: Any, low: int = 0, high: int = MAX_SAMPLES) -> int:
    _require(
        type(value) is int and low <= value <= high, f"{name} is {value!r}, not {low} to {high}"
    )
    return value


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ValueError(f"it is corrupt: {fault}")
