"""`ShardLoader`'s thread, and how long its shards live."""

import gc
import os
import signal
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
from oracle import assert_same, pyg_batch, tensors_of
from recording import QUIET, model_class

import fastbatch
from examples.data import random_graphs
from fastbatch import ShardLoader


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "fastbatch-prefetch"]


class Watched:
    """Makes shards of 10 samples, and counts those that are alive as each is made."""

    def __init__(self, graphs=False):
        self.graphs, self.references, self.most, self.callers = graphs, [], 0, set()

    def __call__(self, key):
        store = fastbatch.pack(
            random_graphs(10, nodes=2) if self.graphs else torch.full((10, 2), key)
        )
        self.references.append(weakref.ref(store._engine.table.columns[0].data.untyped_storage()))
        self.most = max(self.most, self.alive)
        self.callers.add(threading.current_thread())
        return store

    @property
    def alive(self):
        return sum(reference() is not None for reference in self.references)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("size", [4, 25])
@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_at_most_one_shard_more_than_prefetch_is_alive(prefetch, size, graphs):
    load = Watched(graphs)
    loader = ShardLoader(range(6), size, True, load=load, lengths=10, prefetch=prefetch)
    for _ in range(2):
        batches, kept = iter(loader), []
        for _ in range(len(loader)):  # as Lightning does, never asking past the end
            kept.append(next(batches))
            for thread in threads():
                thread.join()
        assert load.alive == 0
    assert load.most == 1 + prefetch if size == 4 else load.most <= 1 + prefetch
    assert (threading.current_thread() in load.callers) == (prefetch == 0)


def test_a_file_is_unmapped_when_its_shard_is_done(tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.setattr("fastbatch.formats.contents.SMALL", 0)
    monkeypatch.setattr("fastbatch.base.memory.free_bytes", lambda device: 1)  # so it is mapped
    paths = fastbatch.pack({"x": torch.zeros(900), "name": ["a"] * 900}).save_shards(
        tmp_path, 3_000
    )
    assert len(paths) > 4

    def mapped():
        with open("/proc/self/maps") as maps:
            return len({line.split()[-1] for line in maps if str(tmp_path) in line})

    assert 1 <= max(mapped() for _ in ShardLoader(paths, 50)) <= 2
    assert mapped() == 0


def test_the_next_shard_loads_while_this_one_trains():
    started = [threading.Event() for _ in range(3)]
    batches = iter(ShardLoader(range(3), 1, load=lambda key: started[key].set() or torch.zeros(2)))
    next(batches)
    assert started[1].wait(30)
    assert not started[2].is_set()


@pytest.mark.parametrize("how", ["break", "raise"])
def test_leaving_early_stops_the_thread_and_frees_the_shards(how):
    load = Watched()
    try:
        for _ in ShardLoader(range(9), 2, load=load, prefetch=3):
            if how == "raise":
                raise KeyboardInterrupt
            break
    except KeyboardInterrupt:
        assert (threads(), load.alive) == ([], 0)
    assert (threads(), load.alive) == ([], 0)
    assert len(load.references) <= 4


def test_ctrl_c_does_not_wait_for_a_load_that_hangs(monkeypatch, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    monkeypatch.setattr("fastbatch.pipeline.prefetch._PATIENCE_SECONDS", 0.01)
    load, go_on, waiting = Watched(), threading.Event(), threading.Event()

    def hanging(key):
        if key == 1 and not go_on.is_set():
            waiting.wait()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            go_on.wait(60)
        return load(key)

    loader = ShardLoader(range(4), 10, load=hanging)
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            threading.Timer(0.2, waiting.set).start()
    stragglers = threads()
    threading.Timer(0.2, go_on.set).start()
    next(iter(loader))
    assert go_on.is_set()  # the new pass has waited for the old load
    assert stragglers
    for thread in stragglers:
        thread.join()
    assert load.alive == 0
    assert load.most <= 2


def test_training_frees_the_shards_of_lightnings_sanity_check():
    package = pytest.importorskip("lightning.pytorch")
    val, alive = Watched(), []

    class Model(model_class(package)):
        def training_step(self, batch):
            alive.append(val.alive)
            return self.loss(batch[:, 0])

        def validation_step(self, batch):
            pass

    loaders = [ShardLoader(range(3), 4, load=load, lengths=10) for load in (Watched(), val)]
    options = {**QUIET, "num_sanity_val_steps": 2, "limit_val_batches": 1}
    package.Trainer(**options, max_epochs=2).fit(Model(), *loaders)
    assert val.most in (1, 2)
    assert alive == [0] * 16


class OddError(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError("no disk"), OSError),
        (OddError("no ", "disk"), RuntimeError),
        (StopIteration("no disk"), RuntimeError),
    ],
)
def test_an_error_in_load_reaches_the_loop_with_the_shards_name_and_nothing_is_lost(
    prefetch, error, raised
):
    load, errors, seen = Watched(), [error], []

    def failing(key):
        if key == 2 and errors:
            raise errors.pop()
        return load(key)

    loader = ShardLoader(range(5), 7, load=failing, prefetch=prefetch)
    with pytest.raises(raised, match=r"Shard 2 failed.*no disk") as caught:
        seen.extend(batch[:, 0] for batch in loader)
    assert caught.value.__cause__ is error
    assert (len(seen), threads(), load.alive) == (2, [], 0)
    loader.load_state_dict(loader.state_dict())
    seen.extend(batch[:, 0] for batch in loader)
    assert torch.cat(seen).tolist() == [key for key in range(5) for _ in range(10)]


