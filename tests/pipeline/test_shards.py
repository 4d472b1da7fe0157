"""`ShardLoader`: its batches, ranks and state. test_prefetch.py has its thread and its memory."""

import io
import itertools
import random

import numpy as np
import pytest
import schemas
import torch
from oracle import assert_owned, assert_same, is_interpreted, pyg_batch, torch_batch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data

import fastbatch
from fastbatch import ShardLoader

LENGTHS = [5, 0, 11, 1, 2, 0, 7]


class Numbers:
    """Shards of consecutive integers. It notes which it has loaded."""

    def __init__(self, lengths=LENGTHS):
        self.lengths, self.loaded = lengths, []

    def __call__(self, key):
        self.loaded.append(key)
        return torch.arange(self.lengths[key]) + sum(self.lengths[:key])

    def loader(self, size, shuffle=True, known=True, **options):
        options = {"seed": 1, "lengths": self.lengths if known else None, **options}
        return ShardLoader(range(len(self.lengths)), size, shuffle, load=self, **options)

    def shard_of(self, sample):
        return int(np.searchsorted(np.cumsum(self.lengths), sample, "right"))


def flat(batches):
    return [i for batch in batches for i in batch.tolist()]


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 4, 13, 30])
def test_batches_are_full_across_shards(size, drop_last, known, prefetch):
    loader = Numbers().loader(size, False, known, drop_last=drop_last, prefetch=prefetch)
    stock = list(torch.utils.data.DataLoader(torch.arange(26), size, drop_last=drop_last))
    assert_same(list(loader), stock)
    if known:
        assert (len(loader), len(loader.dataset)) == (len(stock), 26)
    else:
        with pytest.raises(TypeError, match="Pass lengths="):
            len(loader)


def test_each_epoch_shuffles_the_shards_and_each_shard():
    shards = Numbers([20] * 6)
    loader = shards.loader(7, lengths=20)
    first, second = (torch.tensor(flat(loader)).view(6, 20) for _ in range(2))
    for epoch, order in enumerate((first, second)):
        turns = fastbatch.permutation(6, seed=1, epoch=epoch)
        assert torch.equal(order.sort().values, torch.arange(120).view(6, 20)[turns])
    assert len({tuple(row) for row in (torch.cat([first, second]) % 20).tolist()}) == 12
    assert flat(shards.loader(3, known=False)) == first.flatten().tolist()


