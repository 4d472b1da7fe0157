"""The form in which a transform gets the rows of a column. See schema/forms.py."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...base.arguments import is_array
from ...schema.forms import LOST, form_of, is_tv_tensor, restored
from .known import ends_with_views, is_v2, name_of, options_of

__all__ = ["WHOLE", "Form", "expected", "of_column", "of_store", "restored"]

Form: TypeAlias = str
WHOLE = "whole"  # a container whose values a transform gets together, as an image and its mask
_TAKE_TENSORS = "ToPILImage", "Normalize", "ToDtype", "ConvertImageDtype"


def of_column(data: Any) -> Form:
    """Of the rows of a tensor or an array."""
    if is_tv_tensor(data):
        form = form_of(data)
        return form if data.dim() >= {"Image": 4, "Video": 5}.get(form, 0) else "tensor"
    return "array" if is_array(data) else "tensor"


def of_store(name: str, form: Form, data: Tensor, steps: list[Any]) -> Form:
    """The form in which `steps` take a column that was packed with this one."""
    if form == LOST:
        raise lost(name)
    if each_view := _of_each_view(steps):
        found = {of_store(name, form, data, own) for own in each_view}
        return found.pop() if len(found) == 1 else form or "tensor"
    if form == "PIL":  # its batches are tensors, so the steps may be written for those
        names = [name_of(step) for step in steps]
        end = next((i for i, n in enumerate(names) if n in ("ToTensor", "PILToTensor")), len(names))
        before = names[: names.index("ToImage") if "ToImage" in names[:end] else end]
        if not any(each in (*_TAKE_TENSORS, "RandomErasing") for each in before):
            return form
    return expected(name, data, steps) if form in ("", "tensor", "PIL") else form


def lost(name: str) -> TypeError:
    return TypeError(
        f"The samples of {name} were tv_tensors that a store cannot make again: of a class of your "
        "own, or with different formats or canvas sizes. Pass transform= with the dataset, and not "
        "with its store."
    )


def expected(name: str, data: Tensor, steps: list[Any]) -> Form:
    """The form in which `steps` take the rows of a tensor.

    One that was written for PIL images would refuse a tensor. It is given the images that the
    tensor holds, so that one transform serves a dataset, its store and its shards.
    """
    if each_view := _of_each_view(steps):
        return "PIL" if all(expected(name, data, own) == "PIL" for own in each_view) else "tensor"
    names = [name_of(step) for step in steps]
    for step, kind in zip(steps, names, strict=True):
        if kind in (*_TAKE_TENSORS, "ToImage"):
            break
        if kind == "ToTensor" or (kind == "PILToTensor" and not is_v2(step)):
            if data.dtype == torch.uint8 and (
                data.dim() == 3 or (data.dim() == 4 and data.shape[1] <= 4)
            ):
                return "PIL"
            # v2 passes a tensor on, and an unknown step may make an image of it.
            if not is_v2(step) and all(names[: names.index(kind)]):
                raise TypeError(
                    f"{kind} takes images, but a sample of {name} is a tensor of {data.dtype}"
                    f"{list(data.shape[1:])}. Pass uint8 [N, C, H, W] or a NumPy array "
                    f"[N, H, W, C], or leave {kind} out."
                )
            break
    return "tensor"


def _of_each_view(steps: list[Any]) -> list[list[Any]]:
    views = options_of(steps[-1]) if ends_with_views(steps) else []
    return [[*steps[:-1], *view] for view in views]
