"""Reads a map-style dataset once, through any `Subset` and `ConcatDataset`."""

from __future__ import annotations

import contextlib
import itertools
import reprlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from ..base.arguments import Requested, as_indices, is_array, is_pandas, is_stock
from ..base.libraries import is_frame, is_series, is_sparse_matrix, is_tensordict
from ..kernels.python.plan import resolve
from ..schema.aligning import labels_of
from ..schema.builder import Options
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.objects import deeper, spread
from ..stages.transforms.known import describe, is_marked
from . import own_transforms
from .fingerprint import fingerprint
from .progress import Progress
from .randomness import RandomnessWatch, drew_though_marked
from .tv_rows import with_classes

_READERS = "__getitem__", "__len__"
_BLOCK = 64  # samples; between two, progress is shown
_READ_AGAIN = 8  # samples of a `__getitems__`


class Leaf(NamedTuple):
    """A dataset inside wrappers, and the samples that it provides."""

    dataset: Any
    rows: Tensor | None  # which of its own; None is all
    places: Tensor | None  # where they go among the samples asked for; None is everywhere


def is_store(data: object) -> bool:
    """Whether it is a `Store`, whose class is in a higher layer."""
    return hasattr(type(data), "__packed__")


def is_map_style(data: object) -> bool:
    sized = hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")
    return sized and not isinstance(data, str | bytes | IterableDataset) and not is_graph(data)


def is_columns(data: object) -> bool:
    """Whether it is a tuple or a mapping, and no dataset that only keeps its samples in one."""
    if not isinstance(data, tuple | Mapping):
        return False
    base = tuple if isinstance(data, tuple) else dict
    if isinstance(data, Dataset):
        return base is dict and is_stock(data, dict) and 0 not in data
    own = (getattr(type(data), name) is not getattr(base, name) for name in _READERS)
    return not (isinstance(data, base) and all(own))


def is_positional(data: object) -> bool:
    """Whether an index into `data` can only be a position, counted from the end if negative."""
    stock = (list, TensorDataset, Subset, ConcatDataset)
    return (
        isinstance(data, Tensor | tuple | range)
        or any(is_stock(data, base) for base in stock)
        or any(test(data) for test in (is_array, is_frame, is_series, is_in_memory, is_store))
        or not is_map_style(data)
    )


def subset_rows(name: str, subset: Subset[object]) -> Tensor | None:
    """Return a `Subset`'s indices, checked; or None if they are its dataset's own keys."""
    parent: Any = subset.dataset
    if isinstance(parent, tuple) and is_columns(parent) and not is_graph(parent[0]):
        raise TypeError(f"{name} is a Subset of columns, not of samples. Use a TensorDataset.")
    if isinstance(parent, Mapping) and not is_tensordict(parent):
        return None
    try:
        given = as_indices(subset.indices).cpu()
        rows = resolve(given, parent.shape[0] if is_sparse_matrix(parent) else len(parent))
    except (IndexError, TypeError) as error:
        if not is_positional(parent):
            return None
        raise type(error)(f"{name} is a Subset with bad indices. {error}") from None
    if not is_positional(parent) and (rows.dim() != 1 or not torch.equal(rows, given)):
        return None
    if rows.dim() != 1:
        raise ValueError(f"{name} is a Subset with indices of shape {list(rows.shape)}, not [N].")
    return rows


def leaves(name: str, leaf: Leaf, depth: int = 0) -> Iterator[Leaf]:
    """Unwrap every `Subset` and `ConcatDataset` around the datasets that hold the samples."""
    data, rows, places = leaf
    if is_stock(data, Subset) and (chosen := subset_rows(name, data)) is not None:
        inner = Leaf(data.dataset, chosen if rows is None else chosen[rows], places)
        yield from leaves(name, inner, deeper(depth, name))
    elif is_stock(data, ConcatDataset):
        rows = torch.arange(len(data), device="cpu") if rows is None else rows
        ends = data.cumulative_sizes  # as it was made, whatever its datasets' lengths are now
        parts, order = torch.searchsorted(as_indices(ends), rows, right=True).sort(stable=True)
        counts = parts.bincount(minlength=len(ends)).tolist()
        for part, start, inside in zip(
            data.datasets, [0, *ends], order.split(counts), strict=False
        ):
            if len(inside):
                own = resolve(rows[inside] - start, len(part))
                inner = Leaf(part, own, inside if places is None else places[inside])
                yield from leaves(name, inner, deeper(depth, name))
    else:
        yield leaf


