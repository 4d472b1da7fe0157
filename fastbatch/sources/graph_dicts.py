"""`Graphs`: graphs as dicts, which need no PyG."""

from __future__ import annotations

import itertools
import numbers
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import BaseDataset, is_array
from ..base.libraries import is_frame
from ..kernels import cpu
from ..kernels.table import Column, Kind
from ..schema.batches import GraphDict
from ..schema.builder import Builder
from ..schema.graph_fields import POSITIONS
from ..schema.nodes import GraphDictNode, Node, NoneNode
from . import tensors
from .pending import Pending
from .reading import is_map_style
from .shifts import shifted_by

_ADDED = "batch", "ptr"
# The keys that indices go by, and those that they go by if they are pairs.
_INDICES = re.compile(
    "index|indices|(?<![a-z])(idx|senders|receivers|src|dst|triplets|triples)(?![a-z])"
    "|^(faces?|i|j)$"
)
_PAIRS = re.compile("edge_index|(edges|bonds|pairs)$")


class Graphs(BaseDataset):
    """A dataset of graphs that are dicts, for which PyG need not be installed.

    A batch is a dict. Tensors, arrays and lists of numbers are concatenated, numbers and tensors of
    no dimension are stacked, and other values are listed. `batch` and `ptr` are added, as by PyG.

    Args:
        samples: A list or a map-style dataset of dicts, or of objects that have `to_dict()`.
        nodes: The key whose length is a graph's number of nodes.
        shift: The keys that hold node indices. Or a dict from each key that holds indices to the
            key whose rows they count, as `{"i": "z", "j": "z", "triplets": "i"}`. Each is joined
            along the dimension in which its samples differ, so `[2, edges]` and `[edges, 2]` do.
            A key that looks like one of indices must be here; map it to None if it is none.
        cat_dim: The dimension to join some keys along, where the samples do not show it.

    >>> water = {"z": [8, 1, 1], "i": [0, 0], "j": [1, 2], "energy": -76.4}
    >>> graphs = fastbatch.Graphs([water, water], nodes="z", shift=["i", "j"])
    >>> batch = fastbatch.pack(graphs).collate([0, 1])
    >>> batch["j"], batch["ptr"]
    (tensor([1, 2, 4, 5]), tensor([0, 3, 6]))
    """

    def __init__(
        self,
        samples: Any,
        nodes: str,
        shift: Sequence[str] | Mapping[str, str | None] = (),
        *,
        cat_dim: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(samples, Mapping) or is_frame(samples) or not is_map_style(samples):
            raise TypeError(f"Graphs takes a list of dicts, not a {type(samples).__name__}.")
        if isinstance(shift, str):
            raise TypeError(f"shift must be a list of keys. Pass [{shift!r}].")
        if isinstance(shift, set | frozenset):
            raise TypeError("shift must be a list: its order says which end of an edge is which.")
        self.samples, self.nodes, self.cat_dim = samples, nodes, dict(cat_dim or {})
        self.shift: dict[str, Any]
        self.shift = dict(shift) if isinstance(shift, Mapping) else dict.fromkeys(shift, nodes)
        for key in (nodes, *self.shift, *(key for key in self.shift.values() if key is not None)):
            if not isinstance(key, str):
                raise TypeError(f"nodes and shift name keys, which are strings, not {key!r}.")

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Graphs(self.samples[index], self.nodes, self.shift, cat_dim=self.cat_dim)
        return self.marked(self.samples[index], index)

    def marked(self, sample: Any, index: object) -> GraphDict:
        """Return one of `samples` as this dataset gives it."""
        if not isinstance(sample, Mapping):
            if not hasattr(sample, "to_dict"):
                raise TypeError(
                    f"Graphs takes dicts, but sample {index} is a {type(sample).__name__}."
                )
            sample = sample.to_dict()
        return GraphDict.of(sample, self.nodes, self.shift, self.cat_dim)


def add_graph_dicts(builder: Builder, name: str, graphs: Sequence[GraphDict]) -> Node:
    """Add one or more samples of `Graphs`."""
    layout = operator.attrgetter("nodes", "shift")
    tensors.require_same(
        name, graphs, lambda g: repr(layout(g)), lambda own: f"a graph with nodes and shift {own}"
    )
    return _Fields(builder, name, graphs).add()


class _Fields:
    def __init__(self, builder: Builder, name: str, graphs: Sequence[GraphDict]) -> None:
        self._builder, self._name, self._graphs = builder, name, graphs
        self._nodes, self._declared = graphs[0].nodes, graphs[0].shift
        self._shift = {key: to for key, to in self._declared.items() if to is not None}
        self._joined: dict[str, tuple[Column, Tensor]] = {}

    def add(self) -> Node:
        builder, options, first = self._builder, self._builder.options, self._graphs[0]
        tensors.key_orders(self._name, self._graphs, options.exclude_keys)
        keys = [key for key in first if key not in options.exclude_keys]
        self._check(keys)
        fields: dict[str, Node] = {}
        for key in keys:
            fields[key] = self._field(key)
            if key in options.follow_batch and fields[key] != NoneNode():
                level = self._level(key) if key in self._joined else builder.level(builder.one_each)
                fields |= self._vectors(level, f"{key}_")
        shift = {key: target for key, target in self._declared.items() if key in fields}
        values = builder.mapping(fields | self._vectors(self._level(self._nodes), ""))
        edges = self._edges([key for key, target in shift.items() if target == self._nodes])
        return GraphDictNode(values, self._nodes, edges, tuple(shift), tuple(shift.values()))

    def _check(self, keys: list[str]) -> None:
        first = self._graphs[0]
        for key in (self._nodes, *self._declared, *self._shift.values(), *first.cat_dim):
            if key not in first:
                raise ValueError(f"Graphs names the key {key!r}, but sample 0 has {list(first)}.")
        for key in keys:
            if not isinstance(key, str):
                raise TypeError(f"The keys of a graph must be strings, but one is {key!r}.")
            if key in _ADDED:
                raise ValueError(
                    f"A batch of Graphs adds {key!r}, which the samples have. Rename theirs, or "
                    f"pass exclude_keys=[{key!r}]."
                )
        settled = {self._nodes, *self._declared, *self._builder.options.pairwise}
        for key in keys:
            if key not in settled and (key == "edge_index" or self._may_be_indices(key)):
                raise ValueError(
                    f"{key} would not be shifted, so it would point into a batch's first graph. "
                    f"Pass shift={ {**self._declared, key: self._nodes} } if it holds nodes, or "
                    f"shift={ {**self._declared, key: None} } to leave it as it is."
                )

    def _may_be_indices(self, key: str) -> bool:
        """Whether its key is one for indices, and all its values could point into their graphs."""
        named, found = bool(_INDICES.search(key)), False
        if not named and not _PAIRS.search(key):
            return False
        for graph in self._graphs:
            if _kind(graph[key]) != "numbers" or _is_list_of_objects(graph[key]):
                return False
            value = _as_tensors(self._name_of(key), [graph[key]])[0]
            if not value.numel():
                continue
            numbering = key.strip("_") in ("idx", "index") and value.numel() == 1  # of the samples
            integers = value.dtype in cpu.NUMBERS and not value.is_floating_point()
            if numbering or not integers or not (named or (value.dim() == 2 and 2 in value.shape)):
                return False
            others = (graph[other] for other in (self._nodes, *self._shift, *self._shift.values()))
            if int(value.min()) < -1 or int(value.max()) >= max(map(_longest_side, others)):
                return False
            found = True
        return found

    def _vectors(self, level: int, prefix: str) -> dict[str, Node]:
        kinds = Kind.BATCH, Kind.PTR
        return {prefix + k.name.lower(): self._builder.generated(k, level) for k in kinds}

    def _level(self, key: str) -> int:
        return self._builder.level(self._join(key)[1])

    def _field(self, key: str) -> Node:
        builder, name, values = self._builder, self._name_of(key), self._values(key)
        if key not in self._shift and key not in builder.options.pairwise:
            tensors.require_same(name, values, _kind)
            if _kind(values[0]) != "numbers" or any(map(_is_list_of_objects, values)):
                self._refuse_cat_dim(key, "holds no numbers")
                return NoneNode() if values[0] is None else builder.objects(name, values)
        column, offsets = self._join(key)
        if key.strip("_") in POSITIONS and key not in builder.options.pairwise:
            self._require_rows(key, self._nodes)
        if (target := self._shift.get(key)) is not None:

            def outside(lane: int, index: int, count: int) -> str:
                return (
                    f"row {index} of {target!r}, but that graph has {count}, so a batch would join "
                    "two graphs. Fix it, or let shift map the key to the one whose rows it counts."
                )

            column = _as_indices(column)
            column = shifted_by(builder, column, offsets, [self._level(target)], outside)
        return builder.column(builder.rows(column, offsets))

    def _join(self, key: str) -> tuple[Column, Tensor]:
        if key not in self._joined:
            self._joined[key] = self._joined_now(key, self._name_of(key))
        return self._joined[key]

    def _joined_now(self, key: str, name: str) -> tuple[Column, Tensor]:
        builder, values = self._builder, _as_tensors(name, self._values(key))
        if isinstance(values, Tensor) or not any(value.dim() for value in values):
            if key == self._nodes or key in self._shift.values():
                raise ValueError(f"{name} is a number. Name a key that has a row for each of them.")
            self._refuse_cat_dim(key, "is a number")
            data = values if isinstance(values, Tensor) else tensors.stack(builder, name, values)
            return Column(name, data.cpu()), builder.one_each
        if key in builder.options.pairwise:
            self._refuse_cat_dim(key, "is pairwise")
            nodes = builder.counts(self._level(self._nodes))
            data, offsets = tensors.concatenate_pairs(builder, name, values, nodes)
            return Column(name, data), offsets
        tensors.require_same(name, values, lambda value: "rows" if value.dim() else "a number")
        dims = {graph.cat_dim[key] for graph in self._graphs if key in graph.cat_dim}
        rank = max(value.dim() for value in values) if dims else 0
        if any(dim not in range(-rank, rank) for dim in dims) or len({d % rank for d in dims}) > 1:
            raise ValueError(
                f"cat_dim says {' and '.join(map(repr, dims))} for {name}, which must be joined "
                f"along one of its {rank} dimensions."
            )
        if (dim := next(iter(dims), None)) is None:
            dim = _cat_dim(name, key, values) if key in self._shift else 0
        data, dim, offsets = tensors.concatenate(builder, name, values, dim)
        return Column(name, data, dim=dim), offsets

    def _refuse_cat_dim(self, key: str, fact: str) -> None:
        if self._graphs[0].cat_dim.get(key):  # 0 is what a sample of a store says of any tensor
            raise ValueError(f"cat_dim names {key!r}, which {fact}. Leave it out.")

    def _edges(self, keys: list[str]) -> tuple[str, ...]:
        """Of these keys of node indices: the first with pairs, or two in a row of one length."""
        keys = sorted(keys, key="edge_index".__ne__)
        for key, other in itertools.zip_longest(keys, keys[1:]):
            column, offsets = self._joined[key]
            if column.data.dim() == 2 and column.outer * column.width == 2:
                return (key,)
            if other is not None and column.data.dim() == 1:
                second, ends = self._joined[other]
                if second.data.dim() == 1 and offsets[-1] == ends[-1]:
                    self._require_rows(other, key)
                    return key, other
        return ()

    def _require_rows(self, key: str, like: str) -> None:
        rows, wanted = (self._join(each)[1].diff() for each in (key, like))
        if (wrong := rows != wanted).any():
            at = int(wrong.nonzero()[0])
            raise ValueError(
                f"{self._name_of(key)} of sample {at} has {int(rows[at])} rows, but {like} has "
                f"{int(wanted[at])}, so a batch would pair it with rows of another graph."
            )

    def _values(self, key: str) -> list[Any]:
        return [graph[key] for graph in self._graphs]

    def _name_of(self, key: str) -> str:
        return key if self._name == "data" else f"{self._name}[{key!r}]"


def _kind(value: object) -> str:
    if isinstance(value, Pending):
        raise TypeError("Graphs take no transform. Use batch_transform=.")
    if value is None:
        return "None"
    numeric = isinstance(value, Tensor | list | tuple) or is_array(value) or _is_number(value)
    return "numbers" if numeric else "an object"


def _longest_side(value: Any) -> int:
    if isinstance(value, list | tuple):
        return max([len(value), *map(_longest_side, value[:1])])
    return max(getattr(value, "shape", ()), default=0)


def _is_number(value: Any) -> bool:
    """Of Python or of NumPy, whose booleans are no `Number`."""
    return isinstance(value, numbers.Number) or type(value).__name__ in ("bool", "bool_")


def _is_list_of_objects(value: Any) -> bool:
    if is_array(value):
        return value.dtype.kind in "USO"
    while isinstance(value, list | tuple):
        if not value:
            return False
        if isinstance(value := value[0], Tensor) or is_array(value):
            return False
        if not isinstance(value, list | tuple):
            return not _is_number(value)
    return False


def _as_tensors(name: str, values: list[Any]) -> Tensor | list[Tensor]:
    """Numbers come as one tensor. Those of Python are floats in all samples if they are in one."""
    types = set(map(type, values))
    if types <= {int, float}:
        dtype = torch.get_default_dtype() if float in types else torch.int64
        return tensors.from_numbers(name, values, dtype)
    if types == {Tensor}:
        return values
    found = []
    for at, value in enumerate(values):
        try:
            array = is_array(value)
            found.append(tensors.from_array(name, value) if array else _as_tensor(value))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} of sample {at} cannot be a tensor: {error}") from None
    if types <= {list, tuple} and any(t.is_floating_point() and t.numel() for t in found):
        dtype = torch.get_default_dtype()
        return [t if t.is_floating_point() else t.to(dtype) for t in found]
    return found


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, device=cpu.HOST)


