"""A table, its recipe, its stages and its backend: all of a store that is not public."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..base import addresses, backends, host_indices, memory
from ..base.arguments import Indices, as_indices, lie_on_device
from ..base.counter import Counter
from ..base.pinning import pinned
from ..kernels import cuda
from ..kernels.backend import Collator, DeviceCollator, Outputs
from ..kernels.draws import Draws
from ..kernels.order import Run, draws_of
from ..kernels.table import DENSE, Plan, Table, strides
from ..kernels.words import as_words
from ..schema import cutting, nesting, nodes, overflow
from ..schema.dense_size import DenseSize
from ..schema.nodes import Assemble
from ..schema.origin import Origin
from ..schema.recipe import Packed, Recipe, assembler
from ..schema.samples import first_sample
from ..schema.trimming import trimmed
from ..stages.padding.layout import Layout
from ..stages.stage import Each, Later, Request, Stage, Staged, in_python
from ..stages.transforms.applying import Transforms
from ..stages.transforms.batched import for_kernel


class Engine:
    """Turns indices into batches: one launch, then any steps, then the recipe.

    If it is `direct`, then `finish(*outputs_of(indices))` is a whole batch, for contiguous int64
    `[B]` indices where the collator reads them. Both are chosen once, so that a batch pays for no
    dispatch. Neither refers to the engine, whose memory is thus freed with no garbage collection.

    `source` is what is stored, and `packed` is what the stages have made of that.
    """

    unread: Callable[[], None] | None = None  # reads the data, if they are still in a file

    def __init__(self, source: Packed, backend: str | None, parent: Engine | None = None) -> None:
        """`backend` is what the user has asked for. A subset has its `parent`'s data."""
        self.device, self.asked = source.table.device, backend
        self.source = source._replace(table=source.table._replace(planned=source.planned))
        with torch.inference_mode(False):
            if parent is None:
                self.stores: list[Engine] = [Engine(each, backend) for each in source.recipe.stores]
                staged = _Stores(self.stores).apply(Transforms(backend).apply(Staged(source)))
            else:
                self.stores, staged = parent.stores, parent.staged
            packed = staged.packed
            table = packed.table._replace(selection=source.table.selection, planned=packed.planned)
            table = pinned(table._replace(guard=DenseSize.of(Packed(table, packed.recipe))))
            packed = Packed(table, packed.recipe)
            self.origin: Origin = Origin(packed) if parent is None else parent.origin
            wanted, shared = (
                (backend, None) if parent is None else (parent.backend, parent.collator)
            )
            name, collator = backends.start(
                wanted, self.device, lambda kernels: kernels.Collator(for_kernel(table), shared)
            )
            self.backend: str = name
            self._counter: Counter | None = None
            self._bind(staged._replace(packed=packed, origin=self.origin), collator)

    def _bind(self, staged: Staged, collator: Collator) -> None:
        self.staged: Staged = staged
        self.collator: Collator = collator
        self.packed, self._steps, self.random, self.per_sample, _ = staged
        self.table: Table = staged.packed.table
        self.recipe, self.reads_device_indices = staged.packed.recipe, collator.reads_device_indices
        self.direct = not (self._steps or self.random or self.table.slots)
        self.identity = object()  # stands for this engine where it must not be kept alive
        self.assemble = assembler(self.recipe, self.device)
        self.finish = _checked(self.assemble, self.recipe.limits)
        self.outputs_of: Callable[..., Outputs] = collator.collate
        if isinstance(collator, DeviceCollator):
            known = functools.partial(host_indices.collate, collator, self.identity, self.device)
            self.outputs_of = known if self.table.planned else collator.gather
        if self.random and self._counter is None:
            self._counter = Counter(self.device)
        self._derived: dict[Stage, Engine] = {}
        for cached in ("layout", "shapes"):  # of the engine that this may be a copy of
            vars(self).pop(cached, None)

    def then(self, *stages: Stage) -> Engine:
        """Return the engine of the same data with these stages too. It is made only once."""
        if not stages:
            return self
        if (stage := stages[0]) not in self._derived:
            with torch.inference_mode(False):
                staged, engine = stage.apply(self.staged), copy.copy(self)
                collator = self.collator.derived(for_kernel(staged.packed.table))
                Engine._bind(engine, staged, collator)
            self._derived[stage] = engine
        return self._derived[stage].then(*stages[1:])

    @functools.cached_property
    def layout(self) -> Layout:
        """How its batches can be padded."""
        self.staged.require_fixed_shapes()
        return Layout(self.packed)

    @functools.cached_property
    def shapes(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        """Each output's name, dtype and shape if it is padded, or else the shape of its rows."""
        return [(c.name, c.dtype, self.table.fixed_shape(c)) for c in self.table.columns]

    def batches(self, run: Run) -> Iterator[object]:
        """Yield the batches of a run over these samples, with no tensor of indices."""
        if self.table.slots:
            self.require_shape((min(run.batch_size, run.length),))
        made = self.collator.batches(run)
        if self._steps:
            made = map(self._stepped, made, map(Request, draws_of(run), run.sizes()))
        return itertools.starmap(self.finish, made)

    def draws_for(self, indices: Indices) -> Draws | None:
        """Those of a Sampler's positions, or else new ones; or None if nothing is random."""
        if self._counter is None:
            return None
        return host_indices.draws_of(indices) or self._counter.draws()

    def collate(self, indices: Indices, each: Each = None, draws: Draws | None = None) -> object:
        """Collate indices of any kind, and pass every tensor through `each`."""
        if type(indices) is list and each is None and self.direct:
            made = self.collator.collate_list(indices)
            if made is not None:
                return self.finish(*made)
        if is_dynamo_compiling():
            return torch.compiler.disable(self.collate)(indices, each, draws)
        draws = (draws or self.draws_for(indices)) if self.random else None
        return self.finish(*self.outputs(indices, draws, None, each))

    def begin(self, indices: Indices, each: Each = None, draws: Draws | None = None) -> Later:
        """The same, but for the steps that workers can do. It may be finished on any stream."""
        draws = (draws or self.draws_for(indices)) if self.random else None
        outputs, plan = self.outputs(indices, draws, None, each, ahead=True)
        fence = cuda.Fence(self.device, [value for value in outputs if isinstance(value, Tensor)])
        values: list[Any] = outputs

        def finish(results: Iterator[Any]) -> object:
            fence.join()
            for at, value in enumerate(values):  # in place, since a later step reads this list
                values[at] = value.finish(results) if isinstance(value, Later) else value
            return self.finish(values, plan)

        return Later([job for v in values if isinstance(v, Later) for job in v.jobs], finish)

    def sample(self, row: int) -> Any:
        return first_sample(self.source, row, self.collate([row]))

    def outputs(
        self,
        indices: Indices,
        draws: Draws | None,
        out: list[Tensor] | None = None,
        each: Each = None,
        ahead: bool = False,
    ) -> Outputs:
        """The tensors that the recipe builds a batch of, for indices of any kind."""
        tensor, table = as_indices(indices), self.table
        shape, count = tensor.shape, tensor.numel()
        if table.slots or len(shape) != 1:
            self.require_shape(shape)
        on_device = lie_on_device(indices, self.device)
        given = self._for_kernel(out, count) if out is not None and self._steps else out
        if on_device and out is not None and not (table.slots and self.recipe.object_names):
            made = self.collator.gather(tensor.to(self.device).view(-1), given, draws)
        elif on_device and self.reads_device_indices and not table.slots:
            flat = tensor if table.planned else tensor.to(self.device).view(-1)
            made = self.outputs_of(flat, draws=draws)
        else:
            cuda.refuse_capture(tensor.device)
            made = self.collator.collate(tensor.cpu().view(-1), given, draws)
        (outputs, plan), columns = made, len(made[0])
        if self._steps:
            outputs, _ = self._stepped(made, Request(draws or Draws(), count, out, each, ahead))
        if table.slots and not count and table.size:  # the store's first sample stands in
            first, _ = self.outputs([0], None)
            for column, output, rows in zip(table.columns, outputs, first, strict=False):
                if column.repeats:
                    as_words(output).copy_(as_words(rows))
        if len(shape) != 1 and out is None:  # in place: a view would not own its storage
            for output, column in zip(outputs, table.columns, strict=True):
                sizes = *shape, *output.shape[1:]
                output.as_strided_(sizes, strides(sizes, column.channels_last))
        if each is not None:
            outputs = outputs if self._steps else list(outputs)
            outputs[:columns] = map(each, outputs[:columns])
        return outputs, plan

    def require_shape(self, shape: tuple[int, ...]) -> None:
        """Raise unless a batch can be made of indices of this shape."""
        table = self.table
        if table.slots:
            most = table.most[-1] if table.most else table.slots  # less that of a dummy graph
            if len(shape) != 1 or shape[0] > most:
                raise ValueError(
                    f"This padded batch takes up to {most} indices in one dimension, not "
                    f"{list(shape)}."
                )
        elif len(shape) != 1 and (table.planned or self.per_sample):
            raise ValueError(
                f"Graphs and Python objects take indices of shape [B], not {list(shape)}. "
                "Pass indices.flatten(), or call collate once for each row."
            )

    def _stepped(self, made: Outputs, request: Request) -> Outputs:
        if is_dynamo_compiling():  # compiled code has called next() on a pass
            return torch.compiler.disable(self._stepped)(made, request)
        outputs, plan = list(made[0]), made[1]
        for step in self._steps:
            step(outputs, plan, request)
        return outputs, plan

    def _for_kernel(self, out: list[Tensor], count: int) -> list[Tensor]:
        """`out`, with new tensors where a step goes on from the kernel's result."""
        table, given = for_kernel(self.table), list(out)
        for at, column in enumerate(table.columns):
            if column is not self.table.columns[at]:
                shape = table.fixed_shape(column, (count,))
                given[at] = out[at].new_empty(shape, dtype=column.dtype)
        return given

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

    __packed__ = readable  # as a `Store` has it, for the lower layers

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


class _Stores(NamedTuple):
    """The stage that has each store among the columns make its own part of a batch."""

    engines: list[Engine]

    def apply(self, staged: Staged) -> Staged:
        (table, recipe), steps = staged.packed, list(staged.steps)

        def change(node: nodes.Node) -> nodes.Node:
            if not isinstance(node, nodes.StoreNode):
                return node
            part = functools.partial(_part, self.engines[node.store], node.store + 1)
            return in_python(steps, len(table.columns), part)

        if not self.engines:
            return staged
        packed = Packed(table, recipe._replace(tree=nodes.mapped(recipe.tree, change)))
        random = staged.random or any(engine.random for engine in self.engines)
        per_sample = sum((engine.per_sample for engine in self.engines), staged.per_sample)
        return Staged(packed, tuple(steps), random, per_sample)


def _part(engine: Engine, branch: int, outputs: list[Any], plan: Plan, request: Request) -> object:
    make = engine.begin if request.ahead else engine.collate
    return make(plan.samples(), request.each, request.draws.branch(branch))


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
