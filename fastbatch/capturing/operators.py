"""ATen's operators on padded tensors, for the forward and the backward pass alike.

Each rule gives the real rows of the result, whatever the padding holds. An operator with no rule
prevents the capture.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .axes import Axes, along
from .refusal import Refusal, in_pyg
from .torch_internals import Arguments, Operator, name_of, storage_of, tensors_in

Rule: TypeAlias = Callable[[Axes, Operator, Arguments], Any]

_RULES: dict[str, Rule] = {}
# They may give a padded result with no padded input.
_MAKERS = {
    *("zeros", "ones", "empty", "full", "empty_strided", "expand", "repeat", "arange"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"),
}
_POINTWISE = {
    *("to_copy", "copy", "fill", "zero", "zeros_like", "ones_like", "empty_like", "full_like"),
    *("prelu_kernel", "threshold", "leaky_relu", "elu", "celu", "gelu", "silu", "mish", "softplus"),
    *("hardtanh", "hardswish", "hardsigmoid", "log_sigmoid", "masked_fill", "floor_divide", "rsub"),
    *("and", "or", "xor"),
}


def run(axes: Axes, op: Operator, given: Arguments) -> Any:
    name = name_of(op)
    padded = any(map(axes.dims, tensors_in(given.values())))
    if padded and torch.Tag.nondeterministic_seeded in op.tags:
        _refuse_draws()
    if not padded and name not in ("index", "index_put"):
        result = op(**given)
        if any(map(axes.dims, tensors_in([result]))):
            if torch.Tag.nondeterministic_seeded in op.tags:
                _refuse_draws()
            if name not in _MAKERS or (name == "arange" and given.get("start")):
                _refuse(op)
        return result
    if is_pointwise(op):
        return op(**given)
    return _RULES.get(name, lambda *_: _refuse(op))(axes, op, given)


@functools.cache
def is_pointwise(op: Operator) -> bool:
    """torch leaves the tag off most backward and in-place operators."""
    name = name_of(op).removesuffix("_backward").removesuffix("_forward")
    if torch.Tag.pointwise in op.tags or name in _POINTWISE:
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    tagged = any(torch.Tag.pointwise in each.tags for each in overloads)
    return tagged and name not in _RULES


def _refuse(op: Operator) -> NoReturn:
    raise Refusal(f"runs {op} over rows whose number varies from batch to batch{in_pyg()}")


def _refuse_draws() -> NoReturn:
    raise Refusal(
        "draws random numbers for rows whose number varies, as dropout on nodes or edges does, and "
        "padding would change those draws"
    )


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule("t transpose permute unsqueeze squeeze expand detach alias stack is_same_size")
@_rule("new_zeros new_ones new_empty new_full new_empty_strided")
def _as_it_is(axes: Axes, op: Operator, given: Arguments) -> Any:
    return op(**given)


@_rule("view unsafe_view reshape_alias")
def _view(axes: Axes, op: Operator, given: Arguments) -> Any:
    """The real rows stay in front, if no dimension is merged with a padded one after it."""

    def layout(tensor: Tensor) -> list[tuple[int, int]]:
        each = ((math.prod(tensor.shape[:d]), axes.of(tensor.shape[d])) for d in axes.dims(tensor))
        return [(before, axis.size) for before, axis in each if axis]

    result = op(**given)
    return result if layout(result) == layout(given["self"]) else _refuse(op)


def _dims(tensor: Tensor, given: Arguments) -> list[int]:
    dims = given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    return [dim % tensor.dim() for dim in dims] if tensor.dim() else []


@_rule("select split split_with_sizes unsafe_split unbind cat flip roll glu glu_backward")
@_rule("softmax log_softmax safe_softmax softmax_backward_data log_softmax_backward_data")
@_rule("cumsum cumprod sort topk mean var std var_mean std_mean median")
def _along_others(axes: Axes, op: Operator, given: Arguments) -> Any:
    for tensor in tensors_in(given.values()):
        if set(axes.dims(tensor)) & set(_dims(tensor, given)):
            _refuse(op)
    return op(**given)


@_rule("slice slice_backward select_backward")
def _part(axes: Axes, op: Operator, given: Arguments) -> Any:
    """All of a padded dimension, or a part of another."""
    size = (given.get("input_sizes") or given["self"].shape)[given["dim"]]
    start, end, step = given.get("start"), given.get("end"), given.get("step")
    whole = not start and step == 1 and (end is None or end == size or end >= 2**62)
    return op(**given) if whole or not axes.of(size) else _refuse(op)


@_rule("repeat")
def _repeat(axes: Axes, op: Operator, given: Arguments) -> Any:
    repeats = given["repeats"][-given["self"].dim() :]
    return op(**given) if all(repeats[d] == 1 for d in axes.dims(given["self"])) else _refuse(op)


@_rule("constant_pad_nd")
def _pad(axes: Axes, op: Operator, given: Arguments) -> Any:
    tensor = given["self"]
    return (
        op(**given)
        if axes.dims(tensor)[-1] < tensor.dim() - len(given["pad"]) // 2
        else _refuse(op)
    )


@_rule("sum nansum prod any all amax amin max min argmax argmin logsumexp linalg_vector_norm")
def _reduction(axes: Axes, op: Operator, given: Arguments) -> Any:
    name, tensor = name_of(op), given["self"]
    dims, neutral = _dims(tensor, given), float(name in ("prod", "all"))
    if name.startswith("arg") and given["dim"] is None and axes.dims(tensor) != [0]:
        _refuse(op)  # the flat index would count padding
    if name.endswith(("max", "min", "logsumexp")):
        highest = name.endswith("min")
        if tensor.is_floating_point():
            neutral = math.inf if highest else -math.inf
        elif tensor.dtype == torch.bool:
            neutral = highest
        else:
            neutral = getattr(torch.iinfo(tensor.dtype), "max" if highest else "min")
    elif given.get("ord", 1) < 0:
        neutral = math.inf
    return op(**{**given, "self": axes.filled(tensor, neutral, dims)})


@_rule("mm bmm addmm baddbmm mv addmv dot")
def _product(axes: Axes, op: Operator, given: Arguments) -> Any:
    """Both factors get zeros, since 0 * inf is no zero."""
    left, right = [name for name, value in given.items() if isinstance(value, Tensor)][-2:]
    inner = -min(given[right].dim(), 2)
    zeroed = {left: axes.filled(given[left], 0, [-1]), right: axes.filled(given[right], 0, [inner])}
    return op(**given | zeroed)


@_rule("native_layer_norm native_layer_norm_backward embedding_dense_backward")
@_rule("convolution convolution_backward native_group_norm native_group_norm_backward")
def _row_by_row(axes: Axes, op: Operator, given: Arguments) -> Any:
    """Rows of zeros add nothing to the gradients of the weights."""
    zeroed = {k: v for k, v in given.items() if isinstance(v, Tensor) and axes.dims(v)}
    inner = any(axes.dims(tensor) != [0] for tensor in zeroed.values())
    if inner or "weight" in zeroed or given.get("scale_grad_by_freq"):
        _refuse(op)
    if any(map(axes.of, [*given.get("normalized_shape", ()), given.get("num_weights", 0)])):
        _refuse(op)
    if "backward" not in name_of(op):
        return op(**given)
    return op(**given | {name: axes.filled(tensor, 0) for name, tensor in zeroed.items()})


@_rule("nll_loss_forward nll_loss_backward")
def _nll_loss(axes: Axes, op: Operator, given: Arguments) -> Any:
    if axes.of(given["self"].shape[-1]):
        _refuse(op)
    return op(**{**given, "target": axes.filled(given["target"], given["ignore_index"])})


@_rule("mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy")
@_rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward")
@_rule("binary_cross_entropy_backward binary_cross_entropy_with_logits")
def _loss(axes: Axes, op: Operator, given: Arguments) -> Any:
    """functions.py has taken the reduction out. A probability out of range would be an error."""
    if given["reduction"]:
        _refuse(op)
    return op(
        **{
            **given,
            "self": axes.filled(given["self"], 0),
            "target": axes.filled(given["target"], 0),
        }
    )


def _unexpanded(index: Tensor, axes: Axes, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Change an index with no copy for each of its values' repeats."""
    small = index
    for dim, (size, stride) in enumerate(zip(index.shape, index.stride(), strict=True)):
        if not stride and size > 1 and not axes.of(size):
            small = small.narrow(dim, 0, 1)
    return change(small).expand(index.shape)


