"""A shard's `load` that uses the global generators."""

import functools
import itertools
import random
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.random import random_sample

from fastbatch import ShardLoader

pytestmark = pytest.mark.filterwarnings("ignore:Loading a shard uses")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(())


DRAWS = {
    "torch": lambda: torch.rand(2),
    "in place": lambda: torch.nn.init.normal_(torch.empty(2)),
    "manual_seed": lambda: torch.manual_seed(3) and torch.rand(2),
    "Python": lambda: torch.tensor([random.random(), random.randint(0, 999)]),
    "NumPy": lambda: np.random.normal(size=2).astype("f"),
    "NumPy's seed": lambda: np.random.seed(3) or torch.ones(2),
    "NumPy's sample": lambda: np.random.sample(2).astype("f"),
    "imported": lambda: random_sample(2).astype("f"),
    "partial": functools.partial(lambda f: f().astype("f"), functools.partial(np.random.rand, 2)),
    "pandas": lambda: pd.Series(range(999), dtype="f").sample(2).to_numpy().copy(),
    "dataset": Noisy,
}


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def step():
    return [float(torch.rand(())), random.random(), np.random.rand()]


@pytest.mark.parametrize("first", [0, 2], ids=["every key", "late keys"])
@pytest.mark.parametrize("kind", DRAWS)
def test_neither_the_loads_nor_the_training_depend_on_prefetch(kind, first):
    draw = DRAWS[kind]  # a load that could reach the others would be known to draw

    def load(key):
        return draw() if key >= first else torch.zeros(2)

    def run(prefetch):
        loader = ShardLoader(range(4), 2, load=load, prefetch=prefetch, seed=1)
        seed_all(0)
        return list(zip(*[(batch.tolist(), step()) for batch in loader], strict=True))

    (batches, steps), ahead = run(0), [run(1), run(2)]
    seed_all(0)
    assert list(steps) == [step() for _ in range(4)]
    assert ahead == [[batches, steps]] * 2


def test_the_draws_follow_the_seed_the_epoch_and_the_shard_and_resume():
    def make(seed):
        torch.manual_seed(seed)
        return ShardLoader(range(3), 2, load=lambda key: torch.rand(2))

    loader, resumed = make(0), make(1)
    with pytest.warns(UserWarning, match="the training waits for each load"):
        whole = torch.cat([*loader, *loader])
    assert len(torch.cat([whole, *make(1)]).unique()) == 18
    list(itertools.islice(stopped := make(0), 1))
    resumed.load_state_dict(stopped.state_dict())
    assert torch.cat([*resumed, *resumed]).equal(whole[2:])


@pytest.mark.filterwarnings("error")
def test_a_load_with_generators_of_its_own_runs_once_and_beside_the_training():
    def load(key):
        threads.append(threading.current_thread())
        values = np.random.default_rng(key).random(2) + random.Random(key).random()
        return torch.rand(2, generator=torch.Generator().manual_seed(key)) + torch.tensor(values)

    threads = []
    assert len(list(ShardLoader(range(3), 2, load=load))) == len(threads) == 3
    assert threading.main_thread() not in threads
