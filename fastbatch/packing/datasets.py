"""Walks a dataset given as columns, down to its tensors and its lists of samples."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..base.arguments import as_indices, is_array, is_pandas, is_stock
from ..base.libraries import is_frame, is_of, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.containers import is_record, items_of
from ..schema.graph_support import graph_support, is_graph, is_in_memory
from ..schema.nodes import Node
from ..schema.objects import deeper
from ..schema.recipe import Packed
from ..transforms import forms, known
from ..transforms.attaching import Transform, attached, by_key
from ..transforms.forms import Form
from . import own_transforms, together
from .columns import add_columns, add_converted, add_matrix, add_ragged, column_of, table_of
from .graph_dicts import Graphs
from .map_style import WORTH_A_LOOK, nbytes_of, read_or_packed
from .options import note_graph
from .pending import Deferred, all_steps, can_fuse, deferring, split, with_steps
from .randomness import requiring_no_draws
from .reading import by_position, is_columns, is_map_style, is_store, read, subset_rows
from .samples import add_samples
from .sequences import Lists, at
from .sparse import add_sparse
from .tensors import from_array, plain
from .vision import arrays_of
from .wrappers import Convert, Ragged, typed

ACT_WHEN_PACKED = (
    "follow_batch, exclude_keys and pad_values act when a dataset is packed. Pass them with the "
    "dataset, not with its store."
)


def add_dataset(
    builder: Builder,
    data: Any,
    name: str = "data",
    rows: Tensor | None = None,
    depth: int = 0,
    in_tuple: bool = False,
    transform: Transform | None = None,
) -> Node:
    """Add these `rows` of `data`, or all. `in_tuple` says that its samples are items of tuples."""
    if type(data) is Tensor and data.dim() and transform is None:  # a table has many of these
        return builder.borrowed(name, plain(name, data), rows)
    if type(data) is not data.__class__:  # a loader's `dataset`, which stands for its columns
        data = getattr(data, "__wrapped__", data)
    if is_stock(data, Subset) and (chosen := subset_rows(name, data)) is not None:
        rows = chosen if rows is None else chosen[rows]
        return add_dataset(
            builder, data.dataset, name, rows, deeper(depth, name), in_tuple, transform
        )
    if transform is not None and (samples := together.samples_for(transform, name, data, rows)):
        builder.expect(name, len(samples))
        return _add_read(builder, name, samples, depth, in_tuple, transform)
    if transform is not None and not _takes_transform(data):
        kind = (
            "sparse"
            if is_sparse_matrix(data)
            else "Graphs"
            if isinstance(data, Graphs)
            else "Ragged"
        )
        raise TypeError(f"{name} is {kind}, which takes no transform. Use batch_transform=.")
    if is_store(data) and not own_transforms.is_frozen(data, builder.options):
        return _add_store(builder, name, data, rows, transform)
    if isinstance(data, Ragged):
        return add_ragged(builder, name, data, rows)
    if isinstance(data, Graphs):
        builder.expect(name, len(data if rows is None else rows))
        options = builder.options._replace(augment="none", takes_transform=False)
        samples = read(name, data.samples, rows, options)
        return add_samples(builder, name, list(map(data.marked, samples, range(len(samples)))))
    if is_sparse_matrix(data):
        return add_sparse(builder, name, data, rows)
    if (table := table_of(builder, name, data, rows)) is not None:
        return add_columns(builder, name, *table, deeper(depth, name), transform, add_dataset)
    if is_frame(data):
        return add_matrix(builder, name, data, rows, depth, transform, add_dataset)
    if not _holds_containers(data):
        data, rows = column_of(name, data, rows)
    if isinstance(data, Lists):
        data, rows = typed(at(data, rows).stacked(name), data.dtype), None
    if isinstance(data, Convert):
        node = add_converted(builder, name, data, rows, deeper(depth, name), add_dataset)
        return with_steps(builder, name, node, _steps(name, transform), "tensor")
    data = by_position(name, data)
    form = forms.of_column(data)
    if isinstance(data, Mapping) and is_columns(data) and name == "data" and _holds_samples(data):
        data = [data[i] for i in range(len(data))]
    if isinstance(data, range):
        data = as_indices(data)
    elif is_array(data):
        is_text = data.dtype.kind in "USO" and data.ndim == 1
        # A row of np.matrix has two dimensions, and so has the stock loader's sample.
        keeps_rank = name == "data" and data.ndim == 2 and len(data) and data[0].ndim == 2
        data = list(data) if is_text else from_array(name, data)
        data = data[:, None] if keeps_rank else data
    if isinstance(data, Tensor):
        if data.dim() == 0:
            raise ValueError(f"{name} has no dimension to count samples along. Pass [N, ...].")
        return _add_tensor(builder, name, plain(name, data), rows, _steps(name, transform), form)
    if is_stock(data, list) or (isinstance(data, tuple) and data and is_graph(data[0])):
        samples = data if rows is None else [data[i] for i in rows.tolist()]
        builder.expect(name, len(samples))
        if len(samples) * nbytes_of(samples[0]) < WORTH_A_LOOK:  # or else they may be windows
            return _add_read(builder, name, samples, depth, in_tuple, transform)
        return _add_map_style(builder, name, data, rows, depth, in_tuple, transform)
    if is_stock(data, TensorDataset):
        data = tuple(data.tensors)
        _require_one_length(name, data)
    if isinstance(data, tuple) and is_columns(data):
        depth = deeper(depth, name)
        items = [
            add_dataset(builder, item, f"{name}[{i}]", rows, depth, True, None if i else transform)
            for i, item in enumerate(data)
        ]
        return builder.sequence(items, data)
    if is_columns(data):
        columns = {key: data[key] for key in data.keys()}  # noqa: SIM118 (it may iterate over rows)
        like = data if _iterates_over_keys(data) else None
        return add_columns(
            builder, name, columns, rows, like, deeper(depth, name), transform, add_dataset
        )
    if not is_map_style(data):
        raise _unknown(name, data)
    builder.expect(name, len(data if rows is None else rows))
    if is_in_memory(data) and (flat := _add_flat(builder, name, data, rows, transform)):
        return flat
    if arrays := arrays_of(name, data, rows, builder.options):
        steps = [*arrays.steps, *_steps(f"{name}[0]", transform)]
        images = _add_tensor(builder, f"{name}[0]", arrays.images, arrays.rows, steps, "PIL", False)
        return builder.sequence(
            [images, builder.borrowed(f"{name}[1]", arrays.labels, arrays.rows, False)]
        )
    return _add_map_style(builder, name, data, rows, depth, in_tuple, transform)


def _add_map_style(
    builder: Builder,
    name: str,
    data: Any,
    rows: Tensor | None,
    depth: int,
    in_tuple: bool,
    transform: Transform | None,
) -> Node:
    found = read_or_packed(name, data, rows, builder, all_steps(transform))
    if isinstance(found, Packed):
        return builder.store(name, attached(found, transform, name), None)
    return _add_read(builder, name, found, depth, in_tuple, transform)


def _takes_transform(data: object) -> bool:
    inner = data.column if isinstance(data, Convert) else data
    return not isinstance(inner, Ragged | Graphs) and not is_sparse_matrix(inner)


def _add_store(
    builder: Builder, name: str, store: Any, rows: Tensor | None, transform: Transform | None
) -> Node:
    if builder.options.follow_batch or builder.options.exclude_keys:
        raise ValueError(f"{name} is a store. {ACT_WHEN_PACKED}")
    return builder.store(name, attached(store.__packed__(), transform, name), rows)


def _steps(name: str, transform: Transform | None) -> list[Any]:
    """Of one value, which is no mapping."""
    by_key(name, transform, None)
    return known.steps_of(transform)


def _add_read(
    builder: Builder,
    name: str,
    samples: Sequence[Any],
    depth: int,
    in_tuple: bool,
    transform: Transform | None,
) -> Node:
    if transform is not None:
        with requiring_no_draws(all_steps(transform)):
            samples = list(map(deferring(name, samples[0], transform), samples))
    return add_samples(builder, name, samples, depth, in_tuple)


def _add_tensor(
    builder: Builder,
    name: str,
    data: Tensor,
    rows: Tensor | None,
    steps: list[Any],
    form: Form,
    shared: bool = True,
) -> Node:
    if form == "array" and data.dim() == 1:  # NumPy gives numbers, not arrays
        form = "tensor"
    if form == "tensor" and steps:
        form = forms.expected(name, data, steps)
    if not split(steps, one_size=True)[0]:
        return with_steps(builder, name, builder.borrowed(name, data, rows, shared), steps, form)
    builder.expect(name, len(data if rows is None else rows))
    builder.found_on(name, data.device)
    deferred, each = Deferred(*steps), data.cpu() if rows is None else data.cpu()[rows]
    with requiring_no_draws(steps):
        samples = [deferred(forms.restored(row, form)) for row in each]
    return add_samples(builder, name, samples)


def _add_flat(
    builder: Builder, name: str, data: Any, rows: Tensor | None, transform: Transform | None
) -> Node | None:
    """Add an `InMemoryDataset` from its flat tensors, unless each graph has to be read."""
    own, options = known.steps_of(data.transform), builder.options
    steps = [*own, *_steps(name, transform)]
    if (
        (own and not own_transforms.is_wanted(data, options))
        or split(steps)[0]
        or not can_fuse(steps, options)
    ):
        return None
    bare = own_transforms.replaced(data, lambda transform: None)
    node = graph_support().add_flat(builder, name, bare, rows)
    if node and (options.exclude_keys or options.follow_batch) and not options.pyg_collation:
        graphs: Any = graph_support().detached(name, bare)
        note_graph(builder, graphs[0])
    return node and with_steps(builder, name, node, steps, "object")


def is_empty(data: Any) -> bool:
    """Whether there are no samples, which `pack` refuses."""
    if is_sparse_matrix(data):
        return not data.shape[0]
    if is_record(data) and not is_tensordict(data):
        return all(is_empty(column) for column in items_of(data).values() if column is not None)
    if is_columns(data):
        columns = [data[key] for key in data.keys()] if isinstance(data, Mapping) else data  # noqa: SIM118
        return all(map(is_empty, columns))
    return (
        hasattr(data, "__len__")
        and getattr(data, "ndim", 1) != 0
        and not isinstance(data, str | bytes)
        and not is_graph(data)
        and len(data) == 0
    )


def _holds_containers(data: Any) -> bool:
    """Whether it is a pandas `Series` of Python's lists or dicts, which torch's loader takes."""
    return (
        is_pandas(data)
        and data.dtype == object
        and len(data) > 0
        and isinstance(data.iloc[0], list | tuple | Mapping)
    )


def _iterates_over_keys(data: Mapping[Any, object]) -> bool:
    return next(iter(data), None) is next(iter(data.keys()), None)


def _holds_samples(data: Mapping[Any, Any]) -> bool:
    """Whether a mapping has samples by their positions, as a `DataLoader` would take it."""
    keys = list(data.keys())
    if not keys or not all(isinstance(key, numbers.Integral) for key in keys):
        return False
    values = [data[key] for key in keys]
    either = Tensor, list, tuple, Mapping
    if any(is_map_style(v) and not isinstance(v, either) and not is_array(v) for v in values):
        return False  # a Series or a dataset is no sample
    arrays = all((isinstance(v, Tensor) or is_array(v)) and v.ndim > 0 for v in values)
    alike = not arrays or len({(value.shape, value.dtype) for value in values}) == 1
    samples = alike and sorted(keys) == list(range(len(keys)))
    if arrays and alike and not samples:
        raise ValueError(
            "A dict with other integer keys than 0 to N - 1 may hold samples or columns. Pass "
            "list(data.values()) for samples, or tuple(data.values()) for columns."
        )
    return samples


def _require_one_length(name: str, tensors: tuple[Tensor, ...]) -> None:
    """A Subset's rows are checked against the first tensor only."""
    for i, tensor in enumerate(tensors):
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"Columns must have one length, but {name}[0] has {len(tensors[0])} samples and "
                f"{name}[{i}] has {len(tensor)}."
            )


def _unknown(name: str, data: object) -> TypeError:
    kind = type(data).__name__
    if isinstance(data, str | os.PathLike):
        return TypeError(
            f"{name} is a {kind}, which cannot be packed. For a saved store, pass "
            "fastbatch.load(path); for shards, use fastbatch.ShardLoader(paths, ...)."
        )
    if is_of(data, "polars", "LazyFrame"):
        return TypeError(f"{name} is a LazyFrame, which has no rows yet. Pass frame.collect().")
    if is_graph(data):
        return TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    return TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a list of samples, "
        "a dataset with __len__ and __getitem__, or a tuple or dict of these."
    )
