"""The two loaders, with PyG's arguments."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from ....base.arguments import Device, Indices, Requested, as_device
from ....epochs.weights import Weights
from ....formats.upgrades import Saved
from ....formats.values import raw
from ....kernels import cuda
from ....kernels.cpu import HOST
from ....pipeline.hooks import SCRIPT, Consumer
from ....pipeline.loader import Loader
from ....store.adapter import WORKER_OPTIONS
from ....store.api import Resident, options_of
from ....store.watched import pack_split
from .seeds import Columns, LinkSeeds, NodeSeeds
from .structure import Placement, Structure, require_graph
from .subgraphs import Subgraphs

Fanouts: TypeAlias = Sequence[int] | Mapping[Any, Sequence[int]]

_OF_LOADER = {
    *("batch_size", "shuffle", "seed", "drop_last", "generator", "distributed", "rank"),
    *("world_size", "uneven", "weights", "num_samples", "sampler", "batch_sampler", "pin_memory"),
    *WORKER_OPTIONS,
}
# PyG's arguments that are not served, with the values that ask for nothing.
_UNSERVED: dict[str, object] = {
    **dict.fromkeys(["time_attr", "input_time", "edge_label_time", "weight_attr"]),
    **dict.fromkeys(["transform_sampler_output", "neighbor_sampler", "custom_cls", "collate_fn"]),
    **{"subgraph_type": "directional", "directed": True, "disjoint": False},
    "temporal_strategy": "uniform",
}


def _never_called(cls: type) -> NotImplementedError:
    return NotImplementedError(
        f"fastbatch would never call the filter_fn or collate_fn of {cls.__name__}. Do its work in "
        "transform=, or derive it from PyG's own loader."
    )


class _SeedLoader(Loader):
    """Its `store` holds the seeds, on the host, and its last stage makes the subgraphs."""

    _SEEDS: ClassVar[Any]
    _FIXED = *Loader._FIXED, "device", "backend"  # noqa: SLF001
    _INSIDE = *Loader._INSIDE, "_last_stages", "_settings", "data", "transform"  # noqa: SLF001
    _last_stages: tuple[Subgraphs]
    data: Any  # the graph, whose fields may be edited
    transform: Callable[[Any], Any] | None  # runs on each batch

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "filter_fn") or cls.collate_fn is not Loader.collate_fn:
            raise _never_called(cls)

    def _start(
        self,
        data: Any,
        sampling: tuple[Fanouts, bool],
        seeds_of: Callable[[Structure], tuple[Any, Columns]],
        transform: Callable[[Any], Any] | None,
        options: dict[str, Any],
    ) -> None:
        placement, pad = _placement(type(self).__name__, data, options), options.pop("pad")
        with torch.inference_mode(False):
            structure = Structure.of(data, sampling[0], bool(sampling[1]), placement)
            seeds, columns = seeds_of(structure)
        self._last_stages = (Subgraphs(structure, seeds, placement, bool(pad)),)
        self.data, self.transform = data, transform
        self._follow_fields()
        options["pin_memory"] = options.get("pin_memory") and placement.device == HOST
        if options.get("distributed"):  # a script for PyG gives each rank seeds of its own
            name = "the checksum of the seeds (to give each its own, pass distributed=False)"
            self._settings = {name: list(map(_checksum, columns.values()))}
        with cuda.guard(placement.device):  # on which the ranks agree
            super().__init__(pack_split(columns, device=HOST, copy=True), **options)
        if pad:
            self._fix_shapes(columns.get("node"), options.get("weights") is not None)

    def _fix_shapes(self, nodes: Tensor | None, is_weighted: bool) -> None:
        if (size := self.batch_size) is None:
            raise ValueError("pad=True needs a batch sampler that has a batch_size.")
        repeats = 0 if nodes is None else size - 1
        if nodes is not None and self._custom is None and not is_weighted:
            size = max(min(size, len(nodes)), 1)
            repeats = min(len(nodes) - len(nodes.unique()), size - 1)
        self._last_stages[0].fix_shapes(size, repeats)

    def __setattr__(self, name: str, value: Any) -> None:
        """`data` and `transform` are no properties, which a subclass's own members would hide."""
        if name == "filter_fn":
            raise _never_called(type(self))
        if name in ("data", "transform") and self._last_stages:
            if name == "data":
                require_graph(value)
            elif value is not None and not callable(value):
                raise TypeError(f"transform must be callable, not {value!r}.")
            setattr(self._last_stages[0], name, value)
        super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        """Where the batches are made."""
        return self._last_stages[0].placement.device

    @property
    def backend(self) -> str:
        """Which kernels sample."""
        return self._last_stages[0].backend

    def __call__(self, index: Indices) -> Any:
        """Return the batch around these positions of the input, with new draws."""
        self._before_pass()
        return self._collation().of(self.store)(index)

    def refresh(self, *, weights: Weights | None = None) -> None:
        """Pack the fields of `data` again. `weights` replace those of the seeds."""
        super().refresh(weights=weights)
        self._follow_fields(again=True)
        (stage,) = self._last_stages
        if stage.limits is not None and weights is not None and self._SEEDS is NodeSeeds:
            size = self.batch_size or 1
            stage.fix_shapes(size, size - 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def _capture_device(self) -> torch.device:
        return self.device

    def _before_pass(self, consumer: Consumer = SCRIPT) -> None:
        self._follow_edits(consumer)
        torch.compiler.disable(self._follow_fields)() if consumer.traced else self._follow_fields()

    def _follow_fields(self, again: bool = False) -> None:
        self._last_stages[0].follow(again)

    def _collate_samples(self, samples: Any) -> object:
        """As in PyG, `collate_fn` takes positions."""
        return (
            super()._collate_samples(samples) if isinstance(samples, Requested) else self(samples)
        )

    def _to_pickle(self) -> Saved:
        (stage,) = self._last_stages
        return {
            **super()._to_pickle(),
            "structure": stage.structure.pickled(),
            "seeds": stage.seeds._asdict(),
            "placement": stage.placement._asdict(),
            "limits": stage.limits,
            "keys": [rows.keys for rows in stage.features.every],
            "data": self.data,
            "transform": self.transform,
        }

    def _from_pickle(self, saved: Saved) -> None:
        placement, limits = Placement(**saved["placement"]), saved["limits"]
        structure = Structure.unpickled(saved["structure"], placement)
        stage = Subgraphs(structure, self._SEEDS(**saved["seeds"]), placement, limits is not None)
        if limits is not None:
            stage.fix_shapes(*limits)
        for rows, keys in zip(stage.features.every, saved["keys"], strict=True):
            rows.keys = keys
        stage.data, stage.transform = saved["data"], saved["transform"]
        vars(self).update(_last_stages=(stage,), data=stage.data, transform=stage.transform)
        super()._from_pickle(saved)


class NeighborLoader(_SeedLoader):
    """PyG's `NeighborLoader`, which samples and gathers on the device, and needs no pyg-lib.

    A batch's draws depend only on the seed, the epoch and the batch's position. Its cost is in
    proportion to what it samples. The edges are read now, and all other fields after each edit.

    Args:
        data: A `Data` or a `HeteroData`. It stays in `.data`.
        num_neighbors: For each hop, how many edges to sample into each node, or -1 for all. For a
            `HeteroData`, it may be a dict by edge type.
        input_nodes: The seeds, as indices or a mask; by default all nodes. For a `HeteroData`, a
            node type, or a pair of a type and its seeds.
        replace: Sample with replacement.
        transform: Runs on each batch, on the device.
        device, backend, resident, compact, copy: As for `pack`.
        pad: Give every batch the shapes of the largest that is possible, with `node_mask` and
            `edge_mask`. Nothing then waits for the GPU.
        **kwargs: `input_id`; and `batch_size`, `shuffle`, `seed` and the other arguments of
            `Loader` that decide the order. `is_sorted` and the arguments for workers are accepted,
            and ignored. Any other of PyG's raises a `NotImplementedError`.

    >>> from torch_geometric.data import Data
    >>> path = Data(edge_index=torch.tensor([[1, 2, 3], [0, 1, 2]]), num_nodes=4)
    >>> batch = next(iter(fastbatch.pyg.NeighborLoader(path, [5, 5], input_nodes=[1])))
    >>> batch.n_id.tolist(), batch.edge_index.tolist()
    ([1, 2, 3], [[1, 2], [0, 1]])
    """

    _SEEDS = NodeSeeds

    def __init__(
        self,
        data: Any,
        num_neighbors: Fanouts,
        input_nodes: Any = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: None = None,
        weight_attr: None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        device: Device | None = None,
        backend: str | None = None,
        resident: Resident = None,
        compact: bool = True,
        copy: bool = False,
        pad: bool = False,
        **kwargs: Any,
    ) -> None:
        input_id = kwargs.pop("input_id", None)
        self._start(
            data,
            (num_neighbors, replace),
            lambda structure: NodeSeeds.of(structure, input_nodes, input_id),
            transform,
            kwargs | _others(locals()),
        )


class LinkNeighborLoader(_SeedLoader):
    """PyG's `LinkNeighborLoader`. The seeds of a batch are the ends of its pairs.

    Args:
        edge_label_index: The pairs, as `[2, pairs]`; by default all edges. For a `HeteroData`, an
            edge type, or a pair of a type and such a tensor.
        edge_label: A label for each pair. With binary negatives, labels from 0 move up by one.
        neg_sampling: "binary", "triplet" or PyG's `NegativeSampling`, which may have weights. As
            in PyG, a negative is not checked against the graph.
        neg_sampling_ratio: The amount of binary negatives, for short.
        pad: Also pads the pairs, with `edge_label_mask`, or the triplets, with `triplet_mask`.
        **kwargs: These and the other arguments are as for `NeighborLoader`.

    >>> from torch_geometric.data import Data
    >>> path = Data(edge_index=torch.tensor([[1, 2, 3], [0, 1, 2]]), num_nodes=4)
    >>> loader = fastbatch.pyg.LinkNeighborLoader(path, [5], neg_sampling="binary", batch_size=2)
    >>> next(iter(loader)).edge_label
    tensor([1., 1., 0., 0.])
    """

    _SEEDS = LinkSeeds

    def __init__(
        self,
        data: Any,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: None = None,
        weight_attr: None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        device: Device | None = None,
        backend: str | None = None,
        resident: Resident = None,
        compact: bool = True,
        copy: bool = False,
        pad: bool = False,
        **kwargs: Any,
    ) -> None:
        if neg_sampling_ratio:
            neg_sampling = NegativeSampling("binary", neg_sampling_ratio)
        given = edge_label_index, edge_label, neg_sampling, kwargs.pop("input_id", None)
        self._start(
            data,
            (num_neighbors, replace),
            lambda structure: LinkSeeds.of(data, structure, *given),
            transform,
            kwargs | _others(locals()),
        )


def _checksum(column: Tensor) -> int:
    """The same in every process."""
    column = column.contiguous()
    return zlib.crc32(raw(column.data_ptr(), column.nbytes))


def _others(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if k in (*_UNSERVED, *Placement._fields, "pad")}


def _placement(name: str, data: Any, options: dict[str, Any]) -> Placement:
    """Leave only `pad` and `Loader`'s in `options`. None that would change a batch is ignored."""
    for key, off in _UNSERVED.items():
        value = options.pop(key, off)
        if value is not off and (off is None or getattr(value, "value", value) != off):
            raise NotImplementedError(
                f"fastbatch's {name} does not serve {key}=. Leave it out, or use PyG's own loader."
            )
    given = {key: options.pop(key) for key in Placement._fields}
    if unknown := sorted(options.keys() - _OF_LOADER - {"pad"}):
        raise TypeError(f"{name} got unexpected arguments: {', '.join(unknown)}.")
    require_graph(data)
    options_of(resident=given["resident"])
    if given["device"] is None:
        tensors = (v for store in data.stores for v in store.values() if isinstance(v, Tensor))
        given["device"] = next((tensor.device for tensor in tensors if not tensor.is_cpu), HOST)
    given["device"] = as_device(given["device"])
    return Placement(**given)
