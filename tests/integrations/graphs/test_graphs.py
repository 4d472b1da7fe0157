import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from oracle import assert_same, pyg_batch
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

import fastbatch
from examples.data import InMemory, random_graphs


def edges(*pairs, dtype=torch.int64):
    return torch.tensor(pairs, dtype=dtype).view(-1, 2).T


def check(pack, graphs, indices=None, **options):
    indices = [*range(len(graphs)), 0] if indices is None else indices
    batch = pack(graphs, **options).collate(indices)
    assert_same(batch, pyg_batch(graphs, indices, **options))
    return batch


class Bipartite(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.x_s)], [len(self.x_t)]])
        return super().__inc__(key, value, *args, **kwargs)


class WithDefaults(Data):
    def __init__(self, x=None, unit="m"):
        super().__init__(unit=unit)
        self.x, self._notes = x, []


def test_edges_are_shifted_past_isolated_nodes(pack):
    graphs = [Data(x=torch.ones(5, 1), edge_index=edges((0, 1))) for _ in range(2)]
    assert check(pack, graphs).edge_index.tolist() == [[0, 5, 10], [1, 6, 11]]


def test_graphs_with_no_nodes_keep_their_place(pack):
    graphs = [Data(x=torch.ones(n, 1), edge_index=edges()) for n in (2, 0)]
    assert check(pack, graphs, [0, 1]).ptr.tolist() == [0, 2, 2]
    assert check(pack, graphs, [1, 1]).ptr.tolist() == [0, 0, 0]
    empty = pack(graphs).collate([])
    assert (empty.num_graphs, empty.ptr.tolist(), empty.edge_index.shape) == (0, [0], (2, 0))


def test_long_runs_of_empty_graphs_and_one_huge_one(pack):
    sizes = [0] * 300 + [1] * 300 + [2500] + [0] * 200 + [3]
    graphs = [Data(x=torch.randn(n, 1), edge_index=torch.arange(n).expand(2, n)) for n in sizes]
    check(pack, graphs)


def test_num_nodes_beats_x_and_keeps_its_type(pack):
    for kind in (int, np.int64):
        graphs = [Data(x=torch.ones(2, 1), edge_index=edges((0, 3)), num_nodes=kind(4))] * 2
        assert check(pack, graphs).num_nodes == 12


def test_graphs_with_only_labels_get_no_batch_vector(pack):
    assert "batch" not in check(pack, [Data(y=torch.randn(3)) for _ in range(3)])


def test_an_input_ptr_is_dropped_and_an_input_batch_replaced(pack):
    graph = Data(x=torch.ones(2, 1), ptr=torch.tensor([0, 2]), batch=torch.tensor([0, 1]))
    check(pack, [graph, graph])


def test_excluded_keys_still_count_nodes_and_may_be_anything(pack):
    graphs = random_graphs(3, nodes=4)
    graphs[1].odd = torch.eye(2).to_sparse()
    check(pack, graphs, exclude_keys=["x", "odd"], follow_batch=["edge_index", "y", "x"])


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_bipartite_edges_are_shifted_by_each_side(pack):
    graphs = [
        Bipartite(
            x_s=torch.ones(s, 1), x_t=torch.ones(t, 1), edge_index=edges((s - 1, t - 1)).int()
        )
        for s, t in [(2, 5), (4, 1)]
    ]
    assert check(pack, graphs, follow_batch=["x_s", "x_t"]).edge_index.dtype == torch.int64


def test_shifted_floats_keep_their_zeros_and_nans(pack):
    values = torch.tensor([-0.0, 0.5, float("nan")])
    graphs = [Data(cell_index=values, num_nodes=n) for n in (0, 3)]
    for indices in ([1], [0, 1], [1, 0]):
        batch = pack(graphs).collate(indices).cell_index.cpu()
        expected = pyg_batch(graphs, indices).cell_index
        assert_same(batch.nan_to_num(7), expected.nan_to_num(7))


@pytest.mark.parametrize("nothing", [torch.empty(2, 0), torch.tensor([])])
@pytest.mark.parametrize("kind", [list, InMemory])
def test_a_float_edge_index_of_an_edgeless_graph_becomes_int64(pack, nothing, kind):
    def dataset(no_edges, no_attributes):
        first = Data(x=torch.ones(1, 1), edge_index=no_edges, edge_attr=no_attributes)
        return [
            first,
            Data(x=torch.ones(2, 1), edge_index=edges((0, 1)), edge_attr=torch.ones(1, 3)),
        ]

    written, meant = kind(dataset(nothing, torch.tensor([]))), dataset(edges(), torch.ones(0, 3))
    for indices in ([0], [1, 0, 1]):
        assert_same(pack(written).collate(indices), pyg_batch(meant, indices))
    for i in (0, 1):
        assert_same(
            pack(written[i : i + 1]).collate([0]).edge_index, meant[i].edge_index.contiguous()
        )


