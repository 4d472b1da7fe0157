"""`dense=True` against `to_dense_batch` and `to_dense_adj`."""

import copy
import pickle
import re

import pytest
import schemas
import torch
import torch_geometric.transforms as T
from oracle import assert_owned, assert_same, dense_batch, is_interpreted
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj, to_dense_batch

import fastbatch
from examples.data import GRAPH_SETS, InMemory, random_clouds, random_graphs, random_hetero_graphs
from fastbatch.base import memory

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_equal_pygs_conversions(target, pack, seed):
    if is_interpreted(target) and seed >= 6:
        pytest.skip("the interpreter is slow")
    graphs, layout = schemas.for_dense(seed)
    store = pack(graphs, dense=True, pairwise=layout["pairwise"])
    for indices in ([0], [2, 0], [1, 1], *schemas.index_lists(seed, len(graphs))[1:]):
        batch = store.collate(indices)
        assert_same(batch.to_dict(), dense_batch(graphs, indices, **layout))
        assert_owned(batch, store.device)
        assert (type(batch), batch.num_graphs) == (type(Batch()), len(indices))
    assert store.collate([]).adj.shape == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPH_SETS)
def test_real_datasets_equal_pygs_conversions(real, target, name):
    dataset = real(name)
    if target["backend"] != "cpu":  # simulators take seconds for a batch
        dataset = dataset[[i for i in range(150) if dataset[i].num_nodes < 18][:4]]
    loader = fastbatch.Loader(dataset, 128, shuffle=True, seed=1, dense=True, **target)
    order = fastbatch.permutation(len(dataset), seed=1).split(128)
    for batch, indices in zip(loader, order, strict=True):
        assert_same(batch.to_dict(), dense_batch(dataset, indices, edges=["edge_attr"]))


def test_the_oracle_is_the_plain_calls():
    graphs = random_graphs(5, nodes=6)
    ours, stock = fastbatch.pack(graphs, dense=True).collate(range(5)), Batch.from_data_list(graphs)
    assert_same((ours.x, ours.mask), to_dense_batch(stock.x, stock.batch))
    assert_same([ours.adj, ours.y], [to_dense_adj(stock.edge_index, stock.batch), stock.y])
    assert ours.adj.max() > 1


def test_large_batches_are_split_among_threads():
    graphs = random_graphs(64, nodes=40)
    for graph in graphs:
        graph.hops = torch.randn(graph.num_nodes, graph.num_nodes)
    store = fastbatch.pack(graphs, dense=True, pairwise=["hops"])
    torch.set_num_threads(3)
    try:
        batch = store.collate(range(64))
    finally:
        torch.set_num_threads(1)
    assert_same(batch.to_dict(), dense_batch(graphs, range(64), pairwise=["hops"]))


def test_pairwise_fields_are_stored_without_padding_and_may_be_flat():
    graphs = [Data(num_nodes=n, hop_index=torch.randint(9, (n, n, 2))) for n in (40, 1, 2, 0)]
    flat = [Data(num_nodes=g.num_nodes, hops=g.hop_index.flatten(0, 1)) for g in graphs]
    wanted = dense_batch(graphs, [2, 1, 3], pairwise=["hop_index"])["hop_index"]
    store = fastbatch.pack(graphs, dense=True, pairwise=["hop_index"])
    assert store.nbytes < 1.02 * sum(graph.hop_index.nbytes for graph in graphs)
    assert_same(store.collate([2, 1, 3]).hop_index, wanted)
    for data in (InMemory(flat), fastbatch.pack(flat)):
        ours = fastbatch.pack(data, dense=True, pairwise=["hops"]).collate([2, 1, 3])
        assert_same(ours.hops, wanted)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_padded_batches_have_one_shape_and_unpad_and_refill(target, seed):
    graphs, layout = schemas.for_dense(seed)
    for graph in graphs:
        graph.name = None
    options = {"dense": True, "pairwise": layout["pairwise"], **target}
    loader = fastbatch.Loader(graphs, 5, pad=True, **options)
    batches, longest = list(loader), max(graph.num_nodes for graph in graphs)
    for batch, indices in zip(batches, torch.arange(12).split(5), strict=True):
        assert repr(batch) == repr(batches[0])
        assert batch.adj.shape == (5, longest, longest)
        assert batch.graph_mask.tolist() == [i < len(indices) for i in range(5)]
        wanted = dense_batch(graphs, indices, **layout)
        shown = dense_batch(graphs, indices.repeat(5)[:5], **layout)
        assert (batch.mask.sum(), batch.adj.sum()) == (shown["mask"].sum(), shown["adj"].sum())
        assert_same(fastbatch.unpad(batch.clone()).to_dict(), wanted)
    loader.store.collate(torch.tensor([10, 11], device=loader.store.device), out=batches[0])
    assert_same(batches[0].to_dict(), batches[2].to_dict())
    assert_same(pickle.loads(pickle.dumps(batches[0])).to_dict(), batches[2].to_dict())


