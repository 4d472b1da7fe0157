"""`DenseDataLoader` under `register`, and the loaders that are only explained."""

import warnings

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch_geometric import loader as loaders
from torch_geometric.data import TemporalData

import fastbatch
from examples.data import InMemory, random_graphs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
BOTH = pytest.mark.parametrize("module", [fastbatch, fastbatch.pyg], ids=["torch", "pyg"])


def epochs(dataset):
    torch.manual_seed(1)
    loader = loaders.DenseDataLoader(dataset, 32, shuffle=True)
    batches = [batch for _ in range(2) for batch in loader]
    return (
        loader,
        [(type(b), set(vars(b._store)), b._store._mapping) for b in batches],
        torch.rand(1),
    )


@BOTH
@pytest.mark.parametrize("kind", ["transform", "dataset", "list"])
@pytest.mark.filterwarnings("error:fastbatch")
def test_dense_data_loader_is_served_with_the_same_batches(module, kind):
    graphs = random_graphs(400, nodes=5, features=2)
    for i, graph in enumerate(graphs):
        graph.name, graph.weight = str(i), i / 2
    padded = list(map(T.ToDense(8), graphs))
    dataset = {
        "transform": InMemory(graphs, T.ToDense(8))[20:],
        "dataset": InMemory(padded),
        "list": padded,
    }[kind]
    _, *stock = epochs(dataset)
    with module.register():
        loader, *ours = epochs(dataset)
        assert module.status(loader).served
        assert_same(module.status(loader).store[3].adj, dataset[3].adj)
    assert_same(ours, stock)


def test_diffpools_dataset_is_served(real):
    dataset = real("MUTAG", transform=T.ToDense(28)).shuffle()
    _, *stock = epochs(dataset)
    with fastbatch.pyg.register():
        loader, *ours = epochs(dataset)
        assert fastbatch.pyg.status(loader).served
    assert_same(ours, stock)


def test_an_edit_is_seen_and_unequal_graphs_fail_as_in_pyg():
    graphs = list(map(T.ToDense(8), random_graphs(400, nodes=5)))
    with fastbatch.pyg.register():
        list(loader := loaders.DenseDataLoader(graphs, 32))
        graphs[0].adj[0, 0] = 77
        assert next(iter(loader)).adj[0, 0, 0] == 77
        loader = loaders.DenseDataLoader(random_graphs(400), 32)
        assert "of shape" in fastbatch.pyg.status(loader).reason
        with (
            pytest.warns(UserWarning, match="own path"),
            pytest.raises(RuntimeError, match="stack"),
        ):
            list(loader)


def others():
    graph, steps = random_graphs(1)[0], torch.arange(4)
    yield loaders.DataListLoader([graph], 1), "lists of graphs"
    yield loaders.RandomNodeLoader(graph, 2), "subgraphs"
    yield loaders.TemporalDataLoader(TemporalData(src=steps, dst=steps, t=steps), 2), "events"


@BOTH
def test_every_other_loader_warns_once_and_is_explained(module):
    for loader, reason in others():
        name = type(loader).__name__
        with fastbatch.register(), module.register(), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert len(list(loader)) == len(list(loader)) == len(loader)
            status = module.status(loader)
        assert not status and status.reason.startswith(name) and reason in status.reason
        assert [str(w.message).endswith(status.reason) for w in seen] == [True]


@BOTH
@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler'")
def test_no_class_of_pygs_is_passed_over(module):
    classes = [
        cls for cls in vars(loaders).values() if isinstance(cls, type) and "Loader" in cls.__name__
    ]
    assert len(classes) > 12
    with module.register():
        for cls in set(classes) - {loaders.DataLoader, loaders.DenseDataLoader}:
            assert module.status(object.__new__(cls)).reason.startswith(f"{cls.__name__} ")
        with pytest.warns(UserWarning, match="NeighborLoader samples subgraphs"):
            iter(loaders.NeighborLoader(random_graphs(1)[0], [2]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastbatch")
        iter(loaders.NeighborLoader(random_graphs(1)[0], [2]))
