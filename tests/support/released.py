"""How each object in tests/compat/fixtures/mid_epoch.pickle.gz was made and run, by public names.

The release ran this very code, and its pickles name the functions here. So no entry may change.
"""

import itertools
from collections.abc import Mapping
from functools import partial

import torch
import users_classes as users
from torch.utils import data as stock
from torch_geometric import transforms
from torch_geometric.data import Data, HeteroData

import fastbatch
from fastbatch import (
    Convert,
    DistributedSampler,
    Loader,
    Ragged,
    RandomSampler,
    Sampler,
    ShardLoader,
    deterministic,
    pack,
)

N = 11
SHARDS = [range(4), range(4, 6), range(6, 14), range(14, 19)]
FILES = [f"shard{key}.safetensors" for key in range(len(SHARDS))]  # in the working directory
WEIGHTS = [1, 2, 3, 0, 5, 1, 1, 4, 1, 2, 9]
SHUFFLED = {"shuffle": True, "seed": 7}
WEIGHTED = {"weights": WEIGHTS, "num_samples": 14, "seed": 7}
RANK = {"rank": 1, "world_size": 2}
KNOWN = {"lengths": [len(shard) for shard in SHARDS]}
GROUPED = {"group_by_length": True}


def rows(ids=range(N)):
    return torch.tensor(ids) + 100


def columns(ids=range(N)):
    return {"x": rows(ids)[:, None] / 2, "y": rows(ids), "name": [f"n{i}" for i in ids]}


def graph(i, key="x"):
    nodes = torch.arange(2 + i % 3)
    fields = {key: (nodes[:, None] + torch.tensor([i, -i])).float()}
    edges = torch.stack([nodes, nodes.roll(1)])[:, i % 2 :]
    return Data(**fields, edge_index=edges, y=torch.tensor([i]))


def graphs(ids=range(N)):
    return [graph(i) for i in ids]


def points(ids=range(N)):
    return [graph(i, "pos") for i in ids]


def hetero(ids=range(N)):
    return [
        HeteroData(
            a={"x": g.x}, b={"x": g.x[:1] + 1}, a__to__a={"edge_index": g.edge_index.clone()}
        )
        for g in graphs(ids)
    ]


def graph_dicts(ids=range(N)):
    return fastbatch.Graphs([g.to_dict() for g in graphs(ids)], "x", ["edge_index"])


def tokens():
    return [[i + 1] * (1 + i * 3 % 7) for i in range(19)]


def mixed(ids):
    ragged = Ragged([tokens()[i] for i in ids], padding_side="left", pad_to_multiple_of=2)
    return columns(ids), ragged, Convert(rows(ids), torch.float32, 1, 2), pack(rows(ids))


def shard(kind, key):
    return kind(SHARDS[key])


def generator():
    return torch.Generator().manual_seed(5)


def moves():
    steps = [transforms.RandomRotate(90), transforms.RandomFlip(0), transforms.RandomJitter(0.5)]
    return transforms.Compose([transforms.Center(), *steps])


def numbers(size=2, **options):
    return Loader(rows(), size, **options)


def moved(size=2, **options):
    return Loader(points(), size, transform=moves(), **options)


def text(size=3, **options):
    samples = [{"input_ids": ids} for ids in tokens()]
    return Loader(samples, size, pad_values={"input_ids": 0}, **options)


def shards(kind=rows, size=3, cls=ShardLoader, **options):
    options = options if kind is rows else {"prefetch": 0, **options}  # which is quicker here
    return cls(range(len(SHARDS)), size, load=partial(shard, kind), **options)


def module(*splits, **options):
    return fastbatch.lightning.DataModule(*splits, **options)


def after(made, method, *arguments):
    getattr(made, method)(*arguments)
    return made


def after_an_epoch(made):
    list(made)
    return made


def in_a_lap(made):
    """As when Lightning's `CombinedLoader` cycles it."""
    return after(made, "load_state_dict", {**made.state_dict(), "lap": 2})


