"""PyG's special tensors: `EdgeIndex` and `Index`, with their sizes and order, and sparse ones."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.typing import torch_sparse
from torch_geometric.utils import sparse

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from ..kernels.table import Plan
from ..packing import tensors
from ..schema.builder import Builder
from ..schema.nodes import Assemble, IndexNode, ShiftsNode, SparseNode, SparseStartsNode
from ..schema.recipe import Context, compile_node, starts_of
from .fields import NONE, Field
from .pyg_internals import joined_edge_index, joined_index, unwrapped


class Facts(NamedTuple):
    """One sample's metadata, and what decides whether a batch is sorted.

    An `Index` has one row. A recipe keeps these as plain tuples.
    """

    length: int
    sizes: tuple[int | None, ...]  # for each row
    sorted_row: int | None  # the row that it claims to be sorted by
    undirected: bool
    rising: tuple[bool, ...]  # whether each row really is sorted
    firsts: list[int]  # each row's first value, if there is one
    lasts: list[int]


def index_field(builder: Builder, name: str, values: list[EdgeIndex | Index], bare: Field) -> Field:
    """Wrap the field that was made of these values' bare tensors."""
    assert isinstance(bare.increments, ShiftsNode)
    rows, shape = values[0].dim(), list(bare.increments.shape)
    if torch.Size(shape).numel() > 1 and shape != [2, 1]:
        raise ValueError(f"__inc__ gives shape {shape} for {name}, which would lose its sizes.")
    levels = bare.increments.levels or (None,)
    builder.per_sample = True
    facts = builder.keep([tuple(_facts(value)) for value in values])
    return bare._replace(value=IndexNode(bare.value, facts, levels * (rows // len(levels))))


def _facts(value: EdgeIndex | Index) -> Facts:
    data = torch.atleast_2d(unwrapped(value))
    rising = tuple((data.diff() >= 0).all(1).tolist())
    ends = data[:, :1].flatten().tolist(), data[:, -1:].flatten().tolist()
    if isinstance(value, Index):
        return Facts(
            len(value), (value.dim_size,), 0 if value.is_sorted else None, False, rising, *ends
        )
    row = {"row": 0, "col": 1}.get(value.sort_order)
    return Facts(data.shape[1], tuple(value.sparse_size()), row, value.is_undirected, rising, *ends)


def index_assembler(node: IndexNode, context: Context) -> Assemble:
    value, known = compile_node(node.value, context), context.objects[node.facts]
    levels = node.levels

    def assemble(outputs: list[Tensor], plan: Plan) -> EdgeIndex | Index:
        facts = list(map(Facts._make, plan.take(known)))
        shifts = [[0] * len(facts) if at is None else starts_of(plan, at)[:-1] for at in levels]
        sizes = [
            [
                None if (n := f.sizes[row]) is None else n + s
                for f, s in zip(facts, own, strict=True)
            ]
            for row, own in enumerate(shifts)
        ]
        totals = tuple(None if None in own else max([0, *filter(None, own)]) for own in sizes)
        row = facts[0].sorted_row if facts else None
        if row is not None and not _rises(facts, shifts[row], row):
            row = None
        data, lengths = value(outputs, plan), [f.length for f in facts]
        if len(levels) == 1:
            claims = [f.sorted_row is not None for f in facts]
            return joined_index(data, totals[0], row is not None, (lengths, sizes[0], claims))
        undirected = [f.undirected and a == b for f, a, b in zip(facts, *shifts, strict=True)]
        each = lengths, list(zip(*sizes, strict=True)), [f.sorted_row for f in facts], undirected
        return joined_edge_index(data, totals, row, each)

    return assemble


def _rises(facts: list[Facts], shifts: list[int], row: int) -> bool:
    """Whether that row of the batch is sorted, without a look at the device."""
    pairs = [(f, shift) for f, shift in zip(facts, shifts, strict=True) if f.length]
    return all(f.rising[row] for f in facts) and all(
        a.lasts[row] + a_shift <= b.firsts[row] + b_shift
        for (a, a_shift), (b, b_shift) in itertools.pairwise(pairs)
    )


def sparse_field(
    builder: Builder, name: str, values: list[Any], dim: int | tuple[int, ...]
) -> Field:
    """Keep each graph's sparse tensor on the host."""
    if isinstance(values[0], Tensor):
        tensors.require_same(name, values, lambda value: (value.layout, value.dtype))
    for i, value in enumerate(values):
        native = isinstance(value, Tensor)
        if value.requires_grad if native else value.requires_grad():
            raise ValueError(f"{name} of sample {i} requires grad. Pass it detached.")
        builder.found_on(name, value.device if native else value.device())
    if isinstance(values[0], Tensor):
        try:
            sparse.cat([values[0].cpu()] * 2, dim)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"{name} is a sparse tensor of shape {list(values[0].shape)}, which PyG cannot "
                f"join along {dim}. Store it dense, or name it in exclude_keys."
            ) from error
    dims = [dim] if isinstance(dim, int) else list(dim)
    counts = [[value.size(d) for value in values] for d in dims]
    levels = [builder.level(running_sum(each)) for each in counts]
    kept = builder.objects(name, [value.cpu().clone() for value in values], copied=True)
    node = SparseNode(kept, dim if isinstance(dim, int) else tuple(dims))
    return Field(node, SparseStartsNode(tuple(levels)), NONE, lambda kind: NONE)


def sparse_assembler(node: SparseNode, context: Context) -> Assemble:
    values, device = compile_node(node.values, context), context.device

    def assemble(outputs: list[Tensor], plan: Plan) -> object:
        parts = values(outputs, plan)
        if not parts:
            raise ValueError("Graphs with a sparse field make no empty batch. Pass an index.")
        with HOST:  # whatever the default device is
            joined = (sparse if isinstance(parts[0], Tensor) else torch_sparse).cat(parts, node.dim)
        return (joined.clone() if len(parts) == 1 else joined).to(device)

    return assemble
