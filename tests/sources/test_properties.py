"""Random schemas, against the stock collation."""

import pytest
import schemas
import torch
from oracle import assert_owned, assert_same, is_interpreted, pyg_batch, torch_batch
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory

# Each schema is a new kernel to compile, so Triton takes the first of them.
SEEDS = range(200)
TRITON_SEEDS = 40


def seeds(target, part):
    limit = 8 if is_interpreted(target) else TRITON_SEEDS
    return (SEEDS[:limit] if target["backend"] == "triton" else SEEDS)[part::4]


@pytest.mark.parametrize("part", range(4))
def test_random_columns_equal_default_collate(target, pack, part):
    for seed in seeds(target, part):
        columns, samples = schemas.dense(seed)
        stores = [pack(columns)] + ([] if target["backend"] == "triton" else [pack(samples)])
        for store in stores:
            for indices in schemas.index_lists(seed, len(samples)):
                for given in (indices, torch.tensor(indices, device=store.device)):
                    batch = store.collate(given)
                    assert_same(batch, torch_batch(samples, indices), f"seed {seed}")
                    assert_owned(batch, store.device)
            store.check()


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("schema", [schemas.graphs, schemas.hetero])
def test_random_graphs_equal_pyg(target, pack, schema, part):
    for seed in seeds(target, part):
        graphs, options = schema(seed)
        store = pack(graphs, **options)
        sampled = list(fastbatch.Sampler(store, 16, shuffle=True, seed=seed))
        for indices in schemas.index_lists(seed, len(graphs)) + sampled:
            batch = store.collate(indices)
            assert_same(batch, pyg_batch(graphs, indices, **options), f"seed {seed}")
            assert_owned(batch, store.device)
        store.check()


@pytest.mark.parametrize("cached", [False, True])
def test_random_in_memory_datasets_equal_pyg(cached):
    for seed in SEEDS:
        graphs, options = (schemas.graphs if seed % 5 else schemas.hetero)(seed)
        dataset = InMemory(graphs)
        if seed % 2:
            dataset = dataset[[i % len(graphs) for i in schemas.index_lists(seed, len(graphs))[-1]]]
        if cached:
            list(dataset)
        store = fastbatch.pack(dataset, **options)
        for indices in schemas.index_lists(seed, len(dataset)):
            expected = pyg_batch(dataset, indices, **options)
            assert_same(store.collate(indices), expected, f"seed {seed}")


@pytest.mark.filterwarnings("error:fastbatch", "error:PyG collates")
@pytest.mark.parametrize("kind", [list, InMemory])
def test_random_datasets_are_served_under_register(kind):
    fastbatch.pyg.register()
    for seed in SEEDS[:60]:
        graphs, options = (schemas.graphs if seed % 3 else schemas.hetero)(seed)
        dataset, batches = kind(graphs), schemas.index_lists(seed, len(graphs))
        loader = DataLoader(dataset, batch_sampler=batches, **options)
        for _ in range(2):  # the second time with PyG's cache full
            ours = list(loader)
            assert_same(ours, [pyg_batch(dataset, b, **options) for b in batches], f"seed {seed}")
