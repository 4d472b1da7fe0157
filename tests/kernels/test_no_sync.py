"""Nothing in a training loop waits for the GPU, on whatever stream."""

import contextlib

import pytest
import torch
from layouts import LAYOUTS
from oracle import DEVICE, assert_same, pyg_batch, torch_batch

import fastbatch
from examples.data import random_graphs, random_rows

pytestmark = [pytest.mark.sync, pytest.mark.triton]
TRITON = {"backend": "triton", "device": DEVICE}


@contextlib.contextmanager
def no_sync():
    """Make reading a device tensor back an error. With no GPU, the code merely runs."""
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def named_graphs():
    graphs = random_graphs(20, nodes=3)
    for i, graph in enumerate(graphs):
        graph.name, graph.edge_index = str(i), graph.edge_index.int()
    return graphs


@pytest.mark.parametrize(
    ("make", "stock"), [(lambda: random_rows(20), torch_batch), (named_graphs, pyg_batch)]
)
def test_sampled_and_host_indices_wait_for_nothing(make, stock):
    dataset = make()
    store = fastbatch.use(dataset, **TRITON)
    loader = fastbatch.Loader(store, 8, shuffle=True, seed=1)
    samplers = [fastbatch.Sampler(s, 8, shuffle=True, seed=1, device=DEVICE) for s in (store, 20)]
    slices = fastbatch.permutation(20, seed=1).split(8)
    with no_sync():
        epochs = [list(loader), [fastbatch.collate(indices.tolist()) for indices in slices]]
        epochs += [[fastbatch.collate(indices) for indices in sampler] for sampler in samplers]
    for batches in epochs:
        assert_same(batches, [stock(dataset, indices) for indices in slices])


def test_dense_data_take_any_device_indices_without_waiting():
    dataset, indices = random_rows(20), torch.randint(20, (9,), device=DEVICE)
    store = fastbatch.pack(dataset, **TRITON)
    with no_sync():
        batch = store.collate(indices)
    assert_same(batch, torch_batch(dataset, indices))


def test_sampled_indices_are_neither_read_back_nor_planned_again(monkeypatch):
    loader = fastbatch.Loader(named_graphs(), 8, shuffle=True, **TRITON)
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    monkeypatch.setattr("fastbatch.kernels.cuda.staging", None)
    assert sum(batch.num_graphs for batch in loader) == 20


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_check_itself_sees_a_wait():
    store, indices = fastbatch.pack(named_graphs(), **TRITON), torch.arange(3, device=DEVICE)
    with no_sync(), pytest.raises(RuntimeError, match="synchroniz"):
        store.collate(indices)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_batches_are_right_on_a_side_stream():
    graphs = named_graphs()
    batches = iter(fastbatch.Loader(graphs, 8, **TRITON))
    torch.cuda._sleep(10**8)  # so that the indices are not there yet
    next(batches)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(next(batches), pyg_batch(graphs, range(8, 16)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_store_works_on_a_gpu_that_is_not_current():
    graphs = named_graphs()
    loader = fastbatch.Loader(graphs, 8, device="cuda:1")
    assert loader.store.backend == "triton"
    assert_same(next(iter(loader)), pyg_batch(graphs, range(8)))


def test_padded_batches_and_refills_wait_for_nothing():
    graphs = random_graphs(20, nodes=3)
    loader = fastbatch.Loader(graphs, 8, max_nodes=20, pad=True, **TRITON)
    start = torch.tensor(3, device=DEVICE)
    with no_sync():
        first, second, *_ = loader
        indices = fastbatch.permutation(2**40, seed=1, start=start, count=2, **TRITON) % 20
        loader.store.collate(indices, out=first)
        loader.store.collate([4], out=second)
    assert_same(fastbatch.unpad(first), pyg_batch(graphs, indices))
    assert_same(fastbatch.unpad(second), pyg_batch(graphs, [4]))


def test_text_sparse_rows_and_pairs_wait_for_nothing():
    import scipy.sparse

    def loaders(**target):
        text = [{"ids": [1] * n} for n in range(20)]
        grouping = {"pad_values": {"ids": -1}, "max_tokens": 50, "group_by_length": True}
        store = fastbatch.pack(named_graphs(), **target)
        datasets = scipy.sparse.csr_array(torch.eye(20).numpy()), (store[1:], store[:-1], range(19))
        made = [fastbatch.Loader(data, 8, True, seed=1, **target) for data in datasets]
        return [*made, fastbatch.Loader(text, 8, True, seed=1, **grouping, **target)]

    ours = loaders(**TRITON)
    with no_sync():
        epochs = list(map(list, ours))
    assert_same(epochs, list(map(list, loaders(device="cpu"))))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_of_graphs_waits(layout):
    def epoch(**target):
        loader = fastbatch.Loader(batch_size=8, shuffle=True, seed=1, **LAYOUTS[layout](), **target)
        with no_sync():
            return [*loader, loader.store.collate([3, 1])]

    batches = epoch(**TRITON), epoch(device="cpu")
    assert_same(*([b if isinstance(b, dict) else b.to_dict() for b in each] for each in batches))