def _cat_dim(name: str, key: str, values: list[Tensor]) -> int:
    """The one in which the samples differ; or else by where the pairs are, or by PyG's keys."""
    rank = max(value.dim() for value in values)
    shapes = {value.shape for value in values if value.dim() == rank}
    if len(differing := [d for d in range(rank) if len({s[d] for s in shapes}) > 1]) == 1:
        return differing[0]
    shape = values[next(i for i, value in enumerate(values) if value.dim() == rank)].shape
    if rank == 1 or (shape[-1] == 2 and shape[0] != 2):
        return 0
    if key == "face" or "edge_index" in key:
        return -1
    if shape[0] == 2 != shape[-1] and ("index" in key or _PAIRS.search(key)):
        return -1
    raise ValueError(
        f"{name} is {list(shape)} in every sample, which does not show the dimension to join it "
        f"along. Pass Graphs(..., cat_dim={{{key!r}: 0}}), or -1 for the last."
    )


def _as_indices(column: Column) -> Column:
    data = column.data
    if not data.numel() and data.is_floating_point():  # as `torch.tensor([])` is
        return column._replace(data=data.long())
    if data.is_floating_point() or data.dtype not in cpu.NUMBERS:
        raise TypeError(f"{column.name} is in shift, but it is {data.dtype}. Store it as int64.")
    return column
