"""No registration outlives its memory, and no kernel its registration, whatever else happens."""

import gc
import io
import os
import pickle
import sys
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from gpus import LAST_GPU, delay, graphs, takes_memory
from oracle import assert_same, pyg_batch

import fastbatch
from fastbatch.kernels import cuda, pins, runtime, torch_internals
from fastbatch.store.store import engine_of

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]


def pack(data, device="cuda", **options):
    return fastbatch.pack(data, device=device, resident="host", **options)


def address(store):
    return engine_of(store).table.columns[0].data.data_ptr()


def assert_serves(store, rows):
    assert_same(store.collate([-1, 0]), torch.as_tensor(rows)[[-1, 0]])


def on_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


@pytest.fixture(params=[pytest.param(True, marks=takes_memory, id="2.12"), False])
def any_torch(request, monkeypatch):
    monkeypatch.setattr(torch_internals, "TAKES_MEMORY", request.param)


def test_the_kernel_is_given_the_devices_address(cudasim):
    store = pack(rows := torch.rand(9, 4))
    assert runtime.device_address(address(store)) not in (0, address(store))
    assert_serves(store, rows)


@takes_memory
def test_memory_stays_ours_while_it_is_registered_though_its_storage_moves():
    rows = torch.from_numpy(array := np.random.default_rng(0).random((9, 4)))
    store, old, alive = pack(rows[2:]), rows.data_ptr(), weakref.ref(array)
    indices = torch.arange(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = store.collate(indices)
    del array
    rows.share_memory_()
    assert alive() is not None and runtime.device_address(old)
    graph.replay()
    assert_same(batch, rows[2:4])
    with pytest.raises(RuntimeError, match=r"was moved.*copy=True"):
        store.collate([0])
    assert_serves(pack(rows), rows)
    del store
    assert alive() is None and not runtime.device_address(old)


@takes_memory
def test_a_storage_cannot_be_resized_for_as_long_as_it_is_pinned():
    store = pack(rows := torch.rand(9, 4))
    with pytest.raises(RuntimeError, match="not resizable"):
        rows.untyped_storage().resize_(10**6)
    assert_serves(store, rows)
    del store
    assert rows.resize_(10**4, 4).untyped_storage().nbytes() == 160_000


def test_an_older_torch_pins_in_place_only_what_nobody_can_move(monkeypatch):
    monkeypatch.setattr(torch_internals, "TAKES_MEMORY", False)
    rows, array, shared = torch.rand(9, 4), np.ones((9, 4)), torch.rand(9, 4).share_memory_()
    store, own = pack(rows), pack(rows, copy=True)
    assert not rows.is_pinned()
    assert_serves(store, rows.share_memory_())
    assert address(pack(array)) == array.ctypes.data and address(pack(shared)) == shared.data_ptr()
    assert address(own) == engine_of(own).source.table.columns[0].data.data_ptr()
    assert address(own.to(LAST_GPU)) == address(own)


def test_shared_memory_stays_shared():
    store = pack(rows := torch.rand(9, 4).share_memory_())
    assert rows.is_shared() and rows.is_pinned()
    assert_serves(store, rows.share_memory_())


SENT = {
    "sequences": lambda: pack(fastbatch.Ragged([torch.rand(5) for _ in range(8)])),
    "graphs": lambda: pack(graphs(8)),
    "a copy": lambda: pack(torch.rand(8, 4), copy=True),
    "nested": lambda: pack((pack(torch.rand(9, 4))[1:], torch.rand(8, 4))),
}


@pytest.mark.parametrize("kind", SENT)
def test_a_store_serves_on_once_it_is_sent_to_another_process(kind, any_torch, monkeypatch):
    store = SENT[kind]()
    before = store.collate([7, 2])
    received = send(store, monkeypatch)
    assert_same([store.collate([7, 2]), received.collate([7, 2])], [before, before])


def send(item, monkeypatch):
    """As `Queue.put` and `get` do. The receiver maps the memory anew, as another process would."""
    monkeypatch.setattr(torch.multiprocessing.reductions, "storage_from_cache", lambda *key: None)
    return pickle.loads(ForkingPickler.dumps(item))


@takes_memory
def test_sending_moves_nothing_that_is_pinned_whichever_store_is_sent(monkeypatch):
    rows = torch.rand(9, 4)
    store, on_cpu = pack(rows), fastbatch.pack(rows, device="cpu")
    for item in (store, on_cpu, store[:]):
        assert_serves(send(item, monkeypatch), rows)
        assert_serves(store, rows)
        rows += 1
    assert_same(list(send(loader := fastbatch.Loader(store, 9), monkeypatch)), list(loader))
    first, second = send([store[:4], store[4:]], monkeypatch)
    assert address(first) == address(second) and not rows.is_shared()


def test_a_spawned_process_is_sent_no_storage_that_is_freed_before_it_starts(any_torch):
    store = pack((torch.rand(9, 4), torch.arange(9).to(torch.uint16)), copy=True)
    columns = ForkingPickler(io.BytesIO()).dispatch_table[type(store)](store)[2]["columns"]
    storages = [weakref.ref(column["data"].untyped_storage()) for column in columns]
    del columns
    assert all(storage() is not None for storage in storages)


def test_memory_that_others_have_pinned_in_part_is_copied():
    rows, cudart = torch.rand(9, 2_048), torch.cuda.cudart()
    for parts in ([rows[:2]], [rows[4:5]], [rows[:2], rows[7:]]):
        for part in parts:
            assert not int(cudart.cudaHostRegister(part.data_ptr(), part.nbytes, 3))
        assert_same(pack(rows).collate(range(9)), rows)
        for part in parts:
            assert not int(cudart.cudaHostUnregister(part.data_ptr()))


@takes_memory
def test_memory_that_others_have_pinned_in_full_is_read_in_place_and_stays_pinned():
    rows, cudart = torch.rand(9, 4), torch.cuda.cudart()
    assert not int(cudart.cudaHostRegister(rows.data_ptr(), rows.nbytes, 3))
    store = pack(rows)
    assert address(store) == rows.data_ptr()
    assert_serves(store, rows)
    del store
    assert not int(cudart.cudaHostUnregister(rows.data_ptr()))


def test_a_copy_takes_only_its_own_size_and_is_freed_with_its_store():
    array = np.random.default_rng(0).random((1_100, 128))
    first, stats = pack(array[:10]), torch.cuda.host_memory_stats
    before = stats()["allocated_bytes.current"]
    store = pack(array)
    storage = weakref.ref(engine_of(store).table.columns[0].data.untyped_storage())
    assert stats()["allocated_bytes.current"] - before < 2**16
    assert storage().nbytes() <= array.nbytes + 16
    assert_serves(store, array)
    start = address(store)
    del store
    assert storage() is None and not runtime.device_address(start)
    assert_serves(first, array[:10])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("supported", [True, False])
def test_a_read_only_mapping_is_pinned_in_place_if_it_can(
    supported, cudasim, tmp_path, monkeypatch
):
    np.save(tmp_path / "rows.npy", rows := np.random.default_rng(0).random((9, 4)))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    if not supported:
        monkeypatch.setenv("CUDASIM_NO_READ_ONLY", "1")
    store = pack(mapped)
    assert (address(store) == mapped.ctypes.data) == supported
    assert_serves(store, rows)


def test_a_pack_is_not_misled_by_a_pin_that_another_thread_is_undoing(monkeypatch):
    array = np.random.default_rng(0).random((9, 4))
    stores, waiting, packed = [pack(array)], threading.Event(), threading.Event()
    waited_for = cuda.waited_for

    def busy_gpu(*given):
        waiting.set()
        packed.wait(0.5)
        return waited_for(*given)

    monkeypatch.setattr(cuda, "waited_for", busy_gpu)
    (thread := threading.Thread(target=stores.clear)).start()
    assert waiting.wait(60)
    store = pack(array)
    packed.set()
    thread.join()
    assert address(store) == array.ctypes.data
    assert_serves(store, array)


def test_a_store_may_be_freed_in_the_middle_of_a_pack(monkeypatch):
    stores, register = [pack(array := np.ones((9, 4)))], runtime.register
    monkeypatch.setattr(runtime, "register", lambda *given: stores.clear() or register(*given))
    assert_serves(pack(rows := np.zeros((9, 4))), rows)
    gc.collect()
    assert not runtime.device_address(array.ctypes.data)


def test_every_stream_that_has_read_is_waited_for_before_the_memory_is_unpinned(monkeypatch):
    array, unregister, done = np.ones((9, 4)), runtime.unregister, []
    stores, stream = [pack(array), pack(array, LAST_GPU)[1:]], torch.cuda.Stream(LAST_GPU)
    with torch.cuda.stream(stream):
        delay()
        batch, read = stores[1].collate([0]), stream.record_event()
    monkeypatch.setattr(
        runtime, "unregister", lambda at: (done.append(read.query()), unregister(at))
    )
    on_a_thread(stores.clear)
    assert done == [True] and batch.tolist() == [[1] * 4]


@pytest.mark.parametrize("read", [False, True], ids=["unread", "read on the capture's stream"])
@pytest.mark.parametrize("where", ["in it", "on another stream", "on another thread"])
def test_freeing_a_store_breaks_no_capture_and_leaves_no_pin(where, read):
    stores, x = [pack(array := np.ones((9, 4)))], torch.ones(1, device="cuda")
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(stream if read else other):
        stores[0].collate([0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        with torch.cuda.stream(other if where == "on another stream" else stream):
            on_a_thread(stores.clear) if where == "on another thread" else stores.clear()
        gc.collect(0)
        y = x + 1
    graph.replay()
    gc.collect(1)
    assert y == 2 and not runtime.device_address(array.ctypes.data)


def test_a_pack_breaks_no_capture_and_inside_one_asks_for_a_warm_up():
    x, array, made = torch.ones(1, device="cuda"), np.ones((9, 4)), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="warm-up"):
            pack(array)
        on_a_thread(lambda: made.append(pins.pin([torch.from_numpy(array)], x.device)))
        y = x + 1
    graph.replay()
    assert y == 2 and made[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_pins_alone():
    stores = [pack(array := np.ones((9, 4)))]
    if not (child := os.fork()):
        calls = []
        sys.unraisablehook = cuda.waited_for = lambda *given: calls.append(given)
        stores.clear()
        os._exit(len(calls))
    assert os.waitpid(child, 0)[1] == 0
    assert_serves(stores[0], array)


def test_host_plans_are_captured_where_torchs_pinned_allocator_knows_no_capture(monkeypatch):
    store, empty, outside = (
        fastbatch.pack(graphs(), device="cuda"),
        torch.empty,
        torch.cuda.Stream(),
    )

    def as_before_2_11(*sizes, pin_memory=False, **options):
        with torch.cuda.stream(outside if pin_memory else None):
            return empty(*sizes, pin_memory=pin_memory, **options)

    monkeypatch.setattr(torch, "empty", as_before_2_11)
    monkeypatch.setattr(torch_internals, "PINS_IN_CAPTURE", False)
    store.collate([0, 1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batches = [store.collate([3, 4]), store.collate([9, 8])]
    for _ in range(3):
        store.collate([5, 6])
        torch.cuda.synchronize()
    graph.replay()
    assert_same(batches, [pyg_batch(graphs(), [3, 4]), pyg_batch(graphs(), [9, 8])])


@pytest.mark.parametrize(
    ("version", "hip", "files"),
    [
        ("11.8", None, ["cudart64_110.dll", "nvcuda.dll"]),
        ("13.0", None, ["cudart64_13.dll", "nvcuda.dll"]),
        (None, "7.1.2", ["amdhip64_7.dll"] * 2),
    ],
)
def test_on_windows_the_libraries_are_found_by_their_own_names(version, hip, files, monkeypatch):
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_library", asked.append)
        patch.setattr(runtime, "device_address", lambda address: address)
        patch.setattr(torch.version, "cuda", version)
        patch.setattr(torch.version, "hip", hip)
        patch.setattr(sys, "platform", "win32")
        runtime.unregister(8)
        runtime.is_pinned(8, 16)
    assert asked[:2] == files


def test_a_numpy_view_that_was_taken_meanwhile_keeps_its_memory():
    rows = torch.ones(8, 4)
    store = fastbatch.pack(rows, device="cuda", resident="host")
    view = rows.numpy()
    del store
    gc.collect()
    with pytest.raises(RuntimeError, match="not resizable"):
        rows.resize_(10**5, 4)
    assert view.sum() == 32
