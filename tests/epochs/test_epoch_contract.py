"""What epochs/epoch.py promises, of both kinds of epoch and of each order, cut and split."""

import itertools
import json

import pytest
import torch
from torch_geometric.data import Data

import fastbatch
from fastbatch.epochs.contiguous import ShardCursor
from fastbatch.epochs.epoch import BaseEpoch
from fastbatch.kernels import cpu
from fastbatch.kernels.order import Run

N, LENGTHS = 11, [4, 2, 5]
GRAPHS = [Data(num_nodes=1 + i % 4) for i in range(N)]


def sampler(**options):
    return fastbatch.Sampler(N, 3, seed=5, **options).__epoch__()


def random_items():
    made = fastbatch.RandomSampler(range(N), generator=torch.Generator().manual_seed(5))
    made.state_dict()  # draws its seed
    return made.__epoch__()


def sharded(**options):
    loader = fastbatch.ShardLoader(LENGTHS, 3, True, load=range, lengths=LENGTHS, seed=5, **options)
    return loader.sampler.__epoch__()


def budgeted_shards(**options):
    def load(length):
        return GRAPHS[:length]

    loader = fastbatch.ShardLoader(LENGTHS, 4, True, load=load, seed=5, max_nodes=7, **options)
    return loader.sampler.__epoch__()


def budgeted(**options):
    return fastbatch.Loader(GRAPHS, 4, True, seed=5, max_nodes=7, **options).sampler.__epoch__()


def grouped(**options):
    text, sizes = fastbatch.Ragged([[0] * (i % 4) for i in range(N)]), {"max_tokens": 7}
    loader = fastbatch.Loader(text, 4, True, seed=5, group_by_length=True, **sizes, **options)
    return loader.sampler.__epoch__()


def users(rank=0, world_size=1):
    inner = torch.utils.data.DistributedSampler(range(N), world_size, rank, seed=5)
    return fastbatch.Loader(range(N), 3, sampler=inner)._custom


def distributed_items(rank=0, world_size=1):
    return fastbatch.DistributedSampler(range(N), world_size, rank, seed=5).__epoch__()


WITH_RANKS = {
    "in order": sampler,
    "shuffled": lambda **ranks: sampler(shuffle=True, **ranks),
    "weighted": lambda **ranks: sampler(weights=range(1, N + 1), **ranks),
    "budgeted": budgeted,
    "grouped": grouped,
    "shards": sharded,
    "budgeted shards": budgeted_shards,
    "distributed items": distributed_items,
    "the user's": users,
}
MAKERS = {**WITH_RANKS, "random items": random_items}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def one_pass(made):
    """Yield each batch's samples, and count it, as a loader does."""
    cursor = made.begin()
    if isinstance(cursor, ShardCursor):
        left = []
        for load in cursor:
            order = cursor.order_of(load, LENGTHS[load.part.shard])
            for span in load.rows:
                left += (cpu.sample(order, span.start, len(span)) + load.part.first).tolist()
        while left:
            batch, left = left[: cursor.next_size()], left[cursor.next_size() :]
            cursor.done += 1
            yield batch
        return cursor.finish()
    for run in cursor:
        for indices in cpu.batches_of(run) if isinstance(run, Run) else run:
            cursor.done += 1
            yield torch.as_tensor(indices).view(-1).tolist()


def taken(made, count=None):
    return list(itertools.islice(one_pass(made), count))


def test_every_kind_of_epoch_is_under_this_contract():
    assert set(BaseEpoch.__subclasses__()) == {type(make()) for make in MAKERS.values()}


@pytest.mark.parametrize("name", MAKERS)
def test_a_pass_has_len_batches_and_each_sample_once(name):
    made = MAKERS[name]()
    found = taken(made)
    samples = sorted(itertools.chain(*found))
    assert len(found) == len(made)
    assert len(samples) == N and (name == "weighted" or samples == list(range(N)))


