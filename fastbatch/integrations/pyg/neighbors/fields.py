"""The fields of a graph's nodes and edges, in stores from which the collate kernel gathers them."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Container, Hashable, Iterable, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select

from ....base import addresses
from ....base.arguments import is_array
from ....kernels import cuda
from ....kernels.cpu import HOST
from ....kernels.neighbors import Sampled
from ....kernels.torch_internals import version_of
from ....kernels.words import as_words, select
from ....schema.graph_support import Fields
from ....sources.tensors import from_array
from ....sources.watching.memory import Layout
from ....stages.stage import Staged
from ....stages.transforms.samples import leaves
from ....store.changes import Changes
from ....store.store import engine_of
from ....store.watched import Watched
from ...graphs.pyg_internals import fields_by_type
from .guard import Guard
from .structure import Placement, Structure, name_of


class _Unchecked(NamedTuple):
    """The stage that lets a device's indices stand for padding."""

    def apply(self, staged: Staged) -> Staged:
        table = staged.packed.table._replace(checked=False)
        return staged._replace(packed=staged.packed._replace(table=table))


class _Packed:
    """The loaders of one graph share it, so that a GPU holds the features once."""

    def __init__(self, watched: Watched) -> None:
        self.watched = watched


_shared: weakref.WeakValueDictionary[Hashable, _Packed] = weakref.WeakValueDictionary()


class Rows:
    """The fields that have a row for each node of one type, or for each edge."""

    def __init__(self, placement: Placement, padded: bool) -> None:
        self._placement, self._padded = placement, padded
        self.keys: Container[str] = ()
        self._packed: _Packed | None = None
        self.changes: Changes | None = None  # of its store, which other loaders may have replaced
        self._values: dict[str, Any] = {}  # as the graph had them
        self._dims: dict[str, int] = {}
        self._others: dict[str, tuple[Any, int]] = {}  # which are gathered from the graph itself

    def follow(self, kind: Hashable, fields: dict[str, tuple[Any, int]], again: bool) -> None:
        """Serve these from now on, each with the dimension of its rows. Perhaps pack `again`."""
        columns, others = dict[str, Any](), {}
        values = {key: value for key, (value, _) in fields.items()}
        if self._placement.copy:  # a new tensor over the same memory replaces a field too
            again |= any(value is not self._values.get(key) for key, value in values.items())
        for key, (value, dim) in fields.items():
            if is_array(value) and value.shape[dim]:  # as it is, so that its edits are seen
                from_array(name_of(kind, key), value[:0])  # which checks its dtype
                columns[key] = np.moveaxis(value, dim, 0)
                continue
            value = from_array(name_of(kind, key), value) if is_array(value) else value
            if _is_plain(value) and value.shape[dim] and not self._stays(value, dim):
                columns[key] = value.detach().movedim(dim, 0)
            elif self._padded and not _is_plain(value):
                raise TypeError(
                    f"pad=True needs dense tensors with no gradient, and {name_of(kind, key)} is "
                    "none. Take it out of the graph, and index it by the batch's n_id or e_id."
                )
            else:
                others[key] = value, dim
        views, shared = _views_of(columns), {} if self._placement.copy else _shared
        # An address that `share_memory_` has freed may be another tensor's now.
        known = filter(None, [self._packed, shared.get(identity := (views, self._placement))])
        packed = next((each for each in known if _views_of(each.watched.data) == views), None)
        if packed is not None:
            packed.watched = packed.watched.again() if again else packed.watched.current()
        elif columns:
            packed = shared[identity] = _Packed(Watched.of(columns, self._placement._asdict()))
        self.changes = None if packed is None else packed.watched.changes
        if packed is not None:
            stages = [_Unchecked()] * self._padded
            self._engine = engine_of(packed.watched.store).then(*stages)
        self.keys, self._packed, self._others = {*fields}, packed, others
        self._values, self._dims = values, {key: fields[key][1] for key in columns}

    def _stays(self, value: Tensor, dim: int) -> bool:
        """Whether the store would copy it within its GPU, where only a wait could compare them."""
        place = self._placement
        if place.copy or place.resident == "host" or value.is_cpu or value.device != place.device:
            return False
        return not addresses.is_ready(value.movedim(dim, 0), place.device)

    def read_by_torch(self) -> list[Tensor]:
        """The dense fields on the device that no store holds."""
        tensors = (value for value, _ in self._others.values() if isinstance(value, Tensor))
        return [
            t for t in tensors if t.layout == torch.strided and t.device == self._placement.device
        ]

    def shares(self) -> bool:
        """Whether a write to any of the fields shows at once."""
        return bool(self._others) or (self.changes is not None and self.changes.shares)

    def gathered(self, sampled: Sampled) -> Fields:
        made: Any = {} if self._packed is None else self._engine.collate(sampled.indices)
        if made and sampled.mask is not None and not self._engine.reads_device_indices:
            padding = (~sampled.mask).nonzero().view(-1)
            for rows in made.values():
                as_words(rows).index_fill_(0, padding, 0)
        for key, dim in self._dims.items():
            if dim % made[key].dim():
                made[key] = made[key].movedim(0, dim).contiguous()
        for key, (value, dim) in self._others.items():
            if _is_plain(value) and value.shape[dim]:
                resolved = value.resolve_conj().resolve_neg()
                made[key] = rows = select(resolved, dim % value.dim(), sampled.ids)
                if sampled.mask is not None:
                    as_words(rows).movedim(dim, -1).masked_fill_(~sampled.mask, 0)
            else:
                rows = index_select(value, sampled.ids.to(value.device), dim)
                made[key] = rows.to(self._placement.device)
        return made


