"""Draws depend on the seed, the epoch and the position alone. They are pinned."""

import copy
import itertools
import pickle

import drawn
import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler
from torch_geometric.data import Data
from torchdata.stateful_dataloader.sampler import RandomSampler as StatefulSampler

import fastbatch
from fastbatch import Loader, Sampler, ShardLoader
from fastbatch.integrations.lightning.datamodule import DataModule
from fastbatch.kernels import draws

N = 22
POINTS = [Data(pos=torch.ones(1, 2), y=torch.tensor([i])) for i in range(N)]
SCALE = T.RandomScale((0, 1))  # so a point is its sample's first draw


def in_python(graph):
    return graph.update({"pos": graph.pos * torch.rand(())})


both = pytest.mark.parametrize("transform", [SCALE, in_python], ids=["fused", "in Python"])
pytestmark = pytest.mark.filterwarnings("ignore:in_python is no transform")


def seen(batches):
    return [value for batch in batches for value in batch.pos[:, 0].tolist()]


def expected(seed, epoch, positions):
    return [drawn.Key.at(seed, epoch, position).between(0, 0, 1) for position in positions]


def test_they_are_pinned(target):
    loader = Loader(POINTS[:3], 2, seed=7, transform=SCALE, **target)
    words = [[round(value * 2**24) for value in seen(loader)] for _ in range(2)]
    assert words == [[32434, 9710522, 14641202], [9910532, 13819784, 49303]]


@pytest.mark.parametrize(("seed", "epoch", "start"), [(0, 0, 0), (2**64 - 1, 2**63, 2**45)])
def test_keys_and_words_follow_their_definition(seed, epoch, start):
    keys = draws.Draws.of(seed, epoch, start, 3).keys(4, torch.device("cpu"))
    defined = [drawn.Key.at(seed, epoch, start + 3 * i) for i in range(4)]
    assert draws.word(keys, 21).tolist() == [key.word(21) for key in defined]
    assert_same(draws.stream(keys, 3), torch.cat([key.stream(3).tensor for key in defined]))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 5, "shuffle": True},
        {"batch_size": 9, "max_nodes": 4, "shuffle": True},
        {"batch_size": 4, "weights": torch.rand(N)},
        {"batch_size": 4, "pin_memory": True},
        {"batch_size": 4, "sampler": range(N - 1, -1, -1)},
        {"batch_sampler": [range(20), [3], [3]]},
    ],
)
def test_they_go_by_the_position_however_the_batches_are_made(options, target):
    loader = Loader(POINTS, seed=3, transform=SCALE, **options, **target)
    loader.set_epoch(4)
    assert seen(loader) == expected(3, 4, range(N))


def test_they_go_on_through_chunks(target):
    loader = Loader(POINTS, 1, seed=3, weights=[1] * N, num_samples=140, transform=SCALE, **target)
    assert seen(loader) == expected(3, 0, range(140))


@both
@pytest.mark.parametrize("ranks", [2, 11])
def test_ranks_share_them_out(ranks, transform):
    def loader(**rank):
        return Loader(POINTS, 3, True, seed=1, transform=transform, **rank)

    each = [seen(loader(rank=rank, world_size=ranks)) for rank in range(ranks)]
    assert list(itertools.chain(*zip(*each, strict=True))) == seen(loader())


def test_so_do_those_of_a_distributed_sampler():
    for rank in range(2):
        sampler = DistributedSampler(POINTS, 2, rank, seed=5)
        loader = Loader(POINTS, 4, sampler=sampler, transform=SCALE)
        sampler.set_epoch(3)
        assert seen(loader) == expected(5, 3, range(rank, N, 2))


def _shards(**options):
    parts = [POINTS[:9], POINTS[9:11], POINTS[11:]]
    return ShardLoader(range(3), load=parts.__getitem__, lengths=[9, 2, 11], **options)


