"""A packed dataset -> a file, all or nothing."""

from __future__ import annotations

import json
import os
import pathlib
import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import addresses, memory
from ..base.gaps import without_gaps
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Column, Kind, Padding, dtype_name
from ..kernels.words import WORDS
from ..schema.columns import encode
from ..schema.nodes import Role, referred, to_json
from ..schema.overflow import Limit
from ..schema.recipe import Packed, Recipe
from . import folders, lists, staging, values
from .contents import DTYPES
from .header import FORMAT, KEY, Header, Path, require_limits, signed


def safetensors() -> ModuleType:
    try:
        import safetensors  # noqa: PLC0415
    except ImportError as error:
        raise ImportError(
            'Saved stores need safetensors: pip install "safetensors>=0.8".'
        ) from error
    if not hasattr(safetensors, "TensorSpec"):
        raise ImportError(f"Saved stores need safetensors 0.8, not {safetensors.__version__}.")
    return safetensors


class _Buffer(NamedTuple):
    address: int
    nbytes: int
    dtype: torch.dtype
    shape: Sequence[int]
    owner: object  # keeps the memory alive


class Layout:
    """All that a file will hold. Contiguous tensors on the host are not copied."""

    def __init__(self, packed: Packed) -> None:
        table, recipe = packed
        self._buffers: dict[str, _Buffer] = {}
        self._header: Header = {
            "format": FORMAT,
            "length": table.size,
            "offsets": self._add("offsets", table.offsets),
            "selection": None
            if table.selection is None
            else self._add("selection", table.selection),
            "columns": self._columns(without_gaps(table, HOST)),
            "tree": to_json(recipe.tree),
            "objects": self._objects(recipe),
            "object_names": recipe.object_names,
            "limits": [self._limit(i, limit) for i, limit in enumerate(recipe.limits)],
        }

    @property
    def nbytes(self) -> int:
        """The file's size, or a few bytes a tensor more."""
        data = sum(buffer.nbytes for buffer in self._buffers.values())
        return 8 + len(self._text()) + 16 + data  # its length; padding, and the checksum's digits

    def _text(self) -> str:
        """The whole header, with each number as long as it may be."""
        data = sum(buffer.nbytes for buffer in self._buffers.values())
        entries = {
            name: {"dtype": "BF16", "shape": buffer.shape, "data_offsets": [data, data]}
            for name, buffer in self._buffers.items()
        }
        text = signed({**self._header, "checksums": dict.fromkeys(entries, 2**32)})
        return json.dumps({"__metadata__": {KEY: text}, **entries}, separators=(",", ":"))

    def write(self, path: Path) -> None:
        """Replace `path` in one step, once the new file is whole and on the disk."""
        library, target = safetensors(), pathlib.Path(os.path.realpath(folders.resolved(path)))
        try:
            require_limits(len(text := self._text()) + 16, text)
        except ValueError as error:
            raise ValueError(
                f"Cannot save {os.fspath(path)}: {error}. Join columns into wider tensors, or save "
                "some of them in another file."
            ) from None
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise FileExistsError(
                f"{os.fspath(path)} is not a regular file, so save will not replace it. Choose "
                "another path."
            )
        checksums = {
            n: zlib.crc32(values.raw(b.address, b.nbytes)) for n, b in self._buffers.items()
        }
        specs = {
            name: library.TensorSpec(
                dtype=dtype_name(b.dtype),
                shape=b.shape,
                data_ptr=b.address,
                data_len=b.nbytes,
            )
            for name, b in self._buffers.items()
        }
        metadata = {KEY: signed({**self._header, "checksums": checksums})}
        try:
            with staging.staged(target.parent) as (stage, interrupt):
                draft, model = stage / "draft", stage / "model"
                library.serialize_file(specs, draft, metadata)
                model.touch()  # has a new file's usual permissions, unlike the draft
                interrupt()
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                staging.inherit([draft], [target if target.is_file() else model])
                interrupt()
                os.replace(draft, target)
                folders.sync(target.parent)
        except library.SafetensorError as error:
            raise OSError(f"Cannot save {os.fspath(path)}: {error}") from error
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error

    def _add(self, name: str, tensor: Tensor) -> str:
        data = tensor if tensor.is_contiguous() else memory.copy_to(tensor, None, HOST)
        return self._add_bytes(name, data.data_ptr(), data.nbytes, data, data.shape)

    def _add_bytes(
        self, name: str, address: int, nbytes: int, like: Tensor, shape: Sequence[int] | None
    ) -> str:
        native = like.dtype in DTYPES.values()
        dtype = like.dtype if native else WORDS[min(like.element_size(), 8)]
        if shape is None or dtype != like.dtype:
            shape = [nbytes // dtype.itemsize]
        self._buffers[name] = _Buffer(address, nbytes, dtype, list(shape), like)
        return name

    def _columns(self, columns: Sequence[Column]) -> list[Header]:
        self._alive = columns  # a span's memory may belong to several of them
        places: dict[addresses.View, tuple[str, int, int]] = {}
        for i, span in enumerate(addresses.shared_spans(c.data for c in columns)):
            name = self._add_bytes(f"shared.{i}", span.low, span.nbytes, span.tensors[0], None)
            places |= {
                addresses.view_of(t): (name, span.offset(t), t.stride(0)) for t in span.tensors
            }
        entries = []
        for i, column in enumerate(columns):
            encoded = encode(column)
            entry: Header = {
                "name": encoded["name"],
                "kind": Kind(encoded["kind"]).name.lower(),
                "level": encoded["level"],
            }
            if encoded["convert"] is not None:
                dtype, moments = encoded["convert"]
                entry["convert"] = dtype_name(dtype)
                entry["moments"] = None if moments is None else self._add(f"moments.{i}", moments)
            if column.padding != Padding():
                entry["padding"] = values.encode(list(column.padding))
            if column.row is not None:
                entry["row"] = [dtype_name(column.row.dtype), *column.row.shape]
            if column.side is not None:
                entry["side"] = column.side
            if column.compact is not None:
                entry["compact"] = [dtype_name(column.compact.dtype), column.compact.one_hot]
            if column.closed:
                entry["closed"] = True
            if column.dtype == torch.int32 and column.kind == Kind.PTR:
                entry["dtype"] = "int32"
            if column.has_data:
                data, view = column.data, addresses.view_of(column.data)
                if view not in places:
                    places[view] = self._add(f"column.{i}", data), 0, data.shape[1:].numel()
                buffer, offset, stride = places[view]
                entry |= {
                    "buffer": buffer,
                    "dtype": dtype_name(encoded["dtype"]),
                    "shape": list(data.shape),
                }
                if column.level == DENSE:
                    entry |= {"offset": offset, "stride": stride}
                else:
                    entry |= {"offset": offset, "dim": encoded["dim"], "shifts": encoded["shifts"]}
            entries.append(entry)
        return entries

    def _objects(self, recipe: Recipe) -> list[Header]:
        names = dict(
            zip(sorted(set(referred(recipe.tree, Role.VALUES))), recipe.object_names, strict=False)
        )
        each = set(referred(recipe.tree, Role.VALUES, Role.NOTES))
        constants = set(referred(recipe.tree, Role.CONSTANT))
        entries: list[Header] = []
        for i, value in enumerate(recipe.objects):
            if i in each:
                encoding, data, offsets = lists.encode(value, names.get(i, "A key"))
                data_name, ends = (
                    self._add(f"list.{i}", data),
                    self._add(f"list.{i}.offsets", offsets),
                )
                entries.append({"encoding": encoding, "data": data_name, "offsets": ends})
                continue
            try:
                entries.append({"value": values.encode(value if i in constants else None)})
            except TypeError as error:
                raise TypeError(
                    f"A key or a container of this store is {error}, which a file with no pickle "
                    "cannot hold. Use plain dicts, with strings, numbers or tuples as keys."
                ) from None
        return entries

    def _limit(self, i: int, limit: Limit) -> Header:
        ends = {
            end: self._add(f"limit.{i}.{end}", getattr(limit, end).cpu())
            for end in ("lows", "highs")
        }
        return {**limit._asdict(), **ends, "dtype": dtype_name(limit.dtype)}
