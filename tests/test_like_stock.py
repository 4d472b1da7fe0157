"""A drawn input, options, edit and point of resuming give the stock batches, or our own error."""

import copy
import itertools
import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import assert_same
from registered import compare
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader

import fastbatch
from examples.data import InMemory

pytestmark = [
    pytest.mark.filterwarnings("ignore:It is not recommended"),
    pytest.mark.usefixtures("tiny_passes_are_served"),
]


# Every sample has a `key` that tells it from the others, and values `x`.
def pair(key):
    return torch.tensor(key), torch.rand(2)


def record(key):
    return {"key": torch.tensor(key), "x": torch.rand(2), "name": f"sample {key}"}


def graph(key):
    edges = torch.randint(nodes := 1 + key % 4, (2, key % 3))
    return Data(key=torch.tensor([key]), x=torch.rand(nodes, 2), edge_index=edges, name=str(key))


def hetero(key):
    data, plain = HeteroData(key=torch.tensor([key]), name=str(key)), graph(key)
    data["a"].x, data["a", "to", "a"].edge_index = plain.x, plain.edge_index
    return data


class Own(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        return self.samples[i]


class Rows:
    """What the stock loader would need, to read columns."""

    def __init__(self, columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["key"])

    def __getitem__(self, i):
        return {name: column[i] for name, column in self.columns.items()}


def columns(samples, keys):
    x = torch.stack([x for _, x in samples])
    return {"key": keys([int(key) for key, _ in samples]), "x": x}


# How to make a sample, and a dataset of them. The first six hold the very list.
INPUTS = {
    "pairs": (pair, lambda samples: samples),
    "dicts": (record, lambda samples: samples),
    "graphs": (graph, lambda samples: samples),
    "hetero": (hetero, lambda samples: samples),
    "own dicts": (record, Own),
    "own graphs": (graph, Own),
    "tensors": (pair, lambda samples: TensorDataset(*map(torch.stack, zip(*samples, strict=True)))),
    "subset": (record, lambda samples: Subset(samples, range(len(samples) - 2, -1, -1))),
    "parts": (graph, lambda samples: ConcatDataset([samples[:3], InMemory(samples[3:])])),
    "in memory": (graph, InMemory),
    "slice": (graph, lambda samples: InMemory(samples)[1:]),
    **{
        f"{keys.__name__} beside a tensor": (pair, lambda samples, k=keys: columns(samples, k))
        for keys in (list, np.array, pd.Series)
    },
}
HOLD_THE_LIST = list(INPUTS)[:6]


class Case:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.kind = list(INPUTS)[seed % len(INPUTS)]
        self.sample, make = INPUTS[self.kind]
        self.samples = list(map(self.sample, range(self.rng.randint(8, 40))))
        self.data, self.has_graphs = make(self.samples), self.sample in (graph, hetero)
        self.rows = Rows(self.data) if isinstance(self.data, dict) else self.data
        self.stock = GraphLoader if self.has_graphs else DataLoader

    def edit(self):
        """Return a drawn edit's name, and a function that makes it."""
        at, samples, new = self.rng.randrange(len(self.rows)), self.samples, self.sample(99)
        edits = {
            "nothing": lambda: None,
            "write": lambda: x_of(self.rows[at]).add_(1),
            "write through NumPy": lambda: x_of(self.rows[at]).numpy().fill(7),
        }
        if self.kind in HOLD_THE_LIST:
            edits["replace"] = lambda: samples.__setitem__(at, new)
            edits["reverse"] = samples.reverse
            edits["append"] = lambda: samples.append(new)
            edits["pop"] = samples.pop
        return self.rng.choice(list(edits.items()))

    def options(self):
        """Return drawn options, and the name of the one that this input must refuse."""
        rng = self.rng
        options = {"batch_size": rng.randint(1, 7), "drop_last": rng.random() < 0.3}
        shuffled, rank = {"shuffle": True, "seed": 1}, {"rank": 1, "world_size": 2}
        options |= rng.choice([{}, shuffled, {"sampler": [0, 3, 1, 5, 2, 4]}, shuffled | rank])
        others = {"compact": False, "pad": True, "max_nodes": 9}
        others |= {"exclude_keys": ["name"], "follow_batch": ["x"]}
        name = rng.choice([None, *others])
        if name is None:
            return options, None
        options["drop_last"] &= name != "max_nodes"
        takes = {
            "max_nodes": self.has_graphs and "sampler" not in options,
            "exclude_keys": self.sample is not pair,
            "follow_batch": self.has_graphs,
        }
        return options | {name: others[name]}, None if takes.get(name, True) else name

    def expected(self, keys, options, rows=None):
        rows = self.rows if rows is None else rows
        by_key = {keys_of(rows[i])[0]: rows[i] for i in range(len(rows))}
        samples = [by_key[key] for key in keys]
        if self.has_graphs:
            given = {k: options[k] for k in ("exclude_keys", "follow_batch") if k in options}
            return next(iter(GraphLoader(samples, len(keys), **given)))
        batch = next(iter(DataLoader(samples, len(keys))))
        for name in options.get("exclude_keys", ()):
            del batch[name]
        return batch

    def assert_right(self, batches, options):
        """The batches of a whole pass are the stock loader's, of the samples that are due."""
        assert_same(batches, [self.expected(keys_of(batch), options) for batch in batches])
        served = [key for batch in batches for key in keys_of(batch)]
        due = [keys_of(self.rows[i])[0] for i in options.get("sampler", range(len(self.rows)))]
        share = -(-len(due) // options.get("world_size", 1))
        assert len(set(served)) == len(served) or "rank" in options  # ranks may repeat a sample
        if "max_nodes" not in options:
            assert len(served) == share - share % options["batch_size"] * options["drop_last"]
        if "shuffle" not in options:
            assert served == due[: len(served)]


def x_of(sample):
    if isinstance(sample, HeteroData):
        return sample["a"].x
    return sample[1 if isinstance(sample, tuple) else "x"]


def keys_of(batch):
    return torch.as_tensor(batch[0 if type(batch) in (tuple, list) else "key"]).view(-1).tolist()


def taken(batches, options, count=None):
    batches = list(itertools.islice(batches, count))
    return list(map(fastbatch.unpad, batches)) if options.get("pad") else batches


@pytest.mark.parametrize("seed", range(168))
def test_a_loader_that_is_edited_and_resumed(seed):
    case = Case(seed)
    options, refused = case.options()
    if refused is not None:
        with pytest.raises((TypeError, ValueError), match=refused):
            fastbatch.Loader(case.data, **options)
        return
    loader, resumed = (fastbatch.Loader(case.data, **options) for _ in range(2))
    case.assert_right(taken(loader, options), options)
    outdated, length = loader.state_dict(), len(case.rows)
    case.edit()[1]()
    head = taken(batches := iter(loader), options, case.rng.randint(1, max(len(loader), 1)))
    state = json.loads(json.dumps(loader.state_dict()))
    rest, following = taken(batches, options), taken(loader, options)
    case.assert_right(head + rest, options)
    case.assert_right(following, options)
    if len(case.rows) != length:
        with pytest.raises(ValueError, match=f"{length}.*{len(case.rows)}"):
            resumed.load_state_dict(outdated)
    resumed.load_state_dict(state)
    assert_same(taken(resumed, options) or taken(resumed, options), rest or following)


@pytest.mark.parametrize("seed", range(56))
def test_a_loader_that_is_edited_in_mid_epoch_serves_old_or_new_batches(seed):
    case = Case(seed)
    loader, old = fastbatch.Loader(case.data, 3, shuffle=True), copy.deepcopy(case.rows)
    next(batches := iter(loader))
    case.edit()[1]()
    for batch in batches:
        try:
            assert_same(batch, case.expected(keys_of(batch), {}, old))
        except AssertionError:
            assert_same(batch, case.expected(keys_of(batch), {}))
    case.assert_right(list(loader), {"batch_size": 3, "drop_last": False, "shuffle": True})


@pytest.mark.parametrize("seed", [s for s in range(112) if s % len(INPUTS) < 11])
def test_a_registered_loader_that_is_edited_at_any_step(seed):
    def script():
        case = Case(seed)
        data = fastbatch.deterministic(case.data) if isinstance(case.data, Own) else case.data
        loader = case.stock(data, case.rng.randint(4, 7), shuffle=case.rng.random() < 0.5)
        (name, edit), step, batches = case.edit(), case.rng.randrange(2 * len(loader)), []
        for _ in range(3):
            for batch in loader:
                batches.append(batch)
                if len(batches) == step + 1 and name != "pop":  # the stock loader would raise
                    edit()
        return batches

    assert compare(script, fastbatch.register) == []