@pytest.mark.parametrize("name", WITH_RANKS)
def test_ranks_take_equal_steps_over_all_samples_and_save_one_state(name):
    epochs = [WITH_RANKS[name](rank=rank, world_size=2) for rank in range(2)]
    passes = [one_pass(made) for made in epochs]
    seen = []
    for step in zip(*passes, strict=True):
        seen += itertools.chain(*step)
        assert epochs[0].state() == epochs[1].state()
    assert set(seen) >= set(itertools.chain(*taken(WITH_RANKS[name]())))
    assert epochs[0].settings() == epochs[1].settings()


@pytest.mark.parametrize("name", MAKERS)
def test_set_epoch_alone_decides_the_order(name):
    def order(made, epoch):
        made.set_epoch(epoch)
        return taken(made)

    used, fresh = MAKERS[name](), MAKERS[name]()
    first = order(used, 0)
    assert order(used, 3) == order(fresh, 3)
    assert order(used, 0) == first
    assert (order(used, 1) == first) == (name == "in order")


def test_a_state_is_plain_and_resumes_after_any_batch(make):
    whole = taken(make())
    for count in range(1, len(whole)):
        first, second = make(), make()
        taken(first, count)
        state = json.loads(json.dumps(first.state()))
        second.load_state(state)
        assert (second.state(), len(second)) == (state, len(whole))
        assert second.steps_left(state) == len(whole) - count
        assert taken(second) == whole[count:]


def test_an_earlier_state_can_be_asked_for(make):
    made, states = make(), []
    for _ in one_pass(made):
        states.append(made.state())
        assert len(states) < 2 or made.state(back=1) == states[-2]
    assert len(states) > 2


@pytest.mark.parametrize("end", [False, True])
def test_a_boundary_is_the_start_or_the_end_of_the_same_epoch(make, end):
    first, second, whole = make(), make(), taken(make())
    taken(first, 2)
    state = first.boundary(first.state(), end)
    assert first.steps_left(state) == (0 if end else len(whole))
    second.load_state(state)
    second.set_epoch(0)
    assert taken(second) == ([] if end else whole)


@pytest.mark.parametrize("edit", [{"n": N + 1}, {"format": 2}, {"epoch": -1}], ids=str)
def test_a_state_that_does_not_fit_changes_nothing(make, edit):
    other, made = make(), make()
    taken(other, 2)
    with pytest.raises(ValueError, match="state"):
        made.load_state({**other.state(), **edit})
    assert taken(made) == taken(make())


@pytest.mark.parametrize("name", ["shuffled", "weighted", "budgeted", "shards", "random items"])
def test_a_repeat_is_the_same_epoch_in_another_order(name):
    made = MAKERS[name]()
    first = taken(made)
    made.progress.repeat()
    assert taken(made) != first
    assert made.state()["epoch"] == 0


def test_settings_tell_all_epochs_apart():
    settings = [repr(make().settings()) for name, make in MAKERS.items() if name != "random items"]
    assert len(set(settings)) == len(settings)
    assert sampler(drop_last=True).settings() != sampler().settings()


def test_a_budgets_state_keeps_which_draw_its_order_is():
    made = budgeted()
    taken(made, 1)
    state = made.state()
    made.load_state({**state, "draw": state["draw"] + 1})
    assert made.state()["draw"] == state["draw"] + 1
    assert taken(made) != taken(budgeted())[1:]


def test_its_progress_is_pickled_in_plain_values_in_mid_pass(make):
    made, other = make(), make()
    taken(made, 2)
    other.progress = other.progress.unpickled(json.loads(json.dumps(made.progress.pickled())))
    assert other.state() == made.state()


def test_the_state_of_a_users_sampler_is_not_guessed_at():
    made = fastbatch.Loader(range(N), 3, sampler=fastbatch.RandomSampler(range(N)))._custom
    with pytest.raises(TypeError, match="Only RandomSampler itself"):
        made.steps_left(made.state())
