"""The launcher of neighbour sampling in C++."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import neighbors
from ..csc import indices
from ..draws import Draws
from ..extension import native
from ..neighbors import Counts, Graph, Sampled, Subgraph, draws_for


class NeighborSampler(neighbors.NeighborSampler):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._idle: list[native.NeighborSampler] = []  # each serves one thread at a time

    def sample(self, seeds: Sequence[Tensor], draws: Draws) -> Subgraph:
        graph, threads, sampler = self.graph, torch.get_num_threads(), self._taken()
        kinds = range(len(graph.edge_types))
        keys = [draws_for(draws, graph, hop, at).key for hop in range(graph.hops) for at in kinds]
        counts = Counts(*sampler.sample([(s.data_ptr(), len(s)) for s in seeds], keys, threads))
        n_ids, e_ids = ([_empty(sum(own)) for own in each] for each in counts)
        ends = [_empty(2, len(e_id)) for e_id in e_ids]
        sampler.write(*([t.data_ptr() for t in each] for each in (n_ids, ends, e_ids)), threads)
        self._idle.append(sampler)
        return Subgraph(
            [Sampled(n, n) for n in n_ids], [Sampled(e, e) for e in e_ids], ends, counts
        )

    def _taken(self) -> native.NeighborSampler:
        try:
            return self._idle.pop()
        except IndexError:
            num_nodes, edge_types, hops, replace, _, _ = self.graph
            fields = [
                (source, target, *map(indices, csc[:3]), max(csc.degrees, default=0), fanouts)
                for source, target, csc, fanouts in edge_types
            ]
            return native.NeighborSampler(num_nodes, fields, hops, replace)


def _empty(*shape: int) -> Tensor:
    made = torch.empty(shape, dtype=torch.int64, device="cpu")
    native.prefer_huge_pages(made.data_ptr(), made.nbytes)
    return made
