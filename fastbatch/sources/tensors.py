"""One field of all samples -> one tensor, or an error that names the field and the sample."""

from __future__ import annotations

import mmap
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..base import memory
from ..base.arguments import running_sum
from ..kernels import mapped
from ..kernels.cpu import HOST, prefer_huge_pages
from ..schema.builder import Builder

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

PAD_THEM = "For sequences, name the key in pad_values=, or pass the column as fastbatch.Ragged."
_PAIRWISE = " If it is [n, n, ...], name it in pairwise."
_TRAITS = operator.attrgetter(
    "dtype", "device", "layout", "requires_grad", "is_nested", "__class__"
)


def plain(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor` as an ordinary strided one, or say why the kernels cannot serve it."""
    if tensor.requires_grad:
        raise ValueError(
            f"{name} requires grad, but no gradient flows through a store. Pass it detached."
        )
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"{name} is a sparse, nested, quantized or meta tensor. Pass an ordinary dense one."
        )
    # A subclass that torch's own operations drop is missing from the stock batch too.
    if type(tensor) is not Tensor and type(tensor := tensor[None][0]) is not Tensor:
        kind = type(tensor).__name__
        raise TypeError(f"{name} is a {kind}, which a batch would lose. Pass a plain tensor.")
    return tensor


def from_array(name: str, array: Any) -> Tensor:
    """Return a NumPy array as a tensor, on the same memory where torch can address it."""
    if hasattr(array, "mask"):
        if array.mask.any():
            raise TypeError(f"{name} has masked values. Pass array.filled(value).")
        array = array.data
    odd_strides = any(step < 0 or step % max(array.itemsize, 1) for step in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.aligned:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = _from_numpy(name, array)
    while hasattr(array, "base"):
        array = array.base
    if isinstance(array, mmap.mmap):
        mapped.set_buffer(tensor, array)
    return tensor


def _from_numpy(name: str, array: Any) -> Tensor:
    try:
        if array.flags.writeable:
            return torch.from_numpy(array)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array)
    except TypeError:
        raise TypeError(f"{name} has the NumPy dtype {array.dtype}, which torch lacks.") from None


def from_numbers(name: str, values: Sequence[float], dtype: torch.dtype | None = None) -> Tensor:
    """Return Python or NumPy numbers as a tensor `[N]`. They must have one type, or one `dtype`."""
    if dtype is None:
        require_same(name, values, type, lambda kind: kind.__name__, "Convert them to one type.")
    try:
        return torch.tensor(values, dtype=dtype, device=HOST)
    except (ValueError, RuntimeError, OverflowError, TypeError) as error:
        at = max(range(len(values)), key=lambda i: abs(values[i]))
        raise ValueError(f"{name} of sample {at} does not fit a tensor: {error}") from None


def require_same(
    name: str,
    values: Sequence[T],
    trait: Callable[[T], H],
    show: Callable[[H], str] = str,
    way_out: str = "",
) -> None:
    """Raise unless all samples agree in `trait`."""
    if len(set(map(trait, values))) > 1:
        first = trait(values[0])
        at = next(i for i, value in enumerate(values) if trait(value) != first)
        raise ValueError(
            f"{name} is {show(first)} in sample 0, but {show(trait(values[at]))} in sample {at}. "
            f"{way_out}".rstrip()
        )


def key_orders(
    name: str, mappings: Sequence[Mapping[Any, Any]], ignored: frozenset[str] = frozenset()
) -> list[tuple[Any, ...]] | None:
    """Require the same keys of all samples. Return each one's order of them, if these differ.

    The stock collation takes the keys from a batch's first sample, and drops others silently.
    """
    distinct = dict.fromkeys(map(tuple, mappings))
    if len(distinct) == 1:
        return None
    first = set(mappings[0]) - ignored
    for keys in distinct:
        if odd := first ^ (set(keys) - ignored):
            at = next(i for i, mapping in enumerate(mappings) if tuple(mapping) == keys)
            key = min(odd, key=str)
            has, lacks = (0, at) if key in first else (at, 0)
            raise ValueError(
                f"{name} has the key {key!r} in sample {has}, but not in sample {lacks}. Give "
                "every sample the same keys; for graphs, exclude_keys can leave one out."
            )
    shared = {keys: keys for keys in distinct}
    return [shared[tuple(mapping)] for mapping in mappings]


def stack(builder: Builder | None, name: str, values: Sequence[Tensor]) -> Tensor:
    """Return tensors of one shape and dtype as a new one, `[N, ...]`. Tell `builder` where."""
    values = _plain_all(builder, name, values)
    shape, dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")
    require_same(
        name, values, shape, lambda s: f"of shape {list(s)}", f"Pad them to one shape. {PAD_THEM}"
    )
    require_same(name, values, dtype, way_out="Convert them to one dtype.")
    with memory.room(values[0].device, values[0].nbytes * len(values)):
        out = torch.stack(tuple(values)).contiguous()
    return out if builder is None else builder.allocated(out)


def concatenate(
    builder: Builder, name: str, values: Sequence[Tensor], dim: int
) -> tuple[Tensor, int, Tensor]:
    """Return the tensors joined along `dim` on the host, that dimension from 0, and its offsets.

    Empty values may have any dtype, or the shape `[0]`: `torch.tensor([])` is how people write
    "no edges". They take the dtype and shape of the others.
    """
    values = _plain_all(builder, name, values)
    at = next((i for i, value in enumerate(values) if value.numel()), None)
    if at is None:
        at = max(range(len(values)), key=lambda i: (values[i].dim(), sum(values[i].shape)))
    model = values[at]
    if not -model.dim() <= dim < model.dim():
        raise ValueError(
            f"{name} of sample {at} has shape {list(model.shape)}, so it cannot be joined along "
            f"dimension {dim}. Check __cat_dim__."
        )
    dim %= model.dim()
    before, after, dtype = model.shape[:dim], model.shape[dim + 1 :], model.dtype
    # There are few distinct shapes. A tuple kept for each sample would wake the garbage collector.
    distinct: dict[tuple[torch.Size, torch.dtype], int] = {}
    codes = [distinct.setdefault((value.shape, value.dtype), len(distinct)) for value in values]
    lengths = []
    for (shape, kind), code in distinct.items():
        fits = len(shape) == model.dim() and (shape[:dim], shape[dim + 1 :]) == (before, after)
        lengths.append(shape[dim] if fits else 0)
        if not (fits or shape == (0,)) or (lengths[code] and kind != dtype):
            raise ValueError(
                f"{name} is {dtype}{list(model.shape)} in sample {at}, but {kind}{list(shape)} in "
                f"sample {codes.index(code)}. To be joined, they must agree in dtype and in every "
                f"dimension but {dim}.{_PAIRWISE * builder.options.dense}"
            )
        if not fits or kind != dtype:
            builder.repairs(
                f"{name} of sample {codes.index(code)} is an empty {kind}{list(shape)}",
                f"Give it the dtype and the other dimensions of sample {at}.",
            )
    counts = [lengths[code] for code in codes]
    shape = torch.Size((*before, sum(counts), *after))
    with memory.room(model.device, shape.numel() * dtype.itemsize):
        out = prefer_huge_pages(model.new_empty(shape))
    if parts := [value for value, count in zip(values, counts, strict=True) if count]:
        torch.cat(parts, dim, out=out)
    return builder.allocated(out.cpu()), dim, running_sum(counts)


def _plain_all(builder: Builder | None, name: str, values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply `plain` to every sample, and bring them to one device."""
    traits = set(map(_TRAITS, values))
    devices = {device for _, device, *_ in traits}
    if builder is not None:
        for device in devices:
            builder.found_on(name, device)
    usual = all(rest == [torch.strided, False, False, Tensor] for _, _, *rest in traits)
    if usual and len(devices) == 1:
        plain(f"{name} of sample 0", values[0])
        return values
    return [plain(f"{name} of sample {i}", value).cpu() for i, value in enumerate(values)]


def concatenate_pairs(
    builder: Builder, name: str, values: Sequence[Any], nodes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a pairwise field with a row for each pair of a sample's `nodes`, and its offsets.

    It is `[n, n, ...]`; or flat, `[n * n, ...]`, as an `InMemoryDataset` has to keep it.
    """
    shapes = [value.shape if isinstance(value, Tensor) else None for value in values]
    square, flat = [], []
    for shape, n in zip(shapes, nodes.tolist(), strict=True):
        square.append(shape is not None and (shape[:2] == (n, n) or (n, shape) == (0, (0,))))
        flat.append(shape is not None and shape[:1] == (n * n,))
    if not all(square) and not all(flat):
        at = max(square, flat, key=sum).index(False)
        shape = shapes[at]
        found = f"a {type(values[at]).__name__}" if shape is None else f"of shape {list(shape)}"
        raise ValueError(
            f"{name} is pairwise, but in sample {at}, which has {(n := int(nodes[at]))} nodes, it "
            f"is {found}. It must be a tensor [{n}, {n}, ...]."
        )
    rows = [v.flatten(0, min(v.dim() - 1, 1)) for v in values] if all(square) else values
    data, _, offsets = concatenate(builder, name, rows, 0)
    return data, offsets
