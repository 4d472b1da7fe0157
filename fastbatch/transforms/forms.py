"""What a sample is when a transform gets it, though it is stored as a row of a tensor."""

from __future__ import annotations

import importlib
import sys
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ..base.arguments import is_array
from .known import is_v2, name_of

# An "array" is NumPy's, and is stored as it is. "PIL" is stored as uint8 [C, H, W]. "Image" is
# torchvision's subclass of Tensor. An "object" is anything else, and is kept in a list.
Form: TypeAlias = Literal["tensor", "array", "PIL", "Image", "object"]
_MODES = ("L", "LA", "RGB", "RGBA")  # those that a number of channels tells apart


def form_of(value: Any) -> Form:
    pillow, vision = sys.modules.get("PIL.Image"), sys.modules.get("torchvision.tv_tensors")
    if type(value) is Tensor:
        return "tensor"
    if is_array(value) and value.dtype.kind in "biuf":
        return "array"
    if pillow and isinstance(value, pillow.Image) and value.mode in _MODES:
        return "PIL"
    return "Image" if vision and type(value) is vision.Image else "object"


def stored(value: Any, form: Form) -> Any:
    """Return a sample as something that can be collated."""
    if form == "PIL":
        pixels = torch.frombuffer(bytearray(value.tobytes()), dtype=torch.uint8)
        return pixels.view(value.height, value.width, -1).permute(2, 0, 1)
    return value.as_subclass(Tensor) if form == "Image" else value


def restored(row: Tensor, form: Form) -> Any:
    """The reverse of `stored`, for a row on the host."""
    if form == "PIL":
        pixels = row.view(-1, *row.shape[-2:]).permute(1, 2, 0).squeeze(2)
        return importlib.import_module("PIL.Image").fromarray(pixels.numpy())
    if form == "Image":
        return importlib.import_module("torchvision.tv_tensors").Image(row)
    return row.numpy() if form == "array" else row


def expected(name: str, data: Tensor, steps: list[Any]) -> Form:
    """The form in which `steps` take the rows of a tensor.

    One that was written for PIL images would refuse a tensor. It is given the images that the
    tensor holds, so that one transform serves a dataset, its store and its shards.
    """
    names = [name_of(step) for step in steps]
    for step, kind in zip(steps, names, strict=True):
        if kind in ("ToPILImage", "ToImage", "Normalize", "ToDtype", "ConvertImageDtype"):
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


def of_column(data: Any) -> Form:
    return "array" if is_array(data) else "tensor"