def test_random_numbers_in_the_loop_are_not_blamed_on_a_shard():
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, index):
            return index

    assert (
        sum(
            len(b) for b in ShardLoader(range(5), 3, load=lambda key: Rows()) if torch.rand(9).any()
        )
        == 1_500
    )


BUFFERS = {
    "tensor": lambda buffer, key: buffer.fill_(key),
    "view": lambda buffer, key: (buffer.fill_(key)[:],),
    "array": lambda buffer, key: {"x": buffer.fill_(key).numpy()},
    "store": lambda buffer, key: fastbatch.pack(buffer.fill_(key)),
    "subset": lambda buffer, key: torch.utils.data.Subset(buffer.fill_(key), range(10)),
}


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_load_may_fill_one_buffer_again_and_again(target, kind, prefetch):
    buffer = torch.empty(
        10, dtype=torch.int64, device="cpu" if kind == "array" else target["device"]
    )
    loader = ShardLoader(
        range(3), 5, load=partial(BUFFERS[kind], buffer), prefetch=prefetch, **target
    )
    seen = []
    for batch in loader:
        seen += tensors_of(batch)[0].tolist()
        for thread in threads():
            thread.join()
        if not prefetch:  # as a validation in mid-epoch would, with the same load
            buffer.fill_(-1)
    assert seen == [0] * 10 + [1] * 10 + [2] * 10


def test_a_shard_that_nobody_else_holds_is_not_copied():
    addresses = []

    def load(key):
        columns = torch.zeros(9, 4), torch.zeros(20)[:9]
        addresses.extend(weakref.ref(column.untyped_storage()) for column in columns)
        return columns

    batches = iter(ShardLoader([0], 2, load=load))
    next(batches)
    assert [reference() is not None for reference in addresses] == [True, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("abandoned", [False, True])
def test_a_forked_child_waits_for_no_load_of_its_parent(monkeypatch, abandoned):
    monkeypatch.setattr("fastbatch.pipeline.prefetch._PATIENCE_SECONDS", 0.01)
    parent, started, go_on = os.getpid(), threading.Event(), threading.Event()

    def load(key):
        if key == 1 and os.getpid() == parent:
            started.set()
            go_on.wait(60)
        return torch.full((4,), key)

    loader = ShardLoader(range(3), 2, load=load)
    batches = iter(loader)
    next(batches)
    assert started.wait(60)
    if abandoned:
        batches.close()
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            keys = [int(batch[0]) for batch in (loader if abandoned else batches)]
            os._exit(keys != [0, 0, 1, 1, 2, 2][not abandoned :])
        finally:
            os._exit(2)
    go_on.set()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("pad", [False, True])
def test_shards_load_while_a_profiler_holds_every_object(target, tmp_path, pad):
    graphs, paths = random_graphs(8, nodes=3), [tmp_path / "0", tmp_path / "1"]
    fastbatch.pack(graphs[:4]).save(paths[0])
    fastbatch.pack(graphs[4:], compact=False).save(paths[1])
    loader = ShardLoader(paths, 3, pad=pad, prefetch=0, **target)  # no thread, so no race
    held = []

    def hold_new_tuples(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("fastbatch"):
            held.extend(each for each in gc.get_objects(0) if type(each) is tuple)
            gc.collect(0)

    sys.setprofile(hold_new_tuples)
    try:
        batches = list(loader)
    finally:
        sys.setprofile(None)
    assert held
    for batch, indices in zip(batches, torch.arange(8).split(3), strict=True):
        assert_same(fastbatch.unpad(batch) if pad else batch, pyg_batch(graphs, indices))
