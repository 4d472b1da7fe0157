"""The launcher of neighbour sampling: four launches for each hop and edge type."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import cuda, neighbors
from ..draws import Draws
from ..neighbors import Counts, Graph, Sampled, Subgraph, draws_for
from .launch import load
from .neighbors import BLOCK, COUNT, EXPAND, MAX_PARTS, WRITE

MAX_LISTED = 2**31 - 1  # the seeds and the sampled edges that start at one type of node
_NONE = 0, 0  # in place of an array of the CSC


class _Seen:
    """For each node, where a batch has first seen it. One stream uses it, a batch at a time."""

    def __init__(self, graph: Graph) -> None:
        with torch.inference_mode(False):
            new = functools.partial(torch.zeros, dtype=torch.int64, device=graph.device)
            self.places = list(map(new, graph.num_nodes))
        self.base = 0  # falls with each batch, whose places thus beat all earlier ones


class _Segment(NamedTuple):
    """The edges of one hop and one type. All but the first three are addresses of counts."""

    hop: int
    edge_type: int
    parts: int
    begin: int  # in the list of its sources
    end: int
    before: int  # the new sources of the hop's earlier segments
    found: int  # and with its own


class NeighborSampler(neighbors.NeighborSampler):
    """It waits once for a batch's sizes, unless the batch is padded."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        device, arrays = graph.device, [each.csc[:3] for each in graph.edge_types]
        tensors = [t for own in arrays for t in own if isinstance(t, Tensor)]
        self.kernels = [load(variant, device) for variant in (COUNT, EXPAND, WRITE)]
        self.arrays = [[_array(t, device) for t in own] for own in arrays]
        self._fence = cuda.Fence(device, (), tensors, [pin.readers for pin in graph.pins])
        self._idle: dict[int, list[_Seen]] = {}  # by stream

    def sample(self, seeds: Sequence[Tensor], draws: Draws) -> Subgraph:
        repeats = [len(each) - len(each.unique()) for each in seeds]
        return self._run(seeds, draws, self.most(list(map(len, seeds)), repeats), None)

    def padded(self, seeds: Sequence[Tensor], draws: Draws, room: Counts) -> Subgraph:
        return self._run(seeds, draws, room, room)

    def require_room(self, seeds: Sequence[int], most: Counts) -> None:
        _listed(self, seeds, most)

    def _run(
        self, seeds: Sequence[Tensor], draws: Draws, most: Counts, room: Counts | None
    ) -> Subgraph:
        device = self.graph.device
        if device.type == "cuda" and cuda.is_capturing():
            raise RuntimeError(
                "A CUDA graph would sample these same neighbours for ever. Take batches outside "
                "the capture, or use fastbatch.capture."
            )
        with cuda.guard(device):
            self._fence.join()
            idle = self._idle.setdefault(cuda.stream_number(device), [])
            try:
                seen = idle.pop()
            except IndexError:
                seen = _Seen(self.graph)
            seen.base -= 2**32
            batch = _Batch(self, seen, seeds, most)
            batch.expand(draws)
            batch.number()
            subgraph = batch.write(room or batch.counts(), padded=room is not None)
        idle.append(seen)
        return subgraph