def _checked(axes: Axes, index: Tensor, size: int) -> Tensor:
    """Move an index past the real rows past the padding too, so that the operator still raises."""
    if not axes.of(size) or storage_of(index) in axes.unchecked:
        return index
    return torch.where(index < axes.rows(size), index, size)


@_rule("index_select gather embedding")
def _gather(axes: Axes, op: Operator, given: Arguments) -> Any:
    key = "index" if "index" in given else "indices"
    if name_of(op) == "gather":
        _require_aligned(axes, op, given)
    size = len(given["weight"]) if "weight" in given else _size_along(given["self"], given["dim"])
    index = _unexpanded(given[key], axes, lambda small: axes.filled(_checked(axes, small, size), 0))
    return op(**{**given, key: index})


def _size_along(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _require_aligned(axes: Axes, op: Operator, given: Arguments) -> None:
    """These operators take the first rows of a tensor that is longer than the index."""
    index, dim = given["index"], given["dim"] % max(given["self"].dim(), 1)
    for key in "self", "src":
        if isinstance(tensor := given.get(key), Tensor):
            for at, sizes in enumerate(zip(index.shape, tensor.shape, strict=False)):
                if sizes[0] != sizes[1] and any(map(axes.of, sizes)) and (key, at) != ("self", dim):
                    _refuse(op)


def _from_the_start(axes: Axes, index: Tensor, size: int) -> Tensor:
    """A negative index counts from the end of the real rows. One before their start stays bad."""
    index = torch.where(index < 0, index + axes.rows(size), index)
    return torch.where(index < 0, size, index)


def _indices(axes: Axes, op: Operator, given: Arguments) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for index, size in zip(given["indices"], given["self"].shape, strict=False):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            raise Refusal("indexes by a mask in a way that waits for the GPU")
        if index is not None and (axes.of(size) or axes.dims(index)):
            index = axes.filled(_checked(axes, _from_the_start(axes, index, size), size), 0)
        found.append(index)
    return found


@_rule("index")
def _index(axes: Axes, op: Operator, given: Arguments) -> Any:
    return op(**{**given, "indices": _indices(axes, op, given)})


@_rule("index_put index_put_impl")
def _index_put(axes: Axes, op: Operator, given: Arguments) -> Any:
    indices = _indices(axes, op, given)
    dim = next(dim for dim, index in enumerate(indices) if index is not None)
    first = torch.broadcast_tensors(*(index for index in indices if index is not None))[0]

    def put(target: Tensor, index: Tensor) -> Any:
        return op(
            **{**given, "self": target, "indices": [*indices[:dim], index, *indices[dim + 1 :]]}
        )

    return _diverted(axes, given["self"], dim, first, put)


@_rule("scatter scatter_add scatter_reduce index_add index_reduce index_copy index_fill")
def _scatter(axes: Axes, op: Operator, given: Arguments) -> Any:
    def scatter(target: Tensor, index: Tensor) -> Any:
        return op(**{**given, "self": target, "index": index})

    if name_of(op).startswith("scatter"):
        _require_aligned(axes, op, given)
    target, dim, index = given["self"], given["dim"], given["index"]
    if name_of(op) == "index_fill":  # the only one of these that takes negative indices
        index = _from_the_start(axes, index, _size_along(target, dim))
    return _diverted(axes, target, dim, index, scatter)


def _diverted(
    axes: Axes, target: Tensor, dim: int, index: Tensor, write: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Send the writes of padded rows to the target's own padding, or to rows that are cut off.

    They are spread over all of those, or else their atomic adds would contend for one.
    """
    size = _size_along(target, dim)
    if not (dims := axes.dims(index)):
        return write(target, _unexpanded(index, axes, lambda small: _checked(axes, small, size)))
    wider = target if axes.of(size) else torch.cat([target, target], dim)
    real, is_ours = axes.rows(size), storage_of(index) in axes.unchecked
    spare = (
        torch.arange(index.shape[dims[0]], device=index.device) % (wider.shape[dim] - real) + real
    )
    spare = along(spare.to(index.dtype), dims[0], index.dim())

    def diverted(small: Tensor) -> Tensor:
        own = small if is_ours else torch.where(small < real, small, wider.shape[dim])
        return torch.where(axes.mask(small), own, spare)  # type: ignore[arg-type]

    index = _unexpanded(index, axes, diverted)
    result = write(wider, index)
    if wider is target:
        return result
    kept = result.narrow(dim, 0, size)
    return (
        target.copy_(kept) if result is wider else kept.clone(memory_format=torch.contiguous_format)
    )
