"""Data and checked options -> a store, with the transforms that can run once applied."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor

from .base import backends
from .base.arguments import warn
from .engine import Engine
from .kernels.cpu import HOST
from .kernels.draws import Draws
from .packing import own_transforms, stock, together
from .packing.datasets import ACT_WHEN_PACKED, add_dataset
from .packing.dense import densified
from .packing.options import require_images, require_used
from .packing.pending import all_steps, split
from .packing.reading import is_map_style
from .schema import nesting
from .schema.builder import Builder, Options, uncompacted
from .schema.forms import PICTURES, is_tv_form, restored
from .schema.nodes import GraphNode, ObjectsNode, walk
from .schema.samples import first_sample, samples_in
from .store import Store, engine_of, repacked
from .transforms import attaching, geometry
from .transforms.applying import steps_in, transforms_in
from .transforms.attaching import Transform
from .transforms.forms import WHOLE
from .transforms.graph import Draft, Graph
from .transforms.known import is_deterministic, is_for_graphs, is_known, is_marked
from .transforms.samples import Pending


def build(
    data: object,
    options: Options,
    device: torch.device | None,
    backend: str | None = None,
    *,
    copy: bool = False,
    transform: Transform | None = None,
    memory_format: torch.memory_format | None = None,
) -> Store:
    """`pack`, once its arguments are checked. It leaves trying the transforms to its caller."""
    attaching.check(transform)
    if together.are_tensors_for(transform, data):
        data, copy = build(data, options, device, backend, copy=copy), False
        options = Options(compact=options.compact)
    if isinstance(data, Store):
        if own_transforms.is_frozen(data, options):
            data = _frozen(data)
        if not options.compact:
            data = Store(Engine(uncompacted(engine_of(data).readable()), engine_of(data).asked))
        if options.follow_batch or options.paddings or (options.exclude_keys and not options.dense):
            raise ValueError(ACT_WHEN_PACKED)
        engine, device = engine_of(data), device or data.device
        if options.dense:
            sparse = build(
                data, Options(), None, copy=copy, transform=transform, memory_format=memory_format
            )
            packed = nesting.placed(
                densified(engine_of(sparse).readable(), options), device, False, options.on_host
            )
            return Store(
                Engine(packed, backend or backends.carried(engine.asked, engine.device, device))
            )
        if transform is None and memory_format is None:
            return repacked(data, device, backend, copy, options.on_host)
        if options.on_host is None:  # for its samples, should they be packed anew
            options = options._replace(on_host=engine.table.on_host)
        tree = engine.source.recipe.tree
        once = split(all_steps(transform))[0] if len(data) else []
        if not isinstance(tree, GraphNode) and _is_packed_anew(engine, transform):
            backend = backend or backends.carried(engine.asked, engine.device, device)
            return build(
                _samples_of(data),
                options,
                device,
                backend,
                transform=transform,
                memory_format=memory_format,
            )
        if not (isinstance(tree, GraphNode) and once):
            recipe = attaching.in_format(
                attaching.attached(engine.source, transform), memory_format
            ).recipe
            return _run_once(
                Store(
                    engine.moved(device, backend, copy=copy, recipe=recipe, on_host=options.on_host)
                ),
                memory_format,
                options,
            )
        # Its first steps run once, so the graphs are packed anew.
        options = options._replace(
            follow_batch=frozenset(Graph(Draft(engine.source), tree).followed)
        )
        backend = backend or backends.carried(engine.asked, engine.device, device)
        data = samples_in(tree, data.collate(range(len(data))), engine.source.recipe.objects)
    # With grad on, so that a sample that would carry a gradient is seen to.
    with torch.inference_mode(False), torch.enable_grad():
        builder = Builder(options)
        tree = add_dataset(builder, data, transform=transform)
        require_used(builder, tree)
        by_host, device = options.dense or builder.on_host, device or builder.home()
        packed = builder.finish(tree, HOST if by_host else device, copy=copy)
        if by_host or options.on_host is not None:
            packed = densified(packed, options) if options.dense else packed
            packed = nesting.placed(packed, device, False, builder.on_host)
    store = Store(Engine(attaching.in_format(packed, memory_format), backend))
    if (
        stock.own_rules()
        and transform is None
        and is_map_style(data)
        and not isinstance(data, tuple | Mapping)
    ):
        stock.compare_rows(data, len(store), store.collate)
    return _run_once(store, memory_format, options)


def _run_once(store: Store, memory_format: torch.memory_format | None, options: Options) -> Store:
    """Keep the results of deterministic transforms that would run in Python for each batch."""
    engine = engine_of(store)
    if len(store) and not engine.per_sample:
        require_images(engine.packed, memory_format)
    elif len(store) and memory_format == torch.channels_last and options.augment != "known":
        _require_images_from_python(engine)  # but not for a shard, which is read beside training
    steps = steps_in(engine.source.recipe)
    known = all(is_known(step) and is_deterministic(step) for step in steps)
    if (
        engine.per_sample
        and known
        and len(store)
        and not engine.table.levels
        and not any(map(is_for_graphs, steps))
        and not any(_is_typed(node.form) for node in transforms_in(engine.source.recipe.tree))
    ):
        with contextlib.suppress(ValueError):  # they differ in shape, or a step fails on them
            return build(
                _samples_of(store),
                Options(compact=options.compact, on_host=engine.table.on_host),
                store.device,
                engine.asked,
                memory_format=memory_format,
            )
    return store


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


def _frozen(store: Store) -> Store:
    """With one result of its transforms."""
    engine = engine_of(store)
    graphs = [node for node in walk(engine.source.recipe.tree) if isinstance(node, GraphNode)]
    follow = {key for node in graphs for key in Graph(Draft(engine.source), node).followed}
    follow |= {key for n in transforms_in(engine.source.recipe.tree) for key in n.follow_batch}
    if any(column.stacked_level is not None for column in engine.table.columns):
        raise ValueError(
            "freeze=True cannot pack a store with padded or dense fields anew. Pass it with the "
            "dataset that has the transform."
        )
    options = Options(frozenset(follow), on_host=engine.table.on_host)
    return build(
        list(map(store.__getitem__, range(len(store)))), options, store.device, engine.asked
    )


def _samples_of(store: Store) -> list[object]:
    """As they went in. A PIL image is in the form in which it can also go into a store."""

    def restore(row: Tensor, form: str) -> object:
        return Pending(row.cpu(), form, []) if form == "PIL" else restored(row, form)

    engine = engine_of(store)
    each = (engine.collate([row], None, Draws()) for row in range(len(store)))
    return [first_sample(engine.packed, row, batch, restore) for row, batch in enumerate(each)]


def one_of_each_shape(store: Store) -> set[int]:
    """The first sample; and of images that differ in size, the lowest and the narrowest."""
    (table, recipe), rows = engine_of(store).source, {0} if len(store) else set[int]()
    for node in transforms_in(recipe.tree) if table.selection is None else ():
        if isinstance(node.value, ObjectsNode) and node.form in ("tensor", "PIL", "Image"):
            sizes = [(0, 0, *image.shape) for image in recipe.objects[node.value.values]]
            rows |= {min(range(len(sizes)), key=lambda i: sizes[i][d]) for d in (-2, -1)}
    return rows


def warn_of_python(store: Store) -> None:
    for name, reason in engine_of(store).per_sample:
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
            f"the stock loader.{advice}"
        )
