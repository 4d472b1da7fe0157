"""A transform for single samples warns as `batch_transform`, and the advice trains the same."""

import random
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from examples.data import InMemory, random_graphs
from examples.models import GIN, train_epoch
from fastbatch import Loader, ShardLoader

GRAPHS = [graph.update({"pos": graph.x[:, :3]}) for graph in random_graphs(12, nodes=6)]
IMAGES = torch.rand(12, 3, 8, 8)


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


def advised(message, transform):
    """The functions that a message spells out, as a user would paste them."""
    names = {"t": transform, "torch": torch, "Batch": Batch}
    return [eval(code, names) for code in re.findall(r"lambda .*?\]\)(?:, b\[1\]\))?", message)]


def silent(data, transform):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return list(Loader(data, 4, batch_transform=transform))


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (T.RandomRotate(180), "RandomRotate"),
        (T.Center(), "Center"),
        (T.Compose([T.Constant(), T.Compose([T.RandomScale((0.5, 2))])]), "RandomScale"),
    ],
)
def test_a_transform_for_one_graph_is_named(transform, name):
    with pytest.warns(UserWarning, match=f"{name} is written for one sample"):
        Loader(GRAPHS, 4, batch_transform=transform)
    with pytest.warns(UserWarning, match=name):
        Loader(GRAPHS, 4).batch_transform = transform
    with pytest.warns(UserWarning, match=name):
        ShardLoader([0], 4, load=lambda key: GRAPHS, batch_transform=transform)
    with pytest.warns(UserWarning, match=name):
        list(Loader(GRAPHS, 4, batch_transform=lambda batch: transform(batch)))


def test_so_is_one_that_the_function_makes_for_each_batch():
    with pytest.warns(UserWarning, match="Center"):
        list(Loader(GRAPHS, 4, batch_transform=lambda batch: T.Center()(batch)))
    silent(GRAPHS, lambda batch: [T.Center()(graph) for graph in batch.to_data_list()])


@pytest.mark.device
def test_a_random_transform_for_one_image_is_named(v2):
    crop = v2.RandomCrop(8, padding=2)
    for transform in crop, v2.Compose([v2.Resize(8), crop]), nn.Sequential(crop):
        with pytest.warns(UserWarning, match="RandomCrop.*draws once"):
            Loader(IMAGES, 4, batch_transform=transform)
    with pytest.warns(UserWarning, match="RandomCrop"):
        list(Loader((IMAGES, IMAGES[:, 0, 0, 0]), 4, batch_transform=lambda b: (crop(b[0]), b[1])))
    silent(
        IMAGES,
        v2.Compose([v2.Resize(4), v2.GaussianBlur(3, 1.0), v2.Normalize([0.5] * 3, [2] * 3)]),
    )
    silent((IMAGES, torch.arange(12)), v2.RandomChoice([v2.MixUp(num_classes=12)]))
    silent(IMAGES, lambda x: torch.stack([crop(image) for image in x]))


@pytest.mark.parametrize("transform", [T.Constant(), T.ToDevice("cpu"), T.OneHotDegree(99)])
def test_a_transform_that_may_take_a_batch_is_left_alone(transform):
    stock = DataLoader([transform(graph) for graph in GRAPHS], 4)
    assert_same([batch.x for batch in silent(GRAPHS, transform)], [batch.x for batch in stock])


def _drop_features(graph):
    return graph.update({"x": nn.functional.dropout(graph.x + graph.pos.sum(), 0.2)})


def test_the_advice_for_graphs_trains_the_same_model():
    transform = T.Compose([T.RandomRotate(90), T.Center(), T.RandomJitter(0.1), _drop_features])
    with pytest.raises(ValueError, match="Pass freeze=True") as refusal:
        Loader(InMemory(GRAPHS, transform), 4)
    with pytest.warns(UserWarning, match="one sample") as caught:
        Loader(GRAPHS, 4, batch_transform=transform)

    def trained(loader):
        torch.manual_seed(0), random.seed(0)
        model = GIN(16, 2)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            train_epoch(model, optimizer, loader)
        return [parameter.detach() for parameter in model.parameters()]

    stock = trained(DataLoader(InMemory(GRAPHS, transform), 4, generator=torch.Generator()))
    for message in str(refusal.value), str(caught[0].message):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            loader = Loader(GRAPHS, 4, batch_transform=advised(message, transform)[-1])
            assert_same(trained(loader), stock)


def test_the_advice_for_images_trains_the_same_model():
    def flip(image):
        return image.flip(-1) if torch.rand(()) < 0.5 else image

    class Flipped:
        def __len__(self):
            return len(IMAGES)

        def __getitem__(self, i):
            return flip(IMAGES[i])

    def trained(loader):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 1, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in [*loader, *loader]:
            batch = batch if torch.is_tensor(batch) else batch[0]
            optimizer.zero_grad(), model(batch).square().mean().backward(), optimizer.step()
        return model.weight.detach()

    with pytest.raises(ValueError, match="draws random numbers") as refusal:
        Loader(Flipped(), 4)
    stock = trained(TorchLoader(Flipped(), 4, generator=torch.Generator()))
    alone, labelled, _ = advised(str(refusal.value), flip)
    assert_same(trained(Loader(IMAGES, 4, batch_transform=alone)), stock)
    assert_same(trained(Loader((IMAGES, range(12)), 4, batch_transform=labelled)), stock)


def test_the_guides_functions_give_the_stock_batches():
    guide = (Path(__file__).parents[2] / "docs/guide.md").read_text()
    pairs = list(zip(IMAGES, range(12), strict=True))
    cases = [
        (list(IMAGES), torch.Tensor.std, [image.std() for image in IMAGES]),
        (pairs, torch.Tensor.std, [(image.std(), label) for image, label in pairs]),
        (GRAPHS, T.Center(), list(map(T.Center(), GRAPHS))),
    ]
    for code, (data, t, expected) in zip(re.findall("`(lambda .*?)`", guide), cases, strict=True):
        batches = silent(data, eval(code, {"t": t, "torch": torch, "Batch": Batch}))
        for ours, stock in zip(batches, DataLoader(expected, 4), strict=True):
            assert_same(list(ours) if isinstance(ours, tuple) else ours, stock)
