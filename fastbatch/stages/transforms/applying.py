"""The stage of transforms: it fuses what it can into the table, and leaves the rest to steps."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any

from ...kernels.cpu import HOST
from ...kernels.table import DENSE
from ...kernels.words import widened
from ...schema import nodes
from ...schema.forms import with_form
from ...schema.nodes import ColumnNode, DenseNode, GraphNode, Node, Role, TransformNode
from ...schema.recipe import Context, Packed, Recipe, compile_node
from ..stage import Staged, Step, in_python
from . import batched, images, points
from .forms import WHOLE
from .graph import Draft, Graph
from .known import Words, describe, is_for_graphs, is_known, is_random
from .per_sample import PerSample
from .samples import OwnTransforms, opened


def transforms_in(tree: Node) -> list[TransformNode]:
    return [node for node in nodes.walk(tree) if isinstance(node, TransformNode)]


def steps_in(recipe: Recipe) -> list[Any]:
    own = opened([s for node in transforms_in(recipe.tree) for s in recipe.objects[node.steps]])
    return [*own, *(step for store in recipe.stores for step in steps_in(store.recipe))]


class Transforms:
    """Does what the recipe's `TransformNode`s say."""

    def apply(self, staged: Staged) -> Staged:
        """Raise if a transform does not fit the data, as far as that shows without running it."""
        source = staged.packed
        if not transforms_in(source.recipe.tree):
            return staged
        work = _Work(source)
        with HOST:  # whatever the default device is
            tree = nodes.mapped(source.recipe.tree, work.apply)
        draft, used = work.draft, sorted(set(nodes.referred(tree, Role.COLUMN)))
        places = {column: place for place, column in enumerate(used)}

        def renumbered(node: Node) -> Node:
            if type(node) is not ColumnNode:
                return node
            return dataclasses.replace(node, column=places[node.column])

        columns = tuple([draft.columns[i] for i in used])
        table = source.table._replace(columns=columns, offsets=draft.offsets)
        steps = [*staged.steps, *batched.steps_of(table)]
        compile = functools.partial(work.compile, steps, len(columns))
        tree = nodes.mapped(nodes.mapped(tree, renumbered), compile)
        recipe = source.recipe._replace(tree=tree, objects=draft.objects)
        random = any(map(is_random, steps_in(source.recipe))) or bool(work.per_sample)
        return Staged(Packed(table, recipe), tuple(steps), random, tuple(work.per_sample))


def not_dense(transform: str, reason: str = "") -> TypeError:
    return TypeError(
        f"{transform} cannot be fused into a dense batch{reason and ': '}{reason}. If it is not "
        "random, wrap it in fastbatch.deterministic and pass it with the dataset, and it runs "
        "once, when packing. Otherwise do it in batch_transform=, or leave out dense=True."
    )


class _Work:
    def __init__(self, source: Packed) -> None:
        self.draft, self._words, self._device = Draft(source), Words(), source.table.device
        self.per_sample: list[tuple[str, str]] = []

    def apply(self, node: Node) -> Node:
        """Return a `TransformNode` only with the steps that are left to Python."""
        if not isinstance(node, TransformNode):
            return node
        draft, value, form = self.draft, node.value, node.form
        rest: list[Any] = draft.objects[node.steps]
        culprit, reason = next((s for s in rest if not is_known(s)), rest[0] if rest else None), ""
        if isinstance(value, ColumnNode) and draft.columns[value.column].level == DENSE:
            given = widened(draft.columns[value.column]), form, rest, self._words, self._device
            draft.columns[value.column], form, rest, reason = images.transformed(
                *given, node.channels_last
            )
            if node.summary:  # or else it only has a memory format
                value = with_form(value, form)
            elif node.channels_last and reason:
                raise ValueError(
                    f"memory_format cannot lay out {node.name}: {reason}. Leave it out."
                )
            culprit = next(
                (s for s in rest if reason or not is_known(s)), rest[0] if rest else None
            )
        elif isinstance(value, GraphNode | DenseNode) and all(map(is_known, rest)):
            trial = copy.copy(draft)
            try:
                value, rest = points.transformed(trial, node.name, value, rest, self._words), []
                self.draft = trial
            except points.LeftToPythonError as error:
                culprit, reason = error.args
        elif rest:
            reason = _why_objects(node, culprit)
        if not rest:
            return value
        if isinstance(value, DenseNode):
            raise not_dense(describe(culprit), reason if is_known(culprit) else "")
        has_reason = is_known(culprit) or isinstance(culprit, OwnTransforms)
        self.per_sample.append((describe(culprit), reason if has_reason else ""))
        draft.objects.append((rest, self._words.take()))
        return dataclasses.replace(node, value=value, form=form, steps=len(draft.objects) - 1)

    def compile(self, after: list[Step], columns: int, node: Node) -> Node:
        if not isinstance(node, TransformNode):
            return node
        value = compile_node(node.value, Context(self.draft.objects, self._device))
        follow = Graph(self.draft, node.value).followed if isinstance(node.value, GraphNode) else []
        keys = [*dict.fromkeys([*follow, *node.follow_batch])], list(node.exclude_keys)
        objects = self.draft.objects
        (steps, word), notes = objects[node.steps], node.notes
        samples = value, node.value, objects, node.form, None if notes is None else objects[notes]
        run = PerSample(node.name, *samples, steps, word, self._device, node.channels_last, *keys)
        return in_python(after, columns, run.batch)


def _why_objects(node: TransformNode, step: object) -> str:
    """Why samples with only known steps were not packed."""
    if isinstance(step, OwnTransforms):
        return f"the samples of {node.name} differ in their transforms, or have several"
    if node.form == WHOLE:
        return f"the samples of {node.name} have masks, boxes or keypoints that move with the image"
    if node.form != "object":
        return (
            f"the samples of {node.name} differ in shape. Start with Resize((h, w)) or CenterCrop"
        )
    if is_for_graphs(step):
        return "follow_batch or exclude_keys names a field that it may use"
    return f"the samples of {node.name} are not all plain tensors, or L, LA, RGB or RGBA images"
