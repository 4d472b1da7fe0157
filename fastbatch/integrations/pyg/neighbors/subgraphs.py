"""The stage that turns a batch of seeds into PyG's batch around them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ....base import backends
from ....kernels import cuda
from ....kernels.cpu import HOST
from ....kernels.neighbors import Counts, Sampled, Subgraph, with_dummies
from ....kernels.table import Plan
from ....schema.graph_support import Fields
from ....schema.recipe import assembler
from ....stages.stage import Request, Staged, in_python
from ...graphs.pyg_internals import fields_by_type
from .fields import Features, versions_of
from .seeds import Columns, LinkSeeds, NodeSeeds, Room
from .structure import Placement, Structure, name_of


class Subgraphs:
    data: Any
    transform: Callable[[Any], Any] | None = None
    _followed: tuple[object, Any] | None = None  # the graph's versions, and a copy of it

    def __init__(
        self, structure: Structure, seeds: NodeSeeds | LinkSeeds, placement: Placement, pad: bool
    ) -> None:
        self.structure, self.seeds, self.placement, self.pad = structure, seeds, placement, pad
        self.backend, self._sampler = backends.start(
            placement.backend, placement.device, lambda k: k.NeighborSampler(structure.graph)
        )
        self.features = Features(structure, placement, pad)
        self.limits: tuple[int, int] | None = None  # of padded batches: samples, repeated seeds
        self._room: tuple[Room, Counts] | None = None
        self._none = torch.empty(0, dtype=torch.int64, device=HOST)

    def follow(self, again: bool = False) -> None:
        """Take the graph's fields as they are now. With `again`, even if no edit shows."""
        data, nodes, edges = self.data, self.structure.node_types, self.structure.edge_types
        masks = [*((k, "node_mask") for k in nodes), *((k, "edge_mask") for k in edges)]
        typed = fields_by_type(data)
        for kind, key in masks if self.pad else ():
            if key in typed.get(kind, ()):
                raise ValueError(f"pad=True sets {key}, so rename {name_of(kind, key)}.")
        replaced = {*self.seeds.keys(self.pad), *[(None, "batch")] * (nodes == [None])}
        with torch.inference_mode(False):
            self.features.follow(data, replaced, again)
        # The copy keeps the values alive, so that no other can take their ids.
        self._followed = versions_of(data), copy.copy(data)

    def fix_shapes(self, samples: int, repeats: int) -> None:
        """Pad to the most that so many samples can come to, with so many repeats of a seed."""
        most, kinds = self.seeds.most(samples), range(len(self.structure.node_types))
        seeds = [most.get(kind, 0) for kind in kinds]
        counts = with_dummies(self._sampler.most(seeds, [repeats * (n > 0) for n in seeds]))
        self._sampler.require_room(seeds, counts)
        self.limits, self._room = (samples, repeats), (Room(samples, seeds), counts)

    def apply(self, staged: Staged) -> Staged:
        (table, recipe), steps = staged.packed, list(staged.steps)
        rows: Any = assembler(recipe, table.device)

        def make(outputs: list[Any], plan: Plan, request: Request) -> object:
            return self._batch(rows(outputs, plan), request)

        tree = in_python(steps, len(table.columns), make)
        packed = staged.packed._replace(recipe=recipe._replace(tree=tree))
        return staged._replace(packed=packed, steps=tuple(steps), random=True)

    def _batch(self, rows: Columns, request: Request) -> object:
        draws, device = request.draws.of_batch(), self.placement.device
        self._require_room(rows)
        by_type, own = self.seeds.made(rows, draws, self._room and self._room[0])
        seeds = [by_type.get(kind, self._none) for kind in range(len(self.structure.node_types))]
        if self._room is None:
            subgraph = self._sampler.sample(seeds, draws)
        else:
            subgraph = self._sampler.padded(seeds, draws, self._room[1])
        self._follow_edits(subgraph)
        batch = self.features.new_batch()
        typed = fields_by_type(batch)
        self._fill(typed, subgraph)
        for (kind, key), value in own.items():
            if value is None:
                typed.get(kind, {}).pop(key, None)
            else:
                fields = typed[kind] if kind in typed else batch[kind]
                fields[key] = cuda.uploaded(value, device) if torch.is_tensor(value) else value
        batch = batch if self.transform is None else self.transform(batch)
        pins = request.each is not None and hasattr(batch, "apply")
        return batch.apply(request.each) if pins else batch

    def _follow_edits(self, subgraph: Subgraph) -> None:
        if self._followed is None:
            self.follow()
        elif not self.placement.copy:
            same = versions_of(self.data) == self._followed[0]
            if not (same and self.features.guard.untouched(subgraph)):
                self.follow()

    def _require_room(self, rows: Columns) -> None:
        if rows["input_id"].dim() != 1:
            raise ValueError("The indices of a batch of seeds must have one dimension.")
        if self.limits is None:
            return
        (samples, repeats), count = self.limits, len(rows["input_id"])
        if count > samples:
            raise ValueError(f"This padded batch takes up to {samples} indices, not {count}.")
        if "node" in rows and repeats < count - 1 and count - len(rows["node"].unique()) > repeats:
            raise ValueError("This padded batch has no room for repeated indices.")

    def _fill(self, typed: dict[Hashable, Fields], subgraph: Subgraph) -> None:
        """The keys come in PyG's order."""
        structure, features, dtype = self.structure, self.features, self.structure.dtype
        nodes = [typed[kind] for kind in structure.node_types]
        edges = [typed[kind] for kind in structure.edge_types]
        for fields, rows, sampled in zip(nodes, features.nodes, subgraph.nodes, strict=True):
            fields.update(rows.gathered(sampled))
            fields.setdefault("n_id", sampled.ids.to(dtype))
            if "num_nodes" in fields:
                fields["num_nodes"] = len(sampled.ids)
        for at, (fields, sampled) in enumerate(zip(edges, subgraph.edges, strict=True)):
            fields.update(features.edges[at].gathered(sampled))
            fields.setdefault("e_id", sampled.ids)
            if "edge_index" in fields:
                fields["edge_index"] = subgraph.edge_index[at].to(dtype)
        _add_counts("node", nodes, subgraph.nodes, subgraph.counts.nodes)
        _add_counts("edge", edges, subgraph.edges, subgraph.counts.edges)
        if structure.node_types == [None]:
            nodes[0].pop("batch", None)  # PyG's says which seed a node is of, or is absent


def _add_counts(
    unit: str, typed: list[Fields], each: list[Sampled], counts: list[list[int]]
) -> None:
    for fields, sampled, own in zip(typed, each, counts, strict=True):
        fields[f"num_sampled_{unit}s"] = list(own)
        if isinstance(sampled.mask, Tensor):
            fields[f"{unit}_mask"] = sampled.mask
