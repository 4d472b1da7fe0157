"""What each field of a recipe's node refers to, for code that checks, cuts or joins recipes."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

from .recipe import Node


class Role(enum.Enum):
    """A field that is None refers to nothing."""

    NODE = enum.auto()
    NODES = enum.auto()
    PARTS = enum.auto()  # of a graph: nodes of the kind "part", which they leave unsaid
    COLUMN = enum.auto()
    LEVEL = enum.auto()
    LEVELS = enum.auto()
    CONSTANT = enum.auto()  # a position in `objects`
    VALUES = enum.auto()  # the same, of a list with the user's value for each sample
    NOTES = enum.auto()  # the same, with a value of ours for each sample
    PLAIN = enum.auto()  # itself


ROLES: dict[str, dict[str, Role]] = {
    "column": {"column": Role.COLUMN},
    "objects": {"values": Role.VALUES, "mutable": Role.PLAIN, "tuple": Role.PLAIN},
    "list": {"items": Role.NODES, "type": Role.CONSTANT},
    "dict": {
        "keys": Role.CONSTANT,
        "items": Role.NODES,
        "like": Role.CONSTANT,
        "orders": Role.NOTES,
    },
    "sequences": {"items": Role.NODES, "flat": Role.PLAIN},
    "counts": {"level": Role.LEVEL},
    "starts": {"level": Role.LEVEL},
    "shifts": {"levels": Role.LEVELS, "shape": Role.PLAIN, "dtype": Role.PLAIN},
    "none": {},
    "graph": {
        "type": Role.CONSTANT,
        "parts": Role.PARTS,
        "orders": Role.NOTES,
        "slices": Role.NODE,
        "increments": Role.NODE,
    },
    "part": {"key": Role.CONSTANT, "values": Role.NODE, "counted": Role.PLAIN},
    "index": {"value": Role.NODE, "facts": Role.NOTES, "levels": Role.LEVELS},
    "sparse": {"values": Role.NODE, "dim": Role.PLAIN},
    "sparse starts": {"levels": Role.LEVELS},
}


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and all below it."""
    yield node
    for name, role in roles_of(node).items():
        if role in (Role.NODE, Role.NODES, Role.PARTS):
            for child in [node[name]] if role is Role.NODE else node[name]:
                yield from walk(child)


def roles_of(node: Node) -> dict[str, Role]:
    return ROLES[node.get("kind", "part")]


def referred(tree: Node, *roles: Role) -> list[Any]:
    """What the tree's fields of these roles refer to, in the order of a walk."""
    fields = ((node[name], role) for node in walk(tree) for name, role in roles_of(node).items())
    return [value for value, role in fields if role in roles and value is not None]


def graphs_in(tree: Node) -> list[Node]:
    """The `graph` nodes. A graph's place in this list is its number."""
    return [node for node in walk(tree) if node.get("kind") == "graph"]


def fields_of(part: Node, objects: list[Any]) -> dict[str, Node]:
    """The nodes of one part of a graph, by their keys."""
    values = part["values"]
    return dict(zip(objects[values["keys"]], values["items"], strict=True))
