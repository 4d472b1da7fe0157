"""`pad=True`, `unpad`, and refilling with `out=`."""

import copy
import pickle

import pytest
import schemas
import torch
from oracle import assert_owned, assert_same, is_interpreted, pyg_batch, tensors_of, torch_batch
from torch_geometric.data import Data, HeteroData

import fastbatch
from examples.data import random_graphs, random_hetero_graphs
from examples.models import GIN
from fastbatch import Loader, unpad


def shapes(batch):
    return [tensor.shape for tensor in tensors_of(batch)]


def first(data, size, **options):
    return next(iter(Loader(data, size, pad=True, **options)))


@pytest.mark.parametrize("family", ["dense", "graphs", "hetero"])
def test_random_schemas_unpad_to_the_stock_batch(target, family):
    for seed in range(2 if is_interpreted(target) else 4 if target["backend"] == "triton" else 80):
        data, other = getattr(schemas, family)(seed)
        samples, options = (other, {}) if family == "dense" else (data, other)
        stock, size = torch_batch if family == "dense" else pyg_batch, len(samples) // 2 + 1
        store = fastbatch.pack(data, **options, **target)
        batches = list(Loader(store, size, pad=True))
        for batch, rows in zip(batches, torch.arange(len(samples)).split(size), strict=True):
            assert shapes(batch) == shapes(batches[0])
            assert_owned(batch, store.device)
            assert_same(unpad(batch), stock(samples, rows, **options))
        # Every backend writes the same padding, and a refill leaves nothing of what was there.
        last = torch.tensor([-1], device=store.device)
        expected = next(
            iter(Loader(fastbatch.pack(store, device="cpu", backend="torch"), size, pad=True))
        )
        fastbatch.pack(store, device="cpu", backend="torch").collate(last, out=expected)
        assert store.collate(last, out=batches[0]) is batches[0]
        assert_same(tensors_of(batches[0]), tensors_of(expected))
        assert_same(unpad(batches[0]), stock(samples, [-1], **options))
        store.check()


def test_padding_is_one_dummy_graph_in_the_last_slot(target):
    graphs = [
        Data(
            x=torch.full((n, 1), 1.0 + n),
            edge_index=torch.tensor([[0], [n - 1]]),
            y=torch.tensor([n]),
            name=str(n),
        )
        for n in (2, 3)
    ]
    batch = first(graphs, 3, max_nodes=7, max_edges=4, follow_batch=["x"], **target)
    assert {
        key: value.flatten().tolist() if torch.is_tensor(value) else value for key, value in batch
    } == {
        "x": [3, 3, 4, 4, 4, 0, 0],
        "x_batch": [0, 0, 1, 1, 1, 3, 3],
        "x_ptr": [0, 2, 5, 5, 7],
        "edge_index": [0, 2, 5, 6, 1, 4, 5, 6],
        "y": [2, 3, 0, 0],
        "name": ["2", "3", "", ""],
        "batch": [0, 0, 1, 1, 1, 3, 3],
        "ptr": [0, 2, 5, 5, 7],
        "node_mask": [1, 1, 1, 1, 1, 0, 0],
        "edge_mask": [1, 1, 0, 0],
        "graph_mask": [1, 1, 0, 0],
    }
    assert (batch.num_graphs, batch.num_nodes, batch.node_mask.dtype) == (4, 7, torch.bool)
    assert [graph.edge_index.tolist() for graph in batch.to_data_list()][1:] == [
        [[0], [2]],
        [[], []],
        [[0, 1], [0, 1]],
    ]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize(("nodes", "edges"), [(8, 3_000), (700, 3_000), (3_000, 700)])
