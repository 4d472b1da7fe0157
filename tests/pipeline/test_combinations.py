"""Each order, cut, split, layout and source, with shards and without.

A cell gives the stock loader's batches and resumes exactly, or is refused for what it means.
"""

import collections
import contextlib
import copy
import itertools
import json
import pickle

import pytest
import torch
from oracle import assert_same
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj, to_dense_batch

import fastbatch
from fastbatch import Ragged
from fastbatch.epochs.permutation import branch

N, SHARDS = 14, [range(5), range(5, 5), range(5, 7), range(7, 14)]
TEXT = [torch.arange(1, 2 + i * 5 % 6) + 10 * i for i in range(N)]
GRAPHS = [
    Data(x=torch.arange(n * 2.0).view(n, 2) + i, edge_index=torch.arange(n).repeat(2, 2)[:, 1:])
    for i, n in enumerate(2 + i * 3 % 4 for i in range(N))
]
WEIGHTS = [i % 4 for i in range(N)]

# A sample is its number, and these columns.
SOURCES = {
    "rows": ["rows"],
    "graphs": ["graphs"],
    "text": ["text"],
    "flat text": ["flat"],
    "graphs and text": ["graphs", "text"],
}
LAYOUTS = {
    "plain": {},
    "padded": {"pad": True},
    "dense": {"dense": True},
    "dense and padded": {"dense": True, "pad": True},
}
CUTS = {
    "count": {},
    "full batches": {"drop_last": True},
    "nodes": {"max_nodes": 11},
    "tokens": {"max_tokens": 12},
    "nodes and tokens": {"max_nodes": 11, "max_tokens": 12},
    "length": {"group_by_length": True},
    "length, full batches": {"group_by_length": True, "drop_last": True},
    "length and tokens": {"group_by_length": True, "max_tokens": 12},
    "length and nodes": {"group_by_length": True, "max_nodes": 11},
    "budget, full batches": {"max_tokens": 12, "drop_last": True},
}
ORDERS = {
    "sequential": {},
    "shuffled": {"shuffle": True},
    "weighted": {"weights": WEIGHTS, "num_samples": 17},
}
SPLITS = {"one rank": (1, "pad"), "pad": (2, "pad"), "drop": (2, "drop"), "keep": (3, "keep")}


def refusal(columns, options):
    """Why the options mean nothing for these data, as the error says it."""
    by_length = options.keys() & {"max_tokens", "group_by_length"}
    if "drop_last" in options and "max_tokens" in options:
        return "every sample comes once"
    if by_length and not {"text", "flat"} & {*columns} and "dense" not in options:
        return "is for sequences"
    if "graphs" not in columns and "max_nodes" in options:
        return "max_nodes is for graphs"
    return None


def dataset(columns, rows):
    made = {
        "rows": lambda: torch.tensor(rows)[:, None] / 2,
        "graphs": lambda: [GRAPHS[i] for i in rows],
        "text": lambda: Ragged([TEXT[i] for i in rows]),
        "flat": lambda: Ragged([TEXT[i] for i in rows], flat=True),
    }
    return (torch.tensor(rows), *(made[column]() for column in columns)) if rows else []


def check(batch, columns, options):
    """Compare it with torch's and PyG's collation, and with the budget. Return its samples."""
    numbers, *values = fastbatch.unpad(batch) if "pad" in options else batch
    rows, tokens, nodes = numbers.tolist(), [0], 0
    text = [TEXT[i] for i in rows]
    for column, value in zip(columns, values, strict=True):
        if column == "rows":
            assert_same(value, numbers[:, None] / 2)
        elif column == "text":
            assert_same(value.padded, pad_sequence(text, batch_first=True))
            tokens.append(value.padded.numel())
        elif column == "flat":
            assert_same(value.values, torch.cat(text))
            tokens.append(len(value.values))
        elif "dense" in options:
            stock = Batch.from_data_list([GRAPHS[i] for i in rows])
            assert_same((value.x, value.mask), to_dense_batch(stock.x, stock.batch))
            assert_same(value.adj, to_dense_adj(stock.edge_index, stock.batch))
            tokens.append(nodes := value.mask.numel())
        else:
            assert_same(value, Batch.from_data_list([GRAPHS[i] for i in rows]))
            nodes = value.num_nodes
    assert max(tokens) <= options.get("max_tokens", 99) and nodes <= options.get("max_nodes", 99)
    assert len(rows) == 3 if "drop_last" in options else 1 <= len(rows) <= 3
    return rows


