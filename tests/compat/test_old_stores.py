"""Stores that earlier releases pickled and saved. A fixture is never made again."""

import gzip
import pickle
import re
from pathlib import Path

import pytest
import torch
from oracle import assert_same, pyg_batch
from samples_of_every_kind import datasets
from torch_geometric.data import Data

import fastbatch

FIXTURES = Path(__file__).parent / "fixtures"
OLD = pickle.loads(gzip.decompress((FIXTURES / "stores.pickle.gz").read_bytes()))


def kept_samples():
    """What format_1.pt was made of."""
    graphs = [
        Data(
            x=torch.full((n, 2), n / 2), edge_index=torch.arange(n).int().expand(2, n), name=str(n)
        )
        for n in (1, 3, 2)
    ]
    return [(graph, {"label": i}) for i, graph in enumerate(graphs)]


def test_a_store_that_was_pickled_in_format_1_loads():
    store = torch.load(FIXTURES / "format_1.pt", weights_only=False)
    assert_same(store.collate([0, 1]), pyg_batch(kept_samples(), [2, 1], follow_batch=["x"]))


def test_a_store_that_was_pickled_in_format_2_loads():
    store = torch.load(FIXTURES / "format_2.pt", weights_only=False)
    assert [tensor.tolist() for tensor in store.collate([1, 0])] == [[[1, 2], [0, 0]], [2, 1]]


def test_a_pickle_from_a_newer_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fastbatch.formats.pickling._FORMAT", 99)
        pickled = pickle.dumps(fastbatch.pack(torch.ones(9).unfold(0, 4, 1)))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        pickle.loads(pickled)


def format_1_graphs():
    return [
        Data(
            x=torch.full((n, 2), n / 2),
            edge_index=torch.arange(n).int().expand(2, n),
            name=str(n),
            tags=[n, None],
        )
        for n in (1, 3, 2)
    ]


def test_a_file_of_format_1_opens(target):
    pytest.importorskip("safetensors")
    store = fastbatch.load(FIXTURES / "format_1.safetensors", verify=True, **target)
    windows = torch.arange(6).unfold(0, 4, 1)
    expected = [pyg_batch(format_1_graphs(), [2, 0, 1]), windows[[2, 0, 1]]]
    *batch, (padded, lengths) = store.collate([2, 0, 1])
    assert_same(batch, expected)
    assert (padded.tolist(), lengths.tolist()) == ([[0, 0], [0, 0], [1, 2]], [0, 1, 2])


@pytest.fixture(params=OLD["stores"])
def kind(request):
    return request.param


def packed_anew(kind, **more):
    data, options = datasets()[kind]
    return fastbatch.pack(data, **options, **more)


def test_a_pickled_store_of_each_kind_gives_the_same_batches(kind):
    store = pickle.loads(OLD["stores"][kind][0])
    assert_same(store.collate([2, 0, 1]), packed_anew(kind).collate([2, 0, 1]))


def test_a_file_of_each_kind_opens_and_is_saved_again_in_the_newest_format(kind, tmp_path):
    pytest.importorskip("safetensors")
    old, new, store = tmp_path / "old", tmp_path / "new", packed_anew(kind, compact=False)
    old.write_bytes(OLD["stores"][kind][1])
    assert_same(fastbatch.load(old, verify=True).collate([2, 0, 1]), store.collate([2, 0, 1]))
    fastbatch.load(old).save(new)
    assert_same(fastbatch.load(new, verify=True).collate([2, 0, 1]), store.collate([2, 0, 1]))
    formats = [re.search(rb'format\\": ?(\d+)', path.read_bytes())[1] for path in (old, new)]
    assert formats == [b"1", b"2"]


def test_old_and_new_shards_of_each_kind_go_together(kind, tmp_path):
    pytest.importorskip("safetensors")
    paths, store = [tmp_path / "old", tmp_path / "new"], packed_anew(kind)
    paths[0].write_bytes(OLD["stores"][kind][1])
    store.save(paths[1])
    wanted = [store.collate(indices) for indices in ([0, 1], [2, 0], [1, 2])]
    assert_same(list(fastbatch.ShardLoader(paths, 2)), wanted)


def test_a_shard_loader_of_each_kind_goes_on_in_mid_epoch(kind):
    store, old = packed_anew(kind), pickle.loads(OLD["shards"][kind])
    options = {"load": fastbatch.pack, "lengths": [3, 2, 3], "seed": 1, "rank": 1, "world_size": 2}
    new = fastbatch.ShardLoader([store, store.subset([2, 1]), store], 2, True, **options)
    expected = [list(new)[1:], list(new)]
    old.load_state_dict(old.state_dict())
    assert_same([list(old), list(old)], expected)
