"""`max_nodes`, `max_edges` and `suggest_budget`."""

import itertools
import random
import statistics

import pytest
import torch
from oracle import assert_same, pyg_batch
from torch_geometric.data import Data

import fastbatch
from examples.data import random_graphs, random_hetero_graphs
from fastbatch import Loader


def numbered(count, seed=0):
    draw = random.Random(seed)
    sizes = [(draw.randint(1, 20), draw.randint(0, 30)) for _ in range(count)]
    graphs = [
        Data(num_nodes=n, edge_index=torch.zeros(2, e).long(), y=i)
        for i, (n, e) in enumerate(sizes)
    ]
    return fastbatch.pack(graphs)


def numbers(batches):
    return [
        (batch.y[batch.graph_mask] if "graph_mask" in batch else batch.y).tolist()
        for batch in batches
    ]


def flat(lists):
    return list(itertools.chain(*lists))


BUDGET = {"batch_size": 6, "max_nodes": 45, "max_edges": 70}


def test_in_order_each_batch_is_as_long_as_it_can_be(target):
    graphs = random_graphs(12, nodes=4)
    batches, start = list(Loader(graphs, 4, max_nodes=13, **target)), 0
    for batch in batches:
        stop = start + batch.num_graphs
        assert_same(batch, pyg_batch(graphs, range(start, stop)))
        assert batch.num_nodes <= 13
        assert stop == 12 or batch.num_graphs == 4 or batch.num_nodes + graphs[stop].num_nodes > 13
        start = stop
    assert start == 12


@pytest.mark.parametrize("pad", [False, True])
def test_every_epoch_has_every_sample_in_as_many_batches(pad):
    store, redrawn = numbered(100), 0
    loader = Loader(store, shuffle=True, seed=1, pad=pad, **BUDGET)
    assert len(loader) == len(Loader(store, shuffle=True, seed=2, pad=pad, **BUDGET))
    for epoch in range(60):
        batches = list(loader)
        order = flat(numbers(batches))
        assert (len(batches), sorted(order)) == (len(loader), list(range(100)))
        assert all(
            b.num_nodes <= 45 and b.num_edges <= 70 and b.num_graphs <= 6 + pad for b in batches
        )
        if loader.state_dict()["draw"]:
            redrawn += 1
        else:
            assert order == fastbatch.permutation(100, seed=1, epoch=epoch).tolist()
    assert 0 < redrawn < 25


def test_when_no_draw_fits_a_trials_order_does(monkeypatch):
    monkeypatch.setattr("fastbatch.epochs.cuts._REDRAWS", 0)
    loader = Loader(numbered(100), shuffle=True, **BUDGET)
    assert flat(numbers(loader)) == fastbatch.permutation(100, seed=0).tolist()


@pytest.mark.parametrize(("n", "world"), [(100, 2), (100, 3), (4, 3), (2, 3)])
def test_ranks_take_equal_steps(n, world):
    store = numbered(n)
    loaders = [
        Loader(store, shuffle=True, rank=r, world_size=world, **BUDGET) for r in range(world)
    ]
    for _ in range(5):
        shares = list(map(numbers, loaders))
        assert (
            {len(share) for share in shares}
            == {len(loader) for loader in loaders}
            == {len(shares[0])}
        )
        seen = flat(flat(shares))
        assert set(seen) == set(range(n))
        assert len(seen) == n or n < len(shares[0]) * world


@pytest.mark.parametrize("options", [{"shuffle": True}, {}, {"weights": range(1, 61)}], ids=str)
def test_resume_gives_the_same_batches(options):
    store, options = numbered(60), {**BUDGET, **options, "rank": 1, "world_size": 2, "pad": True}
    loader = Loader(store, seed=3, **options)
    for epoch in range(12):
        stops = [(numbers([batch])[0], loader.state_dict()) for batch in loader]
        for done, (_, state) in enumerate(stops, 1):
            resumed = Loader(store, **options)
            resumed.load_state_dict(state)
            resumed.set_epoch(epoch)
            assert numbers(resumed) == [batch for batch, _ in stops[done:]]