def test_a_dense_store_is_saved_pickled_cut_and_nested(tmp_path):
    graphs, layout = schemas.for_dense(3)
    store = fastbatch.pack(graphs, dense=True, pairwise=layout["pairwise"])
    store.subset(range(11, -1, -1)).save(tmp_path / "reversed")
    wanted = dense_batch(graphs, [7, 0, 4], **layout)
    for other in (
        pickle.loads(pickle.dumps(store)),
        copy.deepcopy(store),
        fastbatch.pack(store, dense=True),
    ):
        assert_same(other.collate([7, 0, 4]).to_dict(), wanted)
    assert_same(fastbatch.load(tmp_path / "reversed").collate([4, 11, 7]).to_dict(), wanted)
    _, nested = fastbatch.pack((fastbatch.pack(random_graphs(12)), store)).collate([7, 0, 4])
    assert_same(nested.to_dict(), wanted)
    assert_same(pickle.loads(pickle.dumps(nested)).to_dict(), wanted)
    assert_same(store[5].adj, dense_batch(graphs, [5], **layout)["adj"][0])


def test_a_sparse_store_and_its_subsets_and_pairs_become_dense(pack):
    graphs = random_graphs(6, nodes=4, features=2)
    for graph in graphs:
        graph.edge_index = EdgeIndex(graph.edge_index)
    store = fastbatch.pack(graphs)
    ours = pack(store.subset([4, 2]), dense=True).collate([1, 0])
    assert_same(ours.to_dict(), dense_batch(graphs, [2, 4]))
    for pairs in ((store[:2], store[2:4]), list(zip(graphs[:2], graphs[2:4], strict=True))):
        ours = [each.to_dict() for each in pack(pairs, dense=True).collate([1])]
        assert_same(ours, [dense_batch(graphs, [1]), dense_batch(graphs, [3])])


@pytest.mark.parametrize("pad", [False, True])
def test_points_are_moved_as_in_a_sparse_batch(target, pad):
    clouds, moves = random_clouds(5, 6), T.Compose([T.RandomRotate(90), T.RandomJitter(0.1)])
    options = {"batch_size": 3, "seed": 4, "transform": T.Compose([T.Center(), moves])}
    dense = fastbatch.Loader(clouds, dense=True, pad=pad, **options, **target)
    for ours, sparse in zip(dense, fastbatch.Loader(clouds, **options), strict=True):
        assert not ours.pos[~ours.mask].any()
        count = sparse.num_graphs
        assert_same(ours.pos[:count][ours.mask[:count]], sparse.pos)
        assert_same(ours.pos[count:], ours.pos[: len(ours.pos) - count])


def test_other_transforms_are_refused_with_advice_that_works():
    def degrees(graph):
        graph.degree = graph.edge_index[0].bincount(minlength=graph.num_nodes)
        return graph

    graphs = random_graphs(4, nodes=5)
    for data in (graphs, fastbatch.pack(graphs), fastbatch.pack(graphs, dense=True)):
        with pytest.raises(TypeError, match=r"degrees cannot be fused.*fastbatch\.deterministic"):
            fastbatch.pack(data, dense=True, transform=degrees)
    with pytest.raises(TypeError, match=r"FixedPoints.*changes the number of nodes"):
        fastbatch.pack(random_clouds(3, 8), dense=True, transform=T.FixedPoints(4))
    store = fastbatch.pack(graphs, dense=True, transform=fastbatch.deterministic(degrees))
    wanted = dense_batch(list(map(degrees, graphs)), [3, 1], nodes=["x", "degree"])
    assert_same(store.collate([3, 1]).to_dict(), wanted)


