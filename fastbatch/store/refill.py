"""`out=`: collates into the tensors of a batch, or raises and writes none of them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..base.arguments import Indices, as_indices, lie_on_device
from ..kernels import cuda
from ..kernels.table import Plan, Table
from ..kernels.torch_internals import increment_versions
from ..stages.padding import contents
from ..stages.padding.batches import padded_objects
from ..stages.padding.budget import counts_of
from ..stages.padding.contents import Contents
from ..stages.padding.padder import Padder
from .engine import Engine


def contents_of(engine: Engine, out: object) -> Contents:
    return Contents(engine.recipe.objects).read(engine.recipe.tree, out)


def refill(engine: Engine, indices: Indices, out: object) -> object:
    engine.staged.require_fixed_shapes()
    found = contents_of(engine, out)
    plan = fill(engine, indices, found.tensors(len(engine.table.columns)))
    found.belong_to(engine.origin)
    for node, parent, key in found.lists:
        items = padded_objects(node, engine.table, engine.origin)([], plan)
        if isinstance(parent[key], list):
            parent[key][:] = items
        else:
            parent[key] = items
    return out


def fill(engine: Engine, indices: Indices, tensors: list[Tensor]) -> Plan | None:
    """The same for the tensors of `Contents`."""
    into = _dense if len(tensors) == len(engine.table.columns) else _padded
    plan = into(engine, indices, tensors)
    increment_versions(tensors)  # so that a pending backward() raises
    return plan


def _dense(engine: Engine, indices: Indices, tensors: list[Tensor]) -> Plan | None:
    table, given = engine.table, as_indices(indices)
    if any(extent >= 0 for column in table.columns for _, extent in table.shape(column)):
        raise TypeError(
            "Graphs and sequences differ in shape, so out must be from a Loader with pad=True."
        )
    if given.dim() != 1:
        engine.require_shape(given.shape)
    contents.require_tensors(table, tensors)
    wanted = [(name, dtype, (*given.shape, *row)) for name, dtype, row in engine.shapes]
    contents.check(table, tensors, wanted, given, engine.collator.alignment)
    return engine.outputs(indices, engine.draws_for(indices), tensors)[1]


def _padded(engine: Engine, indices: Indices, tensors: list[Tensor]) -> Plan | None:
    layout, given = engine.layout, as_indices(indices)
    count, graphs = len(layout.columns), len(engine.origin.graphs)
    plans = len(tensors) - count
    if not bool(graphs) <= plans <= graphs:
        raise TypeError("out lacks a mask, or has one too many, for a padded batch of this store.")
    contents.require_tensors(engine.table._replace(columns=tuple(layout.columns)), tensors)
    padded = engine.then(Padder.of(layout, *layout.measured(tensors)))
    table, outputs = padded.table, tensors[: count + 1]
    wanted = [*padded.shapes, *[("The plan", torch.int64, table.plan_shape)] * plans]
    contents.check(table, tensors, wanted, given, engine.collator.alignment)
    if table.keeps_plan:
        if not plans:  # only a graph has somewhere to keep it
            outputs.append(torch.empty(table.plan_shape, dtype=torch.int64, device=table.device))
        if lie_on_device(indices, table.device) and cuda.is_capturing():
            _require_room_for_any(table, given.numel())
    _, plan = padded.outputs(indices, engine.draws_for(indices), outputs)
    for other in tensors[count + 1 :]:
        other.copy_(tensors[count])
    return plan


def _require_room_for_any(table: Table, count: int) -> None:
    """A replay cannot raise, and would go on with a batch that is all padding."""
    for level, most in enumerate(table.most[:-1]):
        if (rows := int(counts_of(table, level).topk(min(count, table.size))[0].sum())) > most:
            name = next(column.name for column in table.columns if column.level == level)
            raise ValueError(
                f"{count} samples may have {rows:,} rows of {name}, but out has room for {most:,}, "
                "and a CUDA graph could not raise when they do not fit. Take out from "
                f"Loader(store, {count}, pad=True), with no max_nodes or max_edges."
            )
