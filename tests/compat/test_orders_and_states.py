"""The orders that seeds give, and loader states as they are spelled."""

import hashlib
import pickle

import torch

import fastbatch


def shards(sizes, *arguments, **options):
    """A loader of the numbers from 0, in shards of these sizes."""
    keys, rows = range(len(sizes)), torch.arange(sum(sizes)).split(sizes)
    return fastbatch.ShardLoader(keys, *arguments, load=rows.__getitem__, lengths=sizes, **options)


def flat(batches):
    return torch.cat(list(batches)).tolist()


def test_the_order_never_changes(target):
    """Users' runs depend on these numbers. A change that alters them is a bug."""

    def order(n, **options):
        return fastbatch.permutation(n, **options, **target).tolist()

    assert order(10, seed=0) == [8, 6, 4, 0, 7, 5, 1, 9, 3, 2]
    assert order(3_500_000_000, seed=1, epoch=2, start=3_000_000_000, count=3) == [
        2716085245,
        2317125780,
        423166299,
    ]
    assert order(2**62, seed=2**64 - 1, epoch=2**64 - 1, count=2) == [
        755672825663356388,
        3901161016601237344,
    ]
    digest = hashlib.sha256(str(order(4110, seed=42, epoch=7)).encode()).hexdigest()
    assert digest[:16] == "d1d4ce15959f3ef5"


def test_weighted_draws_never_change():
    sampler = fastbatch.Sampler(4, 12, weights=[1, 2, 3, 4], num_samples=12, seed=7)
    assert flat(sampler) == [3, 3, 3, 2, 3, 0, 3, 2, 0, 2, 2, 3]


def test_the_order_of_shards_never_changes():
    assert flat(shards([3, 4, 2], 4, True, seed=1)) == [6, 4, 3, 5, 7, 8, 1, 0, 2]


def test_a_state_of_format_1_resumes_far_into_billions():
    state = {"format": 1, "order": "shuffled", "n": 3_500_000_000, "length": 3_500_000_000}
    state |= {"seed": 7, "epoch": 4, "position": 3_000_000_000}
    sampler = fastbatch.Sampler(3_500_000_000, 4, True)
    sampler.load_state_dict(state)
    expected = fastbatch.permutation(3_500_000_000, seed=7, epoch=4, start=3 * 10**9, count=4)
    assert torch.equal(next(iter(sampler)), expected)


def test_a_state_of_shards_of_format_1_loads():
    state = {"format": 1, "order": "sequential shards", "shards": 2, "n": 10}
    state |= {"names": 2915419017, "lengths": 3443895691}
    state |= {"seed": 0, "epoch": 3, "shard": 0, "position": 2, "cuts": [[2, 1]]}
    loader = shards([4, 6], 4)
    loader.load_state_dict(state)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader) == [3, 4, 5, 7, 8, 9]
