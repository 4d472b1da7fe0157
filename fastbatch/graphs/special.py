"""PyG's special tensors: `EdgeIndex` and `Index`, which carry sizes and an order, and sparse ones.

An `index` node wraps the `value` of a column. `facts` has a `Facts` for each sample, as a plain
tuple, and `levels` the level that shifts each row. A `sparse` node has the samples' own tensors as
`values`; PyG joins them along `dim` on the host, outside the kernel. Its `sparse starts` are the
running sums of `levels`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index, edge_index, index
from torch_geometric.typing import torch_sparse
from torch_geometric.utils import sparse

from ..base.arguments import running_sum
from ..kernels.cpu import HOST
from ..packing import tensors
from ..schema.builder import Builder
from ..schema.recipe import Assemble, Context, Node, compile_node, starts_of
from .fields import NONE, Field


class Facts(NamedTuple):
    """One sample's metadata, and what decides whether a batch is sorted. An `Index` has one row."""

    length: int
    sizes: tuple[int | None, ...]  # for each row
    sorted_row: int | None  # the row that it claims to be sorted by
    undirected: bool
    rising: tuple[bool, ...]  # whether each row really is sorted
    firsts: list[int]  # each row's first value, if there is one
    lasts: list[int]


def index_field(builder: Builder, name: str, values: list[Any], bare: Field) -> Field:
    """Wrap the field that was made of these values' bare tensors."""
    rows, shape = values[0].dim(), bare.increments["shape"]
    if torch.Size(shape).numel() > 1 and shape != [2, 1]:
        raise ValueError(f"__inc__ gives shape {shape} for {name}, which would lose its sizes.")
    levels = bare.increments["levels"] or [None]
    builder.per_sample = True
    node = {
        "kind": "index",
        "value": bare.value,
        "facts": builder.keep([tuple(_facts(value)) for value in values]),
        "levels": levels * (rows // len(levels)),
    }
    return bare._replace(value=node)


def _facts(value: Any) -> Facts:
    data = torch.atleast_2d(value._data)
    rising = tuple((data.diff() >= 0).all(1).tolist())
    ends = data[:, :1].flatten().tolist(), data[:, -1:].flatten().tolist()
    if isinstance(value, Index):
        return Facts(
            len(value), (value.dim_size,), 0 if value.is_sorted else None, False, rising, *ends
        )
    row = {"row": 0, "col": 1}.get(value.sort_order)
    return Facts(data.shape[1], tuple(value.sparse_size()), row, value.is_undirected, rising, *ends)


def _index(node: Node, context: Context) -> Assemble:
    value, known = compile_node(node["value"], context), context.objects[node["facts"]]
    levels = node["levels"]

    def assemble(outputs: list[Tensor], plan: Any) -> Any:
        facts: list[Any] = list(map(Facts._make, plan.take(known)))
        shifts = [[0] * len(facts) if at is None else starts_of(plan, at)[:-1] for at in levels]
        sizes: list[list[Any]] = [
            [
                None if f.sizes[row] is None else f.sizes[row] + s
                for f, s in zip(facts, own, strict=True)
            ]
            for row, own in enumerate(shifts)
        ]
        totals = tuple(None if None in own else max([0, *own]) for own in sizes)
        row = facts[0].sorted_row if facts else None
        if row is not None and not _rises(facts, shifts[row], row):
            row = None
        wrap = _as_index if len(levels) == 1 else _as_edge_index
        return wrap(value(outputs, plan), facts, shifts, sizes, totals, row)

    return assemble


def _rises(facts: list[Facts], shifts: list[int], row: int) -> bool:
    """Whether that row of the batch is sorted, without a look at the device."""
    pairs = [(f, shift) for f, shift in zip(facts, shifts, strict=True) if f.length]
    return all(f.rising[row] for f in facts) and all(
        a.lasts[row] + a_shift <= b.firsts[row] + b_shift
        for (a, a_shift), (b, b_shift) in itertools.pairwise(pairs)
    )


def _as_index(
    data: Tensor, facts: list[Facts], shifts: Any, sizes: Any, totals: Any, row: int | None
) -> Any:
    out = Index(data, dim_size=totals[0], is_sorted=row is not None)
    claims = [f.sorted_row is not None for f in facts]
    out._cat_metadata = index.CatMetadata([f.length for f in facts], sizes[0], claims)
    return out


def _as_edge_index(
    data: Tensor, facts: list[Facts], shifts: Any, sizes: Any, totals: Any, row: int | None
) -> Any:
    orders = {0: edge_index.SortOrder.ROW, 1: edge_index.SortOrder.COL, None: None}
    undirected = [f.undirected and a == b for f, a, b in zip(facts, *shifts, strict=True)]
    out = EdgeIndex(data)
    out._sparse_size, out._sort_order, out._is_undirected = totals, orders[row], all(undirected)
    out._cat_metadata = edge_index.CatMetadata(
        nnz=[f.length for f in facts],
        sparse_size=list(zip(*sizes, strict=True)),
        sort_order=[orders[f.sorted_row] for f in facts],
        is_undirected=undirected,
    )
    return out


def sparse_field(builder: Builder, name: str, values: list[Any], dim: Any) -> Field:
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
    node = {"kind": "sparse", "values": kept, "dim": dim if isinstance(dim, int) else dims}
    return Field(node, {"kind": "sparse starts", "levels": levels}, NONE, lambda kind: NONE)


def _sparse(node: Node, context: Context) -> Assemble:
    values, device = compile_node(node["values"], context), context.device
    dim = node["dim"] if isinstance(node["dim"], int) else tuple(node["dim"])

    def assemble(outputs: list[Tensor], plan: Any) -> Any:
        parts = values(outputs, plan)
        if not parts:
            raise ValueError("Graphs with a sparse field make no empty batch. Pass an index.")
        with HOST:  # whatever the default device is
            joined = (sparse if isinstance(parts[0], Tensor) else torch_sparse).cat(parts, dim)
        return (joined.clone() if len(parts) == 1 else joined).to(device)

    return assemble


def _sparse_starts(node: Node, context: Context) -> Assemble:
    levels = node["levels"]

    def starts(outputs: list[Tensor], plan: Any) -> Tensor:
        columns = [starts_of(plan, level) for level in levels]
        return torch.tensor(list(zip(*columns, strict=True)), device=HOST)

    return starts


ASSEMBLERS: dict[str, Callable[[Node, Context], Assemble]] = {
    "index": _index,
    "sparse": _sparse,
    "sparse starts": _sparse_starts,
}