def test_a_field_that_fits_several_layouts_goes_by_its_key_or_by_what_is_said():
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    graph = Data(x=torch.ones(3, 1), edge_index=ring, edge_attr=torch.ones(3), score=torch.ones(3))
    with pytest.raises(ValueError, match="score may have rows for") as error:
        fastbatch.pack([graph] * 2, dense=True)
    for unit, shape in {"nodes": (2, 3), "edges": (2, 3, 3), "graphs": (6,)}.items():
        assert f"dense={ {'score': unit} }" in str(error.value)
        batch = fastbatch.pack([graph] * 2, dense={"score": unit}).collate([0, 1])
        shapes = [t.shape for t in (batch.x, batch.edge_attr, batch.score)]
        assert shapes == [(2, 3, 1), (2, 3, 3), shape]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dense": {"name": "nodes"}}, "name can only have rows for graphs"),
        ({"dense": {"mask": "graphs"}}, "mask can only have rows for nodes"),
        ({"dense": True, "pairwise": ["adj"]}, "adj can only have rows for edges"),
        ({"dense": {"x": "nodes"}, "pairwise": ["x"]}, "Both dense and pairwise name 'x'"),
        ({"dense": True, "pad": {"x": "edges"}}, "fit only 'nodes'"),
    ],
)
def test_a_layout_that_cannot_be_given_is_refused(options, message):
    graphs = [Data(x=torch.ones(2, 2), edge_index=torch.tensor([[0], [1]]), name="a")] * 2
    with pytest.raises(ValueError, match=message):
        fastbatch.Loader(graphs, 2, **options)


