"""With fan-outs of -1, the batches are PyG's. Only pyg-lib can show that; `.ci/pyg-lib` has it."""

import numpy as np
import pytest
import torch
import torch_geometric
from oracle import assert_same
from sampled import AA, AB, BA, graph, hetero_graph, typed
from torch_geometric import EdgeIndex
from torch_geometric import loader as stock
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import AddSelfLoops, RandomLinkSplit

from fastbatch import pyg

pytestmark = pytest.mark.skipif(not torch_geometric.typing.WITH_PYG_LIB, reason="needs pyg-lib")


@pytest.fixture(autouse=True)
def _stable_sort(monkeypatch):
    """pyg-lib sorts a small graph's edges unstably, which decides their order within a node."""
    monkeypatch.setattr(torch_geometric.sampler.utils, "index_sort", lambda t: t.sort(stable=True))


def assert_same_epoch(name, target, data, *arguments, **options):
    expected = list(getattr(stock, name)(data, *arguments, **options))
    assert expected
    assert_same(list(getattr(pyg, name)(data, *arguments, **options, **target)), expected)


class Custom(Data):
    def __cat_dim__(self, key, value, *args, **kwargs):
        return 1 if key == "columns" else super().__cat_dim__(key, value, *args, **kwargs)


def edited(**fields):
    return graph().update(fields)


GRAPHS = {
    "plain": graph,
    "as many edges as nodes": lambda: graph(30, 30),
    "no edges": lambda: graph(9, 0),
    "no edge_index": lambda: Data(x=torch.randn(9, 2)),
    "num_nodes alone": lambda: Data(edge_index=graph().edge_index, num_nodes=44),
    "int32": lambda: edited(edge_index=graph().edge_index.int()),
    "EdgeIndex": lambda: edited(edge_index=EdgeIndex(graph().edge_index)),
    "strided": lambda: edited(x=torch.randn(3, 40).t(), z=torch.randn(40, 6)[:, ::2]),
    "arrays": lambda: edited(pos=np.random.rand(40, 3), edge_type=np.arange(160)),
    "its own ids": lambda: edited(n_id=torch.arange(40) * 2, e_id=torch.arange(160) * 3),
    "graph fields": lambda: edited(u=torch.ones(1, 4), scale=torch.tensor(2), tags=["a"]),
    "other dimensions": lambda: Custom(**graph().to_dict(), columns=torch.randn(2, 40, 3)),
    "sparse": lambda: edited(x=torch.eye(40).to_sparse()),
    "no width": lambda: edited(x=torch.empty(40, 0)),
    "a batch": lambda: Batch.from_data_list([graph(), graph(seed=1)]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_each_kind_of_graph_gives_pygs_batches(target, name):
    assert_same_epoch("NeighborLoader", target, GRAPHS[name](), [-1, -1], batch_size=16)


@pytest.mark.parametrize("fanouts", [[], [-1], [0, -1], [-1, 0, -1], [-1, -1, -1]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"input_nodes": graph().train_mask},
        {"input_nodes": [39, 3, 7], "input_id": torch.tensor([5, 6, 9]), "replace": True},
        {"drop_last": True, "transform": AddSelfLoops("edge_attr")},
        {"sampler": [4, 9, 2], "filter_per_worker": False},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_argument_gives_pygs_batches(target, fanouts, options):
    assert_same_epoch("NeighborLoader", target, graph(), fanouts, batch_size=7, **options)


@pytest.mark.parametrize("seeds", ["a", ("b", None), ("c", [2, 0]), ("a", torch.arange(20) < 9)])
@pytest.mark.parametrize("skipped", [None, BA])
def test_a_hetero_graph_gives_pygs_batches(target, seeds, skipped):
    data = hetero_graph()
    fanouts = {kind: [-1, 0 if kind == skipped else -1, -1] for kind in data.edge_types}
    assert_same_epoch("NeighborLoader", target, data, fanouts, seeds, batch_size=6)


@pytest.mark.parametrize("labelled", [False, True])
def test_links_give_pygs_batches(target, labelled):
    data, *_ = RandomLinkSplit(0.1, 0.1)(graph())
    given = (data.edge_label_index, data.edge_label) if labelled else ()
    assert_same_epoch("LinkNeighborLoader", target, data, [-1, -1], *given, batch_size=50)


@pytest.mark.parametrize(
    "given",
    [
        AB,
        AA,
        (BA, None),
        (("a", "b"), torch.eye(2).long()),
        (("b", "new", "c"), torch.eye(2).long()),
    ],
)
def test_hetero_links_give_pygs_batches(target, given):
    assert_same_epoch("LinkNeighborLoader", target, hetero_graph(), [-1, -1], given, batch_size=16)


@pytest.mark.parametrize("kind", [None, AB, AA], ids=str)
@pytest.mark.parametrize(
    ("mode", "amount", "label"),
    [
        ("binary", 1, None),
        ("binary", 0.3, torch.arange(9) % 3),
        ("binary", 2, torch.ones(9, 2)),
        ("triplet", 1, None),
        ("triplet", 3, None),
    ],
)
def test_negatives_give_pygs_batches(target, kind, mode, amount, label):
    """With one node that can be drawn, both draw the same."""
    data = graph() if kind is None else hetero_graph()
    nodes, pairs = typed(data)[0], (data if kind is None else data[kind]).edge_index[:, :9]
    src, dst = (torch.eye(nodes[end].num_nodes)[11] for end in (kind or (None,) * 3)[::2])
    negatives = {"mode": mode, "amount": amount, "src_weight": src, "dst_weight": dst}
    given = pairs if kind is None else (kind, pairs)
    options = {"neg_sampling": negatives, "batch_size": 4}
    assert_same_epoch("LinkNeighborLoader", target, data, [-1], given, label, **options)


def test_a_large_graph_gives_pygs_batches_under_pyg_libs_own_sort(monkeypatch):
    monkeypatch.undo()
    options = {"input_nodes": torch.arange(0, 20_000, 40), "batch_size": 200}
    assert_same_epoch("NeighborLoader", {}, graph(20_000, 200_000), [-1, -1], **options)


def test_repeated_seeds_are_pygs_but_for_where_pyg_lib_misplaces_their_edges(target):
    data, options = graph(), {"input_nodes": torch.tensor([2, 2, 5, 0, 5]), "batch_size": 5}
    (ours,) = pyg.NeighborLoader(data, [-1, -1], **options, **target)
    (theirs,) = stock.NeighborLoader(data, [-1, -1], **options)
    ours = ours.cpu()
    assert torch.equal(ours.n_id[ours.edge_index], data.edge_index[:, ours.e_id])
    ours.edge_index[0] = theirs.edge_index[0]
    assert_same(ours, theirs)
