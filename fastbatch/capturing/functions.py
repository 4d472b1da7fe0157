"""The functions of torch that are written anew for padded tensors, in operators that have rules.

They are those that divide by a number of rows, or whose results have a new number of rows.
Autograd sees the new form, so the backward pass needs nothing more.
"""

from __future__ import annotations

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .axes import AS_NUMBER, Axes, PaddedShape, Size, along
from .recorder import WAITS, Recorder
from .refusal import Refusal, module_of
from .torch_internals import storage_of, tensors_in

# They may be given a padded size.
_SIZED = {
    *("view", "reshape", "expand", "broadcast_to", "repeat", "unflatten", "narrow", "arange"),
    *("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"),
    *("rand", "randn", "randint", "randperm", "repeat_interleave"),
}
_TO_NUMBER = "__int__", "__index__", "item"


class WithoutWaits(TorchFunctionMode):
    """For `int(batch.max())`, by which PyG counts graphs, and for a tensor of one number."""

    def __init__(self, recorder: Recorder, maxima: list[tuple[Tensor, int]]) -> None:
        super().__init__()
        self._recorder = recorder
        # By identity. They hold their tensors, so that no other gets the same.
        self._vectors = {id(vector): (vector, value) for vector, value in maxima}
        self._scalars: dict[int, tuple[Tensor, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        on_gpu = kwargs and str(kwargs.get("device")).startswith("cuda")
        if on_gpu and name in ("tensor", "as_tensor") and [*map(type, args)] in ([int], [float]):
            return torch.full((), *args, **kwargs)
        known = self._vectors if name == "max" else self._scalars if name in _TO_NUMBER else {}
        found = known.get(id(args[0])) if len(args) == 1 and not kwargs else None
        if found is None and name in _TO_NUMBER and _is_counting_graphs():
            self._recorder.refuse(f"{WAITS}, to count the graphs. Pass size=batch.num_graphs")
        if found is None or self._recorder.writes[storage_of(found[0])]:
            return func(*args, **kwargs or {})
        if name != "max":
            return found[1]
        result = func(*args)
        self._scalars[id(result)] = result, found[1]
        return result


def _is_counting_graphs() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    return any(module_of(frame) == "torch_geometric.nn.pool.glob" for frame, _ in stack)


class Padded(TorchFunctionMode):
    def __init__(self, recorder: Recorder, axes: Axes) -> None:
        super().__init__()
        self._recorder, self._axes = recorder, axes
        # What made each new axis, so that the same again gives the same axis.
        self._positions: dict[object, tuple[Tensor, tuple[Tensor, ...]]] = {}
        self._joined: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = {}
        self._rewrites: dict[str, Callable[..., Any]] = {
            "mean": self._mean,
            "var": self._var,
            "std": lambda *args, **kwargs: _root(self._var(*args, **kwargs)),
            "cat": self._cat,
            "concat": self._cat,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, axes = getattr(func, "__name__", ""), kwargs or {}, self._axes
        if self._recorder.paused:
            return func(*args, **kwargs)
        if name not in _SIZED and any(isinstance(v, Size) for v in (*args, *kwargs.values())):
            raise Refusal(AS_NUMBER)
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(func, *args)
        if name == "masked_select" and len(args) == 2:
            return self._indexed(Tensor.__getitem__, *torch.broadcast_tensors(*args))
        if not any(map(axes.dims, tensors_in([*args, *kwargs.values()]))):
            return func(*args, **kwargs)
        if name in self._rewrites:
            return self._rewrites[name](*args, **kwargs)
        if func is torch.nn.functional.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if kwargs.get("reduction") in ("mean", "sum", "batchmean"):
            return self._loss(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, tuple) and all(type(each) is int for each in result):
            return PaddedShape(map(axes.size, result))  # sizes, or strides
        if name == "__len__" and axes.of(result):  # which Python would make a plain integer
            raise Refusal(AS_NUMBER)
        return axes.size(result) if type(result) is int and name != "data_ptr" else result

    def _count(self, tensor: Tensor, dims: Sequence[int]) -> Any:
        with self._recorder.pause():
            return math.prod(self._axes.rows(tensor.shape[dim]) for dim in dims)

    def _mean(
        self, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Tensor:
        dims = _listed(dim, input)
        if not any(self._axes.of(input.shape[each]) for each in dims):
            return input.mean(dims, keepdim, dtype=dtype)
        total = _exact(input if dtype is None else input.to(dtype)).sum(dims, keepdim)
        return (total / self._count(input, dims)).to(dtype or input.dtype)

    def _var(
        self,
        input: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        dims, values = _listed(dim, input), _exact(input)
        total = (values - self._mean(values, dims, True)).square().sum(dims, keepdim)
        count = self._count(input, dims) - (int(unbiased) if correction is None else correction)
        return (total / (count * (count > 0))).to(input.dtype)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        values, dims, rank = _exact(input), [0, *range(2, input.dim())], input.dim()
        mean = self._mean(values, dims) if training else running_mean
        centred = values - along(mean, 1, rank)
        var = self._mean(centred * centred, dims) if training else running_var
        if training and running_mean is not None:
            with torch.no_grad():
                count = self._count(input, dims)
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((var * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (var + eps).rsqrt()
        result = centred * along(scale if weight is None else scale * weight, 1, rank)
        return (result if bias is None else result + along(bias, 1, rank)).to(input.dtype)

    def _loss(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        by_class = (
            func.__name__ in ("cross_entropy", "nll_loss") and not args[1].is_floating_point()
        )
        by_weight = func.__name__ in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None
        if by_class or by_weight or {kwargs.get("size_average"), kwargs.get("reduce")} != {None}:
            return func(*args, **kwargs)  # whose operators have a rule, or are refused
        each = func(*args, **{**kwargs, "reduction": "none"})
        if kwargs["reduction"] == "mean":
            return self._mean(each)
        return (
            each.sum() if kwargs["reduction"] == "sum" else each.sum() / self._count(args[0], [0])
        )

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        parts = [tensor for tensor in tensors if tensor.numel()]
        sizes = tuple([part.shape[dim] for part in parts])
        if len(parts) == 1 or not any(map(self._axes.of, sizes)):
            return torch.cat(list(tensors), dim)
        if sizes not in self._joined:
            self._joined[sizes] = self._join(sizes)
        result = None
        for part, (index, reached) in zip(parts, self._joined[sizes], strict=True):
            rows = part.index_select(dim, index)
            result = rows if result is None else rows.where(along(reached, dim, rows.dim()), result)
        assert result is not None
        return result

    def _join(self, sizes: tuple[int, ...]) -> list[tuple[Tensor, Tensor]]:
        """For each part: its row at each place of the whole, and where it has begun."""
        axes, found = self._axes, []
        with self._recorder.pause():
            places, rows = torch.arange(axes.free_size(sum(sizes)), device=axes.device), 0
            for size in sizes:
                found.append(((places - rows) % size, places >= rows))
                axes.unchecked.add(storage_of(found[-1][0]))
                rows = rows + axes.rows(size)
        axes.add(len(places), torch.as_tensor(rows), sum(map(axes.least, sizes)))
        return found

    def _indexed(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        """A mask becomes the places where it is true, on a new axis."""
        parts: list[Any] = []
        for part in index if isinstance(index, tuple) else [index]:
            is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and part.dim()
            parts += self._places(part) if is_mask else [part]
        if not any(isinstance(part, Tensor) for part in parts):
            return func(tensor, index, *value)
        if value and not isinstance(value[0], Tensor):  # which torch would copy from the host
            value = (tensor.new_full((), value[0]),)
        return func(tensor, tuple(parts), *value)

    def _places(self, mask: Tensor) -> tuple[Tensor, ...]:
        axes, key = self._axes, (id(mask), self._recorder.writes[storage_of(mask)])
        if key not in self._positions:
            own = mask.clone()  # so that the recorder sees it read
            with self._recorder.pause():
                counts = axes.filled(own, False).flatten().cumsum(0)
                wanted = torch.arange(1, axes.free_size(len(counts) + 1) + 1, device=axes.device)
                flat, places = torch.searchsorted(counts, wanted), []
                for size in reversed(mask.shape):
                    places.append(flat % size)
                    flat = flat // size
                axes.add(len(wanted), counts[-1], 0)
            self._positions[key] = mask, tuple(reversed(places))
        return self._positions[key][1]


def _root(var: Tensor) -> Tensor:
    """As with torch's `std`, the gradient at zero is zero."""
    return var.where(var > 0, 1).sqrt().where(var > 0, var)


def _listed(dim: Any, tensor: Tensor) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(tensor.dim()))


def _exact(tensor: Tensor) -> Tensor:
    """In the dtype in which torch adds up such values."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
