"""A joined tensor and its graphs' increments -> a shifted column, checked."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ...base.arguments import running_sum
from ...kernels import cpu
from ...kernels.table import Column, dtype_name
from ...schema.builder import Builder
from ...schema.nodes import ShiftsNode
from ...sources.shifts import shifted_by

NO_SHIFTS = ShiftsNode((), (), "int64")


def shifted(
    builder: Builder, key: str, column: Column, offsets: Tensor, increments: Tensor
) -> tuple[Column, ShiftsNode]:
    """Apply `increments`, which is `[N, ...]`: what `__inc__` gives for each graph.

    Returns the column, and the node for its entry in a batch's increments.
    """
    name, shape = column.name, list(increments.shape[1:])
    node = ShiftsNode((), tuple(shape), dtype_name(increments.dtype))
    written, column = column, _as_edges(column, offsets) if key == "edge_index" else column
    if column is not written:
        builder.repairs(
            f"{name} is {written.data.dtype}, or has an empty value with one dimension",
            'Write "no edges" as torch.empty(2, 0, dtype=torch.long).',
        )
    lanes = _lanes(column, shape)
    if shape:  # PyG then adds even zeros, under torch's type promotion
        column = column._replace(data=column.data + increments.new_zeros([1] * len(shape)))
    # Edges among graphs that all have no nodes still need their check.
    if not increments.any() and (shape or key != "edge_index"):
        return column, node
    if increments.is_floating_point() or increments.is_complex():
        raise TypeError(f"__inc__ gives {increments.dtype} for {name}. It must give integers.")
    if column.data.dtype not in cpu.NUMBERS:
        raise TypeError(
            f"{name} is shifted from graph to graph, which {column.data.dtype} does not allow. "
            "If it is no index, rename it or override __inc__; if it is one, store it as int64."
        )
    steps = increments.reshape(builder.count, -1).long().unbind(1)
    levels = [builder.level(running_sum(step)) for step in steps]
    node, own = dataclasses.replace(node, levels=tuple(levels)), [levels[i] for i in lanes]
    if column.data.is_floating_point():
        return column._replace(shifts=tuple(own)), node

    def outside(lane: int, index: int, count: int) -> str | None:
        if len(lanes) > 1 and not steps[lanes[lane]].any():  # it is not shifted at all
            return None
        return (
            f"node {index}, but that graph has {count} nodes, so the edge would join two graphs of "
            "a batch. Fix the edge, or set num_nodes; for a bipartite graph, override __inc__."
        )

    return shifted_by(builder, column, offsets, own, outside if key == "edge_index" else None), node


def _as_edges(column: Column, offsets: Tensor) -> Column:
    """Undo what one `torch.tensor([])` does to a whole `edge_index`.

    An `InMemoryDataset` has promoted all of it to float by now, and a slice may lack the culprit.
    """
    if column.data.shape == (0,):
        column = column._replace(data=column.data.view(2, 0), dim=1)
    if not column.data.is_floating_point():
        return column
    whole = column.data.long()
    if (wrong := whole != column.data).any():
        row = wrong.nonzero()[:, column.dim].min()
        sample = int(torch.searchsorted(offsets, row, right=True)) - 1
        raise ValueError(f"{column.name} of sample {sample} holds numbers that are not whole.")
    return column._replace(data=whole)


def _lanes(column: Column, shape: list[int]) -> list[int]:
    """Which number of an increment shifts each value of a row. One entry stands for all."""
    row = [*column.data.shape]
    row[column.dim] = 1
    sizes = zip(reversed(shape), reversed(row), strict=False)
    if len(shape) > len(row) or any(ours not in (1, theirs) for ours, theirs in sizes):
        raise ValueError(
            f"__inc__ gives shape {shape} for {column.name}, which does not broadcast to {row}, "
            "the shape of one of its rows."
        )
    numbers = torch.Size(shape).numel()
    if numbers == 1:
        return [0]
    return torch.arange(numbers, device="cpu").view(shape).expand(row).flatten().tolist()
