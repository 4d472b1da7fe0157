"""Data and checked options -> a store, with the transforms that can run once applied."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import torch

from .base import backends
from .base.arguments import warn
from .engine import Engine
from .kernels.cpu import HOST
from .kernels.draws import Draws
from .packing import stock
from .packing.datasets import ACT_WHEN_PACKED, add_dataset
from .packing.dense import densified
from .packing.pending import all_steps, split
from .packing.reading import is_map_style
from .schema import nesting
from .schema.builder import Builder, Options
from .schema.nodes import GraphNode, ObjectsNode
from .schema.samples import first_sample
from .store import Store, engine_of, repacked
from .transforms import attaching
from .transforms.applying import steps_in, transforms_in
from .transforms.attaching import Transform
from .transforms.graph import Draft, Graph
from .transforms.known import is_deterministic, is_for_graphs, is_known, is_marked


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
    """`pack`, once its arguments are checked. It runs no transform that is left to Python."""
    attaching.check(transform)
    if isinstance(data, Store):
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
        if not isinstance(tree, GraphNode) and any(map(is_marked, once)) and not engine.random:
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
                options.compact,
            )
        # Its first steps run once, so the graphs are packed anew.
        options = options._replace(
            follow_batch=frozenset(Graph(Draft(engine.source), tree).followed)
        )
        backend = backend or backends.carried(engine.asked, engine.device, device)
        data = data.collate(range(len(data))).cpu().to_data_list()
    # With grad on, so that a sample that would carry a gradient is seen to.
    with torch.inference_mode(False), torch.enable_grad():
        builder = Builder(options)
        tree = add_dataset(builder, data, transform=transform)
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
    return _run_once(store, memory_format, options.compact)


def _run_once(store: Store, memory_format: torch.memory_format | None, compact: bool) -> Store:
    """Keep the results of deterministic transforms that would run in Python for each batch."""
    engine = engine_of(store)
    steps = steps_in(engine.source.recipe)
    known = all(is_known(step) and is_deterministic(step) for step in steps)
    if (
        engine.per_sample
        and known
        and len(store)
        and not engine.table.levels
        and not any(map(is_for_graphs, steps))
    ):
        with contextlib.suppress(ValueError):  # they differ in shape, or a step fails on them
            return build(
                _samples_of(store),
                Options(compact=compact, on_host=engine.table.on_host),
                store.device,
                engine.asked,
                memory_format=memory_format,
            )
    return store


def _samples_of(store: Store) -> list[object]:
    engine, rows = engine_of(store), range(len(store))
    return [first_sample(engine.source, row, engine.collate([row], None, Draws())) for row in rows]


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
