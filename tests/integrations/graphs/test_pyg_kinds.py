"""PyG's data beyond plain `Data` of plain tensors."""

import copy
import pickle
import random

import pytest
import torch
from oracle import assert_same, is_interpreted, pyg_batch
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData, TemporalData
from torch_geometric.nn import HeteroConv, SAGEConv

import fastbatch
from examples.data import InMemory, random_graphs, random_hetero_graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_a_heterogeneous_batch_is_a_real_batch(pack):
    graphs = random_hetero_graphs(3)
    store, stock = pack(graphs), pyg_batch(graphs, [2, 0])
    batch = store.collate([2, 0])
    assert (repr(batch), batch.metadata(), len(batch)) == (repr(stock), stock.metadata(), 2)
    assert_same(batch.to_data_list(), stock.to_data_list())
    assert b"fastbatch" not in pickle.dumps(store.collate([2, 0]))
    for again in (batch.clone(), copy.copy(batch), pickle.loads(pickle.dumps(batch))):
        assert_same(again, stock)
    assert_same(pickle.loads(pickle.dumps(store)).collate([2, 0]), stock)
    layer = HeteroConv({kind: SAGEConv(16, 2) for kind in stock.edge_types})
    assert_same(*[layer(b.x_dict, b.edge_index_dict) for b in (batch.cpu(), stock)])


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize("touched", [False, True])
def test_a_missing_type_counts_as_one_with_no_rows(pack, at, touched):
    written, meant = random_hetero_graphs(3), random_hetero_graphs(3)
    for kind in ("c", ("b", "to", "c"), ("c", "to", "a")):
        del written[at][kind]
        for key, value in meant[at][kind].items():
            meant[at][kind][key] = value[:0] if key == "x" else value[:, :0]
    if touched:  # merely looking a type up creates it, with no fields
        assert not written[at]["c"]
    before = repr(written[at])
    for indices in ([0, 1, 2], [at]):
        assert_same(pack(written).collate(indices), pyg_batch(meant, indices))
    assert repr(written[at]) == before


def test_a_missing_type_with_a_field_of_no_rows_is_refused():
    graphs = [HeteroData(a={"x": torch.ones(1, 1)}) for _ in range(2)]
    graphs[0]["b"].update({"num_nodes": 2, "colour": "red"})
    with pytest.raises(ValueError, match=r"\['b'\] is missing from sample 1.*'colour'"):
        fastbatch.pack(graphs)
    del graphs[0]["b"].colour
    assert fastbatch.pack(graphs).collate([1, 0, 1])["b"].ptr.tolist() == [0, 0, 2, 2]


def test_heterogeneous_errors_name_the_type():
    graphs = random_hetero_graphs(3)
    graphs[1]["b", "to", "c"].edge_index[1, 0] = len(graphs[1]["c"].x)
    with pytest.raises(ValueError, match=r"\('b', 'to', 'c'\)\]\.edge_index of sample 1"):
        fastbatch.pack(graphs)


class Tagged(HeteroData):
    def __init__(self):
        super().__init__()
        self.version = "one"


def test_a_heterogeneous_subclass_runs_its_constructor():
    graphs = [Tagged(), Tagged()]
    for size, graph in enumerate(graphs, 1):
        graph["a"].x, graph["a", "to", "a"].edge_index = (
            torch.ones(size, 1),
            torch.zeros(2, 1).long(),
        )
    assert_same(fastbatch.pack(graphs).collate([1, 0]), pyg_batch(graphs, [1, 0]))


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key.startswith("edge_index_"):
            return len(self[f"x_{key[-1]}"])
        return super().__inc__(key, value, *args, **kwargs)


def test_pairs_of_graphs(pack):
    graphs = random_graphs(6, nodes=3)
    pairs = [
        Pair(x_s=s.x, edge_index_s=s.edge_index, x_t=t.x, edge_index_t=t.edge_index)
        for s, t in zip(graphs[:3], graphs[3:], strict=True)
    ]
    options = {"follow_batch": ["x_s", "x_t"]}
    assert_same(pack(pairs, **options).collate([2, 0, 1]), pyg_batch(pairs, [2, 0, 1], **options))


def test_temporal_data(pack):
    def events(count):
        src, dst = torch.randint(9, (2, count))
        return TemporalData(src=src, dst=dst, t=torch.arange(count), msg=torch.randn(count, 3))

    streams = [events(count) for count in (3, 1, 5)]
    assert_same(pack(streams).collate([2, 0, 1]), pyg_batch(streams, [2, 0, 1]))


def indexed_graph(rng):
    nodes, count = rng.randint(1, 5), rng.choice([0, 0, 3, 4, 6])
    size, order = rng.choice([nodes, nodes, nodes, None]), rng.choice(["row", "row", "col", None])
    edges = torch.randint(nodes, (2, count))
    if order is not None and rng.random() < 0.9:  # the others claim an order that they lack
        edges = edges[:, edges[int(order == "col")].argsort()].contiguous()
    undirected = rng.random() < 0.8
    last = torch.full((2,), nodes - 1)  # PyG cannot shift an Index of fewer than 2 values
    return Data(
        x=torch.ones(nodes, 1),
        edge_index=EdgeIndex(
            edges, sparse_size=(size, size), sort_order=order, is_undirected=undirected
        ),
        node_index=Index(torch.cat([edges[0], last]), dim_size=size, is_sorted=order == "row"),
        group_batch=Index(torch.randint(3, (nodes + 1,)).sort().values, is_sorted=True),
        colour=Index(torch.cat([edges[1], last]), dim_size=9, is_sorted=order == "col"),
    )


def test_edge_index_and_index_keep_their_type_size_and_order(target, pack):
    rng = random.Random(0)
    graphs = [indexed_graph(rng) for _ in range(30)]
    store = pack(graphs)
    for _ in range(4 if is_interpreted(target) else 150):
        indices = rng.choices(range(30), k=rng.randint(1, 3))
        if not any(graphs[i].num_edges for i in indices):
            continue  # PyG cannot tell whether no edges are sorted
        ours, stock = store.collate(indices), pyg_batch(graphs, indices)
        assert_same(ours, stock)
        assert_same(ours[len(indices) - 1], stock[len(indices) - 1])


def test_a_dataset_of_edge_indices():
    rng = random.Random(1)
    dataset = InMemory([indexed_graph(rng) for _ in range(5)])
    assert_same(fastbatch.pack(dataset).collate([4, 1]), pyg_batch(dataset, [4, 1]))


@pytest.mark.parametrize("order", ["row", "col", None])
@pytest.mark.parametrize("sized", [False, True])
def test_sizes_and_order_need_no_look_at_each_sample(monkeypatch, tmp_path, order, sized):
    graphs = random_graphs(9, nodes=4)
    graphs[3].edge_index = torch.empty(2, 0).long()
    for graph in graphs:
        size = graph.num_nodes if sized else None
        edges = EdgeIndex(graph.edge_index, sparse_size=(size, size), is_undirected=sized)
        graph.edge_index = edges.sort_by(order)[0] if order else edges
        graph.node_index = Index([0, 1], dim_size=size, is_sorted=bool(order))
    fastbatch.pack(graphs).save(tmp_path / "store")
    store = fastbatch.load(tmp_path / "store")
    monkeypatch.setattr("fastbatch.integrations.graphs.special.Facts", None)
    for indices in ([8, 3, 0, 0], [1, 2]):
        ours, stock = store.collate(indices), pyg_batch(graphs, indices)
        assert_same(ours, stock)
        assert_same(ours[1], stock[1])
        assert ours.edge_index.sort_order == order
