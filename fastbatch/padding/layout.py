"""A store's table, padded: which columns share a capacity, and how large each must be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.order import MAX_SAMPLES
from ..kernels.table import DENSE, Column, Kind, Table
from ..packing.cutting import Packed
from ..packing.nodes import Role, referred, walk
from ..packing.recipe import Node
from .budget import Limit, Measure, cost_of, counts_of, graph_parts, measures_of

MASKS = ("node_mask", "edge_mask", "graph_mask")  # in the order in which a part has them
_NODE_KEYS = {"x", "feat", "pos", "batch", "n_id"}  # PyG's, besides those with "node" in them


class Room(NamedTuple):
    """The rows that some columns have in common. Levels may be equal by chance, and rooms not."""

    level: int
    measure: Measure | None = None
    stacked: bool = False  # then it is the rows of one sample


class Layout:
    """The store's columns and then the masks, each with its room or with one row a slot."""

    def __init__(self, packed: Packed) -> None:
        self._table, table, tree = packed.table, packed.table, packed.recipe.tree
        self._planned = packed.planned
        if any(node.get("kind") == "sparse" for node in walk(tree)):
            raise TypeError("A sparse tensor cannot be padded. Name it in exclude_keys.")
        self._limits, self._measures = packed.recipe.limits, measures_of(packed)
        self.columns = list(table.columns)
        self.rooms: list[Room | None] = [self._own_room(column) for column in table.columns]
        self.masks: dict[int, dict[str, int]] = {}  # by the id of a part: each one's column
        for number, key, fields, part in graph_parts(packed):
            self._add_part(number, key, fields, part)
        self.dummy = int(bool(self.masks))  # the slots that no sample may take
        self.mask = None if tree["kind"] == "graph" else self._add_mask("mask", None)

    def capacities(
        self, batch_size: int, limits: Sequence[Limit], repeats: bool
    ) -> dict[Room, int]:
        """Return rooms that hold any batch within the limits. `repeats`: even of one sample."""
        given = {limit.measures[0]: limit.given for limit in limits if len(limit.measures) == 1}
        costs = [(cost_of(self._table, limit.measures), limit.most) for limit in limits]
        found = {}
        for room in dict.fromkeys(room for room in self.rooms if room is not None):
            counts = counts_of(self._table, room.level)
            largest = int(counts.max()) if len(counts) else 0
            if room.measure in given:
                found[room] = given[room.measure]
            elif room.stacked:
                found[room] = largest
            elif largest and bool((counts == largest).all()) and not (room.measure and limits):
                found[room] = largest * (batch_size + self.dummy)  # so that it views as [slots, -1]
            else:
                bounds = [(torch.ones_like(counts), batch_size), *costs]
                found[room] = self._reserve(room) + min(
                    _most(counts, *each, repeats) for each in bounds
                )
        return found

    def measured(self, tensors: Sequence[Tensor]) -> tuple[int, dict[Room, int]]:
        """Return the slots and the capacities that a padded batch's tensors seem to have."""
        slots, found = 0, {}
        for column, room, tensor in zip(self.columns, self.rooms, tensors, strict=False):
            dim = 1 if column.kind == Kind.STACK else column.dim
            size = tensor.shape[dim] if tensor.dim() > dim else 0
            if room is not None and column.kind != Kind.PTR:
                found[room] = size
            elif column.kind == Kind.MASK:
                slots = size
        return max(slots, 1 + self.dummy), found

    def table(self, slots: int, capacities: dict[Room, int]) -> Table:
        most = [MAX_SAMPLES] * self._table.levels
        for room, capacity in capacities.items():
            counts = counts_of(self._table, room.level)
            least = int(counts.max()) if room.stacked and len(counts) else self._reserve(room)
            if capacity < least:
                name = self.columns[self.rooms.index(room)].name
                raise ValueError(f"{name} is padded to {capacity} rows, but needs {least} or more.")
            if not room.stacked:
                most[room.level] = min(most[room.level], capacity - least)
        for limit in self._limits:
            self._require_no_wrap(limit, slots, most[limit["level"]])
        pairs = zip(self.columns, self.rooms, strict=True)
        columns = [
            c if room is None else c._replace(capacity=capacities[room]) for c, room in pairs
        ]
        fitting = (*most, slots - self.dummy) if self._planned else ()
        return self._table._replace(columns=tuple(columns), slots=slots, most=fitting)

    def _own_room(self, column: Column) -> Room | None:
        """Outside a graph: `cu_seqlens` ends with the real total."""
        ragged = column.level != DENSE and column.has_data
        return Room(column.level, stacked=column.kind == Kind.STACK) if ragged else None

    def _reserve(self, room: Room) -> int:
        if room.measure is not None:
            return room.measure.reserve
        return int(any(room.level in column.shifts for column in self.columns))

    def _add_part(self, number: int, key: Any, fields: dict[str, Node], part: Node) -> None:
        if taken := [name for name in MASKS if name in fields]:
            raise ValueError(f"Padding adds {taken[0]}, which these graphs have. Rename theirs.")
        own = [m for m in self._measures if (m.graph, m.type) == (number, key)]
        for name, node in fields.items():
            for i in referred(node, Role.COLUMN):
                column = self.columns[i]
                follows = not column.has_data and name not in ("batch", "ptr")
                measure = self._measure(column, name.rpartition("_")[0] if follows else name, own)
                if measure is not None or column.level != DENSE:
                    level = column.level if measure is None else measure.level
                    self.columns[i], self.rooms[i] = (
                        column._replace(level=level),
                        Room(level, measure),
                    )
        rooms: dict[str, Room | None] = {f"{m.unit[:-1]}_mask": Room(m.level, m) for m in own}
        rooms |= {"graph_mask": None} if key is None else {}
        self.masks[id(part)] = {name: self._add_mask(name, room) for name, room in rooms.items()}

    def _measure(self, column: Column, key: str, own: list[Measure]) -> Measure | None:
        """What a column has a row for. Where the counts fit several things, its key tells."""
        named = (
            "edges" if "edge" in key else "nodes" if key in _NODE_KEYS or "node" in key else None
        )
        if column.level == DENSE:
            offsets = self._table.offsets
            fitting = [
                m for m in own if m.unit == named and bool((offsets[:, m.level].diff() == 1).all())
            ]
        else:
            fitting = [m for m in own if m.level == column.level]
        return next((m for m in fitting if m.unit == named), fitting[0] if fitting else None)

    def _add_mask(self, name: str, room: Room | None) -> int:
        nothing = torch.empty(0, dtype=torch.bool, device=self._table.device)
        self.columns.append(
            Column(name, nothing, DENSE if room is None else room.level, kind=Kind.MASK)
        )
        self.rooms.append(room)
        return len(self.columns) - 1

    def _require_no_wrap(self, limit: dict[str, Any], slots: int, most: int) -> None:
        """Device indices are never seen by the host, so no batch at all may wrap a narrow type."""
        steps, info = self._table.offsets[:, limit["level"]].diff(), torch.iinfo(limit["dtype"])
        lows, highs = limit["lows"].cpu(), limit["highs"].cpu()
        total = min(most, slots * max(int(steps.max()), 0))
        high = total + int(torch.where(lows <= highs, highs - steps, 0).max().clamp(min=0))
        low = min(int(lows.min()), 0) + slots * min(int(steps.min()), 0)
        if high > info.max or low < info.min:
            raise ValueError(
                f"In a padded batch {limit['name']} could be shifted to "
                f"{high if high > info.max else low}, but {limit['dtype']} holds {info.min} to "
                f"{info.max}. Store it as int64, or use a smaller budget."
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
