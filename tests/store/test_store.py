import copy
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemas
import torch
from oracle import DEVICE, assert_same, pyg_batch

import fastbatch
from examples.data import random_graphs


def test_a_store_describes_itself():
    x = torch.zeros(10, 4)
    store = fastbatch.pack({"x": x, "again": x, "part": x[:, 1:3], "name": list("abcdefghij")})
    assert (len(store), store.device, store.backend) == (10, torch.device("cpu"), "cpu")
    assert store.nbytes == x.nbytes
    assert repr(store).splitlines()[:2] == [
        "Store(10 samples, 160 bytes, cpu, 'cpu')",
        "  data['x']: float32[10, 4], 160 bytes",
    ]
    assert "data['name']: Python objects" in repr(store)
    assert fastbatch.pack((x, x), copy=True, compact=False).nbytes == x.nbytes
    assert fastbatch.pack(x[::2]).nbytes == x.nbytes // 2


def test_subsets_share_memory_and_nest(pack):
    graphs = random_graphs(8, nodes=3)
    for graph in graphs:
        graph.name = str(id(graph))
    store, chosen = pack(graphs), torch.tensor([7, 1, -2, 1])
    subset = store.subset(chosen).subset([2, 0, 3])
    chosen.zero_()
    assert len(subset) == 3
    assert subset._engine.table.columns[0].data is store._engine.table.columns[0].data
    assert_same(subset.collate([0, -1, 1]), pyg_batch(graphs, [6, 1, 7]))
    assert_same(next(iter(fastbatch.Loader(subset, 3))), pyg_batch(graphs, [6, 7, 1]))
    with pytest.raises(IndexError, match="for 3 samples"):
        subset.collate([3])
    with pytest.raises(IndexError, match="for 8 samples"):
        store.subset([8])
    assert list(fastbatch.Loader(store.subset([]))) == []


def _saved(store):
    file = io.BytesIO()
    torch.save(store, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s)), _saved])
def test_a_store_survives_copying(pack, again):
    graphs, options = schemas.graphs(5)
    store = pack(graphs, **options).subset([-1, 0])
    clone = again(store)
    assert (clone.backend, clone.device, clone.nbytes) == (
        store.backend,
        store.device,
        store.nbytes,
    )
    for column in store._engine.table.columns:
        column.data.zero_()
    assert_same(clone.collate([0, 1]), pyg_batch(graphs, [-1, 0], **options))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn, torch.bool, torch.cdouble])
def test_every_dtype_survives_pickling(dtype):
    rows = schemas.noise((4, 3), dtype)
    assert_same(pickle.loads(pickle.dumps(fastbatch.pack(rows))).collate(range(4)), rows)


@pytest.mark.device
def test_a_store_moves_between_devices():
    graphs = random_graphs(4)
    store = fastbatch.pack(graphs).subset([3, 0])
    assert store.to("cpu") is store
    moved = store.to("auto")
    assert (moved.device.type, moved.backend) == (DEVICE, "triton" if DEVICE == "cuda" else "cpu")
    for each in (moved, moved.to("cpu")):
        assert_same(each.collate([0, 1]), pyg_batch(graphs, [3, 0]))
    other = store.to("meta")
    assert (other.backend, other.collate([0]).x.shape) == ("torch", graphs[3].x.shape)


def test_packing_a_store_changes_only_what_is_asked():
    store = fastbatch.pack(torch.arange(4))
    assert fastbatch.pack(store) is store
    assert fastbatch.pack(store, backend="torch").backend == "torch"
    with pytest.raises(ValueError, match="not with its store"):
        fastbatch.pack(store, exclude_keys=["x"])


def test_the_recipe_is_plain_data():
    for seed in range(20):
        graphs, options = schemas.graphs(seed)
        tree = fastbatch.pack(graphs, **options).__getstate__()["recipe"]["tree"]
        assert json.loads(json.dumps(tree)) == tree


@pytest.mark.device
def test_threads_share_a_store():
    graphs = random_graphs(50, nodes=400)
    store = fastbatch.pack(graphs, device="auto")
    batches = [torch.randint(50, (60,)).tolist() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for indices, batch in zip(batches, pool.map(store.collate, batches), strict=True):
            assert_same(batch, pyg_batch(graphs, indices))


def test_the_default_device_moves_nothing(target):
    graphs = random_graphs(5, nodes=3)
    for graph in graphs:
        graph.weight, graph.edge_index = 0.5, graph.edge_index.to(torch.int8)
    expected = pyg_batch(graphs, fastbatch.permutation(5, seed=1))
    with torch.device("meta"):
        fastbatch.Sampler(5, 1)
        batch = next(iter(fastbatch.Loader(graphs, 5, shuffle=True, seed=1, **target)))
        batch.to_data_list()
    assert_same(batch, expected)


def test_what_is_made_in_inference_mode_can_train(target):
    with torch.inference_mode():
        store = fastbatch.pack(torch.ones(8, 2), copy=True, **target)
        batches = iter(fastbatch.Sampler(store, 2))
        store.collate(next(batches))
    indices, weight = next(batches), torch.ones(8, 2, requires_grad=True)
    (store.collate(indices).cpu() * weight[indices.cpu()]).sum().backward()
    assert weight.grad.sum() == 4


def test_collate_works_inside_a_compiled_function():
    x = torch.randn(20, 3)
    store = fastbatch.use(x)
    step = torch.compile(lambda i: fastbatch.collate(i + 1) * 2, backend="eager")
    for indices in fastbatch.Sampler(len(store) - 1, 7):
        assert torch.equal(step(indices), x[indices + 1] * 2)


def test_only_use_sets_the_default_store():
    with pytest.raises(RuntimeError, match=r"no default store. Call fastbatch\.use"):
        fastbatch.collate([0])
    store = fastbatch.use(torch.arange(3))
    assert fastbatch.use(store) is store
    other = fastbatch.Loader(torch.zeros(3)).store
    with pytest.raises(ValueError, match="empty"):
        fastbatch.use([])
    assert fastbatch.collate([2]).tolist() == [2]
    assert fastbatch.collate([2], other).tolist() == [0]
    assert fastbatch.use(None) is None
    with pytest.raises(RuntimeError, match="no default store"):
        fastbatch.collate([0])


def test_indices_sampled_for_another_store_do_not_reach_the_default(pack):
    train = fastbatch.use(pack(torch.arange(6)))
    test = train.subset([5, 4])
    indices = next(iter(fastbatch.Sampler(test, 2)))
    with pytest.raises(ValueError, match="another store"):
        fastbatch.collate(indices)
    assert fastbatch.collate(indices, test).tolist() == [5, 4]
    for source in (train, 6):
        assert fastbatch.collate(next(iter(fastbatch.Sampler(source, 2)))).tolist() == [0, 1]
