"""`Loader(sampler=...)` and `Loader(batch_sampler=...)`."""

import itertools

import pytest
import torch
from oracle import assert_same
from torch.utils import data
from torch_geometric.loader import DataLoader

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
    with pytest.warns(UserWarning, match="Reversed has no state_dict"):
        second.load_state_dict(first.state_dict())
    assert lists(second) == lists(batches) != []


def test_resuming_an_order_that_cannot_be_repeated_warns():
    loader = fastbatch.Loader(ROWS, 4, sampler=data.RandomSampler(ROWS))
    next(iter(loader))
    with pytest.warns(UserWarning, match="RandomSampler has no state_dict"):
        loader.load_state_dict(loader.state_dict())
    assert [len(batch) for batch in loader] == [4, 2]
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
