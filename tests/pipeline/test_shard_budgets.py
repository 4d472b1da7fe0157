"""`ShardLoader` with `max_nodes`, `max_edges` and `pad`."""

import itertools
import json
import pickle

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same, dense_batch, pyg_batch
from schemas import SHIFT, molecule_batch, molecules
from torch_geometric.data import Data

import fastbatch
from examples.data import random_clouds, random_graphs, random_hetero_graphs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BUDGET = {"max_nodes": 40, "max_edges": 70}
# The shards differ in their graphs' sizes. One is empty, and one is a single graph.
GRAPHS = [*random_graphs(30, 3, 2), *random_graphs(1, 6, 2), *random_graphs(19, 12, 2)]
for _number, _graph in enumerate(GRAPHS):
    _graph.y = torch.tensor([_number])
SPANS = [(0, 21), (21, 30), (30, 30), (30, 31), (31, 50)]


def load(span):
    return GRAPHS[slice(*span)]


def make(batch_size=8, shuffle=True, **options):
    return fastbatch.ShardLoader(
        SPANS, batch_size, shuffle, load=load, **{"seed": 3, **BUDGET, **options}
    )


def ids(batches):
    return [batch.y.tolist() for batch in batches]


def flat(ranks):
    return sorted(i for batches in ranks for batch in batches for i in batch)


@pytest.mark.parametrize("pad", [False, True])
def test_batches_keep_the_budget_across_shards_and_equal_pygs(target, pad):
    loader, orders = make(pad=pad, **target), []
    for _ in range(3 if target["backend"] == "cpu" else 1):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(b.num_nodes <= 40 and b.num_edges <= 70 for b in batches)
        assert (len(set(map(repr, batches))) == 1) == pad
        batches = [fastbatch.unpad(b) if pad else b for b in batches]
        for batch in batches:
            assert_same(batch, pyg_batch(GRAPHS, batch.y))
        assert flat([ids(batches)]) == list(range(50))
        assert ids(batches) not in orders
        orders.append(ids(batches))


def test_in_order_the_batches_are_those_of_a_loader(tmp_path):
    paths = fastbatch.pack(GRAPHS).save_shards(tmp_path, 4_000)
    for options in (BUDGET, {**BUDGET, "pad": True}):
        whole, shards = (
            fastbatch.Loader(GRAPHS, 8, **options),
            fastbatch.ShardLoader(paths, 8, **options),
        )
        assert len(paths) > 2
        assert_same([b.to_dict() for b in shards], [b.to_dict() for b in whole])


@pytest.mark.parametrize("ranks", [2, 3, 7, 64])
@pytest.mark.parametrize("uneven", ["pad", "keep"])
def test_ranks_take_equal_steps_and_every_sample_once(ranks, uneven):
    loaders = [make(rank=r, world_size=ranks, uneven=uneven, prefetch=0) for r in range(ranks)]
    found = list(map(ids, loaders))
    assert list(map(len, found)) == list(map(len, loaders))
    if ranks <= 50 or uneven == "keep":
        assert flat(found) == list(range(50))
    if ranks <= 50 or uneven == "pad":
        assert len(set(map(len, found))) == 1
    assert set(flat(found)) == set(range(50))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_state_resumes_with_the_same_batches(ranks):
    def at(rank):
        return make(rank=rank, world_size=ranks, prefetch=0)

    whole = [[ids(loader) for _ in range(2)] for loader in map(at, range(ranks))]
    for steps in range(len(at(0)) + 1):
        states = []
        for loader in map(at, range(ranks)):
            list(itertools.islice(loader, steps))
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert states == states[:1] * ranks
        for rank, (first, second) in enumerate(whole):
            (loader := at(rank)).load_state_dict(states[0])
            assert loader.sampler.__epoch__().steps_left(states[0]) == len(first) - steps
            assert ids(loader) == (first[steps:] or second)


