"""The definition of neighbour sampling, which every backend and every release must reproduce.

Each node type lists its seeds, and then its other nodes in the order in which they are found. A hop
goes through the edge types in turn. For each, it *expands* the targets that the hop before found:
it samples their incoming edges, whose sources are then found. An edge from a repeated seed starts
at the first of the repeats.

A node's draws are those of kernels/draws.py. The key is that of the batch, the hop and the edge
type. The position is a seed's place in its list, or any other node's number in the graph. A node
of degree `d` and fan-out `k` takes all its edges if `k` is negative. Otherwise its edge `j` is:

- with replacement, `below(word(j), d)`, unless it has none;
- without, and if `d <= k`, simply `j`;
- or else by Floyd's algorithm: `below(word(j), d - k + j + 1)`, or `d - k + j` if that is taken.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .csc import CSC, MostEdges
from .draws import Draws
from .pins import Pin


class EdgeType(NamedTuple):
    source: int  # the number of a node type
    target: int
    csc: CSC
    fanouts: tuple[int, ...]  # for each hop


class Graph(NamedTuple):
    """What is sampled, and how. The kernels trust it."""

    num_nodes: tuple[int, ...]  # of each type
    edge_types: tuple[EdgeType, ...]
    hops: int
    replace: bool
    device: torch.device  # of the results
    pins: tuple[Pin, ...] = ()  # of the edges, if those stay on the host


class Counts(NamedTuple):
    """Of each type: its seeds and then the nodes that each hop finds; or each hop's edges."""

    nodes: list[list[int]]
    edges: list[list[int]]


class Sampled(NamedTuple):
    """A batch's nodes or edges of one type."""

    ids: Tensor  # int64: their numbers in the graph, or 0 for padding
    indices: Tensor  # for the backend's collate kernel, which on a device takes NO_SAMPLE too
    mask: Tensor | None = None  # if it is padded: which are real


class Subgraph(NamedTuple):
    nodes: list[Sampled]
    edges: list[Sampled]
    edge_index: list[Tensor]  # int64 [2, edges], of places among the nodes
    counts: Counts  # with any padding


class NeighborSampler(abc.ABC):
    """A graph joined to one backend. Several threads and streams may use it at once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @abc.abstractmethod
    def sample(self, seeds: Sequence[Tensor], draws: Draws) -> Subgraph:
        """`seeds` has contiguous int64 for each node type, in range and on the host.

        `draws` are the batch's own.
        """

    def padded(self, seeds: Sequence[Tensor], draws: Draws, room: Counts) -> Subgraph:
        """The same with padding after each hop's rows. `room` is `with_dummies(most(...))`.

        A hop's dummy edges go from the dummy nodes of that hop to those of the hop before. They
        are spread evenly over both, so that atomic adds do not contend for one row.
        """
        found, device = self.sample(seeds, draws), self.graph.device
        real, edge_indices = found.counts, []
        nodes = list(map(_padded, found.nodes, real.nodes, room.nodes))
        edges = list(map(_padded, found.edges, real.edges, room.edges))
        places = [mask.nonzero().view(-1) for _, _, mask in nodes]

        def dummies(kind: int, hop: int, count: int) -> Tensor:
            taken, spare = real.nodes[kind][hop], room.nodes[kind][hop] - real.nodes[kind][hop]
            spread = torch.arange(count, device=device) * spare // max(count, 1)
            return spread + sum(room.nodes[kind][:hop]) + taken

        for at, (source, target, _, _) in enumerate(self.graph.edge_types):
            row, col = found.edge_index[at]
            hops = torch.stack([places[source][row], places[target][col]]).split(real.edges[at], 1)
            parts = [found.edge_index[at][:, :0]]
            for hop, (own, size) in enumerate(zip(hops, room.edges[at], strict=False)):
                count = size - own.shape[1]
                ends = [dummies(source, hop + 1, count), dummies(target, hop, count)]
                parts += own, torch.stack(ends)
            edge_indices.append(torch.cat(parts, 1))
        return Subgraph(
            [Sampled(*n) for n in nodes], [Sampled(*e) for e in edges], edge_indices, room
        )

    def require_room(self, seeds: Sequence[int], most: Counts) -> None:  # noqa: B027
        """Raise if the backend cannot make such a batch."""

    def most(self, seeds: Sequence[int], repeats: Sequence[int]) -> Counts:
        """What no batch exceeds that has so many seeds of each type, and so many repeats of one."""
        graph = self.graph
        most = Counts([[count] for count in seeds], [[] for _ in graph.edge_types])
        for hop in range(graph.hops):
            found = [0] * len(seeds)
            for at, (source, target, _, fanouts) in enumerate(graph.edge_types):
                nodes = most.nodes[target][hop], 0 if hop else repeats[target]
                most.edges[at].append(self.most_edges[at][fanouts[hop]].of(*nodes))
                found[source] += most.edges[at][hop]
            for own, count, size in zip(most.nodes, found, graph.num_nodes, strict=True):
                own.append(min(count, size))
        return most

    @functools.cached_property
    def most_edges(self) -> list[dict[int, MostEdges]]:
        """For each edge type, by its fan-outs."""
        return [
            {fanout: MostEdges(csc, fanout, self.graph.replace) for fanout in {*fanouts}}
            for _, _, csc, fanouts in self.graph.edge_types
        ]


def with_dummies(most: Counts) -> Counts:
    """A hop that may find any nodes of a type has at least one dummy of it."""
    return most._replace(nodes=[[count + (count > 0) for count in own] for own in most.nodes])


def draws_for(draws: Draws, graph: Graph, hop: int, edge_type: int) -> Draws:
    return draws.branch(hop * len(graph.edge_types) + edge_type)


def _padded(found: Sampled, counts: list[int], room: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    ids = found.ids.new_zeros(sum(room))
    mask = torch.zeros_like(ids, dtype=torch.bool)
    for start, count in zip(itertools.accumulate(room, initial=0), counts, strict=False):
        mask[start : start + count] = True
    return ids.masked_scatter_(mask, found.ids), ids, mask
