"""A plan names the owner of every few rows, and the Triton kernel trusts that."""

import random

import torch
from oracle import assert_same, is_interpreted, pyg_batch
from torch_geometric.data import Data

import fastbatch


def skewed(seed):
    """Runs of empty and tiny graphs, longer than a window of the kernel, around large ones."""
    rng, sizes = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        sizes += [rng.choice([0, 1, 2])] * rng.choice([0, 1, 127, 129, 300])
        sizes += [rng.choice([0, 5, 512, 1_023, 4_097])]
    return [Data(x=torch.rand(n, 1), edge_index=torch.arange(n).expand(2, n)) for n in sizes]


def test_every_maker_of_plans_names_the_same_owners(target):
    for seed in range(3 if is_interpreted(target) else 20):
        graphs = skewed(seed)
        loader = fastbatch.Loader(graphs, len(graphs) + seed % 3, pad=True, **target)
        batch = next(iter(loader))
        plans = [batch._plan.cpu().clone()]
        loader.store.collate(torch.arange(len(graphs), device=target["device"]), out=batch)
        slots, ends = batch.num_graphs, torch.tensor([len(g.x) for g in graphs]).cumsum(0)
        total = int(ends[-1])
        step = next(2**bits for bits in range(64) if total >> bits < slots)
        rows = (torch.arange(slots + 1) * step).clamp(max=total - 1)
        for plan in (*plans, batch._plan.cpu()):
            assert torch.equal(plan[4], torch.searchsorted(ends, rows, right=True))
        assert_same(fastbatch.unpad(batch), pyg_batch(graphs, range(len(graphs))))


def test_skewed_batches_are_right_under_every_plan(target):
    for seed in range(2 if is_interpreted(target) else 40):
        store = fastbatch.pack(graphs := skewed(seed), **target)
        (indices,) = fastbatch.Sampler(store, len(graphs), shuffle=seed % 2)
        for given in (indices, indices.tolist()):
            assert_same(store.collate(given), pyg_batch(graphs, indices))
