import pytest
import torch
from oracle import is_interpreted

import fastbatch


def p_value(counts, expected, freedom):
    statistic = ((counts.double() - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor(freedom / 2).double(), statistic / 2))


def assert_uniform(counts, freedom):
    """Two-sided: counts that are too even betray a pattern as well."""
    assert 1e-4 < p_value(counts, counts.double().mean(), freedom) < 1 - 1e-4


def test_every_small_size_is_a_bijection():
    for n in range(2001):
        order = fastbatch.permutation(n, seed=n, epoch=3)
        assert torch.equal(order.sort().values, torch.arange(n)), n


@pytest.mark.parametrize("n", [65_537, 2**22 + 1])
def test_sizes_just_past_a_power_of_two_are_bijections(n):
    assert torch.equal(fastbatch.permutation(n, seed=1).sort().values, torch.arange(n))


@pytest.mark.parametrize(
    "n", [1, 2, 7, 255, 256, 257, 2000, 65_537, 2**32, 2**32 + 1, 2**61 + 1, 2**62]
)
def test_every_backend_gives_one_order(target, n):
    count = min(n, 300 if is_interpreted(target) else 70_000)
    options = {"seed": 2**64 - 1, "epoch": 2**63, "start": n - count}
    order = fastbatch.permutation(n, **options, **target)
    assert (order.dtype, order.device.type) == (torch.int64, target["device"])
    other = "torch" if target["backend"] == "cpu" else "cpu"
    assert torch.equal(order.cpu(), fastbatch.permutation(n, **options, backend=other))
    assert len(order.unique()) == count
    assert int(order.min()) >= 0
    assert int(order.max()) < n


@pytest.mark.parametrize("n", [2, 3, 5, 16, 100, 256, 257])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_each_sample_is_equally_likely_at_each_position(n, varied):
    runs = [fastbatch.permutation(n, **{"seed": 0, varied: run}) for run in range(4000)]
    counts = torch.bincount((torch.stack(runs) + n * torch.arange(n)).flatten(), minlength=n * n)
    # A permutation matrix's fixed margins stretch the statistic by n / (n - 1).
    scale = (n - 1) / n
    assert 1e-4 < p_value(counts * scale, len(runs) / n * scale, (n - 1) ** 2) < 1 - 1e-4


def test_all_orders_of_five_samples_are_equally_likely():
    runs = torch.stack([fastbatch.permutation(5, seed=seed) for seed in range(12_000)])
    counts = runs.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 120
    assert_uniform(counts, 119)


@pytest.mark.parametrize("n", [17, 256, 300, 1000])
def test_the_step_between_neighbours_is_uniform(n):
    runs = torch.stack([fastbatch.permutation(n, seed=seed) for seed in range(2000)])
    assert_uniform(torch.bincount((runs.diff() % n).flatten(), minlength=n)[1:], n - 2)


@pytest.mark.parametrize("n", [2**22 + 1, 3_500_000_000, 2**62])
@pytest.mark.parametrize("lag", [1, 2048])
def test_neighbours_in_one_large_epoch_are_independent(n, lag):
    order = fastbatch.permutation(n, seed=5, count=200_000)
    for bucket in (order % 32, (order.double() / n * 32).long().clamp(max=31)):
        first, second = bucket[: 200_000 // (2 * lag) * 2 * lag].view(-1, 2, lag).unbind(1)
        assert_uniform(torch.bincount((first * 32 + second).flatten(), minlength=1024), 1023)


def test_seed_and_epoch_do_not_trade_off():
    pairs = [(seed, epoch) for seed in range(20) for epoch in range(20)]
    orders = {tuple(fastbatch.permutation(50, seed=s, epoch=e).tolist()) for s, e in pairs}
    assert len(orders) == len(pairs)


def test_a_slice_is_that_part_of_the_whole(target):
    whole = fastbatch.permutation(1000, seed=3)
    for start, count in [(0, 0), (1, 1), (300, 513), (1000, 0)]:
        part = fastbatch.permutation(1000, seed=3, start=start, count=count, **target)
        assert torch.equal(part.cpu(), whole[start : start + count])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n": -1}, ValueError),
        ({"n": 2**62 + 1}, ValueError),
        ({"n": 5.0}, TypeError),
        ({"seed": -1}, ValueError),
        ({"seed": 2**64}, ValueError),
        ({"seed": None}, TypeError),
        ({"epoch": True}, TypeError),
        ({"start": 6}, ValueError),
        ({"count": 6}, ValueError),
        ({"backend": "cuda"}, ValueError),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} must"):
        fastbatch.permutation(**{"n": 5, "seed": 0, **options})
