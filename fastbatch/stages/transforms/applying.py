"""The stage of transforms: it fuses what it can into the table, and leaves the rest to steps."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...base.addresses import held_elsewhere
from ...kernels import cuda
from ...kernels.cpu import HOST
from ...kernels.table import DENSE, Column
from ...kernels.words import widened
from ...schema import nodes
from ...schema.forms import is_tv_form, with_form
from ...schema.nodes import (
    ColumnNode,
    DenseNode,
    DictNode,
    GraphNode,
    ListNode,
    Node,
    OriginalsNode,
    Role,
    TransformNode,
)
from ...schema.recipe import Context, Packed, Recipe
from ..stage import Staged, Step, in_python
from . import batched, columns, points
from .chain import Place
from .columns import Result, Source
from .forms import WHOLE
from .geometry import picture_and_masks
from .graph import Draft, Graph
from .known import Words, describe, ends_with_views, is_for_graphs, is_known, is_random, name_of
from .per_sample import PerSample
from .resizing import OriginalImages, Originals
from .samples import OwnTransforms, opened


def transforms_in(tree: Node) -> list[TransformNode]:
    return [node for node in nodes.walk(tree) if isinstance(node, TransformNode)]


def steps_in(recipe: Recipe) -> list[Any]:
    own = opened([s for node in transforms_in(recipe.tree) for s in recipe.objects[node.steps]])
    return [*own, *(step for store in recipe.stores for step in steps_in(store.recipe))]


class Transforms(NamedTuple):
    """Does what the recipe's `TransformNode`s say."""

    backend: str | None = None

    def apply(self, staged: Staged) -> Staged:
        """Raise if a transform does not fit the data, as far as that shows without running it."""
        source = staged.packed
        if not transforms_in(source.recipe.tree):
            return staged
        work = _Work(source, Place(source.table.device, self.backend))
        with HOST:  # whatever the default device is
            tree = nodes.mapped(source.recipe.tree, work.apply)
        draft, used = work.draft, sorted(set(nodes.referred(tree, Role.COLUMN)))
        places = {column: place for place, column in enumerate(used)}

        def renumbered(node: Node) -> Node:
            if type(node) is not ColumnNode:
                return node
            return dataclasses.replace(node, column=places[node.column])

        kept, offsets = tuple([draft.columns[i] for i in used]), draft.offsets
        if all(c.level == DENSE for c in kept) and not nodes.referred(
            tree, Role.LEVEL, Role.LEVELS
        ):
            offsets = offsets[:, :0]  # those of originals, which their own kernel reads
        table = source.table._replace(columns=kept, offsets=offsets)
        steps = [*staged.steps, *batched.steps_of(table)]
        compile = functools.partial(work.compile, steps, len(kept))
        tree = nodes.mapped(nodes.mapped(tree, renumbered), compile)
        per_sample = source.recipe.per_sample or work.reads_rows
        recipe = source.recipe._replace(tree=tree, objects=draft.objects, per_sample=per_sample)
        random = any(map(is_random, steps_in(source.recipe))) or bool(work.per_sample)
        return Staged(Packed(table, recipe), tuple(steps), random, tuple(work.per_sample))


def not_dense(transform: str, reason: str = "") -> TypeError:
    return TypeError(
        f"{transform} cannot be fused into a dense batch{reason and ': '}{reason}. If it is not "
        "random, wrap it in fastbatch.deterministic and pass it with the dataset, and it runs "
        "once, when packing. Otherwise do it in batch_transform=, or leave out dense=True."
    )


