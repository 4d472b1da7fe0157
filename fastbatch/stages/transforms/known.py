"""The transforms that fastbatch knows, by their exact classes.

Trying one twice proves nothing: two calls of `RandomFlip` agree half the time. A subclass may do
anything. One that is listed as deterministic draws no random numbers and keeps no state.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ...kernels.torch_internals import has_hooks
from .torchvision_internals import POLICY_PARTS, policy_of

_GRAPHS, _IMAGES = "torch_geometric.transforms.", "torchvision.transforms."
# The kernels do these as fast as they would read their results, so the data stay as they are.
FUSED = """
    CenterCrop ConvertImageDtype Normalize Pad PILToTensor ToDtype ToImage ToPILImage ToPureTensor
    ToTensor
""".split()  # noqa: SIM905
_DETERMINISTIC = {
    _GRAPHS: """
        AddRandomWalkPE AddRemainingSelfLoops AddSelfLoops Cartesian Center Constant Delaunay
        Distance FaceToEdge GCNNorm GenerateMeshNormals IndexToMask KNNGraph
        LargestConnectedComponents LineGraph LinearTransformation LocalCartesian LocalDegreeProfile
        MaskToIndex NormalizeFeatures NormalizeScale OneHotDegree PointPairFeatures Polar
        RadiusGraph RemoveDuplicatedEdges RemoveIsolatedNodes RemoveSelfLoops SIGN Spherical
        TargetIndegree ToDense ToSparseTensor ToUndirected TwoHop VirtualNode
    """.split(),  # noqa: SIM905
    _IMAGES: [*FUSED, "Grayscale", "Resize"],
}
_RANDOM = {
    _GRAPHS: """
        FixedPoints RandomFlip RandomJitter RandomRotate RandomScale RandomShear SamplePoints
    """.split(),  # noqa: SIM905
    _IMAGES: """
        AutoAugment ColorJitter GaussianBlur RandAugment RandomAdjustSharpness RandomAffine
        RandomAutocontrast RandomCrop RandomEqualize RandomErasing RandomGrayscale
        RandomHorizontalFlip RandomInvert RandomPosterize RandomResizedCrop RandomRotation
        RandomSolarize RandomVerticalFlip TrivialAugmentWide
    """.split(),  # noqa: SIM905
}
CONTAINERS = "RandomApply", "RandomChoice", "Views"  # which are known if all that they hold is
MARK = "__fastbatch_deterministic__"  # an attribute, so that copies and pickles keep it


def is_marked(x: object) -> bool:
    """Whether the user has called it, or its exact class, deterministic."""
    if type(x).__name__ == "Lambda" and name_of(x) and is_marked(vars(x).get("lambd")):
        return True
    return MARK in getattr(x, "__dict__", ()) or MARK in vars(type(x))


def name_of(step: object) -> str | None:
    """The name of the library's class that `step` is of, unless it was altered."""
    cls = type(step)
    if "__fastbatch_views__" in vars(cls):
        return "Views"
    if not cls.__module__.startswith((_GRAPHS, _IMAGES)) or _is_altered(step):
        return None
    return cls.__name__


def _is_altered(step: object) -> bool:
    methods = {"forward", "transform", "make_params", "get_params", *POLICY_PARTS}
    methods |= {"_transform", "_get_params"}  # their names before torchvision 0.21
    return not methods.isdisjoint(vars(step)) or (isinstance(step, nn.Module) and has_hooks(step))


def is_for_graphs(step: object) -> bool:
    return type(step).__module__.startswith(_GRAPHS)


def is_v2(step: object) -> bool:
    return type(step).__module__.startswith(f"{_IMAGES}v2.")


def _is_listed(step: object, names: dict[str, list[str]]) -> bool:
    return name_of(step) in names[_GRAPHS if is_for_graphs(step) else _IMAGES]


def is_deterministic(step: object) -> bool:
    """Whether it may run once, and not once an epoch. Only a marked one may edit its input."""
    listed = _is_listed(step, _DETERMINISTIC) and not getattr(step, "inplace", False)
    return listed or is_marked(step)


def is_random(step: object) -> bool:
    """Whether it may draw, as any unknown one may."""
    return not _is_listed(step, _DETERMINISTIC) and not is_marked(step)


def is_known(step: Any) -> bool:
    if name_of(step) in CONTAINERS:
        return all(map(is_known, steps_of(*step.transforms)))
    return _is_listed(step, _DETERMINISTIC) or _is_listed(step, _RANDOM)


def options_of(step: Any) -> list[list[Any]]:
    """The steps of each transform that one of `CONTAINERS` holds. `RandomApply` holds one."""
    if name_of(step) == "RandomApply":
        return [steps_of(*step.transforms)]
    return [steps_of(each) for each in step.transforms]


def ends_with_views(steps: list[Any]) -> bool:
    return bool(steps) and name_of(steps[-1]) == "Views"


def steps_of(*transforms: Any) -> list[Any]:
    """The transforms, with every `Compose` opened."""
    return list(_opened(transforms))


def _opened(transforms: Iterable[Any]) -> Iterator[Any]:
    for each in transforms:
        if name_of(each) == "Compose":
            yield from _opened(each.transforms)
        elif type(each) is nn.Sequential and not _is_altered(each):
            yield from _opened(each)
        elif each is not None and not (type(each) is nn.Identity and not _is_altered(each)):
            yield each


def snapshot(steps: Iterable[Any]) -> list[Any]:
    """Copy the known steps: the kernels would not see a later edit, so nothing may."""
    return [copy.deepcopy(step) if is_known(step) else step for step in steps]


def describe(step: Any) -> str:
    """Its name; or that of the first unknown transform in it."""
    if name_of(step) in CONTAINERS and not is_known(step):
        return describe(next(s for s in steps_of(*step.transforms) if not is_known(s)))
    return getattr(step, "__name__", type(step).__name__)


def summary(steps: Iterable[Any]) -> str:
    """Text that differs if known steps do. Their own `repr` leaves some arguments out."""
    return ", ".join(map(_summary, steps))


def _summary(step: Any) -> str:
    if not is_known(step):
        return describe(step)
    arguments = {
        key: value.tolist() if isinstance(value, Tensor) else value
        for key, value in vars(step).items()
        if not key.startswith("_") and key not in ("training", "transforms")
    }
    if name_of(step) == "AutoAugment" and is_v2(step):  # whose policy may have been replaced
        arguments["policies"] = policy_of(step)
    inner = list(map(summary, options_of(step))) if name_of(step) in CONTAINERS else []
    inner = inner if name_of(step) == "RandomApply" else [f"[{each}]" for each in inner]
    listed = ", ".join([*inner, *(f"{key}={value}" for key, value in arguments.items())])
    return f"{'v2.' * is_v2(step)}{describe(step)}({listed})"


def are_same(a: list[Any], b: list[Any]) -> bool:
    return a is b or (
        len(a) == len(b)
        and all(
            x is y or (is_known(x) and _summary(x) == _summary(y))
            for x, y in zip(a, b, strict=True)
        )
    )


class Words:
    """Gives each random step of a store words of its own. See kernels/draws.py.

    Deterministic steps take none, so the draws do not depend on whether those ran when packing.
    """

    GATE = 15  # the one of a step's words that says whether it applies
    _EACH = 16

    def __init__(self, used: int = 0) -> None:
        self.used = used

    def take(self) -> int:
        """Return the number of the first."""
        self.used += self._EACH
        return self.used - self._EACH


class UnsupportedError(Exception):
    """A step has to run on each sample in Python. The message says why, if the step is known."""
