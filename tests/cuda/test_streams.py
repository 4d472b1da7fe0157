"""Work on several streams is ordered. cudasim raises where it is not, and a GPU gives wrong values.

Each line of kernels/cuda.py that orders work has a test here, or in test_capture.py, that fails
without it.
"""

import threading

import pytest
import torch
from gpus import LAST_GPU, alternately, assert_in_order, delay, graphs, in_order, save_shards
from oracle import assert_same, pyg_batch, torch_batch

import fastbatch
from examples.data import random_rows
from fastbatch.kernels import cuda

pytestmark = pytest.mark.cuda
KINDS = pytest.mark.parametrize(
    ("make", "stock"), [(random_rows, torch_batch), (graphs, pyg_batch)]
)
BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])


def streams(count=2):
    return [torch.cuda.Stream() for _ in range(count)]


def overwrite_free_memory():
    """On the current stream, fill what torch's allocator would give out next."""
    return [torch.full((size,), -1, device="cuda") for size in (8, 64, 512) for _ in range(40)]


@pytest.fixture(autouse=True)
def _empty_cache():
    """So that what a test frees is what is allocated next."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@KINDS
@BACKENDS
def test_a_store_is_ready_on_any_stream_and_outlives_its_last_batch_there(make, stock, backend):
    data, side = make(24), torch.cuda.Stream()
    fastbatch.pack(data, device="cuda", backend=backend)  # compiles
    delay()
    store = fastbatch.pack(data, device="cuda", backend=backend)
    with torch.cuda.stream(side):
        delay()
        batch = store.collate([5, 2])
    del store
    overwrite_free_memory()
    side.synchronize()
    assert_same(batch, stock(data, [5, 2]))


@BACKENDS
@pytest.mark.parametrize("use", ["subset", "to", "save", "pickle", "pad"])
def test_so_it_is_for_whatever_else_reads_it(backend, use, tmp_path):
    uses = {
        "subset": lambda store: store.subset(range(9)),
        "to": lambda store: store.to("cpu"),
        "save": lambda store: store.save(tmp_path / "s") or fastbatch.load(tmp_path / "s"),
        "pickle": lambda store: torch.save(store, tmp_path / "s") or store,
        "pad": lambda store: fastbatch.Loader(store, 2, pad=True).store,
    }
    delay()
    store = fastbatch.pack(graphs(), device="cuda", backend=backend)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(uses[use](store).collate([5, 2]), pyg_batch(graphs(), [5, 2]))


@KINDS
@pytest.mark.parametrize("options", [{}, {"pad": True}, {"weights": torch.ones(24)}, None])
def test_a_loop_may_change_streams_at_every_batch(make, stock, options):
    store = fastbatch.pack(data := make(24), device="cuda")
    order = {"seed": 1, "shuffle": True, **(options or {})}
    wanted = list(fastbatch.Loader(data, 4, **order))
    if options is None:
        batches = map(store.collate, fastbatch.Sampler(store, 4, **order))
    else:
        batches = iter(fastbatch.Loader(store, 4, **order))
    assert_same(alternately(batches, streams()), wanted)


@KINDS
@pytest.mark.parametrize("options", [{}, {"pad": True}, None])
def test_indices_and_plans_outlive_their_last_batch_on_another_stream(make, stock, options):
    store, side = fastbatch.pack(data := make(8), device="cuda"), torch.cuda.Stream()
    if options is None:
        batches = map(store.collate, fastbatch.Sampler(store, 4))
    else:
        batches = iter(fastbatch.Loader(store, 4, **options))
    next(batches)
    with torch.cuda.stream(side):
        delay()
        (batch,) = batches
    del batches
    overwrite_free_memory()
    side.synchronize()
    assert_same(fastbatch.unpad(batch) if options else batch, stock(data, range(4, 8)))


def test_weights_outlive_their_last_draw_on_another_stream():
    options, side = {"weights": torch.arange(64), "seed": 1}, torch.cuda.Stream()
    sampler = fastbatch.Sampler(64, 64, device="cuda", **options)
    with torch.cuda.stream(side):
        delay()
        indices = torch.cat(list(sampler))
    del sampler
    overwrite_free_memory()
    side.synchronize()
    assert_same([indices], list(fastbatch.Sampler(64, 64, **options)))


def test_sampled_indices_may_be_collated_on_another_stream():
    store = fastbatch.pack(graphs(), device="cuda")
    delay()
    indices = next(iter(fastbatch.Sampler(store, 4)))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(store.collate(indices), pyg_batch(graphs(), range(4)))


def test_a_new_store_may_refill_a_batch_on_another_stream():
    batch = next(iter(fastbatch.Loader(graphs(), 4, pad=True, device="cuda")))
    indices = torch.tensor([5, 2], device="cuda")
    delay()
    loader = fastbatch.Loader(graphs(), 4, pad=True, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        loader.store.collate(indices, out=batch)
        assert_same(fastbatch.unpad(batch), pyg_batch(graphs(), [5, 2]))


def test_a_stream_is_ordered_after_a_store_only_once(monkeypatch):
    store, waits, wait = fastbatch.pack(graphs(), device="cuda"), [], torch.cuda.Stream.wait_event
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *a: waits.append(wait(*a)))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            store.collate([0])
    assert len(waits) == 1


def test_shared_data_outlive_a_store_that_was_packed_on_another_stream():
    x, side = torch.arange(64, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        store = fastbatch.pack(x)
        delay()
        batch = store.collate([5, 2])
    del x, store
    overwrite_free_memory()
    side.synchronize()
    assert batch.tolist() == [5, 2]


def test_check_waits_for_every_stream():
    store = fastbatch.pack(torch.ones(4), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        indices = torch.full((1,), 9, device="cuda")
        delay()
        store.collate(indices)
    with pytest.raises(IndexError, match="Index 9"):
        store.check()


def test_threads_collate_at_once_each_on_its_stream():
    store, done = fastbatch.pack(graphs(), device=LAST_GPU), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream(LAST_GPU)):
            assert_in_order(fastbatch.Loader(store, 8), graphs(), 8, device=LAST_GPU)
        assert_in_order(fastbatch.Loader(store, 8), graphs(), 8, device=LAST_GPU)
        done.append(True)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 3


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_upload_pins_only_a_few_pieces(transposed):
    data = torch.arange(64 * 3 * 2**13).view(-1, 3)
    data = data.T.contiguous().T if transposed else data
    out = torch.empty(data.shape, dtype=data.dtype, device="cuda")
    before = torch.cuda.host_memory_stats()["num_host_alloc"]
    delay()
    cuda.upload(out, data, piece_bytes=3 * 2**16)
    assert torch.cuda.host_memory_stats()["num_host_alloc"] - before <= 3
    assert torch.equal(out.cpu(), data)


def test_a_column_of_several_pieces_arrives_whole_though_it_is_then_changed():
    x = torch.arange(3 * 2**22 + 5)
    store = fastbatch.pack(x, device="cuda")
    x.neg_()
    assert torch.equal(store.to("cpu").collate(torch.arange(len(x))), -x)


def numbered(key):
    return torch.full((8, 16), float(key))


def shard_loader(count=6, size=4, **options):
    return fastbatch.ShardLoader(range(count), size, **{"load": numbered, **options}, device="cuda")


def numbered_batches(count=6, size=4):
    return list(torch.cat(list(map(numbered, range(count)))).split(size))


@BACKENDS
@pytest.mark.parametrize("prefetch", [0, 1, 2])
@pytest.mark.parametrize("size", [4, 3])
def test_no_shard_is_overwritten_while_any_stream_reads_it(backend, prefetch, size):
    loader = shard_loader(size=size, prefetch=prefetch, backend=backend)
    assert_same(alternately(loader, streams(3)), numbered_batches(size=size))


def test_nor_are_saved_shards_of_graphs(tmp_path):
    loader = fastbatch.ShardLoader(save_shards(tmp_path, graphs(48), 6), 4, device="cuda")
    assert_same(alternately(loader, streams()), in_order(graphs(48), 4))


def test_nor_one_whose_pass_is_left_on_another_stream():
    made = []
    for side in streams(3):
        batches = iter(shard_loader())
        with torch.cuda.stream(side):
            delay()
            made.append(next(batches))
        del batches
    assert_same(
        list(shard_loader(load=lambda key: -numbered(key))), [-b for b in numbered_batches()]
    )
    torch.cuda.synchronize()
    assert_same(made, numbered_batches()[:1] * 3)


def test_the_usual_prefetcher_works_over_shards(tmp_path):
    loader = fastbatch.ShardLoader(save_shards(tmp_path, graphs(48), 6), 4, device="cuda")
    side, batches, sums = torch.cuda.Stream(), iter(loader), []
    for _ in range(len(loader)):
        with torch.cuda.stream(side):
            batch = next(batches)
        torch.cuda.current_stream().wait_stream(side)
        sums.append(batch.record_stream(torch.cuda.current_stream()).edge_index.sum())
    assert_same(sums, [batch.edge_index.sum() for batch in in_order(graphs(48), 4)])


@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_a_validation_may_run_in_mid_epoch(prefetch):
    made = []
    for batch in shard_loader(prefetch=prefetch):
        made.append(batch)
        if len(made) == 5:
            assert_same(list(shard_loader(3, prefetch=prefetch)), numbered_batches(3))
    assert_same(made, numbered_batches())


def test_load_sees_what_the_caller_has_just_written():
    source = torch.zeros(8, 16, device="cuda")
    delay()
    source.add_(1)
    assert_same(list(shard_loader(2, load=lambda key: source * key)), numbered_batches(2))


@pytest.mark.parametrize("prefetch", [0, 1])
def test_a_shard_that_load_hands_over_outlives_its_batches(prefetch):
    shards, side, made = {key: numbered(key).cuda() for key in range(6)}, torch.cuda.Stream(), []
    torch.cuda.synchronize()
    batches = iter(shard_loader(load=shards.pop, prefetch=prefetch))
    for _ in range(12):
        with torch.cuda.stream(side):
            delay()
            made.append(next(batches))
        overwrite_free_memory()
    side.synchronize()
    assert_same(made, numbered_batches())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_stream_of_the_loop_comes_after_all_that_load_did(device):
    seen = torch.zeros(3, device="cuda")
    stores = [fastbatch.pack(numbered(key), device=device) for key in range(3)]
    torch.cuda.synchronize()

    def load(key):
        delay()
        seen[key].add_(1)
        return stores[key]

    loader = fastbatch.ShardLoader(range(3), 4, load=load, device=device)
    marks = alternately((seen[i // 2] + 0 for i, _ in enumerate(loader)), streams())
    assert torch.stack(marks).tolist() == [1] * 6


def test_a_store_that_load_has_kept_is_like_any_other_afterwards():
    kept, side = [], torch.cuda.Stream()

    def load(key):
        kept.append(fastbatch.pack(numbered(key), device="cuda"))
        return kept[-1]

    with torch.cuda.stream(side):
        list(fastbatch.ShardLoader([1], 4, load=load))
        delay()
        batch = kept.pop().collate([0])
    assert_same(list(shard_loader()), numbered_batches())
    side.synchronize()
    assert_same(batch, numbered(1)[:1])


def test_a_shard_that_load_has_packed_on_its_own_stream_outlives_its_last_batch():
    own = torch.cuda.Stream()

    def load(key):
        with torch.cuda.stream(own):
            return fastbatch.pack(numbered(key), device="cuda")

    batches = iter(fastbatch.ShardLoader([1], 4, load=load))
    next(batches), delay()
    second = next(batches)
    batches.close()
    with torch.cuda.stream(own):
        load(2), overwrite_free_memory()
    assert_same(second, numbered(1)[4:8])


def test_pinned_memory_is_bounded_over_all_shards():
    shard = torch.zeros(2, 2**22)  # one piece
    before = torch.cuda.host_memory_stats()["allocated_bytes.allocated"]
    for _ in shard_loader(8, 2, load=lambda key: shard):
        delay()
    assert torch.cuda.host_memory_stats()["allocated_bytes.allocated"] - before < 4 * shard.nbytes


def test_shards_load_beside_the_callers_stream_and_on_its_gpu():
    seen = []

    def load(key):
        seen.append(torch.cuda.current_stream())
        return numbered(key)

    list(fastbatch.ShardLoader(range(2), 4, load=load, device=LAST_GPU))
    assert {str(stream.device) for stream in seen} == {LAST_GPU}
    assert torch.cuda.default_stream(LAST_GPU) not in seen


def test_the_next_shard_takes_the_memory_of_the_last_but_one():
    shard = torch.zeros(3, 2**20)  # in a segment of its own
    torch.cuda.init()
    torch.cuda.empty_cache()  # or what earlier tests have left would serve
    before = torch.cuda.memory_stats()["segment.large_pool.allocated"]
    for _ in shard_loader(size=3, load=lambda key: (shard[:, None].expand(3, 1, -1), shard[:, 0])):
        delay()
    # Two for shards, and two for batches.
    assert torch.cuda.memory_stats()["segment.large_pool.allocated"] - before <= 4
