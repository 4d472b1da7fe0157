"""What a loader is given to sample around -> columns; and a batch of those -> its seeds.

All of it runs on the host, whose few thousand numbers a batch then tell the shapes with no wait.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from ....epochs.weights import first_tickets
from ....kernels.cpu import HOST
from ....kernels.draws import Draws
from ....kernels.order import MAX_SAMPLES
from ....sources.tensors import plain
from ...graphs.pyg_internals import canonical_type
from .structure import Structure, as_tensor, ends_of, node_ids, pairs

Columns: TypeAlias = dict[str, Tensor]
Own: TypeAlias = dict[tuple[Hashable, str], Any]  # a batch's fields by type and key; None for none

_SOURCES, _TARGETS = -1, -2  # the branches of a batch's draws that no hop has


class Room(NamedTuple):
    """Of padded batches."""

    samples: int
    dummies: list[int]  # of each node type: the row of the one that follows its seeds


class NodeSeeds(NamedTuple):
    kind: Hashable
    number: int  # of that node type

    @classmethod
    def of(cls, structure: Structure, given: Any, input_id: Any) -> tuple[NodeSeeds, Columns]:
        kind, kinds = None, structure.node_types
        if kinds != [None]:
            given = (given, None) if isinstance(given, str) else given
            if not (isinstance(given, list | tuple) and len(given) == 2 and _is_name(given[0])):
                raise TypeError(
                    f"For a HeteroData, input_nodes must be one of the node types {kinds}, or a "
                    "pair of such a type and its nodes."
                )
            kind, given = given
            if kind not in kinds:
                raise ValueError(f"input_nodes has the type {kind!r}, but the graph has {kinds}.")
        size = structure.graph.num_nodes[kinds.index(kind)]
        nodes = torch.arange(size, device=HOST) if given is None else given
        nodes, ids = as_tensor("input_nodes", nodes).to(HOST), None
        if nodes.dtype == torch.bool:
            if nodes.shape != (size,):
                raise ValueError(
                    f"input_nodes is a mask of shape {list(nodes.shape)}, but there are {size:,} "
                    f"nodes.{' Pass one column of it.' * (nodes.dim() == 2 and len(nodes) == size)}"
                )
            nodes = ids = nodes.nonzero().view(-1)
        elif nodes.dim() != 1:
            raise ValueError(f"input_nodes must have one dimension, not {list(nodes.shape)}.")
        nodes = node_ids("input_nodes", nodes, size).long()
        ids = _input_id(ids if input_id is None else input_id, len(nodes))
        return cls(kind, kinds.index(kind)), {"node": nodes, "input_id": ids}

    def keys(self, padded: bool) -> list[tuple[Hashable, str]]:
        """Of the fields that a batch has anew, or has not."""
        return [(self.kind, key) for key in ("input_id", "seed_time", "batch_size")]

    def most(self, samples: int) -> dict[int, int]:
        """The most seeds of each node type in a batch."""
        return {self.number: samples}

    def made(self, rows: Columns, draws: Draws, room: Room | None) -> tuple[dict[int, Tensor], Own]:
        """Return the seeds of each node type, and the batch's fields for them."""
        input_id = _filled(rows["input_id"], room and room.samples)
        values = input_id, None, len(rows["node"])
        return {self.number: rows["node"]}, dict(zip(self.keys(False), values, strict=True))


