"""`max_tokens` and `group_by_length`."""

import json
import pickle

import pytest
import torch
from oracle import assert_same

import fastbatch
from fastbatch import Loader, Ragged
from fastbatch.integrations.lightning.datamodule import DataModule

pytestmark = pytest.mark.filterwarnings("error")
ORDERS = {
    "grouped": {"batch_size": 8, "group_by_length": True},
    "budget": {"batch_size": 64, "max_tokens": 400},
    "both": {"batch_size": 64, "max_tokens": 400, "group_by_length": True},
}
orders = pytest.mark.parametrize("options", ORDERS.values(), ids=ORDERS)


def lengths(count, median=12, most=400):
    normal = torch.randn(count, generator=torch.Generator().manual_seed(0))
    return (normal.exp() * median).long().clamp(max=most)


def text(count=203, *arguments, flat=False, **padding):
    rows = [torch.ones(n, dtype=torch.int8) for n in lengths(count, *arguments).tolist()]
    return Ragged(rows, flat, **padding), range(count)


def samples_of(batches):
    return [ids.tolist() for _, ids in batches]


def joined(batches):
    return sorted(i for batch in batches for i in batch)


@orders
@pytest.mark.parametrize("shuffle", [False, True])
def test_every_sample_comes_once_in_len_batches_within_the_limits(options, shuffle):
    loader = Loader(text(pad_to_multiple_of=8), shuffle=shuffle, **options)
    epochs = [list(loader) for _ in range(4)]
    for batches in epochs:
        assert len(batches) == len(loader)
        assert joined(samples_of(batches)) == list(range(203))
        for (padded, own), ids in batches:
            assert torch.equal(own, lengths(203)[ids])
            assert len(ids) <= options["batch_size"]
            assert padded.numel() <= options.get("max_tokens", 2**30)
    first, second = ({frozenset(batch) for batch in samples_of(each)} for each in epochs[:2])
    assert len(first & second) < len(first) * 0.6 if shuffle else first == second


@pytest.mark.parametrize("options", [{"batch_size": 32}, {"batch_size": 512, "max_tokens": 16_384}])
def test_padding_is_under_a_tenth_of_the_tokens_and_batches_differ(options):
    loader = Loader(text(20_000, 100, 16_384), shuffle=True, group_by_length=True, **options)
    batches = list(loader)
    assert lengths(20_000, 100, 16_384).sum() > sum(b.padded.numel() for b, _ in batches) / 1.1
    again = set(map(frozenset, samples_of(loader)))
    assert len(again & set(map(frozenset, samples_of(batches)))) < len(batches) / 10
    longest = torch.tensor([b.padded.shape[1] for b, _ in batches]).argsort().float()
    assert torch.corrcoef(torch.stack([longest, torch.arange(len(batches))]))[0, 1].abs() < 0.2


@orders
def test_every_backend_and_path_gives_the_same_batches(options, target):
    expected = list(Loader(text(30), shuffle=True, seed=1, **options))
    loader = Loader(text(30), shuffle=True, seed=1, **options, **target)
    assert_same(list(pickle.loads(pickle.dumps(loader))), expected)
    assert_same([loader.store.collate(indices) for indices in loader.sampler], expected)


def test_the_order_of_a_seed_is_pinned():
    loader = Loader(text(12), 3, True, seed=0, group_by_length=True)
    assert samples_of(loader) == [[1, 11, 6], [3, 7, 0], [2, 5, 4], [8, 10, 9]]


@orders
@pytest.mark.parametrize("uneven", ["pad", "keep"])
def test_ranks_take_equal_steps_and_share_the_samples(options, uneven):
    store, place = fastbatch.pack(text()), {"world_size": 3, "uneven": uneven}
    loaders = [Loader(store, shuffle=True, rank=rank, **place, **options) for rank in range(3)]
    for _ in range(2):
        each = list(map(samples_of, loaders))
        assert {len(batches) for batches in each} == {len(loaders[0])}
        assert joined(batch for batches in each for batch in batches) == list(range(203))


def test_the_ranks_batches_of_a_step_are_about_equally_long():
    store = fastbatch.pack(text(2000))
    ranks = [Loader(store, 8, True, group_by_length=True, rank=r, world_size=2) for r in (0, 1)]
    steps = torch.tensor([[b.padded.shape[1] for b, _ in loader] for loader in ranks])
    assert steps.amax(0).sum() < 1.05 * steps.float().mean(0).sum()


