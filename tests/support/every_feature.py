"""Uses each feature that the C++ extension serves. As a script, it does without the extension."""

import pickle
import sys
import warnings
from pathlib import Path

import torch


def results(folder):
    from torch_geometric.loader import DataLoader
    from torch_geometric.transforms import RandomJitter

    import fastbatch
    from examples.data import random_graphs

    torch.manual_seed(0)
    graphs, rows = random_graphs(60, nodes=6), torch.arange(300)
    for graph in graphs:
        graph.pos = torch.randn(graph.num_nodes, 3)
    texts = [{"ids": list(range(1 + i * 7 % 23))} for i in range(80)]
    edges = torch.tensor([0.0, -0.0, 255, 256, 2**-24, 65504, float("nan"), 1 / 3, -(2.0**31)])
    narrow = {f"{i}": torch.stack([edges[0], edge]).repeat(5) for i, edge in enumerate(edges)}
    narrow |= {"hot": torch.eye(10)[:, :9].clone(), "long": torch.arange(10) * 2**29}

    def epochs(data, batch_size=16, **options):
        loader = fastbatch.Loader(data, batch_size, shuffle=True, seed=2**63 + 5, **options)
        batches = [*loader, *loader]
        plain = [b.to_dict() if hasattr(b, "to_dict") else b for b in batches]
        return [plain, loader.state_dict(), loader.store.nbytes]

    made = {
        "rows": epochs(rows),
        "ranks": epochs(rows, rank=2, world_size=7),
        "weights": epochs(rows, weights=rows % 5, num_samples=90),
        "far": fastbatch.permutation(2**40 + 3, seed=1, epoch=9, start=2**39, count=50),
        "items": list(fastbatch.DistributedSampler(rows, 3, 1)),
        "graphs": epochs(graphs, follow_batch=["x"]),
        "budget": epochs(graphs, max_nodes=50, max_edges=120),
        "padded": epochs(graphs, max_nodes=50, pad=True),
        "dense": epochs(graphs, dense=True, max_nodes=60),
        "jitter": epochs(graphs, transform=RandomJitter(0.1)),
        "text": epochs(texts, pad_values={"ids": -1}, max_tokens=99, group_by_length=True),
        "compact": epochs(narrow, copy=True),
    }
    links = fastbatch.pyg.LinkNeighborLoader(graphs[0], [1, 2], neg_sampling="binary", seed=1)
    made["neighbours"] = [batch.to_dict() for batch in links]
    paths = fastbatch.pack(graphs).save_shards(folder / "shards", max_bytes=8_000)
    made["files"] = [Path(path).stat().st_size for path in paths]
    made["shards"] = [b.to_dict() for b in fastbatch.ShardLoader(paths, 7, shuffle=True, seed=1)]
    fastbatch.register()
    made["register"], loader = [], DataLoader(graphs, 8, shuffle=True)
    for edit in (lambda: None, lambda: graphs[3].x.add_(1), lambda: graphs[5].x.numpy().fill(7)):
        edit()
        made["register"] += [batch.x for batch in loader]
    return made


if __name__ == "__main__":
    sys.modules["_fastbatch_cpu"] = None
    folder = Path(sys.argv[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        made = results(folder)
    given = pickle.loads((folder / "store.pickle").read_bytes())
    made["pickle"] = given.collate([2, 0])
    try:
        sys.modules["fastbatch"].pack(torch.ones(1), backend="cpu")
    except RuntimeError as error:
        told = [str(each.message) for each in caught if each.category is UserWarning]
        (folder / "results.pickle").write_bytes(pickle.dumps((made, told, str(error))))