class Block(NamedTuple):
    """Some samples that were read."""

    samples: list[Any]
    places: Sequence[int]  # among those asked for
    rows: Sequence[int]  # in the dataset that holds them


def read(name: str, dataset: Any, rows: Tensor | None, options: Options) -> list[object]:
    """Return these samples, or all. Unless frozen, refuse what may differ at the next read."""
    return collected(blocks(name, dataset, rows, options), len(dataset if rows is None else rows))


def collected(blocks: Iterable[Block], count: int) -> list[object]:
    samples: list[object] = [None] * count
    for block in blocks:
        for place, sample in zip(block.places, block.samples, strict=True):
            samples[place] = sample
    return samples


def blocks(
    name: str, dataset: Any, rows: Tensor | None, options: Options
) -> Generator[Block, None, None]:
    """`read`, a few samples at a time. The last checks come when all have been taken.

    Each dataset is read in its own order, unless it is frozen: then its draws depend on the order.
    """
    found = [_taken_out(name, leaf, options) for leaf in leaves(name, Leaf(dataset, rows, None))]
    sources = [leaf.dataset for leaf in found if type(leaf.dataset) not in (list, tuple)]
    _require_same_labels(name, sources)
    for source in () if options.freeze else sources:
        own_transforms.require_deterministic(name, source, options)
    # One `register(freeze=True)` is for every loader, so it says nothing of this dataset.
    watched = sources and (options.freezes_all or not options.freeze)
    total = len(dataset if rows is None else rows)
    with Progress(total) as progress, contextlib.ExitStack() as stack:
        watch = stack.enter_context(RandomnessWatch(sources)) if watched else None
        for number, (data, own, places) in enumerate(found):
            if own is not None and not options.freeze:
                own, order = own.sort(stable=True)
                places = order if places is None else places[order]
            wanted = range(len(data)) if own is None else own.tolist()
            where = range(len(wanted)) if places is None else places.tolist()
            # Looking at the generators takes long, so of many parts only some end a hopeless read.
            stops = not number & (number + 1)
            for start, samples in _read_leaf(name, data, wanted, watch, stops, options):
                part = slice(start, start + len(samples))
                progress.advance(len(samples))
                yield Block(samples, where[part], wanted[part])
        if watch and watch.drew():
            _object_to_draws(name, sources, watch, options)


def _require_same_labels(name: str, parts: list[Any]) -> None:
    """A store's sample is a row with no labels, so they would be joined by position."""
    each = (labels_of(part.__packed__()) for part in parts if is_store(part))
    if len(found := list(dict.fromkeys(filter(None, each)))) > 1:
        pairs = itertools.zip_longest(*found[:2], fillvalue=())
        one, other = (reprlib.repr(list(own)) for own in next(p for p in pairs if p[0] != p[1]))
        raise ValueError(
            f"{name} joins a store with the columns {one} and one with {other}. Pack the frames "
            "with their columns in one order, or pass the stores to a ShardLoader, which aligns "
            "them."
        )


def _taken_out(name: str, leaf: Leaf, options: Options) -> Leaf:
    def first(data: Any) -> object:
        return fetch(name, data, [0 if leaf.rows is None else int(leaf.rows[0])])[0]

    return leaf._replace(dataset=own_transforms.taken_out(leaf.dataset, options, first))


def _object_to_draws(
    name: str, sources: list[object], watch: RandomnessWatch, options: Options
) -> None:
    watch.undo()
    if options.freeze:
        odd = next(filter(None, map(own_transforms.unknown_of, sources)), sources[0])
        raise ValueError(
            f"{describe(odd)} draws random numbers, and register(freeze=True) would keep one draw "
            "for all epochs. If you want that, use fastbatch.Loader(dataset, freeze=True)."
        )
    steps = [step for source in sources for step in own_transforms.steps_in(source)]
    if marked := list(filter(is_marked, [*steps, *sources])):
        raise drew_though_marked(marked)
    raise ValueError(
        f"Reading a sample of {name} draws random numbers, and packing would keep one draw for all "
        f"epochs. {own_transforms.advice(options)}"
    )