class _Work:
    def __init__(self, source: Packed, place: Place) -> None:
        self.draft, self._words, self._place = Draft(source), Words(), place
        self.per_sample: list[tuple[str, str]] = []
        self.reads_rows = False

    def apply(self, node: Node) -> Node:
        """Return a `TransformNode` only with the steps that are left to Python."""
        if not isinstance(node, TransformNode):
            return node
        value, steps = node.value, self.draft.objects[node.steps]
        if (source := self._source(value, node.form)) is not None:
            return self._images(node, source, steps)
        if node.form == WHOLE and (found := self._pictures_and_masks(value)):
            return self._together(node, found, steps)
        culprit, reason = _culprit(steps), ""
        if isinstance(value, GraphNode | DenseNode) and all(map(is_known, steps)):
            trial = copy.copy(self.draft)
            try:
                value = points.transformed(trial, node.name, value, steps, self._words)
                self.draft = trial
                return value
            except points.LeftToPythonError as error:
                culprit, reason = error.args
        elif steps:
            reason = _why_objects(node, culprit)
        return self._in_python(node, steps, culprit, reason)

    def _source(self, node: Node, form: str) -> Source | None:
        every = self.draft.columns
        if isinstance(node, ColumnNode) and every[node.column].level == DENSE:
            return Source(widened(every[node.column]), form)
        if not isinstance(node, OriginalsNode):
            return None
        name = every[node.pixels.column].name
        row = Column(name, torch.empty(1, *node.channels, 1, 1, dtype=torch.uint8))
        return Source(row, form, self._originals(node))

    def _originals(self, node: OriginalsNode) -> Originals:
        every = self.draft.columns
        flat, sizes = every[node.pixels.column], widened(every[node.sizes.column]).data
        starts = cuda.uploaded(self.draft.offsets[:-1, flat.level], sizes.device)
        return Originals(flat.data, starts, sizes)

    def _placed(self, result: Result, node: Node, is_first: bool = True) -> Node:
        """Put a column in the place of the node's, or beside it."""
        if result.column is None:
            return node
        if is_first and isinstance(node, ColumnNode):
            self.draft.columns[node.column] = result.column
            return node
        self.draft.columns.append(result.column)
        return ColumnNode(len(self.draft.columns) - 1)

    def _images(self, node: TransformNode, source: Source, steps: list[Any]) -> Node:
        results = columns.transformed(source, steps, self._words, self._place, node.channels_last)
        made = []
        for at, result in enumerate(results if isinstance(results, list) else [results]):
            (_, form, rest, reason), value = result, self._placed(result, node.value, not at)
            if not node.summary and node.channels_last and reason:  # it only has a memory format
                raise ValueError(
                    f"memory_format cannot lay out {node.name}: {reason}. Leave it out."
                )
            own = with_form(value, form) if node.summary else value
            left = dataclasses.replace(node, value=own, form=form)
            made.append(self._in_python(left, rest, _culprit(rest, reason), reason))
        return ListNode(tuple(made), form="list") if isinstance(results, list) else made[0]

    def _pictures_and_masks(self, tree: Node) -> dict[Node, Source]:
        """Of a sample, if those are all that torchvision's v2 would change."""
        leaves = list(_leaves(tree, self.draft.objects))
        forms = [getattr(leaf, "form", "") or "tensor" * _has_rows(leaf) for leaf in leaves]
        wanted = picture_and_masks(forms)
        others = {form for i, form in enumerate(forms) if i not in wanted}
        if not wanted or None in leaves or any(map(is_tv_form, others)) or "array" in others:
            return {}
        found: Any = {leaves[i]: self._source(leaves[i], forms[i]) for i in wanted}
        sizes = {s and s.column.data.shape[-2:] for s in found.values()}
        return found if len(sizes) == 1 and None not in sizes else {}

    def _together(self, node: TransformNode, found: dict[Node, Source], steps: list[Any]) -> Node:
        given = list(found.values()), steps, self._words, self._place, node.channels_last
        results = columns.together(*given)
        made = {
            own: with_form(self._placed(result, own), result.form)
            for own, result in zip(found, results, strict=True)
        }
        left = dataclasses.replace(node, value=_replaced(node.value, made))
        _, _, rest, reason = results[0]
        culprit = _culprit(rest, reason)
        return self._in_python(left, rest, culprit, reason or _why_objects(node, culprit))

    def _in_python(self, node: TransformNode, steps: list[Any], culprit: Any, reason: str) -> Node:
        if not steps:
            return node.value
        if isinstance(node.value, DenseNode):
            raise not_dense(describe(culprit), reason if is_known(culprit) else "")
        if name_of(culprit) == "Views" and node.form in (WHOLE, "object"):
            reason = f"the samples of {node.name} are not single images"
        has_reason = is_known(culprit) or isinstance(culprit, OwnTransforms)
        self.per_sample.append((describe(culprit), reason if has_reason else ""))
        value = self._as_stored(nodes.mapped(node.value, self._as_samples))
        form = "object" if isinstance(node.value, OriginalsNode) else node.form
        self.draft.objects.append((steps, self._words.take()))
        return dataclasses.replace(node, value=value, steps=len(self.draft.objects) - 1, form=form)

    def _as_samples(self, node: Node) -> Node:
        """The collate kernel cannot batch originals, so Python reads them one by one."""
        if not isinstance(node, OriginalsNode):
            return node
        self.reads_rows = True
        self.draft.objects.append(OriginalImages(self._originals(node), node.channels, node.form))
        return nodes.ObjectsNode(len(self.draft.objects) - 1, mutable=False, tuple=False)

    def _as_stored(self, node: Node) -> Node:
        """Leave out the kernel if it would only copy rows that nobody edits.

        A worker is then sent a batch's indices, and not its values.
        """
        if not isinstance(node, ColumnNode) or self._place.device != HOST:
            return node
        column = self.draft.columns[node.column]
        is_plain = (column.level, column.conversion, column.augment) == (DENSE, None, None)
        if not is_plain or column.data.dim() < 2 or held_elsewhere([column.data]):
            return node
        self.reads_rows = True
        self.draft.objects.append(column.data)
        return nodes.RowsNode(len(self.draft.objects) - 1, node.form)

    def compile(self, after: list[Step], columns: int, node: Node) -> Node:
        if not isinstance(node, TransformNode):
            return node
        value = node.value
        follow = Graph(self.draft, value).followed if isinstance(value, GraphNode) else []
        context = Context(self.draft.objects, self._place.device)
        return in_python(after, columns, PerSample(node, context, self._place, follow).batch)


