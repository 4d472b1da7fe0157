"""Gives a packed dataset's columns, levels and objects other numbers, wherever they are named."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from . import nodes, overflow
from .nodes import Node, Role
from .recipe import Packed

Renumber = Callable[[int], int]


def renumbered(packed: Packed, column: Renumber, level: Renumber, kept: Renumber) -> Packed:
    """Only the references change. The caller moves what they refer to."""

    def of_level(number: Any) -> Any:
        return number if number is None or number < 0 else level(number)

    def field(role: Role, value: Any) -> object:
        if role is Role.LEVELS:
            return tuple([*map(of_level, value)])
        if not isinstance(value, int) or role is Role.PLAIN:
            return value
        return (of_level if role is Role.LEVEL else column if role is Role.COLUMN else kept)(value)

    def change(node: Node) -> Node:
        fields = {name: field(role, value) for name, role, value in nodes.fields_of(node)}
        return dataclasses.replace(node, **fields)

    table, recipe = packed
    columns = tuple(
        [
            c._replace(
                level=of_level(c.level),
                shifts=tuple([*map(of_level, c.shifts)]),
                side=of_level(c.side),
            )
            for c in table.columns
        ]
    )
    limits = [limit._replace(level=level(limit.level)) for limit in recipe.limits]
    tree = nodes.mapped(recipe.tree, change)
    return Packed(table._replace(columns=columns), recipe._replace(tree=tree, limits=limits))


def pruned(packed: Packed) -> Packed:
    """Return the same without the columns, levels and objects that its tree does not need."""
    table, recipe = packed
    used = sorted(set(nodes.referred(recipe.tree, Role.COLUMN)))
    columns = tuple([table.columns[i] for i in used])
    named = {
        *nodes.referred(recipe.tree, Role.LEVEL),
        *(level for each in nodes.referred(recipe.tree, Role.LEVELS) for level in each),
        *(level for c in columns for level in (c.level, c.side, *c.shifts)),
    }
    levels = [level for level in range(table.levels) if level in named]
    kept = set(nodes.referred(recipe.tree, Role.CONSTANT, Role.VALUES, Role.NOTES))
    recipe = recipe._replace(
        objects=[value if i in kept else None for i, value in enumerate(recipe.objects)],
        limits=[limit for c in columns for limit in overflow.of_column(c, recipe.limits)],
    )
    table = table._replace(columns=columns, offsets=table.offsets[:, levels])
    return renumbered(Packed(table, recipe), used.index, levels.index, int)
