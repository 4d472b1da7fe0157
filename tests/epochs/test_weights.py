import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from oracle import assert_same, pyg_batch

import fastbatch
from examples.data import random_graphs


def draws(weights, count, seed=1):
    sampler = fastbatch.Sampler(len(weights), 4096, weights=weights, num_samples=count, seed=seed)
    return torch.cat(list(sampler))


@pytest.mark.parametrize("scale", [1.0, 1e307, 2.0**-1070])
def test_draws_follow_the_weights(scale):
    shares = np.array([0, 1, 0, 0, 5, 2, 8, 0])
    counts = draws(shares * scale, 200_000).bincount(minlength=8).numpy()
    assert not counts[shares == 0].any()
    assert scipy.stats.chisquare(counts[shares > 0], shares[shares > 0] * 12_500).pvalue > 1e-3


def test_draws_are_independent():
    first, second = draws([1] * 16, 400_000).view(-1, 2).T
    assert scipy.stats.chisquare((first * 16 + second).bincount()).pvalue > 1e-3
    # With replacement, a share of 1/e is missed.
    assert len(draws(torch.ones(100_000), 100_000).unique()) == pytest.approx(63_212, abs=500)


def test_past_the_limit_of_multinomial_light_samples_keep_their_chance():
    n = 2**24 + 1000
    weights = torch.ones(n)
    weights[0] = n - 1  # a float32 running sum would not move after this
    drawn = draws(weights, 2_000_000)
    assert (drawn == 0).float().mean() == pytest.approx(0.5, abs=0.002)
    assert (drawn >= 2**24).sum() == pytest.approx(60, abs=30)
    assert (drawn % 2).float().mean() == pytest.approx(0.25, abs=0.002)


def test_every_backend_draws_the_same_graphs(target):
    graphs, weights = random_graphs(12, nodes=3), [3, 0, 1, 2, 0, 9, 1]
    store = fastbatch.pack(graphs, **target).subset(range(5, 12))
    on_device = torch.tensor(weights, device=store.device)
    loader = fastbatch.Loader(store, 8, weights=on_device, num_samples=11, seed=1)
    assert_same(list(loader), [pyg_batch(graphs, i + 5) for i in draws(weights, 11).split(8)])
    store.check()


def test_ranks_share_one_run_of_draws_and_resume_it():
    options = {"weights": torch.rand(9), "num_samples": 40, "seed": 1}
    whole = draws(options["weights"], 40).tolist()
    first = fastbatch.Sampler(9, 4, rank=1, world_size=2, **options)
    assert torch.cat(list(itertools.islice(first, 2))).tolist() == whole[1:16:2]
    second = fastbatch.Sampler(9, 5, rank=0, world_size=3, **options)
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == whole[16::3]
    assert torch.cat(list(second)).tolist() != whole[::3]
    with pytest.raises(ValueError, match="the order is 'weighted'"):
        fastbatch.Sampler(9, 4, True).load_state_dict(first.state_dict())


def test_the_users_weights_are_left_alone():
    weights = torch.tensor([1.0, 3.0], dtype=torch.float64)
    sampler = fastbatch.Sampler(2, 2, weights=weights)
    assert (weights.tolist(), len(sampler)) == ([1, 3], 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1, -1, 1]}, ValueError, r"weights\[1\] is -1.0"),
        ({"weights": [1, 1, float("nan")]}, ValueError, r"weights\[2\] is nan"),
        ({"weights": [float("inf"), 1, 1]}, ValueError, r"weights\[0\] is inf"),
        ({"weights": torch.zeros(3)}, ValueError, "All weights are zero"),
        ({"weights": [1, 1]}, ValueError, r"shape \[2\], but there are 3"),
        ({"weights": ["a", "b", "c"]}, TypeError, "real numbers"),
        ({"weights": torch.ones(3, dtype=torch.cfloat)}, TypeError, "real numbers"),
        ({"weights": [1, 1, 1], "num_samples": 0}, ValueError, "num_samples must be"),
        ({"num_samples": 2}, ValueError, "Pass weights="),
    ],
)
def test_bad_weights(options, error, message):
    with pytest.raises(error, match=message):
        fastbatch.Loader(torch.arange(3), **options)
