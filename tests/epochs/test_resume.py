"""`state_dict` and `load_state_dict` of `Sampler` and `Loader`."""

import io
import itertools
import json
import random

import pytest
import torch
from oracle import assert_same

import fastbatch
from examples.data import random_graphs
from fastbatch.epochs import spans


def flat(batches):
    return [i for batch in batches for i in batch.tolist()]


def order(n, epoch, seed=1):
    return fastbatch.permutation(n, seed=seed, epoch=epoch).tolist()


def after(steps, n=20, size=4, **options):
    """The state after some steps of epoch 2."""
    sampler = fastbatch.Sampler(n, size, True, seed=1, **options)
    sampler.set_epoch(2)
    assert len(list(itertools.islice(sampler, steps))) == steps
    return sampler.state_dict()


def resumed(state, size=4, **options):
    sampler = fastbatch.Sampler(state["n"], size, True, **options)
    sampler.load_state_dict(state)
    return sampler


def test_a_loader_goes_on_with_the_batches_that_were_left(target):
    store = fastbatch.pack(random_graphs(256, nodes=2, features=1), **target)
    first, second = (fastbatch.Loader(store, 100, True) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert len(second) == 3
    assert_same([list(second), list(second)], [list(batches), list(first)])


@pytest.mark.parametrize("uneven", ["pad", "keep", "drop"])
def test_an_epoch_may_change_hands_again_and_again(uneven):
    for seed in range(150):
        draw = random.Random(seed)
        n, seen, state = draw.randint(5, 60), [], None
        while state is None or state["position"] < n:
            world, size, steps = draw.randint(1, 5), draw.randint(1, 4), draw.randint(1, 3)
            shares, states = [], []
            for rank in range(world):
                place = {"rank": rank, "world_size": world, "uneven": uneven}
                sampler = fastbatch.Sampler(n, size, True, seed=1, **place)
                if state is not None:
                    sampler.load_state_dict(state)
                shares.append(flat(itertools.islice(sampler, steps)))
                states.append(sampler.state_dict())
            state = states[0]
            assert states == [state] * world
            seen += [i for row in itertools.zip_longest(*shares) for i in row if i is not None]
        assert seen == (order(n, 0) * 2)[: len(seen)]
        assert (
            len(seen) - n in {"pad": range(world), "keep": [0], "drop": range(1 - world, 1)}[uneven]
        )


def test_a_finished_pass_resumes_empty_under_its_epoch_and_otherwise_at_the_next():
    for state in (after(5), after(3, size=6, drop_last=True)):
        assert flat(resumed(state)) == order(20, 3)
        sampler = resumed(state, size=1)
        sampler.set_epoch(2)
        assert flat(sampler) == []
        assert sampler.state_dict() == state
        assert flat(sampler) == order(20, 3)


def test_the_same_epoch_keeps_the_position_and_another_clears_it():
    sampler = resumed(after(2))
    iter(sampler)
    batches = iter(sampler)
    sampler.set_epoch(2)
    assert sampler.state_dict() == after(2)
    assert flat(batches) == order(20, 2)[8:]
    sampler.set_epoch(2)
    assert flat(sampler) == order(20, 2)
    sampler = resumed(after(2))
    sampler.set_epoch(0)
    assert flat(sampler) == order(20, 0)


ROWS = torch.arange(12)
TOKENS = fastbatch.Ragged([[i] for i in range(12)])
LOADERS = {
    "plain": lambda: fastbatch.Loader(ROWS, 2, True, seed=0),
    "sampler": lambda: fastbatch.Sampler(12, 2, True, seed=0),
    "budget": lambda: fastbatch.Loader(
        (ROWS, TOKENS), shuffle=True, seed=0, max_tokens=2, batch_transform=lambda b: b[0]
    ),
    "shards": lambda: fastbatch.ShardLoader(
        range(3), 2, True, load=ROWS.split(4).__getitem__, seed=0
    ),
    "torch's": lambda: fastbatch.Loader(
        ROWS, 2, sampler=torch.utils.data.DistributedSampler(ROWS, 1, 0)
    ),
    "with a state": lambda: fastbatch.Loader(
        ROWS, 2, sampler=fastbatch.DistributedSampler(ROWS, 1, 0)
    ),
    "our batches": lambda: fastbatch.Loader(ROWS, batch_sampler=LOADERS["sampler"]()),
}


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("steps", [3, 5])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_peek_keeps_the_loaded_position_and_a_pass_uses_it_up(kind, steps, told):
    stopped, loader = LOADERS[kind](), LOADERS[kind]()
    list(itertools.islice(batches := iter(stopped), steps))
    loader.load_state_dict(stopped.state_dict())
    next(iter(loader)), next(iter(loader))
    if told:
        loader.set_epoch(0)
    assert flat(loader) == flat(batches)
    assert flat(loader) == flat(stopped)


def test_a_peek_does_not_bring_a_finished_epoch_back():
    sampler = resumed(after(5))
    next(iter(sampler))
    sampler.set_epoch(2)
    assert flat(sampler) == []


def test_a_loop_of_peeks_gets_on():
    sampler = resumed(after(2))
    assert len({tuple(next(iter(sampler)).tolist()) for _ in range(8)}) == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["plain", "grouped", "shards", "torch's"])
