"""The sources for what Python, torch and NumPy keep data in, and the order of all that are ours."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ..base.arguments import as_indices, is_array, is_stock
from ..base.libraries import is_frame, is_of, is_series, is_sparse_matrix, is_tensordict
from ..schema.builder import Builder
from ..schema.containers import is_record, items_of
from ..schema.graph_support import is_graph
from ..schema.nodes import Node
from ..schema.recipe import Packed
from ..stages.transforms import forms
from ..stages.transforms.attaching import attached
from ..stages.transforms.forms import Form
from . import columns, own_transforms, together
from .graph_dicts import Graphs
from .map_style import WORTH_A_LOOK, nbytes_of, read_or_packed
from .pending import Deferred, all_steps, deferring, split, steps_of_value, with_steps
from .randomness import requiring_no_draws
from .reading import is_columns, is_map_style, is_store, read, subset_rows
from .samples import add_samples
from .sequences import Lists
from .source import Input, Source, add, register
from .sparse import add_sparse
from .tensors import from_array, plain
from .wrappers import Convert, Ragged

ACT_WHEN_PACKED = (
    "follow_batch, exclude_keys and pad_values act when a dataset is packed. Pass them with the "
    "dataset, not with its store."
)


def _unwrapped(builder: Builder, given: Input) -> Node | None:
    """A loader's `dataset`, which stands for its columns."""
    data = getattr(given.data, "__wrapped__", None)
    return None if data is None else add(builder, given._replace(data=data))


def _subset(builder: Builder, given: Input) -> Node | None:
    if (chosen := subset_rows(given.name, given.data)) is None:
        return None
    rows = chosen if given.rows is None else chosen[given.rows]
    return add(builder, given.inner(given.data.dataset, rows=rows))


def _together(builder: Builder, given: Input) -> Node | None:
    data, name, rows, transform, _, _ = given
    if transform is None or not (samples := together.samples_for(transform, name, data, rows)):
        return None
    builder.expect(name, len(samples))
    return _add_read(builder, given, samples)


def _takes_no_transform(data: object) -> bool:
    inner = data.column if isinstance(data, Convert) else data
    return isinstance(inner, Ragged | Graphs) or is_sparse_matrix(inner)


def _refuse_transform(builder: Builder, given: Input) -> None:
    if given.transform is not None:
        inner = given.data.column if isinstance(given.data, Convert) else given.data
        kind = "sparse" if is_sparse_matrix(inner) else type(inner).__name__
        raise TypeError(f"{given.name} is {kind}, which takes no transform. Use batch_transform=.")


def _store(builder: Builder, given: Input) -> Node | None:
    store, name, rows, transform, _, _ = given
    if own_transforms.is_frozen(store, builder.options):
        return None
    if builder.options.follow_batch or builder.options.exclude_keys:
        raise ValueError(f"{name} is a store. {ACT_WHEN_PACKED}")
    return builder.store(name, attached(store.__packed__(), transform, name), rows)


def _graphs(builder: Builder, given: Input) -> Node:
    given.expect(builder)
    options = builder.options._replace(augment="none", takes_transform=False)
    samples = read(given.name, given.data.samples, given.rows, options)
    marked = list(map(given.data.marked, samples, range(len(samples))))
    return add_samples(builder, given.name, marked)


def _sparse(builder: Builder, given: Input) -> Node:
    return add_sparse(builder, given.name, given.data, given.rows)


def _record(builder: Builder, given: Input) -> Node:
    if is_tensordict(given.data) and not given.data.batch_size:
        raise ValueError(f"{given.name} has no batch size. Set it to [N], the number of samples.")
    return columns.add_named(builder, given.inner(items_of(given.data)), like=given.data)


def _array(builder: Builder, given: Input) -> Node:
    """A tensor, a NumPy array or a range."""
    data, name, form = given.data, given.name, forms.of_column(given.data)
    if isinstance(data, range):
        data = as_indices(data)
    elif is_array(data):
        if data.dtype.kind in "USO" and data.ndim == 1:
            return add(builder, given._replace(data=list(data)))
        # A row of np.matrix has two dimensions, and so has the stock loader's sample.
        keeps_rank = name == "data" and data.ndim == 2 and len(data) and data[0].ndim == 2
        data = from_array(name, data)[:, None] if keeps_rank else from_array(name, data)
    if data.dim() == 0:
        raise ValueError(f"{name} has no dimension to count samples along. Pass [N, ...].")
    steps = steps_of_value(name, given.transform)
    return add_tensor(builder, name, plain(name, data), given.rows, steps, form)