def test_dummy_edges_are_loops_spread_evenly_over_the_dummy_nodes(target, dtype, nodes, edges):
    path = torch.stack([torch.arange(6), torch.arange(6) + 1]).to(dtype)
    graphs = [
        Data(x=torch.ones(7, 1), edge_index=path),
        Data(x=torch.ones(2, 1), edge_index=path[:, :1]),
    ]
    batch = first(graphs, 1, max_nodes=nodes, max_edges=edges, **target)
    sources, targets = batch.edge_index[:, ~batch.edge_mask].cpu()
    degrees = targets.bincount(minlength=nodes)
    assert torch.equal(sources, targets) and degrees[:7].sum() == 0 and len(degrees) == nodes
    assert degrees[7:].max() - degrees[7:].min() <= 1
    assert batch.edge_index.diff().min() >= 0  # sorted edges stay sorted


def test_types_with_equal_counts_each_spread_over_their_own_dummy_nodes(target):
    graph = HeteroData(a={"x": torch.ones(3, 1)}, b={"x": torch.ones(3, 1)})
    graph["a", "a"].edge_index = graph["a", "b"].edge_index = torch.tensor([[0], [2]])
    edges = dict.fromkeys(graph.edge_types, 99)
    batch = first([graph], 2, max_nodes={"a": 50, "b": 5}, max_edges=edges, **target)
    for (start, _, end), own in batch.edge_items():
        for kind, nodes in zip((start, end), own.edge_index[:, 1:], strict=True):
            assert nodes.unique().tolist() == list(range(3, batch[kind].num_nodes))


def test_padding_points_to_no_node_that_a_narrow_index_cannot_name(target):
    graph = Data(x=torch.ones(3, 1), edge_index=torch.tensor([[0], [2]], dtype=torch.int8))
    batch = first([graph], 1, max_nodes=500, max_edges=251, **target)
    assert batch.edge_index[0, 1:].unique().tolist() == list(range(3, 128))


@pytest.mark.parametrize("nodes", [1, 3])
def test_counts_that_are_equal_by_chance_get_their_own_budgets(target, nodes):
    ring = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    graphs = [
        Data(
            x=torch.ones(nodes, 2),
            edge_index=ring,
            edge_attr=torch.ones(nodes),
            y=torch.ones(1),
            three=torch.ones(2),
        )
    ] * 2
    batch = first(graphs, 2, max_nodes=9, max_edges=6, **target)
    assert [
        len(batch[key]) for key in ("x", "node_mask", "edge_attr", "edge_mask", "y", "three")
    ] == [9, 9, 6, 6, 3, 6]
    assert_same(unpad(batch), pyg_batch(graphs, [0, 1]))


def test_types_have_their_own_budgets_and_dummy_nodes(target):
    graphs = random_hetero_graphs(3)
    batch = first(
        graphs, 2, max_nodes={"a": 40, "b": 41}, max_edges={("a", "to", "b"): 50}, **target
    )
    assert (len(batch["a"].x), len(batch["b"].node_mask), len(batch["a", "b"].edge_mask)) == (
        40,
        41,
        50,
    )
    assert batch.graph_mask.tolist() == [True, True, False]
    for (start, _, end), edges in batch.edge_items():
        for kind, row in zip((start, end), edges.edge_index, strict=True):
            assert torch.equal(batch[kind].node_mask[row], edges.edge_mask)
    assert_same(unpad(batch), pyg_batch(graphs, [0, 1]))


def test_several_graphs_and_columns_share_their_slots(target):
    samples = [
        (a, {"other": b, "k": i}, str(i))
        for i, (a, b) in enumerate(zip(random_graphs(3, 3), random_graphs(3, 5), strict=True))
    ]
    loader = Loader(samples, 2, pad=True, **target)
    batch = next(iter(loader))
    (left, right, names), mask = batch
    assert (left.num_graphs, right["k"].tolist(), names, mask.tolist()) == (
        3,
        [0, 1, 0],
        ("0", "1", "0"),
        [True, True, False],
    )
    batch = copy.deepcopy(batch)
    assert_same(unpad(loader.store.collate([2], out=batch)), pyg_batch(samples, [2]))