def epoch_by_epoch():
    return stock.DistributedSampler(range(N), 2, 1, seed=3)


LOADERS = {
    "Sampler": lambda: Sampler(N, 2),
    "Sampler, shuffled": lambda: Sampler(N, 2, **SHUFFLED),
    "Sampler, drop_last": lambda: Sampler(N, 3, drop_last=True, **SHUFFLED),
    "Sampler, no seed": lambda: Sampler(N, 2, True),
    "Sampler, generator": lambda: Sampler(N, 2, True, generator=generator()),
    "Sampler, weighted": lambda: Sampler(N, 3, **WEIGHTED),
    "Sampler, weighted ranks": lambda: Sampler(N, 2, **WEIGHTED, **RANK),
    "Sampler, ranks that pad": lambda: Sampler(N, 2, **SHUFFLED, **RANK),
    "Sampler, ranks that drop": lambda: Sampler(N, 2, uneven="drop", **SHUFFLED, **RANK),
    "Sampler, ranks that keep": lambda: Sampler(N, 2, uneven="keep", **SHUFFLED, **RANK),
    "Sampler, ranks and no seed": lambda: Sampler(N, 2, True, **RANK),
    "Sampler, distributed with no group": lambda: Sampler(N, 2, distributed=True, **SHUFFLED),
    "Sampler, over a store": lambda: Sampler(pack(rows()), 2, **SHUFFLED),
    "Sampler, after set_epoch": lambda: after(Sampler(N, 2, **SHUFFLED), "set_epoch", 5),
    "Sampler, subclass": lambda: users.MySampler(N, 2, **SHUFFLED),
    "RandomSampler": lambda: RandomSampler(range(N)),
    "RandomSampler, laps": lambda: RandomSampler(range(4), num_samples=N),
    "RandomSampler, replacement": lambda: RandomSampler(range(N), True, 7),
    "RandomSampler, generator": lambda: RandomSampler(range(N), generator=generator()),
    "RandomSampler, subclass": lambda: users.MyRandomSampler(range(N)),
    "DistributedSampler": lambda: DistributedSampler(range(N), 2, 1, seed=3),
    "DistributedSampler, in order": lambda: DistributedSampler(range(N), 3, 2, False),
    "DistributedSampler, drop_last": lambda: DistributedSampler(range(N), 2, 0, drop_last=True),
    "DistributedSampler, subclass": lambda: users.MyDistributedSampler(range(N), 2, 1),
    "rows": numbers,
    "rows, shuffled": lambda: numbers(**SHUFFLED),
    "rows, no seed": lambda: numbers(shuffle=True),
    "rows, generator": lambda: numbers(shuffle=True, generator=generator()),
    "rows, drop_last": lambda: numbers(3, drop_last=True, **SHUFFLED),
    "rows, weighted": lambda: numbers(3, **WEIGHTED),
    "rows, ranks that pad": lambda: numbers(**SHUFFLED, **RANK),
    "rows, ranks that drop": lambda: numbers(uneven="drop", **SHUFFLED, **RANK),
    "rows, ranks that keep": lambda: numbers(uneven="keep", **RANK),
    "rows, padded": lambda: numbers(4, pad=True, **SHUFFLED),
    "rows, copied": lambda: numbers(copy=True, backend="torch", num_workers=0, **SHUFFLED),
    "rows, batch_transform": lambda: numbers(batch_transform=users.Scale(2), **SHUFFLED),
    "rows, transform in Python": lambda: numbers(transform=users.noisy, **SHUFFLED),
    "rows, deterministic": lambda: numbers(transform=deterministic(users.Scale(3))),
    "rows, after set_epoch": lambda: after(numbers(**SHUFFLED), "set_epoch", 5),
    "rows, after an epoch": lambda: after_an_epoch(numbers(**SHUFFLED)),
    "rows, after refresh": lambda: after(after_an_epoch(numbers(**SHUFFLED)), "refresh"),
    "rows, in a lap": lambda: in_a_lap(numbers(**SHUFFLED)),
    "rows, a Sampler set": lambda: after(numbers(), "__setattr__", "sampler", Sampler(N, 3, True)),
    "rows, subclass": lambda: users.MyLoader(rows(), 2, **SHUFFLED),
    "rows, subclass that saves": lambda: users.SavingLoader(rows(), 2, **SHUFFLED),
    "rows, profiled": lambda: fastbatch.profile(numbers(**SHUFFLED), quiet=True),
    "rows, none": lambda: Loader([], 2),
    "a subset of a store": lambda: Loader(pack(rows()).subset([9, 1, 4, 7, 3]), 2, **SHUFFLED),
    "a dataset": lambda: Loader(users.Squares(), 3, **SHUFFLED),
    "a dataset, frozen": lambda: Loader(stock.TensorDataset(rows()), 3, freeze=True, **SHUFFLED),
    "columns": lambda: Loader(columns(), 4, **SHUFFLED),
    "columns, padded": lambda: Loader(columns(), 4, pad=True, **SHUFFLED),
    "columns, converted": lambda: Loader((Convert(rows(), torch.float32, 1, 2), rows()), 4),
    "graphs": lambda: Loader(graphs(), 4, follow_batch=["x"], exclude_keys=["y"]),
    "graphs, shuffled": lambda: Loader(graphs(), 4, **SHUFFLED),
    "graphs, weighted": lambda: Loader(graphs(), 5, **WEIGHTED),
    "graphs, max_nodes in order": lambda: Loader(graphs(), 4, max_nodes=9),
    "graphs, max_nodes": lambda: Loader(graphs(), 4, max_nodes=9, **SHUFFLED),
    "graphs, max_edges": lambda: Loader(graphs(), 4, max_edges=7, **SHUFFLED),
    "graphs, weighted budget": lambda: Loader(graphs(), 4, max_nodes=9, **WEIGHTED),
    "graphs, budget and ranks": lambda: Loader(graphs(), 4, max_nodes=7, **SHUFFLED, **RANK),
    "graphs, padded": lambda: Loader(graphs(), 4, pad=True, **SHUFFLED),
    "graphs, padded budget": lambda: Loader(
        graphs(), 4, max_nodes=11, max_edges=9, pad={"y": "graphs"}, **SHUFFLED
    ),
    "graphs, dense": lambda: Loader(graphs(), 4, dense=True, **SHUFFLED),
    "graphs, dense budget": lambda: Loader(graphs(), 4, dense=True, max_nodes=12, **SHUFFLED),
    "graphs, dense and padded": lambda: Loader(graphs(), 4, dense=True, pad=True, **SHUFFLED),
    "hetero, budget": lambda: Loader(hetero(), 4, max_nodes={"a": 9}, **SHUFFLED),
    "hetero, padded": lambda: Loader(hetero(), 4, max_nodes=15, pad=True, **SHUFFLED),
    "dicts of graphs": lambda: Loader(graph_dicts(), 4, **SHUFFLED),
    "dicts of graphs, padded": lambda: Loader(graph_dicts(), 4, max_nodes=11, pad=True, **SHUFFLED),
    "points, in order": lambda: moved(4, seed=7),
    "points, no seed": lambda: moved(4, shuffle=True),
    "points, weighted": lambda: moved(5, **WEIGHTED),
    "points, ranks": lambda: moved(**SHUFFLED, **RANK),
    "points, ranks and no seed": lambda: moved(shuffle=True, **RANK),
    "points, padded budget": lambda: moved(4, max_nodes=12, pad=True, **SHUFFLED),
    "points, picked": lambda: Loader(points(), 4, transform=transforms.FixedPoints(2), **SHUFFLED),
    "points, a store's transform": lambda: Loader(pack(points(), transform=moves()), 4, **SHUFFLED),
    "text": lambda: text(7, padding_side="left", pad_to_multiple_of=4, **SHUFFLED),
    "text, max_tokens in order": lambda: text(8, max_tokens=24),
    "text, max_tokens": lambda: text(8, max_tokens=24, **SHUFFLED),
    "text, grouped in order": lambda: text(**GROUPED),
    "text, grouped": lambda: text(**GROUPED, **SHUFFLED),
    "text, grouped, max_tokens": lambda: text(8, max_tokens=16, **GROUPED, **SHUFFLED),
    "text, grouped, drop_last": lambda: text(drop_last=True, **GROUPED, **SHUFFLED),
    "text, grouped, weighted": lambda: text(weights=range(19), seed=7, **GROUPED),
    "text, grouped, ranks": lambda: text(**GROUPED, **SHUFFLED, **RANK),
    "ragged, padded": lambda: Loader(Ragged(tokens()), 7, pad=True, **SHUFFLED),
    "ragged, flat budget": lambda: Loader(Ragged(tokens(), True), 8, max_tokens=20, **SHUFFLED),
    "sampler=list": lambda: numbers(sampler=[9, 2, 4, 4, 0, 7, 1]),
    "sampler=Sequential": lambda: numbers(3, sampler=stock.SequentialSampler(range(N))),
    "sampler=Sequential, padded": lambda: numbers(4, sampler=range(N), pad=True),
    "sampler=torch's Random": lambda: numbers(sampler=stock.RandomSampler(range(N))),
    "sampler=torch's Weighted": lambda: numbers(
        sampler=stock.WeightedRandomSampler(WEIGHTS, 9, generator=generator())
    ),
    "sampler=torch's DistributedSampler": lambda: numbers(sampler=epoch_by_epoch()),
    "sampler=torch's DistributedSampler, draws": lambda: moved(sampler=epoch_by_epoch()),
    "sampler=RandomSampler": lambda: numbers(sampler=RandomSampler(range(N)), drop_last=True),
    "sampler=RandomSampler, draws": lambda: moved(4, sampler=RandomSampler(range(N)), seed=7),
    "sampler=DistributedSampler": lambda: numbers(sampler=DistributedSampler(range(N), 2, 1)),
    "sampler=DistributedSampler, draws and no seed": lambda: moved(
        sampler=DistributedSampler(range(N), 2, 1)
    ),
    "sampler=own": lambda: numbers(sampler=users.Rotating(N)),
    "sampler=range, draws": lambda: moved(4, sampler=range(N), seed=7),
    "batch_sampler=list": lambda: numbers(1, batch_sampler=[[3], [1, 4], [5, 9, 2], [6]]),
    "batch_sampler=torch's": lambda: numbers(
        1, batch_sampler=stock.BatchSampler(range(N), 3, True)
    ),
    "batch_sampler=Sampler": lambda: numbers(1, batch_sampler=Sampler(N, 2, **SHUFFLED)),
    "batch_sampler=Sampler, draws": lambda: moved(1, batch_sampler=Sampler(N, 4, **SHUFFLED)),
    "batch_sampler=a Loader's": lambda: numbers(1, batch_sampler=numbers().batch_sampler),
    "batch_sampler=a shuffled Loader's": lambda: numbers(
        1, batch_sampler=numbers(**SHUFFLED).batch_sampler
    ),
    ".sampler, in order": lambda: numbers().sampler,
    ".sampler, shuffled": lambda: numbers(**SHUFFLED, **RANK).sampler,
    ".sampler, budget in order": lambda: Loader(graphs(), 4, max_nodes=9).sampler,
    ".sampler, budget": lambda: Loader(graphs(), 4, max_nodes=9, **SHUFFLED).sampler,
    ".sampler, grouped in order": lambda: text(**GROUPED).sampler,
    ".sampler, grouped": lambda: text(**GROUPED, **SHUFFLED).sampler,
    ".batch_sampler": lambda: numbers(**SHUFFLED).batch_sampler,
    ".batch_sampler, budget": lambda: text(8, max_tokens=24, **SHUFFLED).batch_sampler,
    ".batch_sampler, of sampler=": lambda: numbers(sampler=RandomSampler(range(N))).batch_sampler,
    "shards": lambda: shards(**KNOWN),
    "shards, shuffled": lambda: shards(**KNOWN, **SHUFFLED),
    "shards, unknown lengths": lambda: shards(**SHUFFLED),
    "shards, drop_last": lambda: shards(drop_last=True, prefetch=0, shuffle=True),
    "shards, ranks that pad": lambda: shards(**KNOWN, **SHUFFLED, **RANK),
    "shards, ranks that drop": lambda: shards(uneven="drop", **SHUFFLED, **RANK),
    "shards, ranks that keep": lambda: shards(uneven="keep", **KNOWN, **RANK),
    "shards, padded rows": lambda: shards(size=4, pad=True, **SHUFFLED),
    "shards, max_nodes": lambda: shards(graphs, 6, max_nodes=14, **SHUFFLED),
    "shards, budget and ranks": lambda: shards(graphs, 4, max_edges=8, **SHUFFLED, **RANK),
    "shards, padded budget": lambda: shards(graphs, 6, max_nodes=16, pad=True, **SHUFFLED),
    "shards, dense": lambda: shards(graphs, 7, dense=True, **KNOWN, **SHUFFLED),
    "shards, hetero": lambda: shards(hetero, 7, max_nodes={"a": 18}, **SHUFFLED),
    "shards, dicts of graphs": lambda: shards(graph_dicts, 7, **SHUFFLED),
    "shards, mixed columns": lambda: shards(mixed, 7, **SHUFFLED),
    "shards, budget and no group yet": lambda: shards(graphs, 6, max_nodes=14, distributed=True),
    "shards, draws": lambda: shards(points, 7, transform=moves(), **KNOWN, **SHUFFLED),
    "shards, batch_transform": lambda: shards(batch_transform=users.Scale(2), **SHUFFLED),
    "shards, after set_epoch": lambda: after(shards(**SHUFFLED), "set_epoch", 5),
    "shards, after an epoch": lambda: after_an_epoch(shards(**SHUFFLED)),
    "shards, subclass": lambda: shards(cls=users.MyShardLoader, **KNOWN, **SHUFFLED),
    "files": lambda: ShardLoader(FILES, 7, verify=True, **SHUFFLED),
    "files, padded budget": lambda: ShardLoader(FILES, 4, max_nodes=11, pad=True, **RANK),
    "files, by load=": lambda: ShardLoader(FILES, 7, load=fastbatch.load, prefetch=0),
    "DataModule": lambda: module(rows, rows(range(3)), batch_size=2, eval_batch_size=3, seed=7),
    "DataModule, set up": lambda: after(module(rows(), rows, batch_size=2), "setup", "fit"),
    "DataModule, weighted": lambda: module(rows(), batch_size=3, drop_last=True, **WEIGHTED),
    "DataModule, batch transforms": lambda: module(
        rows(), rows(), batch_size=4, train_transform=torch.neg, batch_transform=users.Scale(2)
    ),
    "DataModule, draws and a budget": lambda: after(
        module(
            points,
            points(range(2)),
            batch_size=4,
            max_nodes=12,
            transform=moves(),
            eval_transform=transforms.Center(),
        ),
        "setup",
    ),
    "DataModule, grouped": lambda: module(Ragged(tokens()), batch_size=5, seed=7, **GROUPED),
    "DataModule, shards": lambda: after(module(shards(**SHUFFLED), shards()), "setup", "fit"),
    "DataModule, subclass": lambda: after(users.MyDataModule(N, batch_size=2), "setup", "fit"),
}

