"""PyG's special tensors: `EdgeIndex` and `Index`, with their sizes and order."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index

from ...base.arguments import running_sum
from ...kernels.table import DENSE, Plan
from ...schema.builder import Builder
from ...schema.nodes import Assemble, IndexNode, ShiftsNode, StartsNode
from ...schema.recipe import Context, compile_node
from .fields import Field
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


class Flags(NamedTuple):
    """As much of `Facts` as one number can say. An `Index` repeats its row."""

    sorted_row: int | None
    undirected: bool
    has_rows: bool  # whether that size is known
    has_columns: bool
    orders: tuple[int, int]  # for each row: how far it is sorted


# A row that is `_BOUNDED` rises, and stays below its increment, so it rises in any batch too.
_UNSORTED, _RISING, _BOUNDED = range(3)
_ORDERS = list(itertools.product(range(3), repeat=2))
_EVERY = itertools.product((None, 0, 1), *[(False, True)] * 3, _ORDERS)
_FLAGS = dict(enumerate(itertools.starmap(Flags, _EVERY), 1))  # files hold these numbers
_NUMBERS = {flags: number for number, flags in _FLAGS.items()}


def index_field(builder: Builder, name: str, values: list[EdgeIndex | Index], bare: Field) -> Field:
    """Wrap the field that was made of these values' bare tensors."""
    assert isinstance(bare.increments, ShiftsNode) and isinstance(bare.slices, StartsNode)
    rows, shape = values[0].dim(), list(bare.increments.shape)
    if torch.Size(shape).numel() > 1 and shape != [2, 1]:
        raise ValueError(f"__inc__ gives shape {shape} for {name}, which would lose its sizes.")
    levels = bare.increments.levels or (None,)
    levels *= rows // len(levels)
    builder.per_sample, facts = True, list(map(_facts, values))
    steps = [[0] * len(facts) if at is None else builder.counts(at).tolist() for at in levels]
    _, *counts = _as_counts(facts, steps)
    summary = bare.slices.level, *(builder.level(running_sum(each)) for each in counts)
    kept = builder.keep(list(map(tuple, facts)))
    return bare._replace(value=IndexNode(bare.value, kept, levels, summary))


def _as_counts(facts: list[Facts], steps: list[list[int]]) -> list[list[int]]:
    """The samples' lengths, the numbers of their `Flags`, and for each row their sizes or 0."""

    def number(f: Facts, *own: int) -> int:
        def order(row: int) -> int:
            bounded = own[row] >= 0 and (
                not f.length or 0 <= f.firsts[row] <= f.lasts[row] < own[row]
            )
            return _UNSORTED if not f.rising[row] else _BOUNDED if bounded else _RISING

        known = f.sizes[0] is not None, f.sizes[-1] is not None
        return _NUMBERS[Flags(f.sorted_row, f.undirected, *known, (order(0), order(-1)))]

    sizes = ([f.sizes[row] or 0 for f in facts] for row in range(len(steps)))
    return [[f.length for f in facts], list(map(number, facts, *steps)), *sizes]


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
    """All that is done for each sample is done in C, by `map` and `zip`."""
    value, known = compile_node(node.value, context), context.objects[node.facts]
    levels, summary = node.levels, node.summary

    def facts_of(plan: Plan) -> list[Facts]:
        return list(map(Facts._make, plan.take(known)))

    def sorted_row(plan: Plan, flags: list[Flags], shifts: list[list[int]]) -> int | None:
        """As in PyG: the one that the first sample claims, if the whole batch is sorted by it."""
        if not flags or (row := flags[0].sorted_row) is None:
            return None
        order = min(each.orders[row] for each in set(flags))
        rises = order == _BOUNDED or (order == _RISING and _rises(facts_of(plan), shifts[row], row))
        return row if rises else None

    def assemble(outputs: list[Tensor], plan: Plan) -> EdgeIndex | Index:
        steps = [_counts(plan, level) for level in levels]
        counts = [_counts(plan, level) for level in summary]
        if not counts or 0 in counts[1]:  # some samples come from a file with no summary
            counts = _as_counts(facts_of(plan), steps)
        lengths, numbers, *own = counts
        flags = list(map(_FLAGS.get, numbers, itertools.repeat(_FLAGS[1])))
        claims, undirected, *has_size, _ = zip(*flags, strict=True) if flags else [()] * 5
        shifts = [[0, *itertools.accumulate(each)][:-1] for each in steps]
        sizes, totals = zip(*map(_sizes, own, shifts, has_size), strict=True)
        data, row = value(outputs, plan), sorted_row(plan, flags, shifts)
        if len(levels) == 1:
            sorts = list(map(operator.is_not, claims, itertools.repeat(None)))
            return joined_index(data, totals[0], row is not None, (lengths, sizes[0], sorts))
        both_ways = list(map(operator.and_, undirected, map(operator.eq, *shifts)))
        each = lengths, list(zip(*sizes, strict=True)), list(claims), both_ways
        return joined_edge_index(data, totals, row, each)

    return assemble


def _counts(plan: Plan, level: int | None) -> list[int]:
    return [int(level == DENSE)] * plan.slots if level in (None, DENSE) else plan.counts(level or 0)


def _sizes(
    own: list[int], shifts: list[int], known: Sequence[bool]
) -> tuple[list[Any], int | None]:
    """Of one row: each sample's size once it is shifted, and the batch's."""
    sizes = list(map(operator.add, own, shifts))
    if all(known):
        return sizes, max([0, *sizes])
    return list(map(operator.getitem, zip(itertools.repeat(None), sizes), known)), None


def _rises(facts: list[Facts], shifts: list[int], row: int) -> bool:
    """Whether that row of the batch is sorted, without a look at the device."""
    pairs = [(f, shift) for f, shift in zip(facts, shifts, strict=True) if f.length]
    return all(f.rising[row] for f in facts) and all(
        a.lasts[row] + a_shift <= b.firsts[row] + b_shift
        for (a, a_shift), (b, b_shift) in itertools.pairwise(pairs)
    )
