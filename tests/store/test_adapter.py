"""`Store.dataloader`, alone and under the frameworks that insist on a `DataLoader`."""

import pytest
import torch
from launch import run_ranks
from oracle import assert_same
from torch.utils.data import DataLoader, WeightedRandomSampler

import fastbatch
from examples.data import random_rows


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True, "drop_last": True, "pin_memory": True},
        {"batch_size": 3, "sampler": WeightedRandomSampler([1, 2, 3], 7)},
        {"batch_sampler": [[9, 1], [0]]},
    ],
)
def test_it_is_the_stock_loader_down_to_the_random_numbers(pack, options):
    dataset, runs = random_rows(10), []
    for loader in (pack(dataset).dataloader(**options), DataLoader(dataset, **options)):
        assert type(loader) is DataLoader
        torch.manual_seed(1)
        runs.append([len(loader), list(loader), torch.rand(1)])
    assert_same(*runs)


def test_it_starts_no_workers():
    store = fastbatch.pack(torch.arange(3))
    with pytest.warns(UserWarning, match="ignores num_workers"):
        assert store.dataloader(num_workers=2).num_workers == 0
    with pytest.raises(TypeError, match="collate_fn"):
        store.dataloader(collate_fn=list)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_two_processes_see_each_sample_once_an_epoch(framework, tmp_path):
    pytest.importorskip(framework)
    first, second = run_ranks(2, "frameworks", tmp_path, framework)
    for ours, theirs in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(ours + theirs) == list(range(48))
    assert first["epochs"][0] != first["epochs"][1]
    assert first["after"] == second["after"] != first["before"]