@orders
def test_a_resumed_run_goes_on_exactly(options):
    store = fastbatch.pack(text(60))
    whole = Loader(store, shuffle=True, seed=3, **options)
    expected = samples_of(whole) + samples_of(whole)
    for steps in range(1, len(whole) + 1):
        first, second = (Loader(store, shuffle=True, seed=seed, **options) for seed in (3, 4))
        seen = samples_of(batch for _, batch in zip(range(steps), first, strict=False))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        while len(seen) < len(expected):
            seen += samples_of(second)
        assert seen == expected


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 500}])
def test_resuming_with_other_sizes_and_ranks_loses_and_repeats_nothing(budget):
    store, state, seen, padded = fastbatch.pack(text(900)), None, [], 0
    for size, ranks, steps in (8, 1, 9), (5, 3, 4), (5, 3, 2), (7, 2, 999):
        for rank in range(ranks):
            place = {"rank": rank, "world_size": ranks}
            loader = Loader(store, size, True, seed=0, group_by_length=True, **place, **budget)
            if state is not None:
                loader.load_state_dict(state)
            batches = [batch for _, batch in zip(range(steps), loader, strict=False)]
            seen += samples_of(batches)
            padded += sum(batch.padded.numel() for batch, _ in batches)
        state = loader.state_dict()
    assert joined(seen) == list(range(900))
    assert padded < 1.15 * lengths(900).sum()
    assert (state["position"], len(state["groupings"])) == (900, 3)


def test_drop_last_drops_other_samples_in_each_epoch_and_not_the_longest():
    loader = Loader(text(), 8, True, seed=0, drop_last=True, group_by_length=True)
    epochs = [samples_of(loader) for _ in range(3)]
    assert {(len(each), *set(map(len, each))) for each in epochs} == {(len(loader), 8)} == {(25, 8)}
    assert set(joined(batch for each in epochs for batch in each)) == set(range(203))
    assert loader.state_dict()["position"] == 203


def test_weighted_draws_are_grouped_too():
    weights = (torch.arange(203) < 50).double()
    loader = Loader(text(), 8, weights=weights, num_samples=99, group_by_length=True)
    drawn = joined(batches := samples_of(loader))
    assert (len(drawn), len(batches)) == (99, len(loader))
    assert drawn[-1] < 50


@pytest.mark.parametrize("grouped", [False, True])
def test_flat_sequences_count_by_their_sum(grouped):
    loader = Loader(text(flat=True), 203, True, max_tokens=400, group_by_length=grouped)
    sizes = [len(batch.values) for batch, _ in loader]
    assert max(sizes) <= 400
    assert sum(sizes) == lengths(203).sum() > 250 * len(sizes)


def test_each_padded_key_keeps_to_the_budget():
    samples = [{"a": [1] * n, "b": [1] * (10 - n)} for n in range(10)]
    for batch in Loader(samples, 10, pad_values={"a": 0, "b": 0}, max_tokens=20):
        assert max(batch["a"].numel(), batch["b"].numel()) <= 20


def test_the_datamodule_passes_them_on_but_predicts_in_order():
    data = DataModule(text(), text(), predict=text(), seed=0, **ORDERS["both"])
    expected = samples_of(Loader(text(), shuffle=True, seed=0, **ORDERS["both"]))
    assert samples_of(data.train_dataloader()) == expected
    assert [i for batch in samples_of(data.predict_dataloader()) for i in batch] == list(range(203))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Ragged([[1], [1] * 9]), {"max_tokens": 8}, "sample 1 has 9 tokens, but max_tokens=8"),
        (Ragged([[1]], pad_to_multiple_of=8), {"max_tokens": 7}, "8 tokens once it is padded"),
        (torch.ones(2, 2), {"max_tokens": 8}, "max_tokens is for sequences"),
        (torch.ones(2, 2), {"group_by_length": True}, "group_by_length is for sequences"),
        (Ragged([[1]]), {"group_by_length": True, "sampler": [0]}, "excludes group_by_length"),
        (Ragged([[1]]), {"max_tokens": 8, "group_by_length": True, "drop_last": True}, "drop_last"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(data, 4, **options)
