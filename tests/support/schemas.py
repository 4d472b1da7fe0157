"""Seeded random datasets, for the property tests."""

import random

import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData

OPTIONS = "follow_batch", "exclude_keys"
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def noise(shape, dtype):
    """Random bits, so NaNs of every payload and negative zeros among them."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    raw = torch.randint(256, (torch.Size(shape).numel() + 1, dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype)[1:].view(shape)


def row_shape(rng):
    return tuple(rng.choice([0, 1, 1, 2, 3, 4, 5, 8, 16, 37]) for _ in range(rng.randrange(3)))


def dense_column(rng, count):
    shape, dtype = row_shape(rng), rng.choice(DTYPES)
    layout = rng.choice(["plain", "plain", "every other", "expanded", "narrowed", "transposed"])
    if layout == "every other":
        return noise((2 * count, *shape), dtype)[1::2]
    if layout == "expanded":
        return noise((1, *shape), dtype).expand(count, *shape)
    if layout == "narrowed" and shape:
        return noise((count, shape[0] + 3, *shape[1:]), dtype)[:, 1:-2]
    if layout == "transposed":
        return noise((*shape, count), dtype).movedim(-1, 0)
    return noise((count, *shape), dtype)


def dense(seed):
    """Columns, and the list of samples that they stand for."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    count = rng.choice([1, 2, 17, 40])

    def build(depth):
        kind = rng.choice(["tuple", "dict", "tensor"] if depth < 2 else ["tensor"])
        if kind == "tensor":
            column = dense_column(rng, count)
            return column, list(column)
        parts = [build(depth + 1) for _ in range(rng.randint(1, 3))]
        columns, rows = [p[0] for p in parts], list(zip(*[p[1] for p in parts], strict=True))
        if kind == "tuple":
            return tuple(columns), rows
        keys = rng.sample("abcdef", len(parts))
        return dict(zip(keys, columns, strict=True)), [
            dict(zip(keys, r, strict=True)) for r in rows
        ]

    return build(0)


