"""PyG's transforms -> what is done to the columns of a graph. All of them are fused, or none."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import torch
from torch import Tensor

from ...base.arguments import running_sum
from ...kernels import cuda
from ...kernels.augment import Op, Points, Step
from ...kernels.cpu import HOST
from ...kernels.draws import gate
from ...kernels.table import DENSE, Column
from ...kernels.words import widened
from ...schema.nodes import DenseNode, GraphNode, Node
from . import meshes
from .boxes import midpoints
from .graph import Draft, Graph
from .known import UnsupportedError, Words, describe, is_for_graphs, is_known, name_of

_ANGLES = 2**16
_PICKING = "FixedPoints", "SamplePoints"
# A key that PyG may count a graph's nodes by, besides any with "node" in it.
_COUNTING = {"x", "feat", "n_id", "tf"}


class LeftToPythonError(Exception):
    """Has the step that keeps a graph's transforms from being fused, and the reason."""


def transformed(
    draft: Draft, name: str, node: GraphNode | DenseNode, steps: list[Any], words: Words
) -> Node:
    """Edit `draft`, and return the graph's new node. Raise if a step does not fit the graphs."""
    points = _Points(Graph(draft, node), draft.table.device)
    for step in steps:
        try:
            points.add(step, words.take())
        except UnsupportedError as error:
            raise LeftToPythonError(step, str(error)) from None
        except ValueError as error:
            raise ValueError(f"{describe(step)} does not fit {name}: {error}.") from None
    return points.finish()


