"""Data and checked options -> a store's engine, with the transforms that can run once applied."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import backends
from ..base.arguments import warn
from ..kernels.cpu import HOST
from ..kernels.draws import Draws
from ..schema import nesting
from ..schema.builder import Builder, Options, uncompacted
from ..schema.forms import PICTURES, is_tv_form, restored
from ..schema.nodes import GraphNode, ObjectsNode, walk
from ..schema.samples import first_sample, samples_in
from ..sources import own_transforms, stock, together
from ..sources.datasets import ACT_WHEN_PACKED
from ..sources.options import require_images, require_used
from ..sources.pending import all_steps, split
from ..sources.reading import is_map_style
from ..sources.source import Input, add
from ..stages.dense import densified
from ..stages.transforms import attaching, geometry
from ..stages.transforms.applying import steps_in, transforms_in
from ..stages.transforms.attaching import Transform
from ..stages.transforms.forms import WHOLE
from ..stages.transforms.graph import Draft, Graph
from ..stages.transforms.known import is_deterministic, is_for_graphs, is_known, is_marked
from ..stages.transforms.samples import Pending
from .engine import Engine
from .store import Store, engine_of


class Target(NamedTuple):
    """Those of `pack`'s arguments that say what becomes of the columns."""

    device: torch.device | None = None
    backend: str | None = None
    copy: bool = False
    transform: Transform | None = None
    memory_format: torch.memory_format | None = None


def build(data: object, options: Options, target: Target) -> Engine:
    """`pack`, once its arguments are checked. It leaves trying the transforms to its caller."""
    attaching.check(target.transform)
    if together.are_tensors_for(target.transform, data):
        data = build(data, options, target._replace(transform=None, memory_format=None))
        options, target = Options(compact=options.compact), target._replace(copy=False)
    data = engine_of(data) if isinstance(data, Store) else data
    return (_rebuilt if isinstance(data, Engine) else _packed)(data, options, target)


def _packed(data: Any, options: Options, target: Target) -> Engine:
    device, backend, copy, transform, memory_format = target
    # With grad on, so that a sample that would carry a gradient is seen to.
    with torch.inference_mode(False), torch.enable_grad():
        builder = Builder(options)
        tree = add(builder, Input(data, transform=transform))
        require_used(builder, tree)
        by_host, device = options.dense or builder.on_host, device or builder.home()
        packed = builder.finish(tree, HOST if by_host else device, copy=copy)
        if by_host or options.on_host is not None:
            packed = densified(packed, options) if options.dense else packed
            packed = nesting.placed(packed, device, False, builder.on_host)
    engine = Engine(attaching.in_format(packed, memory_format), backend)
    rows = is_map_style(data) and not isinstance(data, tuple | Mapping)
    if rows and transform is None and stock.own_rules():
        stock.compare_rows(data, engine.table.size, engine.collate)
    return _run_once(engine, memory_format, options)


def _rebuilt(engine: Any, options: Options, target: Target) -> Engine:
    """Return the same engine if it is as asked already."""
    if own_transforms.is_frozen(engine, options):
        engine = _frozen(engine)
    if not options.compact:
        engine = Engine(uncompacted(engine.readable()), engine.asked)
    if options.follow_batch or options.paddings or (options.exclude_keys and not options.dense):
        raise ValueError(ACT_WHEN_PACKED)
    _, backend, copy, transform, memory_format = target
    device = target.device or engine.device
    anew = Target(device, backend or backends.carried(engine.asked, engine.device, device))
    if options.dense:
        sparse = _rebuilt(engine, Options(), target._replace(device=None, backend=None))
        packed = densified(sparse.readable(), options)
        return Engine(nesting.placed(packed, device, False, options.on_host), anew.backend)
    if transform is None and memory_format is None:
        return engine.moved(device, backend, copy=copy, on_host=options.on_host)
    if options.on_host is None:  # for its samples, should they be packed anew
        options = options._replace(on_host=engine.table.on_host)
    anew = anew._replace(transform=transform, memory_format=memory_format)
    source, size = engine.readable(), engine.table.size
    if not isinstance(tree := source.recipe.tree, GraphNode):
        if _is_packed_anew(engine, transform):
            return _packed(_samples_of(engine), options, anew)
    elif size and split(all_steps(transform))[0]:  # its first steps run once
        options = options._replace(follow_batch=frozenset(Graph(Draft(source), tree).followed))
        graphs = samples_in(tree, engine.collate(range(size)), source.recipe.objects)
        return _packed(graphs, options, anew._replace(copy=copy))
    recipe = attaching.in_format(attaching.attached(source, transform), memory_format).recipe
    moved = engine.moved(device, backend, copy=copy, recipe=recipe, on_host=options.on_host)
    return _run_once(moved, memory_format, options)


