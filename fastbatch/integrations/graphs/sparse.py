"""Sparse tensors of torch and of torch-sparse.

A block-diagonal matrix is only its indices and values, joined and shifted like any other columns.
What PyG joins along one dimension stays on the host, where PyG does that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import torch_sparse
from torch_geometric.utils import sparse

from ...base.arguments import as_indices, running_sum
from ...kernels.cpu import HOST
from ...kernels.table import Column, Plan
from ...kernels.torch_internals import sparse_parts
from ...schema.builder import Builder
from ...schema.graph_support import Fields
from ...schema.nodes import (
    Assemble,
    BlockDiagonalNode,
    Node,
    SparseNode,
    SparseStartsNode,
)
from ...schema.recipe import Context, compile_node
from ...sources import tensors
from ...sources.shifts import shifted_by
from .fields import NONE, Field
from .pyg_internals import sparse_storage_parts

_TORCH_SPARSE = "torch-sparse"
# The parts of each of torch's layouts, in torch-sparse's words.
_PARTS = {
    "sparse_coo": ("indices", "value"),
    "sparse_csr": ("rowptr", "col", "value"),
    "sparse_csc": ("colptr", "row", "value"),
}
# What a part counts, and so is shifted by.
_SHIFTS = {
    "indices": ("rows", "columns"),
    "row": ("rows",),
    "col": ("columns",),
    **dict.fromkeys(("rowptr", "colptr", "csr2csc", "csc2csr"), ("values",)),
}


def sparse_field(
    builder: Builder, name: str, values: list[Any], dim: int | tuple[int, ...]
) -> Field:
    if isinstance(values[0], Tensor):
        tensors.require_same(name, values, lambda value: (value.layout, value.dtype))
    for i, value in enumerate(values):
        native = isinstance(value, Tensor)
        if value.requires_grad if native else value.requires_grad():
            raise ValueError(f"{name} of sample {i} requires grad. Pass it detached.")
        builder.found_on(name, value.device if native else value.device())
    dims, layout = [dim] if isinstance(dim, int) else list(dim), _layout_of(values[0])
    counts = [[value.size(d) for value in values] for d in dims]
    levels = [builder.level(running_sum(each)) for each in counts]
    slices = SparseStartsNode(tuple(levels))
    if dims == [0, 1] and layout is not None:
        joined = _block_diagonal(builder, name, values, layout, levels)
        return Field(joined, slices, NONE, lambda kind: NONE)
    if isinstance(values[0], Tensor):
        try:
            sparse.cat([values[0].cpu()] * 2, dim)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"{name} is a sparse tensor of shape {list(values[0].shape)}, which PyG cannot "
                f"join along {dim}. Store it dense, or name it in exclude_keys."
            ) from error
    kept = builder.objects(name, [value.cpu().clone() for value in values], copied=True)
    node = SparseNode(kept, dim if isinstance(dim, int) else tuple(dims))
    return Field(node, slices, NONE, lambda kind: NONE)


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


def _layout_of(value: Any) -> str | None:
    """None for what is no plain matrix."""
    if not isinstance(value, Tensor):
        return _TORCH_SPARSE
    layout = str(value.layout).removeprefix("torch.")
    return layout if layout in _PARTS and value.dim() - value.dense_dim() == 2 else None


def _block_diagonal(
    builder: Builder, name: str, values: list[Any], layout: str, sizes: list[int]
) -> Node:
    if layout == _TORCH_SPARSE:
        each = sparse_storage_parts(name, values)
        counts = [value.nnz() for value in values]
    else:
        each = dict(zip(_PARTS[layout], zip(*map(sparse_parts, values), strict=True), strict=True))
        counts = list(map(len, each["value"]))
    levels = {"rows": sizes[0], "columns": sizes[1], "values": builder.level(running_sum(counts))}
    columns = {}
    for key, parts in each.items():
        own, closed, units = f"{name}.{key}", key.endswith("ptr"), _SHIFTS.get(key, ())
        if units and len({part.dtype for part in parts}) > 1:  # as PyG's `cat` would
            parts = [part.long() for part in parts]
        rows = [part[:-1] for part in parts] if closed else parts
        data, dim, offsets = tensors.concatenate(builder, own, rows, int(key == "indices"))
        column = Column(own, data, builder.level(offsets), dim, closed=closed)
        if closed:
            _require_pointers(own, parts, counts)

        def outside(lane: int, index: int, count: int, units: tuple[str, ...] = units) -> str:
            return f"index {index}, but that matrix has {count} {units[lane]}."

        if units:
            shifts = [levels[unit] for unit in units]
            column = shifted_by(builder, column, offsets, shifts, None if closed else outside)
        columns[key] = builder.column(column)
    if layout == "sparse_coo":
        sizes = [*sizes, builder.level(running_sum([int(not v.is_coalesced()) for v in values]))]
    return BlockDiagonalNode(builder.mapping(columns), layout, tuple(sizes))


def _require_pointers(name: str, parts: Sequence[Tensor], counts: list[int]) -> None:
    """Each sample's must rise from 0 to its number of values."""
    pointers, offsets = torch.cat(tuple(parts)).cpu(), running_sum(list(map(len, parts)))
    falls = pointers.diff(prepend=pointers[:1]) < 0
    falls[offsets[:-1]] = pointers[offsets[:-1]] != 0
    falls[offsets[1:] - 1] |= pointers[offsets[1:] - 1] != as_indices(counts)
    if falls.any():
        at = int(torch.searchsorted(offsets, falls.nonzero()[0], right=True)) - 1
        raise ValueError(f"{name} of sample {at} does not rise from 0 to its {counts[at]} values.")


def block_diagonal_assembler(node: BlockDiagonalNode, context: Context) -> Assemble:
    """No constructor looks at the indices, which would wait for the device."""
    values, (rows, columns, *uncoalesced) = compile_node(node.values, context), node.levels

    def coo(parts: Fields, size: tuple[int, ...], totals: Any) -> Tensor:
        coalesced = None if totals[uncoalesced[0]] else True
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["value"],
            size,
            device=context.device,
            check_invariants=False,
            is_coalesced=coalesced,
        )

    def compressed(parts: Fields, size: tuple[int, ...], totals: Any) -> Tensor:
        pointers, indices, data = parts.values()
        return torch.sparse_compressed_tensor(
            pointers,
            indices,
            data,
            size,
            layout=layout,
            device=context.device,
            check_invariants=False,
        )

    def storage(parts: Fields, size: tuple[int, ...], totals: Any) -> object:
        made = torch_sparse.SparseStorage(
            **parts, sparse_sizes=size[:2], is_sorted=True, trust_data=True
        )
        return torch_sparse.SparseTensor.from_storage(made)

    layout = getattr(torch, node.layout, None)
    make = {
        "sparse_coo": coo,
        "sparse_csr": compressed,
        "sparse_csc": compressed,
        _TORCH_SPARSE: storage,
    }[node.layout]

    def assemble(outputs: list[Tensor], plan: Plan) -> object:
        parts, totals = values(outputs, plan), plan.totals
        dense = parts["value"].shape[1:] if "value" in parts else ()
        return make(parts, (totals[rows], totals[columns], *dense), totals)

    return assemble
