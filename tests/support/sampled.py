"""Graphs to sample, and the contract of PyG's sampled batches, checked in plain Python."""

import collections
import random

import torch
from torch_geometric.data import Data, HeteroData

AB, BA, AA, CA, AC = (
    ("a", "to", "b"),
    ("b", "to", "a"),
    *((x, "r", y) for x, y in ("aa", "ca", "ac")),
)


def edges(sources, targets, count, generator):
    """With hubs, isolated nodes, self-loops and repeats."""
    ends = torch.rand(2, count, generator=generator) ** torch.tensor([[1.5], [3]])
    return (ends * torch.tensor([[sources], [targets]])).long()


def graph(nodes=40, count=160, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Data(
        x=torch.randn(nodes, 3, generator=generator),
        edge_index=edges(nodes, nodes, count, generator),
        edge_attr=torch.randn(count, 2, generator=generator),
        y=torch.randint(3, (nodes,), generator=generator),
        train_mask=torch.arange(nodes) % 3 == 0,
        name="one",
    )


def hetero_graph(scale=1, seed=0):
    generator, data = torch.Generator().manual_seed(seed), HeteroData(label=torch.ones(2))
    sizes = {"a": 20 * scale, "b": 13 * scale, "c": 3}
    data["a"].x = torch.randn(sizes["a"], 3, generator=generator)
    data["a"].y = torch.randint(3, (sizes["a"],), generator=generator)
    data["b"].num_nodes = sizes["b"]
    data["c"].x = torch.randn(3, 2, generator=generator)
    for kind, count in {AB: 50, BA: 45, AA: 31, CA: 0, AC: 5}.items():
        data[kind].edge_index = edges(sizes[kind[0]], sizes[kind[2]], count * scale, generator)
        data[kind].edge_weight = torch.rand(count * scale, generator=generator)
    return data


def random_case(number):
    """The arguments of a `NeighborLoader`."""
    rng = random.Random(number)

    def fanouts():
        return [rng.choice([-1, 0, 1, 2, 3, 5, 70]) for _ in range(hops)]

    hops, nodes = rng.choice([1, 2, 2, 3]), rng.choice([1, 2, 9, 40, 300])
    if number % 2:
        data, kind = hetero_graph(rng.choice([1, 7]), number), rng.choice("aabc")
        given, nodes = {each: fanouts() for each in data.edge_types}, data[kind].num_nodes
    else:
        data, given = graph(nodes, rng.choice([0, 5, 160, 900]), number), fanouts()
    seeds = torch.tensor(rng.choices(range(nodes), k=rng.choice([1, 7, 23])))
    options = {"replace": rng.random() < 0.3, "batch_size": rng.choice([8, 16]), "seed": number}
    seeds = (kind, seeds) if number % 2 else seeds
    return {"data": data, "num_neighbors": given, "input_nodes": seeds, "shuffle": True} | options


def typed(data):
    """Its node storages and its edge storages. A `Data` has the types None and (None,) * 3."""
    if isinstance(data, HeteroData):
        return dict(data.node_items()), {k: s for k, s in data.edge_items() if "edge_index" in s}
    return {None: data}, {(None,) * 3: data}


def assert_contract(batch, data, fanouts, seeds, replace=False):
    """`seeds` are lists by node type."""
    batch = batch.clone().cpu()
    (nodes, edges), (all_nodes, all_edges) = typed(batch), typed(data)
    fanouts = fanouts if isinstance(fanouts, dict) else dict.fromkeys(all_edges, fanouts)
    found = {kind: list(seeds.get(kind, [])) for kind in all_nodes}
    first, counts = dict.fromkeys(found, 0), {kind: [len(own)] for kind, own in found.items()}
    for hop in range(len(next(iter(fanouts.values())))):
        known = {kind: len(own) for kind, own in found.items()}
        for kind, store in edges.items():
            source, _, target = kind
            start, count = sum(store.num_sampled_edges[:hop]), store.num_sampled_edges[hop]
            rows, cols = store.edge_index[:, start : start + count].tolist()
            e_ids, whole = store.e_id[start : start + count].tolist(), all_edges[kind].edge_index
            assert cols == sorted(cols) and set(cols) <= set(range(first[target], known[target]))
            for row, col, ends in zip(rows, cols, whole[:, e_ids].t().tolist(), strict=True):
                if ends[0] not in found[source]:
                    found[source].append(ends[0])
                assert (row, found[target][col]) == (found[source].index(ends[0]), ends[1])
            degrees, k = collections.Counter(whole[1].tolist()), fanouts[kind][hop]
            for col in range(first[target], known[target]):
                own = [e_id for e_id, c in zip(e_ids, cols, strict=True) if c == col]
                degree = degrees[found[target][col]]
                if replace and k >= 0:
                    assert len(own) == (k if degree else 0)
                else:
                    assert len(own) == len(set(own)) == (degree if k < 0 else min(degree, k))
        for kind, own in found.items():
            counts[kind].append(len(own) - known[kind])
        first = known
    for kind, store in nodes.items():
        assert (store.n_id.tolist(), store.num_sampled_nodes) == (found[kind], counts[kind])
        assert store.num_nodes == len(found[kind])
        for key in {"x", "y", "train_mask"} & set(all_nodes[kind].keys()):
            assert torch.equal(store[key], all_nodes[kind][key][store.n_id])
    for kind, store in edges.items():
        assert sum(store.num_sampled_edges) == store.edge_index.shape[1] == len(store.e_id)
        for key in {"edge_attr", "edge_weight"} & set(all_edges[kind].keys()):
            assert torch.equal(store[key], all_edges[kind][key][store.e_id])