class LinkSeeds(NamedTuple):
    kind: Any
    ends: tuple[int, int]  # the numbers of its node types
    sizes: tuple[int, int]  # their nodes
    mode: str | None  # of negative sampling
    amount: float
    tickets: tuple[Tensor | None, ...]  # of each end, if negatives are drawn by weight

    @classmethod
    def of(
        cls, data: Any, structure: Structure, given: Any, label: Any, negatives: Any, input_id: Any
    ) -> tuple[LinkSeeds, Columns]:
        kind, given = _typed(data, structure, given)
        source, target = ends_of(kind, structure.node_types)
        sizes = structure.graph.num_nodes[source], structure.graph.num_nodes[target]
        src, dst = (row.to(HOST).long() for row in pairs("edge_label_index", given, *sizes))
        columns = {"src": src, "dst": dst, "input_id": _input_id(input_id, len(src))}
        mode, amount = None, 0.0
        tickets: tuple[Tensor | None, ...] = None, None
        if (negatives := NegativeSampling.cast(negatives)) is not None:
            mode, amount = negatives.mode.value, negatives.amount
            if not math.isfinite(amount):
                raise ValueError(f"The amount of neg_sampling must be finite, not {amount}.")
            tickets = _tickets(negatives, "src", sizes[0]), _tickets(negatives, "dst", sizes[1])
        if label is not None:
            if mode == "triplet":
                raise ValueError("Triplets have no labels. Leave edge_label out.")
            label = plain("edge_label", as_tensor("edge_label", label)).to(HOST)
            if label.shape[:1] != src.shape:
                raise ValueError(
                    f"edge_label has shape {list(label.shape)}, but edge_label_index has "
                    f"{len(src):,} edges."
                )
            is_taken = mode == "binary" and label.numel() and label.min() == 0  # by the negatives
            columns["label"] = label + 1 if is_taken else label
        return cls(kind, (source, target), sizes, mode, amount, tickets), columns

    def keys(self, padded: bool) -> list[tuple[Hashable, str]]:
        own = ["input_id", "edge_label_time", "edge_label_index"]
        if self.mode != "triplet":
            return [(self.kind, key) for key in [*own, "edge_label", *["edge_label_mask"] * padded]]
        src, _, dst = self.kind or (None,) * 3
        found = [(self.kind, key) for key in [*own, *["triplet_mask"] * padded]]
        found += (src, "src_index"), (dst, "dst_pos_index"), (dst, "dst_neg_index")
        return [*found, (src, "seed_time"), (dst, "seed_time")]

    def most(self, samples: int) -> dict[int, int]:
        negatives, found = math.ceil(samples * self.amount), dict.fromkeys(self.ends, 0)
        found[self.ends[0]] += samples + negatives * (self.mode == "binary")
        found[self.ends[1]] += samples + negatives
        return {end: min(found[end], size) for end, size in zip(self.ends, self.sizes, strict=True)}

    def made(self, rows: Columns, draws: Draws, room: Room | None) -> tuple[dict[int, Tensor], Own]:
        src, dst, label, count = rows["src"], rows["dst"], rows.get("label"), len(rows["src"])
        if negatives := math.ceil(count * self.amount):
            dst = torch.cat([dst, self._drawn(1, draws.branch(_TARGETS), negatives)])
        if self.mode == "binary":
            src = torch.cat([src, self._drawn(0, draws.branch(_SOURCES), negatives)])
            label = _filled(torch.ones(count, device=HOST) if label is None else label, len(src))
        (source, target), seeds = self.ends, {}
        if source == target:
            seeds[source], places = torch.cat([src, dst]).unique(return_inverse=True)
            src, dst = places.split([len(src), len(dst)])
        else:
            seeds[source], src = src.unique(return_inverse=True)
            seeds[target], dst = dst.unique(return_inverse=True)
        size = room and room.samples
        dummies = (room.dummies[source], room.dummies[target]) if room else (0, 0)
        values = [_filled(rows["input_id"], size), None]
        if self.mode == "triplet":
            negative = dst[count:].view(count, int(self.amount)).squeeze(-1)
            values += None, *[_mask(count, size)] * bool(room), _filled(src, size, dummies[0])
            values += *(_filled(t, size, dummies[1]) for t in (dst[:count], negative)), None, None
        else:
            size = size and size + math.ceil(size * self.amount)
            index = torch.stack([_filled(src, size, dummies[0]), _filled(dst, size, dummies[1])])
            values += index, None if label is None else _filled(label, size)
            values += [_mask(len(src), size)] * bool(room)
        return seeds, dict(zip(self.keys(bool(room)), values, strict=True))

    def _drawn(self, end: int, draws: Draws, count: int) -> Tensor:
        drawn = draws.keys(count, HOST) & MAX_SAMPLES - 1
        if (tickets := self.tickets[end]) is None:
            return drawn % self.sizes[end]
        return torch.searchsorted(tickets.to(HOST), drawn, right=True) - 1


def _is_name(value: object) -> bool:
    return isinstance(value, str)


def _typed(data: Any, structure: Structure, given: Any) -> tuple[Any, Any]:
    """An edge type, and the pairs that `edge_label_index` stands for."""
    kind, store = None, data
    if structure.node_types != [None]:
        is_sequence = isinstance(given, list | tuple) and len(given) in (2, 3)
        if _is_name(given) or (is_sequence and all(map(_is_name, given))):
            given = given, None
        elif not (is_sequence and len(given) == 2 and isinstance(given[0], tuple | list | str)):
            raise TypeError(
                "For a HeteroData, edge_label_index must be one of the edge types "
                f"{structure.edge_types}, or a pair of an edge type and its edges."
            )
        (name, given), kinds = given, structure.edge_types
        kind = canonical_type(data, [name] if _is_name(name) else name)
        if not (isinstance(kind, tuple) and len(kind) == 3) or (
            given is None and kind not in kinds
        ):
            raise ValueError(f"edge_label_index has the type {name!r}, but the graph has {kinds}.")
        store = data[kind] if given is None else None
    if given is None and "edge_index" not in store:
        raise ValueError("The graph has no edge_index to sample around. Pass edge_label_index.")
    return kind, store["edge_index"] if given is None else given


def _input_id(given: Any, count: int) -> Tensor:
    if given is None:
        return torch.arange(count, device=HOST)
    if (ids := as_tensor("input_id", given).to(HOST)).shape != (count,):
        raise ValueError(f"input_id has shape {list(ids.shape)}, but there are {count:,} inputs.")
    return ids


def _tickets(negatives: Any, end: str, size: int) -> Tensor | None:
    if (weights := getattr(negatives, f"{end}_weight")) is None:
        return None
    try:
        return first_tickets(weights, size)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The {end}_weight of neg_sampling is unusable: {error}") from None


def _filled(rows: Tensor, size: int | None, value: int = 0) -> Tensor:
    """A tensor of its own, which has `value` in any rows that `rows` lacks."""
    out = rows.new_full((size or len(rows), *rows.shape[1:]), value)
    out[: len(rows)] = rows
    return out


def _mask(count: int, size: int | None) -> Tensor:
    return torch.arange(size or count, device=HOST) < count