def _culprit(steps: list[Any], reason: str = "") -> Any:
    """The step to name for running these in Python."""
    unknown = [step for step in steps if reason or not is_known(step)]
    return next(iter(unknown or steps[-1:] * ends_with_views(steps) or steps), None)


def _has_rows(node: Node | None) -> bool:
    return isinstance(node, ColumnNode | OriginalsNode)


def _leaves(node: Node, objects: nodes.Objects) -> Iterator[Any]:
    """What torchvision's v2 finds in a sample, in its order; or None for what may be anything."""
    if isinstance(node, ListNode | DictNode):
        like = node.type if isinstance(node, ListNode) else node.like
        is_plain = like is None or (isinstance(node, ListNode) and isinstance(objects[like], type))
        for item in node.items if is_plain and getattr(node, "orders", None) is None else [None]:
            yield from _leaves(item, objects) if item else [None]
    elif isinstance(node, nodes.ObjectsNode):
        yield None if node.mutable else node
    else:
        yield node if _has_rows(node) or isinstance(node, nodes.NoneNode) else None


def _replaced(node: Node, made: Mapping[Node, Node]) -> Node:
    if isinstance(node, ListNode | DictNode):
        return dataclasses.replace(node, items=tuple([_replaced(i, made) for i in node.items]))
    return made.get(node, node)


def _why_objects(node: TransformNode, step: object) -> str:
    """Why samples with only known steps were not packed."""
    if isinstance(step, OwnTransforms):
        return f"the samples of {node.name} differ in their transforms, or have several"
    if node.form == WHOLE:
        return f"the samples of {node.name} have boxes, keypoints, or masks that do not fit"
    if node.form != "object":
        return (
            f"the samples of {node.name} differ in shape. Start with Resize((h, w)) or CenterCrop; "
            "or for uint8 images, start the transform or each view with RandomResizedCrop"
        )
    if is_for_graphs(step):
        return "follow_batch or exclude_keys names a field that it may use"
    return f"the samples of {node.name} are not all plain tensors, or L, LA, RGB or RGBA images"