class _Batch:
    """One batch's lists and counts on the device. gpu/neighbors.py describes the arguments."""

    def __init__(
        self, sampler: NeighborSampler, seen: _Seen, seeds: Sequence[Tensor], most: Counts
    ) -> None:
        self._graph, self._arrays, self._most = sampler.graph, sampler.arrays, most
        self._count, self._expand, self._write = sampler.kernels
        graph, self._seeds = self._graph, list(map(len, seeds))
        # The one upload: a zero, how many seeds there are, two zeros a segment, and the seeds.
        kinds, segments = len(seeds), graph.hops * len(graph.edge_types)
        head = torch.tensor([0, *self._seeds, *[0] * (2 * segments)], device="cpu")
        staged = cuda.staging(len(head) + sum(self._seeds), graph.device)
        self._sent = torch.cat([head, *seeds], out=staged).to(graph.device, non_blocking=True)
        self._head, self._zero = len(head), self._sent.data_ptr()
        self._free = itertools.count(self._zero + 8 * (1 + kinds), 8)
        starts = itertools.accumulate(self._seeds[:-1], initial=len(head))
        self._given = [self._zero + 8 * start for start in starts]
        self._found = [[self._zero + 8 * (1 + kind)] for kind in range(kinds)]  # by hop
        self._segments: list[_Segment] = []
        self._scratch: list[Tensor] = []
        self._lists, self._numbers = list[tuple[int, ...]](), list[int]()
        for places, size in zip(seen.places, _listed(sampler, self._seeds, most), strict=True):
            arrays = [self._array(size) for _ in range(3)]
            self._lists.append((places.data_ptr(), seen.base, *arrays, self._array(2 * size)))
            self._numbers.append(self._array(size))
        self._sums = self._array(MAX_PARTS.value * (1 + segments))

    def _array(self, size: int) -> int:
        self._scratch.append(torch.empty(size, dtype=torch.int32, device=self._graph.device))
        return self._scratch[-1].data_ptr()

    def expand(self, draws: Draws) -> None:
        graph, lists, zero = self._graph, self._lists, self._zero
        spans = [(zero, found[0]) for found in self._found]  # of each list: the latest hop's
        ends = [end for _, end in spans]
        expanded = {e.target for e, n in zip(graph.edge_types, self._most.edges) if n and n[0]}  # noqa: B905
        for kind in (kind for kind, n in enumerate(self._seeds) if n and kind not in expanded):
            given, unused = (self._given[kind], *_NONE, 0, 0), self._array(2)
            sums = lists[kind][3], self._sums, zero, unused
            self._count(_parts(self._seeds[kind]), (*lists[kind], *spans[kind], *given, *sums))
        for hop in range(graph.hops):
            for found in self._found:
                found.append(zero)
            for at, (source, target, _, fanouts) in enumerate(graph.edge_types):
                if not (parts := _parts(self._most.edges[at][hop])):
                    continue
                (colptr, row, _), own = self._arrays[at], lists[target]
                counts = ends[source], next(self._free), self._found[source][-1], next(self._free)
                ends[source], self._found[source][-1] = counts[1], counts[3]
                shared = *own, *spans[target], 0 if hop else self._given[target], *colptr
                shared += fanouts[hop], int(graph.replace), own[3], self._sums, counts[0]
                self._count(parts, (*shared, counts[1]))
                key = draws_for(draws, graph, hop, at).key
                self._expand(parts, (*shared, *row, *lists[source], key))
                self._segments.append(_Segment(hop, at, parts, *counts))
            spans = [(before, end) for (_, before), end in zip(spans, ends, strict=True)]

    def number(self) -> None:
        """Count each segment's new nodes. That overwrites the sums by which they were expanded."""
        for i, (_, at, parts, begin, end, before, found) in enumerate(self._segments):
            own = self._lists[self._graph.edge_types[at].source]
            sums = own[3], self._sums_of(i), before, found
            self._count(parts, (*own, begin, end, 0, *_NONE, 0, 0, *sums))

    def _sums_of(self, segment: int) -> int:
        return self._sums + 4 * MAX_PARTS.value * (1 + segment)

    def counts(self) -> Counts:
        """Wait for them."""
        values = dict(zip(itertools.count(self._zero, 8), self._sent[: self._head].tolist()))
        edges = [[0] * self._graph.hops for _ in self._graph.edge_types]
        for each in self._segments:
            edges[each.edge_type][each.hop] = values[each.end] - values[each.begin]
        return Counts([[values[address] for address in own] for own in self._found], edges)

    def write(self, counts: Counts, padded: bool) -> Subgraph:
        graph, zero = self._graph, self._zero
        nodes, edges = ([_empty(sum(own), graph, padded) for own in each] for each in counts)
        ends = [ids.new_empty(2, len(ids)) for ids, _, _ in edges]
        unwritten = {kind: own[0] for kind, own in enumerate(counts.nodes) if own[0]}  # seeds
        for i, (hop, at, parts, begin, end, before, found) in enumerate(self._segments):
            source, target, _, _ = graph.edge_types[at]
            seeds = self._seeds[source], self._seeds[target], unwritten.pop(source, 0)
            total, first = self._found[source][hop + 1], ends[at].data_ptr()
            arguments = *self._lists[source], begin, end, *seeds, self._sums_of(i), before, total
            arguments += self._found[target][hop], int(found == total)
            arguments += self._numbers[source], self._numbers[target], *self._arrays[at][2]
            arguments += _output(nodes[source], counts.nodes[source], hop + 1)
            arguments += _output(nodes[target], counts.nodes[target], hop)
            arguments += _output(edges[at], counts.edges[at], hop)
            self._write(parts, (*arguments, first, first + ends[at].nbytes // 2))
        for kind, size in unwritten.items():  # as part of a segment with no edges
            arguments = *self._lists[kind], zero, zero, self._seeds[kind], 0, size, self._sums
            arguments += *[zero] * 3, *[0] * 5, *_output(nodes[kind], counts.nodes[kind], 0)
            self._write(_parts(size), (*arguments, *[0] * 12))
        return Subgraph(nodes, edges, ends, counts)


def _listed(sampler: NeighborSampler, seeds: Sequence[int], most: Counts) -> list[int]:
    """The most places that each list takes. After the seeds, no node is expanded twice."""
    graph, sizes = sampler.graph, list(seeds)
    for own, edges, bounds in zip(graph.edge_types, most.edges, sampler.most_edges, strict=True):
        whole = sum(bounds[k].of(graph.num_nodes[own.target]) for k in {*own.fanouts[1:]})
        sizes[own.source] += sum(edges[:1]) + min(sum(edges[1:]), whole)
    if max(sizes) > MAX_LISTED:
        raise ValueError(
            f"A batch could have {max(sizes):,} edges, and a GPU samples at most {MAX_LISTED:,}. "
            'Use a smaller batch_size or num_neighbors, or pass device="cpu".'
        )
    return sizes


def _parts(items: int) -> int:
    return min(-(-items // BLOCK.value), MAX_PARTS.value)


def _array(vector: object, device: torch.device) -> tuple[int, int]:
    if not isinstance(vector, Tensor) or not len(vector):
        return _NONE
    return cuda.address_on(device, vector), vector.itemsize


def _empty(size: int, graph: Graph, padded: bool) -> Sampled:
    ids = torch.empty(size, dtype=torch.int64, device=graph.device)
    if not padded:
        return Sampled(ids, ids)
    return Sampled(ids, torch.empty_like(ids), torch.empty_like(ids, dtype=torch.bool))


def _output(out: Sampled, counts: list[int], hop: int) -> tuple[int, ...]:
    mask = 0 if out.mask is None else out.mask.data_ptr()
    return out.ids.data_ptr(), out.indices.data_ptr(), mask, sum(counts[:hop]), counts[hop]