@pytest.mark.parametrize(
    ("key", "make", "message"),
    [
        ("odd", lambda n: torch.ones(n + (n == 4)), "odd of sample 2 has 5 rows.* has 4 nodes"),
        ("edge_attr", lambda n: torch.ones(7), "edge_attr of sample 0 has 7 rows.* has 1 edges"),
        ("face", lambda n: torch.zeros(3, n - 2).long(), "face of sample 1 holds indices"),
        ("mask", lambda n: torch.ones(n), "adds 'mask'"),
        ("adj_t", lambda n: torch.eye(n).to_sparse(), "adj_t is a sparse tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_field_that_fits_no_layout_is_named_with_its_sample(key, make, message):
    edge = torch.tensor([[0], [1]])
    graphs = [Data(x=torch.ones(n), edge_index=edge, **{key: make(n)}) for n in (2, 3, 4)]
    with pytest.raises((ValueError, TypeError), match=message) as error:
        fastbatch.pack(graphs, dense=True)
    assert f"exclude_keys=['{key}']" in str(error.value)
    assert fastbatch.pack(graphs, dense=True, exclude_keys=[key]).collate([0]).adj.sum() == 1
    if "'graphs'" in str(error.value):
        ours = fastbatch.pack(graphs, dense={key: "graphs"}).collate([1, 2])[key]
        assert_same(ours, torch.cat([make(3), make(4)], -1))


def test_bad_options_are_refused():
    graphs = [Data(x=torch.ones(n, 1), hops=torch.ones(n, min(n, 3))) for n in (2, 3, 4)]
    plain = random_graphs(3)
    for data, options, message in [
        (graphs, {"pairwise": ["hops"]}, r"hops is pairwise, but in sample 2.*\[4, 3\]"),
        (plain, {"pairwise": ["hops"]}, "pairwise names 'hops', but"),
        (plain, {"pairwise": "hops"}, r"Pass \['hops'\]"),
        (plain, {"pairwise": ["x"], "dense": False}, "Pass dense=True too"),
        (plain, {"dense": {"x": "atoms"}}, "dense is True, False or"),
        (plain, {"max_edges": 999}, "Pass only max_nodes"),
        (torch.ones(3), {}, "is for graphs"),
        (random_hetero_graphs(2), {}, "to_homogeneous"),
        ([Data(y=torch.ones(1))], {}, "num_nodes"),
        ([Data(num_nodes=2, edge_index=torch.tensor([[0], [2]]))], {}, "edge_index of sample 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fastbatch.Loader(data, 2, **{"dense": True, **options})
    assert not list(fastbatch.Loader([], 2, dense=True, pairwise=["hops"]))


@pytest.mark.parametrize("pad", [False, True])
def test_max_nodes_bounds_the_graphs_times_the_longest(pad):
    graphs = random_graphs(60, nodes=10)
    loader = fastbatch.Loader(graphs, 32, shuffle=True, dense=True, max_nodes=70, pad=pad)
    batches = list(loader)
    assert len(batches) == len(loader) < 20
    assert max(batch.mask.numel() for batch in batches) in range(60, 71)
    assert sum(int(batch.mask.sum()) for batch in batches) == sum(g.num_nodes for g in graphs)
    assert (len({batch.mask.shape for batch in batches}) == 1) == pad


@pytest.mark.parametrize("pad", [False, True])
def test_a_batch_that_cannot_fit_names_its_largest_graph_and_a_budget_that_works(monkeypatch, pad):
    graphs = random_graphs(200, nodes=4, features=1)
    graphs[17] = Data(x=torch.ones(1_000, 1), edge_index=graphs[17].edge_index, y=graphs[17].y)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 10**8)
    with pytest.raises(torch.OutOfMemoryError, match="Graph 17 has 1,000 nodes") as error:
        fastbatch.Loader(graphs, 64, shuffle=True, dense=True, pad=pad)
    most = int(re.search(r"max_nodes=(\d+)", str(error.value))[1])
    loader = fastbatch.Loader(graphs, 64, shuffle=True, dense=True, pad=pad, max_nodes=most)
    assert sum(len(fastbatch.unpad(batch).mask if pad else batch.mask) for batch in loader) == 200


def test_a_huge_graph_is_packed_and_refused_only_in_a_batch(pack):
    graphs = random_graphs(3, nodes=3, features=1)
    last = torch.tensor([[999_999], [999_999]])
    graphs[1] = Data(x=torch.ones(10**6, 1), edge_index=last, y=graphs[1].y)
    store = pack(graphs, dense=True)
    assert_same(store.collate([2, 0]).to_dict(), dense_batch(graphs, [2, 0]))
    with pytest.raises(torch.OutOfMemoryError, match=r"Graph 0 has 1,000,000 nodes.*max_nodes"):
        store.subset([1, 2]).collate([1, 0])


def test_a_store_takes_exclude_keys_and_pairwise_but_a_dense_one_is_not_changed():
    graphs = [
        Data(x=torch.ones(4, 1), hops=torch.eye(4) * i, face=torch.zeros(3, 1).long(), name="a")
        for i in (1, 2)
    ]
    options = {"dense": True, "pairwise": ["hops"], "exclude_keys": ["face", "name"]}
    store = fastbatch.pack(fastbatch.pack(graphs), **options)
    assert list(store.collate([0]).to_dict()) == ["x", "hops", "mask"]
    assert "name" not in repr(store)
    assert_same(
        fastbatch.pack(store, **options).collate([1, 0]).hops,
        torch.stack([graphs[1].hops, graphs[0].hops]),
    )
    for other in ({"dense": {"x": "graphs"}}, {"pairwise": ["x"]}, {"exclude_keys": ["x"]}):
        with pytest.raises(ValueError, match="dense already, and its x has rows for nodes"):
            fastbatch.pack(store, **{"dense": True, **other})
    with pytest.raises(ValueError, match="name it in pairwise"):
        fastbatch.pack([Data(num_nodes=n, hops=torch.eye(n)) for n in (2, 3)], dense=True)


@pytest.mark.parametrize("last", [1, 3])
def test_a_small_shard_is_laid_out_like_the_first(tmp_path, last):
    graphs = [
        Data(x=torch.ones(n, 1), dipole=torch.rand(3), natoms=torch.tensor([n]))
        for n in (4, 5, last)
    ]
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, part in zip(paths, (graphs[:2], graphs[2:]), strict=True):
        fastbatch.pack(part).save(path)
    for seed in range(4):
        (batch,) = fastbatch.ShardLoader(paths, 3, True, seed=seed, dense=True)
        assert (batch.dipole.shape, batch.natoms.shape) == ((9,), (3,))


@pytest.mark.parametrize("pad", [False, True])
def test_a_shard_with_a_huge_graph_is_named(pad):
    edge = torch.zeros(2, 1).long()
    shards = [
        [Data(num_nodes=n, edge_index=edge) for n in each] for each in ([2, 3, 4], [3, 3, 10**6])
    ]
    with pytest.raises(torch.OutOfMemoryError, match=r"Shard 1 .*Graph 2 has 1,000,000 nodes"):
        list(fastbatch.ShardLoader([0, 1], 4, load=shards.__getitem__, dense=True, pad=pad))