def test_a_gin_has_the_same_masked_loss_and_gradients(real):
    dataset, results = real("NCI1"), []
    padded = first(dataset, 40, max_nodes=1_000, max_edges=2_200)
    model = GIN(dataset.num_features, 2).double().eval()
    stock = pyg_batch(dataset, range(int(padded.graph_mask.sum())))
    for batch, mask in ((padded, padded.graph_mask), (stock, slice(None))):
        batch.x = batch.x.double()
        loss = torch.nn.functional.cross_entropy(model(batch)[mask], batch.y[mask])
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_copies_keep_their_samples_when_the_original_is_refilled(pack):
    graphs = random_graphs(4, nodes=3)
    store = pack(graphs)
    batch = first(store, 2)
    copies = batch.clone(), copy.deepcopy(batch), batch.clone().to("cpu")
    # Another store of the same schema may fill it too.
    pack(graphs[::-1]).collate([0], out=batch)
    assert_same(unpad(batch), pyg_batch(graphs, [3]))
    for each in copies:
        assert_same(unpad(each), pyg_batch(graphs, [0, 1]))
    pickled = pickle.loads(pickle.dumps(batch))
    assert torch.equal(pickled.x, batch.x)
    with pytest.raises(TypeError, match="not been pickled"):
        unpad(pickled)


def test_unpad_cuts_added_fields_and_refuses_resized_ones():
    graphs = random_graphs(2, nodes=3)
    batch = first(graphs, 3, max_nodes=20)
    batch.hidden, batch.out, batch.note = batch.x * 2, torch.arange(4), "kept"
    real = unpad(batch)
    assert (real.hidden.tolist(), real.out.tolist(), real.note) == (
        (real.x * 2).tolist(),
        [0, 1],
        "kept",
    )
    batch.edge_index = batch.edge_index[:, 1:]
    with pytest.raises(ValueError, match="Unpad before"):
        unpad(batch)


def test_a_dense_batch_is_refilled_in_place(pack):
    columns = {
        "x": torch.randn(9, 3),
        "pair": (torch.arange(9), torch.ones(9, 2, dtype=torch.uint8)),
    }
    store = fastbatch.use(pack(columns))
    for indices in ([8, -2], torch.tensor([[1, 2], [3, 4]], device=store.device)):
        out = store.collate(torch.zeros_like(torch.as_tensor(indices)))
        addresses = [tensor.data_ptr() for tensor in tensors_of(out)]
        assert fastbatch.collate(indices, out=out) is out
        assert_same(out, store.collate(indices))
        assert [tensor.data_ptr() for tensor in tensors_of(out)] == addresses


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_refill_allocates_no_tensor(backend):
    device = "cpu" if backend == "cpu" else "auto"
    for data in (random_graphs(5, nodes=3), torch.ones(5, 2)):
        store = fastbatch.pack(data, backend=backend, device=device)
        out, indices = first(store, 2), torch.tensor([4, 1], device=store.device)
        store.collate(indices, out=out)
        activities = torch.profiler.supported_activities()
        for given, allocates in (({"out": out}, False), ({}, True)):
            with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
                store.collate(indices, **given)
            sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
            assert any(size > 0 for size in sizes) == allocates


def test_a_refill_before_backward_is_noticed():
    store = fastbatch.pack(torch.ones(4))
    out = store.collate([0])
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    store.collate([1], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda b: b.update({"x": b.x[:-1]}), ValueError, r"x of out is torch.float32\[19, 16\]"),
        (lambda b: b.update({"x": b.x.double()}), ValueError, "must be torch.float32"),
        (lambda b: b.update({"y": b.y.to("meta")}), ValueError, "on meta"),
        (lambda b: b.update({"ptr": b.ptr[:2]}), ValueError, "ptr of out"),
        (lambda b: b.update({"x": b.x.T.contiguous().T}), ValueError, "contiguous"),
        (lambda b: b.x.requires_grad_(), ValueError, "require grad"),
        (lambda b: b.update({"y": b.batch[:3]}), ValueError, "overlaps"),
        (lambda b: b.update({"y": [1, 2, 3]}), TypeError, "y of out must be a tensor"),
        (lambda b: b.__delitem__("y"), TypeError, "with the key 'y'"),
        (lambda b: b.__delitem__("edge_mask"), TypeError, "lacks a mask"),
    ],
)
def test_a_wrong_out_is_left_unchanged(pack, edit, error, message):
    store = pack(random_graphs(4, nodes=3))
    out = first(store, 2, max_nodes=20)
    edit(out)
    before = [t.detach().clone() for t in tensors_of(out) if not t.is_meta]
    with pytest.raises(error, match=message):
        store.collate([3], out=out)
    assert_same([t.detach() for t in tensors_of(out) if not t.is_meta], before)