@pytest.mark.parametrize("kind", [list, InMemory])
def test_other_float_fields_stay_float_whatever_their_name(kind):
    graphs = [Data(edge_index_weight=torch.ones(n), x=torch.ones(2, 1)) for n in (2, 0)]
    check(fastbatch.pack, kind(graphs))


@pytest.mark.parametrize("kind", [list, InMemory])
@pytest.mark.parametrize("key", ["adj", "adj_t"])
def test_a_dense_adjacency_counts_the_nodes(kind, key):
    check(fastbatch.pack, kind([Data(**{key: torch.ones(n, 3)}) for n in (2, 4)]))


def test_python_and_numpy_values_are_collated_as_pyg_does(pack):
    def graph(i):
        numbers = {"a": i, "b": i / 3, "c": i > 0, "d": np.float64(i), "e": np.int32(i)}
        return Data(**numbers, f=np.arange(i), g=(i, "x"), h=[1.5] * i, s=str(i), num_nodes=i)

    check(pack, [graph(i) for i in range(3)], follow_batch=["s", "a"])


def test_a_subclass_with_state_of_its_own_is_constructed_for_each_batch():
    graphs = [WithDefaults(torch.randn(n, 2), unit) for n, unit in [(1, "m"), (3, "km")]]
    check(fastbatch.pack, graphs)
    check(fastbatch.pack, graphs, exclude_keys=["unit"])
    store = fastbatch.pack(graphs)
    assert store.collate([0])._notes is not store.collate([0])._notes


def test_graphs_beside_labels_and_batches_of_batches(pack):
    graphs = random_graphs(4, nodes=3)
    check(pack, [(graph, i / 2, {"other": graphs[-i]}) for i, graph in enumerate(graphs)])
    check(pack, [Batch.from_data_list(graphs[:1]), Batch.from_data_list(graphs[1:])])
    columns = pack((graphs, torch.arange(4))).collate([2, 1])
    assert_same(columns, [pyg_batch(graphs, [2, 1]), torch.tensor([2, 1])])


def test_a_batch_is_a_real_batch(pack):
    graphs = random_graphs(5, nodes=4)
    for i, graph in enumerate(graphs):
        graph.name, graph.num_nodes = f"g{i}", len(graph.x)
    store, stock = pack(graphs), pyg_batch(graphs, [4, 0, 2])

    def fresh():
        return store.collate([4, 0, 2])

    assert (repr(fresh()), fresh().num_graphs, len(fresh())) == (repr(stock), 3, 3)
    assert_same(fresh()[1], stock[1])
    assert_same(fresh()[[2, 0]], stock[[2, 0]])
    assert_same(fresh().to_data_list(), stock.to_data_list())
    assert_same(fresh().to_dict(), stock.to_dict())
    for again in (fresh().clone(), copy.copy(fresh()), fresh().to("cpu"), fresh().detach()):
        assert_same(again, stock)
    pickled = pickle.dumps(fresh())
    assert b"fastbatch" not in pickled
    assert_same(pickle.loads(pickled), stock)
    assert_same(pickle.loads(pickled).to_data_list(), stock.to_data_list())
    assert fresh().validate()


def test_pyg_layers_take_a_batch():
    graphs = random_graphs(6)
    layers = GCNConv(16, 4), GATConv(16, 4)
    ours, stock = fastbatch.pack(graphs).collate(range(6)), pyg_batch(graphs, range(6))
    for layer in layers:
        results = [global_mean_pool(layer(b.x, b.edge_index), b.batch) for b in (ours, stock)]
        assert torch.equal(*results)


def test_a_batch_outlives_its_store_and_its_indices(pack):
    graphs, indices = random_graphs(4, nodes=3), torch.tensor([3, 1])
    batch = pack(graphs).collate(indices)
    indices.zero_()
    gc.collect()
    assert_same(batch, pyg_batch(graphs, [3, 1]))


def test_stores_and_batches_are_freed_without_the_collector():
    gc.disable()
    try:
        loader = fastbatch.Loader(random_graphs(4, nodes=3), 2)
        batch, packed = next(iter(loader)), weakref.ref(loader.store._engine.table.columns[0].data)
        x = weakref.ref(batch.x)
        del loader
        assert packed() is None
        del batch
        assert x() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [list, InMemory])