def _run_once(
    engine: Engine, memory_format: torch.memory_format | None, options: Options
) -> Engine:
    """Keep the results of deterministic transforms that would run in Python for each batch."""
    if not engine.table.size:
        return engine
    if not engine.per_sample:
        require_images(engine.packed, memory_format)
        return engine
    if memory_format == torch.channels_last and options.augment != "known":
        _require_images_from_python(engine)  # but not for a shard, which is read beside training
    steps = steps_in(engine.source.recipe)
    if (
        all(is_known(step) and is_deterministic(step) for step in steps)
        and not engine.table.levels
        and not any(map(is_for_graphs, steps))
        and not any(_is_typed(node.form) for node in transforms_in(engine.source.recipe.tree))
    ):
        with contextlib.suppress(ValueError):  # they differ in shape, or a step fails on them
            options = Options(compact=options.compact, on_host=engine.table.on_host)
            target = Target(engine.device, engine.asked, memory_format=memory_format)
            return _packed(_samples_of(engine), options, target)
    return engine


def _require_images_from_python(engine: Engine) -> None:
    dims = set[int]()

    def note(tensor: Tensor) -> Tensor:
        dims.add(tensor.dim())
        return tensor

    engine.collate([0], note, Draws())
    if 4 not in dims:
        raise ValueError(
            "memory_format=torch.channels_last is for images [B, C, H, W], and the transforms give "
            "none. Leave it out, or give each image a dimension for its channels."
        )


def _is_packed_anew(engine: Engine, transform: Transform | None) -> bool:
    """Whether the first steps for a store run once, since the kernels cannot do them."""
    if engine.random or not (steps := all_steps(transform)) or not engine.table.size:
        return False
    forms = attaching.forms_below(engine.source.recipe.tree, engine.source)
    if any(map(_is_typed, forms)) and all(map(is_deterministic, steps)) and not engine.table.levels:
        attaching.attached(engine.source, transform)  # which raises if a form is lost
        if not geometry.is_in_place(transform):
            return True
    return any(map(is_marked, split(steps)[0]))


def _is_typed(form: str) -> bool:
    """Whether later transforms go by a class that a batch from Python would not have."""
    return form == WHOLE or (is_tv_form(form) and form not in PICTURES)


def _frozen(engine: Engine) -> Engine:
    """With one result of its transforms."""
    engine.read()
    graphs = [node for node in walk(engine.source.recipe.tree) if isinstance(node, GraphNode)]
    follow = {key for node in graphs for key in Graph(Draft(engine.source), node).followed}
    follow |= {key for n in transforms_in(engine.source.recipe.tree) for key in n.follow_batch}
    if any(column.stacked_level is not None for column in engine.table.columns):
        raise ValueError(
            "freeze=True cannot pack a store with padded or dense fields anew. Pass it with the "
            "dataset that has the transform."
        )
    options = Options(frozenset(follow), on_host=engine.table.on_host)
    samples = list(map(engine.sample, range(engine.table.size)))
    return _packed(samples, options, Target(engine.device, engine.asked))


def _samples_of(engine: Engine) -> list[object]:
    """As they went in. A PIL image is in the form in which it can also go into a store."""

    def restore(row: Tensor, form: str) -> object:
        return Pending(row.cpu(), form, []) if form == "PIL" else restored(row, form)

    each = (engine.collate([row], None, Draws()) for row in range(engine.table.size))
    return [first_sample(engine.packed, row, batch, restore) for row, batch in enumerate(each)]


def one_of_each_shape(engine: Engine) -> set[int]:
    """The first sample; and of images that differ in size, the lowest and the narrowest."""
    (table, recipe), rows = engine.source, {0} if engine.table.size else set[int]()
    for node in transforms_in(recipe.tree) if table.selection is None else ():
        if isinstance(node.value, ObjectsNode) and node.form in ("tensor", "PIL", "Image"):
            sizes = [(0, 0, *image.shape) for image in recipe.objects[node.value.values]]
            rows |= {min(range(len(sizes)), key=lambda i: sizes[i][d]) for d in (-2, -1)}
    return rows


def warn_of_python(engine: Engine) -> None:
    for name, reason in engine.per_sample:
        why = (
            f"cannot be fused here: {reason.rstrip('.')}"
            if reason
            else "is no transform that fastbatch knows"
        )
        advice = (
            " If neither it nor a step before it is random, fastbatch.deterministic(t) has it run "
            "once, when packing."
        ) * (not reason)
        warn(
            f"{name} {why}. It runs on each sample in Python, which is right, but about as slow as "
            f"the stock loader. A Loader's num_workers can share the work.{advice}"
        )
