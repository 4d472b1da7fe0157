"""Real gloo runs, of 47 samples: on 2 ranks until they are killed, and then on more."""

import itertools

import pytest
from launch import run_ranks


def dealt(shares):
    """The ranks' batches of one epoch, back in the epoch's order. All take as many steps."""
    rows = (itertools.zip_longest(*step) for step in zip(*shares, strict=True))
    return [i for row in itertools.chain(*rows) for i in row if i is not None]


def assert_one_epoch(order, padding=1):
    assert sorted(order[:47]) == list(range(47))
    assert order[47:] == order[:padding]


def test_plain_ddp(tmp_path):
    two = run_ranks(2, "ddp", tmp_path, killed=True)
    again, three = (run_ranks(count, "ddp", tmp_path) for count in (2, 3))
    for ranks in (two, three):
        for name in ("early", "items", "edited"):
            assert_one_epoch(dealt([rank[name] for rank in ranks]))
        assert len({len(rank["budget"]) for rank in ranks}) == 1
        assert sorted(i for r in ranks for batch in r["budget"] for i in batch) == list(range(47))
        assert dealt([rank["keep"] for rank in ranks]) == list(range(13))
        for rank in ranks:
            assert rank["state"] == ranks[0]["state"]
            assert rank["whole"] == [list(range(47))]
            assert rank["one sample"] == [[0]]
            for name in ("untold", "early, untold", "untold sampler"):
                assert "distributed=False" in rank[name]
            assert "Ranks 0 and 1 differ in the number of samples" in rank["lengths"]
            assert "Ranks 0 and 1 differ in seed" in rank["seeds"]
            assert "its own, pass distributed=False" in rank["own seeds"]
            assert "its own, pass distributed=False" in rank["own seeds, early"]
            told, *learned = rank["lengths learned"]
            assert learned == [told, told]
        assert [r["counted"] for r in ranks] == [
            [*range(i, 4, len(ranks))] for i in range(len(ranks))
        ]
        assert "Another rank could not load a shard" in ranks[0]["bad shard"]
        assert "Shard 'x' failed" in ranks[1]["bad shard"]
    before, after = (
        [dealt([r["epochs"][e] for r in run]) for e in range(3)] for run in (two, three)
    )
    assert (len(before[1]), after[0]) == (16, [])
    assert_one_epoch(before[0])
    assert_one_epoch(before[1] + after[1], padding=2)
    assert_one_epoch(after[2])
    assert before[0] != after[2]
    # The same runs, on shards of 30, 0, 4 and 13 samples.
    for killed, resumed in zip(two, again, strict=True):
        pairs = zip(killed["shards"], resumed["shards"], strict=True)
        assert [first + second for first, second in pairs] == killed["unbroken"]
        assert "differ in the shards' names" in killed["shard order"]
    seen = [i for run in (two, three) for i in dealt([rank["shards"][1] for rank in run])]
    assert (set(seen), len(seen)) == (set(range(47)), 49)


def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    two = run_ranks(2, "trainer", tmp_path, "2", killed=True)
    three = run_ranks(3, "trainer", tmp_path, "3")

    def epoch(ranks, name, number):
        return dealt([[b for e, b in rank[name]["seen"] if e == number] for rank in ranks])

    for ranks in (two, three):
        for name in ("plain", "module"):
            for number in range(3):
                assert_one_epoch(epoch(ranks, name, number))
        assert set(epoch(ranks, "shards", 1)) == set(range(47))
        for name in ("plain", "module", "shards"):
            for rank in ranks:
                assert rank[f"{name}, resumed"]["seen"] == rank[name]["seen"][7:]
                assert rank[f"{name}, resumed"]["weight"] == ranks[0][name]["weight"]
        evaluated = [i for rank in ranks for i in rank["module"]["evaluated"]]
        assert sorted(evaluated) == sorted(list(range(13)) * 3)
        assert all(rank["tiny"]["evaluated"] == [0] * 3 for rank in ranks)
        assert {i for rank in ranks for i in rank["singly"]["evaluated"]} == set(range(5))
    assert len(epoch(two, "run", 1)) == 32
    assert_one_epoch(epoch(two, "run", 1) + epoch(three, "run", 1), padding=0)
    assert_one_epoch(epoch(three, "run", 2))
    assert sum(len(rank["run"]["evaluated"]) for rank in three) == 2 * 13
