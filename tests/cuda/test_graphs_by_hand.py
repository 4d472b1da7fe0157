"""CUDA graphs, captured by hand and by `torch.compile`."""

import threading

import pytest
import torch
from gpus import graphs, in_order
from oracle import assert_same, pyg_batch, torch_batch

import fastbatch
from examples.data import random_rows

pytestmark = pytest.mark.cuda


def test_a_replay_collates_whatever_the_indices_have_become():
    rows = random_rows(24)
    dense = fastbatch.pack(rows, device="cuda")
    loader = fastbatch.Loader(graphs(), 8, pad=True, device="cuda")
    batch, indices = next(iter(loader)), torch.arange(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fresh, fixed = dense.collate(indices), dense.collate([1, 2])
        loader.store.collate(indices, out=batch)
    indices.add_(8)
    for _ in range(3):  # would take the pinned memory of [1, 2], if that were free
        torch.full((64,), 9, pin_memory=True)
        dense.collate([5, 6])
    graph.replay()
    assert_same([fresh, fixed], [torch_batch(rows, range(8, 16)), torch_batch(rows, [1, 2])])
    assert_same(fastbatch.unpad(batch), pyg_batch(graphs(), range(8, 16)))


def test_a_batch_that_a_replay_could_overflow_is_refused_at_the_capture():
    store, indices = fastbatch.pack(graphs(), device="cuda"), torch.arange(8, device="cuda")
    most = sum(sorted(graph.num_nodes for graph in graphs())[-8:])  # no room for the dummy node
    tight = next(iter(fastbatch.Loader(store, 8, pad=True, max_nodes=most)))
    with (
        pytest.raises(ValueError, match=r"Loader\(store, 8, pad=True\)"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        store.collate(indices, out=tight)


@pytest.mark.parametrize("options", [{}, {"max_nodes": 1_000}])
def test_a_whole_pass_can_be_captured(options):
    loader = fastbatch.Loader(graphs(), 8, device="cuda", **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batches = list(loader)
    graph.replay()
    assert_same(batches, in_order(graphs(), 8))


def test_indices_that_a_graph_has_made_serve_outside_it():
    store = fastbatch.pack(graphs(), device="cuda")
    sampler = fastbatch.Sampler(store, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chosen = list(sampler)
    graph.replay()
    assert_same(list(map(store.collate, chosen)), in_order(graphs(), 8))


PASSES = {
    "rows": lambda: fastbatch.Loader(torch.arange(300), 2, device="cuda"),
    "graphs": lambda: fastbatch.Loader(graphs(300), 2, device="cuda"),
    "padded": lambda: fastbatch.Loader(graphs(300), 2, pad=True, device="cuda"),
    "indices": lambda: fastbatch.Sampler(300, 2, device="cuda"),
    "shards": lambda: fastbatch.ShardLoader([256, 44], 2, load=torch.arange, device="cuda"),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("taken", [1, 128], ids=["within a chunk", "between chunks"])
def test_a_pass_that_began_outside_a_capture_cannot_go_on_inside(kind, taken):
    stream, batches = torch.cuda.Stream(), iter(PASSES[kind]())
    with torch.cuda.stream(stream):
        for _ in range(taken):
            next(batches)
    capture = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream)
    with pytest.raises(RuntimeError, match=r"same batch.*out="), capture:
        next(batches)


def test_nor_one_that_began_inside_go_on_outside():
    batches = iter(PASSES["graphs"]())
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        next(batches)
    with pytest.raises(RuntimeError, match="same batch"):
        next(batches)


def test_setting_up_inside_a_capture_asks_for_a_warm_up():
    first, second = (fastbatch.pack(graphs(), device="cuda") for _ in range(2))
    batch, indices = (
        next(iter(fastbatch.Loader(first, 8, pad=True))),
        torch.arange(2, device="cuda"),
    )
    with pytest.raises(RuntimeError, match="warm-up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        second.collate(indices, out=batch)
    second.collate(indices, out=batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        second.collate(indices.add_(1), out=batch)
    graph.replay()
    assert_same(fastbatch.unpad(batch), pyg_batch(graphs(), [1, 2]))


def test_replays_that_shuffle_and_refill_give_the_loaders_batches():
    loader = fastbatch.Loader(graphs(), 8, shuffle=True, seed=0, pad=True, device="cuda")
    expected, number = [*loader, *loader], torch.zeros((), dtype=torch.int64, device="cuda")

    def refill():
        place = {"epoch": number // 3, "start": number % 3 * 8, "count": 8}
        loader.store.collate(fastbatch.permutation(24, seed=0, device="cuda", **place), out=batch)
        number.add_(1)

    batch = expected[0].clone()
    refill()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        refill()
    for each in expected[1:]:
        graph.replay()
        assert_same(fastbatch.unpad(batch), fastbatch.unpad(each))


def join_loads():
    for thread in threading.enumerate():
        if thread.name == "fastbatch-prefetch":
            thread.join()


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_capture_and_the_next_shards_upload_leave_each_other_alone(mode, where):
    capturing = threading.Event()

    def load(key):
        assert not key or capturing.wait(60)
        return torch.full((8, 2**17), float(key), device=where)

    torch.cuda.empty_cache()
    batches = iter(fastbatch.ShardLoader([0, 1], 4, load=load, device="cuda"))
    first, graph = next(batches), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        capturing.set()
        join_loads()
        total = first.sum()
    first.fill_(2)
    graph.replay()
    assert total == 2 * first.numel()
    assert [batch.unique().tolist() for batch in batches] == [[0], [1], [1]]


def test_shards_never_load_on_a_stream_that_the_caller_is_given():
    seen = []

    def load(key):
        seen.append(torch.cuda.current_stream())
        return torch.ones(1)

    list(fastbatch.ShardLoader([0], 1, load=load, device="cuda"))
    assert seen[0] not in [torch.cuda.Stream() for _ in range(64)]


def test_a_pass_over_shards_may_end_during_a_capture():
    stream, graph, sides = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def load(key):
        sides.append(torch.cuda.current_stream())
        return torch.ones(4)

    with torch.cuda.stream(stream):
        batches = iter(fastbatch.ShardLoader([1, 2], 1, load=load, device="cuda"))
        first = next(batches)
    with torch.cuda.graph(graph, stream=stream):
        batches.close()  # as the garbage collector may
        with torch.cuda.stream(sides[0]):
            assert not torch.cuda.is_current_stream_capturing()
        total = first + 1
    graph.replay()
    assert total.tolist() == [2]


@pytest.mark.parametrize("inside", [False, True])
def test_reduce_overhead_reads_a_refilled_batch_where_it_is(cudasim, inside):
    """By the advice in docs/static-shapes.md."""
    loader = fastbatch.Loader(graphs(), 8, pad=True, device="cuda")
    store, batch = loader.store, next(iter(loader))
    indices, total = torch.arange(8, device="cuda"), torch.zeros((), dtype=torch.int64).cuda()

    def step(batch):  # it returns nothing, since cudasim takes a replay's outputs for freed
        if inside:
            store.collate(indices, out=batch)
        total.copy_(batch.y.sum() + 100 * batch.node_mask.sum())

    torch.compiler.reset()
    step = torch.compile(step, mode="reduce-overhead")
    batch.apply_(torch._dynamo.mark_static_address)
    for tensor in (indices, total):
        torch._dynamo.mark_static_address(tensor)
    for start in range(5):
        indices.copy_(torch.arange(start, start + 8))
        if not inside:
            store.collate(indices, out=batch)
        with cudasim.record() as record:
            step(batch)
        stock = pyg_batch(graphs(), range(start, start + 8))
        assert total == stock.y.sum() + 100 * stock.num_nodes
    assert (record.graph_launches, record.operators, record.launches) == (1, [], [])


def test_a_compiled_function_may_take_batches_from_a_pass():
    batches = iter(fastbatch.Loader(graphs(), 8, device="cuda"))
    torch.compiler.reset()
    step = torch.compile(lambda: next(batches).x + 1, backend="eager")
    assert_same([step() for _ in range(3)], [batch.x + 1 for batch in in_order(graphs(), 8)])


@pytest.mark.parametrize("call", ["collate", "graphs", "refill", "permutation"])
def test_the_torch_backend_says_that_it_cannot_be_captured(call):
    options = {"device": "cuda", "backend": "torch"}
    store, start = fastbatch.pack(torch.arange(9), **options), torch.tensor(1, device="cuda")
    loader = fastbatch.Loader(graphs(), 1, pad=True, **options)
    padded, batch = loader.store, next(iter(loader))
    calls = {
        "collate": lambda: store.collate(start[None]),
        "graphs": lambda: padded.collate(start[None]),
        "refill": lambda: padded.collate(start[None], out=batch),
        "permutation": lambda: fastbatch.permutation(9, seed=0, start=start, count=2, **options),
    }
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match='takes the "triton" backend'), torch.cuda.graph(graph):
        calls[call]()