LOADERS = {
    "shuffled": lambda t: Loader(POINTS, 4, True, transform=t),
    "in order": lambda t: Loader(POINTS, 4, transform=t),
    "budget": lambda t: Loader(POINTS, 4, True, max_nodes=3, transform=t),
    "sequential": lambda t: Loader(POINTS, 4, sampler=SequentialSampler(POINTS), transform=t),
    "distributed": lambda t: Loader(
        POINTS, 4, sampler=DistributedSampler(POINTS, 1, 0), transform=t
    ),
    "stateful": lambda t: Loader(POINTS, 4, sampler=StatefulSampler(POINTS), transform=t),
    "ours": lambda t: Loader(POINTS, batch_sampler=Sampler(N, 4, True), transform=t),
    "shards": lambda t: _shards(batch_size=4, shuffle=True, transform=t),
    "shards in order": lambda t: _shards(batch_size=4, transform=t),
}


@pytest.mark.parametrize(
    ("kind", "transform"),
    [*((kind, SCALE) for kind in LOADERS), *((k, in_python) for k in LOADERS if k != "budget")],
)
def test_each_epoch_has_new_ones_and_a_resumed_run_goes_on_exactly(kind, transform):
    loader = LOADERS[kind](transform)
    first, batches = seen(loader), iter(loader)
    begun, state = seen(itertools.islice(batches, 2)), copy.deepcopy(loader.state_dict())
    rest, third = seen(batches), seen(loader)
    assert len({*first, *begun, *rest, *third}) == 3 * N
    resumed = LOADERS[kind](transform)
    resumed.load_state_dict(state)
    assert [seen(resumed), seen(resumed)] == [rest, third]


@both
def test_shards_give_each_sample_the_same_on_any_ranks_and_in_any_batches(transform, target):
    def by_sample(**options):
        loader = _shards(shuffle=True, seed=2, transform=transform, **options)
        return {int(y): float(x) for b in loader for y, x in zip(b.y, b.pos[:, 0], strict=True)}

    whole = by_sample(batch_size=1)
    assert by_sample(batch_size=7, **target) == whole
    each = [by_sample(batch_size=3, rank=r, world_size=4, uneven="keep") for r in range(4)]
    assert {key: value for part in each for key, value in part.items()} == whole


@pytest.mark.parametrize("of_store", [True, False])
def test_a_samplers_indices_bring_their_positions(of_store, target):
    store = fastbatch.use(POINTS, transform=SCALE, **target)
    sampler = Sampler(store if of_store else N, 4, True, seed=6, rank=1, world_size=2)
    sampler.set_epoch(2)
    assert seen(map(fastbatch.collate, sampler)) == expected(6, 2, range(1, N, 2))


@both
def test_other_indices_draw_anew_under_torchs_seed(transform, target):
    def run():
        torch.manual_seed(1)
        store = fastbatch.pack(POINTS, transform=transform, **target)
        given = [0, 0], [0, 0], torch.zeros(2, dtype=torch.int64, device=store.device), range(2)
        return seen(map(store.collate, given))

    assert run() == run()
    assert len(set(run())) == 8


def test_a_loader_with_a_sampler_of_torchs_is_repeatable_under_its_seed():
    def run():
        torch.manual_seed(1)
        batches = BatchSampler(RandomSampler(POINTS), 4, False)
        return seen(Loader(POINTS, batch_sampler=batches, transform=SCALE))

    assert run() == run()


@both
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_loader_has_the_same(duplicate, transform):
    loader = Loader(POINTS, 4, True, transform=transform)
    assert seen(duplicate(loader)) == seen(loader)


def test_a_subset_and_a_moved_store_keep_the_transform(target):
    store = fastbatch.pack(POINTS, transform=SCALE).subset([5, 2, 9])
    loader = Loader(fastbatch.pack(store, **target), 2, seed=1)
    assert seen(loader) == expected(1, 0, range(3))


def test_a_data_module_augments_only_the_training_set():
    module = DataModule(POINTS, POINTS, POINTS, batch_size=4, seed=8, transform=SCALE)
    assert seen(module.train_dataloader()) == expected(8, 0, range(N))
    assert seen(module.val_dataloader()) == seen(module.test_dataloader()) == [1] * N
