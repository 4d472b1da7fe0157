"""Any other transform runs on each sample in Python, and the advice that leads to `transform=`."""

import random
import warnings

import drawn
import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from oracle import DEVICE, assert_same, pyg_batch, torch_batch
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory, random_clouds, random_graphs
from examples.models import GIN, train_epoch
from fastbatch import Loader, ShardLoader
from fastbatch.stages.transforms import generators

CLOUDS, ROWS = random_clouds(6, 5), torch.rand(6, 4)
pytestmark = pytest.mark.filterwarnings("ignore:.*in Python")


def noisy(row):
    return row + torch.rand(()) + random.random() + np.random.rand()


class Mirror(T.RandomFlip):
    def forward(self, graph):
        graph.pos = graph.pos.flip(1)
        return graph


@pytest.mark.parametrize(
    "make",
    [
        lambda t: Loader(CLOUDS, 2, transform=t),
        lambda t: Loader(InMemory(CLOUDS, t), 2),
        lambda t: ShardLoader([0, 3], 2, load=lambda i: CLOUDS[i : i + 3], transform=t),
    ],
)
def test_a_subclass_is_not_taken_for_its_class_and_is_named_once(make):
    with pytest.warns(UserWarning, match="Mirror is no transform that fastbatch knows") as caught:
        loader = make(T.Compose([T.RandomScale((2, 2)), Mirror(0)]))
        batches = [*loader, *loader]
    assert len(caught) == 1
    expected = torch.cat([cloud.pos for cloud in CLOUDS * 2]).flip(1) * 2
    assert_same(torch.cat([batch.pos for batch in batches]), expected)


def test_graphs_may_change_in_any_way(target):
    transform = T.Compose([T.RandomScale((2, 2)), T.Center(), T.Constant(), T.VirtualNode()])
    graphs = [graph.update({"pos": graph.x[:, :2]}) for graph in random_graphs(5, nodes=4)]
    with pytest.warns(UserWarning, match="Center cannot be fused here: it comes after a random"):
        store = fastbatch.pack(graphs, transform=transform, follow_batch=["x"], **target)
    batch = store.collate([3, 0])
    assert_same(batch, pyg_batch(list(map(transform, graphs)), [3, 0], follow_batch=["x"]))
    assert batch.x.device == store.device


@pytest.mark.parametrize("data", [ROWS, list(ROWS), list(ROWS.numpy()), CLOUDS])
def test_a_transform_that_edits_in_place_does_not_reach_the_store(data):
    def doubled(sample):
        values = getattr(sample, "pos", sample)
        values *= 2
        return sample

    loader = Loader(data, 6, transform=doubled)
    assert_same(list(loader), list(loader))


def test_it_may_return_several_views(target):
    store = fastbatch.pack((ROWS, torch.arange(6)), transform=lambda x: (x, -x[:2]), **target)
    expected = [((row, -row[:2]), torch.tensor(i)) for i, row in enumerate(ROWS)]
    assert_same(store.collate([4, 1]), torch_batch(expected, [4, 1]))


def test_all_three_generators_are_seeded_for_a_sample_and_then_put_back():
    def states():
        return random.getstate(), torch.get_rng_state(), np.random.get_state()[1:3]

    before = states()
    one, other = (torch.cat(list(Loader(ROWS * 0, n, seed=1, transform=noisy))) for n in (1, 4))
    assert_same(states(), before)
    assert_same(one, other)
    assert len(one[:, 0].unique()) == 6


def test_one_that_fails_does_so_when_the_loader_is_made():
    with pytest.raises(ValueError, match=r"inverse fails on a sample of data.*float32\[4\]"):
        Loader(ROWS, transform=torch.inverse)


@pytest.mark.parametrize("options", [{"pad": True}, {"max_nodes": 99}])
def test_its_shapes_are_not_known_ahead(options):
    with pytest.raises(TypeError, match=r"Mirror runs on each sample in Python.*Leave those out"):
        Loader(CLOUDS, 2, transform=Mirror(0), **options)


@pytest.mark.torchvision
@pytest.mark.device
def test_the_steps_before_it_are_fused_and_it_gets_pillow_images():
    from PIL import ImageOps
    from vision import dataset, v1

    crop, rest = v1.RandomCrop(32, 4), v1.Compose([ImageOps.invert, v1.ToTensor()])
    with pytest.warns(UserWarning, match="invert is no transform"):
        loader = Loader(dataset("CIFAR10", 3, v1.Compose([crop, rest])), 3, seed=1, device=DEVICE)
    plain = dataset("CIFAR10", 3)
    expected = [(rest(drawn.image(crop, plain[i][0], drawn.Key.at(1, 0, i))), i) for i in range(3)]
    assert_same(list(loader), [torch_batch(expected, range(3))])