@pytest.mark.parametrize("family", ["dense", "graphs", "hetero"])
def test_batches_across_shards_are_the_stock_loaders(target, family):
    """Shards of one sample or two differ the most in which levels they share."""
    for seed in range(2 if is_interpreted(target) else 4 if target["backend"] == "triton" else 50):
        data, other = getattr(schemas, family)(seed)
        samples, options = (other, {}) if family == "dense" else (data, other)
        stock, rng = torch_batch if family == "dense" else pyg_batch, random.Random(seed)
        count = min(len(samples), 6 if target["backend"] == "triton" else 20)
        cuts = sorted({0, count, *(rng.randrange(count) for _ in range(count // 2))})
        keys, size = list(itertools.starmap(slice, itertools.pairwise(cuts))), rng.randint(2, 5)
        batches = list(ShardLoader(keys, size, load=samples.__getitem__, **options, **target))
        assert_same(
            batches, [stock(samples, i, **options) for i in torch.arange(count).split(size)]
        )
        assert_owned(batches, target["device"])


def test_saved_shards_serve_every_backend(target, tmp_path):
    pytest.importorskip("safetensors")
    graphs = [Data(x=torch.full((1 + i % 3, 1), i), name=str(i)) for i in range(512)]
    store, paths = fastbatch.pack(graphs), [tmp_path / name for name in "abc"]
    for path, rows in zip(paths, [range(256), [], range(256, 512)], strict=True):
        store.subset(rows).save(path)
    seen = []
    for rank in range(3):
        for batch in ShardLoader(
            paths, 100, True, rank=rank, world_size=3, uneven="keep", **target
        ):
            seen += (indices := list(map(int, batch.name)))
            assert_same(batch, pyg_batch(graphs, indices))
    assert sorted(seen) == list(range(512))


def test_a_narrow_index_cannot_wrap_across_shards():
    graph = Data(num_nodes=200, edge_index=torch.tensor([[0], [199]], dtype=torch.uint8))
    with pytest.raises(ValueError, match="shifted to 399"):
        list(ShardLoader(["a", "b"], 2, load=lambda key: [graph]))


@pytest.mark.parametrize("uneven", ["pad", "drop", "keep"])
@pytest.mark.parametrize("lengths", [LENGTHS, [25], [1, 1], [40, 3, 3, 3]])
def test_ranks_take_equal_contiguous_spans_and_load_only_those(lengths, uneven):
    n, whole = sum(lengths), flat(Numbers(lengths).loader(3))
    for world, size in itertools.product([2, 3, 5], [2, 4]):
        if n < world and uneven == "drop":
            continue
        steps, at = set(), 0
        for rank in range(world):
            shards = Numbers(lengths)
            loader = shards.loader(size, rank=rank, world_size=world, uneven=uneven)
            batches = list(loader)
            seen, count = flat(batches), n // world + (rank < n % world)
            span, at = whole[at : at + count], at + count
            assert len(seen) == {"pad": -(-n // world), "drop": n // world, "keep": count}[uneven]
            assert seen[:count] == span[: len(seen)]
            assert sorted(k for k in shards.loaded if lengths[k]) == sorted(
                set(map(shards.shard_of, seen))
            )
            assert len(batches) == len(loader)
            steps.add(len(batches))
        assert len(steps) == 1 or n < world


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("size", [1, 4, 5])
def test_resume_gives_the_same_batches_and_loads_no_finished_shard(size, known):
    loader = Numbers().loader(size, known=known)
    stops = [(batch, loader.state_dict()) for batch in loader]
    batches, later = [batch for batch, _ in stops], list(loader)
    for done, (_, state) in enumerate(stops, 1):
        torch.save(state, file := io.BytesIO())
        file.seek(0)
        shards = Numbers()
        resumed = shards.loader(size, known=known, seed=2)
        resumed.load_state_dict(torch.load(file, weights_only=True))
        resumed.set_epoch(0)
        assert_same(list(resumed), batches[done:])
        assert {k for k in shards.loaded if LENGTHS[k]} == set(
            map(shards.shard_of, flat(batches[done:]))
        )
        assert_same(list(resumed), later)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(loader)


@pytest.mark.parametrize("uneven", ["pad", "keep"])
def test_an_epoch_may_change_hands_again_and_again(uneven):
    for seed in range(60):
        draw = random.Random(seed)
        lengths = [draw.choice([0, 1, 4, 19]) for _ in range(4)] + [6]
        first = Numbers(lengths).loader(2, known=False, prefetch=0)
        seen, state = flat(itertools.islice(first, 1)), first.state_dict()
        while state["shard"] < 5:
            world, size, steps = draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 2)
            states = []
            for rank in range(world):
                loader = Numbers(lengths).loader(
                    size, rank=rank, world_size=world, uneven=uneven, prefetch=0
                )
                loader.load_state_dict(state)
                seen += flat(itertools.islice(loader, steps))
                states.append(loader.state_dict())
            state = states[0]
            assert states == [state] * world
        assert set(seen) == set(range(sum(lengths)))
        assert len(seen) - sum(lengths) < (world if uneven == "pad" else 1)


def test_a_state_follows_shards_to_another_folder_but_not_to_another_order():
    def loader(*keys):
        return ShardLoader(keys, 2, load=id, lengths=4)

    state = loader("/old/a/data", "/old/b/data").state_dict()
    loader("new/place/a/data", "new/place/b/data").load_state_dict(state)
    with pytest.raises(ValueError, match="shards' names, in their order"):
        loader("/old/b/data", "/old/a/data").load_state_dict(state)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"shards": 3}, "number of shards is 3"),
        ({"n": 27}, "length of the dataset is 27"),
        ({"lengths": 1}, "shards' lengths"),
        ({"order": "shuffled"}, "the order is"),
        ({"shard": 8}, "shard must be"),
        ({"position": 27}, "position must be"),
        ({"cuts": [[2, 14]]}, "taken must be from 1 to 13"),
    ],
)
def test_a_bad_state_changes_nothing(edit, message):
    loader = Numbers().loader(4)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**loader.state_dict(), "seed": 9, **edit})
    assert flat(loader) == flat(Numbers().loader(4))


@pytest.mark.parametrize(
    "empty",
    [
        [],
        torch.zeros(0, 9),
        (np.zeros(0), torch.zeros(0)),
        {"x": []},
        TensorDataset(torch.zeros(0)),
    ],
)
def test_an_empty_shard_of_any_kind_is_passed_over(empty):
    assert flat(ShardLoader([empty, torch.arange(3), empty], 2, load=lambda data: data)) == [
        0,
        1,
        2,
    ]
    assert list(ShardLoader([empty], 2, load=lambda data: data)) == []


@pytest.mark.parametrize(
    ("second", "lengths", "message"),
    [
        ({"x": torch.zeros(4, 2)}, [4, 5], "it has 4 samples, but 5 were stated"),
        ({"x": torch.zeros(4, 2)}, [4, 0], "it has 4 samples, but 0 were stated"),
        ([], 4, "it has 0 samples, but 4"),
        ({"x": torch.zeros(4, 3)}, 4, r"schema is not that of shard 'a'.*\[\*, 3\], not"),
        ({"x": torch.zeros(4, 2).long()}, 4, "torch.int64"),
        ({"y": torch.zeros(4, 2)}, 4, r"has \['y'\], not \['x'\]"),
        ((torch.zeros(4, 2),), 4, "is list, not dict"),
        ({"x": [], "y": torch.zeros(4)}, None, "empty"),
    ],
)
def test_a_shard_that_differs_is_named(second, lengths, message):
    shards = {"a": {"x": torch.zeros(4, 2)}, "b": second}
    with pytest.raises(ValueError, match=f"Shard 'b'.*{message}"):
        list(ShardLoader(shards, 2, load=shards.get, lengths=lengths))


