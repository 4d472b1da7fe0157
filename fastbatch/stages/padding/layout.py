"""A store's table, padded: which columns share a capacity, and how large each must be."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...base import memory
from ...kernels.order import MAX_SAMPLES
from ...kernels.table import DENSE, Column, Kind, Padding, Spread, Table
from ...schema import overflow
from ...schema.graph_fields import UNITS, graph_parts, is_even, named_unit, unit_of_dense
from ...schema.nodes import (
    AnyGraph,
    AnyPart,
    BlockDiagonalNode,
    DenseNode,
    GraphDictNode,
    Node,
    Role,
    SparseNode,
    graphs_in,
    referred,
    walk,
)
from ...schema.recipe import Packed
from . import geometry
from .budget import Limit, Measure, Pad, columns_by_key, counts_of, edge_ends, measures_of

MASKS = ("node_mask", "edge_mask", "graph_mask")  # in the order in which a part has them


class Axis(NamedTuple):
    """A padded dimension that columns have in common. Levels may be equal by chance, axes not."""

    level: int
    measure: Measure | None = None
    stacked: bool = False  # then it is the rows of one sample
    field: tuple[int, Hashable, str] | None = (
        None  # a graph, a type and a key whose rows are in doubt
    )
    multiple: int = 1  # of which a stacked one's capacity is one


class _Ambiguity(NamedTuple):
    """What a field may have a row for: the axes, or None for "graphs"."""

    name: str
    key: str
    axes: dict[str, Axis | None]
    default: str | None  # by PyG's conventions, as that a node type's field is for its nodes


class Layout:
    """The store's columns and then the masks, each with its axis or with one row a slot."""

    def __init__(self, packed: Packed) -> None:
        self._table, table, tree = packed.table, packed.table, packed.recipe.tree
        self._planned = packed.planned
        if any(isinstance(node, SparseNode | BlockDiagonalNode) for node in walk(tree)):
            raise TypeError("A sparse tensor cannot be padded. Name it in exclude_keys.")
        self._limits, self._ends = packed.recipe.limits, edge_ends(packed)
        self._measures: dict[tuple[int, Hashable], list[Measure]] = {}
        for measure in measures_of(packed):
            self._measures.setdefault((measure.graph, measure.type), []).append(measure)
        # For each graph: its node types, numbered.
        self._types: dict[int, dict[Hashable, int]] = {}
        for (number, key), measures in self._measures.items():
            if measures[0].unit == "nodes":
                types = self._types.setdefault(number, {})
                types[key] = len(types)
        self._shifting = {level for column in table.columns for level in column.shifts}
        self.columns = list(table.columns)
        self.axes: list[Axis | None] = [self._own_axis(column) for column in table.columns]
        # By a graph's number and a type: each mask's column.
        self.masks: dict[tuple[int, Hashable], dict[str, int]] = {}
        self.ambiguous: dict[Axis, _Ambiguity] = {}
        self._units: dict[str, set[str]] = {}  # what each key may have a row for
        # For a column: from its rows to what its padding holds, if not zeros.
        self._fillers: dict[int, Callable[[int], Tensor]] = {}
        # For a column of edges: the nodes at its two ends.
        self._edges: dict[int, list[Axis]] = {}
        # For those that must be no loops: which end of an edge each of its values is.
        self._loopless: dict[int, tuple[int, ...]] = {}
        # The columns whose padding is zeros or a filler. That of the others is real rows.
        self._blank: set[int] = set()
        self._kinds: dict[Axis, set[Hashable]] = {}  # the types whose budgets may bound an axis
        for number, key, fields, part in graph_parts(packed):
            self._add_part(number, key, fields, part)
        # The slots that no sample may take.
        self.dummy = int(any(not isinstance(graph, DenseNode) for graph in graphs_in(tree)))
        self.mask = None if isinstance(tree, AnyGraph) else self._add_mask("mask", None)

    def of_part(self, packed: Packed) -> Layout:
        """Return the same for some of these samples, which have the same columns and levels."""
        part, table = copy.copy(self), packed.table
        masks = [
            c._replace(data=c.data.to(table.device)) for c in self.columns[len(table.columns) :]
        ]
        pairs = zip(table.columns, self.columns, strict=False)
        columns = [*(own._replace(level=ours.level) for own, ours in pairs), *masks]
        vars(part).update(_table=table, _limits=packed.recipe.limits, columns=columns)
        return part

    def shapes(
        self, batch_size: int, limits: Sequence[Limit], repeats: bool, pad: Pad
    ) -> tuple[int, dict[Axis, int]]:
        """Return the slots and the capacities of all batches. Dense ones get the slots that fit."""
        if not isinstance(pad, Mapping) and pad not in (True, False):
            raise ValueError(f"pad is True, False or a dict from keys to {UNITS}, not {pad!r}.")
        batch_size = min([batch_size, *(limit.padded_batch_size for limit in limits)])
        return batch_size + self.dummy, self.capacities(batch_size, limits, repeats, pad)

    def capacities(
        self, batch_size: int, limits: Sequence[Limit], repeats: bool, pad: Pad = True
    ) -> dict[Axis, int]:
        """Return axes that hold any batch within the limits. `repeats`: even of one sample."""
        given = {limit.measures[0]: limit.given for limit in limits if len(limit.measures) == 1}
        costs: dict[Hashable, list[tuple[Tensor, int]]] = {}  # by type; None has the totals
        for limit in limits:
            kind = limit.measures[0].type if len(limit.measures) == 1 else None
            costs.setdefault(kind, []).append((limit.costs, limit.most))
        found, slots = {}, batch_size + self.dummy
        for axis in dict.fromkeys(axis for axis in self.axes if axis and not axis.field):
            counts = counts_of(self._table, axis.level)
            largest, reserve = int(counts.max()) if len(counts) else 0, self._reserve(axis)
            if axis.measure in given:
                found[axis] = given[axis.measure]
            elif axis.stacked:
                found[axis] = Padding(multiple=axis.multiple).length(largest)
            elif largest >= max(reserve, 1) and is_even(counts) and not (axis.measure and limits):
                found[axis] = largest * slots  # so that it views as [slots, -1]
            else:
                bounds = [(torch.ones_like(counts), batch_size)]
                for kind in {None, *self._kinds.get(axis, ())}:
                    bounds += costs.get(kind, ())
                found[axis] = reserve + min(_most(counts, *each, repeats) for each in bounds)
        return found | self._settled(found, slots, pad if isinstance(pad, Mapping) else {})

    def measured(self, tensors: Sequence[Tensor]) -> tuple[int, dict[Axis, int]]:
        """Return the slots and the capacities that a padded batch's tensors seem to have."""
        slots, found = 0, {}
        for column, axis, tensor in zip(self.columns, self.axes, tensors, strict=False):
            dim = column.dim if column.stacked_level is None else 1
            size = tensor.shape[dim] if tensor.dim() > dim else 0
            if axis is not None and column.kind != Kind.PTR:
                found[axis] = size
            elif column.kind == Kind.MASK:
                slots = size
        return max(slots, 1 + self.dummy), found

    def table(self, slots: int, capacities: dict[Axis, int]) -> Table:
        most = [MAX_SAMPLES] * self._table.levels
        for axis, capacity in capacities.items():
            least = self._reserve(axis)
            if axis.stacked and self._table.size:
                least = int(counts_of(self._table, axis.level).max())
            if capacity < least:
                name = self.columns[self.axes.index(axis)].name
                raise ValueError(f"{name} is padded to {capacity} rows, but needs {least} or more.")
            if not axis.stacked:
                most[axis.level] = min(most[axis.level], capacity - least)
        for limit in self._limits:
            self._require_no_wrap(limit, slots, most[limit.level])
        pairs = zip(self.columns, self.axes, strict=True)
        columns = [c if r is None else c._replace(capacity=capacities[r]) for c, r in pairs]
        fitting = (*most, slots - self.dummy) if self._planned else ()
        table = self._table._replace(columns=tuple(columns), slots=slots, most=fitting, guard=None)
        _require_allocatable(table, slots - self.dummy)
        for i, filler in self._fillers.items():
            columns[i] = columns[i]._replace(filler=filler(columns[i].capacity or 0))
        shortest: dict[int, int] = {}  # of the axes of each level that have dummy rows
        for axis in filter(self._reserve, capacities):
            shortest[axis.level] = min(capacities[axis], shortest.get(axis.level, MAX_SAMPLES))
        for i, column in enumerate(columns):
            if column.shifts and column.capacity and not column.dtype.is_floating_point:
                columns[i] = self._spread(i, column, capacities, shortest)
            elif (column.has_data or column.kind == Kind.COUNTS) and not column.shifts:
                columns[i] = column._replace(repeats=i not in self._blank)
        return table._replace(columns=tuple(columns))

    def _spread(
        self, i: int, column: Column, capacities: dict[Axis, int], shortest: dict[int, int]
    ) -> Column:
        """Padding points to all dummy rows, or else a model's atomic adds would contend for one."""
        if i in self._loopless:
            return geometry.paired(column, capacities[self._edges[i][0]], self._loopless[i])
        if i in self._edges and len(set(self._edges[i])) > 1:
            column = column._replace(shifts=tuple([end.level for end in self._edges[i]]))
        # If it is not known which of a level's axes is meant, the shortest is safe.
        spread, most = [], torch.iinfo(column.dtype).max
        for lane, level in enumerate(column.shifts):
            rows = capacities[self._edges[i][lane]] if i in self._edges else shortest.get(level, 0)
            spread.append(Spread(0, min(rows, most + 1)))
        return column._replace(spread=tuple(spread))

    def _settled(
        self, found: dict[Axis, int], slots: int, told: Mapping[str, str]
    ) -> dict[Axis, int]:
        """The capacities of the fields in doubt. Where the choice matters, it must be `told`."""
        for key, unit in told.items():
            if unit not in list(self._units.get(key, ())):
                units = " or ".join(map(repr, sorted(self._units.get(key, ()))))
                fact = f"its counts fit only {units or 'rows of its own'}"
                fact = fact if key in self._units else "no field has that key and holds a tensor"
                raise ValueError(f"pad says that {key!r} has rows for {unit!r}, but {fact}.")
        settled = {}
        for axis, (name, key, axes, default) in self.ambiguous.items():
            each = int(self._table.offsets[1, axis.level])
            sizes = {unit: each * slots if r is None else found[r] for unit, r in axes.items()}
            chosen = [sizes[unit] for unit in (told.get(key), default) if unit in sizes]
            if each and not chosen and len(set(sizes.values())) > 1:
                ways = " or ".join(f"pad={ {**told, key: unit} }" for unit in sizes)
                raise ValueError(
                    f"By its counts, {name} may have rows for {' or '.join(sizes)}, which are "
                    f"padded to different lengths. Pass {ways}."
                )
            settled[axis] = (chosen or list(sizes.values()))[0]
        return settled

    def _own_axis(self, column: Column) -> Axis | None:
        """Outside a graph: `cu_seqlens` ends with the real total."""
        if column.stacked_level is not None:
            return Axis(column.stacked_level, stacked=True, multiple=column.multiple)
        return Axis(column.level) if column.kind == Kind.COPY and column.level != DENSE else None

    def _reserve(self, axis: Axis) -> int:
        if axis.measure is not None:
            return axis.measure.reserve
        return int(axis.level in self._shifting and not axis.field)

    def _add_part(self, number: int, key: Hashable, fields: dict[str, Node], part: AnyPart) -> None:
        if taken := [name for name in MASKS if name in fields]:
            raise ValueError(f"Padding adds {taken[0]}, which these graphs have. Rename theirs.")
        own = {m.unit: Axis(m.level, m) for m in self._measures.get((number, key), ())}
        if isinstance(part, DenseNode):  # its columns have their axes, and its nodes a mask
            for i in referred(part, Role.COLUMN):
                if not (column := self.columns[i]).has_data:  # of `follow_batch`
                    self.axes[i] = Axis(column.level)
            for name, column in columns_by_key(fields, self.columns).items():
                self._units.setdefault(name, set()).add(unit_of_dense(column))  # as `dense` said
            own, fields = {}, {}
        kinds = {key, key[0], key[-1]} if isinstance(key, tuple) else {key}
        placing = geometry.position_keys(columns_by_key(fields, self.columns))
        for name, node in fields.items():
            for i in referred(node, Role.COLUMN):
                column = self.columns[i]
                follows = not column.has_data and name not in ("batch", "ptr")
                field = number, key, name.rpartition("_")[0] if follows else name
                if (axis := self._axis(column, field, own, named_unit(part, field[2]))) is not None:
                    self.columns[i], self.axes[i] = column._replace(level=axis.level), axis
                    self._kinds.setdefault(axis, set()).update(kinds)
                    self._add_filler(i, field, axis, part, name in placing)
                # An integer may count a graph's rows, and an empty graph has none.
                of_nodes = axis is not None and axis == own.get("nodes")
                if of_nodes or i in self._fillers or not column.dtype.is_floating_point:
                    self._blank.add(i)
        axes: dict[str, Axis | None] = {f"{unit[:-1]}_mask": axis for unit, axis in own.items()}
        axes |= {"graph_mask": None} if key is None else {}
        self.masks[number, key] = {name: self._add_mask(name, axis) for name, axis in axes.items()}

    def _axis(
        self,
        column: Column,
        field: tuple[int, Hashable, str],
        own: dict[str, Axis],
        named: str | None,
    ) -> Axis | None:
        """What a column has a row for. Where the counts fit several things, its key tells."""
        key, offsets, units = field[2], self._table.offsets, self._units.setdefault(field[2], set())
        typed = None if field[1] is None else next(iter(own), None)
        if column.level == DENSE:
            named = named or typed
            fits = named in own and bool((offsets[:, own[named].level].diff() == 1).all())
            units.add(named if named and fits else "graphs")
            return own[named] if named and fits else None
        axes: dict[str, Axis | None] = {u: r for u, r in own.items() if r.level == column.level}
        if named in axes:
            axes = {named: axes[named]}
        elif is_even(offsets[:, column.level].diff()):
            axes["graphs"] = None
        units.update(axes)
        if len(axes) < 2:
            return next(iter(axes.values()), None) or Axis(column.level)
        axis = Axis(column.level, field=field)
        if column.has_data or axis not in self.ambiguous:  # `follow_batch` goes with its field
            # Indices such as `face` are padded with dummy rows, so more of them do no harm.
            indices = (column.shifts or column.dim) and len(axes.keys() - {"graphs"}) == 1
            default = next(iter(axes)) if indices else typed
            self.ambiguous[axis] = _Ambiguity(column.name, key, axes, default)
        return axis

    def _add_filler(
        self, i: int, field: tuple[int, Hashable, str], axis: Axis, part: AnyPart, placing: bool
    ) -> None:
        column, key, measure = self.columns[i], field[2], axis.measure
        kinds = (field[1][0], field[1][-1]) if isinstance(field[1], tuple) else (field[1],) * 2
        measures = (m for kind in kinds for m in self._measures.get((field[0], kind), ()))
        ends = [Axis(m.level, m) for m in measures if m.unit == "nodes"]
        placed = field[:2] in self._ends
        keys = part.edges if isinstance(part, GraphDictNode) else ()
        if measure is not None and measure.unit == "nodes":
            if placing or geometry.are_positions(key, column):
                own = self._types[field[0]][field[1]], len(self._types[field[0]])
                self._fillers[i] = lambda rows: geometry.positions(column, rows, *own)
        elif geometry.are_edges(column) or key in keys:
            if list(column.shifts * 2)[:2] == [end.level for end in ends]:
                self._edges[i] = ends
                if placed and ends[0] == ends[1]:
                    vector = column.data.dim() == 1
                    self._loopless[i] = (int(key in keys[1:]),) if vector else (0, 1)
        elif measure is not None and column.dtype.is_floating_point and not column.shifts:
            lengths = placed or geometry.are_lengths(key)
            self._fillers |= {i: lambda rows: geometry.ones(column, rows)} if lengths else {}

    def _add_mask(self, name: str, axis: Axis | None) -> int:
        nothing = torch.empty(0, dtype=torch.bool, device=self._table.device)
        self.columns.append(
            Column(name, nothing, DENSE if axis is None else axis.level, kind=Kind.MASK)
        )
        self.axes.append(axis)
        return len(self.columns) - 1

    def _require_no_wrap(self, limit: overflow.Limit, slots: int, most: int) -> None:
        """Device indices are never seen by the host, so no batch at all may wrap a narrow type."""
        steps, info = self._table.offsets[:, limit.level].diff(), torch.iinfo(limit.dtype)
        lows, highs = limit.lows.cpu(), limit.highs.cpu()
        total = min(most, slots * max(int(steps.max()), 0))
        high = total + int(torch.where(lows <= highs, highs - steps, 0).max().clamp(min=0))
        low = min(int(lows.min()), 0) + slots * min(int(steps.min()), 0)
        if high > info.max or low < info.min:
            raise ValueError(
                f"In a padded batch {limit.name} could be shifted to "
                f"{high if high > info.max else low}, but {limit.dtype} holds {info.min} to "
                f"{info.max}. Store it as int64, or use a smaller budget."
            )


def _require_allocatable(table: Table, batch_size: int) -> None:
    needed = sum(math.prod(table.fixed_shape(c)) * c.dtype.itemsize for c in table.columns)
    needed += 8 * math.prod(table.plan_shape)
    if not memory.could_hold(table.device, needed):
        raise ValueError(
            f"With batch_size={batch_size:,}, a padded batch would take {needed:,} bytes. Pass a "
            "smaller batch_size or budget: padding fills all of it."
        )


def _most(counts: Tensor, costs: Tensor, budget: int, repeats: bool) -> int:
    """A bound on the sum of `counts` over samples whose `costs` add up to at most `budget`."""
    counts, costs = counts[counts > 0], costs[counts > 0]
    if not len(counts):
        return 0
    gains, order = (counts.double() / costs).sort(descending=True)
    if repeats:
        return math.ceil(min(float(gains[0]) * max(budget, 1), MAX_SAMPLES))
    spent = costs[order].cumsum(0)
    whole = int(torch.searchsorted(spent, budget, right=True))
    left = budget - (int(spent[whole - 1]) if whole else 0)
    return int(counts[order[:whole]].sum()) + (
        math.ceil(left * float(gains[whole])) if whole < len(order) else 0
    )
