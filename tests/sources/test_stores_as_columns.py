"""Samples that refer to other samples, and `store[i]`."""

import io
import pickle

import pytest
import torch
from oracle import DEVICE, assert_same, pyg_batch, torch_batch
from samples_of_every_kind import datasets
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torch_geometric.transforms import RandomJitter

import fastbatch
from examples.data import random_clouds, random_graphs
from fastbatch import Loader, ShardLoader

LEFT, RIGHT, ROWS = [5, 0, 0, 3, 2], [1, 1, 4, 5, 2], [4, 0, 1]


def graphs():
    return [g.update({"name": str(i)}) for i, g in enumerate(random_graphs(6, nodes=3, features=2))]


def pairs(store, **options):
    return fastbatch.pack((store.subset(LEFT), store.subset(RIGHT), torch.arange(5)), **options)


def expected(rows):
    sides = (pyg_batch(graphs(), [side[i] for i in rows]) for side in (LEFT, RIGHT))
    return [*sides, torch.tensor(rows)]


def test_pairs_of_graphs(pack, target):
    store = pairs(pack(graphs()), **target)
    assert_same(store.collate(ROWS), expected(ROWS))
    assert_same(store.collate(torch.tensor(ROWS, device=store.device)), expected(ROWS))
    assert_same(store.subset(ROWS).collate([2, 0]), expected([1, 4]))
    order = fastbatch.permutation(5, seed=0).tolist()
    assert_same(list(Loader(store, 3, True, seed=0)), [expected(order[:3]), expected(order[3:])])
    assert_same(
        fastbatch.pack({"pair": store[1:], "n": range(4)}).collate([0])["pair"], expected([1])
    )


def test_20_000_pairs_add_under_2_mb_on_any_device_and_in_a_pickle(real):
    store, ends = fastbatch.pack(real("NCI1")), torch.randint(4110, (2, 20_000))
    both = fastbatch.pack((*map(store.subset, ends), torch.rand(20_000)))
    torch.save(both, saved := io.BytesIO())
    assert saved.tell() < len(pickle.dumps(store)) + 2_000_000
    for each in both, both.to(DEVICE), pickle.loads(pickle.dumps(both)):
        assert each.nbytes < store.nbytes + 2_000_000
        assert_same(each.collate([7, 9])[1], store.collate(ends[1, [7, 9]]))


def test_pairs_are_copied_into_files_and_shards(tmp_path):
    store = pairs(fastbatch.pack(graphs()))
    store[1:].save(tmp_path / "file")
    assert_same(fastbatch.load(tmp_path / "file").collate([3, 0]), expected([4, 1]))
    assert_same(
        list(ShardLoader([store[:2], store[2:]], 5, load=lambda part: part)),
        [expected([*range(5)])],
    )


def test_static_shapes_need_the_copy_that_the_error_advises():
    store = pairs(fastbatch.pack(graphs()))
    for options in {"pad": True}, {"max_nodes": 99}:
        with pytest.raises(TypeError, match="copy=True"):
            Loader(store, 5, **options)
    assert_same(
        fastbatch.unpad(next(iter(Loader(store, 5, pad=True, copy=True)))), expected([*range(5)])
    )
    columns = fastbatch.pack(graphs())[LEFT], fastbatch.pack(graphs())[RIGHT], range(5)
    assert_same(list(Loader(columns, 5, max_nodes=99, copy=True)), [expected([*range(5)])])


@pytest.mark.parametrize("kind", datasets())
def test_a_whole_store_of_any_kind_joins_the_table_and_is_not_copied(kind, tmp_path):
    data, options = datasets()[kind]
    store = fastbatch.pack(data, **options)
    twice, rows = fastbatch.pack({"a": store, "b": store}), [len(store) - 1, 0]
    assert_same(twice.collate(rows), {"a": store.collate(rows), "b": store.collate(rows)})
    assert twice.nbytes <= store.nbytes + 8 * 20 * (len(store) + 1)
    twice.save(tmp_path / "file")
    assert_same(fastbatch.load(tmp_path / "file").collate(rows), twice.collate(rows))


@pytest.mark.parametrize(
    "view", [lambda store: store, lambda store: store[:]], ids=["whole", "subset"]
)
def test_two_views_of_a_sample_draw_apart_and_repeat_with_the_seed(view):
    store = fastbatch.pack(random_clouds(4), transform=RandomJitter(0.1))
    first, second = (Loader((view(store), view(store)), 4, seed=0) for _ in range(2))
    ((a, b),), ((later, _),) = first, first
    assert not torch.equal(a.pos, b.pos)
    assert not torch.equal(a.pos, later.pos)
    assert_same(list(second), [[a, b]])


def test_a_transform_goes_to_the_first_store():
    store = fastbatch.pack(random_clouds(4))
    ((a, b),) = Loader((store[:], store[:]), 4, transform=RandomJitter(0.1))
    assert_same(b, store.collate(range(4)))
    assert 0 < (a.pos - b.pos).abs().max() <= 0.1


def test_one_sample(pack):
    store = pack(graphs())
    assert_same(store[-2].cpu().to_dict(), pyg_batch(graphs(), [4])[0].to_dict())
    assert_same(pairs(store)[0][1].cpu().x, graphs()[1].x)
    data = TensorDataset(torch.rand(4, 2), torch.arange(4))
    assert_same(list(pack(data)), list(data))
    assert_same(pack(data)[torch.tensor(2)], data[2])
    nested = [{"n": i, "pair": (str(i), torch.ones(1))} for i in range(3)]
    assert_same(pack(nested)[1], {"n": torch.tensor(1), "pair": ("1", torch.ones(1))})
    with pytest.raises(IndexError, match="Index 6 is out of range for 6"):
        store[6]
    with pytest.raises(TypeError, match="must be integers"):
        store[1.5]


def test_torchs_wrappers_take_stores():
    data = TensorDataset(torch.rand(4, 2), torch.arange(4))
    store = fastbatch.pack(data)
    assert_same(fastbatch.pack(Subset(store, [3, 1])).collate([0]), torch_batch(data, [3]))
    assert_same(
        fastbatch.pack(ConcatDataset([store, store[2:]])).collate([5, 0]), torch_batch(data, [3, 0])
    )