@pytest.mark.parametrize(
    ("shards", "options", "error", "message"),
    [
        ("folder", {}, TypeError, "list of paths"),
        ([], {}, ValueError, "no shards"),
        ([1], {}, TypeError, "Pass load="),
        ([1], {"load": 1}, TypeError, "callable"),
        ([1], {"load": id, "lengths": [1, 2]}, ValueError, "list of 1"),
        ([1], {"load": id, "lengths": -1}, ValueError, "lengths must be"),
        ([1], {"load": id, "prefetch": -1}, ValueError, "prefetch must be"),
        ([1], {"load": id, "rank": 0, "world_size": 2}, TypeError, "Shard 1 failed.*be packed"),
        ([1], {"load": id, "sampler": [0]}, TypeError, "unexpected arguments: sampler"),
        ([1], {"load": range, "weights": [1, 1]}, ValueError, r"shape \[2\], but there are 1 sa"),
    ],
)
def test_bad_arguments(shards, options, error, message):
    with pytest.raises(error, match=message):
        ShardLoader(shards, 2, **options)


@pytest.mark.parametrize("lengths", [[9], [4, 0, 3], [1, 1, 1, 1, 1]])
@pytest.mark.parametrize(("world", "size"), [(2, 4), (2, 1), (3, 1), (4, 2)])
def test_a_resumed_rank_pads_with_the_same_sample(lengths, world, size):
    for rank in range(world):
        loader, resumed = (Numbers(lengths).loader(size, rank=rank, world_size=world) for _ in "ab")
        stops = [(batch, loader.state_dict()) for batch in loader]
        for done, (_, state) in enumerate(stops[:-1], 1):
            resumed.load_state_dict(state)
            assert flat(resumed) == flat(batch for batch, _ in stops[done:])


def test_ranks_count_the_shards_themselves(capsys, monkeypatch):
    monkeypatch.setattr("fastbatch.sources.progress._SLOW_SECONDS", 0)
    for rank in range(3):
        counting, told = Numbers(), Numbers().loader(4, rank=rank, world_size=3)
        loader = counting.loader(4, known=False, rank=rank, world_size=3)
        assert counting.loaded == list(range(len(LENGTHS)))
        assert (len(loader), len(loader.dataset)) == (len(told), sum(LENGTHS))
        assert_same(list(loader), list(told))
        assert loader.state_dict() == told.state_dict()
    assert "Counting samples [####################] 7/7 shards" in capsys.readouterr().err


def test_one_rank_goes_on_from_the_state_of_several_with_no_lengths():
    ranks = [Numbers().loader(3, known=False, rank=rank, world_size=2) for rank in (0, 1)]
    seen = flat(next(iter(loader)) for loader in ranks)
    (alone := Numbers().loader(3, known=False)).load_state_dict(ranks[0].state_dict())
    assert sorted(seen + flat(alone)) == list(range(sum(LENGTHS)))


def test_a_shard_must_keep_the_length_that_was_counted():
    shards = Numbers([4, 4])
    loader = shards.loader(2, False, known=False, rank=0, world_size=2)
    shards.lengths = [5, 4]
    with pytest.raises(ValueError, match="5 samples, but 4 were counted before"):
        list(loader)


def test_the_sampler_tells_the_lengths_once_they_are_known():
    given, counted = (ShardLoader([2, 3], 2, load=range, lengths=n) for n in ([2, 3], None))
    assert (given.sampler.lengths, counted.sampler.lengths) == ([2, 3], None)
    counted.load_state_dict({**given.state_dict(), "cuts": [[1, 2]]})
    assert counted.sampler.lengths == [2, 3]


def test_an_edit_of_the_weights_shows_in_the_next_pass():
    weights, loaded = torch.tensor([1.0, 0, 0, 0]), []
    load = lambda first: loaded.append(first) or torch.arange(first, first + 2)  # noqa: E731
    loader = ShardLoader([0, 2], 4, load=load, lengths=2, weights=weights, num_samples=3)
    assert ([batch.tolist() for batch in loader], loaded) == ([[0, 0, 0]], [0])
    weights[:] = weights.flip(0)
    assert ([batch.tolist() for batch in loader], loaded) == ([[3, 3, 3]], [0, 2])


def test_weights_that_do_not_fit_shards_that_are_counted_late_always_raise():
    loader = ShardLoader([2, 3], 2, load=range, weights=[1] * 7, distributed=True)
    for use in len, list, len:
        with pytest.raises(ValueError, match=r"shape \[7\], but there are 5"):
            use(loader)
