"""Samples on their way into a store, with the transforms that each batch will apply to them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ..base.libraries import is_tensordict
from ..schema.builder import Builder, Options
from ..schema.containers import is_record, items_of, list_like, mapping_like
from ..schema.graph_support import is_graph
from ..schema.nodes import Node
from ..schema.objects import ATOMS, snapshot
from ..transforms import forms, known
from ..transforms.attaching import Transform, by_key, node_of


@dataclass(frozen=True, slots=True)
class Pending:
    value: Any  # as it is stored
    form: forms.Form
    steps: list[Any]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The dataset uses .{name} of its transform's result, so fastbatch cannot apply that "
            "transform later. Take it out of the dataset, and pass it as transform=."
        )


def split(steps: list[Any], one_size: bool = False) -> tuple[list[Any], list[Any]]:
    """Return the steps that run once, when packing, and those that run for each batch.

    Unless the images have `one_size` already, cropping them may be what gives them that.
    """
    fused = [name for name in known.FUSED if one_size or name != "CenterCrop"]
    first = enumerate(itertools.takewhile(known.is_deterministic, steps), 1)
    cut = max((i for i, step in first if known.name_of(step) not in fused), default=0)
    return steps[:cut], steps[cut:]


class Deferred:
    """Stands in for a transform: it does what runs once, and leaves the rest pending."""

    def __init__(self, *transforms: Any) -> None:
        self._steps = known.steps_of(*transforms)
        self._once, self._later = split(self._steps)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Pending):
            return dataclasses.replace(value, steps=[*value.steps, *self._steps])
        for step in self._once:
            try:
                value = step(_copy_of(value) if known.is_marked(step) else value)
            except Exception as error:
                raise ValueError(
                    f"{known.describe(step)} fails on a sample: {type(error).__name__}: {error}"
                ) from error
        form = forms.form_of(value)
        return Pending(forms.stored(value, form), form, self._later)


def _copy_of(value: Any) -> Any:
    """For a step that may edit it."""
    return value.clone() if is_graph(value) else snapshot(value)


def all_steps(transform: Transform | None) -> list[Any]:
    if isinstance(transform, Mapping):
        return [step for each in transform.values() for step in all_steps(each)]
    return known.steps_of(transform)


def deferring(name: str, like: Any, transform: Transform | None) -> Callable[[Any], Any]:
    """Return what gives `transform` to a sample of the structure of `like`."""
    if transform is None:
        return lambda sample: sample
    if isinstance(like, Mapping) or (is_record(like) and isinstance(transform, Mapping)):
        if is_tensordict(like):
            raise TypeError(f"The samples of {name} take no transform. Pass torch.stack(samples).")
        items = items_of(like)
        given = by_key(name, transform, list(items)).items()
        each = {key: deferring(f"{name}[{key!r}]", items[key], own) for key, own in given}

        def in_mapping(sample: Any) -> Any:
            changed = {
                key: each[key](value) if key in each else value
                for key, value in items_of(sample).items()
            }
            return (
                changed
                if type(sample) is dict
                else mapping_like(type(sample) if is_record(sample) else sample, changed)
            )

        return in_mapping
    if (
        isinstance(like, tuple | list)
        and like
        and not (isinstance(like, list) and type(like[0]) in ATOMS)
    ):
        first = deferring(f"{name}[0]", like[0], transform)

        def in_sequence(sample: Any) -> Any:
            items = [first(sample[0]), *sample[1:]]
            if isinstance(sample, list):
                return list_like(sample, items)
            return type(sample)(*items) if hasattr(sample, "_fields") else tuple(items)

        return in_sequence
    by_key(name, transform, None)
    return Deferred(transform)


def add_pending(
    builder: Builder, name: str, samples: Sequence[Pending], add: Callable[[list[Any]], Node]
) -> Node:
    """`add` packs values that have no transform."""
    form, steps, values = samples[0].form, samples[0].steps, [each.value for each in samples]
    for at, each in enumerate(samples):
        if each.form != form or not known.are_same(each.steps, steps):
            raise unlike(name, at)
    if not steps:
        return add(values)
    if is_graph(values[0]):
        packs = can_fuse(steps, builder.options)
    else:
        packs = form != "object" and len({(value.shape, value.dtype) for value in values}) == 1
    if form == "tensor":
        form = forms.expected(name, values[0][None], steps)
    if not packs:
        return with_steps(builder, name, builder.objects(name, values), steps, form)
    return with_steps(builder, name, add(values), steps, form)


def can_fuse(steps: list[Any], options: Options) -> bool:
    """Whether to pack graphs that have these steps, or else to keep them as they are.

    Fields are left out and followed after the transforms, which may need or make them.
    """
    touched = (
        options.exclude_keys & {"pos", "face", "normal", "x", "num_nodes"}
        or "normal" in options.follow_batch
    )
    return not steps or (all(map(known.is_known, steps)) and not touched)


def with_steps(builder: Builder, name: str, value: Node, steps: list[Any], form: str) -> Node:
    if not steps:
        return value
    node, options = node_of(name, value, steps, form, builder.keep), builder.options
    keys = tuple(sorted(options.follow_batch)), tuple(sorted(options.exclude_keys))
    return dataclasses.replace(node, follow_batch=keys[0], exclude_keys=keys[1])


def unlike(name: str, at: int) -> ValueError:
    return ValueError(
        f"Samples 0 and {at} of {name} differ in their transforms, or in the kind of value that "
        "those get. Give all parts of the dataset one transform, or give each its own loader."
    )