def test_resume_on_other_ranks_and_another_budget_loses_nothing():
    store = numbered(100)
    for seed in range(20):
        before = [
            Loader(store, shuffle=True, seed=seed, rank=r, world_size=2, **BUDGET) for r in range(2)
        ]
        seen = [flat(numbers(itertools.islice(loader, 1 + seed % 5))) for loader in before]
        assert before[0].state_dict() == before[1].state_dict()
        after = [Loader(store, 9, True, max_nodes=60, rank=r, world_size=3) for r in range(3)]
        for loader in after:
            loader.load_state_dict(before[0].state_dict())
        shares = list(map(numbers, after))
        assert sorted(flat(seen + flat(shares))) == list(range(100))
        assert len(shares[0]) == len(shares[2]) <= len(after[0])


def test_types_are_bounded_each_or_in_total():
    graphs = random_hetero_graphs(30)
    assert all(
        b.num_nodes <= 100 and b.num_edges <= 300
        for b in Loader(graphs, 30, max_nodes=100, max_edges=300)
    )
    assert 30 < max(b["b"].num_nodes for b in Loader(graphs, 30, max_nodes={"b": 40})) <= 40
    for budget in (fastbatch.suggest_budget(graphs, 10), {"batch_size": 30, "max_nodes": 100}):
        batches = list(Loader(graphs, shuffle=True, pad=True, **budget))
        assert sum(int(b.graph_mask.sum()) for b in batches) == 30
        assert len({b["c"].x.shape for b in batches}) == 1


@pytest.mark.parametrize(("name", "waste"), [("NCI1", 0.02), ("PROTEINS", 0.04)])
def test_a_suggested_budget_wastes_little(real, name, waste):
    store = fastbatch.pack(real(name))
    budget = fastbatch.suggest_budget(store, 128)
    assert list(budget) == ["batch_size", "max_nodes", "max_edges"]
    loader = Loader(store, shuffle=True, pad=True, **budget)
    assert 120 <= len(store) / len(loader) <= 136
    for _ in range(5):
        batches = list(loader)
        assert batches[0].num_graphs <= 160
        for mask in ("node_mask", "edge_mask"):
            assert statistics.median(1 - b[mask].float().mean() for b in batches) < waste


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_nodes": 5}, ValueError, r"Graph 1 has 6 nodes, but max_nodes=5\. Raise it to 6 "),
        ({"max_nodes": 6, "pad": True}, ValueError, "Graph 1 has 6 nodes, and padding.* to 7 "),
        ({"max_edges": 2}, ValueError, "Graph 0 has 3 edges.*Raise it to 3 "),
        ({"max_nodes": 9.0}, TypeError, "max_nodes must be an integer"),
        ({"max_nodes": {"a": 9}}, ValueError, "names the type 'a'"),
        ({"max_nodes": 9, "drop_last": True}, ValueError, "drop_last"),
        ({"max_nodes": 9, "sampler": [0]}, ValueError, "excludes max_nodes="),
    ],
)
def test_bad_budgets(options, error, message):
    graphs = [Data(num_nodes=n, edge_index=torch.zeros(2, e).long()) for n, e in [(2, 3), (6, 1)]]
    with pytest.raises(error, match=message):
        Loader(graphs, 2, **options)


def test_budgets_are_for_graphs():
    with pytest.raises(ValueError, match="for graphs"):
        Loader(torch.ones(3), max_nodes=2)
    with pytest.raises(ValueError, match="for graphs"):
        fastbatch.suggest_budget(torch.ones(3), 2)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(
    "order", [{}, {"shuffle": True}, {"weights": [9] + [1] * 7}, None], ids=str
)
def test_a_budget_with_no_batch_size_alone_ends_a_batch(order, pad):
    graphs = [Data(y=n, num_nodes=n) for n in (1, 1, 5, 2, 1, 1, 1, 4)]

    def batches(**options):
        options |= {"max_nodes": 6 + pad, "pad": pad, "seed": 0}
        if order is None:
            loader = fastbatch.ShardLoader([0, 4], load=lambda at: graphs[at : at + 4], **options)
        else:
            loader = fastbatch.Loader(graphs, **order, **options)
        return [(b.y[b.graph_mask] if pad else b.y).tolist() for b in loader]

    assert batches() == batches(batch_size=8)
    assert len(batches()) < len(batches(batch_size=1)) == 8


@pytest.mark.parametrize("grouped", [False, True])
def test_so_does_one_of_tokens_and_a_refresh_finds_the_size_anew(grouped):
    pool = [{"x": [1, 2, 3]}] * 2
    loader = fastbatch.Loader(pool, max_tokens=6, pad_values={"x": 0}, group_by_length=grouped)
    pool[:] = [{"x": [1]}] * 6
    loader.refresh()
    assert [len(batch["x"]) for batch in loader] == [6]
