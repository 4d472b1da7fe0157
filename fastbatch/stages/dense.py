"""Packed graphs -> the same as `to_dense_batch` and `to_dense_adj` lay them out.

Fields of nodes keep their data, and are only padded as they are gathered. Those of edges are added
up for each pair of nodes now, so that the kernels write each value once and need no atomics.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from ..kernels.table import DENSE, Column, DenseRow, Kind
from ..kernels.words import as_words, widened
from ..schema import nodes
from ..schema.builder import Options
from ..schema.columns import pair_dtype
from ..schema.graph_fields import UNITS, edge_keys, is_even, named_unit, unit_of_dense
from ..schema.graph_support import is_graph
from ..schema.nodes import ColumnNode, DenseNode, GraphDictNode, GraphNode, Node, Role
from ..schema.numbering import pruned
from ..schema.recipe import Packed
from .transforms.applying import not_dense, transforms_in
from .transforms.graph import Draft

_LEFT_OUT = {"batch", "ptr", "num_nodes"}
_CERTAIN = {"x", "pos", "edge_attr", "edge_weight"}  # are never fields of whole graphs


def units_of(dense: object) -> tuple[tuple[str, str], ...]:
    """Check `pack`'s argument, and return what it says of some keys."""
    if isinstance(dense, Mapping) and all(unit in UNITS for unit in dense.values()):
        return tuple(dense.items())
    if dense not in (True, False):
        raise ValueError(f"dense is True, False or a dict from keys to {UNITS}, not {dense!r}.")
    return ()


def densified(packed: Packed, options: Options) -> Packed:
    """Return the same with all of its graphs dense. New columns are on the host."""
    keys: set[str] = set()
    if both := sorted(options.pairwise & dict(options.units).keys()):
        raise ValueError(f"Both dense and pairwise name {both[0]!r}. Name it in one of them.")
    with torch.inference_mode(False):
        packed = _densified(packed, options, keys)
    if not keys:
        raise TypeError("dense=True is for graphs, and this dataset has none.")
    for option, given in (("pairwise", options.pairwise), ("dense", dict(options.units))):
        if missing := sorted(set(given) - keys):
            raise ValueError(f"{option} names {missing[0]!r}, but the graphs have {sorted(keys)}.")
    return packed


def _densified(packed: Packed, options: Options, keys: set[str]) -> Packed:
    draft, recipe = Draft(packed), packed.recipe
    for node in transforms_in(recipe.tree):
        value = node.value
        if isinstance(value, nodes.ObjectsNode) and any(map(is_graph, draft.objects[value.values])):
            raise not_dense(node.summary)

    def change(node: Node) -> Node:
        if isinstance(node, GraphNode | GraphDictNode):
            node = _Graph(draft, node, options).dense()
            now = Packed(
                packed.table._replace(columns=tuple(draft.columns)),
                recipe._replace(objects=draft.objects),
            )
            _require_laid_out(units_in(now, node), draft.objects[node.values.keys], options)
        elif isinstance(node, DenseNode):
            _require_as_asked(units_in(packed, node), options)
            _require_laid_out(units_in(packed, node), draft.objects[node.values.keys], options)
        if isinstance(node, DenseNode):
            keys.update(draft.objects[node.values.keys])
        return node

    tree = nodes.mapped(recipe.tree, change)
    names = zip(
        sorted(set(nodes.referred(recipe.tree, Role.VALUES))), recipe.object_names, strict=False
    )
    kept = set(nodes.referred(tree, Role.VALUES))
    recipe = recipe._replace(object_names=[name for at, name in names if at in kept])
    stores = tuple([_densified(store, options, keys) for store in recipe.stores])
    table = packed.table._replace(columns=tuple(draft.columns), offsets=draft.offsets)
    return pruned(Packed(table, recipe._replace(tree=tree, objects=draft.objects, stores=stores)))


def units_in(packed: Packed, node: DenseNode) -> dict[str, str]:
    """What each tensor of these dense graphs has a row for, or "pairs"."""
    found = {}
    for key, item in node.values.children(packed.recipe.objects).items():
        for column in map(packed.table.columns.__getitem__, nodes.referred(item, Role.COLUMN)):
            found[key] = unit_of_dense(column)
    return found


def _require_as_asked(units: dict[str, str], options: Options) -> None:
    asked = {**dict(options.units), **dict.fromkeys(options.pairwise, "pairs")}
    for key, unit in units.items():
        if asked.get(key, unit) != unit or key in options.exclude_keys:
            raise ValueError(
                f"This store is dense already, and its {key} has rows for {unit}. To change or "
                "exclude that, pack the graphs again."
            )


