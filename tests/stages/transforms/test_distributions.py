"""The draws follow the distributions of the original transforms, and are independent.

Each test reads draws off the outputs of both. All are seeded, so none fails by chance.
"""

import random

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from scipy import stats
from torch_geometric.data import Data

from fastbatch import Loader

SAMPLES, LEVEL = 3_000, 1e-4
pytestmark = pytest.mark.filterwarnings("error:.*in Python", "ignore:ks_2samp")


def least_p(sample, ours, theirs, figures):
    """The least p-value of the tests that each figure of a sample has one distribution."""
    random.seed(0), np.random.seed(0)
    (batch,) = Loader([sample] * SAMPLES, SAMPLES, seed=0, transform=ours)
    made = batch if torch.is_tensor(batch) else batch.to_data_list()
    ours, theirs = (
        torch.stack([figures(each).flatten().double() for each in samples]).round(decimals=4)
        for samples in (made, [theirs(sample.clone()) for _ in range(SAMPLES)])
    )
    assert ours.std(0).max() > 0
    return stats.ks_2samp(ours, theirs).pvalue.min()


MESH = Data(
    pos=torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 3], [2, 2, 1]]),
    face=torch.tensor([[0, 0, 1, 2], [1, 1, 2, 2], [2, 3, 4, 3]]),
)


def coordinates(graph):
    return torch.cat(
        [graph.pos, graph.pos * graph.pos.roll(1, 0), graph.pos * graph.pos.roll(1, 1)]
    )


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomRotate((-30, 120), 1),
        T.RandomScale((0.5, 2)),
        T.RandomShear(0.3),
        T.RandomFlip(0, 0.3),
        T.RandomJitter((0.1, 0.2, 0.3)),
        T.FixedPoints(4),
        T.FixedPoints(3, replace=False),
        T.FixedPoints(7, replace=False, allow_duplicates=True),
        T.SamplePoints(3),
    ],
    ids=repr,
)
def test_pygs(transform):
    assert least_p(MESH, transform, transform, coordinates) > LEVEL


def test_a_slightly_wrong_distribution_would_show():
    assert least_p(MESH, T.RandomScale((0.5, 2)), T.RandomScale((0.5, 2.2)), coordinates) < LEVEL


def _ramps():
    y, x = torch.meshgrid(torch.arange(1.0, 17) / 20, torch.arange(1.0, 21) / 25, indexing="ij")
    return torch.stack([y, x, x * y])


def pixels(image):
    """A few of them, and the extent of what is black."""
    black = (image == 0).all(0)
    some = image[:, :: image.shape[1] // 2 - 1, :: image.shape[2] // 2 - 1].flatten()
    sums = black.sum(), black.any(0).sum(), black.any(1).sum(), black[:5].sum(), black[:, :5].sum()
    return torch.cat([some, torch.stack([*sums, image.std()])])


IMAGES = {
    "RandomCrop": lambda v2: v2.RandomCrop((12, 20), 3),
    "RandomHorizontalFlip": lambda v2: v2.RandomHorizontalFlip(0.3),
    "RandomVerticalFlip": lambda v2: v2.RandomVerticalFlip(),
    "RandomApply": lambda v2: v2.RandomApply([v2.RandomVerticalFlip()], 0.6),
    "RandomErasing": lambda v2: v2.RandomErasing(),
    "large RandomErasing": lambda v2: v2.RandomErasing(1, (0.6, 1), (0.2, 2)),
    "noisy RandomErasing": lambda v2: v2.RandomErasing(1, (0.3, 0.5), value="random"),
    "RandomResizedCrop": lambda v2: v2.RandomResizedCrop(10),
    "large RandomResizedCrop": lambda v2: v2.RandomResizedCrop(10, (0.8, 1), (0.3, 1.1)),
    "ColorJitter": lambda v2: v2.ColorJitter(0.6, 0.5, 0.4, 0.3),
    "RandomGrayscale": lambda v2: v2.RandomGrayscale(0.2),
    "RandomRotation": lambda v2: v2.RandomRotation((-20, 70)),
    "RandomAffine": lambda v2: v2.RandomAffine((0, 30), (0.1, 0.3), (0.8, 1.4), (0, 20, -15, 0)),
}


@pytest.mark.torchvision
@pytest.mark.parametrize("name", IMAGES)
def test_torchvisions(name):
    from vision import v2

    transform = IMAGES[name](v2)
    assert least_p(_ramps(), transform, transform, pixels) > LEVEL


@pytest.fixture(scope="module")
def uniforms():
    """[seeds, epochs, samples, steps, points]"""
    steps = T.Compose([T.RandomJitter((0.5, 0)), T.RandomJitter((0, 0.5))])
    graphs = [Data(pos=torch.full((4, 2), 0.5))] * 5_000
    loaders = [Loader(graphs, 5_000, seed=seed, transform=steps) for seed in range(4)]
    epochs = [batch.pos for loader in loaders for _ in range(4) for batch in loader]
    return torch.stack(epochs).view(4, 4, 5_000, 4, 2).transpose(3, 4)


@pytest.mark.parametrize("dim", range(5), ids=["seeds", "epochs", "samples", "steps", "points"])
@pytest.mark.parametrize("lag", [0, 1])
def test_neighbours_are_independent(uniforms, dim, lag):
    """With a `lag`, one of the two is also a sample later: a key must not be a mere sum."""
    lines = uniforms.movedim(dim, 0)
    later = uniforms.roll(2 * lag if dim == 2 else lag, 2).movedim(dim, 0)
    pairs = (lines[0::2] * 16).long().clamp(max=15) * 16 + (later[1::2] * 16).long().clamp(max=15)
    assert stats.chisquare(pairs.flatten().bincount(minlength=256)).pvalue > LEVEL
