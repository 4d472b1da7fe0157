"""A `Loader` warns when its dataset has changed, and `refresh` packs it again."""

import numpy as np
import pytest
import torch
from oracle import assert_same
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch_geometric import EdgeIndex
from torch_geometric.loader import DataLoader as GraphLoader

from examples.data import InMemory, random_graphs, random_hetero_graphs
from fastbatch import Loader, Sampler

pytestmark = pytest.mark.filterwarnings("error:The dataset has changed")


class Negatives(Dataset):
    def __init__(self, count=100):
        self.split, self.reads, self.count = 0, 0, count
        self.resample()

    def resample(self):
        self.items = torch.randint(10**6, (2, self.count))

    def __len__(self):
        return self.items.shape[1]

    def __getitem__(self, i):
        self.reads += 1
        return i, self.items[self.split, i]


def _graphs():
    return random_graphs(50, nodes=3, features=2)


def _special():
    graphs = _graphs()
    for graph in graphs:
        graph.adj = torch.eye(graph.num_nodes).to_sparse()
        graph.edge_index = EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)
    return graphs


CHANGES = {
    "a list grows": (lambda: [1, 2], lambda d: d.append(3)),
    "a long list shrinks": (lambda: list(range(100)), list.pop),
    "a list is reordered": (lambda: list(range(100)), list.reverse),
    "negatives are resampled": (Negatives, Negatives.resample),
    "the split is switched": (Negatives, lambda d: setattr(d, "split", 1)),
    "under a subset": (lambda: Subset(Negatives(), [5, 7]), lambda d: d.dataset.resample()),
    "a pool grows": (lambda: Subset(torch.arange(9), [5, 7]), lambda d: d.indices.append(1)),
    "under a concatenation": (
        lambda: ConcatDataset([Negatives(), Negatives()]),
        lambda d: d.datasets[1].resample(),
    ),
    "tensors are replaced": (
        lambda: TensorDataset(torch.rand(50)),
        lambda d: setattr(d, "tensors", (torch.rand(50),)),
    ),
    "samples are written": (
        lambda: [(x, 1) for x in torch.rand(50, 2)],
        lambda d: d[7][0].add_(1),
    ),
    "graphs are relabelled": (_graphs, lambda d: [g.update({"y": g.y + 1}) for g in d]),
    "special graphs are written": (_special, lambda d: [g.x.add_(1) for g in d]),
    "types are written": (lambda: random_hetero_graphs(3), lambda d: d[1]["a"].x.add_(1)),
    "flat labels are written": (lambda: InMemory(_graphs()), lambda d: d._data.y.add_(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_warns_once_and_refresh_serves_it(change):
    make, edit = CHANGES[change]
    loader = Loader(dataset := make(), 8)
    first = list(loader)
    assert_same(list(loader), first)
    edit(dataset)
    with pytest.warns(UserWarning, match=r"loader.refresh\(\)"):
        assert_same(list(loader), first)
    list(loader)
    loader.refresh()
    assert_same(list(loader), list(GraphLoader(dataset, 8)))


def test_a_column_that_is_replaced_warns_too():
    loader = Loader({"x": torch.rand(9), "y": np.arange(9)}, 9)
    loader.dataset["y"] = np.ones(9)
    with pytest.warns(UserWarning, match="refresh"):
        list(loader)
    loader.refresh()
    assert next(iter(loader))["y"].tolist() == [1] * 9


def test_an_edit_that_the_store_shares_is_served_without_a_word():
    loader = Loader((x := torch.zeros(4), y := np.zeros(4)), 4)
    x += 1
    y += 2
    assert [column.tolist() for column in next(iter(loader))] == [[1] * 4, [2] * 4]


def test_the_check_reads_a_few_samples_and_no_random_number():
    reads = []
    for dataset in Negatives(100), Negatives(10_000):
        loader = Loader(dataset, 64)
        dataset.reads, state = 0, torch.get_rng_state()
        list(loader)
        reads.append(dataset.reads)
        assert torch.equal(torch.get_rng_state(), state)
    assert 0 < reads[0] == reads[1] <= 8


def test_refreshing_each_epoch_trains_as_the_stock_loader_does():
    def trained(make):
        torch.manual_seed(0)
        loader = make(Negatives(), 16, generator=torch.Generator())
        weight = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(3):
            loader.dataset.count += 10
            loader.dataset.resample()
            getattr(loader, "refresh", list)()
            for _, items in loader:
                optimizer.zero_grad(), (weight - items).square().mean().backward(), optimizer.step()
        return weight.detach()

    assert_same(trained(Loader), trained(DataLoader))


@pytest.mark.parametrize("options", [{}, {"max_nodes": 20}, {"pad": True}], ids=str)
def test_the_seed_and_the_epoch_go_on(options):
    kept, refreshed = (Loader(_graphs(), 8, True, seed=3, **options) for _ in range(2))
    for _ in range(3):
        assert_same(list(refreshed), list(kept))
        refreshed.refresh()


def test_a_refresh_that_fails_leaves_the_loader_as_it_was():
    loader = Loader(pool := [1, 2], 4, weights=[0, 1])
    pool.append(3)
    with pytest.raises(ValueError, match="weights"):
        loader.refresh()
    with pytest.warns(UserWarning, match="refresh"):
        assert next(iter(loader)).tolist() == [2, 2]
    loader.refresh(weights=[0, 0, 1])
    assert next(iter(loader)).tolist() == [3, 3, 3]


def test_a_sampler_that_was_set_later_stays():
    loader = Loader(pool := [0, 1, 2, 3], 4)
    loader.sampler = Sampler(loader.store, 4, rank=1, world_size=2)
    pool.reverse()
    loader.refresh()
    assert next(iter(loader)).tolist() == [2, 0]
    pool += [4, 5]
    with pytest.raises(ValueError, match="Set one for 6 first"):
        loader.refresh()
    loader.sampler = Sampler(6, 4, rank=1, world_size=2)
    loader.refresh()
    assert next(iter(loader)).tolist() == [2, 0, 5]