class Features:
    """All fields of a graph. As in PyG, they may be edited, added or removed."""

    def __init__(self, structure: Structure, placement: Placement, padded: bool) -> None:
        self._structure, self._device = structure, placement.device
        self.nodes = [Rows(placement, padded) for _ in structure.node_types]
        self.edges = [Rows(placement, padded) for _ in structure.edge_types]
        self.every = *self.nodes, *self.edges
        self._to_move: set[str] = set()  # the keys of other fields with tensors on another device
        self._uploaded: list[tuple[Hashable, str]] = []  # the fields that were moved once
        self._template: Any = None  # the graph, with None for each field that a batch has anew
        self._fence = cuda.Fence(self._device, ())  # of the template's tensors
        self.guard = Guard([], [], self._device)

    def follow(self, data: Any, replaced: Iterable[tuple[Hashable, str]], again: bool) -> None:
        """`replaced` are the types and keys of the fields that the loader itself sets."""
        structure, graph, template = self._structure, self._structure.graph, copy.copy(data)
        stores = dict(zip(typed := fields_by_type(template), template.stores, strict=True))
        kinds, every = [*structure.node_types, *structure.edge_types], self.every
        for kind in (kind for kind, fields in typed.items() if kind is not None and fields):
            if kind not in kinds:
                raise ValueError(f"The graph has gained the type {kind!r}. Make a new loader.")
        sizes = *graph.num_nodes, *(len(each.csc.row) for each in graph.edge_types)
        anew, found = {*replaced, *((kind, "edge_index") for kind in kinds)}, []
        for kind, rows, size in zip(kinds, every, sizes, strict=True):
            if (store := stores.get(kind)) is None:
                raise ValueError(f"The graph has lost its type {kind!r}. Make a new loader.")
            unit = "nodes" if rows in self.nodes else "edges"
            has_rows = store.is_node_attr if unit == "nodes" else store.is_edge_attr
            had_rows = {k for k in store if k in rows.keys and not _is_scalar(store[k])}
            keys = [k for k in store if (kind, k) not in anew and (k in had_rows or has_rows(k))]
            found.append({key: _with_dim(template, kind, store, key, size, unit) for key in keys})
            anew.update((kind, key) for key in keys)
        for kind, rows, own in zip(kinds, every, found, strict=True):
            rows.follow(kind, own, again)
        uploaded, to_move, shares = dict[Any, Tensor](), set(), any(map(Rows.shares, every))
        for kind, fields in typed.items():
            for key, value in fields.items():
                if (kind, key) in anew:
                    fields[key] = None
                elif _is_plain(value):
                    fields[key] = cuda.uploaded(value, self._device)
                    shares |= fields[key] is value
                    uploaded |= {} if fields[key] is value else {(kind, key): value}
                elif any(torch.is_tensor(t) and t.device != self._device for t in leaves(value)):
                    to_move.add(key)
        held = [v for fields in typed.values() for v in fields.values() if _is_plain(v)]
        held += [tensor for rows in every for tensor in rows.read_by_torch()]
        self._template, self._uploaded, self._to_move = template, list(uploaded), to_move
        self._fence = cuda.Fence(self._device, (), held)
        copies = [rows.changes for rows in every], [*uploaded.values()]
        is_live = shares or self._device == HOST  # or else all were moved, as by `data.to(device)`
        self.guard = Guard(*(copies if is_live else ([], [])), self._device)

    def new_batch(self) -> Any:
        """It has None for each field that the loader is to fill."""
        self._fence.join()
        batch = copy.copy(self._template)
        for kind, key in self._uploaded:  # or else a write to one batch would reach the next
            fields = fields_by_type(batch)[kind]
            fields[key] = fields[key].clone()
        if self._to_move:  # for each batch, since a gradient may flow through them
            batch.to(self._device, *self._to_move, non_blocking=self._device.type != "cpu")
        return batch


def versions_of(data: Any) -> list[tuple[object, ...]]:
    """What shows at a glance that a field has been set, or written to by torch."""
    return [
        (kind, key, id(value), _version_of(value))
        for kind, fields in fields_by_type(data).items()
        for key, value in fields.items()
    ]


def _with_dim(
    data: Any, kind: Hashable, store: Any, key: str, size: int, unit: str
) -> tuple[Any, int]:
    name, value = name_of(kind, key), store[key]
    if isinstance(value, list | tuple):
        raise TypeError(
            f"{name} is a {type(value).__name__} with an item for each of the {unit}. Make it a "
            f"tensor, or take it out of the graph and index it by the batch's {unit[0]}_id."
        )
    dim = data.__cat_dim__(key, value, store) if hasattr(value, "shape") else 0
    if (rows := value.shape[dim] if hasattr(value, "shape") else len(value)) != size:
        raise ValueError(
            f"{name} has {rows:,} rows, but the graph had {size:,} {unit} when the loader was "
            "made. Make a new loader."
        )
    return value, dim


def _views_of(columns: dict[str, Any]) -> Hashable:
    return tuple([(key, _view_of(column)) for key, column in columns.items()])


def _view_of(column: Any) -> Hashable:
    return (Layout.of(column), column.dtype) if is_array(column) else addresses.view_of(column)


def _version_of(value: Any) -> object:
    return _is_plain(value) and (_view_of(value), value.is_inference() or version_of(value))


def _is_scalar(value: Any) -> bool:
    return not value.shape if hasattr(value, "shape") else not isinstance(value, Sized)


def _is_plain(value: object) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.requires_grad
