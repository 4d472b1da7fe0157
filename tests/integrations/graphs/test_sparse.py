"""Sparse adjacency, joined by the kernels."""

import pickle
import random

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, is_interpreted, pyg_batch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import SAGEConv

import fastbatch
from examples.data import GRAPH_SETS, random_graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_adjacency_goes_block_diagonal(pack, layout):
    graphs = [
        Data(adj_t=torch.rand(n, n).round().to_sparse(layout=layout), y=torch.ones(n))
        for n in (2, 4, 3)
    ]
    store = pack(graphs, follow_batch=["adj_t"])
    for indices in ([1], [2, 0, 2]):
        batch = store.collate(indices)
        assert_same(batch, pyg_batch(graphs, indices, follow_batch=["adj_t"]))
        assert batch.adj_t.device == store.device
        batch.adj_t.mul_(2)
    assert_same(store.collate([1]), pyg_batch(graphs, [1], follow_batch=["adj_t"]))


def test_torch_sparse_adjacency():
    torch_sparse = pytest.importorskip("torch_sparse")
    graphs = [Data(adj_t=torch_sparse.SparseTensor.from_dense(torch.rand(n, n))) for n in (2, 3)]
    ours, stock = fastbatch.pack(graphs).collate([1, 0]), pyg_batch(graphs, [1, 0])
    assert_same([ours.adj_t.coo(), ours[1].adj_t.coo()], [stock.adj_t.coo(), stock[1].adj_t.coo()])
    assert_same(ours.batch, stock.batch)


def matrix(rng, rows, columns, layout, cell, index):
    """With loops and repeated edges, and in COO some that are not coalesced."""
    count = rng.choice([0, rng.randint(0, 3 * min(rows, columns))])
    ends = torch.stack([torch.randint(max(n, 1), (count,)) for n in (rows, columns)])
    coo = torch.sparse_coo_tensor(ends, torch.randn(count, *cell), (rows, columns, *cell))
    if layout == torch.sparse_coo:
        return coo.coalesce() if rng.random() < 0.7 else coo
    (major, minor), size = (ends, rows) if layout == torch.sparse_csr else (ends.flip(0), columns)
    pointers = torch.cat([major.new_zeros(1), major.bincount(minlength=size).cumsum(0)])
    return torch.sparse_compressed_tensor(
        pointers.to(index), minor.to(index), coo._values(), coo.shape, layout=layout
    )