# The second has loaded the state that the first had in mid-epoch, and has begun no pass.
RESUMED = {
    "Sampler, resumed": (LOADERS["Sampler, shuffled"], lambda: Sampler(N, 1, True, **RANK)),
    "RandomSampler, resumed": (LOADERS["RandomSampler"], LOADERS["RandomSampler"]),
    "DistributedSampler, resumed": (
        LOADERS["DistributedSampler"],
        lambda: DistributedSampler(range(N), 1, 0, seed=3),
    ),
    "rows, resumed": (LOADERS["rows, ranks that pad"], lambda: numbers(1, shuffle=True)),
    "points, resumed": (lambda: moved(**SHUFFLED), lambda: moved(3, shuffle=True)),
    "graphs, resumed at another budget": (
        lambda: Loader(graphs(), 2, max_nodes=6, **SHUFFLED),
        lambda: Loader(graphs(), 4, True, max_nodes=8),
    ),
    "text, max_tokens, resumed on ranks": (
        lambda: text(8, max_tokens=14, **SHUFFLED),
        lambda: text(8, max_tokens=14, shuffle=True, **RANK),
    ),
    "text, grouped, resumed at another size": (
        LOADERS["text, grouped"],
        lambda: text(4, shuffle=True, **GROUPED),
    ),
    "text, grouped, resumed on ranks": (
        LOADERS["text, grouped, max_tokens"],
        lambda: text(2, max_tokens=12, shuffle=True, **GROUPED, **RANK),
    ),
    "sampler=range, resumed": (lambda: numbers(sampler=range(N)),) * 2,
    "shards, resumed": (LOADERS["shards, unknown lengths"], lambda: shards(shuffle=True)),
    "shards, resumed on more ranks": (
        LOADERS["shards, shuffled"],
        lambda: shards(size=2, shuffle=True, **KNOWN, **RANK),
    ),
    "shards, resumed on fewer ranks": (
        lambda: shards(size=2, **SHUFFLED, **RANK),
        lambda: shards(shuffle=True),
    ),
    "shards, budget, resumed on ranks": (
        lambda: shards(graphs, 3, max_nodes=8, **SHUFFLED),
        lambda: shards(graphs, 3, max_nodes=7, shuffle=True, **RANK),
    ),
    "DataModule, resumed": (LOADERS["DataModule"], lambda: module(rows, batch_size=3)),
}


