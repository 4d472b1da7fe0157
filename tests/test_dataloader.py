"""`Store.dataloader`, alone and under the frameworks that insist on a `DataLoader`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import assert_same
from torch.utils.data import DataLoader, WeightedRandomSampler

import fastbatch
from examples.data import random_rows

TESTS = Path(__file__).parent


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


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_two_processes_see_each_sample_once_an_epoch(framework, tmp_path):
    pytest.importorskip(framework)
    paths = [str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, TESTS / "train_two_ranks.py", framework, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for ours, theirs in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(ours + theirs) == list(range(48))
    assert first["epochs"][0] != first["epochs"][1]
    assert first["after"] == second["after"] != first["before"]