def _read_leaf(
    name: str,
    data: object,
    rows: Sequence[int],
    watch: RandomnessWatch | None,
    stops: bool,
    options: Options,
) -> Iterator[tuple[int, list[object]]]:
    """Yield the samples in blocks, each with its start in `rows`."""
    if is_in_memory(data) and graph_support().reads_as_stock(data):
        data = graph_support().detached(name, data)
    data = with_classes(by_position(name, data))
    # The first sample may set things up. The next are looked at closely.
    samples = fetch(name, data, rows[:1])
    first = fingerprint(samples)
    with watch.closely() if watch else contextlib.nullcontext():
        samples += fetch(name, data, rows[1:_BLOCK])
    if watch and stops and watch.drew():
        _object_to_draws(name, [data], watch, options)
    if fingerprint(samples[:1]) != first:
        raise ValueError(
            f"Reading more of {name} changed sample {rows[0]}: it reuses a buffer, so all samples "
            "would be the last one. Return a copy from __getitem__."
        )
    probed = spread(len(rows), _READ_AGAIN) if hasattr(type(data), "__getitems__") else []
    kept: dict[int, object] = {}
    for start in range(0, len(rows), _BLOCK):
        samples = fetch(name, data, rows[start : start + _BLOCK]) if start else samples
        kept |= {rows[at]: samples[at - start] for at in probed if 0 <= at - start < _BLOCK}
        yield start, samples
    _require_no_batch_effect(name, data, kept)


def by_position(name: str, data: Any) -> Any:
    """`series[i]` looks a label up, which after a sort or a split is some other row."""
    if is_frame(data):
        raise TypeError(
            f"{name} joins frames by ConcatDataset. Join them by their library's concat."
        )
    return data.to_numpy() if is_pandas(data) else data


def _require_no_batch_effect(name: str, data: Any, samples: dict[int, Any]) -> None:
    for row, sample in samples.items():
        together = fingerprint([sample])
        alone = fingerprint(read := fetch(name, data, [row]))
        if alone == together or _are_close(read[0], sample):
            continue
        # If it is random instead, that is for `freeze` to allow.
        if alone == fingerprint(fetch(name, data, [row])):
            raise ValueError(
                f"__getitems__ of {name} gives another sample {row} alone than among others, "
                "as it would if it padded or normalized each batch. Packing would keep the effect "
                "of other batches than yours. Do that part in Loader(batch_transform=...). If the "
                f"sample has a null, fill that instead: alone it is {reprlib.repr(read[0])}."
            )


def _are_close(a: Any, b: Any) -> bool:
    """Whether two samples differ only by rounding, as a matrix product does by the batch's size."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        a, b = list(a.items()), list(b.items())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_close, a, b))
    if a is not b:
        try:
            torch.testing.assert_close(a, b, equal_nan=True)
        except (AssertionError, TypeError, ValueError):
            return fingerprint([a]) == fingerprint([b])
    return True


def fetch(name: str, data: Any, rows: Sequence[int]) -> list[Any]:
    """Read as a `DataLoader` does."""
    if rows and (several := getattr(type(data), "__getitems__", None)) and not is_store(data):
        samples = several(data, list(rows))
        if isinstance(samples, Requested):
            raise TypeError(
                f"{name} reads samples from a {type(samples.data).__name__}, which has none to "
                "give. Join the data first, and wrap the result."
            )
        if isinstance(samples, Mapping) or not is_map_style(samples) or len(samples) != len(rows):
            raise TypeError(f"__getitems__ of {name} must return a list with a sample an index.")
        return list(samples)
    samples = []
    try:
        for row in rows:
            samples.append(data[row])
    except Exception as error:
        kind = type(data).__name__
        if isinstance(error, KeyError) and error.args == (row,):
            raise KeyError(
                f"{kind} has no sample at position {row}. fastbatch reads positions 0 to len - 1. "
                "If it goes by other keys, as from a sampler, pass Subset(dataset, keys)."
            ) from error
        if hasattr(error, "add_note"):  # Python 3.11
            error.add_note(
                f"fastbatch was reading sample {row} of {kind}, by its position. If that goes by "
                "other keys, as from a sampler, pass Subset(dataset, keys)."
            )
        raise
    return samples
