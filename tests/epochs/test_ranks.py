"""Slices of ranks, all in one process. test_distributed.py has real process groups."""

import itertools

import pytest
import torch
from oracle import assert_same, pyg_batch
from torch.utils.data import BatchSampler, DistributedSampler

import fastbatch
from examples.data import random_graphs

SHAPES = list(itertools.product([1, 2, 5, 8, 9, 12, 13, 25], [1, 2, 3, 7], [1, 2, 4]))


def ranks(n, world, size, **options):
    return [fastbatch.Sampler(n, size, rank=r, world_size=world, **options) for r in range(world)]


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("uneven", ["pad", "drop"])
def test_slices_are_those_of_torchs_distributed_sampler(uneven, drop_last):
    for n, world, size in SHAPES:
        if uneven == "drop" and n < world:
            continue
        order = fastbatch.permutation(n, seed=3).tolist()
        options = {"shuffle": True, "seed": 3, "uneven": uneven, "drop_last": drop_last}
        for rank, ours in enumerate(ranks(n, world, size, **options)):
            positions = DistributedSampler(range(n), world, rank, False, drop_last=uneven == "drop")
            stock = [[order[p] for p in b] for b in BatchSampler(positions, size, drop_last)]
            assert (len(ours), lists(ours)) == (len(stock), stock)


def test_keep_gives_each_sample_once_in_equal_steps_wherever_that_can_be():
    for n, world, size in SHAPES:
        samplers = ranks(n, world, size, uneven="keep")
        slices = list(map(lists, samplers))
        for rank, own in enumerate(slices):
            assert [i for batch in own for i in batch] == list(range(rank, n, world))
            assert all(0 < len(batch) <= size for batch in own)
            assert len(own) == len(samplers[rank])
        if size > 1 and n >= world:
            assert {len(own) for own in slices} == {-(-n // (world * size))}


def test_keep_with_drop_last_gives_only_full_steps():
    assert list(map(lists, ranks(7, 2, 2, uneven="keep", drop_last=True))) == [[[0, 2]], [[1, 3]]]


@pytest.mark.parametrize("uneven", ["pad", "keep"])
@pytest.mark.parametrize(("n", "world", "size"), [(253, 2, 126), (2, 5, 2)])
def test_every_backend_gives_a_rank_the_same_graphs(target, n, world, size, uneven):
    graphs = random_graphs(n, nodes=2, features=1)
    store = fastbatch.pack(graphs, **target)
    for rank in range(world):
        options = {"shuffle": n > 2, "rank": rank, "world_size": world, "uneven": uneven}
        expected = [pyg_batch(graphs, i) for i in fastbatch.Sampler(n, size, **options)]
        assert_same(list(fastbatch.Loader(store, size, **options)), expected)
    store.check()


def test_a_ranks_slice_runs_on_across_chunks(pack):
    sampler = fastbatch.Sampler(pack(torch.zeros(1000)), 2, True, seed=1, rank=2, world_size=3)
    order = fastbatch.permutation(1000, seed=1).tolist()
    assert torch.cat(list(sampler)).tolist() == (order + order)[2:1002:3]


def test_ranks_that_cannot_talk_agree_on_a_seed():
    seen = []
    for rank in range(3):
        torch.manual_seed(rank)
        seen += torch.cat(list(fastbatch.Sampler(30, 4, True, rank=rank, world_size=3))).tolist()
    assert sorted(seen) == list(range(30))


def test_an_idle_rank_keeps_count_of_epochs():
    busy, idle = ranks(1, 2, 4, shuffle=True, uneven="keep")
    assert (lists(busy), lists(idle)) == ([[0]], [])
    assert busy.state_dict() == idle.state_dict()
    assert busy.epoch == idle.epoch == 1


def test_with_no_group_one_process_is_the_only_rank(monkeypatch):
    loader = fastbatch.Loader(torch.arange(3), 2, distributed=True)
    assert lists(loader) == [[0, 1], [2]]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="no process group"):
        list(loader)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be from 0 to 1, not 2"),
        ({"rank": -1, "world_size": 2}, ValueError, "rank must be"),
        ({"rank": 0, "world_size": 0}, ValueError, "world_size must be"),
        ({"rank": 0}, ValueError, "both rank= and world_size="),
        ({"rank": 0, "world_size": 2, "distributed": True}, ValueError, "either"),
        ({"distributed": "yes"}, TypeError, "distributed must be"),
        ({"uneven": "wrap"}, ValueError, "uneven must be"),
        ({"rank": 0, "world_size": 9, "uneven": "drop"}, ValueError, "would drop them all"),
        ({"rank": 0, "world_size": 2, "generator": torch.Generator()}, ValueError, "same seed="),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fastbatch.Loader(torch.arange(5), 2, True, **options)