@LAYOUTS
@pytest.mark.parametrize("seed", range(4))
def test_random_matrices_equal_pygs(target, pack, layout, seed):
    rng = random.Random(seed)
    cell, index = [(), (3,)][seed % 2], [torch.int64, torch.int32][seed // 2]
    sizes = [(0, 0), (2, 0), *((rng.randint(1, 9), rng.randint(1, 9)) for _ in range(10))]
    graphs = [Data(num_nodes=n, adj=matrix(rng, n, m, layout, cell, index)) for n, m in sizes]
    store = pack(graphs)
    assert "on the host" not in repr(store)
    for indices in (
        [0],
        [1, 0],
        [5],
        rng.choices(range(12), k=9 if is_interpreted(target) else 300),
    ):
        assert_same(store.collate(indices), pyg_batch(graphs, indices))
    assert store.collate([]).adj.shape == (0, 0, *cell)


@pytest.mark.parametrize("name", GRAPH_SETS)
def test_real_datasets_equal_pygs(real, target, name):
    dataset = real(name, transform=T.ToSparseTensor(layout=torch.sparse_csr))
    dataset = dataset[: 180 if target["backend"] == "cpu" else 4]
    for batch, indices in zip(
        fastbatch.Loader(dataset, 64, **target), torch.arange(len(dataset)).split(64), strict=True
    ):
        assert_same(batch, pyg_batch(dataset, indices))


@LAYOUTS
def test_a_sparse_store_is_saved_pickled_and_sharded(tmp_path, layout):
    rng = random.Random(0)
    graphs = [HeteroData(a={"num_nodes": n}, b={"num_nodes": 3}) for n in range(1, 8)]
    for graph in graphs:
        graph["a", "b"].adj_t = matrix(rng, 3, graph["a"].num_nodes, layout, (), torch.int32)
    store, paths = fastbatch.pack(graphs), [tmp_path / name for name in "abc"]
    assert_same(pickle.loads(pickle.dumps(store)).collate([6, 2]), pyg_batch(graphs, [6, 2]))
    for path, part in zip(paths, torch.arange(7).split(3), strict=True):
        store.subset(part).save(path)
    for batch, indices in zip(
        fastbatch.ShardLoader(paths, 4), torch.arange(7).split(4), strict=True
    ):
        assert_same(batch, pyg_batch(graphs, indices))


def test_a_layer_gives_the_same_under_register():
    graphs = list(map(T.ToSparseTensor(layout=torch.sparse_csr), random_graphs(400, nodes=5)))
    layer, loader = SAGEConv(16, 2), DataLoader(graphs, 200)
    stock = [layer(batch.x, batch.adj_t) for batch in loader]
    with fastbatch.register():
        assert fastbatch.status(loader).served
        assert_same([layer(batch.x, batch.adj_t) for batch in loader], stock)


def test_sparse_features_are_still_joined_by_pyg():
    graphs = [Data(x=torch.rand(n, 4).round().to_sparse_csr(), num_nodes=n) for n in (2, 3)]
    assert_same(fastbatch.pack(graphs).collate([1, 0]), pyg_batch(graphs, [1, 0]))


def test_an_index_outside_its_matrix_is_named():
    good = torch.eye(2).to_sparse_csr()
    bad = torch.sparse_csr_tensor([0, 1, 2], [0, 2], [1.0, 1], (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match=r"adj_t\.col of sample 1 points to index 2.* 2 columns"):
        fastbatch.pack([Data(adj_t=good), Data(adj_t=bad)])


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("attr", [None, "weight"])
def test_torch_sparse_keeps_what_it_has_cached(pack, tmp_path, cached, attr):
    pytest.importorskip("torch_sparse")
    graphs = random_graphs(6, nodes=4)
    graphs[1].edge_index = torch.empty(2, 0).long()
    graphs[2] = Data(x=torch.ones(0, 16), edge_index=graphs[1].edge_index, y=graphs[2].y)
    for graph in graphs:
        graph.weight = torch.rand(graph.num_edges)
    graphs = list(map(T.ToSparseTensor(attr, fill_cache=cached), graphs))
    pack(graphs).save(tmp_path / "store")
    for store in (pack(graphs), fastbatch.load(tmp_path / "store")):
        ours, stock = store.collate([5, 2, 1, 0]), pyg_batch(graphs, [5, 2, 1, 0])
        assert_same(vars(ours.adj_t.storage), vars(stock.adj_t.storage))
        assert_same(ours[3].adj_t.coo(), stock[3].adj_t.coo())


@pytest.mark.parametrize("pointers", [[0, 5, 2], [0, 1, 1], [1, 1, 2]])
def test_bad_row_pointers_are_named(pointers):
    bad = torch.sparse_csr_tensor(pointers, [0, 1], [1.0, 1], (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match=r"adj_t\.rowptr of sample 1 does not rise"):
        fastbatch.pack([Data(adj_t=torch.eye(2).to_sparse_csr()), Data(adj_t=bad)])


def test_indices_of_two_widths_are_widened():
    rng, widths = random.Random(1), (torch.int32, torch.int64)
    graphs = [Data(adj_t=matrix(rng, 4, 4, torch.sparse_csr, (), index)) for index in widths]
    assert_same(fastbatch.pack(graphs).collate([0, 1]), pyg_batch(graphs, [0, 1]))
