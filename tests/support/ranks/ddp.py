"""One rank of plain DDP. The first run is killed in its second epoch, and the next resumes it."""

import copy
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from launch import report
from torch_geometric.data import Data

import fastbatch
from fastbatch.pyg import NeighborLoader

folder, rows = Path(sys.argv[1]), torch.arange(47)
early = {told: fastbatch.Loader(rows, 4, True, distributed=told) for told in (True, None)}
counted = []
uncounted = {"load": lambda key: counted.append(key) or rows.split([30, 0, 4, 13])[key], "seed": 0}
early["shards"] = fastbatch.ShardLoader(range(4), 4, distributed=True, **uncounted)
graph = Data(edge_index=torch.tensor([[0], [1]]), num_nodes=3)
early["own seeds"] = NeighborLoader(graph, [1], [int(os.environ["RANK"])], distributed=True)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
early[True].sampler.seed = rank


def outcome(make):
    try:
        return [batch.tolist() for batch in make()]
    except (RuntimeError, ValueError) as error:
        return str(error)


seen = {
    "early": outcome(lambda: early[True]),
    "early, untold": outcome(lambda: early[None]),
    "untold": outcome(lambda: fastbatch.Sampler(47, 4)),
    "untold sampler": outcome(lambda: fastbatch.Loader(rows, 4, sampler=range(47))),
    "whole": outcome(lambda: fastbatch.Loader(rows, 47, distributed=False)),
    "keep": outcome(lambda: fastbatch.Loader(rows[:13], 2, distributed=True, uneven="keep")),
    "one sample": outcome(lambda: fastbatch.Loader(rows[:1], 4, True, distributed=True)),
    "lengths": outcome(lambda: fastbatch.Loader(rows[rank:], 4, distributed=True)),
    "seeds": outcome(lambda: fastbatch.Sampler(47, 4, True, seed=rank, distributed=True)),
    "own seeds": outcome(lambda: NeighborLoader(graph, [1], [rank], distributed=True)),
    "own seeds, early": outcome(lambda: early["own seeds"]),
    "items": outcome(lambda: fastbatch.Loader(rows, 4, sampler=fastbatch.DistributedSampler(rows))),
    "epochs": [[], [], []],
    "shards": [[], [], []],
}
edited = fastbatch.Loader(pool := list(range(47)), 4, True, distributed=True)
pool[0] += 1_000 * rank  # so rank 0 does not pack again, and must not be waited for
seen["edited"] = outcome(lambda: (batch % 1_000 for batch in edited))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
lengths, checkpoint = [30, 0, 4, 13], folder / "loader.pt"
parts = {"load": rows.split(lengths).__getitem__, "lengths": lengths, "distributed": True}
loaders = {
    "epochs": fastbatch.Loader(rows, 4, True, distributed=True),
    "shards": fastbatch.ShardLoader(range(4), 4, True, **parts),
}
unbroken = copy.deepcopy(loaders["shards"])
seen["unbroken"] = [[batch.tolist() for batch in unbroken] for _ in range(3)]
seen["shard order"] = outcome(lambda: fastbatch.ShardLoader([rank, 1, 2, 3], 4, **parts))
late = fastbatch.ShardLoader(range(4), 4, distributed=True, **uncounted)
seen["counted"] = list(counted)
told = fastbatch.ShardLoader(range(4), 4, **parts)
seen["lengths learned"] = [outcome(lambda own=own: own) for own in (told, late, early["shards"])]
seen["bad shard"] = outcome(
    lambda: fastbatch.ShardLoader(["1", "x"], 4, load=lambda key: [int(key)], distributed=True)
)
graphs = fastbatch.Graphs([{"z": [1] * (1 + i % 5), "y": i} for i in range(47)], "z")
budget = {"load": lambda at: graphs[at : at + 16], "max_nodes": 11, "pad": True}
padded = fastbatch.ShardLoader([0, 16, 32], 6, True, distributed=True, **budget)
seen["budget"] = [fastbatch.unpad(batch)["y"].tolist() for batch in padded]
resumes = checkpoint.exists()
if resumes:
    for name, state in torch.load(checkpoint, weights_only=True).items():
        loaders[name].load_state_dict(state)
for epoch in range(loaders["epochs"].state_dict()["epoch"], 3):
    for loader in loaders.values():
        loader.set_epoch(epoch)
    for step, batches in enumerate(zip(*loaders.values(), strict=True)):
        model(torch.cat(batches)[:, None].float()).sum().backward()
        for name, batch in zip(loaders, batches, strict=True):
            seen[name][epoch].append(batch.tolist())
        seen["state"] = {name: loader.state_dict() for name, loader in loaders.items()}
        if not resumes and (epoch, step) == (1, 1):
            if rank == 0:
                torch.save(seen["state"], checkpoint)
            report(folder, seen, kill=True)
del model  # which would keep gloo's threads running while Python exits
report(folder, seen)
