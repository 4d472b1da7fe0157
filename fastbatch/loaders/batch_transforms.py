"""Warns when a transform that is written for one sample is given whole batches."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..base.arguments import warn
from ..kernels.torch_internals import is_compiled
from ..packing.reachable import profiled, reachable
from ..schema.graph_support import is_graph

Transform = Callable[[Any], Any]

# These give a batch what they would give each of its graphs.
_BATCH_SAFE = {"ToDevice", "Constant", "OneHotDegree", "LinearTransformation", "Compose"}
# These draw once a call, as do all whose names begin with "Rand".
_DRAWING = {"ColorJitter", "AutoAugment", "TrivialAugmentWide", "AugMix", "ElasticTransform"}
_DRAWING |= {"GaussianBlur", "ScaleJitter", "JPEG"}
_MIXING = {"MixUp", "CutMix"}  # these are meant for batches


def check(transform: object) -> None:
    """Warn if `transform` is one for single samples, or a sequence of transforms with one in it."""
    if transform is not None and not callable(transform):
        raise TypeError(f"batch_transform must be callable, not {transform!r}.")
    if (found := next(filter(_fault, _parts(transform)), None)) is not None:
        _warn(found)


class Watch:
    """Looks at the first batch of a transform that only refers to one for single samples."""

    def __init__(self) -> None:
        self._cleared: object = None

    def __reduce__(self) -> Any:
        return Watch, ()

    def around(self, transform: Transform) -> Transform:
        """Return what to call in its place, for one pass."""
        if transform is self._cleared:
            return transform

        def call(batch: Any) -> Any:
            if transform is self._cleared:
                return transform(batch)
            self._cleared = transform
            compiled = is_compiled(transform) or is_dynamo_compiling()
            if compiled or any(map(_fault, _parts(transform))):  # `check` has spoken of those
                return transform(batch)
            suspect = any(map(_is_suspect, reachable([transform], (object,))))
            with _noticing(batch) if suspect else contextlib.nullcontext():
                return transform(batch)

        return call


def _is_suspect(item: object) -> bool:
    """Whether it is such a transform, or the module or the class to make one from."""
    if type(item) is types.ModuleType:
        return item.__name__.startswith(("torchvision", "torch_geometric"))
    return ".transforms" in item.__module__ if issubclass(type(item), type) else bool(_fault(item))


@contextlib.contextmanager
def _noticing(batch: object) -> Iterator[None]:
    images, found = max(_tensors(batch), key=Tensor.dim, default=None), []

    def is_batch(value: object) -> bool:
        if is_graph(value):
            return hasattr(type(value), "from_data_list")
        return images is not None and any(
            tensor.dim() >= max(images.dim(), 3) and len(tensor) == len(images) > 1
            for tensor in _tensors(value)
        )

    def notice(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name in ("forward", "__call__"):
            caller, *arguments = frame.f_locals.values() or [None]
            if _fault(caller) and any(map(is_batch, arguments)):
                found.append(caller)

    with profiled(notice):
        yield
    if found:
        _warn(found[0])


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _parts(transform: object) -> Iterator[object]:
    """The transform, and all that it is known to pass its input on to."""
    yield transform
    listed = transform if isinstance(transform, nn.Sequential | tuple) else None
    if _names(transform, "torchvision.") or _names(transform, "torch_geometric."):
        listed = getattr(transform, "transforms", None)
    for part in listed or ():
        yield from _parts(part)


def _names(transform: object, package: str) -> list[str]:
    classes = type(transform).__mro__
    return [c.__name__ for c in classes if c.__module__.startswith(f"{package}transforms")]


def _fault(transform: Any) -> str:
    """What the transform does wrong to a batch, if anything."""
    graphs, images = _names(transform, "torch_geometric."), _names(transform, "torchvision.")
    if graphs and graphs[0] not in _BATCH_SAFE:
        return "takes a batch for one graph"
    if any(name.startswith("Rand") or name in _DRAWING for name in images):
        parts = getattr(transform, "transforms", None) or [None]
        fixed = "GaussianBlur" in images and len(set(transform.sigma)) == 1
        if not fixed and not all(type(part).__name__ in _MIXING for part in parts):
            return "draws once for a whole batch"
    return ""


def _warn(transform: object) -> None:
    warn(
        f"{type(transform).__name__} is written for one sample, and as batch_transform it "
        f"{_fault(transform)}. To apply it to each sample, pass it as transform=."
    )