def test_other_wrong_outs(pack):
    graphs, dense = pack(random_graphs(4, nodes=3)), pack(torch.randn(8, 4))
    with pytest.raises(TypeError, match="pad=True"):
        graphs.collate([0], out=graphs.collate([0]))
    with pytest.raises(ValueError, match="up to 2 indices"):
        graphs.collate([0, 1, 2], out=first(graphs, 2))
    with pytest.raises(ValueError, match=r"must be torch.float32\[3, 4\]"):
        dense.collate([0, 1, 2], out=dense.collate([0, 1]))
    with pytest.raises(ValueError, match="the store's data"):
        dense.collate([0, 1], out=dense._engine.table.columns[0].data[4:6])


@pytest.mark.parametrize(
    ("indices", "message"), [([1, 1], "12 rows"), ([0, 2], "2 is out of range")]
)
def test_indices_that_do_not_fit_write_nothing_outside(pack, indices, message):
    graphs = [Data(x=torch.ones(n, 4), edge_index=torch.zeros(2, 1).long()) for n in (2, 6)]
    store = pack(graphs)
    out = first(store, 2, max_nodes=9)
    around = torch.full((30, 4), 7.0, device=store.device)
    out.x = around[10:19]
    with pytest.raises((ValueError, IndexError), match=message):
        store.collate(indices, out=out)
    assert around.eq(7).all()
    with pytest.raises((ValueError, IndexError), match=message):
        store.collate(torch.tensor(indices, device=store.device), out=out)
        store.check()
    assert around[:10].eq(7).all() and around[19:].eq(7).all()
    if store.backend == "triton":
        assert not out.graph_mask.any() and not out.node_mask.any() and not out.x.any()
    assert_same(unpad(store.collate([1, 0], out=out)), pyg_batch(graphs, [1, 0]))


def test_what_cannot_be_padded_says_why():
    edges = torch.tensor([[0], [1]], dtype=torch.uint8)
    first([Data(num_nodes=2, edge_index=edges)], 200, max_nodes=256)
    with pytest.raises(ValueError, match=r"could be shifted to 256.*int64"):
        first([Data(num_nodes=2, edge_index=edges)], 200, max_nodes=257)
    with pytest.raises(ValueError, match="adds node_mask"):
        first([Data(num_nodes=1, node_mask=torch.ones(1))], 2)
    with pytest.raises(TypeError, match="sparse"):
        first([Data(num_nodes=2, adj=torch.eye(2).to_sparse())], 2)
    with pytest.raises(TypeError, match="pad=True"):
        unpad([torch.ones(2)])


def test_messages_name_the_argument_and_the_function_that_the_user_wrote():
    with pytest.raises(ValueError, match="batch_size=4,611,686"):
        first(torch.arange(10.0), 2**62)
    batch = first([Data(x=torch.ones(2, 1), name="a")], 2)
    del batch.name
    with pytest.raises(TypeError, match=r"for unpad.*'name'"):
        unpad(batch)


def test_a_pair_of_graphs_is_refilled(pack):
    graphs = random_graphs(4, nodes=3)
    store = pack(pairs := list(zip(graphs, graphs[::-1], strict=True)))
    assert_same(unpad(store.collate([3], out=first(store, 2))), pyg_batch(pairs, [3]))
