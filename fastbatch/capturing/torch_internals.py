"""The private parts of torch that a capture uses. tests/capturing runs each of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _python_dispatch

Operator: TypeAlias = torch._ops.OpOverload
Arguments: TypeAlias = dict[str, Any]
DispatchMode = _python_dispatch.TorchDispatchMode
without_function_modes = torch._C.DisableTorchFunction

IS_RECENT = torch.__version__ >= "2.8"
HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"  # a tensor's
_STATISTICS = "running_mean", "running_var"  # which batch norm writes, though its schema is silent


@functools.cache
def name_of(op: Operator) -> str:
    """It is the same for all overloads, and for the in-place form."""
    return op._schema.name.partition("::")[2].strip("_")


def arguments_of(op: Operator, args: Iterable[Any], kwargs: Arguments) -> Arguments:
    """All by name, with the defaults."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in op._schema.arguments}


def written_by(op: Operator, given: Arguments) -> Iterator[Tensor]:
    return tensors_in(
        given[each.name]
        for each in op._schema.arguments
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in _STATISTICS and given.get("training"))
    )


@functools.cache
def is_composite(op: Operator) -> bool:
    """Whether it only calls others. A mode sees such an operator only in inference mode."""
    return op.namespace == "aten" and op._can_decompose()


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storage_of(tensor: Tensor) -> int:
    """A number that only tensors with this storage share, for as long as it lives."""
    return tensor.untyped_storage()._cdata


def global_hooks() -> list[dict[int, Any]]:
    """Those of all modules, and of all optimizers."""
    spaces = vars(torch.nn.modules.module), vars(sys.modules["torch.optim.optimizer"])
    items = (item for space in spaces for item in space.items())
    return [
        value for name, value in items if name.startswith("_global_") and name.endswith("hooks")
    ]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def foreach(name: str, *arguments: Any, **options: Any) -> Any:
    """Run an operator on a list of tensors, as torch's optimizers do."""
    return getattr(torch, f"_foreach_{name}")(*arguments, **options)
