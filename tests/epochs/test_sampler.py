import copy
import pickle

import pytest
import torch
from oracle import DEVICE

import fastbatch
from fastbatch.base import host_indices


def order(sampler):
    return torch.cat(list(sampler)).tolist()


def expected(n, epoch, seed=1):
    return fastbatch.permutation(n, seed=seed, epoch=epoch).tolist()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("n", "size"), [(1, 1), (10, 3), (10, 5), (3, 2**62), (700, 300), (300, 2)]
)
def test_batches_are_consecutive_slices_of_the_permutation(pack, n, size, drop_last):
    store = pack(torch.zeros(n))
    sampler = fastbatch.Sampler(store, size, shuffle=True, seed=1, drop_last=drop_last)
    whole = expected(n, 0)
    slices = [whole[i : i + size] for i in range(0, n, size) if not drop_last or i + size <= n]
    batches = list(sampler)
    assert [batch.tolist() for batch in batches] == slices
    assert len(sampler) == len(slices)
    assert all((b.dtype, b.device) == (torch.int64, store.device) for b in batches)


def test_without_shuffle_the_order_is_plain(pack):
    sampler = fastbatch.Sampler(pack(torch.zeros(600)), 256)
    assert order(sampler) == order(sampler) == list(range(600))


def test_each_pass_that_delivers_uses_up_an_epoch():
    sampler = fastbatch.Sampler(50, 8, shuffle=True, seed=1)
    iter(sampler)
    assert order(sampler) == expected(50, 0)
    assert next(iter(sampler)).tolist() == expected(50, 1)[:8]
    assert order(sampler) == expected(50, 2)


def test_set_epoch_counts_until_the_first_batch():
    sampler = fastbatch.Sampler(50, 8, shuffle=True, seed=1)
    batches = iter(sampler)
    sampler.set_epoch(2**64 - 1)
    first = next(batches)
    assert order(sampler) == expected(50, 0)
    sampler.set_epoch(7)
    assert order([first, *batches]) == expected(50, 2**64 - 1)
    assert order(sampler) == expected(50, 7)


def test_iterators_are_independent():
    sampler = fastbatch.Sampler(1000, 3, shuffle=True, seed=1)
    first, second = zip(*zip(sampler, sampler, strict=True), strict=True)
    assert (order(first), order(second)) == (expected(1000, 0), expected(1000, 1))


@pytest.mark.device
def test_the_seed_comes_from_torch():
    def draw(global_seed, **options):
        torch.manual_seed(global_seed)
        return order(fastbatch.Sampler(50, 8, shuffle=True, **options))

    assert draw(1) == draw(1) != draw(2)
    private = [draw(s, generator=torch.Generator(DEVICE).manual_seed(3)) for s in (1, 2)]
    assert private[0] == private[1]
    state = torch.get_rng_state()
    order(fastbatch.Sampler(50, 8, shuffle=True, seed=0))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.device
def test_billions_of_samples_take_no_memory():
    sampler = fastbatch.Sampler(3_500_000_000, 1280, shuffle=True, seed=1, device="auto")
    first = next(iter(sampler))
    assert len(sampler) == 2_734_375
    assert first.untyped_storage().nbytes() < 2**18
    assert torch.equal(first.cpu(), fastbatch.permutation(3_500_000_000, seed=1, count=1280))


def test_editing_one_batch_of_indices_breaks_no_backward_through_another():
    first, second = fastbatch.Sampler(4, 2)
    weight = torch.ones(4, requires_grad=True)
    loss = weight[first].sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 0, 0]


def test_indices_are_plain_tensors_that_leave_nothing_behind():
    before = len(host_indices._known)
    batches = list(fastbatch.Sampler(fastbatch.pack(torch.zeros(100)), 10))
    assert b"fastbatch" not in pickle.dumps(batches)
    del batches
    assert len(host_indices._known) <= before


def test_a_copy_goes_on_from_the_same_epoch(pack):
    sampler = fastbatch.Sampler(pack(torch.zeros(300)), 200, shuffle=True, seed=1)
    next(iter(sampler))
    for clone in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert order(clone) == expected(300, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((5, 0), ValueError, "batch_size must be from 1"),
        ((5, None), TypeError, "batch_size must be an integer"),
        ((-1, 1), ValueError, "n must be"),
        ((torch.zeros(5), 1), TypeError, r"fastbatch\.pack"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fastbatch.Sampler(*arguments)
