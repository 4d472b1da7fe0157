"""A table, its recipe and its backend: all of a store that is not public."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .base import addresses, backends, host_indices, memory
from .base.arguments import Indices, as_indices, lie_on_device
from .base.counter import Counter
from .base.pinning import pinned
from .kernels import cuda
from .kernels.backend import Collator, DeviceCollator, Outputs
from .kernels.batched import collator_of
from .kernels.draws import Draws, draws_of
from .kernels.order import Run
from .kernels.table import DENSE, Plan, Table, strides
from .padding.padder import Padders
from .padding.refill import Contents
from .schema import cutting, nesting, nodes, overflow
from .schema.dense_size import DenseSize
from .schema.nodes import Assemble
from .schema.origin import Origin
from .schema.recipe import Packed, Recipe, assembler
from .schema.trimming import trimmed
from .transforms.applying import Applied, applied
from .transforms.per_sample import Request


class Engine:
    """Turns indices into batches.

    `finish(*outputs_of(indices))` is a whole batch, for contiguous int64 `[B]` indices where the
    collator reads them. Both are chosen once, so that a batch pays for no dispatch. Neither refers
    to the engine, whose memory is thus freed without the garbage collector.

    `source` is what is stored, and `packed` the same with its transforms worked in. If they are
    `random`, only the methods make a batch, since it needs draws.
    """

    unread: Callable[[], None] | None = None  # reads the data, if they are still in a file

    def __init__(self, source: Packed, backend: str | None, parent: Engine | None = None) -> None:
        """`backend` is what the user has asked for. A subset has its `parent`'s data."""
        with torch.inference_mode(False):
            self.applied: Applied = applied(source) if parent is None else parent.applied
            packed, device = self.applied.packed, source.table.device
            self.stores: list[Engine] = (
                [Engine(store, backend) for store in source.recipe.stores]
                if parent is None
                else parent.stores
            )
            self.random: bool = self.applied.random or any(store.random for store in self.stores)
            self._counter = Counter(device) if self.random else None
        self.per_sample: tuple[tuple[str, str], ...] = sum(
            (store.per_sample for store in self.stores), self.applied.per_sample
        )
        self._takes_request = bool(self.per_sample or self.stores)
        table = packed.table._replace(selection=source.table.selection, planned=packed.planned)
        if parent is not None:  # which may have had to copy some to pin them
            table = table._replace(columns=parent.table.columns, pins=parent.table.pins)
        table = table._replace(guard=DenseSize.of(Packed(table, packed.recipe)))
        self.table: Table = pinned(table)
        table = self.table
        self.recipe, self.device, self.asked = packed.recipe, device, backend
        self.packed = packed = packed._replace(table=table)
        self.source = source._replace(table=source.table._replace(planned=source.planned))
        self.identity = object()  # stands for this engine where it must not be kept alive
        self.assemble = assembler(_with_stores(self.recipe, self.stores), self.device)
        self.finish = _checked(self.assemble, self.recipe.limits)
        with torch.inference_mode(False):
            name, collator = backends.start(
                backend if parent is None else parent.backend,
                self.device,
                lambda kernels: collator_of(
                    kernels.Collator, table, parent.collator if parent else None
                ),
            )
        self.backend: str = name
        self.collator: Collator = collator
        self.reads_device_indices = collator.reads_device_indices
        self.origin: Origin = Origin(packed) if parent is None else parent.origin
        self.padders = Padders(packed, collator, self.origin, [name for name, _ in self.per_sample])
        self.outputs_of: Callable[..., Outputs] = collator.collate
        if isinstance(collator, DeviceCollator) and self.reads_device_indices:
            known = functools.partial(host_indices.collate, collator, self.identity, self.device)
            self.outputs_of = known if table.planned else collator.gather

    def batches(self, run: Run) -> Iterator[object]:
        """Yield the batches of a run over these samples, with no tensor of indices."""
        made = self.collator.batches(run)
        if self._takes_request:
            return map(self._finish_in_python, made, map(Request, draws_of(run)))
        return itertools.starmap(self.finish, made)

    def draws_for(self, indices: Indices) -> Draws | None:
        """Those of a Sampler's positions, or else new ones; or None if nothing is random."""
        if self._counter is None:
            return None
        return host_indices.draws_of(indices) or self._counter.draws()

    def collate(
        self,
        indices: Indices,
        each: Callable[[Tensor], Tensor] | None = None,
        draws: Draws | None = None,
    ) -> object:
        """Collate indices of any kind, and pass every output through `each`."""
        if type(indices) is list and each is None and not self.random:
            made = self.collator.collate_list(indices)
            if made is not None:
                return self.finish(*made)
        draws = draws or self.draws_for(indices)
        outputs, plan = self.outputs(indices, draws)
        if self._takes_request:
            outputs = outputs if each is None else list(map(each, outputs))
            return self._finish_in_python((outputs, plan), Request(draws or Draws(), each))
        return self.finish(outputs if each is None else list(map(each, outputs)), plan)

    def _finish_in_python(self, made: Outputs, request: Request) -> object:
        outputs: list[Any] = [*made[0], request]
        return self.finish(outputs, made[1])

    def outputs(self, indices: Indices, draws: Draws | None) -> Outputs:
        """The kernel's tensors, for indices of any kind."""
        tensor, planned = as_indices(indices), self.table.planned
        shape = tensor.shape
        if len(shape) != 1 and (planned or self.per_sample):
            raise ValueError(
                f"Graphs and Python objects take indices of shape [B], not {list(shape)}. "
                "Pass indices.flatten(), or call collate once for each row."
            )
        if self.reads_device_indices and lie_on_device(indices, self.device):
            outputs, plan = self.outputs_of(
                tensor if planned else tensor.to(self.device).view(-1), draws=draws
            )
        else:
            cuda.refuse_capture(tensor.device)
            outputs, plan = self.collator.collate(tensor.cpu().view(-1), None, draws)
        if len(shape) != 1:  # in place: a view would not own its storage
            for out, column in zip(outputs, self.table.columns, strict=True):
                sizes = *shape, *out.shape[1:]
                out.as_strided_(sizes, strides(sizes, column.channels_last))
        return outputs, plan

    def contents_of(self, out: object) -> Contents:
        return Contents(self.recipe.objects).read(self.recipe.tree, out)

    def refill(self, indices: Indices, out: object) -> object:
        self.padders.require_shapes()
        contents = self.contents_of(out)
        plan = self.padders.fill(
            indices, contents.tensors(len(self.table.columns)), self.draws_for(indices)
        )
        contents.belong_to(self.origin)
        for node, parent, key in contents.lists:
            items = self.padders.objects(node)([], plan)
            if isinstance(parent[key], list):
                parent[key][:] = items
            else:
                parent[key] = items
        return out

    def read(self) -> None:
        """`Store` calls it before it hands out an engine, and so must compiled code."""
        if (read := self.unread) is not None:
            read()
            self.unread = None

    def readable(self) -> Packed:
        """The contents, for code that reads the data on the current stream."""
        self.read()
        self.collator.prepare()
        for store in self.stores:
            store.readable()
        return self.source

    def subset(self, rows: Tensor) -> Engine:
        """`rows` are in range, and on the host."""
        return Engine(cutting.selected(self.source, rows), self.asked, parent=self)

    def moved(
        self,
        device: torch.device,
        backend: str | None,
        *,
        copy: bool = False,
        recipe: Recipe | None = None,
        on_host: bool | None = None,
    ) -> Engine:
        """This engine if it is as asked already, and else another, perhaps with a new `recipe`."""
        there = device == self.device and on_host in (None, self.table.on_host)
        if there and backend in (None, self.backend) and not copy and not recipe:
            return self
        source = Packed(self.readable().table, recipe or self.source.recipe)
        source = nesting.placed(
            nesting.flattened(trimmed(source)) if copy else source, device, copy, on_host
        )
        self.readable()  # raises if a mapped file has changed meanwhile
        return Engine(source, backend or backends.carried(self.asked, self.device, device))

    def unshared(self) -> Engine:
        """This engine, or one with copies of the tensors that somebody else could still write."""
        columns = self.source.table.columns
        held = addresses.held_elsewhere([column.data for column in columns])
        if not (shared := [i for i in held if columns[i].level == DENSE]):  # as no others are
            return self
        columns = memory.place(self.readable().table.columns, self.table.data_device, copied=shared)
        return Engine(
            self.source._replace(table=self.source.table._replace(columns=columns)), self.asked
        )


def _with_stores(recipe: Recipe, stores: list[Engine]) -> Recipe:
    """Have each of the stores collate its own part of a batch, with draws of its own."""

    def call(number: int) -> Assemble:
        collate = stores[number].collate

        def batch(outputs: list[Any], plan: Plan) -> object:
            if not outputs or type(outputs[-1]) is not Request:
                return collate(plan.samples())
            draws, each = outputs[-1]
            return collate(plan.samples(), each, draws.branch(number + 1))

        return batch

    def change(node: nodes.Node) -> nodes.Node:
        return nodes.CallNode(call(node.store)) if isinstance(node, nodes.StoreNode) else node

    return recipe._replace(tree=nodes.mapped(recipe.tree, change)) if stores else recipe


def _checked(assemble: Assemble, limits: list[overflow.Limit]) -> Assemble:
    """Refuse a batch in which a narrow index type has wrapped round."""
    if not limits:
        return assemble
    safe = overflow.safe_batch_size(limits)

    def finish(outputs: list[Tensor], plan: Plan) -> object:
        if plan.slots > safe:
            overflow.check(limits, plan)
        return assemble(outputs, plan)

    return finish
