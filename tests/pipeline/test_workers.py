"""Workers run the steps in Python, and change no batch."""

import multiprocessing
import multiprocessing.resource_sharer
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from oracle import DEVICE, assert_same
from torch.multiprocessing import reductions
from torch.utils.data import RandomSampler, get_worker_info

import fastbatch
from examples.data import random_graphs
from fastbatch import Loader
from fastbatch.pipeline.spawning import Spawned

pytestmark = pytest.mark.filterwarnings("ignore:.*in Python", "error:.*workers here", "ignore:This")
ROWS = torch.arange(22.0)[:, None]


def noisy(row):
    return row + torch.rand(1) + random.random() + np.random.rand()


def jittered(graph):
    graph.x += torch.randn_like(graph.x)
    return graph


def process(row):
    return torch.tensor([os.getpid(), get_worker_info() is not None])


def loader(data=ROWS, **options):
    return Loader(data, 4, **{"shuffle": True, "seed": 1, "transform": noisy} | options)


def views():
    return {"transform": fastbatch.Views(noisy, noisy)}


KINDS = {
    "rows": dict,
    "graphs": lambda: {"data": random_graphs(22, 4), "transform": jittered},
    "by key": lambda: {
        "data": {"a": ROWS, "b": ROWS, "c": list("x" * 22)},
        "transform": {"a": noisy, "b": noisy},
    },
    "views": views,
    "a store among columns": lambda: {"data": (fastbatch.pack(ROWS)[:], ROWS)},
    "ranks": lambda: {"rank": 1, "world_size": 2},
    "a sampler": lambda: {"shuffle": False, "sampler": [*range(21, 0, -1)]},
}


@pytest.mark.device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "workers",
    [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 3}],
    ids=len,
)
def test_the_batches_are_the_same_with_any_workers(kind, workers):
    plain, ours = (loader(**KINDS[kind](), **each, device=DEVICE) for each in ({}, workers))
    before = torch.get_rng_state()
    next(iter(plain)), next(iter(ours))  # a pass that is left
    assert_same([*ours, *ours], [*plain, *plain])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_start_for_each_pass_or_persist_and_end_with_the_loader(persistent):
    others = set(multiprocessing.active_children())
    made = loader(transform=process, num_workers=2, persistent_workers=persistent)
    first, second = (torch.cat(list(made)) for _ in range(2))
    assert first[:, 1].all() and len(first[:, 0].unique()) == 2
    assert (set(first[:, 0].tolist()) == set(second[:, 0].tolist())) == persistent
    next(iter(made))
    del made
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.slow
@pytest.mark.parametrize("copy", [False, True])
def test_workers_can_be_spawned(copy):
    made, plain = loader(num_workers=1, multiprocessing_context="spawn", copy=copy), loader()
    assert_same(list(made), list(plain))
    made.num_workers = 0  # on the same store, which may have moved to shared memory
    assert_same(list(made), list(plain))


class Counted:
    def __init__(self):
        self.calls, self.total = torch.zeros(1).share_memory_(), multiprocessing.RawValue("i")

    def __call__(self, graph):
        self.calls += get_worker_info() is not None
        self.total.value += get_worker_info() is not None
        return jittered(graph)


@pytest.mark.slow
def test_a_fork_server_passes_on_more_tensors_than_it_has_file_descriptors():
    graphs, step = random_graphs(300, 4), Counted()
    for graph in graphs:
        graph.none, graph.flags = torch.empty(0), graph.x[:3, 0] > 0
    made = loader(graphs, transform=step, num_workers=1, multiprocessing_context="forkserver")
    assert_same(list(made), list(loader(graphs, transform=jittered)))
    assert step.calls.item() == step.total.value == 300


def test_spawned_workers_share_one_copy_of_the_small_tensors():
    tensors = [torch.arange(size) for size in range(200)]
    spawned = Spawned([*tensors, tensors[5][1:]])
    first, second = (ForkingPickler.loads(ForkingPickler.dumps(spawned)) for _ in range(2))
    assert_same(first[:-1], tensors)
    first[5] += 1
    assert second[-1].tolist() == [2, 3, 4, 5] and tensors[5].tolist() == [0, 1, 2, 3, 4]
    assert sum(tensor.is_shared() for tensor in tensors) == 32


def test_later_passes_take_no_more_file_descriptors():
    tensors = [torch.arange(size) for size in range(200)]
    for _ in range(3):
        assert_same(ForkingPickler.loads(ForkingPickler.dumps(Spawned(tensors))), tensors)
        assert sum(tensor.is_shared() for tensor in tensors) == 32


class Filled:
    def __init__(self):
        self.value = torch.ones(())

    def __call__(self, graph):
        return self.value.clone()