def test_on_a_given_rank_the_draws_follow_manual_seed_and_the_order_does_not(kind):
    def make(seed):
        torch.manual_seed(seed)
        rows, options = ROWS.double(), {"transform": lambda x: x + torch.rand(()) / 2}
        if kind == "torch's":
            sampler = torch.utils.data.DistributedSampler(rows, 2, 1)
            return fastbatch.Loader(rows, 2, sampler=sampler, **options)
        options |= {"rank": 1, "world_size": 2}
        if kind == "shards":
            return fastbatch.ShardLoader([0], 2, True, load=lambda key: rows, **options)
        if kind == "grouped":
            options |= {"group_by_length": True, "batch_transform": lambda batch: batch[0]}
            rows = rows, TOKENS
        return fastbatch.Loader(rows, 2, True, **options)

    one, other = flat(make(1)), flat(make(2))
    assert flat(make(1)) == one != other and list(map(int, one)) == list(map(int, other))
    next(iter(stopped := make(1)))
    (loader := make(2)).load_state_dict(stopped.state_dict())
    assert flat(loader) == one[2:]


def test_the_ranks_parts_of_many_spans_cost_no_more_than_the_spans():
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            Counted.reads += 1
            return super().__getitem__(at)

    whole = Counted(range(10 * i, 10 * i + 3) for i in range(1000))
    found = spans.parts(whole, (spans.own(3000, rank, 700) for rank in range(700)))
    assert [i for part in found for span in part for i in span] == [i for s in whole for i in s]
    assert 1000 <= Counted.reads < 1700


def test_a_seed_excludes_a_generator():
    with pytest.raises(ValueError, match="Pass one of them"):
        fastbatch.Loader(ROWS, 2, True, seed=1, generator=torch.Generator())
    fastbatch.Loader(ROWS, 2, True, generator=torch.Generator()).refresh()


def test_the_state_is_of_the_latest_pass():
    sampler = fastbatch.Sampler(20, 4, True, seed=1)
    assert flat(resumed(sampler.state_dict())) == order(20, 0)
    older, newer = iter(sampler), iter(sampler)
    next(older), next(newer), next(older), iter(sampler)
    del newer
    assert flat(resumed(sampler.state_dict())) == order(20, 1)[4:]


def test_a_batch_whose_transform_raises_is_not_counted(target):
    def transform(batch):
        return batch if batch[0] < 2 else next(iter(()))

    loader = fastbatch.Loader(torch.arange(6), 2, batch_transform=transform, **target)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)
    assert loader.state_dict()["position"] == 2


def test_a_state_is_plain_values():
    sampler = fastbatch.Sampler(2**62, 4, True, seed=2**64 - 1)
    sampler.set_epoch(2**64 - 1)
    next(iter(sampler))
    state, file = sampler.state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == json.loads(json.dumps(state)) == state


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"n": 21}, ValueError, "length of the dataset is 21, but here it is 20"),
        ({"format": 2, "n": None}, ValueError, "format 2.*Upgrade"),
        ({"order": "sequential"}, ValueError, "the order is 'sequential'"),
        ({"position": 21}, ValueError, "position must be from 0 to 20"),
        ({"position": 1.0}, TypeError, "position must be an integer"),
        ({"epoch": -1}, ValueError, "epoch must be"),
        ({"seed": None}, TypeError, "seed must be"),
        ({}, ValueError, "lacks format"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_a_bad_state_changes_nothing(edit, error, message):
    loader = fastbatch.Loader(torch.arange(20), 4, True)
    loader.load_state_dict(after(1))
    with pytest.raises(error, match=message):
        loader.load_state_dict(edit and {**after(2), "seed": 5, **edit})
    assert flat(loader) == order(20, 2)[4:]