class _Points:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._steps: list[Step] = []
        self._values = torch.empty(0, dtype=torch.float64, device=HOST)
        self._picked: dict[str, Points] = {}  # by key; they have no steps yet
        self._rotations: list[Step] = []  # before SamplePoints, so that its normals turn too

    def add(self, step: Any, word: int) -> None:
        name = name_of(step)
        if not is_known(step) or not is_for_graphs(step):
            raise UnsupportedError
        if name in _PICKING:
            if self._picked:
                raise UnsupportedError("the points were picked before")
            return (self._fixed if name == "FixedPoints" else self._sampled)(step, word)
        if not str(name).startswith("Random"):
            raise UnsupportedError("it comes after a random transform, or after packing")
        dims = self._positions().width
        if name == "RandomRotate":
            angles = midpoints(step.degrees[0], step.degrees[1], _ANGLES).deg2rad()
            axis = step.axis if dims == 3 and step.axis in (0, 1) else 2
            values = torch.stack([angles.cos(), angles.sin()], 1)
            self._add(Step(int(Op.ROTATE), word, axis=int(axis)), values)
        elif name == "RandomScale":
            self._add(Step(int(Op.SCALE), word), _ranges(step.scales))
        elif name == "RandomShear":
            self._add(Step(int(Op.SHEAR), word), _ranges((-step.shear, step.shear)))
        elif name == "RandomFlip":
            if not -dims <= step.axis < dims:
                raise ValueError(f"its axis is {step.axis}, but pos has {dims} coordinates")
            gates = gate(word + Words.GATE, step.p)
            self._steps.append(Step(int(Op.NEGATE), word, gates, int(step.axis % dims)))
        else:
            given = step.translate
            most = [given] * dims if isinstance(given, numbers.Real) else list(given)
            if len(most) != dims:
                raise ValueError(f"it has {len(most)} distances, but pos has {dims} coordinates")
            ranges = _ranges(*((-abs(each), abs(each)) for each in most))
            self._add(Step(int(Op.JITTER), word, by_source=not self._picked), ranges)

    def _add(self, step: Step, values: Tensor) -> None:
        self._steps.append(dataclasses.replace(step, values=(len(self._values), len(values))))
        self._values = torch.cat([self._values, values.flatten()])

    def _positions(self) -> Column:
        if "pos" not in self._graph.fields:
            keys = ", ".join(self._graph.keys)
            raise ValueError(f"the graphs have no pos{keys and ', only '}{keys}")
        column = self._graph.column("pos")
        if (
            column is None
            or column.dim
            or column.shifts
            or column.shape[1:] not in ((2,), (3,))
            or column.dtype not in (torch.float32, torch.float64)
        ):
            raise UnsupportedError("pos is not float32 or float64 [nodes, 2 or 3]")
        self._graph.edit("pos", augment=None)  # which widens it, once
        column = self._graph.column("pos") or column
        if column.level == DENSE:  # every graph has one node
            level = self._graph.add_level(torch.arange(len(column.data) + 1, device=HOST))
            self._graph.edit("pos", level=level)
            return column._replace(level=level)
        return column

    def _fixed(self, step: Any, word: int) -> None:
        graph = self._graph
        level = graph.node_level()
        counts, keys = graph.counts(level), []
        for key in graph.keys:
            column = graph.column(key)
            if column is None or column.level == DENSE or "edge" in key:
                continue
            # PyG picks from whatever has as many rows as its graph has nodes.
            rows = column.data.shape[0] if column.dim else graph.counts(column.level)
            if column.level == level and not column.dim and not column.shifts:
                keys.append(key)
            elif ((counts == rows) & (counts > 1)).any():
                raise UnsupportedError(f"in some graphs {key} has as many rows as there are nodes")
        if not graph.is_counted and not any(map(_counts_nodes, keys)):
            raise UnsupportedError("no field says how many nodes are left")
        if graph.is_counted and (counts == 1).any():
            raise UnsupportedError("a graph has a single node")
        repeats = step.replace or step.allow_duplicates
        if repeats and not counts.all():
            raise ValueError(f"graph {int(counts.argmin())} has no nodes to pick from")
        # PyG leaves a graph of one node as it is.
        left = torch.where(counts == 1, 1, step.num) if repeats else counts.clamp(max=step.num)
        pick = Step(int(Op.CHOOSE if step.replace else Op.SHUFFLE), word)
        self._picked = dict.fromkeys(keys, self._points(pick, level))
        graph.resize(keys, running_sum(left))

    def _sampled(self, step: Any, word: int) -> None:
        graph, pos = self._graph, self._positions()
        face = graph.column("face") if "face" in graph.fields else None
        if face is None or face.data.shape[:-1] != (3,) or pos.width != 3:
            raise ValueError("it takes meshes, with pos [nodes, 3] and face [3, faces]")
        if (
            graph.node_level() != pos.level
            or graph.is_counted
            or any(_counts_nodes(k) for k in graph.keys if k != "pos")
        ):
            raise UnsupportedError("the graphs have node features, which it would leave behind")
        allowed = (
            (Op.ROTATE, Op.SCALE) if step.include_normals else (Op.ROTATE, Op.SCALE, Op.NEGATE)
        )
        if any(each.op not in allowed for each in self._steps):
            raise UnsupportedError("an earlier transform changes the faces' areas or normals")
        mesh = meshes.Meshes(
            pos.data.cpu(),
            widened(face).data.cpu(),
            graph.offsets(pos.level),
            graph.offsets(face.level),
        )
        choices = cuda.uploaded(mesh.choices(), self._device)
        self._picked = {"pos": self._points(Step(int(Op.SURFACE), word), face.level, choices)}
        if step.include_normals:
            normals = cuda.uploaded(mesh.normals(), self._device)
            graph.put("normal", pos._replace(name=f"{pos.name[:-3]}normal", data=normals))
            self._picked["normal"] = self._points(Step(int(Op.FACE), word), face.level, choices)
            self._rotations = [each for each in self._steps if each.op == Op.ROTATE]
        graph.resize(
            list(self._picked), running_sum(torch.full_like(graph.counts(pos.level), step.num))
        )
        if step.remove_faces:
            graph.remove("face")

    def _points(
        self, pick: Step | None = None, source: int = 0, choices: Tensor | None = None
    ) -> Points:
        nothing = torch.empty(0, dtype=torch.int32, device=self._device)
        return Points((), nothing, nothing if choices is None else choices, pick, source)

    def finish(self) -> Node:
        graph, augments = self._graph, dict(self._picked)
        for key, steps in (("pos", self._steps), ("normal", self._rotations)):
            if steps:
                values = cuda.uploaded(self._values.to(self._positions().dtype), self._device)
                own = augments.get(key) or self._points()
                augments[key] = own._replace(steps=tuple(steps), values=values)
        for key, augment in augments.items():
            graph.edit(key, augment=augment)
        return graph.finish()


def _counts_nodes(key: str) -> bool:
    return key == "pos" or key in _COUNTING or "node" in key


def _ranges(*bounds: Any) -> Tensor:
    """Each as its start and its length."""
    return torch.tensor(
        [[low, high - low] for low, high in bounds], dtype=torch.float64, device=HOST
    )