def _is_list(data: Any) -> bool:
    return is_stock(data, list) or (isinstance(data, tuple) and bool(data) and is_graph(data[0]))


def _list(builder: Builder, given: Input) -> Node | None:
    data, rows = given.data, given.rows
    samples = data if rows is None else [data[i] for i in rows.tolist()]
    builder.expect(given.name, len(samples))
    if len(samples) * nbytes_of(samples[0]) < WORTH_A_LOOK:
        return _add_read(builder, given, samples)
    return _map_style(builder, given)  # since they may be windows


def _tensor_dataset(builder: Builder, given: Input) -> Node:
    tensors, name = tuple(given.data.tensors), given.name
    for i, tensor in enumerate(tensors):  # a Subset's rows are checked against the first only
        if len(tensor) != len(tensors[0]):
            raise ValueError(
                f"Columns must have one length, but {name}[0] has {len(tensors[0])} samples and "
                f"{name}[{i}] has {len(tensor)}."
            )
    return _columns(builder, given._replace(data=tensors))


def _columns(builder: Builder, given: Input) -> Node:
    """A tuple or a mapping."""
    data, name, _, transform, _, _ = given
    if isinstance(data, tuple):
        each = (
            given.inner(
                item, name=f"{name}[{i}]", transform=None if i else transform, in_tuple=True
            )
            for i, item in enumerate(data)
        )
        return builder.sequence([add(builder, item) for item in each], data)
    if name == "data" and _holds_samples(data):
        return add(builder, given._replace(data=[data[i] for i in range(len(data))]))
    named = {key: data[key] for key in data.keys()}  # noqa: SIM118 (it may iterate over rows)
    like = data if _iterates_over_keys(data) else None
    return columns.add_named(builder, given.inner(named), like)


def _map_style(builder: Builder, given: Input) -> Node:
    data, name, rows, transform, _, _ = given
    given.expect(builder)
    found = read_or_packed(name, data, rows, builder, all_steps(transform))
    if isinstance(found, Packed):
        return builder.store(name, attached(found, transform, name), None)
    return _add_read(builder, given, found)


def _add_read(builder: Builder, given: Input, samples: Sequence[Any]) -> Node:
    if given.transform is not None:
        with requiring_no_draws(all_steps(given.transform)):
            samples = list(map(deferring(given.name, samples[0], given.transform), samples))
    return add_samples(builder, given.name, samples, given.depth, given.in_tuple)


def add_tensor(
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


def _unknown(builder: Builder, given: Input) -> NoReturn:
    data, name, kind = given.data, given.name, type(given.data).__name__
    if isinstance(data, str | os.PathLike):
        raise TypeError(
            f"{name} is a {kind}, which cannot be packed. For a saved store, pass "
            "fastbatch.load(path); for shards, use fastbatch.ShardLoader(paths, ...)."
        )
    if is_of(data, "polars", "LazyFrame"):
        raise TypeError(f"{name} is a LazyFrame, which has no rows yet. Pass frame.collect().")
    if is_graph(data):
        raise TypeError(f"{name} is a single {kind}. Pass a list of graphs.")
    raise TypeError(
        f"{name} is a {kind}, which cannot be packed. Pass a tensor, an array, a list of samples, "
        "a dataset with __len__ and __getitem__, or a tuple or dict of these."
    )


register(
    Source(lambda data: type(data) is not data.__class__, _unwrapped),
    Source(lambda data: is_stock(data, Subset), _subset),
    Source(lambda data: isinstance(data, tuple | dict | TensorDataset), _together),
    Source(_takes_no_transform, _refuse_transform),
    Source(is_store, _store),
    Source(lambda data: isinstance(data, Ragged), columns.add_ragged),
    Source(lambda data: isinstance(data, Convert), columns.add_converted),
    Source(lambda data: isinstance(data, Graphs), _graphs),
    Source(is_sparse_matrix, _sparse),
    Source(is_frame, columns.add_frame),
    Source(is_series, columns.add_series, columns.values_of_series),
    Source(lambda data: isinstance(data, Lists), columns.add_lists),
    Source(is_record, _record),
    Source(lambda data: isinstance(data, Tensor | range) or is_array(data), _array),
    Source(_is_list, _list),
    Source(lambda data: is_stock(data, TensorDataset), _tensor_dataset),
    Source(is_columns, _columns),
    Source(is_map_style, _map_style),
    Source(lambda data: True, _unknown),
)
