"""A transform for single samples is refused as `batch_transform`."""

import itertools
import warnings

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_adj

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
        (T.Distance(), "Distance"),
        (T.Compose([T.Constant(), T.Compose([T.RandomScale((0.5, 2))])]), "RandomScale"),
    ],
)
def test_a_transform_for_one_graph_is_named(transform, name):
    with pytest.raises(ValueError, match=f"{name} is written for one sample"):
        Loader(GRAPHS, 4, batch_transform=transform)
    with pytest.raises(ValueError, match=name):
        Loader(GRAPHS, 4).batch_transform = transform
    with pytest.raises(ValueError, match=name):
        ShardLoader([0], 4, load=lambda key: GRAPHS, batch_transform=transform)
    with pytest.raises(ValueError, match=name):
        list(Loader(GRAPHS, 4, batch_transform=lambda batch: transform(batch)))


def test_so_is_one_that_the_function_makes_for_each_batch():
    with pytest.raises(ValueError, match="Center"):
        list(Loader(GRAPHS, 4, batch_transform=lambda batch: T.Center()(batch)))
    silent(GRAPHS, lambda batch: [T.Center()(graph) for graph in batch.to_data_list()])


@pytest.mark.device
def test_a_random_transform_for_one_image_is_named(v2):
    crop = v2.RandomCrop(8, padding=2)
    for transform in crop, v2.Compose([v2.Resize(8), crop]), nn.Sequential(crop):
        with pytest.raises(ValueError, match=r"RandomCrop.*draws once"):
            Loader(IMAGES, 4, batch_transform=transform)
    with pytest.raises(ValueError, match="RandomCrop"):
        list(Loader((IMAGES, IMAGES[:, 0, 0, 0]), 4, batch_transform=lambda b: (crop(b[0]), b[1])))
    silent(
        IMAGES,
        v2.Compose([v2.Resize(4), v2.GaussianBlur(3, 1.0), v2.Normalize([0.5] * 3, [2] * 3)]),
    )
    silent((IMAGES, torch.arange(12)), v2.RandomChoice([v2.MixUp(num_classes=12)]))
    silent(IMAGES, lambda x: torch.stack([crop(image) for image in x]))


@pytest.mark.torchvision
def test_steps_that_are_meant_for_batches_or_draw_nothing_are_left_alone(v2):
    mixing = v2.RandomChoice([v2.RandomApply([v2.CutMix(num_classes=12)]), v2.Identity()])
    silent((IMAGES, torch.arange(12)), mixing)
    assert {len(batch) for batch in silent(IMAGES, v2.RandomResize(4, 8))} == {4}
    fixed = v2.Compose(
        [v2.RandomHorizontalFlip(1), v2.RandomRotation((90, 90)), v2.RandomErasing(0)]
    )
    assert_same(torch.cat(silent(IMAGES, fixed)), torch.stack(list(map(fixed, IMAGES))))
    with pytest.raises(ValueError, match="RandomChoice"):
        silent(IMAGES, v2.RandomChoice([v2.MixUp(num_classes=12), v2.Grayscale(3)]))


@pytest.mark.torchvision
def test_the_advice_for_one_draw_for_all_images(v2):
    from torchvision import tv_tensors

    crop, alike = v2.RandomCrop(4), IMAGES[:1].repeat(4, 1, 1, 1)
    with pytest.raises(ValueError, match=r"call it on tv_tensors.Video\(images\)"):
        silent(alike, crop)
    (batch,) = silent(alike, lambda images: crop(tv_tensors.Video(images)))
    assert batch.shape == (4, 3, 4, 4) and (batch == batch[0]).all()


def test_the_advice_for_taking_a_batch_for_one_graph():
    with pytest.raises(ValueError, match="call it on a Data with the batch's fields"):
        silent(GRAPHS, T.Center())
    first = silent(GRAPHS, lambda batch: T.Center()(Data(pos=batch.pos)))[0]
    points = torch.cat([graph.pos for graph in GRAPHS[:4]])
    assert_same(first.pos, points - points.mean(0))


def test_one_that_is_called_for_only_some_batches_is_refused_in_each_pass():
    calls = itertools.cycle([False, True])
    loader = Loader(GRAPHS, 4, batch_transform=lambda b: T.Center()(b) if next(calls) else b)
    for _ in range(2):
        with pytest.raises(ValueError, match="Center"):
            list(loader)


@pytest.mark.parametrize(
    "transform",
    [
        *(T.Constant(), T.ToDevice("cpu"), T.OneHotDegree(99), T.LocalDegreeProfile()),
        *(T.ToUndirected(), T.AddSelfLoops(), T.GCNNorm(), T.RemoveDuplicatedEdges()),
        *(T.Distance(norm=False), T.Cartesian(max_value=2)),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_a_transform_that_may_take_a_batch_is_left_alone(transform):
    def contents(batch):
        values = batch.edge_weight if batch.edge_attr is None else batch.edge_attr
        return batch.x, to_dense_adj(batch.edge_index, batch.batch, values)

    stock = DataLoader([transform(graph) for graph in GRAPHS], 4)
    assert_same(list(map(contents, silent(GRAPHS, transform))), list(map(contents, stock)))