@pytest.mark.torchvision
def test_the_advice_for_images_of_several_sizes():
    from vision import pixels, v2

    images, crop = [pixels(1, 3, 9 + i, 9)[0] for i in range(3)], v2.RandomCrop(8)
    with pytest.warns(UserWarning, match=r"differ in shape. Start with Resize\(\(h, w"):
        assert next(iter(Loader(images, 3, transform=crop))).shape == (3, 3, 8, 8)
    for first in v2.Resize((9, 9)), v2.CenterCrop(9):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            Loader(images, 3, transform=v2.Compose([first, crop]))


class GivenOurDraws:
    """A dataset for a stock loader that reads it in order, with fastbatch's draws for seed 0."""

    def __init__(self, samples, transform):
        self.samples, self.apply, self.reads = samples, transform, 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        key, self.reads = drawn.Key.at(0, self.reads // len(self), i), self.reads + 1
        with generators.generators_kept():
            return self.apply(self.samples[i], key)


def test_the_advice_against_batch_transform_trains_the_same_model():
    graphs = [graph.update({"pos": graph.x[:, :3]}) for graph in random_graphs(12, nodes=6)]
    transform = T.Compose([T.RandomRotate(90), T.RandomJitter(0.1)])
    with pytest.raises(ValueError, match="pass it as transform="):
        Loader(graphs, 4, batch_transform=transform)

    def trained(loader):
        torch.manual_seed(0)
        model = GIN(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            train_epoch(model, optimizer, (batch.update({"x": batch.pos}) for batch in loader))
        return list(model.parameters())

    stock = GivenOurDraws(graphs, lambda graph, key: drawn.graph(transform, graph, key))
    ours = trained(Loader(graphs, 4, seed=0, transform=transform))
    torch.testing.assert_close(
        ours, trained(DataLoader(stock, 4, generator=torch.Generator())), rtol=0, atol=1e-5
    )


def test_the_advice_for_a_random_dataset_trains_the_same_model():
    class Noisy:
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, i):
            return noisy(ROWS[i])

    def trained(loader):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in [*loader, *loader]:
            optimizer.zero_grad(), model(batch).square().mean().backward(), optimizer.step()
        return model.weight.detach()

    def seeded(row, key):
        generators.seed(key.stream().key)
        return noisy(row)

    with pytest.raises(
        ValueError, match=r"out of the dataset, .*and pass Loader\(..., transform=t"
    ):
        Loader(Noisy(), 4)
    stock = TorchLoader(GivenOurDraws(ROWS, seeded), 4)
    assert_same(trained(Loader(ROWS, 4, seed=0, transform=noisy)), trained(stock))


class _Own:
    def __init__(self, use):
        self.use, self.transform = use, noisy

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, i):
        return self.use(self.transform, ROWS[i])


def _paired(transform, row):
    state = random.getstate(), torch.get_rng_state(), np.random.get_state()
    image = transform(row)
    random.setstate(state[0]), torch.set_rng_state(state[1]), np.random.set_state(state[2])
    return image, transform(row)


@pytest.mark.parametrize(
    "use", [lambda t, x: t(x) * 2, lambda t, x: t(row=x), lambda t, x: t(t(x)), _paired]
)
def test_a_dataset_that_does_more_with_its_transform_is_refused(use):
    with pytest.raises(ValueError, match=r"transform noisy.*freeze=True"):
        Loader(_Own(use))


def test_one_that_calls_it_twice_gets_two_draws():
    (batch,) = Loader(_Own(lambda t, x: {"a": t(x * 0), "b": t(x * 0)}), 6)
    assert len(torch.cat(list(batch.values())).unique()) == 12


def _noisy(x):
    return x + torch.rand(x.shape)


@pytest.mark.filterwarnings("ignore:_noisy", "ignore:This process")
def test_forked_workers_draw_anew_in_each_epoch():
    store = fastbatch.pack(torch.zeros(8, 1), transform=_noisy)
    store.collate([0])
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": store.collate}
    loader = torch.utils.data.DataLoader(range(8), 4, **options)
    assert torch.cat([*loader, *loader]).unique().numel() == 16


@pytest.mark.filterwarnings("ignore:_noisy")
def test_ranks_draw_apart_under_a_sampler_that_names_no_rank(monkeypatch):
    monkeypatch.setattr("fastbatch.epochs.user_draws.group_size", lambda: 2)
    values = []
    for rank in 0, 1:
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        own = list(range(rank, 8, 2))
        values += fastbatch.Loader(torch.zeros(8, 1), 2, sampler=own, seed=0, transform=_noisy)
    assert torch.cat(values).unique().numel() == 8


def test_a_dataset_that_seeds_its_transform_for_each_sample_is_refused():
    class Seeded(list):
        def __getitem__(self, index):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(index)
                return self.transform(super().__getitem__(index))

    (data := Seeded(torch.zeros(4, 1))).transform = _noisy
    with pytest.raises(ValueError, match="freeze=True"):
        fastbatch.pack(data)
    assert torch.equal(fastbatch.pack(data, freeze=True).collate([2])[0], data[2])
