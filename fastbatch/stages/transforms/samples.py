"""One sample on its way through steps in Python."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from ...base.arguments import is_array
from ...base.libraries import is_tensordict
from ...schema.containers import is_record, is_sequence, items_of, list_like, with_items
from ...schema.forms import PICTURES, form_of, is_pillow, is_tv_tensor, pixels_of, restored
from ...schema.graph_support import graph_support, is_graph
from ...schema.objects import ATOMS, MAX_DEPTH, deeper, snapshot
from .forms import WHOLE, Form
from .known import describe, is_v2, name_of

# The containers that torchvision's v2 looks into, as it does into a namedtuple.
_OPENED = tuple, list, dict, collections.OrderedDict, collections.defaultdict, collections.deque


@dataclasses.dataclass(frozen=True, slots=True)
class Pending:
    """A value, with the steps that each batch will apply to it."""

    value: Any  # as it is stored
    form: Form
    steps: list[Any]
    metadata: dict[str, Any] | None = None  # of a PIL image

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The dataset uses .{name} of its transform's result, so fastbatch cannot apply that "
            "transform later. Take it out of the dataset, and pass it as transform=."
        )


def pending(value: Any, form: Form, steps: list[Any]) -> Pending:
    if form == "PIL":
        return Pending(pixels_of(value), form, steps, _metadata_of(value))
    return Pending(value.as_subclass(Tensor) if form == "Image" else value, form, steps)


def original(value: Any, form: Form, metadata: dict[str, Any] | None) -> Any:
    """The reverse of `pending`."""
    return with_metadata(restored(value, form), metadata) if form in ("PIL", "Image") else value


def _metadata_of(image: Any) -> dict[str, Any]:
    """Pillow reads the EXIF tags from `info`, if they are there."""
    tags = {} if "exif" in image.info else dict(image.getexif())
    own = {name: getattr(image, name, None) for name in ("format", "filename")}
    found = {"info": dict(image.info), "tags": tags, **own}
    return {name: value for name, value in found.items() if value}


def with_metadata(image: Any, metadata: dict[str, Any] | None) -> Any:
    for name, value in (metadata or {}).items():
        if name == "tags":
            image.getexif().update(value)
        else:
            setattr(image, name, copy.copy(value))
    return image


class OwnTransforms:
    """The step for samples that have or hold a `Pending`, and so bring their own steps."""

    def __init__(self, transforms: list[Any]) -> None:
        self.transforms = transforms  # those of all samples
        self.__name__ = "The dataset's own transform"


def opened(steps: list[Any]) -> list[Any]:
    each = (step.transforms if isinstance(step, OwnTransforms) else [step] for step in steps)
    return [step for own in each for step in own]


def steps_for(sample: Any, steps: list[Any]) -> list[Any]:
    """Those that `transformed` will apply to this sample."""
    if not steps or not isinstance(steps[0], OwnTransforms):
        return steps
    inside = (leaf for leaf in leaves(sample) if isinstance(leaf, Pending))
    return [*(step for leaf in inside for step in steps_for(leaf.value, leaf.steps)), *steps[1:]]


def transformed(name: str, sample: Any, steps: list[Any], whole: bool) -> Any:
    """If it is `whole`, a sequence's items are the arguments, as in torchvision's datasets."""
    for step in steps:
        if isinstance(step, OwnTransforms):
            sample = mapped(functools.partial(_finished, name), sample)
            continue
        if whole and is_v2(step) and name_of(step) not in ("ToImage", "ToTensor", "Lambda"):
            _require_seen(step, sample)
        spread = whole and is_sequence(sample)
        try:
            result = step(*sample) if spread else step(sample)
        except Exception as error:
            raise ValueError(
                f"{describe(step)} fails on a sample{name and ' of '}{name}, which it is given as "
                f"{_outline(sample, whole)}: {type(error).__name__}: {error}"
            ) from error
        is_alike = spread and type(result) is tuple and len(result) == len(sample)
        sample = sequence_like(sample, list(result)) if is_alike else result
    return sample


def _finished(name: str, leaf: Any) -> Any:
    if not isinstance(leaf, Pending):
        return leaf
    value = copied(original(leaf.value, leaf.form, leaf.metadata))
    return transformed(name, value, leaf.steps, leaf.form == WHOLE)


def _require_seen(step: Any, sample: Any) -> None:
    """v2 passes over what it does not know, and else takes the first plain tensor for the image."""
    found, left = [], [sample]
    while left:
        if (items := _items(value := left.pop())) is None:
            found.append(value)
        elif type(value) in _OPENED or hasattr(value, "_fields"):
            left += reversed(list(items.values()))
        elif any(map(is_tv_tensor, leaves(value))):
            raise TypeError(
                f"{describe(step)} does not look into a {type(value).__name__}, and would pass "
                "over the image or the mask in it. Put those in a dict or a tuple."
            )
    if not any(is_pillow(value) or form_of(value) in PICTURES for value in found):
        first = next((value for value in found if type(value) is Tensor), None)
        arrays = any(is_array(value) and value.ndim > 1 for value in found)
        if arrays if first is None else first.dim() < 2:
            raise TypeError(
                f"{describe(step)} would move the masks or boxes of a sample, but does not find "
                "its image. Wrap that in tv_tensors.Image, or put v2.ToImage() first for an array."
            )


def _outline(sample: Any, whole: bool) -> str:
    if whole:
        return (
            f"{f'{len(sample)} arguments' if is_sequence(sample) else 'a whole'}, since its masks, "
            "boxes and keypoints must move with its image. The transforms of torchvision's v2 do "
            "that, and v2.Lambda(f, type(image)) gives f the image alone"
        )
    if isinstance(sample, Tensor):
        return f"a tensor of {sample.dtype}{list(sample.shape)}"
    if is_pillow(sample):
        return f"a PIL image of the mode {sample.mode} (v2.ToImage() makes a tensor of that)"
    return repr(sample) if is_graph(sample) else f"an object of the class {type(sample).__name__}"


def copied(sample: Any) -> Any:
    """For steps that may edit it."""
    if type(sample) is Tensor:
        return sample.clone()
    return _copied_graph(sample) if is_graph(sample) else mapped(_copied_leaf, sample)


def _copied_leaf(value: Any) -> Any:
    if is_pillow(value):
        return with_metadata(value.copy(), _metadata_of(value))
    if is_graph(value):
        return _copied_graph(value)
    return value.clone() if hasattr(type(value), "clone") else snapshot(value)


def _copied_graph(graph: Any) -> Any:
    """Its own `clone` would make a list of every tuple."""
    graph = copy.copy(graph)
    for fields in graph_support().fields_by_type(graph).values():
        for key, item in fields.items():
            fields[key] = copied(item)
    return graph


def collatable(sample: Any) -> Any:
    """With the pixels of each PIL image."""
    if type(sample) is Tensor or is_graph(sample) or not any(map(_has_pixels, leaves(sample))):
        return sample
    return mapped(lambda leaf: pixels_of(leaf) if _has_pixels(leaf) else leaf, sample)


def _has_pixels(value: object) -> bool:
    return is_pillow(value) and form_of(value) == "PIL"


def _items(value: Any) -> Mapping[Any, Any] | None:
    """Of a container that may hold more than numbers and text."""
    if isinstance(value, Tensor | Pending) or is_graph(value) or is_tensordict(value):
        return None
    if isinstance(value, Mapping) or is_record(value):
        return items_of(value)
    if is_sequence(value) and not ATOMS.issuperset(map(type, value)):
        return dict(enumerate(value))
    return None


def leaves(sample: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    if (items := _items(sample)) is None:
        yield sample
    elif id(sample) not in above and len(above) < MAX_DEPTH:  # or else packing will raise
        for item in items.values():
            yield from leaves(item, (*above, id(sample)))


def mapped(function: Callable[[Any], Any], sample: Any, depth: int = 0) -> Any:
    """Return new containers of the same kinds, with each leaf changed."""
    if (items := _items(sample)) is None:
        return function(sample)
    depth = deeper(depth, "A sample")
    changed = {key: mapped(function, item, depth) for key, item in items.items()}
    if is_sequence(sample):
        return sequence_like(sample, list(changed.values()))
    return with_items(sample, changed)


def sequence_like(like: Any, items: list[Any]) -> Any:
    if isinstance(like, tuple):
        return type(like)(*items) if hasattr(like, "_fields") else tuple(items)
    return list_like(like, items)
