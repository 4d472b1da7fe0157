"""The main job on a GPU that is not the current one, and what a batch costs there."""

import copy

import pytest
import torch
from gpus import LAST_GPU, assert_on, graphs, in_order, save_shards
from oracle import assert_same, pyg_batch, torch_batch
from torch.utils.data import TensorDataset

import fastbatch
from examples.data import random_graphs, random_rows
from examples.models import GIN, train_steps

pytestmark = pytest.mark.cuda
FREE = {"operators": [], "syncs": 0, "h2d_copies": 0, "d2h_copies": 0, "d2d_copies": 0}


def costs(record, *names):
    return {name: getattr(record, name) for name in names or FREE}


def launches(record):
    return [launch.name for launch in record.launches]


@pytest.mark.parametrize("name", ["NCI1", "generated"])
def test_a_gin_trains_as_on_pygs_batches(real, name):
    dataset = real(name) if name == "NCI1" else random_graphs(400, nodes=4, features=37)
    store = fastbatch.use(dataset, device=LAST_GPU)
    chosen = list(fastbatch.Sampler(store, 128, shuffle=True))
    ours = [fastbatch.collate(indices) for indices in chosen]
    stock = [pyg_batch(dataset, indices.cpu()) for indices in chosen]
    assert_on(ours, LAST_GPU)
    assert_same(ours, stock)
    assert (store.backend, torch.cuda.current_device()) == ("triton", 0)
    first, losses = GIN(37, 2).to(LAST_GPU).eval(), []
    for batches in (ours, stock):
        model = copy.deepcopy(first)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        losses.append(torch.stack(list(train_steps(model, optimizer, batches[:3] + batches[:1]))))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)  # a GPU sums in any order
    assert losses[0][-1] < losses[0][0]


def test_its_epoch_is_a_launch_a_batch_and_one_to_shuffle(real, cudasim):
    sampler = fastbatch.Sampler(fastbatch.use(real("NCI1"), device=LAST_GPU), 128, shuffle=True)
    with cudasim.record() as record:
        for indices in sampler:
            fastbatch.collate(indices)
    assert launches(record) == ["sample_kernel"] + ["collate_kernel"] * 33
    assert costs(record) == FREE


@pytest.mark.parametrize("make", [random_rows, graphs, lambda n: graphs(n, named=True)])
def test_a_loaders_epoch_costs_the_same(cudasim, make):
    loader = fastbatch.Loader(make(40), 8, shuffle=True, device="cuda")
    with cudasim.record() as record:
        list(loader)
    assert launches(record) == ["sample_kernel"] + ["collate_kernel"] * 5
    assert costs(record) == FREE


def test_a_copy_of_a_sampler_still_plans_on_the_device(cudasim):
    sampler = fastbatch.Sampler(fastbatch.pack(graphs(), device="cuda"), 8)
    store, sampler = copy.deepcopy((sampler.__sampling__.store, sampler))
    fastbatch.use(store)
    with cudasim.record() as record:
        batches = list(map(fastbatch.collate, sampler))
    assert costs(record) == FREE
    assert_same(batches, in_order(graphs(), 8))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (graphs, {"pad": True}),
        (graphs, {"pad": True, "weights": torch.ones(2_000)}),
        (graphs, {"max_nodes": 500}),
        (graphs, {"max_nodes": 500, "pad": True}),
        (random_rows, {"pad": True}),
    ],
)
def test_a_padded_or_budgeted_epoch_uploads_its_plans_at_once(cudasim, make, options):
    loader = fastbatch.Loader(make(2_000), 2, shuffle=True, device="cuda", **options)
    with cudasim.record() as record:
        assert sum(1 for _ in loader) == 1_000
    assert launches(record) == ["collate_kernel"] * 1_000
    assert costs(record) == {**FREE, "h2d_copies": 1}
    assert not record.pageable_copies


def narrow(count):
    made = graphs(count, named=True)
    for graph in made:
        graph.edge_index = graph.edge_index.int()
    return made


def strided(count):
    return TensorDataset(torch.arange(6.0 * count).view(6, count).T, torch.arange(count))


@pytest.mark.parametrize("prefetch", [0, 1])
@pytest.mark.parametrize(
    ("make", "stock"), [(random_rows, torch_batch), (graphs, pyg_batch), (narrow, pyg_batch)]
)
def test_shards_and_the_batches_across_them_wait_for_nothing(
    cudasim, tmp_path, make, stock, prefetch
):
    data = make(32)
    loader = fastbatch.ShardLoader(
        save_shards(tmp_path, data, 8), 7, device="cuda", prefetch=prefetch
    )
    list(loader)  # Triton's first use checks itself
    with cudasim.record() as record:
        batches = list(loader)
    assert set(record.operators) == {"cat"}
    assert costs(record, "syncs", "pageable_copies") == {"syncs": 0, "pageable_copies": 0}
    assert_same(batches, in_order(data, 7, stock))


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_so_do_shards_that_load_makes_and_ranks_share(cudasim, where):
    x, y = (tensor.to(where) for tensor in strided(40).tensors)

    def load(first):
        return fastbatch.Convert(x[first : first + 20], torch.float64, 1, 2), y[first : first + 20]

    options = {"load": load, "lengths": 20, "device": "cuda", "rank": 1, "world_size": 3}
    loader = fastbatch.ShardLoader([0, 20], 4, **options)
    list(loader)
    with cudasim.record() as record:
        batches = list(loader)
    assert "index_select" not in record.operators
    assert costs(record, "syncs", "pageable_copies") == {"syncs": 0, "pageable_copies": 0}
    rows = torch.tensor([*range(14, 27), 26]).split(4)
    assert_same(batches, [[(x[i].double() - 1) / 2, y[i]] for i in rows])
