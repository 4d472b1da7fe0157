"""Loaders, samplers and batches that the first release pickled, one batch into an epoch.

The file also has each one's state at that point, and the two passes that the release then gave.
"""

import gzip
import pickle
from pathlib import Path

import pytest
import torch
from oracle import assert_same, pyg_batch
from torch_geometric.data import Data

import fastbatch

OLD = pickle.loads(
    gzip.decompress((Path(__file__).parent / "fixtures/loaders.pickle.gz").read_bytes())
)
GRAPHS = [
    Data(
        x=torch.full((n, 1), float(n)),
        edge_index=torch.stack([torch.arange(n), torch.arange(n).roll(1)]),
        y=torch.tensor([n]),
    )
    for n in (1, 2)
]


@pytest.mark.parametrize("name", OLD["loaders"])
def test_a_loader_goes_on_where_it_was(name):
    pickled, state, passes = OLD["loaders"][name]
    loader = pickle.loads(pickled)
    assert loader.state_dict() == state
    loader.load_state_dict(state)
    ours = [list(loader), list(loader)]
    for batch in (b for each in ours for b in each if isinstance(b, Data) and "edge_mask" in b):
        # That release led all dummy edges to the first dummy node.
        assert not batch.node_mask[batch.edge_index[:, ~batch.edge_mask]].any()
        batch.edge_index[:, ~batch.edge_mask] = batch.node_mask.sum()
    if name == "padded rows":  # and it padded these with zeros
        for rows, mask in (batch for each in ours for batch in each):
            rows[~mask] = 0
    assert_same(ours, passes)


def test_a_datamodule_does_too():
    pytest.importorskip("lightning")
    pickled, passes = OLD["datamodule"]
    module = pickle.loads(pickled)
    module.load_state_dict(module.state_dict())
    assert_same([list(module.train_dataloader()), list(module.val_dataloader())], passes)


def test_a_collater_and_a_stores_dataloader_serve():
    assert_same(pickle.loads(OLD["collater"])([1, 0]), pyg_batch(GRAPHS, [1, 0]))
    assert_same(list(pickle.loads(OLD["dataloader"])), list(torch.arange(7).split(4)))


def test_batches_keep_their_fields():
    graphs, padded_graphs, rows, padded, flat = pickle.loads(OLD["batches"])
    assert_same(graphs, pyg_batch(GRAPHS, [0, 1]))
    assert_same(padded_graphs.x[padded_graphs.node_mask], graphs.x)
    assert (rows.data.tolist(), rows.mask.tolist()) == ([0, 0], [True, False])
    assert (padded.padded.tolist(), padded.lengths.tolist()) == ([[1, 0], [2, 3]], [1, 2])
    assert (flat.values.tolist(), flat.cu_seqlens.tolist()) == ([1, 2, 3], [0, 1, 3])


RELEASED = """
default.collate default.use files.reading.load lightning.DataModule loaders.loader.Loader
loaders.profile.profile loaders.shards.ShardLoader packing.pack.pack packing.wrappers.Convert
packing.wrappers.Ragged padding.batches.unpad pyg.collater.Collater pyg.patch.register
pyg.patch.status pyg.patch.unregister sampling.items.DistributedSampler
sampling.items.RandomSampler sampling.permutation.permutation sampling.sampler.Sampler
sampling.suggest.suggest_budget store.Store
"""


@pytest.mark.parametrize("path", RELEASED.split())
def test_a_public_name_that_was_pickled_is_found(path):
    """A `collate_fn` or a `load=` pickles as its module and its name."""
    module, name = path.rsplit(".", 1)
    if module == "lightning":
        pytest.importorskip("lightning")
    package = module.split(".")[0]
    home = getattr(fastbatch, package) if package in ("pyg", "lightning") else fastbatch
    found = pickle.loads(f"cfastbatch.{module}\n{name}\n.".encode())
    assert found is getattr(home, name)
