"""Collates a store's batches at fixed shapes: into new tensors, or into those of `out`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..base.arguments import Indices, as_indices, lie_on_device
from ..kernels import cuda
from ..kernels.backend import Collator, Outputs
from ..kernels.draws import Draws
from ..kernels.order import Run
from ..kernels.table import Plan
from ..kernels.torch_internals import increment_versions
from ..kernels.words import as_words
from ..schema import nodes
from ..schema.origin import Origin
from ..schema.recipe import Packed
from . import batches, refill
from .budget import counts_of
from .layout import Axis, Layout


class Padder:
    """One padded table and its kernels."""

    def __init__(self, owner: Padders, slots: int, capacities: dict[Axis, int]) -> None:
        layout, (_, recipe) = owner.layout, owner.packed
        self.table = table = layout.table(slots, capacities)
        self.batch_size, self._collator = slots - layout.dummy, owner.collator.derived(table)
        self._has_objects = bool(recipe.object_names)
        self.outputs = [(c.name, c.dtype, table.fixed_shape(c)) for c in table.columns]
        shapes = [shape for _, _, shape in self.outputs]
        padding = batches.Padding(layout, owner.origin, shapes, owner.objects)
        self._assemble = padding.assembler(recipe.tree)
        self.plan = "The plan", torch.int64, table.plan_shape

    def collate(
        self,
        indices: Indices,
        each: Callable[[Tensor], Tensor] | None = None,
        draws: Draws | None = None,
    ) -> object:
        """Return a new batch, with every output passed through `each`."""
        if torch.compiler.is_dynamo_compiling():  # as in Store.collate
            return torch.compiler.disable(self.collate)(indices, each, draws)
        outputs, plan = self.run(as_indices(indices), False, None, draws)
        return self._assemble(outputs if each is None else list(map(each, outputs)), plan)

    def batches(self, run: Run) -> Iterator[object]:
        """Yield a new batch for each of a run's."""
        self._require_slots((min(run.batch_size, run.length),))
        return itertools.starmap(self._assemble, self._collator.batches(run))

    def run(
        self, indices: Tensor, on_device: bool, out: list[Tensor] | None, draws: Draws | None
    ) -> Outputs:
        self._require_slots(indices.shape)
        if on_device and not self._has_objects:
            if self.table.keeps_plan and cuda.is_capturing():
                self._require_room_for_any(len(indices))
            make, indices = self._collator.gather, indices.to(self.table.device)
        else:
            make, indices = self._collator.collate, indices.cpu()
        outputs, plan = make(indices, out, draws)
        if not indices.numel() and self.table.size:  # the store's first sample stands in
            like = list(map(torch.empty_like, outputs))
            make(indices.new_zeros(1), like, None)
            for column, output, rows in zip(self.table.columns, outputs, like, strict=False):
                if column.repeats:
                    as_words(output).copy_(as_words(rows))
        return outputs, plan

    def _require_room_for_any(self, count: int) -> None:
        """A replay cannot raise, and would go on with a batch that is all padding."""
        table = self.table
        for level, most in enumerate(table.most[:-1]):
            if (rows := int(counts_of(table, level).topk(min(count, table.size))[0].sum())) > most:
                name = next(column.name for column in table.columns if column.level == level)
                raise ValueError(
                    f"{count} samples may have {rows:,} rows of {name}, but out has room for "
                    f"{most:,}, and a CUDA graph could not raise when they do not fit. Take out "
                    f"from Loader(store, {count}, pad=True), with no max_nodes or max_edges."
                )

    def _require_slots(self, shape: Sequence[int]) -> None:
        if len(shape) != 1 or shape[0] > self.batch_size:
            raise ValueError(
                f"This padded batch takes up to {self.batch_size} indices in one dimension, not "
                f"{list(shape)}."
            )