@pytest.mark.slow
def test_spawned_workers_see_a_write_to_a_steps_tensor_beside_much_data():
    step, options = Filled(), {"persistent_workers": True, "multiprocessing_context": "spawn"}
    made = loader(random_graphs(50, 4), transform=step, num_workers=1, **options)
    assert torch.cat(list(made)).tolist() == [1] * 50
    step.value.fill_(2)
    assert torch.cat(list(made)).tolist() == [2] * 50


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bfloat16, torch.complex64])
def test_workers_read_a_copy_of_the_data_themselves(monkeypatch, dtype):
    def to_share(storage):
        assert get_worker_info() is not None
        return reductions.reduce_storage(storage)

    reducers = ForkingPickler._extra_reducers
    monkeypatch.setitem(reducers, torch.UntypedStorage, to_share)
    data = (torch.rand(22, 3) * 200).to(dtype)
    store = fastbatch.pack(data, copy=True, transform=torch.clone).subset(range(21, 10, -1))
    assert_same(torch.cat(list(Loader(store, 4, num_workers=1))), torch.stack([*data][:10:-1]))


def test_a_write_to_a_shared_tensor_reaches_persistent_workers():
    data = ROWS.clone()
    made = loader(data, transform=torch.clone, num_workers=1, persistent_workers=True)
    assert torch.cat(list(made)).any()
    data.zero_()
    assert not torch.cat(list(made)).any()


def test_a_worker_is_set_up_by_worker_init_fn():
    offset = [0]
    options = {"num_workers": 1, "worker_init_fn": lambda _: offset.insert(0, 100)}
    assert torch.cat(list(loader(transform=lambda row: row + offset[0], **options))).min() == 100


@pytest.mark.parametrize("own", [False, True])
def test_a_state_counts_the_batches_that_were_delivered(own):
    def make(**options):
        sampler = RandomSampler(ROWS, generator=torch.Generator().manual_seed(2))
        return loader(**{"shuffle": False, "sampler": sampler} if own else {}, **options)

    ours, plain = make(num_workers=2), make()
    list(ours), list(plain)
    batches, rest = iter(ours), [*plain, *plain][2:]
    next(batches), next(batches)
    for resumed in make(), make(num_workers=1):
        resumed.load_state_dict(ours.state_dict())
        assert_same([*resumed, *resumed], rest)


def test_the_attributes_say_what_runs_and_may_be_set():
    made = loader(transform=process, num_workers=2, prefetch_factor=3)
    assert (made.num_workers, made.prefetch_factor, made.persistent_workers) == (2, 3, False)
    for count in 0, 1:
        made.num_workers = count
        assert made.num_workers == count and (torch.cat(list(made))[:, 1] == count).all()


def test_on_one_thread_large_sums_are_the_same_too():
    before, data = torch.get_num_threads(), torch.randn(4, 200_000)
    torch.set_num_threads(1)
    try:
        each = (list(loader(data, transform=torch.std, num_workers=count)) for count in (0, 1))
        assert_same(*each)
    finally:
        torch.set_num_threads(before)


def test_a_pickled_loader_keeps_its_workers():
    made = pickle.loads(pickle.dumps(loader(transform=process, num_workers=1)))
    assert torch.cat(list(made))[:, 1].all()


def test_two_passes_at_once_do_not_share_persistent_workers():
    plain, ours = loader(), loader(num_workers=1, persistent_workers=True)
    list(plain), list(ours)
    assert_same(list(zip(ours, ours, strict=True)), list(zip(plain, plain, strict=True)))


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: 1 / 0, ValueError, "ZeroDivisionError"),
        (lambda: os._exit(3), RuntimeError, "exited unexpectedly"),
        (sys.exit, RuntimeError, "exited unexpectedly"),
        (lambda: time.sleep(60), RuntimeError, "timed out"),
    ],
    ids=["raises", "dies", "exits", "hangs"],
)
def test_a_worker_that_fails_gives_an_error_and_the_next_pass_new_workers(
    tmp_path, fail, error, message
):
    def step(row):
        if row == 9 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            fail()
        return row

    options = {"num_workers": 1, "persistent_workers": True, "timeout": 2 * ("timed" in message)}
    made = loader(shuffle=False, transform=step, **options)
    others = set(multiprocessing.active_children())
    with pytest.raises(error, match=message):
        list(made)
    assert set(multiprocessing.active_children()) <= others
    (tmp_path / "failed").touch()
    if made.timeout:  # which a busy machine could reach
        made.timeout = 0
    assert torch.equal(torch.cat(list(made)), ROWS)


