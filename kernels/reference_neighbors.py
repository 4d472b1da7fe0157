"""Neighbour sampling in plain torch: what the other backends are tested against."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import cuda, neighbors
from .csc import CSC
from .draws import Draws, below, word
from .neighbors import Counts, Graph, Sampled, Subgraph, draws_for


class NeighborSampler(neighbors.NeighborSampler):
    """It works where the edges lie, and so waits for a device many times."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        tensors = [t for each in graph.edge_types for t in each.csc[:3] if isinstance(t, Tensor)]
        self._home = tensors[0].device if tensors else graph.device
        self._fence = cuda.Fence(self._home, (), tensors)

    def sample(self, seeds: Sequence[Tensor], draws: Draws) -> Subgraph:
        cuda.refuse_capture(self.graph.device)
        self._fence.join()
        graph, nodes = self.graph, [each.to(self._home, copy=True) for each in seeds]
        counts = Counts([[len(each)] for each in seeds], [[] for _ in graph.edge_types])
        edges = [[nodes[0].new_empty(3, 0)] for _ in graph.edge_types]
        for hop in range(graph.hops):
            known = list(map(len, nodes))
            for at, (source, target, csc, fanouts) in enumerate(graph.edge_types):
                first = known[target] - counts.nodes[target][hop]
                own, expanded = (
                    draws_for(draws, graph, hop, at),
                    nodes[target][first : known[target]],
                )
                own = own._replace(step=0, offsets=expanded) if hop else own
                keys = own.keys(len(expanded), self._home)
                col, places = _picked(csc, expanded, keys, fanouts[hop], graph.replace)
                nodes[source], row = _numbered(nodes[source], csc.row[places].long())
                e_id = places if csc.perm is None else csc.perm[places].long()
                edges[at].append(torch.stack([row, col + first, e_id]))
                counts.edges[at].append(len(row))
            for each, now, before in zip(counts.nodes, nodes, known, strict=True):
                each.append(len(now) - before)
        n_ids = [each.to(graph.device) for each in nodes]
        e_ids = [torch.cat([part[2] for part in each]).to(graph.device) for each in edges]
        ends = [torch.cat([part[:2] for part in each], 1).to(graph.device) for each in edges]
        return Subgraph(
            [Sampled(n, n) for n in n_ids], [Sampled(e, e) for e in e_ids], ends, counts
        )


def _picked(
    csc: CSC, nodes: Tensor, keys: Tensor, fanout: int, replace: bool
) -> tuple[Tensor, Tensor]:
    """Each sampled edge's target, as a place among `nodes`, and its own place in `csc`."""
    starts = csc.colptr[nodes].long()
    counts = degrees = csc.colptr[nodes + 1] - starts
    if fanout >= 0:
        counts = (degrees > 0) * fanout if replace else degrees.clamp(max=fanout)
    owners, firsts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    picks = torch.arange(len(owners), device=nodes.device) - firsts[owners]
    if replace and fanout >= 0:
        picks = below(word(keys[owners], picks), degrees[owners])
    elif bool((drawn := degrees > counts).any()):
        picks[drawn[owners]] = _floyd(keys[drawn], degrees[drawn], fanout).view(-1)
    return owners, starts[owners] + picks


def _floyd(keys: Tensor, degrees: Tensor, fanout: int) -> Tensor:
    steps = torch.arange(fanout, device=keys.device)
    lasts = degrees[:, None] - fanout + steps
    picks = below(word(keys[:, None], steps), lasts + 1)
    for j in range(1, fanout):
        taken = (picks[:, :j] == picks[:, j, None]).any(1)
        picks[:, j] = torch.where(taken, lasts[:, j], picks[:, j])
    return picks


def _numbered(known: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """Return the known nodes and then the new ones, and the place there of each that was found."""
    every = torch.cat([known, found])
    (_, kinds), places = every.unique(return_inverse=True), torch.arange(len(every)).to(every)
    firsts = torch.full_like(every, len(every)).scatter_reduce_(0, kinds, places, "amin")[kinds]
    kept = (firsts == places) | (places < len(known))
    return every[kept], (kept.cumsum(0) - 1)[firsts[len(known) :]]
