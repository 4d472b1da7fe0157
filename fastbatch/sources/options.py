"""The one check that each of `pack`'s options has found something to act on."""

from __future__ import annotations

import reprlib
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ..kernels.table import DENSE
from ..schema.builder import Builder
from ..schema.nesting import tables_of
from ..schema.nodes import Node, TransformNode, walk
from ..schema.recipe import Packed
from ..stages.transforms.known import is_for_graphs, is_known


def left_out(builder: Builder, keys: Iterable[Hashable]) -> set[Hashable]:
    """Those of a mapping's or a table's keys that `exclude_keys` names.

    As for PyG's loader, a key that the graphs beside them have is meant to be the graphs'.
    """
    options, met = builder.options, builder.met
    if not options.exclude_keys or options.pyg_collation:
        return set()
    found = (set(keys) & options.exclude_keys) - met.graph_keys
    met.excluded |= found
    return found


def note_graph(builder: Builder, graph: Any) -> None:
    """`graph` is one of the dataset's."""
    builder.met.graphs = True
    builder.met.graph_keys.update(graph.keys())


def require_used(builder: Builder, tree: Node) -> None:
    """Call this when the whole dataset has been added. Graphs may lack a key, as for PyG."""
    options, met = builder.options, builder.met
    transforms = [node for node in walk(tree) if isinstance(node, TransformNode)]
    # A transform that makes graphs or dicts in Python collates them by these options itself.
    steps = [step for node in transforms for step in builder.kept(node.steps)]
    graphs = met.graphs or any(is_for_graphs(step) or not is_known(step) for step in steps)
    has = f"only {reprlib.repr([*met.keys])}" if met.keys else "no keys"
    if not graphs and not options.pyg_collation:
        if options.follow_batch:
            raise ValueError("follow_batch is for graphs, and this dataset has none. Leave it out.")
        if unused := options.exclude_keys - met.excluded:
            raise ValueError(
                f"exclude_keys has the key {min(unused, key=str)!r}, but the dataset has {has}. It "
                "acts on graphs, dicts, dataclasses and tables."
            )
    for key, _ in options.paddings:
        if key in met.padded or key in met.numbers or key in met.excluded:
            continue
        if key in met.keys:
            fault = "it is no dict's column of sequences of numbers. Leave it out"
        elif transforms:
            fault = "a transform that runs for each batch hides it. Pad in batch_transform="
        else:
            fault = f"the dataset has {has}{'. For a tuple, use Ragged' * (not met.keys)}"
        raise ValueError(f"pad_values has the key {key!r}, but {fault}.")


def require_images(packed: Packed, memory_format: torch.memory_format | None) -> None:
    """`packed` has its transforms worked in, and none of them is left to Python."""
    columns = (column for table in tables_of(packed) for column in table.columns)
    if memory_format == torch.channels_last and not any(
        column.level == DENSE and len(column.shape) == 4 for column in columns
    ):
        raise ValueError(
            "memory_format=torch.channels_last is for images [B, C, H, W], and these batches have "
            "none. Leave it out, or give each image a dimension for its channels."
        )
