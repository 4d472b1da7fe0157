"""`RandomSampler` and `DistributedSampler`, alone and under torchdata."""

import collections
import copy
import itertools
import subprocess
import sys
import tracemalloc

import pytest
import scipy.stats
import torch
from oracle import DEVICE
from torch.utils import data

import fastbatch
from fastbatch import DistributedSampler, RandomSampler


def take(sampler, count):
    return list(itertools.islice(sampler, count))


@pytest.mark.parametrize("num_samples", [None, 7, 40_000, 100_003])
def test_without_replacement_each_lap_is_a_new_permutation(num_samples):
    sampler = RandomSampler(range(40_000), num_samples=num_samples)
    indices = list(sampler)
    assert len(indices) == len(sampler) == (num_samples or 40_000)
    assert set(map(type, indices)) == {int}
    laps = [indices[i : i + 40_000] for i in range(0, len(indices), 40_000)]
    assert all(len(set(lap) & set(range(40_000))) == len(lap) for lap in laps)
    assert len({tuple(lap[:5]) for lap in laps}) == len(laps)


def test_with_replacement_draws_are_uniform_and_repeat():
    counts = collections.Counter(RandomSampler(range(7), True, 70_000))
    assert sorted(counts) == list(range(7))
    assert 1e-3 < scipy.stats.chisquare(list(counts.values())).pvalue < 1
    assert len(set(RandomSampler(range(10_000), True))) == pytest.approx(6_321, abs=150)


@pytest.mark.device
@pytest.mark.parametrize("private", [False, True])
def test_seeding_acts_as_on_torchs_sampler(private):
    generator = torch.Generator(DEVICE) if private else None
    sampler = RandomSampler(range(50), generator=generator)

    def two_passes(seed, sampler=sampler):
        (generator or torch).manual_seed(seed)
        return list(sampler), list(sampler)

    first, second = two_passes(1)
    assert first != second
    assert two_passes(1) == (first, second)
    assert two_passes(2) == two_passes(2, RandomSampler(range(50), generator=generator))
    assert two_passes(2)[0] != first


def test_a_loop_that_seeds_each_epoch_resumes():
    def run(epochs, state=None):
        sampler, seen = RandomSampler(range(20), generator=torch.Generator()), []
        if state:
            sampler.load_state_dict(state)
        for epoch in epochs:
            sampler.generator.manual_seed(epoch)
            seen += [(index, sampler.state_dict()) for index in sampler]
        return seen

    whole = run([0, 1, 2])
    assert run([0, 1, 2], whole[4][1]) == whole[5:]
    assert run([1, 2], whole[19][1]) == whole[20:]


def test_the_dataset_may_grow_between_passes():
    rows = [0] * 3
    sampler = RandomSampler(rows)
    assert len(list(sampler)) == 3
    rows += [0] * 2
    assert sorted(sampler) == list(range(5))


@pytest.mark.parametrize("options", [{}, {"num_samples": 50_000}, {"replacement": True}])
@pytest.mark.parametrize("count", [0, 1, 16_384, 19_999])
def test_a_state_fixes_the_rest_of_the_pass_and_later_ones(options, count):
    first, second = (RandomSampler(range(20_000), **options) for _ in range(2))
    indices = iter(first)
    take(indices, count)
    second.load_state_dict(first.state_dict())
    assert [list(second), list(second)] == [list(indices), list(first)]
    assert list(copy.deepcopy(first)) == list(second)


def test_billions_take_little_memory_and_resume_in_place():
    sampler = RandomSampler(range(3_500_000_000))
    state = {**sampler.state_dict(), "position": 3_000_000_000}
    sampler.load_state_dict(state)
    tracemalloc.start()
    last = collections.deque(itertools.islice(sampler, 100_000), 1).pop()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    assert last == fastbatch.permutation(
        3_500_000_000, seed=state["seed"], start=3_000_099_999, count=1
    )


def test_they_need_no_numpy():
    code = """
import sys
sys.modules["numpy"] = None
import fastbatch
assert sorted(fastbatch.RandomSampler(range(9))) == list(range(9))
assert len(list(fastbatch.DistributedSampler(range(9), 2, 1))) == 5
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


@pytest.mark.parametrize("drop_last", [False, True])
def test_slices_and_epochs_are_as_with_torchs_distributed_sampler(drop_last):
    for n, world in [(10, 3), (9, 3), (40_001, 2)] + [(2, 5)] * (not drop_last):
        for rank in range(world):
            stock = data.DistributedSampler(range(n), world, rank, False, drop_last=drop_last)
            ours = DistributedSampler(range(n), world, rank, seed=4, drop_last=drop_last)
            ours.set_epoch(3)
            order = fastbatch.permutation(n, seed=4, epoch=3).tolist()
            assert list(ours) == list(ours) == [order[i] for i in stock]
            assert (len(ours), ours.total_size, ours.epoch) == (len(stock), stock.total_size, 3)
            assert isinstance(ours, data.DistributedSampler)


def test_a_distributed_sampler_resumes_on_another_world_size():
    before = [DistributedSampler(range(20), 2, rank, seed=1) for rank in range(2)]
    seen = [i for sampler in before for i in take(sampler, 4)]
    assert before[0].state_dict() == before[1].state_dict()
    for rank in range(3):
        sampler = DistributedSampler(range(20), 3, rank)
        sampler.load_state_dict(before[0].state_dict())
        sampler.set_epoch(0)
        seen += sampler
    assert sorted(seen) == list(range(20))


@pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["random", "distributed"])
def test_torchdata_resumes_at_every_step_and_between_epochs(kind, workers, drop_last):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def run(first_epoch=0, state=None):
        rows = range(10)
        sampler = RandomSampler(rows) if kind == "random" else DistributedSampler(rows, 2, 1)
        size = 4 if kind == "random" else 2
        loader = stateful.StatefulDataLoader(
            rows, size, sampler=sampler, num_workers=workers, drop_last=drop_last
        )
        loader.load_state_dict(state or {})
        seen, stops = [], []
        for epoch in range(first_epoch, 3):
            if kind == "distributed":
                sampler.set_epoch(epoch)
            for batch in loader:
                seen.append((epoch, batch.tolist()))
                stops.append((len(seen), epoch, loader.state_dict()))
            stops.append((len(seen), epoch + 1, loader.state_dict()))
        return seen, stops

    whole, stops = run()
    for done, epoch, state in stops[:6]:
        assert run(epoch, state)[0] == whole[done:], (done, epoch)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: RandomSampler([]), ValueError, "num_samples"),
        (lambda: RandomSampler([], num_samples=3), ValueError, r"len\(data_source\)"),
        (lambda: RandomSampler([1], replacement=1), TypeError, "replacement"),
        (lambda: DistributedSampler([1], 2, 2), ValueError, "rank must be from 0 to 1"),
        (lambda: DistributedSampler([1]), RuntimeError, "no process group"),
        (lambda: DistributedSampler([1], 2, 0, drop_last=True), ValueError, "drop them all"),
        (
            lambda: RandomSampler([1]).load_state_dict(RandomSampler([1, 2]).state_dict()),
            ValueError,
            "length of the dataset is 2",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