def test_a_worker_that_dies_while_its_batch_is_fetched_gives_one_clear_error(tmp_path):
    def step(row):
        if row == 9:  # A dying process closes its sockets before its parent gets the signal.
            time.sleep(0.2)
            multiprocessing.resource_sharer.stop()
            (tmp_path / "closed").touch()
            time.sleep(0.5)
            os._exit(3)
        return row

    others = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        for _ in loader(shuffle=False, transform=step, num_workers=1):
            while not (tmp_path / "closed").exists():
                time.sleep(0.01)
    assert set(multiprocessing.active_children()) <= others  # so no signal can follow


@pytest.mark.parametrize("in_a_pass", [False, True])
def test_a_persistent_worker_that_is_killed_during_training_is_replaced(in_a_pass):
    made = loader(transform=process, num_workers=1, persistent_workers=True)
    with pytest.raises(RuntimeError, match="killed by signal"):  # from torch's signal handler
        for batch in made if in_a_pass else list(made):
            time.sleep(0.3)  # until it is idle: torch hangs if a worker dies with one of its locks
            os.kill(int(batch[0, 0]), signal.SIGKILL)
            time.sleep(60)
    assert torch.cat(list(made))[:, 1].tolist() == [1] * len(ROWS)


@pytest.mark.parametrize("sender", ["loader", "worker"])
def test_what_cannot_be_sent_gives_an_error(monkeypatch, sender):
    """As when shared memory is full."""

    def refuse(storage):
        if (get_worker_info() is not None) == (sender == "worker"):
            raise RuntimeError("No space left on device")
        return reductions.reduce_storage(storage)

    made = loader(num_workers=1, timeout=60)
    reducers = ForkingPickler._extra_reducers
    monkeypatch.setitem(reducers, torch.UntypedStorage, refuse)
    with pytest.raises(RuntimeError, match="No space left"):
        list(made)


def test_workers_may_start_while_another_thread_runs_a_step():
    inside, done = threading.Event(), threading.Event()

    def step(row):
        if threading.current_thread() is thread:
            inside.set()
            done.wait()
        return row

    thread = threading.Thread(target=lambda: list(other))
    other, made, expected = (
        loader(transform=step),
        loader(num_workers=1, timeout=60),
        list(loader()),
    )
    thread.start()
    inside.wait()
    try:
        assert_same(list(made), expected)
    finally:
        done.set()
        thread.join()


def test_the_workers_seeds_depend_on_the_seed_the_epoch_and_the_rank():
    library = types.ModuleType("library")
    library.seed = 0

    def seeds(**options):
        options["worker_init_fn"] = lambda _: setattr(library, "seed", get_worker_info().seed)
        made = loader(transform=lambda row: library.seed, num_workers=2, **options)
        return [seed for _ in range(2) for seed in torch.cat(list(made)).unique().tolist()]

    first = seeds(rank=0, world_size=2)
    assert first == seeds(rank=0, world_size=2)
    assert len({*first, *seeds(rank=1, world_size=2), *seeds(seed=2)}) == 12


def test_a_bad_index_raises_at_its_own_batch():
    batches = iter(loader(shuffle=False, sampler=[*range(8), 99], num_workers=1))
    next(batches), next(batches)
    with pytest.raises(IndexError, match="positions"):
        next(batches)


def test_an_edit_reaches_persistent_workers():
    graphs = random_graphs(8, 4)
    made = loader(graphs, transform=lambda g: g, num_workers=1, persistent_workers=True)
    list(made)
    for graph in graphs:
        graph.x.zero_()
    assert not any(batch.x.any() for batch in made)


def test_a_step_with_its_own_generator_stays_in_this_process():
    def make(**options):
        generator = torch.Generator().manual_seed(0)
        return loader(transform=lambda row: row + torch.rand(1, generator=generator), **options)

    with pytest.warns(UserWarning, match="a generator of its own .* no workers"):
        assert_same(list(make(num_workers=2)), list(make()))


def test_a_sampler_with_a_state_gets_no_workers():
    with pytest.warns(UserWarning, match="a sampler with a state of its own gets no workers"):
        loader(shuffle=False, sampler=fastbatch.RandomSampler(ROWS), num_workers=1)


@pytest.mark.parametrize(
    "options", [{"num_workers": -1}, {"num_workers": 1, "prefetch_factor": 9_999}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match="num_workers"):
        loader(**options)


def test_a_datamodule_passes_its_workers_on():
    pytest.importorskip("lightning")
    options = {"transform": process, "eval_transform": torch.nn.Sequential(), "num_workers": 1}
    data = fastbatch.lightning.DataModule(ROWS, ROWS, batch_size=4, **options)
    data.setup("fit")
    assert torch.cat(list(data.train_dataloader()))[:, 1].all()
    assert torch.equal(torch.cat(list(data.val_dataloader())), ROWS)