def shapes(value):
    if isinstance(value, torch.Tensor):
        return value.shape
    return tuple(map(shapes, value.to_dict().values() if isinstance(value, Data) else value))


def samples(batch, options):
    return (batch.data[0][batch.mask] if "pad" in options else batch[0]).tolist()


class Cell:
    def __init__(self, columns, options, sharded):
        self.columns, self.options, self.sharded = columns, options, sharded
        dense = {"dense": True} if "dense" in options else {}
        parts = [dataset(columns, rows) for rows in (SHARDS if sharded else [range(N)])]
        self.stores = [part and fastbatch.pack(part, **dense) for part in parts]

    def loaders(self, order, ranks, uneven, batch_size=3):
        options = {"seed": 3, "world_size": ranks, "uneven": uneven, **self.options, **order}
        options.pop("dense", None)
        if not self.sharded:
            return [
                fastbatch.Loader(*self.stores, batch_size, rank=rank, **options)
                for rank in range(ranks)
            ]
        options |= {"load": copy.copy, "lengths": [*map(len, SHARDS)], "prefetch": 0}
        return [
            fastbatch.ShardLoader(self.stores, batch_size, rank=rank, **options)
            for rank in range(ranks)
        ]

    def run(self, order, ranks, uneven):
        options, loaders = self.options, self.loaders(order, ranks, uneven)
        states, batches = [], []
        for loader in loaders:
            loader.set_epoch(1)
            states.append([loader.state_dict()])
            batches.append([])
            for batch in loader:
                batches[-1].append(batch)
                states[-1].append(json.loads(json.dumps(loader.state_dict())))
            assert len(batches[-1]) == len(loader)
        rows = [[check(batch, self.columns, options) for batch in own] for own in batches]
        if "pad" in options:
            assert len({shapes(batch) for own in batches for batch in own}) == 1
            for value in batches[0][0].data:
                tokens = value[0].numel() if isinstance(value, tuple) else 0
                assert tokens <= options.get("max_tokens", tokens)
        assert uneven == "keep" or len(set(map(len, rows))) == 1
        epoch = self.check_samples(rows, order, ranks, uneven, states[0][-1].get("draw", 0))

        step = len(rows[-1]) // 2
        state = states[0][step]
        assert all(own[step] == state for own in states)
        for loader, own in zip(loaders, rows, strict=True):
            loader.load_state_dict(state)
            resumed = pickle.loads(pickle.dumps(loader)) if loader is loaders[-1] else loader
            assert [samples(batch, options) for batch in resumed] == own[step:]

        # Other ranks go on at another batch size. Only drop_last may leave a sample out.
        left = epoch - counted(batch for own in rows for batch in own[:step])
        others = self.loaders(order, 2 if ranks != 2 else 1, "keep", batch_size=2)
        for loader in others:
            loader.load_state_dict(state)
        rest = counted(samples(batch, options) for loader in others for batch in loader)
        assert rest <= left if "drop_last" in options else rest == left

    def check_samples(self, rows, order, ranks, uneven, draw):
        """Return those of the whole epoch. A budget may have had it drawn again."""
        plain = fastbatch.Sampler(N, 99, seed=branch(3, draw), **order)
        plain.set_epoch(1)
        epoch, seen = counted(map(torch.Tensor.tolist, plain)), counted(itertools.chain(*rows))
        missing, repeated = (epoch - seen).total(), (seen - epoch).total()
        assert repeated <= (ranks - 1) * (uneven == "pad")
        assert missing < (
            3 * ranks if "drop_last" in self.options else ranks if uneven == "drop" else 1
        )
        return epoch


def counted(batches):
    return collections.Counter(itertools.chain.from_iterable(batches))


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True], ids=["store", "shards"])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("source", SOURCES)
def test_each_order_and_split_works_and_resumes_or_means_nothing(source, layout, cut, sharded):
    columns, options = SOURCES[source], {**LAYOUTS[layout], **CUTS[cut]}
    if "dense" in options and "graphs" not in columns:
        with pytest.raises(TypeError, match="dense=True is for graphs"):
            Cell(columns, options, sharded)
        return
    cell, reason = Cell(columns, options, sharded), refusal(columns, options)
    for order, split in itertools.product(ORDERS.values(), SPLITS.values()):
        with pytest.raises(ValueError, match=reason) if reason else contextlib.nullcontext():
            cell.run(order, *split)