def test_a_state_resumes_on_other_ranks_and_budgets_with_nothing_lost():
    state, found = None, []
    for ranks, steps, most in [(2, 2, 40), (3, 1, 25), (1, 1, 60), (2, None, 30)]:
        for rank in range(ranks):
            loader = make(rank=rank, world_size=ranks, max_nodes=most)
            if state is not None:
                loader.load_state_dict(state)
            found.append(ids(itertools.islice(loader, steps)))
        state = loader.state_dict()
    assert flat(found) == list(range(50))
    with pytest.raises(ValueError, match="under a budget"):
        make(max_nodes=None, max_edges=None).load_state_dict(state)
    with pytest.raises(ValueError, match="span"):
        make().load_state_dict({**state, "left": [[4, 9], [8, 12]]})


def test_shards_whose_counts_coincide_are_padded_like_the_rest():
    def graph(nodes, edges, labels):
        ends = torch.randint(nodes, (2, edges))
        return Data(
            x=torch.randn(nodes, 2), edge_index=ends, w=torch.randn(edges), tags=torch.randn(labels)
        )

    shards = [
        [graph(1, 1, 1)] * 3,
        [graph(3, 3, 3), graph(4, 4, 4)],
        [graph(2, 5, 0), graph(3, 0, 7)],
    ]
    batches = list(fastbatch.ShardLoader(range(3), 2, load=shards.__getitem__, pad=True))
    assert len(set(map(repr, batches))) == 1
    every = list(itertools.chain(*shards))
    for batch, indices in zip(batches, torch.arange(7).split(2), strict=True):
        assert_same(fastbatch.unpad(batch), pyg_batch(every, indices))


@pytest.mark.parametrize("kind", ["rows", "sequences", "hetero", "dicts", "dense"])
def test_every_kind_of_batch_is_padded(tmp_path, kind):
    samples, hetero, options = molecules(11), random_hetero_graphs(11), {}
    if kind == "dense":
        data, options = GRAPHS[25:36], {"dense": True}
    else:
        rows = fastbatch.Ragged([sample["pos"] for sample in samples])
        dicts = fastbatch.Graphs(samples, "z", SHIFT)
        data = {"rows": torch.randn(11, 2), "sequences": rows, "hetero": hetero, "dicts": dicts}[
            kind
        ]
    store, paths = fastbatch.pack(data), [tmp_path / name for name in "abc"]
    for path, part in zip(paths, torch.arange(11).split(5), strict=True):
        store.subset(part).save(path)
    loader = pickle.loads(pickle.dumps(fastbatch.ShardLoader(paths, 3, pad=True, **options)))
    for batch, indices in zip(loader, torch.arange(11).split(3), strict=True):
        real = fastbatch.unpad(batch)
        if kind == "dense":
            assert batch.mask.shape == (3, max(graph.num_nodes for graph in data))
            assert_same(real.to_dict(), dense_batch(data, indices))
        else:
            assert_same(
                real,
                molecule_batch(samples, indices) if kind == "dicts" else store.collate(indices),
            )


def test_transforms_draw_the_same_under_a_budget():
    clouds, moves = random_clouds(12, 6), T.Compose([T.Center(), T.RandomJitter(0.1)])

    def points(**options):
        loader = fastbatch.ShardLoader(
            [0, 6], 4, load=lambda at: clouds[at : at + 6], seed=0, **options
        )
        return torch.cat([(fastbatch.unpad(b) if "pad" in options else b).pos for b in loader])

    assert_same(points(transform=moves, max_nodes=17, pad=True), points(transform=moves))
    with pytest.raises(TypeError, match="FixedPoints"):
        points(transform=T.FixedPoints(3), max_nodes=17)


def test_errors_name_the_shard():
    with pytest.raises(ValueError, match=r"Shard \(31, 50\).*Graph \d+ has 1\d nodes"):
        make(max_nodes=12)
    with pytest.raises(ValueError, match="drop_last"):
        make(drop_last=True)
    with pytest.raises(ValueError, match=r"Shard \(0, 21\).*21 samples, but 9 were stated"):
        make(lengths=9)
    seeds = itertools.count()
    changing = fastbatch.ShardLoader(
        ["a"], 4, load=lambda key: random_graphs(9, seed=next(seeds)), max_nodes=99
    )
    with pytest.raises(ValueError, match=r"Shard 'a'.*other sizes"):
        list(changing)