def _require_laid_out(units: dict[str, str], keys: Sequence[str], options: Options) -> None:
    """Python objects, `adj` and `mask` have one layout, whatever is asked."""
    for key, unit in {**dict(options.units), **dict.fromkeys(options.pairwise, "pairs")}.items():
        if key in keys and (own := units.get(key, "graphs")) != unit:
            option = "pairwise" if unit == "pairs" else "dense"
            raise ValueError(f"{key} can only have rows for {own}. Leave it out of {option}.")


class _Entries(NamedTuple):
    """The pairs of nodes that have an edge, in order."""

    of_edges: Tensor  # each edge's entry
    samples: Tensor
    places: Tensor  # in that sample's `[n, n]`


class _Graph:
    def __init__(self, draft: Draft, node: GraphNode | GraphDictNode, options: Options) -> None:
        parts = node.parts_by_key(draft.objects)
        if len(parts) > 1:
            raise TypeError("dense=True takes no HeteroData. Convert it by to_homogeneous().")
        self._draft, self._options, self._part = draft, options, parts[None]
        self._type = node.type if isinstance(node, GraphNode) else None
        fields = self._part.values.children(draft.objects)
        self._fields = {k: field for k, field in fields.items() if k not in options.exclude_keys}
        ptr = nodes.column_of(fields.get("ptr"))
        if ptr is None:
            raise ValueError("dense=True cannot count these graphs' nodes. Set their num_nodes.")
        self._level = draft.columns[ptr].level
        self._counts = {"nodes": self._rows(self._level)}
        keys = edge_keys(self._part)
        self._edge_keys = [k for k in keys if nodes.column_of(self._fields.get(k)) is not None]
        self._entries = self._entries_of() if self._edge_keys else None

    def dense(self) -> DenseNode:
        fields: dict[str, Node] = {}
        for key, node in self._fields.items():
            if key in ("mask", "adj" if self._entries else "mask"):
                raise ValueError(
                    f"dense=True adds {key!r}, which these graphs have. Rename theirs, or pass "
                    f"exclude_keys=[{key!r}]."
                )
            if key in self._edge_keys[:1]:
                ones = torch.ones(int(self._counts["edges"].sum()), device=HOST)
                fields["adj"] = self._added(self._scattered(Column("adj", ones)))
            elif key not in self._edge_keys and (key not in _LEFT_OUT or self._is_own(key)):
                fields[key] = self._field(key, node)
        real = torch.ones(int(self._counts["nodes"].sum()), dtype=torch.bool, device=HOST)
        fields["mask"] = self._added(Column("mask", real, self._level, kind=Kind.STACK))
        return DenseNode(self._draft.mapping(fields), self._type)

    def _is_own(self, key: str) -> bool:
        """PyG adds the graphs' `num_nodes` up, but to `Graphs` that is a key like any other."""
        return key == "num_nodes" and self._type is None

    def _field(self, key: str, node: Node) -> Node:
        def change(node: Node) -> Node:
            if isinstance(node, nodes.BlockDiagonalNode | nodes.SparseNode):
                raise TypeError(
                    f"{key} is a sparse tensor, which dense=True does not take. Keep the graphs' "
                    f"edge_index, and pass exclude_keys=[{key!r}]."
                )
            return node.value if isinstance(node, nodes.IndexNode) else node

        node, columns = nodes.mapped(node, change), self._draft.columns
        if key in self._options.pairwise and not isinstance(node, ColumnNode):
            raise TypeError(f"{key} is pairwise, so it must be a tensor in every sample.")
        for at in nodes.referred(node, Role.COLUMN):
            if columns[at].has_data:
                columns[at] = self._laid_out(key, columns[at])
        return node

    def _laid_out(self, key: str, column: Column) -> Column:
        if key in self._options.pairwise:
            pairs = self._counts["nodes"].square()
            joined = (self._counts["nodes"] == (*column.shape, -1)[1]).all() and not column.dim
            if (
                joined
                and len(column.data) != pairs.sum()
                and torch.equal(self._rows(column.level), self._counts["nodes"])
            ):  # of one size
                column = widened(column)
                column = column._replace(
                    data=column.data.flatten(0, 1), level=self._level_of(pairs)
                )
            if column.dim or not torch.equal(self._rows(column.level), pairs):
                raise _unfit(column, self._rows(column.level), pairs, "pairs of nodes", "")
            level = self._level_of(pairs)
            return column._replace(level=level, shifts=(), kind=Kind.STACK, side=self._level)
        unit = self._unit(key, column)
        if unit == "nodes":
            return column._replace(level=self._level, shifts=(), kind=Kind.STACK)
        return self._scattered(column) if unit == "edges" else column._replace(shifts=())

    def _unit(self, key: str, column: Column) -> str:
        """What a field has a row for. Where its counts fit several things, its key tells."""
        rows, told = self._rows(column.level), dict(self._options.units).get(key)
        if told == "graphs":
            return told
        way_out = (
            f" Pass exclude_keys=[{key!r}]; or dense={{{key!r}: 'graphs'}} to have it joined as "
            "it is. If it is [n, n, ...], name it in pairwise."
        )
        if (column.shifts and not told) or column.dim:
            fault = "holds indices" if column.shifts else f"is joined along dimension {column.dim}"
            raise ValueError(
                f"{column.name} of sample {int((rows > 0).long().argmax())} {fault}, which fits no "
                f"dense layout.{way_out}"
            )
        named = told or named_unit(self._part, key)
        fits = [unit for unit, counts in self._counts.items() if torch.equal(rows, counts)]
        if named in fits:
            return named
        fits += ["graphs"] * is_even(rows)
        if told or key in _CERTAIN or not fits:
            unit = named or max(self._counts, key=lambda u: int((self._counts[u] == rows).sum()))
            if unit not in self._counts:
                raise ValueError(
                    f"{column.name} is for edges, but there are none to place it by.{way_out}"
                )
            raise _unfit(column, rows, self._counts[unit], unit, way_out)
        if len(fits) == 1 or column.level == DENSE:
            return fits[-1]
        raise ValueError(
            f"By its counts, {column.name} may have rows for {' or '.join(fits)}, which are laid "
            f"out differently. Pass {' or '.join(f'dense={ {key: unit} }' for unit in fits)}."
        )

    def _entries_of(self) -> _Entries:
        found: list[Any] = [nodes.column_of(self._fields[key]) for key in self._edge_keys]
        columns, sides = [widened(self._draft.columns[at]) for at in found], self._counts["nodes"]
        ends = torch.cat([torch.atleast_2d(c.data.cpu().movedim(c.dim, -1)) for c in columns])
        if ends.shape[:-1] != (2,) or any(set(c.shifts) != {self._level} for c in columns):
            raise ValueError(
                f"{columns[0].name} does not hold pairs of one graph's nodes, so there is no adj "
                f"to make of it. Pass exclude_keys={self._edge_keys}."
            )
        self._counts["edges"] = edges = self._rows(columns[0].level)
        samples, starts = torch.repeat_interleave(edges), running_sum(sides.square())
        places = starts[samples] + ends[0].long() * sides[samples] + ends[1]
        distinct, of_edges = places.unique(return_inverse=True)
        samples = torch.empty_like(distinct).index_copy_(0, of_edges, samples)
        return _Entries(of_edges, samples, distinct - starts[samples])

    def _scattered(self, column: Column) -> Column:
        """Add up the values of repeated edges as PyG does, and keep those that are not zero."""
        assert self._entries is not None
        (of_edges, samples, places), data = self._entries, widened(column).data.cpu()
        row, sides = DenseRow(data.dtype, tuple(data.shape[1:])), self._counts["nodes"]
        if data.element_size() > 8 or data.dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise TypeError(f"{column.name} is {data.dtype}, which dense=True cannot add up.")
        values = data.view(len(data), row.width)
        sums = values.new_zeros(len(places), row.width)
        words = as_words(sums.scatter_add_(0, of_edges[:, None].expand_as(values), values))
        entries, lanes = words.nonzero(as_tuple=True)
        dtype = pair_dtype(data.dtype, int(sides.max() if len(sides) else 0) ** 2 * row.width)
        pairs = torch.empty(len(entries), 2, dtype=dtype, device=HOST)
        pairs[:, 0], pairs[:, 1] = places[entries] * row.width + lanes, words[entries, lanes]
        level = self._level_of(samples[entries].bincount(minlength=len(sides)))
        return Column(column.name, pairs, level, kind=Kind.SCATTER, row=row, side=self._level)

    def _rows(self, level: int) -> Tensor:
        offsets = self._draft.offsets
        return offsets.new_ones(len(offsets) - 1) if level == DENSE else offsets[:, level].diff()

    def _level_of(self, counts: Tensor) -> int:
        offsets = running_sum(counts)
        equal = (self._draft.offsets == offsets[:, None]).all(0).nonzero()
        return int(equal[0]) if len(equal) else self._draft.add_level(offsets)

    def _added(self, column: Column) -> ColumnNode:
        self._draft.columns.append(column)
        return ColumnNode(len(self._draft.columns) - 1)


def _unfit(column: Column, rows: Tensor, wanted: Tensor, unit: str, way_out: str) -> ValueError:
    at = int((rows != wanted).long().argmax())
    return ValueError(
        f"{column.name} of sample {at} has {int(rows[at])} rows, but that graph has "
        f"{int(wanted[at])} {unit}, so it fits no dense layout.{way_out}"
    )