class Padders:
    """A store's padders, by their shapes."""

    def __init__(
        self, packed: Packed, collator: Collator, origin: Origin, per_sample: list[str]
    ) -> None:
        """`per_sample` names the transforms that run in Python."""
        self._per_sample = per_sample
        self.packed, self.collator, self.origin = packed, collator, origin
        self._known: dict[tuple[object, ...], Padder] = {}

    def require_shapes(self) -> None:
        if self._per_sample:
            raise TypeError(
                f"{self._per_sample[0]} runs on each sample in Python, so a batch's shapes are not "
                "known ahead, as pad=, out=, max_nodes= and max_edges= need. Leave those out."
            )
        if self.packed.recipe.stores:
            raise TypeError(
                "A subset of a store is a column here, and makes its own batches. pad=, out= and "
                "budgets need all columns in one store: pack with copy=True."
            )

    @functools.cached_property
    def layout(self) -> Layout:
        self.require_shapes()
        return Layout(self.packed)

    @functools.cached_property
    def _rows(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        """Of a dense table: each output's name and dtype, and the shape of its rows."""
        table = self.packed.table
        return [(c.name, c.dtype, table.fixed_shape(c)) for c in table.columns]

    def of(self, slots: int, capacities: dict[Axis, int]) -> Padder:
        key = slots, frozenset(capacities.items())
        if key not in self._known:
            with torch.inference_mode(False):
                self._known[key] = Padder(self, slots, self.layout.adopted(capacities))
        return self._known[key]

    def objects(self, node: nodes.ObjectsNode) -> nodes.Assemble:
        """Return what makes a padded batch's list of these Python objects."""
        table, first = self.packed.table, None
        if table.size and node not in self._of_dummy_graphs:
            first = 0 if table.selection is None else int(table.selection[0])
        return batches.padded_objects(node, self.origin.context, first)

    @functools.cached_property
    def _of_dummy_graphs(self) -> set[nodes.ObjectsNode]:
        graphs = (graph for graph in self.origin.graphs if not isinstance(graph, nodes.DenseNode))
        return {n for g in graphs for n in nodes.walk(g) if isinstance(n, nodes.ObjectsNode)}

    def fill(self, indices: Indices, tensors: list[Tensor], draws: Draws | None) -> Plan | None:
        """Collate into the tensors of `Contents`, or raise and write none of them."""
        table, given = self.packed.table, as_indices(indices)
        on_device = lie_on_device(indices, table.device)
        if len(tensors) == len(table.columns):
            plan = self._fill_dense(given, on_device, tensors, draws)
        else:
            plan = self._fill_padded(given, on_device, tensors, draws)
        increment_versions(tensors)  # so that a pending backward() raises
        return plan

    def _fill_dense(
        self, indices: Tensor, on_device: bool, tensors: list[Tensor], draws: Draws | None
    ) -> Plan | None:
        table, recipe = self.packed
        if any(extent >= 0 for column in table.columns for _, extent in table.shape(column)):
            raise TypeError(
                "Graphs and sequences differ in shape, so out must be from a Loader with pad=True."
            )
        if recipe.per_sample and indices.dim() != 1:
            raise ValueError(
                f"Python objects take indices of shape [B], not {list(indices.shape)}."
            )
        refill.require_tensors(table, tensors)
        wanted = [(name, dtype, (*indices.shape, *row)) for name, dtype, row in self._rows]
        refill.check(table, tensors, wanted, indices, self.collator.alignment)
        if on_device:
            return self.collator.gather(indices.to(table.device).view(-1), tensors, draws)[1]
        return self.collator.collate(indices.cpu().view(-1), tensors, draws)[1]

    def _fill_padded(
        self, indices: Tensor, on_device: bool, tensors: list[Tensor], draws: Draws | None
    ) -> Plan | None:
        layout = self.layout
        count, graphs = len(layout.columns), len(self.origin.graphs)
        plans = len(tensors) - count
        if not bool(graphs) <= plans <= graphs:
            raise TypeError(
                "out lacks a mask, or has one too many, for a padded batch of this store."
            )
        refill.require_tensors(self.packed.table._replace(columns=tuple(layout.columns)), tensors)
        padder = self.of(*layout.measured(tensors))
        table = padder.table
        refill.check(
            table, tensors, padder.outputs + [padder.plan] * plans, indices, self.collator.alignment
        )
        outputs = tensors[: count + 1]
        if table.keeps_plan and not plans:  # only a graph has somewhere to keep their plan
            outputs = [
                *outputs,
                torch.empty(padder.plan[2], dtype=torch.int64, device=table.device),
            ]
        _, plan = padder.run(indices, on_device, outputs, draws)
        for other in tensors[count + 1 :]:
            other.copy_(tensors[count])
        return plan
