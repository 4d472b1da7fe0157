"""`Loader(sampler=...)` and `Loader(batch_sampler=...)`."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from oracle import assert_same
from torch.utils import data
from torch_geometric.loader import DataLoader, DynamicBatchSampler

import fastbatch
from examples.data import random_graphs

ROWS = torch.arange(10)


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    "make",
    [
        lambda g: {"batch_size": 4, "sampler": data.RandomSampler(range(7), generator=g)},
        lambda g: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1, 2], 5, generator=g)},
        lambda g: {"batch_size": 3, "sampler": [6, 1, 1, 0], "drop_last": True},
        lambda g: {"batch_size": 3, "sampler": data.SubsetRandomSampler(torch.arange(4), g)},
        lambda g: {"batch_sampler": [[6, 1], [0]]},
    ],
)
def test_batches_are_the_stock_loaders(target, make):
    graphs = random_graphs(7, nodes=3)
    ours = fastbatch.Loader(graphs, **make(torch.Generator().manual_seed(1)), **target)
    stock = DataLoader(graphs, **make(torch.Generator().manual_seed(1)))
    assert_same(list(ours), list(stock))
    assert (len(ours), ours.batch_size, ours.drop_last) == (
        len(stock),
        stock.batch_size,
        stock.drop_last,
    )


SAMPLERS = {
    "list": lambda: {"sampler": [3, 1, 4, 1, 5, 9, 2], "batch_size": 3},
    "torch": lambda: {"sampler": data.DistributedSampler(ROWS, 2, 1), "batch_size": 2},
    "ours": lambda: {"sampler": fastbatch.RandomSampler(ROWS), "batch_size": 4},
    "our batches": lambda: {"batch_sampler": fastbatch.Sampler(10, 4, True)},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_they_resume(kind, steps):
    first, second = (fastbatch.Loader(ROWS, **SAMPLERS[kind]()) for _ in range(2))
    first.set_epoch(4)
    batches = iter(first)
    lists(itertools.islice(batches, steps))
    second.load_state_dict(first.state_dict())
    if rest := lists(batches):
        assert lists(second) == rest
    for loader in (first, second):
        loader.set_epoch(5)
    assert lists(second) == lists(first)


@pytest.mark.parametrize("kind", ["list", "torch", "our batches"])
def test_a_finished_pass_resumes_empty_under_its_epoch(kind):
    first, second = (fastbatch.Loader(ROWS, **SAMPLERS[kind]()) for _ in range(2))
    first.set_epoch(4)
    lists(first)
    second.load_state_dict(first.state_dict())
    second.set_epoch(second.state_dict()["epoch"])
    assert lists(second) == []


def test_a_batch_sampler_that_reads_ahead_loses_nothing():
    class Reversed(data.BatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def make():
        batches = Reversed(fastbatch.DistributedSampler(ROWS, 1, 0), 3, False)
        return fastbatch.Loader(ROWS, batch_sampler=batches)

    first, second = make(), make()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert lists(second) == lists(batches) != []


class Shuffled(data.Sampler):
    def __init__(self, generator=None):
        self.generator = generator

    def __len__(self):
        return 10

    def __iter__(self):
        self.shuffle(order := list(range(10)))
        return iter(order)

    def shuffle(self, order):
        (self.generator or random).shuffle(order)


class ByNumPy(Shuffled):
    def shuffle(self, order):
        np.random.shuffle(order)


class ByEntropy(Shuffled):
    def shuffle(self, order):
        random.SystemRandom().shuffle(order)


def own(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: data.RandomSampler(ROWS),
        lambda seed: data.RandomSampler(ROWS, True, 50, own(seed)),
        lambda seed: data.SubsetRandomSampler(ROWS),
        lambda seed: data.WeightedRandomSampler(ROWS + 1, 10, generator=own(seed)),
        lambda seed: Shuffled(),
        lambda seed: Shuffled(np.random.default_rng(seed)),
        lambda seed: ByNumPy(),
    ],
)
def test_a_random_sampler_with_no_state_resumes_exactly_and_leaves_torchs_generator_alone(make):
    first, second, third = (fastbatch.Loader(ROWS, 2, sampler=make(seed)) for seed in range(3))
    list(first)
    batches, file = iter(first), io.BytesIO()
    next(batches), torch.rand(1), next(batches)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    rest, before = lists(batches), torch.get_rng_state()
    assert second.state_dict()["batches"] == 2
    assert next(iter(second)).tolist() == rest[0]
    third.load_state_dict(second.state_dict())
    assert (lists(second), lists(third)) == (rest, rest[1:])
    assert torch.equal(torch.get_rng_state(), before)
    if first.sampler.generator is not None:
        third.load_state_dict(first.state_dict())
        assert lists(third) == lists(first) == lists(second)


@pytest.mark.parametrize("sampler", [ByEntropy(), data.RandomSampler(ROWS)], ids=["new", "old"])
def test_an_order_that_does_not_come_again_is_refused_with_a_way_out(sampler):
    loader = fastbatch.Loader(ROWS, 4, sampler=sampler)
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    if not isinstance(sampler, ByEntropy):  # as the last release saved it
        del state["checksum"], state["rank"], state["first generators"]
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match=f"{type(sampler).__name__} does not give the 2 batches"):
        list(loader)
    loader.load_state_dict({**state, "batches": 0})
    assert torch.cat(list(loader)).sort().values.equal(ROWS)


def test_a_distributed_sampler_with_another_seed_is_refused():
    first, second = (
        fastbatch.Loader(ROWS, 2, sampler=data.DistributedSampler(ROWS, 2, 0, seed=seed))
        for seed in (1, 2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="seed of the DistributedSampler is 1"):
        list(second)


def test_set_epoch_reaches_our_random_sampler():
    first, second = (
        fastbatch.Loader(ROWS, 5, sampler=fastbatch.RandomSampler(ROWS, generator=own(0)))
        for _ in range(2)
    )
    second.set_epoch(2)
    assert lists(second) == [lists(first) for _ in range(3)][2]


def test_an_old_state_of_a_sampler_that_repeats_resumes():
    loader = fastbatch.Loader(ROWS, 2, sampler=[3, 1, 4, 1, 5])
    state = {"format": 1, "order": "list", "n": 10, "batch_size": 2, "num_replicas": 1}
    loader.load_state_dict({**state, "epoch": 0, "batches": 1})
    assert lists(loader) == [[4, 1], [5]]


def test_one_of_a_random_sampler_resumes_if_the_user_vouches_for_its_order():
    def make():
        sampler = torch.utils.data.RandomSampler(ROWS, generator=torch.Generator().manual_seed(0))
        return fastbatch.Loader(ROWS, 2, sampler=sampler)

    state = {"format": 1, "order": "RandomSampler", "n": 10, "batch_size": 2, "num_replicas": 1}
    state |= {"epoch": 0, "batches": 2}
    (loader := make()).load_state_dict(state)
    with pytest.raises(RuntimeError, match="RandomSampler does not give"):
        list(loader)
    (loader := make()).load_state_dict({**state, "checksum": None})
    assert lists(loader) == lists(make())[2:]


@pytest.mark.parametrize("shuffle", [False, True])
def test_pygs_dynamic_batch_sampler_serves_and_resumes(shuffle):
    graphs = random_graphs(9, nodes=3)
    ours, again, stock = (
        make(graphs, batch_sampler=DynamicBatchSampler(graphs, 9, shuffle=shuffle))
        for make in (fastbatch.Loader, fastbatch.Loader, DataLoader)
    )
    if not shuffle:
        assert_same(list(ours), [batch for batch in stock])
    next(batches := iter(ours))
    again.load_state_dict(ours.state_dict())
    assert_same(list(again), list(batches))


def test_a_count_of_batches_means_nothing_at_another_batch_size():
    loader = fastbatch.Loader(ROWS, 4, sampler=data.RandomSampler(ROWS))
    with pytest.raises(ValueError, match="batch_size is 4"):
        fastbatch.Loader(ROWS, 5, sampler=loader.sampler).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sampler": [0], "shuffle": True}, ValueError, "excludes shuffle="),
        ({"sampler": [0], "weights": ROWS, "rank": 0}, ValueError, "excludes rank=, weights="),
        ({"sampler": [0], "seed": 0}, ValueError, "excludes seed="),
        ({"batch_sampler": [[0]], "batch_size": 2}, ValueError, "excludes"),
        ({"batch_sampler": [[0]], "sampler": [0]}, ValueError, "excludes"),
        ({"sampler": fastbatch.Sampler(10, 2, seed=0)}, TypeError, "batch_sampler="),
        ({"sampler": 3}, TypeError, "must be iterable"),
        ({"sampler": [10]}, IndexError, "10 is out of range"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        list(fastbatch.Loader(ROWS, **options))
