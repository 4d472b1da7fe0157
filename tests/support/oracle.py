"""The stock loaders' batches, and a comparison that misses nothing."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import default_collate
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData
from torch_geometric.loader.dataloader import Collater
from torch_geometric.utils import to_dense_adj, to_dense_batch

from fastbatch.kernels.torch_internals import sparse_parts
from fastbatch.schema.batches import TextBatch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
METADATA = (
    "_sparse_size",
    "_sort_order",
    "_is_undirected",
    "_dim_size",
    "_is_sorted",
    "_cat_metadata",
)


def is_interpreted(target):
    """The interpreter takes about a second for a real batch, so its cases are kept small."""
    return target["backend"] == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def torch_batch(dataset, indices):
    return default_collate([dataset[int(i)] for i in indices])


def pyg_batch(dataset, indices, **options):
    return Collater(dataset, **options)([dataset[int(i)] for i in indices])


def dense_batch(dataset, indices, nodes=("x",), edges=(), pairwise=()):
    """The fields of PyG's batch after `to_dense_batch` and `to_dense_adj`, as a dict."""
    graphs = [dataset[int(i)] for i in indices]
    batch, size = Batch.from_data_list(graphs, exclude_keys=list(pairwise)), len(graphs)
    longest = max(graph.num_nodes for graph in graphs)
    sizes = {"batch": batch.batch, "batch_size": size, "max_num_nodes": longest}
    fields = {}
    for key in graphs[0].to_dict():
        if key in nodes:
            fields[key] = to_dense_batch(batch[key], **sizes)[0]
        elif key == "edge_index":
            fields["adj"] = to_dense_adj(unwrap(batch.edge_index).long(), **sizes)
        elif key in edges:
            ends = unwrap(batch.edge_index).long()
            fields[key] = to_dense_adj(ends, edge_attr=batch[key], **sizes)
        elif key in pairwise:
            model = graphs[0][key]
            fields[key] = model.new_zeros(size, longest, longest, *model.shape[2:])
            for out, graph in zip(fields[key], graphs, strict=True):
                out[: graph.num_nodes, : graph.num_nodes] = graph[key]
        elif key != "num_nodes":
            fields[key] = batch[key]
    return {**fields, "mask": to_dense_batch(batch.batch, **sizes)[1]}


def unwrap(edges):
    return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    if tensor.element_size() == 1:  # torch cannot copy every one-byte dtype as itself
        return tensor.view(torch.uint8).cpu().flatten()
    return flat.copy_(tensor.flatten()).view(torch.uint8)


def assert_same(ours, stock, path="batch"):
    """Equal in type, key order, dtype, shape and bits, on whatever device."""
    if type(ours) is TextBatch and type(stock) is dict:  # which only adds `.to`
        ours = dict(ours)
    assert type(ours) is type(stock), f"{path}: {type(ours)} is not {type(stock)}"
    if isinstance(stock, EdgeIndex | Index):
        assert_same(ours._data, stock._data, path)
        for name in METADATA:
            assert getattr(ours, name, None) == getattr(stock, name, None), f"{path}.{name}"
    elif isinstance(stock, torch.Tensor) and stock.layout != torch.strided:
        assert (ours.layout, ours.shape) == (stock.layout, stock.shape), path
        assert_same(sparse_parts(ours), sparse_parts(stock), path)
        assert stock.layout != torch.sparse_coo or ours.is_coalesced() == stock.is_coalesced(), path
    elif isinstance(stock, torch.Tensor):
        assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape), path
        assert torch.equal(bits(ours), bits(stock)), f"{path}: {ours} is not {stock}"
    elif isinstance(stock, BaseData):
        assert_same(_storages(ours), _storages(stock), path)
        for name in ["_num_graphs", "_slice_dict", "_inc_dict"] if isinstance(stock, Batch) else []:
            assert_same(
                _sorted(getattr(ours, name)), _sorted(getattr(stock, name)), f"{path}.{name}"
            )
    elif isinstance(stock, Mapping):
        assert list(ours) == list(stock), path
        for key in stock:
            assert_same(ours[key], stock[key], f"{path}[{key!r}]")
    elif isinstance(stock, Sequence) and not isinstance(stock, str | bytes):
        assert len(ours) == len(stock), path
        for i, (mine, theirs) in enumerate(zip(ours, stock, strict=True)):
            assert_same(mine, theirs, f"{path}[{i}]")
    elif isinstance(stock, np.ndarray):
        np.testing.assert_array_equal(ours, stock, strict=True, err_msg=path)
    else:
        assert ours == stock, path


def _storages(graph):
    assert all(store._parent() is graph for store in graph.stores)
    return {s._key: (s._mapping, getattr(s, "_num_nodes", None)) for s in graph.stores}


def _sorted(value):
    """PyG looks its private dicts up by key, so their order is no part of a batch."""
    if not isinstance(value, dict):
        return value
    return {key: _sorted(value[key]) for key in sorted(value, key=str)}


def tensors_of(batch):
    if isinstance(batch, EdgeIndex | Index):
        return [batch._data]
    if isinstance(batch, torch.Tensor):
        return [batch]
    if isinstance(batch, BaseData):
        batch = [store._mapping for store in batch.stores]
    items = batch.values() if isinstance(batch, Mapping) else batch
    return [t for item in items for t in tensors_of(item)] if _is_container(batch) else []


def _is_container(value):
    return isinstance(value, Mapping | list | tuple)


def assert_owned(batch, device):
    """Each tensor is contiguous, on the device, and all that its storage holds."""
    tensors = tensors_of(batch)
    for tensor in tensors:
        assert tensor.device.type == torch.device(device).type
        assert tensor.is_contiguous()
        assert tensor._base is None
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.numel()]
    assert len(set(addresses)) == len(addresses)
