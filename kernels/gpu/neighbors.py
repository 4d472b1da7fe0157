"""The kernels of neighbour sampling, which kernels/neighbors.py defines.

Each node type has a *list*: its seeds, and then the source of each sampled edge, repeats and all.
`seen` has each node's first place in that list. It is a minimum, so the threads' order is of no
account. What one hop adds for one edge type is a *segment* of the list.

The host does not know a segment's size. So each program takes an equal *part* of it, and a running
sum goes in two steps: one kernel sums within the parts, and the next adds up the parts before.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .draws import below, key_of
from .launch import Variant, pointer
from .rows import ABSENT
from .sample import holders_of

BLOCK = tl.constexpr(256)
MAX_PARTS = tl.constexpr(1024)

# The kernels take these tuples of integers, in which every array is an address:
#   a list:      seen (int64, by node), what this batch adds to the places there, and by place:
#                the node, its running sum, its target's place, its place in the CSC (int64)
#   a span:      where its beginning and its end in a list are stored, as int64
#   a CSC array: the array, and the bytes of each value
#   an output:   ids, indices and mask; and the start and the size of the hop. Unless it is padded,
#                the mask is 0


@triton.jit
def _load(array: tl.tuple, i: tl.tensor, live: tl.tensor) -> tl.tensor:
    """One kernel serves all widths, so no graph needs a compilation of its own."""
    if array[1] == 4:
        value = tl.load(pointer(array[0], tl.int32) + i, live, 0).to(tl.int64)
    elif array[1] == 8:
        value = tl.load(pointer(array[0], tl.int64) + i, live, 0)
    elif array[1] == 2:
        value = tl.load(pointer(array[0], tl.int16) + i, live, 0).to(tl.int64)
    else:
        value = tl.load(pointer(array[0], tl.uint8) + i, live, 0).to(tl.int64)
    return value


@triton.jit
def _int32(address: tl.tensor, i: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, tl.int32) + i, live, 0).to(tl.int64)


@triton.jit
def _count(address: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, tl.int64))


@triton.jit
def _part(begin: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's beginning and end, and the size of a whole part."""
    parts = tl.num_programs(0).to(tl.uint32)  # a division of 64 bits is a long subroutine
    size = tl.maximum(((end - begin).to(tl.uint32) + parts - 1) // parts, 1).to(tl.int64)
    own = begin + tl.program_id(0) * size
    return own, tl.minimum(own + size, end), size


@triton.jit
def _sums(sums: tl.tensor, parts: tl.tensor) -> tl.tensor:
    i = tl.arange(0, MAX_PARTS)
    return tl.load(pointer(sums, tl.int32) + i, i < parts, 0)


@triton.jit
def _see(nodes: tl.tuple, node: tl.tensor, place: tl.tensor, live: tl.tensor) -> None:
    tl.store(pointer(nodes[2], tl.int32) + place, node.to(tl.int32), live)
    tl.atomic_min(pointer(nodes[0], tl.int64) + node, nodes[1] + place, live, "relaxed")


@triton.jit
def _first(nodes: tl.tuple, node: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(pointer(nodes[0], tl.int64) + node, live, 0) - nodes[1]


@triton.jit
def count_kernel(
    nodes: tl.tuple,
    span: tl.tuple,
    seeds: tl.tensor,
    colptr: tl.tuple,
    fanout: tl.tensor,
    replace: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    before: tl.tensor,
    total: tl.tensor,
) -> None:
    """Sum the edges that one part's new nodes will sample; or with no `colptr`, those nodes.

    `total` is zero, and becomes `before` plus the sum. With `seeds`, those first enter the list.
    """
    done, end, _ = _part(_count(span[0]), _count(span[1]))
    running = tl.cast(0, tl.int64)
    while done < end:
        place = done + tl.arange(0, BLOCK)
        live = place < end
        if seeds != 0:
            node = tl.load(pointer(seeds, tl.int64) + place, live, 0)
            _see(nodes, node, place, live)
            is_new = live
        else:
            node = _int32(nodes[2], place, live)
            is_new = live & (_first(nodes, node, live) == place)
        count = is_new.to(tl.int64)
        if colptr[0] != 0:
            count = _load(colptr, node + 1, is_new) - _load(colptr, node, is_new)
            if fanout >= 0:
                count = tl.where((replace != 0) & (count > 0), fanout, tl.minimum(count, fanout))
        own = count.to(tl.int32)
        ahead = running.to(tl.int32) + tl.cumsum(own, 0) - own
        tl.store(pointer(offsets, tl.int32) + place, ahead, live)
        running += tl.sum(own, 0)
        done += BLOCK
    tl.store(pointer(sums, tl.int32) + tl.program_id(0), running.to(tl.int32))
    running += tl.where(tl.program_id(0) == 0, _count(before), 0)
    tl.atomic_add(pointer(total, tl.int64), running, sem="relaxed")


@triton.jit
def _floyd(key: tl.tensor, j: tl.tensor, spare: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Pick number `j` of Floyd's algorithm, with no look at the earlier ones.

    A draw is taken if an earlier draw was the same. It is also if it equals `spare + i` and draw
    `i` was taken, which asks the same question of an earlier step.
    """
    own = below(key, j, spare + j + 1)
    step, drawn, asks, taken = j, own, live, j < 0
    steps = tl.max(tl.where(asks, step, 0), 0)
    while steps > 0:
        i = tl.cast(0, tl.int32)
        while i < steps:
            taken |= asks & (i < step) & (below(key, i, spare + i + 1) == drawn)
            i += 1
        asks &= ~taken & (drawn >= spare) & (drawn - spare < step)
        step = drawn - spare
        drawn = below(key, step, spare + step + 1)
        steps = tl.max(tl.where(asks, step, 0), 0)
    return tl.where(taken, spare + j, own)


@triton.jit
def expand_kernel(
    targets: tl.tuple,
    span: tl.tuple,
    are_seeds: tl.tensor,
    colptr: tl.tuple,
    fanout: tl.tensor,
    replace: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    before: tl.tensor,
    row: tl.tuple,
    sources: tl.tuple,
    key: tl.tensor,
) -> None:
    """Sample the edges of one part's new nodes, each in a thread, onto the list of the sources."""
    begin, end, _ = _part(_count(span[0]), _count(span[1]))
    start = _count(before) + tl.sum(_sums(sums, tl.program_id(0)), 0)
    total, done = tl.load(pointer(sums, tl.int32) + tl.program_id(0)), tl.cast(0, tl.int64)
    offsets_ptr = pointer(offsets, tl.int32) + begin
    while done < total:
        i = done + tl.arange(0, BLOCK)
        live = i < total
        owner = holders_of(i, offsets_ptr, end - begin)
        pick = (i - tl.load(offsets_ptr + owner)).to(tl.int32)
        node = _int32(targets[2], begin + owner, live)
        first = _load(colptr, node, live)
        degree = (_load(colptr, node + 1, live) - first).to(tl.int32)
        if fanout >= 0:
            own = key_of((key, 0, 1, 0, 0), tl.where(are_seeds != 0, begin + owner, node), live)
            if replace != 0:
                pick = below(own, pick, degree)
            else:
                spare = degree - tl.cast(fanout, tl.int32)
                pick = tl.where(spare > 0, _floyd(own, pick, spare, live & (spare > 0)), pick)
        _see(sources, _load(row, first + pick, live), start + i, live)
        tl.store(pointer(sources[4], tl.int32) + start + i, (begin + owner).to(tl.int32), live)
        tl.store(pointer(sources[5], tl.int64) + start + i, first + pick, live)
        done += BLOCK


@triton.jit
def _put(out: tl.tuple, i: tl.tensor, ids: tl.tensor, real: tl.tensor, live: tl.tensor) -> None:
    tl.store(pointer(out[0], tl.int64) + i, tl.where(real, ids, 0), live)
    if out[2] != 0:
        tl.store(pointer(out[1], tl.int64) + i, tl.where(real, ids, ABSENT), live)
        tl.store(pointer(out[2], tl.int8) + i, real.to(tl.int8), live)


@triton.jit
def _fill(
    out: tl.tuple, start: tl.tensor, size: tl.tensor, nodes: tl.tuple, real: tl.tensor
) -> None:
    """Write one part of `size` nodes: the list's first `real` ones, and then padding."""
    done, end, _ = _part(tl.cast(0, tl.int64), tl.cast(size, tl.int64))
    while done < end:
        i = done + tl.arange(0, BLOCK)
        _put(out, start + i, _int32(nodes[2], i, (i < end) & (i < real)), i < real, i < end)
        done += BLOCK


@triton.jit
def _dummy(i: tl.tensor, count: tl.tensor, out: tl.tuple, real: tl.tensor) -> tl.tensor:
    """The dummy node of a hop at which dummy edge `i` of `count` ends."""
    return out[3] + real + i * (out[4] - real) // count


@triton.jit
def write_kernel(
    sources: tl.tuple,
    span: tl.tuple,
    seeds: tl.tuple,
    sums: tl.tensor,
    found: tl.tuple,
    numbers: tl.tuple,
    perm: tl.tuple,
    nodes: tl.tuple,
    targets: tl.tuple,
    edges: tl.tuple,
    edge_index: tl.tuple,
) -> None:
    """Write one part of a segment into the batch: its edges, its new nodes, and their padding.

    `seeds` has how many there are of the sources and of the targets, and the rows to fill with the
    former. `found` has the addresses of three counts: the sources that the hop had found before
    this segment, all that it finds, and the targets that it expands. Last comes whether this
    segment pads the sources. `numbers` has, for both lists, each first place's row in the batch.
    """
    _fill(nodes, 0, seeds[2], sources, seeds[0])
    real = _count(found[1])
    if found[3] != 0:
        _fill(nodes, nodes[3] + real, nodes[4] - real, sources, 0)
    begin, stop = _count(span[0]), _count(span[1])
    done, end, size = _part(begin, stop)
    each = _sums(sums, tl.num_programs(0))
    starts = tl.cumsum(each, 0) - each + (nodes[3] + _count(found[0])).to(tl.int32)
    row_ptr = pointer(edge_index[0], tl.int64) + edges[3]
    col_ptr = pointer(edge_index[1], tl.int64) + edges[3]
    while done < end:
        place = done + tl.arange(0, BLOCK)
        live = place < end
        node = _int32(sources[2], place, live)
        first = _first(sources, node, live)
        is_own = live & (first >= begin)
        part = tl.where(is_own, first - begin, 0).to(tl.int32) // size.to(tl.int32)
        own = tl.gather(starts, part, 0) + _int32(sources[3], first, is_own)
        earlier = _int32(numbers[0], first, live & ~is_own & (first >= seeds[0]))
        row = tl.where(is_own, own, tl.where(first < seeds[0], first, earlier))
        is_new = live & (first == place)
        tl.store(pointer(numbers[0], tl.int32) + place, row.to(tl.int32), is_new)
        _put(nodes, row, node, is_new, is_new)
        target = _int32(sources[4], place, live)
        col = _int32(numbers[1], target, live & (target >= seeds[1]))
        tl.store(row_ptr + place - begin, row, live)
        tl.store(col_ptr + place - begin, tl.where(target < seeds[1], target, col), live)
        e_id = tl.load(pointer(sources[5], tl.int64) + place, live, 0)
        if perm[0] != 0:
            e_id = _load(perm, e_id, live)
        _put(edges, edges[3] + place - begin, e_id, live, live)
        done += BLOCK
    count = edges[4] - (stop - begin)
    done, end, _ = _part(tl.cast(0, tl.int64), count)
    while done < end:
        i = done + tl.arange(0, BLOCK)
        at = stop - begin + i
        tl.store(row_ptr + at, _dummy(i, count, nodes, real), i < end)
        tl.store(col_ptr + at, _dummy(i, count, targets, _count(found[2])), i < end)
        _put(edges, edges[3] + at, i, i < 0, i < end)
        done += BLOCK


def _variant(kernel: triton.JITFunction, *sizes: int) -> Variant:
    """An item to a thread, since each waits for several loads in turn."""
    types = tuple([("i64",) * size if size > 1 else "i64" for size in sizes])
    return Variant(kernel, types, warps=BLOCK.value // 32)


COUNT = _variant(count_kernel, 6, 2, 1, 2, *[1] * 6)
EXPAND = _variant(expand_kernel, 6, 2, 1, 2, *[1] * 5, 2, 6, 1)
WRITE = _variant(write_kernel, 6, 2, 3, 1, 4, 2, 2, 5, 5, 5, 2)
