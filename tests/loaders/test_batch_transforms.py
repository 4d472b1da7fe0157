"""A transform for single samples warns as `batch_transform`."""

import warnings

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch import nn
from torch_geometric.loader import DataLoader

from examples.data import random_graphs
from fastbatch import Loader, ShardLoader

GRAPHS = [graph.update({"pos": graph.x[:, :3]}) for graph in random_graphs(12, nodes=6)]
IMAGES = torch.rand(12, 3, 8, 8)


@pytest.fixture
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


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