def batch_of(data, **options):
    return next(iter(Loader(data, 2, **options)))


BATCHES = {
    "graphs": lambda: batch_of(graphs(), follow_batch=["x"]),
    "hetero": lambda: batch_of(hetero()),
    "padded graphs": lambda: batch_of(graphs(), pad=True),
    "padded hetero": lambda: batch_of(hetero(), pad=True),
    "dense graphs": lambda: batch_of(graphs(), dense=True),
    "padded dense graphs": lambda: batch_of(graphs(), dense=True, pad=True),
    "dict of graphs": lambda: batch_of(graph_dicts()),
    "padded dict of graphs": lambda: batch_of(graph_dicts(), pad=True),
    "padded rows": lambda: batch_of(rows(range(1)), pad=True),
    "text": lambda: next(iter(text())),
    "sequences": lambda: batch_of(Ragged(tokens())),
    "left sequences": lambda: batch_of(Ragged(tokens(), padding_side="left")),
    "flat sequences": lambda: batch_of(Ragged(tokens(), flat=True)),
    "padded sequences": lambda: batch_of(Ragged(tokens()), pad=True),
}


def packed(data):
    return pack(data).collate([3, 0, 4])


def applied(transform):
    return pack(rows(), transform=transform).collate([3, 0])


def called(collate):
    return collate([3, 0])