def test_graphs_are_copied_and_batches_share_nothing(kind):
    dataset = kind([Data(x=torch.ones(1, 1), tags=[1], array=np.ones(1)) for _ in range(2)])
    store, expected = fastbatch.pack(dataset), copy.deepcopy(pyg_batch(dataset, [0]))
    for graph in (dataset[0], store.collate([0])[0]):
        graph.x.zero_()
        graph.tags.append(2)
        graph.array[:] = 0
    assert_same(store.collate([0]), expected)


def test_slices_shuffles_and_subsets_of_a_dataset(pack):
    dataset = InMemory(random_graphs(12, nodes=4))
    for part in (
        dataset[3:9],
        dataset.shuffle()[:5],
        Subset(dataset[[7, 7, 2]], [2, -2]),
        dataset[4:5],
    ):
        check(pack, part)
    assert pack(dataset[:2]).nbytes < pack(dataset).nbytes / 3


def _replace_x(dataset):
    dataset._data.x = dataset._data.x + 1


def _narrow_x(dataset):
    dataset._data.x = dataset._data.x[:, :3]


def _reshape_y(dataset):
    dataset._data.y = dataset._data.y.view(-1, 1)


def _reinterpret_x(dataset):
    dataset._data.x = dataset._data.x.view(torch.int32)


def _edit_in_place(dataset):
    dataset._data.x.mul_(2)


def _edit_the_cache(dataset):
    dataset._data_list[2].y = torch.tensor([7])


def _swap_in_the_cache(dataset):
    dataset._data_list[0], dataset._data_list[1] = dataset._data_list[1], dataset._data_list[0]


def _drop_a_key(dataset):
    del dataset._data.y


@pytest.mark.parametrize(
    "edit",
    [
        *(_replace_x, _narrow_x, _reshape_y, _reinterpret_x, _edit_in_place),
        *(_edit_the_cache, _swap_in_the_cache, _drop_a_key),
    ],
)
def test_a_dataset_is_packed_as_its_cache_shows_it(edit):
    dataset = InMemory(random_graphs(5, nodes=4))
    list(dataset)
    edit(dataset)
    check(fastbatch.pack, dataset)


def test_flat_tensors_that_outgrew_their_slices_are_read_graph_by_graph():
    dataset = InMemory(random_graphs(5, nodes=4))
    dataset._data.edge_index = dataset._data.edge_index.repeat(1, 2)
    check(fastbatch.pack, dataset)


def test_a_dataset_that_overrides_get_is_read_through_it():
    class Doubled(InMemory):
        def get(self, idx):
            graph = super().get(idx)
            graph.x = graph.x * 2
            return graph

    check(fastbatch.pack, Doubled(random_graphs(4))[1:])


@pytest.mark.parametrize("cached", [False, True])
def test_plain_datasets_are_packed_without_reading_a_graph(cached, monkeypatch):
    graphs = random_graphs(300, nodes=3)
    for graph in graphs:
        graph.name, graph.num_nodes = "name", len(graph.x) * 100
    graphs[3].edge_index = edges()
    dataset = InMemory(graphs)
    if cached:
        list(dataset)
    monkeypatch.setattr("fastbatch.sources.datasets.read_or_packed", None)
    check(fastbatch.pack, dataset.shuffle())


def test_packing_leaves_the_datasets_cache_alone():
    for graphs in (random_graphs(3), [WithDefaults(torch.ones(1, 1))] * 2):
        dataset = InMemory(graphs)
        fastbatch.pack(dataset)
        assert dataset._data_list is None


def test_an_in_memory_type_may_hold_only_a_count_or_nothing():
    graphs = [HeteroData(a={"x": torch.ones(n, 1)}, b={"num_nodes": n + 1}) for n in (2, 3, 4)]
    for graph in graphs:
        graph["a", "b"].edge_index = torch.tensor([[0], [2]])
        assert not graph["b", "b"]  # which adds that type
    assert_same(fastbatch.pack(InMemory(graphs)[1:]).collate([1, 0]), pyg_batch(graphs, [2, 1]))
    graphs[0]["c"].num_nodes = 1
    with pytest.raises(ValueError, match="has 'c' for only 1 of its 3 graphs"):
        fastbatch.pack(InMemory(graphs))
    assert fastbatch.pack(graphs).collate([1, 0])["c"].ptr.tolist() == [0, 0, 1]
