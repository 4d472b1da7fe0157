"""Samples on their way into a store, with the transforms that each batch will apply to them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..base.libraries import is_tensordict
from ..schema.builder import Builder, Options
from ..schema.containers import is_record, is_sequence, items_of, with_items
from ..schema.forms import form_of, is_pillow, is_tv_form, with_form
from ..schema.graph_support import is_graph
from ..schema.nodes import ColumnNode, Node
from ..schema.objects import ATOMS
from ..stages.transforms import forms, geometry, known, samples
from ..stages.transforms.attaching import Transform, by_key, node_of
from ..stages.transforms.forms import WHOLE
from ..stages.transforms.samples import OwnTransforms, Pending
from .originals import add_originals, are_originals
from .with_masks import add_whole, shows_pillow

__all__ = ["Deferred", "Pending", "add_pending", "all_steps", "can_fuse", "deferring", "split"]
__all__ += ["steps_of_value", "with_steps"]

_IN_COLUMNS = "tensor", "array", "PIL", "Image"  # the forms that the kernels can transform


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

    def __init__(self, *transforms: Any, whole: bool = False) -> None:
        self._steps, self._whole = known.steps_of(*transforms), whole
        self._once, self._later = split(self._steps)
        self._edits = any(map(known.is_marked, self._once))
        self._is_fixed = all(map(known.is_deterministic, self._steps))

    def __call__(self, value: Any) -> Any:
        if self._whole:
            value = samples.mapped(_unwrapped, value)
            if any(isinstance(leaf, Pending) for leaf in samples.leaves(value)):
                return Pending(value, WHOLE, self._steps)
        elif isinstance(value := _unwrapped(value), Pending):
            return dataclasses.replace(value, steps=[*value.steps, *self._steps])
        value = samples.copied(value) if self._edits else value
        value, later = samples.transformed("", value, self._once, self._whole), self._later
        form = WHOLE if self._whole else form_of(value)
        if self._is_fixed and form not in _IN_COLUMNS and (form == WHOLE or is_tv_form(form)):
            value, later = samples.transformed("", value, later, self._whole), []  # none is fused
        if form == WHOLE or (form == "object" and is_pillow(value)):  # which closes their files
            value = samples.mapped(lambda v: samples.copied(v) if is_pillow(v) else v, value)
        return samples.pending(value, form, later)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, Pending) and not value.steps:
        return samples.original(value.value, value.form, value.metadata)
    return value


def all_steps(transform: Transform | None) -> list[Any]:
    if isinstance(transform, Mapping):
        return [step for each in transform.values() for step in all_steps(each)]
    return known.steps_of(transform)


def steps_of_value(name: str, transform: Transform | None) -> list[Any]:
    """For one value, which is no mapping."""
    by_key(name, transform, None)
    return known.steps_of(transform)


def deferring(name: str, like: Any, transform: Transform | None) -> Callable[[Any], Any]:
    """Return what gives `transform` to a sample of the structure of `like`."""
    if transform is None:
        return lambda sample: sample
    if isinstance(like, Mapping) or (
        is_record(like) and (isinstance(transform, Mapping) or _has_targets(like))
    ):
        if is_tensordict(like):
            raise TypeError(f"The samples of {name} take no transform. Pass torch.stack(samples).")
        items = items_of(like)
        inside = {key: geometry.forms_in(item) for key, item in items.items()}
        if geometry.takes_whole(transform, list(inside.values()), is_mapping=True):
            return Deferred(transform, whole=True)
        given = by_key(name, transform, list(items)).items()
        geometry.require_targets_moved(name, transform, inside)
        each = {key: deferring(f"{name}[{key!r}]", items[key], own) for key, own in given}

        def in_mapping(sample: Any) -> Any:
            changed = {
                key: each[key](value) if key in each else value
                for key, value in items_of(sample).items()
            }
            return with_items(sample, changed)

        return in_mapping
    if is_sequence(like) and len(like) and (isinstance(like, tuple) or type(like[0]) not in ATOMS):
        if geometry.takes_whole(transform, list(map(geometry.forms_in, like)), is_mapping=False):
            return Deferred(transform, whole=True)
        first = deferring(f"{name}[0]", like[0], transform)
        return lambda sample: samples.sequence_like(sample, [first(sample[0]), *list(sample)[1:]])
    by_key(name, transform, None)
    return Deferred(transform)


def _has_targets(record: Any) -> bool:
    return not isinstance(record, Pending) and geometry.has_targets(geometry.forms_in(record))


def add_pending(
    builder: Builder, name: str, given: Sequence[Any], add: Callable[[list[Any]], Node]
) -> Node:
    """Some of the values have transforms. `add` packs values that have none."""
    every = [each if isinstance(each, Pending) else Pending(each, "object", []) for each in given]
    shared = _SharedSteps()
    every = list(map(shared.of, every))
    form, steps, values = every[0].form, every[0].steps, [each.value for each in every]
    kinds = {each.form for each in every}
    if len(shared.lists) > 1 or shared.is_nested or (len(kinds) > 1 and WHOLE in kinds and steps):
        own = OwnTransforms([step for each in shared.lists.values() for step in each])
        kept = [dataclasses.replace(each, value=samples.copied(each.value)) for each in every]
        return with_steps(builder, name, builder.objects(name, kept), [own], "object")
    if not steps:
        node = add(list(map(samples.collatable, values)))
        return with_form(node, form) if kinds in ({"PIL"}, {"Image"}) else node
    if len(kinds) > 1:
        form, values = "object", [samples.original(e.value, e.form, e.metadata) for e in every]
    if is_graph(values[0]):
        packs = can_fuse(steps, builder.options)
    else:
        packs = form in _IN_COLUMNS and len({(value.shape, value.dtype) for value in values}) == 1
    if form == "tensor":
        form = forms.expected(name, values[0][None], steps)
    if not packs and is_graph(values[0]) and not builder.options.share_objects:
        values = list(map(samples.copied, values))
    if form == WHOLE and (whole := add_whole(builder, name, values, steps, add)) is not None:
        value = whole
    elif not packs and are_originals(values, form, steps):
        value = add_originals(builder, name, values, form)
    else:
        value = add(values) if packs else builder.objects(name, values)
    form = form if form in (*_IN_COLUMNS, WHOLE) else "object"
    node = with_steps(builder, name, value, steps, form)
    if kinds == {"PIL"} and shows_pillow(steps):
        builder.per_sample = True
        notes = builder.keep([each.metadata for each in every])
        return dataclasses.replace(node, notes=notes)  # type: ignore[call-arg]
    return node


class _SharedSteps:
    """Gives equal steps one list."""

    def __init__(self) -> None:
        self.lists: dict[object, list[Any]] = {}
        self.is_nested = False  # whether a value with steps holds another
        self._by_identity: dict[tuple[int, ...], list[Any]] = {}

    def of(self, each: Pending) -> Pending:
        identity, value = tuple(map(id, each.steps)), each.value
        if identity not in self._by_identity:
            key = tuple([known.summary([s]) if known.is_known(s) else id(s) for s in each.steps])
            self._by_identity[identity] = self.lists.setdefault(key, known.snapshot(each.steps))
        if each.form in (WHOLE, "object") and any(
            isinstance(leaf, Pending) for leaf in samples.leaves(value)
        ):
            self.is_nested = True
            value = samples.mapped(lambda v: self.of(v) if isinstance(v, Pending) else v, value)
            steps = [OwnTransforms([]), *self._by_identity[identity]]
            return Pending(value, each.form, steps)
        return Pending(value, each.form, self._by_identity[identity], each.metadata)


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
    if form == "tensor" and isinstance(value, ColumnNode) and is_tv_form(value.form):
        form = value.form  # a mask stays one under Convert
    if not steps:
        return with_form(value, form)
    node, options = node_of(name, value, steps, form, builder.keep), builder.options
    keys = tuple(sorted(options.follow_batch)), tuple(sorted(options.exclude_keys))
    return dataclasses.replace(node, follow_batch=keys[0], exclude_keys=keys[1])