def served():
    with fastbatch.register():
        loader = after_an_epoch(stock.DataLoader(stock.TensorDataset(rows()), 4, True))
        assert fastbatch.status(loader)
        return loader


# How each of the other objects is made, and what is done with it.
OTHERS = {
    "Convert": (lambda: Convert(rows()[:, None], torch.float16, [100], torch.tensor(4)), packed),
    "Convert of a Ragged": (lambda: Convert(Ragged(tokens()), torch.float32), packed),
    "Ragged": (
        lambda: Ragged(tokens(), pad_value=-1, padding_side="left", pad_to_multiple_of=4),
        packed,
    ),
    "flat Ragged": (lambda: Ragged(tokens(), flat=True), packed),
    "Graphs": (graph_dicts, packed),
    "samples of Graphs": (lambda: [graph_dicts()[i] for i in range(5)], packed),
    "deterministic transform": (lambda: deterministic(users.Scale(3)), applied),
    "deterministic builtin": (lambda: deterministic(torch.neg), applied),
    "deterministic dataset": (lambda: deterministic(stock.TensorDataset(rows())), packed),
    "Collater": (lambda: fastbatch.pyg.Collater(graphs(), follow_batch=["x"]), called),
    "a store's collate": (lambda: pack(columns()).collate, called),
    "a store's dataloader": (lambda: pack(rows()).dataloader(4, True), list),
    "collate of a store": (lambda: partial(fastbatch.collate, store=pack(rows())), called),
    "a loader's collate_fn": (lambda: numbers(batch_transform=torch.neg).collate_fn, called),
    "a loader's dict of columns": (lambda: Loader(columns()).dataset, lambda d: [len(d), d["y"]]),
    "a loader's tuple of columns": (lambda: Loader((rows(),)).dataset, lambda d: [len(d), d[0]]),
    "a ShardLoader's sampler": (lambda: shards(**SHUFFLED).sampler, lambda s: s.state_dict()),
    "profile": (
        lambda: after_an_epoch(fastbatch.profile(stock.DataLoader(rows(), 4), quiet=True)),
        lambda timed: [len(timed.waits), 0 < timed.share <= 1, timed.batch_size, list(timed)],
    ),
    "status": (
        lambda: fastbatch.status(stock.DataLoader(rows())),
        lambda status: [status.served, bool(status), status.store],
    ),
    "a DataLoader that was served": (served, list),
}