class Custom(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "pair_index":
            return torch.tensor([[self.num_nodes], [self.others]])
        if key == "links":
            return torch.tensor([self.others, -self.num_nodes])
        if key == "clock":
            return self.others
        return super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        dims = {"stacked": None, "middle": 1}
        return dims[key] if key in dims else super().__cat_dim__(key, value, *args, **kwargs)


def graphs(seed):
    """A list of graphs, and options to collate them with."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    index = rng.choice([torch.int64, torch.int64, torch.int32, torch.int16])
    shapes, dtypes = [row_shape(rng) for _ in range(5)], rng.choices(DTYPES, k=5)

    def values(i, *lead):
        return noise((*lead, *shapes[i]), dtypes[i])

    makers = {
        "edge_index": lambda n, e: torch.randint(max(n, 1), (2, e), dtype=index),
        "edge_attr": lambda n, e: values(1, e),
        "face": lambda n, e: torch.randint(-1, max(n, 1), (3, e // 2), dtype=index),
        "y": lambda n, e: values(2, 1),
        "three": lambda n, e: values(3, 3),
        "scalar": lambda n, e: noise((), dtypes[3]),
        "root_index": lambda n, e: rng.randrange(n + 1),
        "weight": lambda n, e: rng.random(),
        "flag": lambda n, e: rng.random() < 0.5,
        "name": lambda n, e: f"graph {rng.random()}",
        "numbers": lambda n, e: [rng.randrange(9) for _ in range(n % 4)],
        "motif_batch": lambda n, e: torch.randint(4, (n + 1,)),
        "parts": lambda n, e: [values(4, n), values(0, e)],
        "extra": lambda n, e: {"hop_index": torch.randint(n + 1, (e,)), "tag": str(n), "k": e},
    }
    custom = rng.random() < 0.5
    if custom:
        makers |= {
            "pair_index": lambda n, e: torch.randint(9, (2, e), dtype=index),
            "links": lambda n, e: torch.randint(9, (n, 2), dtype=index),
            "clock": lambda n, e: torch.randn(e, 2).round(),
            "stacked": lambda n, e: values(4, 2),
            "middle": lambda n, e: values(1, 3, n),
        }
    keys = rng.sample(list(makers), rng.randint(1, 6))
    counted = rng.choice([["x"], ["num_nodes"], ["x", "num_nodes"]])
    makers |= {"x": lambda n, e: values(0, n), "num_nodes": lambda n, e: n}
    makers["others"] = lambda n, e: rng.randrange(5)
    keys += counted + (["others"] if custom else [])
    rng.shuffle(keys)
    reordered, largest, dataset = rng.random() < 0.2, rng.choice([1, 6, 40]), []
    for _ in range(rng.choice([1, 3, 25])):
        nodes = rng.randint(0, largest)
        edges = rng.choice([0, rng.randint(0, 3 * nodes)])
        dataset.append(graph := (Custom if custom else Data)())
        for key in rng.sample(keys, len(keys)) if reordered else keys:
            graph[key] = makers[key](nodes, edges)
    options = {
        name: rng.sample(keys, min(rng.choice([0, 0, 1, 2]), len(keys) - 1)) for name in OPTIONS
    }
    return dataset, options


def hetero(seed):
    """A list of `HeteroData`, and options to collate them with."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [f"kind{i}" for i in range(rng.randint(1, 3))]
    relations = [(rng.choice(kinds), f"to{i}", rng.choice(kinds)) for i in range(rng.randint(0, 5))]
    spec = {key: (row_shape(rng), rng.choice(DTYPES), rng.random()) for key in kinds + relations}
    index, reordered = rng.choice([torch.int64, torch.int32]), rng.random() < 0.3
    labelled, dataset = rng.random() < 0.7, []
    for _ in range(rng.choice([1, 4, 20])):
        graph, nodes = HeteroData(), {kind: rng.choice([0, 1, 3, 12]) for kind in kinds}
        for key in rng.sample(list(spec), len(spec)) if reordered else spec:
            shape, dtype, flavour = spec[key]
            if key in nodes:
                # PyG cannot read a type with only num_nodes back from an InMemoryDataset.
                graph[key]["x" if flavour > 0.25 else "code"] = noise((nodes[key], *shape), dtype)
                if flavour < 0.5:
                    graph[key].num_nodes = nodes[key]
                continue
            sizes = nodes[key[0]], nodes[key[2]]
            count = rng.randint(0, 3 * min(sizes))
            edges = torch.stack([torch.randint(max(n, 1), (count,), dtype=index) for n in sizes])
            graph[key].edge_index = EdgeIndex(edges, sparse_size=sizes) if flavour < 0.2 else edges
            if flavour > 0.5:
                graph[key].edge_attr = noise((count, *shape), dtype)
            if flavour > 0.8:
                graph[key].edge_label_index, graph[key].note = edges[:, :2], str(count)
        if labelled:
            graph.y, graph.name, graph.extra = torch.randn(1, 2), str(rng.random()), {"k": 1}
        dataset.append(graph)
    keys = ["x", "edge_attr", "y", "note"]
    return dataset, {name: rng.sample(keys, rng.randrange(2)) for name in OPTIONS}


def index_lists(seed, count):
    rng = random.Random(seed)
    return [[rng.randrange(-count, count) for _ in range(size)] for size in (1, 2, 19)]


def for_dense(seed):
    """Graphs with no nodes or no edges, loops and repeated edges; and `dense_batch`'s options."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shapes, dtypes = [row_shape(rng)[:1] for _ in range(3)], rng.choices(DTYPES, k=3)
    summed = rng.choice([torch.float32, torch.float64, torch.int64, torch.uint8, torch.int16])
    index, cell = rng.choice([torch.int64, torch.int32]), rng.choice([(), (1,), (3,), (2, 2), (0,)])
    makers = {
        "x": lambda n, e: noise((n, *shapes[0]), dtypes[0]),
        "colour": lambda n, e: noise((n, *shapes[1]), dtypes[1]),
        "edge_index": lambda n, e: torch.randint(max(n, 1), (2, e), dtype=index),
        "edge_attr": lambda n, e: (torch.randn(e, *cell) * 9).abs().to(summed) * rng.randrange(3),
        "edge_weight": lambda n, e: -torch.randn(e).relu(),
        "hops": lambda n, e: noise((n, n, *shapes[2]), dtypes[2]),
        "y": lambda n, e: torch.randn(1, 2),
        "three": lambda n, e: torch.randn(3),
        "name": lambda n, e: f"{n} nodes",
    }
    keys = ["edge_index", *rng.sample([k for k in makers if k != "edge_index"], rng.randint(1, 8))]
    rng.shuffle(keys)
    largest = rng.choice([2, 5, 14])
    sizes = [(0, 0), (1, 3), (2, 0)]
    sizes += [(n := rng.randint(1, largest), rng.randint(0, 4 * n)) for _ in range(9)]
    dataset = [Data(num_nodes=n) for n, _ in sizes]
    for graph, (n, e) in zip(dataset, sizes, strict=True):
        graph.update({key: makers[key](n, e) for key in keys})
    pairwise = ["hops"] * ("hops" in keys)
    return dataset, {
        "nodes": ("x", "colour"),
        "edges": ("edge_attr", "edge_weight"),
        "pairwise": pairwise,
    }


def molecules(count, seed=0):
    """Dicts with atoms, edges and triplets of edges. The first has no atoms, the next no edges."""
    rng, samples = random.Random(seed), []
    torch.manual_seed(seed)
    for at in range(count):
        n = rng.randint(2, 7) * bool(at)
        e = rng.randint(1, 3 * n) if at > 1 else 0
        i = torch.randint(max(n, 1), (e,))
        sample = {"z": torch.randint(1, 9, (n,)), "pos": torch.randn(n, 3), "i": i}
        sample |= {"j": (i + 1) % max(n, 1), "length": torch.rand(e)}
        sample["kj"] = torch.randint(max(e, 1), (rng.randint(0, 2 * e),))
        samples.append(sample | {"energy": torch.tensor(float(at)), "name": f"m{at}"})
    return samples


SHIFT = {"i": "z", "j": "z", "kj": "i"}


class Molecule(Data):
    """The same in PyG's terms."""

    def __inc__(self, key, value, *args, **kwargs):
        return len(self[SHIFT[key]]) if key in SHIFT else 0


def molecule_batch(samples, indices):
    graphs = [Molecule(**samples[i]) for i in indices]
    fields = Batch.from_data_list(graphs).to_dict()
    return {key: fields[key] for key in (*samples[0], "batch", "ptr")}
