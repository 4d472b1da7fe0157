"""Refuses to give whole batches to a transform that is written for one sample."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..base.reachable import profiled, reachable
from ..kernels.torch_internals import is_compiled
from ..schema.forms import form_of
from ..schema.graph_support import is_graph

Transform = Callable[[Any], Any]

# These give a batch the graphs that they would make of each.
_BATCH_SAFE = """
    AddRandomWalkPE AddRemainingSelfLoops AddSelfLoops Compose Constant FaceToEdge GCNNorm
    GenerateMeshNormals KNNGraph LinearTransformation LocalDegreeProfile OneHotDegree
    PointPairFeatures RadiusGraph RandomJitter RemoveDuplicatedEdges RemoveSelfLoops SIGN ToDevice
    ToSparseTensor ToUndirected TwoHop
""".split()  # noqa: SIM905
# So do these, unless they divide by the greatest value that they find.
_NORMALIZING = "Cartesian", "Distance", "Polar", "Spherical", "TargetIndegree"
# These draw once a call, as do all whose names begin with "Rand".
_DRAWING = {"ColorJitter", "AutoAugment", "TrivialAugmentWide", "AugMix", "ElasticTransform"}
_DRAWING |= {"GaussianBlur", "JPEG", "_RandomApplyTransform"}
# These are meant for batches: they mix its images, or draw the one size that all must have.
_FOR_BATCHES = {"MixUp", "CutMix", "RandomResize", "RandomShortestSize", "ScaleJitter"}
# These draw nothing but whether they apply.
_GATED = """
    RandomAdjustSharpness RandomApply RandomAutocontrast RandomEqualize RandomGrayscale
    RandomHorizontalFlip RandomInvert RandomPosterize RandomSolarize RandomVerticalFlip
""".split()  # noqa: SIM905
_RANGES = {"GaussianBlur": "sigma", "JPEG": "quality", "RandomRotation": "degrees"}
_WATCHED = 16  # batches, since a function may call such a transform for only some


def check(transform: object) -> None:
    """Raise if `transform` is one for single samples, or a sequence with one in it."""
    if transform is not None and not callable(transform):
        raise TypeError(f"batch_transform must be callable, not {transform!r}.")
    if (found := next(filter(_fault, _parts(transform)), None)) is not None:
        raise _refusal(found)


class Watch:
    """Looks at the first batches of a transform that only refers to one for single samples."""

    def __init__(self) -> None:
        self._transform: object = None
        self._left = 0  # batches to look at

    def around(self, transform: Transform) -> Transform:
        """Return what to call in its place, for one pass."""
        if transform is self._transform and not self._left:
            return transform

        def call(batch: Any) -> Any:
            if transform is not self._transform:
                compiled = is_compiled(transform) or is_dynamo_compiling()
                suspect = not compiled and any(map(_is_suspect, reachable([transform], (object,))))
                self._transform, self._left = transform, _WATCHED * suspect
            if not self._left or is_dynamo_compiling():
                return transform(batch)
            with _noticing(batch):
                result = transform(batch)
            self._left -= 1
            return result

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
            (tensor.dim() >= max(images.dim(), 4) or (tensor.dim(), images.dim()) == (3, 3))
            and len(tensor) == len(images) > 1
            and form_of(tensor) != "Video"  # whose frames are meant to share their draws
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
        raise _refusal(found[0])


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
    if graphs := _names(transform, "torch_geometric."):
        local = graphs[0] in _NORMALIZING and (not transform.norm or transform.max is not None)
        return "" if local or graphs[0] in _BATCH_SAFE else "takes a batch for one graph"
    return "draws once for a whole batch" if _draws_once(transform) else ""


def _draws_once(transform: Any) -> bool:
    """Whether it is torchvision's, and gives a batch what it would not give each image."""
    names = _names(transform, "torchvision.")
    if not any(name.startswith("Rand") or name in _DRAWING for name in names):
        return False
    name, chance = names[0], getattr(transform, "p", None)
    if name in _FOR_BATCHES or (name in _GATED and chance == 1) or chance == 0:
        return False
    if name in _RANGES:
        return len(set(getattr(transform, _RANGES[name]))) > 1
    inner = (_names(part, "torchvision.")[:1] for part in _parts(transform))
    chosen = {each for own in inner for each in own}
    others = chosen - _FOR_BATCHES - {"RandomApply", "RandomChoice", "Compose", "Identity"}
    return bool(others) or chosen.isdisjoint(_FOR_BATCHES)


def _refusal(transform: object) -> ValueError:
    once = (
        "If the batch is to be one graph, call it on a Data with the batch's fields."
        if _names(transform, "torch_geometric.")
        else "For one draw for all its images, call it on tv_tensors.Video(images)."
    )
    return ValueError(
        f"{type(transform).__name__} is written for one sample, and as batch_transform it "
        f"{_fault(transform)}. To apply it to each sample, pass it as transform=. {once}"
    )