def stateful_dataloader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(rows(), 2, sampler=RandomSampler(range(N)))


def plain(value):
    """A batch as lists, dicts and numbers."""
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.flatten().tolist()]
    if isinstance(value, Data | HeteroData):
        return [type(value).__name__, value.num_graphs, plain(value.to_dict())]
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value if isinstance(value, Mapping) else value._asdict()
        return {key: plain(item) for key, item in items.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def resumable(made):
    """What has the state: for a batch sampler, its sampler."""
    return made if hasattr(made, "state_dict") else made.sampler


def begin(name, made, epoch):
    if "DistributedSampler" in name:  # which stays in its epoch until it is told
        made.set_epoch(epoch)
    return iter(made.train_dataloader() if "DataModule" in name else made)


def two_passes(name, made, epoch):
    torch.default_generator.manual_seed(1)
    return [list(begin(name, made, epoch + i)) for i in range(2)]


def into_epoch_1(name, made, resumed=False):
    """Leave it two batches into a pass."""
    torch.default_generator.manual_seed(1)
    if not resumed:
        list(begin(name, made, 0))
    list(itertools.islice(begin(name, made, 1), 2))
    return made


def build(name, loaded=True):
    torch.default_generator.manual_seed(0)
    if name in LOADERS:
        return LOADERS[name]()
    first, second = RESUMED[name]
    if not loaded:
        return second()
    state = into_epoch_1(name, first()).state_dict()
    return after(second(), "load_state_dict", state)


def facts(made):
    """What a user can read off it."""
    names = "batch_size", "eval_batch_size", "drop_last", "seed", "epoch", "shuffle", "num_samples"
    found = {name: getattr(made, name) for name in names if hasattr(made, name)}
    try:
        found["len"] = len(made)
    except (TypeError, ValueError):
        found["len"] = None
    if hasattr(made, "own"):
        found |= {"class": type(made).__name__, "own": made.own()}
    if getattr(made, "val_dataloader", None):
        found["val"] = plain(list(made.val_dataloader()))
    return found
